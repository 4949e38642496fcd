"""Finds a pair's best plan by measurement: among cuTENSOR's, then against XLA."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator, Sequence

import jax

from jax_cutensor import _dtypes, _shim
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import RefusedError, cutensor, xla
from jax_cutensor._selection import costs, measurement
from jax_cutensor._selection.decision import Decision

_BUDGET_SECONDS = 1.0  # For timing one pair's plans. The first is always timed.
_NEAR_THE_FLOOR = 1.15
_NOISE = 1.015
# The gain in speed that a larger workspace must bring. Under "auto" it mostly replaces
# XLA's copies, but a user who names cuTENSOR expects to be rid of those.
_WORKSPACE_PRICE = {"auto": 1.05, "cutensor": 1.25}

_logger = logging.getLogger("jax_cutensor")


def measure(
    pair: Pair, gpu: jax.Device, options: Options, without_xla: str | None
) -> Decision:
    with measurement.own_configuration(gpu):
        times = _time_cutensor(pair, gpu, options.workspace_limit)
        best = _best(times, pair, _WORKSPACE_PRICE[options.route])
        if without_xla:
            decision = Decision(best, without_xla)
        else:
            decision = _against_xla(pair, gpu, best, times[best])
    timings = {str(plan): ms for plan, ms in times.items()} | decision.timings_ms
    return dataclasses.replace(decision, timings_ms=timings)


def _speed(gpu: jax.Device) -> float:
    """How much faster than the costs' nominal one this GPU may be. Bounds stay low."""
    properties = _shim.properties(gpu)
    peak = (
        2 * properties.memory_kilohertz * properties.memory_bus_bits / 8
    )  # Two a cycle.
    return max(1.0, peak / costs.NOMINAL_BYTES_PER_MS)


def _alternatives(
    default: cutensor.Plan, pair: Pair, limit: int | None
) -> Iterator[cutensor.Plan]:
    """The plans that most often beat the default one, the likeliest first."""
    small = cutensor.within(cutensor.SMALL_WORKSPACE, limit)
    ample = cutensor.within(cutensor.ample_workspace(default, pair), limit)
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
    """Those that cuTENSOR accepts. One can take 50 ms, so all are planned at once."""
    with concurrent.futures.ThreadPoolExecutor(
        thread_name_prefix="jax_cutensor"
    ) as pool:
        futures = [pool.submit(cutensor.sized, plan, pair, gpu) for plan in plans]
    made = []
    for plan, future in zip(plans, futures, strict=True):
        with _skipped_on_failure(plan):
            made.append(future.result())
    return made


@contextlib.contextmanager
def _skipped_on_failure(plan: cutensor.Plan) -> Iterator[None]:
    """The user did not ask for this plan, so its failure must not be theirs."""
    try:
        yield
    except (RefusedError, RuntimeError) as error:
        _logger.debug("Skipping %s: %s", plan, error)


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
    times = {default: bench.milliseconds(default, math.inf)}
    for plan in plans[1:]:
        lean = [ms for p, ms in times.items() if _is_lean(p.workspace_bytes, 0, pair)]
        if (
            min(lean, default=math.inf) < _NEAR_THE_FLOOR * floor
            or time.perf_counter() > deadline
        ):
            break
        with _skipped_on_failure(plan):
            times[plan] = bench.milliseconds(plan, min(times.values()))
    return times


def _is_lean(workspace: int, other: int, pair: Pair) -> bool:
    """Whether `workspace` exceeds `other` by too little to matter."""
    return workspace <= other + max(cutensor.SMALL_WORKSPACE, pair.bytes // 16) + 4096


def _best(times: dict[cutensor.Plan, float], pair: Pair, price: float) -> cutensor.Plan:
    """The fastest plan, unless one with less workspace is nearly as fast."""
    fastest = min(times.values())
    close = [plan for plan, ms in times.items() if ms <= price * fastest]
    least = min(plan.workspace_bytes for plan in close)
    lean = [plan for plan in close if _is_lean(plan.workspace_bytes, least, pair)]
    return min(lean, key=times.__getitem__)


def _against_xla(
    pair: Pair, gpu: jax.Device, plan: cutensor.Plan, native_ms: float
) -> Decision:
    if native_ms < costs.xla_floor_ms(pair) / _speed(gpu):
        return Decision(plan, "it measured faster than XLA's copies would allow")
    if 2 * pair.bytes > measurement.free_bytes(gpu):
        return Decision(plan, "the GPU has no room for XLA's copies")

    tune_xla = _xla_gains_by_tuning(pair)
    try:
        ours, theirs = measurement.race(
            pair, gpu, [plan, xla.Plan()], tune_xla=tune_xla, expected_ms=native_ms
        )
    except (MemoryError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        return Decision(plan, f"XLA's candidate failed: {cause}")
    timings = {"cutensor": ours, "xla" if tune_xla else "xla (untuned)": theirs}
    copies = xla.copied_bytes(pair)
    if not _is_lean(plan.workspace_bytes, copies, pair):
        wins = ours * _WORKSPACE_PRICE["auto"] < theirs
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
