"""Measures each algorithm on each problem once, and says which was best."""

import concurrent.futures
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jax_cutensor._algorithms.bench import Bench, one_at_a_time
from jax_cutensor._algorithms.plans import (
    Plan,
    Problem,
    RefusedError,
    is_lean,
)
from jax_cutensor._algorithms.protocol import Algorithm
from jax_cutensor._algorithms.target import Target
from jax_cutensor._tuning import progress, store
from jax_cutensor._tuning.records import NOISE, Decision, Record, Records
from jax_cutensor._tuning.store import Slot

_logger = logging.getLogger("jax_cutensor")


def measure(
    problem: Problem,
    contenders: Sequence[Algorithm[Any]],
    target: Target,
    position: str,
) -> Records:
    """The records of the contenders that have a chance, from the cache if it has them.

    Args:
      position: that of the problem in its program, to show as progress.
    """
    fill = functools.partial(_in_turn, problem, contenders, target, position)
    return store.collect(problem, target, fill)


def _in_turn(
    problem: Problem,
    contenders: Sequence[Algorithm[Any]],
    target: Target,
    position: str,
    slot_of: Callable[[Algorithm[Any]], Slot],
) -> Records:
    records: Records = {}
    for algorithm in contenders:
        times = _times(records.values())
        leader = min(times.items(), key=lambda item: item[1], default=None)
        try:
            if leader and _ms_to_beat(*leader, problem, target) < algorithm.bound_ms(
                problem, target
            ):
                continue
            slot = slot_of(algorithm)
            if (record := slot.load()) is None:
                if not (leader or algorithm.is_tunable) and algorithm is contenders[-1]:
                    continue  # There is nothing to compare it with.
                activity = f"timing {algorithm.name} on pair {position}"
                with one_at_a_time(), progress.showing(activity):
                    record = slot.load() or _measure(
                        slot, algorithm, problem, target, leader
                    )
            if record.plan is not None:
                algorithm.make_ready(record.plan, problem, target)
        except RefusedError as refusal:
            record = Record(remark=str(refusal), is_refusal=True)
        records[algorithm] = record
    return records


def _ms_to_beat(plan: Plan, ms: float, problem: Problem, target: Target) -> float:
    """The time at which a plan with no workspace would be preferred to this one."""
    needs_little = is_lean(plan.workspace(problem), 0, problem)
    return ms if needs_little else ms * target.options.workspace_price


def prepare(problem: Problem, algorithm: Algorithm[Any], target: Target) -> None:
    """Starts what measuring would wait for, unless the cache spares the measuring."""
    if not Slot(algorithm, problem, target).load():
        algorithm.prepare(problem, target)


def verdict(problem: Problem, records: Records, target: Target) -> Decision | None:
    """The best plan that was measured. Its reason is empty if it had no baseline."""
    timings = {n: ms for r in records.values() for n, ms in r.timings_ms.items()}
    others = _times(r for algorithm, r in records.items() if not algorithm.is_baseline)
    plan, reason = (_best(others, problem, target) if others else None), ""
    for algorithm, baseline in records.items():
        if not (algorithm.is_baseline and baseline.plan):
            continue
        fused_ms = baseline.ms - algorithm.fusion_ms(problem, target)
        fused = dataclasses.replace(baseline, ms=fused_ms)
        if not (plan and _beats(plan, others[plan], fused, problem, target)):
            plan, reason = baseline.plan, "its rivals measured little faster, if at all"
        elif plan and others[plan] < baseline.ms:
            reason = f"it measured faster than {algorithm.name}"
        else:
            reason = f"it measured as fast as {algorithm.name}, in less memory"
    if plan is None:
        return None
    route = next(a.route for a, record in records.items() if record.plan == plan)
    return Decision(route, plan, reason, timings)


def _times(records: Iterable[Record]) -> dict[Plan, float]:
    return {record.plan: record.ms for record in records if record.plan is not None}


def _best(times: Mapping[Plan, float], problem: Problem, target: Target) -> Plan:
    """The fastest plan, unless one with less workspace is nearly as fast."""
    price = target.options.workspace_price
    close = [plan for plan, ms in times.items() if ms <= price * min(times.values())]
    least = min(plan.workspace(problem) for plan in close)
    lean = [plan for plan in close if is_lean(plan.workspace(problem), least, problem)]
    return min(lean, key=times.__getitem__)


def _beats(
    plan: Plan, ms: float, baseline: Record, problem: Problem, target: Target
) -> bool:
    assert baseline.plan is not None
    ours, theirs = plan.workspace(problem), baseline.plan.workspace(problem)
    if not is_lean(ours, theirs, problem):
        return ms * target.options.workspace_price < baseline.ms
    if not is_lean(theirs, ours, problem):
        # A plan that saves memory wins a tie, but may not be measurably slower.
        return ms < baseline.ms * NOISE
    return ms * NOISE < baseline.ms


def _measure(
    slot: Slot,
    algorithm: Algorithm[Any],
    problem: Problem,
    target: Target,
    leader: tuple[Plan, float] | None,
) -> Record:
    assert target.gpu is not None
    start, bench = time.perf_counter(), Bench(problem, target.gpu, leader)

    def run() -> None:
        # Global settings must not spoil it, and new arrays hold anything at first.
        with (
            jax.default_device(target.gpu),
            jax.enable_x64(True),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            algorithm.measure(problem, target, bench)

    with bench.skipping(algorithm.name):
        algorithm.prepare(problem, target)
    if not (bench.failure or bench.refusal):
        _logger.info("Tuning %s on %s", problem, algorithm.name)
        # JAX is in the middle of lowering a program, and a new thread has none of that
        # state.
        with (
            bench.skipping(algorithm.name),
            concurrent.futures.ThreadPoolExecutor(1, "jax_cutensor") as thread,
        ):
            thread.submit(run).result()
    bench.release()

    if bench.times:
        plan = _best(bench.times, problem, target)
        timings = {str(each): ms for each, ms in bench.times.items()}
        record = Record(plan, bench.times[plan], timings, bench.failure or "")
    else:
        remark = bench.failure or bench.refusal or ""
        record = Record(remark=remark, is_refusal=not bench.lacked_memory)
    seconds = time.perf_counter() - start
    _logger.info("Found %s in %.2f s", record.plan or record.remark, seconds)
    _logger.debug("Timings in ms: %s", record.timings_ms)
    return slot.save(record, lasting=bench.failure is None)
