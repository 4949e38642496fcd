"""Plans and traces the pair that one device sees."""

import dataclasses
import logging
from typing import Any

import jax

from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import Plan, xla
from jax_cutensor._selection.choice import Target, choose

_logger = logging.getLogger("jax_cutensor")


@dataclasses.dataclass(frozen=True)
class Planner:
    """Chooses routes for one use of the primitive.

    Attributes:
      whole: the pair as it was written, before any division among devices.
    """

    whole: Pair
    options: Options
    target: Target

    def plan(self, local: Pair) -> Plan:
        try:
            decision = choose(local.canonical(), self.options, self.target)
            if decision.plan.route == "cutensor":
                self.target.load_cutensor()
        except (ValueError, RuntimeError) as error:
            error.add_note(f"The contraction was {self.whole}.")
            raise
        if local != self.whole:
            _logger.info(
                "%s is %s on each device, and runs on %s: %s",
                *(self.whole, local, decision.plan, decision.reason),
            )
        return decision.plan

    def leave_to_xla(self, obstacle: str) -> None:
        """Says why XLA gets the whole pair, or raises if another route was named."""
        target = dataclasses.replace(self.target, obstacle=obstacle)
        dataclasses.replace(self, target=target).plan(self.whole)
        _logger.info("%s is left to XLA's partitioner: %s", self.whole, obstacle)


def emit(plan: Plan, pair: Pair, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    if isinstance(plan, xla.Plan) and plan.keeps_modes(pair):
        return xla.contract(pair, lhs, rhs)
    # XLA would fuse the reshapes into its transposes, and so get every mode back.
    is_fenced = plan.route == "xla" and xla.may_not_compile(pair)
    fence: Any = jax.lax.optimization_barrier if is_fenced else lambda x: x
    canonical = pair.canonical()
    lhs, rhs = fence(
        (lhs.reshape(canonical.lhs.shape), rhs.reshape(canonical.rhs.shape))
    )
    result: jax.Array = fence(plan.emit(canonical, lhs, rhs, name=str(pair)))
    return result.reshape(pair.out.shape)
