"""Decides by measurement: among cuTENSOR's plans, and then against XLA."""

import concurrent.futures
import dataclasses
import functools
import importlib.metadata
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import jax

from jax_cutensor import _dtypes, _shim
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import RefusedError, cutensor, xla
from jax_cutensor._selection import costs, measurement, store
from jax_cutensor._selection.decision import Decision

_BUDGET_SECONDS = 1.0  # For timing one pair's plans. The first is always timed.
_WORKSPACE_PRICE = 1.05  # The gain in speed that a larger workspace must bring.
_NOISE = 1.015
_NEAR_THE_FLOOR = 1.15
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
                    _measure, pair, gpu, options.workspace_limit, without_xla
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
            store.folder(),
        )
    _seconds_spent += seconds


def _measure(
    pair: Pair, gpu: jax.Device, limit: int | None, without_xla: str | None
) -> Decision:
    try:
        with jax.enable_x64(True), jax.default_device(gpu):
            times = _time_cutensor(pair, gpu, limit)
            best = _best(times, pair)
            timings = {str(plan): ms for plan, ms in times.items()}
            if without_xla:
                return Decision(best, without_xla, timings)
            decision = _against_xla(pair, gpu, best, times[best])
            return dataclasses.replace(
                decision, timings_ms=timings | decision.timings_ms
            )
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError("the GPU's memory ran out") from None


def _speed(gpu: jax.Device) -> float:
    """How much faster than the costs' nominal one this GPU may be. Bounds stay low."""
    peak = _shim.native.peak_bytes_per_ms(gpu.local_hardware_id)
    return max(1.0, peak / costs.NOMINAL_BYTES_PER_MS)


def _alternatives(
    default: cutensor.Plan, pair: Pair, limit: int | None
) -> Iterator[cutensor.Plan]:
    """The plans that most often beat the default one, the likeliest first."""
    small = cutensor.within(cutensor.SMALL_WORKSPACE, limit)
    ample = cutensor.within(cutensor.ample_workspace(pair), limit)
    variant = functools.partial(dataclasses.replace, default, workspace_limit=ample)
    yield variant(algorithm="patient")
    for rank in (1, 2, 3, 4, 5):
        yield variant(kernel_rank=rank)
    yield variant(algorithm="ttgt")
    if default.workspace_bytes > 2 * small:
        yield variant(workspace_limit=small)
    # These read in place, which can take seconds where each entry is read many times.
    if costs.arithmetic_ms(pair) < 4 * costs.memory_ms(pair.bytes):
        yield variant(algorithm="tgett")
        for rank in (0, 1, 2):
            yield variant(algorithm="gett", kernel_rank=rank, workspace_limit=small)
    # More accurate arithmetic has other kernels, and is free while memory is the limit.
    exact = dataclasses.replace(pair, precision="highest")
    if costs.arithmetic_ms(exact) < 2 * costs.memory_ms(pair.bytes):
        for compute in cutensor.compute_types(pair)[1:]:
            yield dataclasses.replace(default, compute=compute)


def _make_plans(
    plans: Sequence[cutensor.Plan], pair: Pair, gpu: jax.Device
) -> list[cutensor.Plan]:
    """Those that cuTENSOR accepts. Each takes longer to plan than to time."""
    with concurrent.futures.ThreadPoolExecutor(
        thread_name_prefix="jax_cutensor"
    ) as pool:
        futures = [pool.submit(cutensor.sized, plan, pair, gpu) for plan in plans]
    return [f.result() for f in futures if not isinstance(f.exception(), RefusedError)]


def _time_cutensor(
    pair: Pair, gpu: jax.Device, limit: int | None
) -> dict[cutensor.Plan, float]:
    default = cutensor.default_plan(pair, gpu, limit)
    room = measurement.free_bytes(gpu) - sum(t.bytes for t in default.buffers(pair))
    if default.workspace_bytes > room:
        raise MemoryError("the GPU has no room for it")
    others = _make_plans(list(_alternatives(default, pair, limit)), pair, gpu)
    plans = [default, *(plan for plan in others if plan.workspace_bytes <= room)]

    bench = measurement.CutensorBench(pair, gpu, plans)
    floor = costs.floor_ms(pair) / _speed(gpu)
    deadline = time.perf_counter() + _BUDGET_SECONDS
    times: dict[cutensor.Plan, float] = {}
    for plan in plans:
        times[plan] = bench.milliseconds(plan, min(times.values(), default=math.inf))
        is_unbeatable = times[plan] < _NEAR_THE_FLOOR * floor and _is_lean(
            plan.workspace_bytes, 0, pair
        )
        if is_unbeatable or time.perf_counter() > deadline:
            break
    return times


def _is_lean(workspace: int, other: int, pair: Pair) -> bool:
    """Whether `workspace` exceeds `other` by too little to matter."""
    return workspace <= other + max(cutensor.SMALL_WORKSPACE, pair.bytes // 16) + 4096


def _best(times: dict[cutensor.Plan, float], pair: Pair) -> cutensor.Plan:
    """The fastest plan, unless one with less workspace is nearly as fast."""
    fastest = min(times.values())
    close = [plan for plan, ms in times.items() if ms <= _WORKSPACE_PRICE * fastest]
    least = min(plan.workspace_bytes for plan in close)
    lean = [plan for plan in close if _is_lean(plan.workspace_bytes, least, pair)]
    return min(lean, key=times.__getitem__)


def _against_xla(
    pair: Pair, gpu: jax.Device, plan: cutensor.Plan, native_ms: float
) -> Decision:
    if native_ms < costs.xla_floor_ms(pair) / _speed(gpu):
        return Decision(plan, "it measured faster than XLA's copies would allow")
    if 2 * pair.bytes > measurement.free_bytes(gpu):
        raise MemoryError("the GPU has no room for XLA's copies")

    tune_xla = _xla_gains_by_tuning(pair)
    ours, theirs = measurement.race(
        pair, gpu, [plan, xla.Plan()], tune_xla=tune_xla, expected_ms=native_ms
    )
    timings = {"cutensor": ours, "xla" if tune_xla else "xla (untuned)": theirs}
    copies = xla.copied_bytes(pair)
    if not _is_lean(plan.workspace_bytes, copies, pair):
        wins = ours * _WORKSPACE_PRICE < theirs
    elif not _is_lean(copies, plan.workspace_bytes, pair):
        wins = ours < theirs * _NOISE  # Memory is never bought with real slowness.
    else:
        wins = ours * _NOISE < theirs  # XLA takes a tie, as it may also fuse.
    if not wins:
        return Decision(
            xla.Plan(), "cuTENSOR measured too little faster, if at all", timings
        )
    if ours < theirs:
        return Decision(plan, "it measured faster than XLA", timings)
    return Decision(plan, "it measured as fast as XLA, in less memory", timings)


def _xla_gains_by_tuning(pair: Pair) -> bool:
    """XLA's tuning takes a second or two, and does nothing for a broad float64 pair."""
    rows, columns, terms = map(pair.size, (*pair.free_modes, pair.summed_modes))
    is_broad = min(rows, columns, terms) >= 128 and rows * columns >= 1 << 20
    return not (is_broad and pair.product_dtype == _dtypes.FLOAT64)
