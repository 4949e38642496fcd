"""Zeros that are added to a first derivative, so that a wrong second one becomes NaN.

A first derivative cannot know that it will be differentiated again. These cost it
nothing, as XLA drops them, but their own derivatives look at the next change.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cutensor._algorithms.solvers.batches import adjoint, epsilon, times
from jax_cutensor._factorise import linear, rule
from jax_cutensor._factorise.numerics import nan_if, tolerance


class Doubts(NamedTuple):
    """Tables of the pairs of values that a second derivative may not split.

    Attributes:
      is_lost: which have no term, though a function of the values would need one.
      is_kept: which values the caller keeps.
      forward_risks: as `are_too_fast` takes them, if a forward pass follows.
      reverse_risks: the same, if another reverse pass does.
    """

    is_lost: Array
    is_kept: Array
    forward_risks: Array
    reverse_risks: Array


def are_too_fast(risks: Array, splittings: Array, change: Array) -> Array:
    """Which pairs a change of the block splits by more than their risks allow."""
    return weighted(risks, splittings, change) > 1


def weighted(risks: Array, splittings: Array, change: Array) -> Array:
    """The risks, times the share of a change that splits each pair.

    A share of under sqrt(eps) may be only the rounding errors of an iteration.
    """
    largest = abs(change).max()
    shares = abs(splittings) / largest / jnp.linalg.norm(abs(change) / largest)
    return jnp.where(shares > epsilon(shares) ** 0.5, risks * shares, 0)


def of_gradient(
    sign: int, block: Array, cotangent: Array | None, doubts: Doubts
) -> Array:
    """Zeros like the block, whose derivative is NaN if it splits a doubtful pair."""

    def nan_if_split(change: Array, is_lost: Array, risks: Array) -> Array:
        splittings = abs(change + sign * adjoint(change)) / 2
        is_split = is_lost & (2 * splittings > tolerance(change) * abs(change).max())
        is_split |= are_too_fast(risks, splittings, change)
        return times(jnp.zeros_like(change), nan_if(is_split.any(), change))

    def forward(doubts: Doubts, changes: Any) -> linear.Vectors:
        change, bend = changes
        if change is None:
            return [None]
        is_read = jnp.zeros_like(doubts.is_kept)
        if bend is not None:
            is_read = doubts.is_kept | (jnp.diagonal(bend) != 0)
        is_lost = doubts.is_lost & (is_read | is_read[:, None])
        return [nan_if_split(change, is_lost, doubts.forward_risks)]

    def backward(doubts: Doubts, cotangents: Any) -> linear.Vectors:
        # In a second reverse pass, the gradient's cotangent is the change of the block.
        (change,) = cotangents
        if change is None:
            return [None, None]
        is_lost = doubts.is_lost & (doubts.is_kept | doubts.is_kept[:, None])
        return [nan_if_split(change, is_lost, doubts.reverse_risks), None]

    def changes(operand: Any, change: Any, doubts: Doubts) -> tuple[Array, Array]:
        (found,) = linear.call(forward, backward, doubts, change)
        return zeros(operand), zeros(operand) if found is None else found

    def zeros(operand: Any, *_: Doubts) -> Array:
        return jnp.zeros_like(operand[0])

    return rule.call(zeros, changes, (block, cotangent), doubts)


def of_columns(block: Array, risks: Array, is_fast: Array, is_close: Array) -> Array:
    """A row of zeros, whose derivatives are NaN in the columns of doubtful pairs.

    A reverse pass gets those NaNs only from the columns that the loss reads.

    Args:
      risks: of the pairs that the next change may not split.
      is_fast: the columns whose first derivative is NaN along any change.
      is_close: those whose second is.
    """

    def forward(constants: Any, changes: Any) -> linear.Vectors:
        (block, risks, is_fast, is_close), (change,) = constants, changes
        if change is None:
            return [None]
        is_fast |= are_too_fast(risks, change, change).any(0)
        return [
            rule.unknown(0, block[0], is_fast) + rule.unknown(1, block[0], is_close)
        ]

    def backward(constants: Any, cotangents: Any) -> linear.Vectors:
        (block, risks, is_fast, is_close), (cotangent,) = constants, cotangents
        if cotangent is None:
            return [None]
        is_fast, is_read = is_fast | (risks > 1).any(0), cotangent != 0
        first = rule.unknown(0, block, is_fast & is_read)
        return [first + rule.unknown(1, block, is_close & is_read)]

    def changes(block: Array, change: Array, *tables: Array) -> tuple[Array, Array]:
        (found,) = linear.call(forward, backward, (block, *tables), [change])
        return of_columns(block, *tables), found

    tables = risks, is_fast, is_close
    return rule.call(lambda x, *_: jnp.zeros_like(x[0]), changes, block, *tables)
