"""Measures each pair once: looks in the cache, runs the search, and reports."""

import concurrent.futures
import functools
import importlib.metadata
import logging
import threading
import time
from collections.abc import Callable

import jax

from jax_cutensor import _disk, _shim
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import RefusedError
from jax_cutensor._selection import search, store
from jax_cutensor._selection.decision import Decision

_QUIET_SECONDS = 5.0

_logger = logging.getLogger("jax_cutensor")
_one_at_a_time = threading.Lock()  # Two measurements at once would spoil each other.
_seconds_spent = 0.0


def decide(
    pair: Pair,
    gpu: jax.Device,
    options: Options,
    by_rule: Callable[[], Decision],
    *,
    without_xla: str | None,
) -> Decision:
    """The cached decision, or else a measured one, or else the rules'.

    Args:
      without_xla: the reason why XLA is no candidate, if it is not.
    """
    key = {
        "pair": str(pair),
        "precision": str(pair.precision),
        "route": options.route,
        "workspace_limit": options.workspace_limit,
        "gpu": gpu.device_kind,
        "cuda": gpu.client.platform_version,
        "cutensor": _shim.load_cutensor(),
        "jaxlib": _jaxlib_version(),
    }
    if decision := store.load(key):
        return decision
    with _one_at_a_time:
        if decision := store.load(key):
            return decision
        _logger.info("Tuning %s", pair)
        start = time.perf_counter()
        try:
            # We are in the middle of a lowering. A new thread has none of its state.
            with concurrent.futures.ThreadPoolExecutor(1, "jax_cutensor") as thread:
                decision = thread.submit(
                    search.measure, pair, gpu, options, without_xla
                ).result()
        except (RefusedError, MemoryError) as error:
            ruled = by_rule()
            decision = Decision(ruled.plan, f"{ruled.reason} (not measured: {error})")
        _report(decision, time.perf_counter() - start)
        return store.save(key, decision)


@functools.cache
def _jaxlib_version() -> str:
    return importlib.metadata.version("jaxlib")


def _report(decision: Decision, seconds: float) -> None:
    global _seconds_spent
    _logger.info("Chose %s in %.2f s: %s", decision.plan, seconds, decision.reason)
    _logger.debug("Timings in ms: %s", decision.timings_ms)
    if _seconds_spent <= _QUIET_SECONDS < _seconds_spent + seconds:
        _logger.warning(
            "jax_cutensor is tuning large contractions, and keeps the results in %s "
            "for later runs. JAX_CUTENSOR_AUTOTUNE=0 turns this off.",
            _disk.folder(),
        )
    _seconds_spent += seconds
