"""Traces a block-sparse contraction for `explain`, and finds each step's route."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_cutensor import _dtypes, _precision
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.target import Target
from jax_cutensor._explain import contraction, targets
from jax_cutensor._explain.contraction_report import Explanation, Step
from jax_cutensor._network import parsing
from jax_cutensor._network.paths import Optimize
from jax_cutensor._pair import Tensor
from jax_cutensor._tuning import chooser
from jax_cutensor._tuning.records import Decision
from jax_cutensor.sparse._algorithms import FOR_PAIRS, grouped
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair
from jax_cutensor.sparse._tensors import contract


def explain(
    arguments: Sequence[Any],
    optimize: Optimize = "auto",
    precision: lax.PrecisionLike = None,
) -> Explanation:
    """The report counts only stored blocks, and has the routes taken under `jit`."""
    expression, operands = parsing.split_arguments(*arguments)
    work: list[tuple[Sequence[Term], list[_dtypes.DType]]] = []

    def observe(terms: Sequence[Term], arrays: Sequence[jax.Array]) -> None:
        work.append((terms, [x.dtype for x in arrays]))

    jax.eval_shape(
        lambda xs: contract.evaluate(expression, xs, optimize, precision, observe),
        operands,
    )
    target = targets.target_of(jax.tree.leaves(operands))
    steps = [_step(*each, _precision.parse(precision), target) for each in work]
    flops = sum(step.flops for step in steps)
    return contraction.report(steps, flops, slices=1, unsliced=flops)


def _step(
    terms: Sequence[Term],
    dtypes: Sequence[_dtypes.DType],
    precision: _precision.Precision,
    target: Target,
) -> Step:
    if len(terms) == 2:
        step = contraction.single_step(*map(_stored, terms, dtypes))
    else:
        if _dtypes.is_supported(dtypes[-1]):
            precision = _precision.for_types(precision, *dtypes)
        problem = SparsePair.of(terms, dtypes, precision)
        step = contraction.pair_step(problem, problem, _decide(problem, target), target)
    *inputs, out = terms
    subscripts = f"{','.join(term.modes for term in inputs)}->{out.modes}"
    operands = tuple(map(_described, inputs, dtypes))
    return dataclasses.replace(step, subscripts=subscripts, operands=operands)


def _described(term: Term, dtype: _dtypes.DType) -> str:
    whole = Tensor(term.modes, term.structure.shape, dtype)
    return f"{whole} in {len(term.structure)} blocks"


def _stored(term: Term, dtype: _dtypes.DType) -> Tensor:
    """A tensor with the term's modes, and of its stored size."""
    shape = (term.structure.size, *(1 for _ in term.modes))
    return Tensor(term.modes, shape[: len(term.modes)], dtype)


def _decide(problem: SparsePair, target: Target) -> Decision:
    if not _dtypes.is_supported(problem.tensors[-1].dtype):
        why = "the result is an integer or bool type"
        return Decision(xla.Xla.route, grouped.Plan(), why)
    decision = chooser.choose(problem, FOR_PAIRS, target)
    if not (reason := contraction.without_a_gpu(decision, target)):
        return decision
    here = Target.unknown(target.options, "there is no GPU")
    local = chooser.choose(problem, FOR_PAIRS, here)
    return dataclasses.replace(local, reason=reason)
