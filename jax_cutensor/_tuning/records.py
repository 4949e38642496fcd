"""The result of measuring an algorithm, and the decision that a choice ends in."""

import dataclasses
import math
from typing import Any, TypeAlias

from jax_cutensor._algorithms.plans import Plan
from jax_cutensor._algorithms.protocol import Algorithm

NOISE = 1.015  # Two times within this ratio count as a tie.


@dataclasses.dataclass(frozen=True)
class Record:
    """What measuring one algorithm on one problem found.

    Attributes:
      plan, ms: its best plan and that plan's time, if any plan could be timed.
      timings_ms: each plan that was timed, by name.
      remark: why it refused the problem, or what failed.
      is_refusal: whether it should not be tried even without a measurement.
    """

    plan: Plan | None = None
    ms: float = math.inf
    timings_ms: dict[str, float] = dataclasses.field(default_factory=dict)
    remark: str = ""
    is_refusal: bool = False


Records: TypeAlias = dict[Algorithm[Any], Record]


@dataclasses.dataclass(frozen=True)
class Decision:
    route: str
    plan: Plan
    reason: str
    timings_ms: dict[str, float] = dataclasses.field(default_factory=dict)
