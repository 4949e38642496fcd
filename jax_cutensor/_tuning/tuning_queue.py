"""The problems of one program: which come next, and which are worth measuring."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Generic, NamedTuple

from jax_cutensor._algorithms.protocol import P
from jax_cutensor._algorithms.target import Target
from jax_cutensor._hardware import Hardware

# Measuring takes about a second, and gains about a tenth of a problem's time. These are
# shares of a program's time: the most for one minor problem, and for all of them.
_MINOR_SHARE = 0.02
_MINOR_TOTAL = 0.1
_LOOKAHEAD = 48  # This many later problems are prepared while one is chosen for.


class Use(NamedTuple):
    """How a program uses one problem.

    Attributes:
      runs: how often it runs, with each trip of a loop counted.
      calls: how often it stands in the program.
      obstacle: why only plain JAX can run one of those calls, if that is so.
      has_addend: whether any of them adds its product to a tensor.
    """

    runs: int = 1
    calls: int = 1
    obstacle: str | None = None
    has_addend: bool = False


def totals(uses: Iterable[tuple[P, Use]]) -> dict[P, Use]:
    """Adds up the uses of each problem, and keeps the order of their first ones."""
    found: dict[P, Use] = {}
    for problem, use in uses:
        runs, calls, obstacle, has_addend = found.get(problem, Use(0, 0))
        found[problem] = Use(
            runs + use.runs,
            calls + use.calls,
            obstacle or use.obstacle,
            has_addend or use.has_addend,
        )
    return found


class TuningQueue(Generic[P]):
    """A program's problems in order. An unlisted one counts as a whole program.

    `obstacle` says why only plain JAX can run the unlisted ones, if that is so.
    """

    def __init__(
        self,
        uses: Iterable[tuple[P, Use]],
        hardware: Hardware,
        obstacle: str | None = None,
    ) -> None:
        self._uses, self._unlisted = totals(uses), Use(obstacle=obstacle)
        ms = {
            problem: use.runs * hardware.floor_ms(problem)
            for problem, use in self._uses.items()
            if problem.is_static
        }
        least_ms = _least_major_ms(sorted(ms.values()))
        self._minor = {problem for problem in ms if ms[problem] < least_ms}
        self._problems = list(ms)
        self._places = {problem: place for place, problem in enumerate(self._problems)}
        self._prepared = 0

    def target_for(self, problem: P, target: Target) -> Target:
        """The program's target, with what is known of how it uses this problem."""
        use = self._uses.get(problem, self._unlisted)
        target = dataclasses.replace(
            target,
            is_in_loop=use.runs >= 2 * use.calls,
            obstacle=target.obstacle or use.obstacle,
            has_addend=use.has_addend,
        )
        return target.by_rules() if problem in self._minor else target

    def take_upcoming(self, problem: P) -> list[P]:
        """This problem and some after it, less those that were taken before."""
        if (place := self._places.get(problem)) is None:
            return []
        start = max(place, self._prepared)
        self._prepared = max(self._prepared, place + _LOOKAHEAD)
        return self._problems[start : self._prepared]

    def position(self, problem: P) -> str:
        if (place := self._places.get(problem)) is None:
            return "1 of 1"
        return f"{place + 1} of {len(self._problems)}"


def _least_major_ms(ascending_ms: list[float]) -> float:
    """A problem that takes less of the program's time than this is not measured."""
    total = sum(ascending_ms)
    sums = zip(ascending_ms, itertools.accumulate(ascending_ms), strict=True)
    beyond_the_tail = (ms for ms, so_far in sums if so_far > _MINOR_TOTAL * total)
    return min(_MINOR_SHARE * total, next(beyond_the_tail, 0.0))
