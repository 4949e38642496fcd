"""Lowers the primitive: finds the pair that one device sees, and emits its route."""

import functools
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_cutensor import _compat, _shim
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._primitive.definition import contract_p, to_pair
from jax_cutensor._routes import Plan, xla
from jax_cutensor._selection.choice import Target, choose, planning_gpu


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
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    runs_here = is_cuda and not _compat.is_exporting(ctx)
    target = Target(
        is_cuda=is_cuda,
        is_sharded=not _compat.is_on_one_device(ctx)
        or any(any(aval.sharding.spec.partitions) for aval in avals),
        gpu=planning_gpu() if runs_here else None,
    )
    canonical = pair.canonical()
    try:
        plan = choose(canonical, options, target).plan
        if plan.route == "cutensor" and runs_here and _shim.local_gpu() is not None:
            _shim.load_cutensor()  # One process of many may not turn to XLA alone.
    except (ValueError, RuntimeError) as error:
        error.add_note(f"The contraction was {pair}.")
        raise

    # Merging a sharded mode would cost an all-gather.
    if isinstance(plan, xla.Plan) and (target.is_sharded or plan.keeps_modes(pair)):
        emit = functools.partial(xla.contract, pair, out_sharding=out_sharding)
    else:
        emit = functools.partial(_emit_canonical, plan, pair, canonical)
    return mlir.lower_fun(emit, multiple_results=False)(ctx, *operands)


def _emit_canonical(
    plan: Plan, pair: Pair, canonical: Pair, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    # XLA would fuse the reshapes into its transposes, and so get every mode back.
    is_fenced = plan.route == "xla" and xla.may_not_compile(pair)
    fence: Any = jax.lax.optimization_barrier if is_fenced else lambda x: x
    lhs, rhs = fence(
        (lhs.reshape(canonical.lhs.shape), rhs.reshape(canonical.rhs.shape))
    )
    result: jax.Array = fence(plan.emit(canonical, lhs, rhs, name=str(pair)))
    return result.reshape(pair.out.shape)
