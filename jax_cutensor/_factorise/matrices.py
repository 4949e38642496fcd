"""The factorisations of one matrix of 32-bit or 64-bit floats, real or complex.

They check no arguments. Each scales its matrix first, so that any magnitude will do.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutensor._factorise.leading import WHOLE, Part, leading
from jax_cutensor._factorise.numerics import (
    adjoint,
    column_overlaps,
    outside,
    reciprocal,
    times,
    unit_scale,
)
from jax_cutensor._factorise.problems import HERMITIAN, SINGULAR
from jax_cutensor._factorise.triangular import positive_qr


@functools.partial(jax.jit, static_argnames="rank")
def svd(
    matrix: Array, rank: int | None = None, part: Part = WHOLE
) -> tuple[Array, Array, Array]:
    """`u`, `s` and `vh` for at most `rank` values, which descend."""
    if matrix.size == 0:
        return matrix[:, :0], matrix.real.ravel(), matrix[:0]
    scale = unit_scale(matrix)
    s, (u, v) = leading(SINGULAR, times(matrix, scale), _bond(matrix, rank), part)
    return u, s / scale, adjoint(v)


@functools.partial(jax.jit, static_argnames="rank")
def eigh(matrix: Array, rank: int | None = None) -> tuple[Array, Array]:
    """`w` and `v` for the Hermitian part's `rank` values of largest magnitude."""
    if matrix.size == 0:
        return matrix.real.ravel(), matrix
    scale = unit_scale(matrix)
    hermitian = hermitian_part(times(matrix, scale))
    w, (v,) = leading(HERMITIAN, hermitian, _bond(matrix, rank))
    # Sorting by value would let rounding reorder the vectors of a multiplet.
    places = jnp.arange(len(w))
    order = jnp.argsort(jnp.where(w < 0, places, 2 * len(w) - places))
    return w[order] / scale, v[:, order]


@jax.jit
def qr(matrix: Array, *cut: Array) -> tuple[Array, Array]:
    """The thin `q` and `r`. The diagonal of `r` is real and not negative.

    For a matrix that is padded with zeros, `cut` is the shorter of its true sides.
    """
    if matrix.size == 0:
        return matrix[:, :0], matrix[:0]
    scale = unit_scale(matrix)
    q, r = positive_qr(times(matrix, scale), *cut)
    return q, times(r, 1 / scale)


def hermitian_part(matrix: Array) -> Array:
    return matrix / 2 + adjoint(matrix) / 2


def discarded_weight(matrix: Array, vectors: Array) -> Array:
    """The share of the squared norm that lies outside the kept left vectors.

    Subtracting the kept values' squares from the whole would lose any share below eps.
    """
    matrix = times(matrix, unit_scale(matrix))
    rest = outside(vectors, matrix)
    lost, whole = (column_overlaps(x, x).sum() for x in (rest, matrix))
    return lost * reciprocal(whole, whole != 0)


def _bond(matrix: Array, rank: int | None) -> int:
    return min(matrix.shape) if rank is None else min(rank, *matrix.shape)
