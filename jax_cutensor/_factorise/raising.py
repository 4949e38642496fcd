"""The terms of QR's gradient along changes that raise the rank.

Where rounding has left tiny pivots in place of zeros, q must turn at their inverse rate
for `q @ r` to follow such a change. That would magnify the errors of any other loss, so
only a reverse pass, which sees the loss, adds those terms. They are constants for
higher orders, since a change that keeps the rank gets nothing from them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._algorithms.solvers.batches import adjoint, epsilon, times
from jax_cutensor._factorise import linear, rule
from jax_cutensor._factorise.control import replace_if
from jax_cutensor._factorise.numerics import nan_if, tolerance
from jax_cutensor._primitive.multiplying import outside, overlaps, product


def with_its_terms(
    factors: tuple[Array, Array],
    is_free: Array,
    is_misplaced: Array,
    changes: linear.Vectors,
) -> linear.Vectors:
    """The changes of q and r, which a forward pass leaves as they are.

    Args:
      is_free: the columns of q that the matrix does not fix.
      is_misplaced: whether their rows of r hold more than rounding errors.
      changes: those two, and the part of a tall matrix's own that q does not follow.
    """
    is_tall = changes[2] is not None

    def backward(constants: Any, cotangents: Any) -> linear.Vectors:
        (q, r, is_free, is_misplaced), (q_bar, r_bar) = constants, cotangents
        if r_bar is None:
            return [q_bar, None, None]
        given = jnp.zeros_like(q) if q_bar is None else q_bar, r_bar

        def terms() -> tuple[Array, Array | None]:
            within = rule.constant(_within_the_span, *constants, *given)
            if not is_tall:
                return within, None
            is_empty = is_free & ~is_misplaced
            beyond = rule.constant(_beyond_the_span, q, r, is_empty, *given)
            # It stays beyond the span as q moves, so that second derivatives hold.
            return within, outside(q.conj(), beyond)

        zeros = jnp.zeros_like(r), jnp.zeros_like(q) if is_tall else None
        within, beyond = replace_if(is_free.any(), terms, zeros)
        return [q_bar, r_bar + within, beyond]

    constants = *factors, is_free, is_misplaced
    return linear.call(lambda _, xs: xs[:2], backward, constants, changes)


def _over_pivots(x: Array, r: Array, is_free: Array) -> Array:
    """The free columns of x, times the inverse of their block of r."""
    identity = jnp.eye(len(r), dtype=r.dtype)
    block = jnp.where(is_free & is_free[:, None], r[:, : len(r)], identity)
    return lax.linalg.triangular_solve(block, times(x[:, : len(r)], is_free))


def _within_the_span(
    q: Array, r: Array, is_free: Array, is_misplaced: Array, q_bar: Array, r_bar: Array
) -> Array:
    """What a loss misses if it reads only `triu(r)`, as a term of r's cotangent."""
    sizes, pivots = abs(r_bar), abs(jnp.diagonal(r))
    is_needed = (is_free.sum() > 1) & ~jnp.tril(sizes, -1).any()
    is_needed &= times(sizes, is_free[:, None]).max() > tolerance(r) * sizes.max()
    # Beside exact zeros, the cotangent of `q @ r` may be triangular too.
    is_needed &= ((pivots > 0) | ~is_free).all() | (q != 0).all()

    def turned(x: Array) -> tuple[Array, Array]:
        below = times(jnp.tril(x, -1), is_free)
        turn = below - adjoint(below)
        return product(q, turn), -product(turn, r)

    def term() -> Array:
        (torque,) = jax.linear_transpose(turned, r[:, : len(r)])((q_bar, r_bar))
        divide = jax.linear_transpose(lambda x: _over_pivots(x, r, is_free), r)
        (found,) = divide(torque)
        largest = abs(times(r, is_free[:, None])).max()
        is_lost = (is_free & (pivots * tolerance(r) <= epsilon(r) * largest))[:-1].any()
        # A loss that ignores turning, as r's norm does, may read large free rows too.
        is_real = abs(torque).max() > tolerance(r) * sizes.max() * largest
        return jnp.where(is_real | ~is_misplaced, times(found, nan_if(is_lost, r)), 0)

    return replace_if(is_needed, term, jnp.zeros_like(r))


def _beyond_the_span(
    q: Array, r: Array, is_free: Array, q_bar: Array, r_bar: Array
) -> Array:
    """The free columns of the cotangent of `q @ r`, or zeros if q's has lost them."""
    (found,) = jax.linear_transpose(lambda x: _over_pivots(x, r, is_free), q)(q_bar)
    # Within the span, r's cotangent holds the same numbers, and so checks them.
    errors = jnp.triu(overlaps(q.conj(), found) - r_bar[:, : len(r)])
    size, error = abs(found).max(), abs(times(errors, is_free[:, None])).max()
    # Padded bonds have zero pivots, and so fail both tests.
    is_modest = size * tolerance(r) < abs(r_bar).max()
    return jnp.where(is_modest & (error < tolerance(r) * size), found, 0)
