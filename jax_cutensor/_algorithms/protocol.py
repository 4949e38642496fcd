"""What the chooser and the tuner know of an algorithm."""

import abc
import enum
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from jax_cutensor._algorithms.bench import Bench
from jax_cutensor._algorithms.plans import Plan, Problem, RefusedError
from jax_cutensor._algorithms.target import Target


class Fit(enum.IntEnum):
    """Only the algorithms that fit a problem best compete for it."""

    GOOD = enum.auto()
    POOR = enum.auto()  # It is not expected to gain.
    BAD = enum.auto()  # It is expected to lose much.
    LAST_RESORT = enum.auto()  # It may hang, or break a limit.


class Prospect(NamedTuple):
    """A quick verdict. A contest is measured only if a rival's estimate is in doubt."""

    fit: Fit = Fit.GOOD
    objection: str = ""
    is_in_doubt: bool = True


class Estimate(NamedTuple):
    """The time that a default plan can be trusted to reach, and a clause on why."""

    ms: float
    reason: str


P = TypeVar("P", bound=Problem)


class Algorithm(abc.ABC, Generic[P]):
    """A way to solve a problem. A method that takes a target may raise `RefusedError`.

    Attributes:
      name: how messages call it. It keys the tuning cache, so it must not change.
      route: the value of `options(route=)` that it belongs to.
      plan_type: the class of its plans.
      is_baseline: whether it is what JAX would do without us. That serves every
        problem, and takes a tie because it may fuse with its neighbours.
      is_tunable: whether it has several plans, and so is measured even with no rival.
    """

    name: ClassVar[str]
    route: ClassVar[str]
    plan_type: ClassVar[type[Any]]
    is_baseline: ClassVar[bool] = False
    is_tunable: ClassVar[bool] = False

    @abc.abstractmethod
    def prospect(self, problem: P, target: Target) -> Prospect | None:
        """A quick verdict on how well it fits. `None` means another kind of problem."""

    @abc.abstractmethod
    def estimate(self, problem: P, target: Target) -> Estimate:
        """The expected time. Where nothing is measured, the least estimate wins."""

    @abc.abstractmethod
    def default_plan(self, problem: P, target: Target) -> Plan:
        """The plan to take without a measurement."""

    def bound_ms(self, problem: P, target: Target) -> float:
        """A lower bound on the time. If a rival beats it, this algorithm is skipped."""
        return target.hardware.floor_ms(problem)

    def fusion_ms(self, problem: P, target: Target) -> float:
        """How much of its measured time should vanish by fusing with neighbours."""
        return 0.0

    def prepare(self, problem: P, target: Target) -> None:
        """Starts, in the background, what `measure` or `make_ready` would wait for."""

    def measure(self, problem: P, target: Target, bench: Bench) -> None:
        """Times its candidates on the bench, which keeps the results."""
        bench.race(self.default_plan(problem, target))

    def make_ready(self, plan: Any, problem: P, target: Target) -> None:
        """Loads or compiles what a plan needs, while it is not too late to refuse."""

    def restore(self, fields: dict[str, Any]) -> Plan:
        """Rebuilds a plan from its fields, as the tuning cache stored them."""
        plan: Plan = self.plan_type(**fields)
        return plan

    def revision(self, problem: P, target: Target) -> int:
        """The version of the candidates. Raise it to have them measured again."""
        return 1

    def environment(self, target: Target) -> str:
        """What else its timings depend on, such as its library's version."""
        return ""


def require_custom_calls(target: Target) -> None:
    if target.obstacle:
        raise RefusedError(target.obstacle)
