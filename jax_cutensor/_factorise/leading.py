"""The largest values of a spectrum, by iteration or in full, and their vectors.

A *multiplet* is a set of degenerate values, with their vectors.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._algorithms.solvers.batches import times
from jax_cutensor._factorise import budget, derivative, gauge, rule, subspace
from jax_cutensor._factorise.control import replace_if
from jax_cutensor._factorise.functions import power
from jax_cutensor._factorise.numerics import (
    are_zero,
    column_norms,
    finite_or_zero,
    unit_scale,
)
from jax_cutensor._factorise.problems import Eigenproblem, Spectrum
from jax_cutensor._factorise.quotients import Cut
from jax_cutensor._factorise.response import Known
from jax_cutensor._factorise.truncation import Truncation
from jax_cutensor._primitive.multiplying import outside, product

# The iteration only estimates the residuals, so the true ones may be this much larger.
_RESIDUAL_MARGIN = 4

# The power of the values that each side absorbs, if any does.
Powers: TypeAlias = tuple[float, float] | None


class Part(NamedTuple):
    """What the caller goes on to use of a factorisation. Any field may be traced.

    The derivatives are those of that part, as if nothing else had been returned.

    Attributes:
      kept: how many of the values it keeps, if not all.
      truncation: the keywords by which it drops more of them.
      lengths: the true length of each side's vectors, if the matrix is padded.
      replaces_jax: whether it called JAX's routine, and so expects JAX's accuracy.
    """

    kept: Array | None = None
    truncation: Truncation = Truncation()
    lengths: tuple[Array, ...] = ()
    replaces_jax: Array | None = None

    def keeps(self, values: Array, rest: Any = 0) -> Array:
        """`rest` is the norm of any further values."""
        is_kept = jnp.ones_like(values, dtype=bool)
        if self.kept is not None:
            is_kept &= jnp.arange(len(values), dtype=self.kept.dtype) < self.kept
        kept: Array = self.truncation.keeps(abs(values), is_kept, rest)
        return kept

    def keeps_among(self, matrix: Array, values: Array, span: Array) -> Array:
        """The same for a matrix's leading values, whose left vectors are `span`."""
        if self.truncation.max_discarded is None or len(values) == min(matrix.shape):
            return self.keeps(values)
        matrix, span = lax.stop_gradient((matrix, span))
        scale = unit_scale(matrix)
        rest = jnp.linalg.norm(outside(span, times(matrix, scale))) / scale
        return self.keeps(values, rest)

    def is_whole(self, matrix: Array, values: Array) -> Array:
        """Whether it keeps every value that the matrix has."""
        count = jnp.stack(self.lengths).min() if self.lengths else min(matrix.shape)
        return self.keeps(values).sum(dtype=jnp.int32) >= count


WHOLE = Part()


class Leading(NamedTuple):
    """A truncated factorisation.

    Attributes:
      values: by descending magnitude.
      sides: each side's vectors as columns, times the power that it absorbs.
      span: an orthonormal basis of the first side's vectors.
    """

    values: Array
    sides: tuple[Array, ...]
    span: Array


def leading(
    problem: Eigenproblem,
    matrix: Array,
    rank: int,
    part: Part = WHOLE,
    powers: Powers = None,
) -> Leading:
    """The `rank` values of largest magnitude, of a matrix whose entries are near 1."""

    def function(matrix: Array, part: Part) -> Leading:
        columns = budget.width(matrix.shape, rank)
        values, vectors = _find(problem, rank, columns, matrix, part).spectrum.first(
            rank
        )
        factors = vectors
        if powers:
            pairs = zip(vectors, powers, strict=True)
            factors = tuple(times(x, power(values, p)) for x, p in pairs)
        return _with_phases(Leading(values, factors, vectors[0]), vectors[0])

    def in_stages(matrix: Array, part: Part) -> Leading:
        solve = functools.partial(_find, problem, rank, min(matrix.shape))
        known = rule.constant(solve, matrix, part)
        values = known.spectrum.values[:rank]
        is_whole = part.is_whole(matrix, values)
        replaces_jax = jnp.array(
            False if part.replaces_jax is None else part.replaces_jax
        )
        is_kept = part.keeps_among(matrix, values, known.spectrum.sides[0][:, :rank])
        cut = Cut(is_kept, are_zero(values), is_whole, replaces_jax)
        values, vectors, factors, span = derivative.factors(
            problem, matrix, known, cut, powers, part.lengths
        )
        return _with_phases(Leading(values, factors, span), vectors[0])

    return rule.call(function, rule.by_differentiating(in_stages), matrix, part)


def _with_phases(found: Leading, vectors: Array) -> Leading:
    # JAX differentiates this choice of phases, so the stages may make any other.
    phases = gauge.phases(vectors, found.values)
    return found._replace(sides=tuple(side * phases for side in found.sides))


def _find(
    problem: Eigenproblem, rank: int, columns: int, matrix: Array, part: Part
) -> Known:
    """The first `rank` values and vectors, among at most `columns` that are found."""
    matrix, taint = finite_or_zero(matrix)
    spectrum, is_whole = _solve(problem, matrix, rank, columns)
    if part.lengths:
        spectrum = gauge.confine(spectrum, part.lengths)
    spectrum = gauge.fix_multiplets(spectrum, rank)
    if rank == min(matrix.shape):
        values = spectrum.values
        is_mixed = part.keeps(values) & part.is_whole(matrix, values)
        spectrum = gauge.mix_null_vectors(spectrum, is_mixed)
    return Known(jax.tree.map(lambda x: times(x, taint), spectrum), is_whole)


def _solve(problem: Eigenproblem, matrix: Array, rank: int, columns: int) -> Known:
    if not budget.may_iterate(matrix.shape, rank):
        return Known(problem.full(matrix), jnp.array(True))
    spectrum, is_accurate = by_iteration(problem, matrix, rank)
    spectrum = replace_if(
        ~is_accurate,
        lambda: problem.full(matrix).first(columns),
        spectrum.padded(columns),
    )
    return Known(spectrum, ~is_accurate)


def by_iteration(
    problem: Eigenproblem, matrix: Array, rank: int
) -> tuple[Spectrum, Array]:
    """The spectrum within a subspace, and whether its first `rank` are accurate."""
    found = subspace.iterate(matrix, rank, budget.prices(matrix, rank, problem.routine))

    def resolve() -> tuple[Spectrum, Array]:
        spectrum = problem.within(found.basis, found.image)
        image = product(matrix, spectrum.sides[-1][:, :rank])
        residual = column_norms(outside(found.basis, image)).max()
        bound = _RESIDUAL_MARGIN * subspace.tolerance(matrix) * abs(spectrum.values[0])
        return spectrum, residual <= bound

    nothing = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(resolve)
    )
    result: tuple[Spectrum, Array] = replace_if(found.has_converged, resolve, nothing)
    return result
