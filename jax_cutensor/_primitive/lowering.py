"""Lowers the primitive, in the way that suits how it is divided among devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_cutensor import _compat, _meshes
from jax_cutensor._options import Options
from jax_cutensor._primitive import auto_axes, explicit_axes, local
from jax_cutensor._primitive.definition import contract_p, to_pair
from jax_cutensor._routes import xla
from jax_cutensor._selection.choice import Target, whole_to_xla


def register() -> None:
    mlir.register_lowering(contract_p, functools.partial(lower, is_cuda=False))
    mlir.register_lowering(contract_p, functools.partial(lower, is_cuda=True), "cuda")


def lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    is_cuda: bool,
    options: Options,
    out_sharding: NamedSharding | None,
    **params: Any,
) -> Any:
    pair = to_pair(*ctx.avals_in, **params)
    target = Target.of_program(is_cuda, _compat.is_exporting(ctx))
    planner = local.Planner(pair, options, target)

    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    shardings = [aval.sharding for aval in avals]
    mesh, devices = (
        _meshes.common_mesh(*shardings),
        _compat.devices_to_divide_among(ctx),
    )
    is_explicit = devices == math.prod(mesh.shape[a] for a in mesh.explicit_axes)
    emit: Callable[..., jax.Array] | None = None
    if devices == 1 and not any(any(s.spec.partitions) for s in shardings):
        emit = functools.partial(local.emit, planner.plan(pair), pair)
    elif reason := whole_to_xla(
        pair.canonical(), options, target, knows_shards=is_explicit
    ):
        planner.leave_to_xla(reason)
    elif is_explicit:
        emit = explicit_axes.on_shards(planner, mesh, [s.spec for s in shardings])
    elif obstacle := auto_axes.obstacle(
        is_in_shard_map=_compat.is_in_shard_map(ctx),
        has_devices=_compat.has_devices(ctx),
    ):
        planner.leave_to_xla(obstacle)
    else:
        ctx, placeholders = _compat.with_named_devices(ctx)
        emit = auto_axes.on_shards(planner, placeholders)
        if mesh.explicit_axes:
            emit = _meshes.with_auto_axes(emit, NamedSharding(mesh, shardings[-1].spec))

    # XLA gets the modes as written, as merging a sharded one would cost an all-gather.
    emit = emit or functools.partial(xla.contract, pair, out_sharding=out_sharding)
    return mlir.lower_fun(emit, multiple_results=False)(ctx, *operands)
