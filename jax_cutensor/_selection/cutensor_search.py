"""Times the likeliest of cuTENSOR's plans."""

import concurrent.futures
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Sequence

import jax

from jax_cutensor._pair import Pair
from jax_cutensor._routes import cutensor
from jax_cutensor._selection import costs, measurement
from jax_cutensor._selection.setbacks import Setbacks

_BUDGET_SECONDS = 1.0  # For timing one pair's plans. The first is always timed.
_NEAR_THE_FLOOR = 1.15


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
    plans: Sequence[cutensor.Plan], pair: Pair, gpu: jax.Device, setbacks: Setbacks
) -> list[cutensor.Plan]:
    """Those that cuTENSOR accepts. One can take 50 ms, so all are planned at once."""
    with concurrent.futures.ThreadPoolExecutor(
        thread_name_prefix="jax_cutensor"
    ) as pool:
        futures = [pool.submit(cutensor.sized, plan, pair, gpu) for plan in plans]
    made = []
    for plan, future in zip(plans, futures, strict=True):
        with setbacks.skipping(plan):
            made.append(future.result())
    return made


def time_plans(
    pair: Pair, gpu: jax.Device, limit: int | None, setbacks: Setbacks
) -> dict[cutensor.Plan, float]:
    default = cutensor.default_plan(pair, gpu, limit)
    room = measurement.free_bytes(gpu) - sum(t.bytes for t in default.buffers(pair))
    if default.workspace_bytes > room:
        raise MemoryError("the GPU has no room for it")
    others = _make_plans(list(_alternatives(default, pair, limit)), pair, gpu, setbacks)
    plans = [default]
    for plan in others:
        if plan.workspace_bytes <= room:
            plans.append(plan)
        else:
            setbacks.note(plan, MemoryError("the GPU has no room for its workspace"))

    bench = measurement.Bench(
        gpu, default.buffers(pair), max(plan.workspace_bytes for plan in plans)
    )
    floor = costs.floor_ms(pair, measurement.speed(gpu))
    deadline = time.perf_counter() + _BUDGET_SECONDS
    times = {default: bench.milliseconds(default, pair, math.inf)}
    for plan in plans[1:]:
        lean = [
            ms for p, ms in times.items() if costs.is_lean(p.workspace_bytes, 0, pair)
        ]
        if (
            min(lean, default=math.inf) < _NEAR_THE_FLOOR * floor
            or time.perf_counter() > deadline
        ):
            break
        with setbacks.skipping(plan):
            times[plan] = bench.milliseconds(plan, pair, min(times.values()))
    # XLA does this around the call, where the device events do not see it.
    casting_ms = costs.memory_ms(default.cast_bytes(pair), measurement.speed(gpu))
    return {plan: ms + casting_ms for plan, ms in times.items()}
