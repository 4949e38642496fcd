"""Traces a contraction for `explain`, and finds the route of each of its steps."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_cutensor import _dtypes
from jax_cutensor._algorithms import xla
from jax_cutensor._api import arguments
from jax_cutensor._api.explanation import Explanation, Step
from jax_cutensor._network import evaluation, imagined, memory
from jax_cutensor._network.paths import Optimize
from jax_cutensor._network.request import Request
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._primitive import placement
from jax_cutensor._tuning.records import Decision
from jax_cutensor._tuning.tuning_queue import TuningQueue, Use


def explain(
    subscripts: Any,
    /,
    *operands: Any,
    optimize: Optimize = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    conjugate: Sequence[bool] | None = None,
    max_intermediate_bytes: float | str | None = None,
    strip_exponent: bool = False,
) -> Explanation:
    """Named like the public function, so that a bad keyword's error names that."""
    request, arrays = arguments.read(
        (subscripts, *operands),
        optimize=optimize,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        conjugate=conjugate,
        max_intermediate_bytes=max_intermediate_bytes,
        strip_exponent=strip_exponent,
    )
    schedule = request.schedule
    if not schedule.network.is_static:
        raise ValueError("explain needs concrete shapes, but some sizes are symbolic.")
    work = _trace(request, arrays, schedule.widths)
    pairs = [item for item in work.values() if isinstance(item, Pair)]
    shards = collections.deque(imagined.shards(request, arrays, pairs))
    numbers = [number for number, item in work.items() if isinstance(item, Pair)]
    uses = [
        (shard.pair, Use(runs=1 if number in schedule.hoisted else schedule.slices))
        for number, shard in zip(numbers, shards, strict=True)
        if _why_no_choice(shard.pair) is None
    ]
    queue = placement.queue_of(uses, shards[0].target.hardware) if uses else None
    steps, flops = [], 0
    for number, item in work.items():
        if isinstance(item, Pair):
            step = _pair_step(item, shards.popleft(), queue)
        else:
            step = single_step(*item)
        if number in schedule.hoisted:
            reason = f"{step.reason}; it runs once, before the slices"
            step = dataclasses.replace(step, reason=reason)
        steps.append(step)
        flops += step.flops * (1 if number in schedule.hoisted else schedule.slices)
    unsliced_flops = flops
    if schedule.cuts:
        unsliced_flops = sum(
            item.flops if isinstance(item, Pair) else single_step(*item).flops
            for item in _trace(request, arrays, dict(schedule.network.extents)).values()
        )
    return Explanation(
        flops=flops,
        largest_intermediate_bytes=max((s.result_bytes for s in steps[:-1]), default=0),
        slices=schedule.slices,
        steps=tuple(steps),
        unsliced_flops=unsliced_flops,
    )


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
    if max(tensor.size for tensor in pair.tensors) > memory.MOST_ELEMENTS:
        return "no memory could hold it"
    if not _dtypes.is_supported(pair.out.dtype):
        return "the result is an integer, bool or 8-bit type"
    return None


def _decide(shard: imagined.Shard, queue: TuningQueue[Pair] | None) -> Decision:
    def on_xla(reason: str) -> Decision:
        return Decision(xla.Xla.route, xla.Plan(), reason)

    if reason := _why_no_choice(shard.pair):
        return on_xla(reason)
    decision = placement.decide(shard.pair, shard.target, queue)
    if shard.target.is_imagined and shard.target.options.route == "auto":
        return on_xla(without_a_gpu(decision))
    return decision


def without_a_gpu(imagined: Decision) -> str:
    return f"no GPU here; on one, the rules say {imagined.route}: {imagined.reason}"


def _pair_step(
    pair: Pair, shard: imagined.Shard, queue: TuningQueue[Pair] | None
) -> Step:
    canonical, decision = shard.pair.canonical(), _decide(shard, queue)
    arithmetic = pair.out.dtype.name
    if _dtypes.is_supported(pair.out.dtype):
        arithmetic = decision.plan.arithmetic(canonical)
        is_on_cpu = decision.route == "xla" and shard.target.gpu is None
        if arithmetic == "tf32" and is_on_cpu:
            arithmetic = "float32"
    return Step(
        subscripts=str(pair.subscripts),
        operands=(str(pair.lhs), str(pair.rhs)),
        flops=pair.flops,
        bytes=pair.bytes,
        result_bytes=pair.out.bytes,
        workspace_bytes=decision.plan.workspace(canonical),
        arithmetic=arithmetic,
        route=decision.route,
        reason=decision.reason + shard.remark,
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
