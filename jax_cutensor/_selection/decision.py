"""The outcomes of route selection for one pair."""

import dataclasses

from jax_cutensor._routes import Plan


@dataclasses.dataclass(frozen=True)
class Decision:
    plan: Plan
    reason: str
    timings_ms: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Contest:
    """The routes among which only a measurement can choose with certainty.

    Attributes:
      without_xla: why XLA is not among them, if it is not.
    """

    kernel: bool
    cutensor: bool
    without_xla: str | None = None
