"""Traces a function for `explain`, and adds up its times as it is and accelerated."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_cutensor import _meshes
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.solvers import cusolver_times
from jax_cutensor._algorithms.solvers.problem import NAMES
from jax_cutensor._algorithms.target import Target
from jax_cutensor._api.accelerate import accelerate
from jax_cutensor._api.program_explanation import (
    FactorisationGroup,
    PairGroup,
    Part,
    ProgramExplanation,
)
from jax_cutensor._explain import forecast, gradients
from jax_cutensor._explain.forecast import Forecast
from jax_cutensor._explain.survey import (
    Chore,
    Contraction,
    Solving,
    Survey,
    Work,
    survey,
)
from jax_cutensor._network import imagined
from jax_cutensor._primitive import solving
from jax_cutensor._program.node import SMALLNESS
from jax_cutensor._program.rewriting import rewrite
from jax_cutensor._program.rules.factorisations import truncate_svds

_PAIRS, _BLOCK_SPARSE = "pairs", "block-sparse contractions"
_HIDDEN_GRADIENT = (
    "These times are for accelerate around the whole function. It takes a gradient, "
    "and grad(accelerate(f)) there may merge more: explain that gradient alone to see."
)


def explain(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ProgramExplanation:
    arrays = [x for x in jax.tree.leaves((args, kwargs)) if _is_array(x)]
    target, device = imagined.imagined_target(arrays)
    jaxpr = _trace(fn, args, kwargs, arrays)
    plain = survey(jaxpr, target)
    rewritten = rewrite(truncate_svds(jaxpr), target.options)
    ours = plain if rewritten is jaxpr else survey(rewritten, target)
    report = functools.partial(
        _report, plain, arrays=arrays, target=target, device=device
    )
    outside = report(ours)
    if not plain.is_gradient or _has_merged(plain):
        return outside

    # Merging before differentiating shortens the backward pass too.
    reordered = gradients.with_primal(fn, accelerate)
    if reordered is fn:
        return _with_caveat(outside, _HIDDEN_GRADIENT) if _may_merge(plain) else outside
    ours = survey(_trace(reordered, args, kwargs, arrays), target)
    if not _has_merged(ours):
        return outside
    inside = report(ours)
    if outside.accelerated_ms < inside.accelerated_ms:
        return _with_caveat(
            outside, _orders("accelerate(grad(f))", "grad(accelerate(f))", inside)
        )
    return _with_caveat(
        inside, _orders("grad(accelerate(f))", "accelerate(grad(f))", outside)
    )


def _report(
    plain: Survey, ours: Survey, *, arrays: list[Any], target: Target, device: str
) -> ProgramExplanation:
    forecasts = forecast.forecasts(ours, target)
    pairs = [
        _group(work, ours.runs[work], found, target)
        for work, found in forecasts.items()
        if work.is_dense
    ]
    pairs.sort(key=lambda group: group.runs * group.ms, reverse=True)
    solved = [
        _factorisations(work, runs, target)
        for work, runs in ours.runs.items()
        if isinstance(work, Solving)
    ]
    solved.sort(key=lambda group: group.runs * group.ms, reverse=True)
    parts = _parts(plain, ours, forecasts, target)
    return ProgramExplanation(
        device=device,
        pairs=tuple(pairs),
        factorisations=tuple(solved),
        parts=parts,
        caveats=(*sorted(ours.caveats), *_caveats(plain, pairs, arrays)),
        bound=_bound(parts, ours, forecasts, target),
    )


def _has_merged(found: Survey) -> bool:
    return any(isinstance(work, Contraction) and work.merged > 1 for work in found.runs)


def _may_merge(found: Survey) -> bool:
    """Whether any pair applies a small operator to a large tensor."""
    dense = (x for x in found.runs if isinstance(x, Contraction) and x.is_dense)
    sizes = (sorted(t.bytes for t in work.problem.tensors[:2]) for work in dense)
    return any(small * SMALLNESS <= large for small, large in sizes)


def _orders(best: str, other: str, report: ProgramExplanation) -> str:
    return (
        f"These times are for {best}. The other order, {other}, should run at "
        f"{report.speedup:.1f} times the plain speed."
    )


def _with_caveat(report: ProgramExplanation, caveat: str) -> ProgramExplanation:
    return dataclasses.replace(report, caveats=(*report.caveats, caveat))


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _trace(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    arrays: list[Any],
) -> Any:
    """A jaxpr from the arrays in the arguments to those in the result."""

    @functools.wraps(fn, updated=())  # JAX's errors then name the user's function.
    def on_arrays(*tracers: jax.Array) -> list[jax.Array]:
        left = iter(tracers)
        given = jax.tree.map(
            lambda x: next(left) if _is_array(x) else x, (args, kwargs)
        )
        result = fn(*given[0], **given[1])
        return [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)]

    jaxpr = jax.make_jaxpr(on_arrays)(*arrays)
    if not (jaxpr.out_avals or jaxpr.effects):
        raise ValueError(
            "The function returns no array, so jit would compute nothing. If its "
            "result is an object that holds arrays, register the type as a pytree."
        )
    return jaxpr


def _group(
    work: Contraction, runs: float, found: Forecast, target: Target
) -> PairGroup:
    lhs, rhs, out = work.problem.tensors
    return PairGroup(
        subscripts=f"{lhs.modes},{rhs.modes}->{out.modes}",
        operands=(str(lhs), str(rhs)),
        runs=runs,
        route=found.route,
        reason=found.reason,
        ms=found.ms,
        xla_ms=forecast.xla_ms(work, target),
        merged=work.merged,
        adds=work.adds and found.route != xla.Xla.route,
    )


def _factorisations(work: Solving, runs: float, target: Target) -> FactorisationGroup:
    problem, target = work.problem, dataclasses.replace(target, options=work.options)
    steps = [solving.decide(step, target) for step in solving.steps(problem)]
    return FactorisationGroup(
        kind=_kind(work),
        matrices=str(problem.tensors[0]),
        runs=runs,
        solver=", then ".join(str(decision.plan) for decision, _ in steps),
        reason=steps[-1][0].reason,
        ms=sum(ms for _, ms in steps),
        jax_ms=cusolver_times.of_factorisation(problem, target.hardware),
    )


def _parts(
    plain: Survey,
    ours: Survey,
    forecasts: Mapping[Contraction, Forecast],
    target: Target,
) -> tuple[Part, ...]:
    """The time of each kind of work. Block-sparse work counts alike in both totals."""
    totals: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0, 0])

    def our_ms(work: Work) -> float:
        if isinstance(work, Solving):
            return _factorisations(work, 1, target).ms
        return work.ms if isinstance(work, Chore) else forecasts[work].ms

    for work, runs in ours.runs.items():
        totals[_kind(work)][0] += runs
        totals[_kind(work)][2] += runs * our_ms(work)
    for work, runs in plain.runs.items():
        if not isinstance(work, Contraction):
            totals[_kind(work)][1] += runs * our_ms(work)
        elif work.is_dense:
            totals[_PAIRS][1] += runs * forecast.plain_ms(work, target)
    totals[_BLOCK_SPARSE][1] = totals[_BLOCK_SPARSE][2]
    parts = [Part(kind, *sums) for kind, sums in totals.items() if any(sums)]
    return tuple(sorted(parts, key=lambda part: part.accelerated_ms, reverse=True))


def _kind(work: Work) -> str:
    if isinstance(work, Solving):
        return NAMES[work.problem.routine]
    if isinstance(work, Chore):
        return work.kind
    return _PAIRS if work.is_dense else _BLOCK_SPARSE


def _bound(
    parts: tuple[Part, ...],
    ours: Survey,
    forecasts: Mapping[Contraction, Forecast],
    target: Target,
) -> str:
    """A sentence on what takes most of the accelerated time."""
    times: dict[str, float] = collections.defaultdict(float)
    for work, runs in ours.runs.items():
        if isinstance(work, Contraction) and work.is_dense:
            found = forecasts[work]
            times[_pair_kind(work, found, target)] += runs * found.ms
    for part in parts:
        if part.kind != _PAIRS:
            gains = part.kind in NAMES.values() and part.accelerated_ms < part.plain_ms
            kind = part.kind + ", which accelerate does not speed up" * (not gains)
            times[kind] = part.accelerated_ms
    total = sum(times.values())
    if not total:
        return "It has nothing to compute."
    largest = max(times, key=times.__getitem__)
    return f"Of the accelerated time, {times[largest] / total:.0%} is {largest}."


def _pair_kind(work: Contraction, found: Forecast, target: Target) -> str:
    problem, hardware = work.problem, target.hardware
    if target.is_small(problem):
        return "pairs so small that they cost only their launches"
    if hardware.arithmetic_ms(problem) > hardware.memory_ms(problem.bytes):
        return "pairs that are limited by arithmetic"
    if found.route == xla.Xla.route:
        return "pairs that stay with XLA"
    return "pairs that are limited by memory"


def _caveats(plain: Survey, pairs: list[PairGroup], arrays: list[Any]) -> Iterator[str]:
    if _has_merged(plain):
        yield (
            "The function has merged pairs already, so its plain time is inferred. "
            "Explain it without accelerate for a closer figure."
        )
    if any(group.route == forecast.UNDECIDED for group in pairs):
        yield (
            f"Routes were chosen for the {forecast.MOST_CHOICES} costliest pairs. The "
            "others are taken to gain as much."
        )
    if any(count > 1 for x in arrays for count in _meshes.shard_counts(x)):
        yield "The arguments are sharded, but the times are those of one GPU."
