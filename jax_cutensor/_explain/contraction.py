"""Traces a contraction for `explain`, and finds the route of each of its steps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_cutensor import _dtypes
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.target import Target
from jax_cutensor._explain import targets
from jax_cutensor._explain.contraction_report import Explanation, Step
from jax_cutensor._network import evaluation, search
from jax_cutensor._network.request import Request
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._primitive import placement
from jax_cutensor._tuning.records import Decision
from jax_cutensor._tuning.tuning_queue import TuningQueue, Use
from jax_cutensor.sparse._blocks.problems import SparsePair


def explain(request: Request, arrays: Sequence[Any]) -> Explanation:
    schedule, target = request.schedule, targets.target_of(arrays)
    if not schedule.network.is_static:
        raise ValueError("explain needs concrete shapes, but some sizes are symbolic.")
    work = _trace(request, arrays, schedule.widths)
    runs = {n: 1 if n in schedule.hoisted else schedule.slices for n in work}
    pairs = {n: item for n, item in work.items() if isinstance(item, Pair)}
    shards = targets.shards(request, arrays, pairs, target)
    uses = (
        (x.pair, Use(runs[n])) for n, x in shards.items() if not _why_no_choice(x.pair)
    )
    queue = placement.queue_of(uses, target.hardware)
    steps, flops = [], 0
    for number, item in work.items():
        if isinstance(item, Pair):
            local, placed, remark = shards[number]
            decision = _decide(local, placed, queue)
            step = pair_step(item, local.canonical(), decision, placed)
        else:
            step, remark = single_step(*item), ""
        if number in schedule.hoisted:
            remark += "; it runs once, before the slices"
        steps.append(dataclasses.replace(step, reason=step.reason + remark))
        flops += step.flops * runs[number]
    unsliced_flops = flops
    if schedule.cuts:
        unsliced_flops = sum(
            item.flops if isinstance(item, Pair) else single_step(*item).flops
            for item in _trace(request, arrays, dict(schedule.network.extents)).values()
        )
    return report(steps, flops, schedule.slices, unsliced_flops)


def report(steps: list[Step], flops: int, slices: int, unsliced: int) -> Explanation:
    largest = max((step.result_bytes for step in steps[:-1]), default=0)
    return Explanation(flops, largest, slices, tuple(steps), unsliced)


def _trace(
    request: Request, operands: Sequence[Any], extents: Mapping[str, int]
) -> dict[int, evaluation.Work]:
    """The numbered steps, for unsharded operands with these extents."""
    types = [
        jax.ShapeDtypeStruct(
            [extents[mode] for mode in modes], aval.dtype, weak_type=aval.weak_type
        )
        for modes, aval in zip(
            request.schedule.network.inputs, map(jax.typeof, operands), strict=True
        )
    ]
    work: dict[int, evaluation.Work] = {}
    request = dataclasses.replace(request, out_sharding=None)
    jax.eval_shape(
        lambda *xs: evaluation.Evaluator(request, xs, work.__setitem__).whole(xs),
        *types,
    )
    return work


def _why_no_choice(pair: Pair) -> str | None:
    if max(tensor.size for tensor in pair.tensors) > search.MOST_ELEMENTS:
        return "no memory could hold it"
    if not _dtypes.is_supported(pair.out.dtype):
        return "the result is an integer, bool or 8-bit type"
    return None


def _decide(pair: Pair, target: Target, queue: TuningQueue[Pair]) -> Decision:
    if not (reason := _why_no_choice(pair)):
        decision = placement.decide(pair, target, queue)
        if not (reason := without_a_gpu(decision, target)):
            return decision
    return Decision(xla.Xla.route, xla.Plan(), reason)


def without_a_gpu(decision: Decision, target: Target) -> str | None:
    """The reason to report, if the decision is only for an imagined GPU."""
    if not (target.is_imagined and target.options.route == "auto"):
        return None
    return f"no GPU here; on one, the rules say {decision.route}: {decision.reason}"


def pair_step(
    whole: Pair | SparsePair, planned: Any, decision: Decision, target: Target
) -> Step:
    """The step for a pair. The decision is for `planned`, which one device runs."""
    lhs, rhs, out = whole.tensors
    arithmetic = out.dtype.name
    if _dtypes.is_supported(out.dtype):
        arithmetic = decision.plan.arithmetic(planned)
    if arithmetic == "tf32" and decision.route == "xla" and target.gpu is None:
        arithmetic = "float32"  # A CPU has no TF32.
    return Step(
        subscripts=f"{lhs.modes},{rhs.modes}->{out.modes}",
        operands=(str(lhs), str(rhs)),
        flops=0 if whole.is_empty else whole.flops,
        bytes=whole.bytes,
        result_bytes=out.bytes,
        workspace_bytes=decision.plan.workspace(planned),
        arithmetic=arithmetic,
        route=decision.route,
        reason=decision.reason,
        timings_ms=dict(decision.timings_ms),
    )


def single_step(operand: Tensor, result: Tensor) -> Step:
    is_summed = len(result.modes) < len(set(operand.modes))
    arithmetic = result.dtype
    if _dtypes.is_supported(arithmetic):
        arithmetic = _dtypes.common_width(arithmetic, _dtypes.FLOAT32)
    return Step(
        subscripts=f"{operand.modes}->{result.modes}",
        operands=(str(operand),),
        flops=operand.size * (1 + operand.is_complex) if is_summed else 0,
        bytes=operand.bytes + result.bytes,
        result_bytes=result.bytes,
        workspace_bytes=0,
        arithmetic=arithmetic.name,
        route=xla.Xla.route,
        reason="it has one operand",
        timings_ms={},
    )
