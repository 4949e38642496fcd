"""The largest values of a spectrum, by iteration or in full, and their derivative.

A *multiplet* is a set of degenerate values, with their vectors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._factorise import budget, gauge, response, rule, subspace
from jax_cutensor._factorise.control import replace_if
from jax_cutensor._factorise.numerics import (
    column_norms,
    column_overlaps,
    finite_or_zero,
    outside,
    overlaps,
    product,
    times,
    turn_together,
)
from jax_cutensor._factorise.problems import Eigenproblem, Spectrum
from jax_cutensor._factorise.response import Known

# The iteration only estimates the residuals, so the true ones may be this much larger.
_RESIDUAL_MARGIN = 4


class Part(NamedTuple):
    """What the caller goes on to use of a factorisation. Any field may be traced.

    The derivatives are those of that part, as if nothing else had been returned.

    Attributes:
      kept: how many of the values it keeps, if not all.
      cutoff: the fraction of the largest value below which it drops them, if any.
      lengths: the true length of each side's vectors, if the matrix is padded.
    """

    kept: Array | None = None
    cutoff: Array | None = None
    lengths: tuple[Array, ...] = ()

    def keeps(self, values: Array) -> Array:
        is_kept = jnp.ones_like(values, dtype=bool)
        if self.kept is not None:
            is_kept &= jnp.arange(len(values), dtype=self.kept.dtype) < self.kept
        if self.cutoff is not None:
            is_kept &= ~(abs(values) < self.cutoff * abs(values[:1]))
        return is_kept


WHOLE = Part()


def leading(
    problem: Eigenproblem, matrix: Array, rank: int, part: Part = WHOLE
) -> Spectrum:
    """The `rank` values of largest magnitude, of a matrix whose entries are near 1."""
    values, sides = _factorise(problem, rank, matrix, part, keeps_all=False)[0]
    # JAX differentiates this choice of phases, so the rule below may make any other.
    return Spectrum(values, gauge.fix_phases(sides))


def by_iteration(
    problem: Eigenproblem, matrix: Array, rank: int
) -> tuple[Spectrum, Array]:
    """The spectrum within a subspace, and whether its first `rank` are accurate."""
    found = subspace.iterate(matrix, rank, budget.prices(matrix, rank, problem.speeds))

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


def _find(problem: Eigenproblem, matrix: Array, rank: int, columns: int) -> Known:
    if not budget.may_iterate(matrix.shape, rank):
        return Known(problem.full(matrix), jnp.array(True))
    spectrum, is_accurate = by_iteration(problem, matrix, rank)
    spectrum = replace_if(
        ~is_accurate,
        lambda: problem.full(matrix).first(columns),
        spectrum.padded(columns),
    )
    return Known(spectrum, ~is_accurate)


def _factorise(
    problem: Eigenproblem, rank: int, matrix: Array, part: Part, *, keeps_all: bool
) -> tuple[Spectrum, Known | None]:
    """The leading part, and with `keeps_all` whatever else was found on the way."""

    def function(matrix: Array, part: Part) -> tuple[Spectrum, Known | None]:
        matrix, taint = finite_or_zero(matrix)
        columns = min(matrix.shape) if keeps_all else budget.width(matrix.shape, rank)
        known = _find(problem, matrix, rank, columns)
        if part.lengths:
            known = known._replace(spectrum=gauge.confine(known.spectrum, part.lengths))
        kept = gauge.fix_multiplets(known.spectrum, rank)
        kept = jax.tree.map(lambda x: times(x, taint), kept)
        return kept, known if keeps_all else None

    def derivative(matrix: Array, change: Array, part: Part) -> tuple[Any, Spectrum]:
        kept, known = _factorise(problem, rank, matrix, part, keeps_all=True)
        assert known is not None
        together = turn_together(kept.values, part.keeps(kept.values))
        changes = _perturb(problem, matrix, kept, known, together, change)
        return (kept, known if keeps_all else None), changes

    return rule.call(function, derivative, matrix, part)


def _perturb(
    problem: Eigenproblem,
    matrix: Array,
    kept: Spectrum,
    known: Known,
    together: Array,
    change: Array,
) -> Spectrum:
    """First-order perturbation theory, in which no vector turns within its multiplet.

    The equation mentions only the matrix and the kept vectors. JAX gets the higher
    orders by differentiating it, so the other vectors in `known` need no derivatives.
    """
    vectors = problem.join(kept.sides)

    def in_multiplet(x: Array) -> Array:
        return product(vectors, times(overlaps(vectors, x), together))

    def equation(x: Array) -> Array:
        # These blocks are diagonal, but their derivatives in a multiplet are not.
        blocks = times(overlaps(vectors, problem.apply(matrix, vectors)), together)
        # Acting as the identity within a multiplet makes the equation invertible.
        idle = in_multiplet(x)
        image = product(x - idle, blocks) - problem.apply(matrix, x - idle)
        return image - in_multiplet(image) + idle

    def solve(_: Any, sources: Array) -> Array:
        solution = response.solve(problem, matrix, known, together, sources)
        return solution + in_multiplet(sources)

    def solve_transposed(_: Any, sources: Array) -> Array:
        return solve(None, sources.conj()).conj()

    pushed = problem.apply(change, vectors)
    sources = pushed - in_multiplet(pushed)
    turn = lax.custom_linear_solve(equation, sources, solve, solve_transposed)
    return Spectrum(column_overlaps(vectors, pushed), problem.split(matrix, turn))
