"""Keeps XLA from writing the updates of `x.at[indices].set` one at a time.

A GPU cannot store 128 bits atomically, so XLA makes a loop of a scatter of complex128,
with several launches for each index. The derivative rules of factorisations are full of
these, as they set diagonals.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutensor import _cost
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.movement import applies_function
from jax_cutensor._program.node import Node

_LAUNCHES_IN_A_TRIP = 5
# The replacement makes about this many passes over the operand.
_PASSES = 6


def scatter_at_once(node: Node, graph: Graph) -> None:
    operand, indices, updates, result = node.types
    if result.dtype != np.complex128 or result.weak_type or not node.is_whole:
        return
    if applies_function(node):
        return
    loop_ms = math.prod(indices.shape[:-1]) * _LAUNCHES_IN_A_TRIP * _cost.LAUNCH_MS
    ms = _PASSES * _cost.pass_ms(16 * operand.size, graph.hardware)
    if ms > loop_ms or updates.size >= 2**31 or result.manual_axis_type.varying:
        return
    names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
    params = {name: node.params[name] for name in names}

    def at_once(
        operand: jax.Array, indices: jax.Array, updates: jax.Array
    ) -> jax.Array:
        # Where indices repeat, both parts of an entry must come from one update.
        numbers = lax.iota(np.int32, updates.size).reshape(updates.shape)
        none = jnp.full(operand.shape, -1, np.int32)
        last = lax.scatter_max(none, indices, numbers, **params)
        places = jnp.where(last < 0, updates.size, last)
        # The derivative of a complex gather would be such a loop again.
        parts = (
            jnp.take(x, places, fill_value=0) for x in (updates.real, updates.imag)
        )
        return jnp.where(last >= 0, lax.complex(*parts), operand)

    def run(value_of: Callable[[Any], jax.Array]) -> list[jax.Array]:
        looped = functools.partial(lax.scatter, **params)
        arrays = map(value_of, node.inputs)
        return [lax.platform_dependent(*arrays, cuda=at_once, default=looped)]

    graph.replace(node, graph.traced(node, run, node.inputs, node.outputs))
