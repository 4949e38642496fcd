"""Traces a block-sparse contraction for `explain`, and finds each step's route."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_cutensor import _dtypes, _precision
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.target import Target
from jax_cutensor._api.explain_contraction import single_step, without_a_gpu
from jax_cutensor._api.explanation import Explanation, Step
from jax_cutensor._network import imagined, parsing
from jax_cutensor._network.paths import Optimize
from jax_cutensor._pair import Tensor
from jax_cutensor._tuning.records import Decision
from jax_cutensor.sparse import _contract, _grouped, _lowering
from jax_cutensor.sparse._matching import Term
from jax_cutensor.sparse._problem import SparsePair


def explain(
    arguments: Sequence[Any],
    optimize: Optimize = "auto",
    precision: lax.PrecisionLike = None,
) -> Explanation:
    """The report counts only stored blocks, and has the routes taken under `jit`."""
    expression, operands = parsing.split_arguments(*arguments)
    work: list[tuple[Sequence[Term], list[Tensor]]] = []

    def observe(terms: Sequence[Term], arrays: Sequence[jax.Array]) -> None:
        pairs = zip(terms, arrays, strict=True)
        work.append(
            (terms, [Tensor(t.modes, t.structure.shape, x.dtype) for t, x in pairs])
        )

    jax.eval_shape(
        lambda xs: _contract.evaluate(expression, xs, optimize, precision, observe),
        operands,
    )
    target = imagined.target_of(jax.tree.leaves(operands))
    level = _precision.parse(precision)
    steps = [
        _pair_step(*each, level, target) if len(each[0]) == 3 else _single_step(*each)
        for each in work
    ]
    flops = sum(step.flops for step in steps)
    return Explanation(
        flops=flops,
        largest_intermediate_bytes=max((s.result_bytes for s in steps[:-1]), default=0),
        slices=1,
        steps=tuple(steps),
        unsliced_flops=flops,
    )


def _described(term: Term, tensor: Tensor) -> str:
    return f"{tensor} in {len(term.structure)} blocks"


def _single_step(terms: Sequence[Term], tensors: Sequence[Tensor]) -> Step:
    stored = (
        dataclasses.replace(tensor, shape=_flat_shape(term))
        for term, tensor in zip(terms, tensors, strict=True)
    )
    operands = (_described(terms[0], tensors[0]),)
    return dataclasses.replace(single_step(*stored), operands=operands)


def _flat_shape(term: Term) -> tuple[int, ...]:
    """A shape of the term's rank, and of its stored size."""
    return (term.structure.size, *(1 for _ in term.modes))[: len(term.modes)]


def _pair_step(
    terms: Sequence[Term],
    tensors: Sequence[Tensor],
    precision: _precision.Precision,
    target: Target,
) -> Step:
    lhs, rhs, out = tensors
    is_supported = _dtypes.is_supported(out.dtype)
    if is_supported:
        precision = _precision.for_types(precision, lhs.dtype, rhs.dtype, out.dtype)
    problem = SparsePair.of(terms, (lhs.dtype, rhs.dtype, out.dtype), precision)
    if is_supported:
        decision = _decide(problem, target)
        arithmetic = decision.plan.arithmetic(problem)
    else:
        reason = "the result is an integer or bool type"
        decision = Decision(xla.Xla.route, _grouped.Plan(), reason)
        arithmetic = out.dtype.name
    if (
        arithmetic == "tf32"
        and target.gpu is None
        and target.options.route in ("auto", "xla")
    ):
        arithmetic = "float32"
    return Step(
        subscripts=str(problem.dense.subscripts),
        operands=tuple(map(_described, terms[:2], tensors)),
        flops=0 if problem.is_empty else problem.flops,
        bytes=problem.bytes,
        result_bytes=problem.tensors[2].bytes,
        workspace_bytes=decision.plan.workspace(problem),
        arithmetic=arithmetic,
        route=decision.route,
        reason=decision.reason,
        timings_ms=dict(decision.timings_ms),
    )


def _decide(problem: SparsePair, target: Target) -> Decision:
    decision = _lowering.decide(problem, target, is_eager=False)
    if not (target.is_imagined and target.options.route == "auto"):
        return decision
    here = Target.unknown(target.options, "there is no GPU")
    local = _lowering.decide(problem, here, is_eager=False)
    return dataclasses.replace(local, reason=without_a_gpu(decision))
