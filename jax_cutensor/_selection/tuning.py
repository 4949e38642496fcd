"""Measures each pair once: looks in the cache, runs the search, and reports."""

import concurrent.futures
import dataclasses
import functools
import importlib.metadata
import itertools
import logging
import threading
import time
from collections.abc import Callable

import jax

from jax_cutensor import _disk, _shim
from jax_cutensor._kernels import compiler
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import RefusedError, kernel
from jax_cutensor._selection import kernel_search, lookahead, rules, search, store
from jax_cutensor._selection.decision import Contest, Decision

_QUIET_SECONDS = 5.0
_LOOKAHEAD = 16  # Pairs. It bounds the waste, if they are never lowered.

_logger = logging.getLogger("jax_cutensor")
_one_at_a_time = threading.Lock()  # Two measurements at once would spoil each other.
_seconds_spent = 0.0


def decide(
    pair: Pair,
    gpu: jax.Device,
    options: Options,
    contest: Contest,
    by_rule: Callable[[Contest], Decision],
) -> Decision:
    """The cached decision, or else a measured one, or else the rules'."""
    # Loading NVRTC takes a while, and a cached kernel does not need it.
    decision = store.load(_key(pair, gpu, options, contest))
    if decision and _can_emit(decision, pair):
        return decision
    if contest.kernel and not kernel.is_available(gpu):
        if options.route == "kernel":
            return by_rule(contest)  # It raises, with the reason.
        contest = dataclasses.replace(contest, kernel=False)
        if not contest.cutensor:
            return by_rule(contest)

    key = _key(pair, gpu, options, contest)
    with _one_at_a_time:
        if decision := store.load(key):
            return decision
        _logger.info("Tuning %s", pair)
        start = time.perf_counter()
        if contest.kernel:
            _start_compiling(pair, gpu, options)
        try:
            # We are in the middle of a lowering. A new thread has none of its state.
            with concurrent.futures.ThreadPoolExecutor(1, "jax_cutensor") as thread:
                decision = thread.submit(
                    search.measure, pair, gpu, options, contest
                ).result()
        except (RefusedError, MemoryError) as error:
            ruled = by_rule(contest)
            decision = Decision(ruled.plan, f"{ruled.reason} (not measured: {error})")
        _report(decision, time.perf_counter() - start)
        return store.save(key, decision)


def _key(pair: Pair, gpu: jax.Device, options: Options, contest: Contest) -> store.Key:
    key = {
        "pair": str(pair),
        "precision": str(pair.precision),
        "route": options.route,
        "workspace_limit": options.workspace_limit,
        "gpu": gpu.device_kind,
        "cuda": gpu.client.platform_version,
        "jaxlib": _jaxlib_version(),
    }
    if options.route != "kernel":
        key["cutensor"] = _shim.load_cutensor()
    if contest.kernel:
        key["kernels"] = True
    return key


def _can_emit(decision: Decision, pair: Pair) -> bool:
    """A kernel that was chosen may have to be compiled again."""
    try:
        if isinstance(decision.plan, kernel.Plan):
            decision.plan.start_compiling(pair).result()
    except compiler.MissingNvrtcError:
        return False
    return True


def _start_compiling(pair: Pair, gpu: jax.Device, options: Options) -> None:
    """For this pair, and then for some that are likely to be tuned after it."""

    def is_due(later: Pair, later_options: Options) -> bool:
        contest = rules.screen(later, options)
        return (
            later_options == options
            and isinstance(contest, Contest)
            and contest.kernel
            and not rules.is_small(later)
            and store.load(_key(later, gpu, options, contest)) is None
        )

    due = (traced[0] for traced in lookahead.take() if is_due(*traced))
    for each in [pair, *reversed(list(itertools.islice(due, _LOOKAHEAD)))]:
        kernel_search.prepare(each, gpu, options)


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
