"""The tuning cache: a JSON file for each algorithm's record on each problem."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_cutensor import _disk
from jax_cutensor._algorithms.plans import Problem
from jax_cutensor._algorithms.protocol import Algorithm
from jax_cutensor._algorithms.target import Target
from jax_cutensor._tuning import entries, format1
from jax_cutensor._tuning.records import Record, Records

# Users keep these files, so later releases must go on reading every earlier format.
FORMAT_VERSION = 2

_SHELF = _disk.Shelf(f"v{FORMAT_VERSION}", most_files=16_384, suffix=".json")
_logger = logging.getLogger("jax_cutensor")

# A process keeps to what it first found, whatever becomes of the folder.
_remembered: dict[Path, Record] = {}


class Slot:
    """The place of one algorithm's record on one problem, for one kind of target.

    With `needs_plan`, a loser of format 1, which has times but no plan, counts as
    absent.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        problem: Problem,
        target: Target,
        *,
        needs_plan: bool = False,
    ) -> None:
        assert target.gpu is not None
        self._subject, self._needs_plan = (algorithm, problem, target), needs_plan
        self._key = {
            "problem": problem.fingerprint,
            "algorithm": algorithm.name,
            "revision": algorithm.revision(problem, target),
            "library": algorithm.environment(target),
            "route": target.options.route,
            "workspace_limit": target.options.workspace_limit,
            "tf32": target.hardware.allows_tf32,
            "gpu": target.gpu.device_kind,
            "cuda": target.gpu.client.platform_version,
        }
        self._path = _SHELF.path(entries.digest(self._key))

    def load(self) -> Record | None:
        if self._path in _remembered:
            return _remembered[self._path]
        if record := self._read():
            return _remembered.setdefault(self._path, record)
        record = format1.record(*self._subject)
        if record and record.plan:
            return _remembered.setdefault(self._path, record)
        # A loser is not remembered, since a measurement may yet take its place.
        return None if self._needs_plan else record

    def save(self, record: Record, *, lasting: bool) -> Record:
        """Keeps `record`, or returns another process's if that was first.

        Args:
          lasting: whether to write it to disk too. A failure may pass, so a record of
            one is kept for this process alone.
        """
        if earlier := self.load():
            return earlier
        _remembered[self._path] = record
        if lasting:
            fields = dataclasses.asdict(record)
            fields["ms"] = record.ms if record.plan else None  # JSON has no infinity.
            _SHELF.write(self._path, entries.sealed(FORMAT_VERSION, self._key, fields))
        return record

    def _read(self) -> Record | None:
        if not (content := _SHELF.read(self._path)):
            return None
        try:
            fields = entries.opened(FORMAT_VERSION, self._key, content)
            plan, ms = fields.pop("plan"), fields.pop("ms")
            if plan is None:
                return Record(**fields)
            return Record(self._subject[0].restore(plan), ms, **fields)
        except Exception as error:  # A damaged or foreign file counts as absent.
            _logger.info("Ignoring %s: %r", self._path, error)
            return None


def collect(
    problem: Problem,
    target: Target,
    fill: Callable[[Callable[[Algorithm[Any]], Slot]], Records],
) -> Records:
    """A problem's records, of which the fastest has a plan.

    Args:
      fill: takes the function that gives an algorithm's slot, and loads or measures
        each record. It is called again if the cache lacked a plan that is needed.
    """
    records = fill(lambda algorithm: Slot(algorithm, problem, target))
    if format1.would_a_loser_win(records, target):
        return fill(lambda algorithm: Slot(algorithm, problem, target, needs_plan=True))
    return records
