"""Chooses the plan for a problem: by the options, by estimates, or by measurement."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Generic

from jax_cutensor._algorithms.plans import Plan, RefusedError, is_lean
from jax_cutensor._algorithms.protocol import Algorithm, Estimate, Fit, P
from jax_cutensor._algorithms.target import Target
from jax_cutensor._tuning import tuner
from jax_cutensor._tuning.records import Decision, Records
from jax_cutensor._tuning.tuning_queue import TuningQueue


def choose(
    problem: P,
    algorithms: Sequence[Algorithm[P]],
    target: Target,
    queue: TuningQueue[P] | None = None,
) -> Decision:
    """The plan to run. A route that the user named raises if it has none."""
    queue = queue or TuningQueue((), target.hardware)
    # Kernels compile in the background, while this thread goes on to search for more.
    for upcoming in queue.take_upcoming(problem):
        Contest(upcoming, algorithms, queue.target_for(upcoming, target)).prepare()

    target = queue.target_for(problem, target)
    contest = Contest(problem, algorithms, target)
    if problem.is_empty:
        plan = contest.baseline.default_plan(problem, target)
        return Decision(contest.baseline.route, plan, "a tensor is empty")

    for rivals in contest.tiers:
        records: Records = {}
        if contest.is_measured(rivals):
            records = tuner.measure(problem, rivals, target, queue.position(problem))
        if decision := contest.decide(rivals, records):
            return decision
    raise ValueError(
        f"route={target.options.route!r} cannot run this contraction: "
        f"{contest.objections() or f'it takes no {problem.kind} tensors'}. "
        "route='auto' would leave it to XLA, so change the route in options() or in "
        "JAX_CUTENSOR_ROUTE."
    )


def foresee(
    problem: P,
    algorithms: Sequence[Algorithm[P]],
    target: Target,
    queue: TuningQueue[P] | None = None,
) -> tuple[Decision, float]:
    """The decision for a problem that is not empty, and its winner's estimate in ms."""
    queue = queue or TuningQueue((), target.hardware)
    decision = choose(problem, algorithms, target, queue)
    (winner,) = (each for each in algorithms if type(decision.plan) is each.plan_type)
    return decision, winner.estimate(problem, queue.target_for(problem, target)).ms


class Contest(Generic[P]):
    """The algorithms that may run one problem, and what speaks against the others.

    Attributes:
      tiers: the algorithms, grouped from the best fit. A later tier gets its turn only
        if all those before it refuse.
    """

    def __init__(
        self, problem: P, algorithms: Sequence[Algorithm[P]], target: Target
    ) -> None:
        self._problem, self._target = problem, target
        self.baseline = next(each for each in algorithms if each.is_baseline)
        self._objections: dict[Algorithm[P], str] = {}
        self._in_doubt: set[Algorithm[P]] = set()
        route, fits = target.options.route, {}
        for algorithm in algorithms:
            if problem.is_empty or route not in ("auto", algorithm.route):
                continue
            try:
                if prospect := algorithm.prospect(problem, target):
                    fits[algorithm] = prospect.fit
                    if prospect.is_in_doubt:
                        self._in_doubt.add(algorithm)
                    if route == "auto":
                        self._objections[algorithm] = prospect.objection
            except RefusedError as refusal:
                self._objections[algorithm] = str(refusal)
        # A poor fit is one that the baseline should beat, so without that it competes.
        # On a route that was named, so does a bad one.
        top = Fit.POOR if fits.get(self.baseline) == Fit.LAST_RESORT else Fit.GOOD
        top = top if route == "auto" else Fit.BAD
        ranks = {algorithm: max(fit, top) for algorithm, fit in fits.items()}
        self.tiers: list[list[Algorithm[P]]] = [
            [algorithm for algorithm in ranks if ranks[algorithm] == rank]
            for rank in sorted(set(ranks.values()))
        ]

    @property
    def is_uncontested(self) -> bool:
        """Whether the baseline has no rival."""
        return self._problem.is_empty or self.tiers[:1] == [[self.baseline]]

    def objections(self) -> str:
        return "; ".join(dict.fromkeys(filter(None, self._objections.values())))

    def is_measured(self, rivals: Sequence[Algorithm[P]]) -> bool:
        has_choice = len(rivals) > 1 or rivals[0].is_tunable
        problem, is_in_doubt = self._problem, not self._in_doubt.isdisjoint(rivals)
        return (
            has_choice
            and is_in_doubt
            and problem.is_static
            and self._target.can_measure(problem)
        )

    def prepare(self) -> None:
        """Starts, in the background, what deciding would have to wait for."""
        if not self.tiers:
            return
        rivals = self.tiers[0]
        with contextlib.suppress(RefusedError):
            if self.is_measured(rivals):
                tuner.prepare(self._problem, rivals[0], self._target)
            elif estimates := self._estimates(rivals):
                next(iter(estimates)).prepare(self._problem, self._target)

    def decide(
        self, rivals: Sequence[Algorithm[P]], records: Records
    ) -> Decision | None:
        """Picks by the measurements, or else by estimates. `None` if all refuse."""
        refusals = {
            a: record.remark for a, record in records.items() if record.is_refusal
        }
        self._objections |= refusals
        decision, note = tuner.verdict(self._problem, records, self._target), ""
        if decision is None:
            # A measurement that found nothing, and was no refusal, lacked memory.
            shortages = [r.remark for a, r in records.items() if a not in refusals]
            left = [algorithm for algorithm in rivals if algorithm not in refusals]
            decision = self._by_estimate(left, is_memory_short=bool(shortages))
            note = f" (not measured: {shortages[0]})" if shortages else ""
        if decision is None:
            return None
        return dataclasses.replace(
            decision, reason=self._reason(decision, rivals, records) + note
        )

    def _estimates(
        self, rivals: Sequence[Algorithm[P]]
    ) -> dict[Algorithm[P], Estimate]:
        """The estimates of the rivals that do not refuse, the fastest first."""
        problem, target = self._problem, self._target
        if len(rivals) == 1 or not problem.is_static:  # Symbolic extents have none.
            return dict.fromkeys(rivals, Estimate(0, ""))
        estimates: dict[Algorithm[P], Estimate] = {}
        for algorithm in sorted(rivals, key=lambda each: not each.is_baseline):
            to_beat = min((each.ms for each in estimates.values()), default=math.inf)
            try:
                # An estimate can be slow, so a rival that has no chance gets none.
                estimates[algorithm] = (
                    algorithm.estimate(problem, target)
                    if algorithm.bound_ms(problem, target) < to_beat
                    else Estimate(math.inf, "")
                )
            except RefusedError as refusal:
                self._objections[algorithm] = str(refusal)
        # A tie goes to the algorithm that is listed first.
        ranked = sorted(estimates, key=lambda a: (estimates[a].ms, rivals.index(a)))
        return {algorithm: estimates[algorithm] for algorithm in ranked}

    def _by_estimate(
        self, rivals: Sequence[Algorithm[P]], *, is_memory_short: bool
    ) -> Decision | None:
        problem, target = self._problem, self._target
        if not (estimates := self._estimates(rivals)):
            return None
        algorithm, *others = estimates
        try:
            plan = algorithm.default_plan(problem, target)
            if is_memory_short and self.baseline in rivals:
                self._require_lean(plan)
            algorithm.make_ready(plan, problem, target)
        except RefusedError as refusal:
            self._objections[algorithm] = str(refusal)
            # A rival that had no chance against this one may have one now.
            left = [each for each in rivals if each in others]
            return self._by_estimate(left, is_memory_short=is_memory_short)
        if algorithm is self.baseline:
            hope = "only a measurement could favour another route"
            if problem.is_static and target.is_modest(problem):
                hope = "no other route should be faster"
            reason = "; ".join(filter(None, [hope * bool(others), self.objections()]))
        elif theirs := estimates.get(self.baseline):
            reason = f"{estimates[algorithm].reason}, and {theirs.reason}"
        else:
            reason = ""
        return Decision(algorithm.route, plan, reason)

    def _require_lean(self, plan: Plan) -> None:
        problem = self._problem
        theirs = self.baseline.default_plan(problem, self._target).workspace(problem)
        if not is_lean(plan.workspace(problem), theirs, problem):
            raise RefusedError("a faster plan needs more memory")

    def _reason(
        self, decision: Decision, rivals: Sequence[Algorithm[P]], records: Records
    ) -> str:
        """The decision's own reason, or else why the baseline took no part in it."""
        route, baseline = self._target.options.route, self.baseline
        if route != "auto":
            return f"route={route!r}"
        if decision.reason or baseline not in rivals:
            return decision.reason or self._objections[baseline]
        if baseline in records:
            return f"{baseline.name} was not measured: {records[baseline].remark}"
        return f"it measured faster than {baseline.name} can be"
