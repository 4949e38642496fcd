"""`explain`: traces a contraction, and asks for each step what lowering would."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_cutensor import _dtypes, _shim
from jax_cutensor._api import arguments, evaluation
from jax_cutensor._api.explanation import Explanation, Step
from jax_cutensor._network.paths import Optimize
from jax_cutensor._options import current_options
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._routes import xla
from jax_cutensor._selection.choice import Target, choose, planning_gpu
from jax_cutensor._selection.decision import Decision


def explain(
    subscripts: Any,
    /,
    *operands: Any,
    optimize: Optimize = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    conjugate: Sequence[bool] | None = None,
    max_intermediate_bytes: int | None = None,
) -> Explanation:
    """Says how `contract` would run with these arguments, and why.

    Operands may be `jax.ShapeDtypeStruct`s. On a GPU, this measures what `contract`
    would, and so saves `contract` from doing it.

    Returns:
      A frozen object that prints as a table. It has `flops`,
      `largest_intermediate_bytes`, `slices`, `steps` and `unsliced_flops`.
    """
    request, arrays = arguments.read(
        (subscripts, *operands),
        optimize=optimize,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        conjugate=conjugate,
        max_intermediate_bytes=max_intermediate_bytes,
    )
    schedule = request.schedule
    if not schedule.network.is_static:
        raise ValueError(
            "explain needs concrete shapes, but some extents are symbolic."
        )
    target = _target(arrays, request.out_sharding)
    steps = tuple(
        _pair_step(item, target) if isinstance(item, Pair) else _single_step(*item)
        for item in _trace(request, arrays, schedule.slice_extents)
    )
    flops = unsliced_flops = schedule.slices * sum(step.flops for step in steps)
    if schedule.parts:
        unsliced_flops = sum(
            item.flops if isinstance(item, Pair) else _single_step(*item).flops
            for item in _trace(request, arrays, dict(schedule.network.extents))
        )
    return Explanation(
        flops=flops,
        largest_intermediate_bytes=max((s.result_bytes for s in steps[:-1]), default=0),
        slices=schedule.slices,
        steps=steps,
        unsliced_flops=unsliced_flops,
    )


def _trace(
    request: arguments.Request, operands: Sequence[Any], extents: Mapping[str, int]
) -> list[evaluation.Work]:
    """The steps, for unsharded operands with these extents."""
    types = [
        jax.ShapeDtypeStruct(
            [extents[mode] for mode in modes], aval.dtype, weak_type=aval.weak_type
        )
        for modes, aval in zip(
            request.schedule.network.inputs, map(jax.typeof, operands), strict=True
        )
    ]
    work: list[evaluation.Work] = []
    request = dataclasses.replace(request, out_sharding=None)
    jax.eval_shape(
        functools.partial(evaluation.evaluate, request, observe=work.append), *types
    )
    return work


def _is_sharded(operands: Sequence[Any], out_sharding: NamedSharding | None) -> bool:
    """All of a mesh's devices take part, even in a pair that is replicated."""
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in operands),
    ]
    if out_sharding is not None:
        meshes.append(out_sharding.mesh.abstract_mesh)
    return any(
        size > 1 and axis not in mesh.manual_axes
        for mesh in meshes
        for axis, size in mesh.shape.items()
    )


def _target(operands: Sequence[Any], out_sharding: NamedSharding | None) -> Target:
    is_sharded = _is_sharded(operands, out_sharding)
    operands = [x for x in operands if not isinstance(x, jax.core.Tracer)]
    gpu = _shim.local_gpu()
    # As for `jit`: committed operands say where it runs, and else the default device.
    committed = [x for x in operands if getattr(x, "committed", False)]
    place = (
        next(iter(committed[0].devices())) if committed else jax.default_device.value
    )
    is_cuda = gpu is not None and getattr(place, "platform", place) in (
        None,
        gpu.platform,
    )
    return Target(
        is_cuda=is_cuda,
        is_sharded=is_sharded,
        gpu=planning_gpu() if is_cuda else None,
    )


def _decide(pair: Pair, target: Target) -> Decision:
    options = current_options()
    if target.is_cuda:
        return choose(pair, options, target)
    on_gpu = choose(
        pair, options, dataclasses.replace(target, is_cuda=True, is_imagined=True)
    )
    if options.route != "auto":
        return on_gpu
    reason = f"no GPU here; on one, the rules say {on_gpu.plan.route}: {on_gpu.reason}"
    return Decision(xla.Plan(), reason)


def _pair_step(pair: Pair, target: Target) -> Step:
    canonical = pair.canonical()
    if _dtypes.is_supported(pair.out.dtype):
        decision = _decide(canonical, target)
        arithmetic = decision.plan.arithmetic(canonical)
        if arithmetic == "tf32" and decision.plan.route == "xla" and not target.is_cuda:
            arithmetic = "float32"
    else:
        decision = Decision(xla.Plan(), "the result is an integer, bool or 8-bit type")
        arithmetic = pair.out.dtype.name
    return Step(
        subscripts=str(pair.subscripts),
        operands=(str(pair.lhs), str(pair.rhs)),
        flops=pair.flops,
        bytes=pair.bytes,
        result_bytes=pair.out.bytes,
        workspace_bytes=decision.plan.workspace(canonical),
        arithmetic=arithmetic,
        route=decision.plan.route,
        reason=decision.reason,
        timings_ms=dict(decision.timings_ms),
    )


def _single_step(operand: Tensor, result: Tensor) -> Step:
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
        route=xla.Plan.route,
        reason="it has one operand",
        timings_ms={},
    )
