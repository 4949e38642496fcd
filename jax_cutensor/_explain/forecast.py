"""Estimates the times of a survey's contractions, on the routes that they take."""

import dataclasses
import math
import statistics
from typing import Any, NamedTuple

from jax_cutensor import _cost
from jax_cutensor._algorithms import DENSE, modest_dots, traits, xla
from jax_cutensor._algorithms.target import Target
from jax_cutensor._explain.survey import Contraction, Survey
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._tuning import chooser
from jax_cutensor._tuning.tuning_queue import TuningQueue, Use
from jax_cutensor.sparse._lowering import BLOCK_SPARSE

# Choosing for a pair that is not small can take a search of a tenth of a second.
MOST_CHOICES = 100
UNDECIDED = "undecided"

# A transpose takes this many times as long as a plain copy. The factor was fitted to
# ten programs on an H100.
_TRANSPOSING = 1.5


class Forecast(NamedTuple):
    """The route of a contraction, why it is taken, and the time of one run."""

    route: str
    reason: str
    ms: float


def forecasts(survey: Survey, target: Target) -> dict[Contraction, Forecast]:
    """A route and a time for each contraction.

    Only the costliest pairs get a route. The rest are taken to gain as much on average.
    """
    contractions = [work for work in survey.runs if isinstance(work, Contraction)]
    on_xla = {work: xla_ms(work, target) for work in contractions if work.is_dense}
    large = [work for work in on_xla if not target.is_small(work.problem)]
    large.sort(key=lambda work: survey.runs[work] * on_xla[work], reverse=True)
    chosen, left = large[:MOST_CHOICES], set(large[MOST_CHOICES:])
    # The chooser looks ahead on its queue, so the others must not be on it.
    decided = [work for work in contractions if work not in left]
    uses = (
        (work.problem, Use(math.ceil(survey.runs[work]), survey.calls[work]))
        for work in decided
    )
    queue = TuningQueue(uses, target.hardware)
    found = {work: _forecast(work, target, queue) for work in decided}
    if left:
        share = statistics.fmean(found[work].ms / on_xla[work] for work in chosen)
        reason = "the program has too many costlier pairs"
        found |= {
            work: Forecast(UNDECIDED, reason, share * on_xla[work])
            for work in large[MOST_CHOICES:]
        }
    return found


def plain_ms(work: Contraction, target: Target) -> float:
    """The time in plain JAX of the pairs that a dense contraction stands for."""
    if work.merged == 1:
        return xla_ms(work, target)
    assert isinstance(work.problem, Pair)
    link = Contraction(_likely_link(work.problem, work.merged), work.options)
    return work.merged * xla_ms(link, target) + _sum_ms(work, target)


def xla_ms(work: Contraction, target: Target) -> float:
    """The time of a dense contraction on XLA's dot.

    XLA's estimate leans low, so that another route is taken only where it is sure to
    win. That would hide gains here, so the two costs that it understates are added.
    """
    pair, hardware = work.problem, target.hardware
    assert isinstance(pair, Pair)
    ms, copied = xla.Xla().estimate(pair, target).ms, xla.copied_bytes(pair)
    if pair.is_matrix_product and traits.starves_cublas(pair):
        ms = max(ms, modest_dots.estimate(pair, copied, hardware).ms)
    ms += (_TRANSPOSING - 1) * hardware.memory_ms(2 * copied)
    return ms + _sum_ms(work, target)


def _sum_ms(work: Contraction, target: Target) -> float:
    """The time of the separate pass in which XLA adds a product to a tensor."""
    size = work.problem.tensors[-1].bytes
    return _cost.pass_ms(3 * size, target.hardware) if work.adds else 0.0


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


def _forecast(work: Contraction, target: Target, queue: TuningQueue[Any]) -> Forecast:
    problem, hardware = work.problem, target.hardware
    target = dataclasses.replace(target, options=work.options)
    algorithms: Any = DENSE if work.is_dense else BLOCK_SPARSE
    try:
        decision, ms = chooser.foresee(problem, algorithms, target, queue)
    except ValueError as error:
        error.add_note(f"The contraction was {problem}.")
        raise
    if isinstance(decision.plan, xla.Plan):
        ms = xla_ms(work, target)
    elif work.adds:
        ms += hardware.memory_ms(problem.tensors[-1].bytes)
    elif math.isinf(ms):  # An algorithm of last resort promises nothing.
        ms = hardware.floor_ms(problem)
    return Forecast(decision.route, decision.reason, ms)
