"""The arithmetic that the factorisations share, and what counts as equal or zero."""

from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cutensor._algorithms.solvers.batches import adjoint, epsilon

_Values = TypeVar("_Values", Array, np.ndarray)

# Rounding in the matrix moves every value by a few eps times the largest one.
_NOISE_IN_EPS = 16
# A solver also splits a multiplet, by up to eps to this power times its own value.
_SPLITTING_POWER = 0.8
# A gradient counts as right up to a relative error of eps to this power.
_TOLERANCE_POWER = 1 / 3
# A higher derivative counts as right up to a relative error of eps to this power.
_HIGHER_TOLERANCE_POWER = 1 / 4
# A matrix is scaled by at most this share of its type's range of exponents.
_SCALING_REACH = 0.8


def tolerance(x: Array) -> float:
    """The relative error up to which a gradient counts as right."""
    return float(epsilon(x) ** _TOLERANCE_POWER)


def higher_tolerance(x: Array) -> float:
    """The same for a higher derivative."""
    return float(epsilon(x) ** _HIGHER_TOLERANCE_POWER)


def relative_resolution(x: Any) -> float:
    """The least relative difference that a solver's errors do not explain."""
    return float(epsilon(x) ** _SPLITTING_POWER)


def resolution(values: _Values, largest: Any) -> _Values:
    """How far another value must lie from each of `values` to count as different."""
    noise = _NOISE_IN_EPS * epsilon(values) * largest
    limits: _Values = noise + relative_resolution(values) * abs(values)
    return limits


def are_equal(rows: Array, columns: Array, largest: Array) -> Array:
    """A table of which values count as equal, given the largest of the spectrum."""
    sizes = jnp.maximum(abs(rows)[:, None], abs(columns))
    return abs(rows[:, None] - columns) <= resolution(sizes, largest)


def are_zero(values: Array) -> Array:
    """Which values cannot be told from zero, beside the largest of them."""
    return abs(values) <= resolution(values, abs(values).max())


def reciprocal(x: Array, where: Array) -> Array:
    """`1 / x`, or zero where that is not wanted. No infinity arises on the way."""
    return jnp.where(where, 1 / jnp.where(where, x, 1), 0)


def hermitian_part(matrix: Array) -> Array:
    return matrix / 2 + adjoint(matrix) / 2


def column_overlaps(lhs: Array, rhs: Array) -> Array:
    """The real part of each column's overlap with its counterpart."""
    return (lhs.conj() * rhs).real.sum(0)


def column_norms(vectors: Array) -> Array:
    return jnp.sqrt(column_overlaps(vectors, vectors))


def unit_scale(x: Array, axis: int | None = None) -> Array:
    """The power of two that brings the largest entry near 1, so that squares fit."""
    x = lax.stop_gradient(x)
    least = 4 * float(jnp.finfo(x.dtype).tiny)
    largest = jnp.maximum(abs(x.real), abs(x.imag)).max(axis, initial=0)
    largest = jnp.clip(jnp.where(largest > 0, largest, 1), least, 1 / least)
    return jnp.frexp(largest)[0] / largest


def working_scale(matrix: Array) -> Array:
    """A power of two that brings the largest entry near enough to 1 for a solver.

    It stops short at the ends of the type's range. Tangents and cotangents are scaled
    too, and those of ordinary size would otherwise overflow or be flushed to zero.
    """
    limit = 2.0 ** int(_SCALING_REACH * jnp.finfo(matrix.dtype).maxexp)
    return jnp.clip(unit_scale(matrix), 1 / limit, limit)


def nan_if(flag: Array, like: Array) -> Array:
    """A real factor for `like`, which is NaN if `flag` is set, and otherwise 1."""
    return jnp.where(flag, jnp.nan, 1).astype(jnp.finfo(like.dtype).dtype)


def finite_or_zero(matrix: Array) -> tuple[Array, Array]:
    """A matrix on which no solver can hang, and 1 or NaN to multiply the results by."""
    is_finite = jnp.isfinite(matrix).all()
    return jnp.where(is_finite, matrix, 0), nan_if(~is_finite, matrix)
