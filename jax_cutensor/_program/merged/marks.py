"""Puts an operator's NaNs where the program as written would have taken them.

The chain is merged with zeros in their place, which is right where they do not reach.
Only if there were any does a branch follow them through the chain, as a mask.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutensor._pair import Tensor
from jax_cutensor._program.merged.grouping import Group


def are_finite(*arrays: jax.Array) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in arrays]).all()


def without_nans(operator: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(operator), operator, 0)


def reached(singles: Sequence[Group], operators: Sequence[jax.Array]) -> jax.Array:
    """Which entries of the last state a NaN or an infinity in some operator reaches."""
    marks = jnp.zeros(singles[0].pair.rhs.size, bool)
    for group, operator in zip(singles, operators, strict=True):
        # XLA would fuse a long run of steps, and take minutes to compile it.
        marks = lax.optimization_barrier(_step(group, operator, marks))
    return marks


def _step(group: Group, operator: jax.Array, marks: jax.Array) -> jax.Array:
    lhs, rhs, out = group.pair.canonical().tensors
    summed = [mode for mode in rhs.modes if mode not in out.modes]
    modes = [*summed, *out.modes]

    def spread(x: jax.Array, tensor: Tensor) -> jax.Array:
        order = [tensor.modes.index(mode) for mode in modes if mode in tensor.modes]
        x = x.reshape(tensor.shape).transpose(order)
        return x.reshape([tensor.extents.get(mode, 1) for mode in modes])

    operator = spread(operator, lhs)
    # A dot multiplies by its zeros too, but a gate made of slices has no such terms.
    is_read = (operator != 0) | (not group.like.is_implied)
    terms = ~jnp.isfinite(operator) | (is_read & spread(marks, rhs))
    return terms.any(tuple(range(len(summed)))).ravel()
