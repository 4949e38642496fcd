"""The factorisations of one matrix of 32-bit or 64-bit floats, real or complex.

They check no arguments. Each scales its matrix first, so that any magnitude will do.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutensor import _dtypes
from jax_cutensor._algorithms.solvers.batches import adjoint, times
from jax_cutensor._factorise import functions, gauge, rule
from jax_cutensor._factorise.leading import WHOLE, Part, Powers, leading
from jax_cutensor._factorise.numerics import (
    column_overlaps,
    finite_or_zero,
    hermitian_part,
    reciprocal,
    unit_scale,
    working_scale,
)
from jax_cutensor._factorise.problems import HERMITIAN, SINGULAR
from jax_cutensor._factorise.triangular import positive_qr
from jax_cutensor._primitive.multiplying import outside


class Svd(NamedTuple):
    """The factors, and an orthonormal basis of the left singular vectors."""

    u: Array
    s: Array
    vh: Array
    span: Array


@functools.partial(jax.jit, static_argnames=["rank", "powers"])
def svd(
    matrix: Array, rank: int | None = None, part: Part = WHOLE, powers: Powers = None
) -> Svd:
    """At most `rank` values, which descend. The factors absorb `powers` of them."""
    if matrix.size == 0:
        return Svd(matrix[:, :0], matrix.real.ravel(), matrix[:0], matrix[:, :0])
    scale = working_scale(matrix)
    bond = _bond(matrix, rank)
    s, (u, v), span = leading(SINGULAR, times(matrix, scale), bond, part, powers)
    if powers:
        u, v = times(u, scale ** -powers[0]), times(v, scale ** -powers[1])
    return Svd(u, s / scale, adjoint(v), span)


@functools.partial(jax.jit, static_argnames="rank")
def eigh(
    matrix: Array, rank: int | None = None, part: Part = WHOLE
) -> tuple[Array, Array]:
    """The Hermitian part's `rank` values of largest magnitude, in that order."""
    if matrix.size == 0:
        return matrix.real.ravel(), matrix
    scale = working_scale(matrix)
    hermitian = hermitian_part(times(matrix, scale))
    w, (v,), _ = leading(HERMITIAN, hermitian, _bond(matrix, rank), part)
    return w / scale, v


@jax.jit
def ascending(values: Array, vectors: Array, count: Any) -> tuple[Array, Array]:
    """Puts the first `count` of `eigh`'s results in ascending order."""
    places, last = jnp.arange(len(values), dtype=jnp.int32), 2 * len(values)
    # Sorting by value would let rounding reorder the vectors of a multiplet.
    keys = jnp.where(values < 0, places, last - places)
    order = jnp.argsort(jnp.where(places < count, keys, last + 1))
    return values[order], vectors[:, order]


@jax.jit
def qr(matrix: Array, *cut: Array) -> tuple[Array, Array]:
    """The thin `q` and `r`. The diagonal of `r` is real and not negative.

    For a matrix that is padded with zeros, `cut` is the shorter of its true sides.
    """
    if matrix.size == 0:
        return matrix[:, :0], matrix[:0]
    scale = working_scale(matrix)
    q, r = positive_qr(times(matrix, scale), *cut)
    return q, times(r, 1 / scale)


def funm(matrix: Array, function: Callable[[Array], Any], part: Part = WHOLE) -> Array:
    """A scalar function of the Hermitian part. The function may capture tracers."""
    basis = _eigenbasis(matrix, part)
    of_values, captured = over_values(function, len(basis.values), matrix.dtype)
    return functions.apply(of_values, matrix, captured, basis)


def over_values(
    function: Callable[[Array], Any], count: int, like: _dtypes.DType
) -> tuple[Callable[..., Array], list[Any]]:
    """A function of so many values and of what it captured, and the latter."""
    values = jax.ShapeDtypeStruct((count,), _dtypes.real_part(like))
    jaxpr, shapes = jax.make_jaxpr(jax.vmap(function), return_shape=True)(values)
    if getattr(shapes, "shape", None) != values.shape:
        given = jax.tree.map(lambda x: x.shape[1:], shapes)
        raise ValueError(
            f"The function must map one number to one, but returns the shape {given}."
        )
    dtype = _dtypes.at_width(like, shapes.dtype)

    def of_values(values: Array, *captured: Array) -> Array:
        results: list[Array] = jax.core.eval_jaxpr(jaxpr.jaxpr, captured, values)
        return results[0].astype(dtype)

    return of_values, jaxpr.consts


@jax.jit
def _eigenbasis(matrix: Array, part: Part) -> functions.Eigenbasis:
    def solve(matrix: Array, part: Part) -> functions.Eigenbasis:
        matrix, taint = finite_or_zero(matrix)
        scale = working_scale(matrix)
        spectrum = HERMITIAN.full(hermitian_part(times(matrix, scale)))
        if part.lengths:
            spectrum = gauge.confine(spectrum, part.lengths)
        values, (vectors,) = spectrum
        is_used = part.keeps(values)
        return functions.Eigenbasis(values / scale, times(vectors, taint), is_used)

    if matrix.size == 0:
        return functions.Eigenbasis(matrix.real.ravel(), matrix, matrix.ravel() != 0)
    with jax.numpy_rank_promotion("allow"):
        return rule.constant(solve, matrix, part)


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
