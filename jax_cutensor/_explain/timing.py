"""Finds the route of each task of a program, and the time of one run on it."""

import dataclasses
import math
import statistics
from typing import Any, NamedTuple

from jax_cutensor import _cost
from jax_cutensor._algorithms import DENSE, xla
from jax_cutensor._algorithms.solvers.problem import Factorisation
from jax_cutensor._algorithms.target import Target
from jax_cutensor._explain.tasks import Choice, Fixed, Task, Tasks
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._primitive import solving
from jax_cutensor._tuning import chooser
from jax_cutensor._tuning.tuning_queue import TuningQueue, Use
from jax_cutensor.sparse._algorithms import FOR_PAIRS
from jax_cutensor.sparse._blocks.problems import SparsePair

# Choosing for a pair that is not small can take a search of a tenth of a second.
MOST_CHOICES = 100
UNDECIDED = "undecided"


class Timing(NamedTuple):
    """The time of one run of a task, the route or the solver that takes it, and why."""

    ms: float
    route: str = ""
    reason: str = ""


def timings(tasks: Tasks, target: Target) -> dict[Task, Timing]:
    """Only the costliest pairs get a route. The rest are taken to gain as much."""
    on_xla = {task: xla_ms(task, target) for task in tasks.choices(Pair)}
    large = [task for task in on_xla if not target.is_small(task.problem)]
    large.sort(key=lambda task: tasks.runs[task] * on_xla[task], reverse=True)
    chosen, left = large[:MOST_CHOICES], dict.fromkeys(large[MOST_CHOICES:])
    # The chooser looks ahead on its queue, so the others must not be on it.
    uses = (
        (task.problem, Use(math.ceil(tasks.runs[task]), tasks.calls[task]))
        for task in tasks.choices(Pair, SparsePair)
        if task not in left
    )
    queue = TuningQueue(uses, target.hardware)
    found = {x: _timing(x, target, queue) for x in tasks.runs if x not in left}
    if left:
        share = statistics.fmean(found[task].ms / on_xla[task] for task in chosen)
        reason = "the program has too many costlier pairs"
        found |= {x: Timing(share * on_xla[x], UNDECIDED, reason) for x in left}
    return found


def plain_ms(task: Task, target: Target) -> float:
    """The time without `accelerate`, when XLA runs the pairs that a task stands for."""
    if isinstance(task, Fixed) or not isinstance(task.problem, Pair):
        return _timing(task, target).ms
    if task.merged == 1:
        return xla_ms(task, target)
    link = xla.dot_time(_likely_link(task.problem, task.merged), target)
    return task.merged * link.likely_ms + _sum_ms(task, target)


def xla_ms(task: Choice, target: Target) -> float:
    """The time of a dense pair on XLA."""
    assert isinstance(task.problem, Pair)
    return xla.dot_time(task.problem, target).likely_ms + _sum_ms(task, target)


def _sum_ms(task: Choice, target: Target) -> float:
    """The time of the separate kernel in which XLA adds a product to a tensor."""
    size = task.problem.tensors[-1].bytes
    return _cost.pass_ms(3 * size, target.hardware) if task.adds else 0.0


def _likely_link(merged: Pair, count: int) -> Pair:
    """One of the pairs that were merged, which the jaxpr no longer has.

    XLA's time depends on the operator's width. The operators are taken to be alike,
    and each to share half its modes with the one before it.
    """
    operator, _, state = sorted(merged.tensors, key=lambda tensor: tensor.size)
    entries = operator.size // merged.size(merged.batch_modes)
    width = max(2, round(entries ** (1 / (count + 1))))
    side = max(2, math.isqrt(state.size // width))
    shape = side, width, side
    return Pair(
        Tensor("ab", (width, width), operator.dtype),
        Tensor("cbd", shape, state.dtype),
        Tensor("cad", shape, merged.product_dtype),
        merged.precision,
    )


def _timing(
    task: Task, target: Target, queue: TuningQueue[Any] | None = None
) -> Timing:
    if isinstance(task, Fixed):
        return Timing(task.ms)
    problem, target = task.problem, dataclasses.replace(target, options=task.options)
    if isinstance(problem, Factorisation):
        steps = [solving.decide(step, target) for step in solving.steps(problem)]
        solvers = ", then ".join(str(decision.plan) for decision, _ in steps)
        return Timing(sum(ms for _, ms in steps), solvers, steps[-1][0].reason)
    algorithms: Any = DENSE if isinstance(problem, Pair) else FOR_PAIRS
    try:
        decision, ms = chooser.foresee(problem, algorithms, target, queue)
    except ValueError as error:
        error.add_note(f"The contraction was {problem}.")
        raise
    if isinstance(decision.plan, xla.Plan):
        ms = xla_ms(task, target)
    elif task.adds:
        ms += target.hardware.memory_ms(problem.tensors[-1].bytes)
    elif math.isinf(ms):  # An algorithm of last resort promises nothing.
        ms = target.hardware.floor_ms(problem)
    return Timing(ms, decision.route, decision.reason)
