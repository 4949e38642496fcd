"""Solves (w - H) x = b, which gives the first-order change of an eigenvector of H.

There is one such equation for each kept eigenvalue w, and each is a column here.
Directions within the kept subspace are left out, and so are others whose eigenvalue
equals w, where the truncation has no derivative.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cutensor._algorithms.solvers.batches import epsilon, times
from jax_cutensor._factorise import budget
from jax_cutensor._factorise.control import repeat_while, replace_if
from jax_cutensor._factorise.numerics import (
    are_equal,
    are_zero,
    column_overlaps,
    reciprocal,
    unit_scale,
)
from jax_cutensor._factorise.problems import Eigenproblem, Spectrum
from jax_cutensor._primitive.multiplying import outside, overlaps, product

_TOLERANCE_IN_EPS = 8
# The slowest fall that `subspace` accepts needs about 350 trips in 64 bits.
_MOST_TRIPS = 600


class Known(NamedTuple):
    """All that the factorisation found, kept or not.

    Attributes:
      spectrum: the whole one, or else the subspace's, followed by zeros.
      is_whole: which of the two it is.
    """

    spectrum: Spectrum
    is_whole: Array


def solve(
    problem: Eigenproblem, matrix: Array, known: Known, together: Array, sources: Array
) -> Array:
    """The solutions for as many leading values as `sources` has columns.

    `together` is the table of which of their vectors lie in one subspace.
    """
    rank = sources.shape[1]
    if not budget.may_iterate(matrix.shape, rank):
        return _by_sum(problem, known.spectrum, together, sources)
    is_whole = known.is_whole
    subspace = known.spectrum.first(budget.width(matrix.shape, rank))
    solution = replace_if(
        is_whole,
        lambda: _by_sum(problem, known.spectrum, together, sources),
        jnp.zeros_like(sources),
    )
    # Under `vmap`, the examples that need no iteration get sources that need no trips.
    return replace_if(
        ~is_whole,
        lambda: _by_iteration(
            problem, matrix, subspace, together, times(sources, ~is_whole)
        ),
        solution,
    )


def _inverse_gaps(problem: Eigenproblem, spectrum: Spectrum, together: Array) -> Array:
    """`1 / (kept - eigenvalue)`, or 0 for a direction that is left out."""
    kept, eigenvalues = spectrum.values[: len(together)], problem.eigenvalues(spectrum)
    inside = jnp.pad(together, ((0, len(spectrum.values) - len(kept)), (0, 0)))
    inside = jnp.tile(inside, (len(spectrum.sides), 1))
    equal = are_equal(eigenvalues, kept, abs(kept).max())
    return reciprocal(kept - eigenvalues[:, None], ~(inside | equal))


def _inverse_values(spectrum: Spectrum, rank: int) -> Array:
    kept = spectrum.values[:rank]
    return reciprocal(kept, ~are_zero(kept))


def _by_sum(
    problem: Eigenproblem, spectrum: Spectrum, together: Array, sources: Array
) -> Array:
    """Perturbation theory's sum over all states."""
    components = problem.components(spectrum, sources)
    weighted = times(components, _inverse_gaps(problem, spectrum, together))
    solution = problem.combine(spectrum, weighted)
    if len(components) == len(sources):
        return solution
    # A matrix that is not square has a null space, which the thin SVD omits.
    rest = sources - problem.combine(spectrum, components)
    return solution + times(rest, _inverse_values(spectrum, len(together)))


def _by_iteration(
    problem: Eigenproblem,
    matrix: Array,
    subspace: Spectrum,
    together: Array,
    sources: Array,
) -> Array:
    """Sums over the subspace's states, and iterates only on the space outside it.

    The small gaps near the cut are all inside the subspace, so they cost no trips. Its
    last vectors have not converged, and so H couples them to the outside. Eliminating
    them leaves an exact equation outside (a Schur complement), which has the sign of w.
    """
    inverse_gaps = _inverse_gaps(problem, subspace, together)
    inverse_values = _inverse_values(subspace, len(together))
    basis = problem.combine(subspace, jnp.eye(len(inverse_gaps), dtype=matrix.dtype))
    coupling = outside(basis, problem.apply(matrix, basis))

    def operator(vectors: Array) -> Array:
        image = problem.apply(matrix, vectors)
        inside = overlaps(basis, image)
        detour = product(coupling, times(inside, inverse_gaps))
        return vectors - times(image - product(basis, inside) + detour, inverse_values)

    inside = overlaps(basis, sources)
    # Projecting twice is needed when the sources lie almost within the subspace.
    rest = outside(basis, sources - product(basis, inside))
    rest += product(coupling, times(inside, inverse_gaps))
    outer = _conjugate_gradients(operator, times(rest, inverse_values))
    inner = times(inside + overlaps(coupling, outer), inverse_gaps)
    return outer + product(basis, inner)


class _Descent(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    squares: Array
    trips: Array


def _conjugate_gradients(operator: Callable[[Array], Array], sources: Array) -> Array:
    """Solves each column's own positive system. JAX's `cg` would treat them as one."""
    scale = unit_scale(sources, axis=0)
    sources = times(sources, scale)
    squares = column_overlaps(sources, sources)
    goal = (_TOLERANCE_IN_EPS * epsilon(sources)) ** 2 * squares

    def step(last: _Descent) -> _Descent:
        image = operator(last.direction)
        curvature = column_overlaps(last.direction, image)
        # A value that is mostly rounding error may give a system that is not positive.
        is_active = (last.squares > goal) & (curvature > 0)
        length = last.squares * reciprocal(curvature, is_active)
        residual = last.residual - times(image, length)
        squares = times(column_overlaps(residual, residual), is_active)
        memory = squares * reciprocal(last.squares, is_active)
        return _Descent(
            solution=last.solution + times(last.direction, length),
            residual=residual,
            direction=residual + times(last.direction, memory),
            squares=squares,
            trips=last.trips + 1,
        )

    def goes_on(state: _Descent) -> Array:
        return (state.squares > goal).any() & (state.trips < _MOST_TRIPS)

    # Unlike zeros, this start hands on any NaN in the sources.
    start = _Descent(0 * sources, sources, sources, squares, jnp.int32(0))
    return times(repeat_while(goes_on, step, start, sources).solution, 1 / scale)
