"""The outcome of route selection for one pair."""

import dataclasses

from jax_cutensor._routes import Plan


@dataclasses.dataclass(frozen=True)
class Decision:
    plan: Plan
    reason: str
    timings_ms: dict[str, float] = dataclasses.field(default_factory=dict)
