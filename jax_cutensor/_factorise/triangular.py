"""The QR factorisation with a positive diagonal, and its derivative."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._algorithms.solvers.batches import adjoint, times
from jax_cutensor._factorise import raising, rule, solvers
from jax_cutensor._factorise.control import replace_if
from jax_cutensor._factorise.numerics import (
    column_norms,
    finite_or_zero,
    reciprocal,
    relative_resolution,
)
from jax_cutensor._primitive.multiplying import outside, overlaps, product

_Factors = tuple[Array, Array]


def positive_qr(matrix: Array, *cut: Array) -> _Factors:
    """The thin factors of a matrix whose entries are near 1.

    For a matrix that is padded with zeros, `cut` is the shorter of its true sides.
    """
    return rule.call(_factorise, _derivative, matrix, *cut)


def _factorise(matrix: Array, *_: Array) -> _Factors:
    matrix, taint = finite_or_zero(matrix)
    q, r = solvers.qr(matrix)
    signs = jnp.where(jnp.diagonal(r).real < 0, -taint, taint)
    return times(q, signs), times(r, signs[:, None])


def _derivative(matrix: Array, change: Array, *cut: Array) -> tuple[_Factors, Any]:
    q, r = factors = positive_qr(matrix, *cut)
    bond, is_determined = len(r), _determined_columns(r)
    is_tall, is_free, unfollowed = len(matrix) > bond, ~is_determined, None
    if cut:
        # The caller drops the columns that the padding adds, so they take no change.
        is_kept = jnp.arange(bond, dtype=cut[0].dtype) < cut[0]
        q, is_free = times(q, is_kept), is_free & is_kept
        is_tall = True  # The padding may hide that it is.

    identity = jnp.eye(bond, dtype=r.dtype)
    triangle = jnp.where(is_determined, r[:, :bond], identity)
    quotient = lax.linalg.triangular_solve(triangle, change[:, :bond])
    quotient = times(quotient, is_determined)
    inside = overlaps(q, quotient)
    below = jnp.tril(inside, -1)
    turn = below - adjoint(below) + identity * (inside - inside.conj()) / 2
    q_change = product(q, turn)
    if is_tall:
        # The other columns of q must follow the matrix's range, as far as they span it.
        rest = change - product(quotient, r)
        quotient += product(rest, _inverse_of_the_rest(r, is_determined))
        unfollowed = rest[:, :bond]
        q_change += outside(q, quotient)

    # Where q cannot turn to keep r triangular, r takes the change, so that q r follows.
    r_change = overlaps(q, change) - product(turn, r)
    stays_zero = jnp.tri(bond, r.shape[1], -1, dtype=bool)
    stays_zero &= jnp.pad(is_determined, (0, r.shape[1] - bond))
    # This rule keeps no track of how the rows after a dependent column change.
    is_misplaced = column_norms(times(r, ~is_determined[:, None])).max() > _noise(r)
    q_change *= 1 + rule.unknown(1, q, is_misplaced)
    changes = q_change, times(r_change, ~stays_zero), unfollowed
    return factors, raising.with_its_terms((q, r), is_free, is_misplaced, changes)


def _noise(r: Array) -> Array:
    return relative_resolution(r) * column_norms(r).max()


def _determined_columns(r: Array) -> Array:
    """Which columns of q the matrix fixes: those before its first dependent column.

    A column may depend on the earlier ones though its own pivot is not small. Its
    column of the triangle's inverse is then huge.
    """
    r = lax.stop_gradient(r)
    identity, noise = jnp.eye(len(r), dtype=r.dtype), _noise(r)
    has_pivot = abs(jnp.diagonal(r)) > noise
    triangle = jnp.where(has_pivot, r[:, : len(r)], identity)
    sizes = abs(lax.linalg.triangular_solve(triangle, identity)).max(0)
    return jnp.cumsum(~(has_pivot & (sizes * noise < 1))) == 0


def _inverse_of_the_rest(r: Array, is_determined: Array) -> Array:
    """The pseudo-inverse of the undetermined rows, as a constant for higher orders."""

    def function(r: Array, is_determined: Array) -> Array:
        rest, noise = times(r, ~is_determined[:, None]), _noise(r)

        def invert() -> Array:
            u, s, vh = solvers.svd(finite_or_zero(rest)[0])
            return adjoint(product(times(u, reciprocal(s, s > noise)), vh))

        # Those rows are usually absent or mere noise, and then need no SVD.
        return replace_if(column_norms(rest).max() > noise, invert, jnp.zeros_like(r))

    return rule.constant(function, r, is_determined)
