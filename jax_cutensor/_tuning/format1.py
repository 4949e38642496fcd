"""Reads the tuning cache's first format, which kept one verdict for each dense pair.

A file has the winner's plan, and the times of all that were tried. It gives each of the
three algorithms of that release a record, which lacks a plan if it was a tuned loser.
"""

import logging
import math
from typing import Any

from jax_cutensor import _disk, _shim
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.plans import Problem
from jax_cutensor._algorithms.protocol import Algorithm
from jax_cutensor._algorithms.target import Target
from jax_cutensor._pair import Pair
from jax_cutensor._tuning import entries
from jax_cutensor._tuning.records import NOISE, Record, Records

# That format knew each algorithm by its route.
_NAMES = {"the kernels", "cuTENSOR", "XLA"}

_logger = logging.getLogger("jax_cutensor")


def record(
    algorithm: Algorithm[Any], problem: Problem, target: Target
) -> Record | None:
    is_known = algorithm.name in _NAMES and algorithm.revision(problem, target) == 1
    # The format did not say whether TF32 was forbidden, and the kernels ignored that.
    if not (is_known and isinstance(problem, Pair) and target.hardware.allows_tf32):
        return None
    if not (_disk.folder() / "v1").is_dir() or not (entry := _entry(problem, target)):
        return None
    timings, route = entry["timings_ms"], algorithm.route
    own = _times_on(route, timings)
    if not own:
        return None
    # XLA had only one plan, so that is known even where it lost.
    if route not in (entry["route"], "xla"):
        return Record(None, min(own.values()), own)
    plan = algorithm.restore(entry["plan"] if entry["route"] == route else {})
    return Record(plan, own.get(str(plan), min(own.values())), own)


def would_a_loser_win(records: Records, target: Target) -> bool:
    """Whether a record with no plan is clearly faster than all that have one."""
    best_ms = min((r.ms for r in records.values() if r.plan), default=math.inf)
    margin = NOISE * target.options.workspace_price
    return any(margin * r.ms < best_ms for r in records.values() if not r.plan)


def _times_on(route: str, timings: dict[str, float]) -> dict[str, float]:
    """One route's times, on the device's clock.

    XLA was timed on the host's clock against the best plan, so its time is rescaled.
    """
    if route != "xla":
        return {
            name: ms for name, ms in timings.items() if name.startswith(f"{route}(")
        }
    raced = timings.get("xla") or timings.get("xla (untuned)")
    for rival in ("kernel", "cutensor"):
        if raced and rival in timings:
            best = min(_times_on(rival, timings).values(), default=timings[rival])
            return {"xla": best * raced / timings[rival]}
    return {}


def _entry(pair: Pair, target: Target) -> dict[str, Any] | None:
    assert target.gpu is not None
    key = {
        "pair": str(pair),
        "precision": str(pair.precision),
        "route": target.options.route,
        "workspace_limit": target.options.workspace_limit,
        "gpu": target.gpu.device_kind,
        "cuda": target.gpu.client.platform_version,
        "jaxlib": xla.jaxlib_version(),
    }
    if target.options.route != "kernel":
        try:
            key["cutensor"] = _shim.load_cutensor()
        except _shim.MissingCutensorError:
            return None
    for candidate in ({**key, "kernels": True}, key):
        path = _disk.folder() / "v1" / f"{entries.digest(candidate)}.json"
        try:
            return entries.opened(1, candidate, path.read_bytes())
        except FileNotFoundError:
            continue
        except Exception as error:  # A damaged or foreign file counts as absent.
            _logger.info("Ignoring %s: %r", path, error)
    return None
