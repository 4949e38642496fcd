"""Plans and traces the pair that one device sees."""

import logging
from typing import Any

import jax

from jax_cutensor._addition import Addend, Addition
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.plans import AddingPlan, Plan
from jax_cutensor._algorithms.target import Target
from jax_cutensor._pair import Pair
from jax_cutensor._primitive import adding, placement
from jax_cutensor._tuning.tuning_queue import TuningQueue

_logger = logging.getLogger("jax_cutensor")


def plan(
    whole: Pair, shard: Pair, target: Target, queue: TuningQueue[Pair] | None = None
) -> Plan:
    """The plan for one device's `shard` of the pair `whole`, which may be all of it."""
    try:
        decision = placement.decide(shard, target, queue)
    except (ValueError, RuntimeError) as error:
        error.add_note(f"The contraction was {whole}.")
        raise
    if shard != whole:
        _logger.info(
            "%s is %s on each device, and runs on %s: %s",
            *(whole, shard, decision.plan, decision.reason),
        )
    return decision.plan


def emit(chosen: Plan, pair: Pair, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    if isinstance(chosen, xla.Plan) and chosen.keeps_modes(pair):
        return xla.contract(pair, lhs, rhs)
    # XLA would fuse the reshapes into its transposes, and so get every mode back.
    is_fenced = isinstance(chosen, xla.Plan) and xla.may_not_compile(pair)
    fence: Any = jax.lax.optimization_barrier if is_fenced else lambda x: x
    canonical = pair.canonical()
    lhs, rhs = fence(
        (lhs.reshape(canonical.lhs.shape), rhs.reshape(canonical.rhs.shape))
    )
    result: jax.Array = fence(chosen.emit(canonical, lhs, rhs, name=str(pair)))
    return result.reshape(pair.out.shape)


def emit_sum(
    chosen: Plan,
    pair: Pair,
    addition: Addition,
    lhs: jax.Array,
    rhs: jax.Array,
    addend: jax.Array,
) -> jax.Array:
    """The sum is one call if the plan can add, and else XLA adds the plain product."""
    canonical = pair.canonical()
    if not (isinstance(chosen, AddingPlan) and chosen.can_add(canonical, addition)):
        return adding.add_apart(emit(chosen, pair, lhs, rhs), addend, addition)
    lhs, rhs = lhs.reshape(canonical.lhs.shape), rhs.reshape(canonical.rhs.shape)
    total: jax.Array = chosen.emit(
        canonical, lhs, rhs, str(pair), Addend(addend, addition)
    )
    return total.reshape(pair.out.shape)
