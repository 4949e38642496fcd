"""Traces a function for `explain`, and adds up its times as it is and accelerated."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_cutensor import _meshes
from jax_cutensor._algorithms.solvers import cusolver_times
from jax_cutensor._algorithms.solvers.problem import NAMES, Factorisation
from jax_cutensor._algorithms.target import Target
from jax_cutensor._explain import gradients, targets, timing
from jax_cutensor._explain.program_report import (
    FactorisationGroup,
    PairGroup,
    Part,
    ProgramExplanation,
)
from jax_cutensor._explain.tasks import Choice, Fixed, Task, Tasks, tasks_of
from jax_cutensor._explain.timing import Timing
from jax_cutensor._pair import Pair
from jax_cutensor._program.node import SMALLNESS
from jax_cutensor._program.rewriting import rewrite
from jax_cutensor._program.rules.factorisations import truncate_svds

_PAIRS, _BLOCK_SPARSE = "pairs", "block-sparse contractions"
_HIDDEN_GRADIENT = (
    "These times are for accelerate around the whole function. It takes a gradient, "
    "and grad(accelerate(f)) there may merge more: explain that gradient alone to see."
)


def explain(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    accelerate: Callable[[Any], Any],
) -> ProgramExplanation:
    arrays = [x for x in jax.tree.leaves((args, kwargs)) if _is_array(x)]
    target, device = targets.imagined_target(arrays)
    jaxpr = _trace(fn, args, kwargs, arrays)
    plain = tasks_of(jaxpr, target)
    rewritten = rewrite(truncate_svds(jaxpr), target.options)
    ours = plain if rewritten is jaxpr else tasks_of(rewritten, target)
    outside = _report(plain, ours, arrays, target, device)
    if not plain.is_gradient or _has_merged(plain):
        return outside

    # Merging before differentiating shortens the backward pass too.
    reordered = gradients.with_primal(fn, accelerate)
    if reordered is fn:
        return _with_caveat(outside, _HIDDEN_GRADIENT) if _may_merge(plain) else outside
    ours = tasks_of(_trace(reordered, args, kwargs, arrays), target)
    if not _has_merged(ours):
        return outside
    inside = _report(plain, ours, arrays, target, device)
    orders = {"grad(accelerate(f))": inside, "accelerate(grad(f))": outside}
    best, other = sorted(orders, key=lambda order: orders[order].accelerated_ms)
    return _with_caveat(
        orders[best],
        f"These times are for {best}. The other order, {other}, should run at "
        f"{orders[other].speedup:.1f} times the plain speed.",
    )


def _report(
    plain: Tasks, ours: Tasks, arrays: list[Any], target: Target, device: str
) -> ProgramExplanation:
    found = timing.timings(ours, target)
    totals = {task: ours.runs[task] * each.ms for task, each in found.items()}
    pairs, factorisations = [], []
    for task in sorted(totals, key=totals.__getitem__, reverse=True):
        runs, (ms, route, reason) = ours.runs[task], found[task]
        match task:
            case Choice(Pair() as pair, _, merged, adds):
                names = str(pair.subscripts), (str(pair.lhs), str(pair.rhs))
                xla_ms, adds = timing.xla_ms(task, target), adds and route != "xla"
                group = PairGroup(*names, runs, route, reason, ms, xla_ms, merged, adds)
                pairs.append(group)
            case Choice(Factorisation() as problem):
                what = _kind(task), str(problem.tensors[0])
                jax_ms = cusolver_times.of_factorisation(problem, target.hardware)
                solved = FactorisationGroup(*what, runs, route, reason, ms, jax_ms)
                factorisations.append(solved)
    parts = _parts(plain, ours, found, target)
    return ProgramExplanation(
        device=device,
        pairs=tuple(pairs),
        factorisations=tuple(factorisations),
        parts=parts,
        caveats=(*sorted(ours.caveats), *_caveats(plain, pairs, arrays)),
        bound=_bound(parts, ours, found, target),
    )


def _has_merged(tasks: Tasks) -> bool:
    return any(task.merged > 1 for task in tasks.choices(Pair))


def _may_merge(tasks: Tasks) -> bool:
    """Whether any pair applies a small operator to a large tensor."""
    operands = (task.problem.tensors[:2] for task in tasks.choices(Pair))
    sizes = (sorted(tensor.bytes for tensor in both) for both in operands)
    return any(small * SMALLNESS <= large for small, large in sizes)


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


def _parts(
    plain: Tasks, ours: Tasks, found: Mapping[Task, Timing], target: Target
) -> tuple[Part, ...]:
    """The time of each kind of work. Block-sparse work counts alike in both totals."""
    totals: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0, 0])
    for task, runs in ours.runs.items():
        totals[_kind(task)][0] += runs
        totals[_kind(task)][2] += runs * found[task].ms
    for task, runs in plain.runs.items():
        if _kind(task) != _BLOCK_SPARSE:
            totals[_kind(task)][1] += runs * timing.plain_ms(task, target)
    totals[_BLOCK_SPARSE][1] = totals[_BLOCK_SPARSE][2]
    parts = [Part(kind, *sums) for kind, sums in totals.items() if any(sums)]
    return tuple(sorted(parts, key=lambda part: part.accelerated_ms, reverse=True))


def _kind(task: Task) -> str:
    if isinstance(task, Fixed):
        return task.kind
    if isinstance(task.problem, Factorisation):
        return NAMES[task.problem.routine]
    return _PAIRS if isinstance(task.problem, Pair) else _BLOCK_SPARSE


def _bound(
    parts: tuple[Part, ...], ours: Tasks, found: Mapping[Task, Timing], target: Target
) -> str:
    """A sentence on what takes most of the accelerated time."""
    times: dict[str, float] = collections.defaultdict(float)
    for task in ours.choices(Pair):
        ms, route, _ = found[task]
        times[_pair_kind(task, route, target)] += ours.runs[task] * ms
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


def _pair_kind(task: Choice, route: str, target: Target) -> str:
    problem, hardware = task.problem, target.hardware
    if target.is_small(problem):
        return "pairs so small that they cost only their launches"
    if hardware.arithmetic_ms(problem) > hardware.memory_ms(problem.bytes):
        return "pairs that are limited by arithmetic"
    if route == "xla":
        return "pairs that stay with XLA"
    return "pairs that are limited by memory"


def _caveats(plain: Tasks, pairs: list[PairGroup], arrays: list[Any]) -> Iterator[str]:
    if _has_merged(plain):
        yield (
            "The function has merged pairs already, so its plain time is inferred. "
            "Explain it without accelerate for a closer figure."
        )
    if any(group.route == timing.UNDECIDED for group in pairs):
        yield (
            f"Routes were chosen for the {timing.MOST_CHOICES} costliest pairs. The "
            "others are taken to gain as much."
        )
    if any(count > 1 for x in arrays for count in _meshes.shard_counts(x)):
        yield "The arguments are sharded, but the times are those of one GPU."
