"""Lowers a pair, in the way that suits how it is divided among devices."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_cutensor import _compat, _meshes
from jax_cutensor._addition import Addition
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import Options
from jax_cutensor._primitive import (
    adding,
    auto_axes,
    explicit_axes,
    local,
    overwriting,
    pair_counts,
    partition,
    placement,
    updates,
)
from jax_cutensor._primitive.definition import contract_p, to_pair

_logger = logging.getLogger("jax_cutensor")


def register() -> None:
    for primitive, rule in ((contract_p, lower), (adding.contract_add_p, lower_sum)):
        mlir.register_lowering(primitive, functools.partial(rule, is_cuda=False))
        mlir.register_lowering(primitive, functools.partial(rule, is_cuda=True), "cuda")


def lower_sum(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    is_cuda: bool,
    addition: Addition,
    options: Options,
    out_sharding: NamedSharding | None,
    merged: int,
    **params: Any,
) -> Any:
    """Lowers a pair with its sum. If devices share the pair, XLA adds separately."""
    avals: list[Any] = list(ctx.avals_in)
    is_divided = any(map(_compat.is_divided, [*avals, *ctx.avals_out]))
    if is_divided or _compat.devices_to_divide_among(ctx) > 1:

        def apart(lhs: jax.Array, rhs: jax.Array, addend: jax.Array) -> jax.Array:
            product = contract_p.bind(
                lhs,
                rhs,
                options=options,
                out_sharding=out_sharding,
                merged=merged,
                **params,
            )
            return adding.add_apart(product, addend, addition)

        return mlir.lower_fun(apart, multiple_results=False)(ctx, *operands)

    addition = overwriting.resolved(addition, params["subscripts"], avals[2])
    pair = to_pair(*avals[:2], **params)
    target = Target.of_lowering(ctx, options, is_cuda=is_cuda)
    plan = local.plan(pair, pair, target, pair_counts.queue(target))
    emit = functools.partial(local.emit_sum, plan, pair, addition)
    return _on_one_device(emit, ctx, operands, is_cuda)


def _on_one_device(
    emit: Callable[..., jax.Array],
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    is_cuda: bool,
) -> Any:
    if is_cuda:
        emit = updates.guarded(emit, ctx.avals_out[0])
    return mlir.lower_fun(emit, multiple_results=False)(ctx, *operands)


def lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    is_cuda: bool,
    options: Options,
    out_sharding: NamedSharding | None,
    merged: int,
    **params: Any,
) -> Any:
    pair = to_pair(*ctx.avals_in, **params)
    target = Target.of_lowering(ctx, options, is_cuda=is_cuda)
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    specs = [aval.sharding.spec for aval in avals]
    devices = _compat.devices_to_divide_among(ctx)
    emit: Callable[..., jax.Array] | None = None
    if devices == 1 and not any(any(spec.partitions) for spec in specs):
        plan = local.plan(pair, pair, target, pair_counts.queue(target))
        emit = functools.partial(local.emit, plan, pair)
        return _on_one_device(emit, ctx, operands, is_cuda)

    mesh = _meshes.common_mesh(*(aval.sharding for aval in avals))
    sharded = placement.Sharded(
        mesh.shape,
        partition.of_specs(pair, specs, mesh.shape),
        is_explicit=devices == math.prod(mesh.shape[a] for a in mesh.explicit_axes),
        is_in_shard_map=_compat.is_in_shard_map(ctx),
        has_devices=_compat.has_devices(ctx),
    )
    target, division = placement.place(pair, target, sharded)
    if division is None:
        local.plan(pair, pair, target)  # This raises if another route was named.
        _logger.info("%s is left to XLA's partitioner: %s", pair, target.obstacle)
    elif sharded.is_explicit:
        emit = explicit_axes.on_shards(division, target, mesh, specs[-1])
    else:
        ctx, placeholders = _compat.with_named_devices(ctx)
        emit = auto_axes.on_shards(pair, target, placeholders)
        if mesh.explicit_axes:
            emit = _meshes.with_auto_axes(emit, NamedSharding(mesh, specs[-1]))

    # XLA gets the modes as written, as merging a sharded one would cost an all-gather.
    emit = emit or functools.partial(xla.contract, pair, out_sharding=out_sharding)
    return mlir.lower_fun(emit, multiple_results=False)(ctx, *operands)
