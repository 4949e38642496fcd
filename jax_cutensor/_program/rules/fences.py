"""Keeps XLA from fusing two transposes across a reshape that scrambles the axes.

XLA composes the indices of what it fuses, in 32 bits. A reshape such as (3, 12500) to
(12500, 3) multiplies their coefficients, and in JAX 0.11 they can overflow on a GPU.
The program as written may escape that by luck, which rewriting it must not undo.
"""

import itertools
import operator
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend.core import jaxprs_in_params

from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, Permutation, ValueOf
from jax_cutensor._program.node import Node, variables

Shape: TypeAlias = tuple[int, ...]

# The indices of a smaller array fit in 32 bits, even through three transposes.
_LEAST_ENTRIES = 1024


def fence_scrambling(node: Node, graph: Graph) -> None:
    def run(value_of: ValueOf) -> list[jax.Array]:
        reshaped = node.primitive.bind(*map(value_of, node.inputs), **node.params)
        return [lax.optimization_barrier(reshaped)]

    if node in graph.analysis(_scrambling):
        reader = graph.sole_reader(node.output, node)
        if not reader or reader.name != "optimization_barrier":
            graph.replace(node, graph.traced(node, run, node.inputs, node.outputs))


def _scrambling(graph: Graph) -> set[Node]:
    """The reshapes that cut across the axes which a transpose may have left.

    So may an input, a call, or a pair that runs on XLA. Those get no entry in `shapes`.
    """
    found, shapes = set[Node](), dict[Any, set[Shape]]()

    def earlier(x: Any) -> set[Shape]:
        return shapes.get(x, {x.aval.shape})

    for node in graph:
        is_call = any(True for _ in jaxprs_in_params(node.params))
        if is_call or isinstance(node, Permutation | Dense) or not node.is_whole:
            continue
        inputs: list[Any] = variables(node.inputs)
        if node.name != "reshape":
            for y in node.outputs:
                alike = (x for x in inputs if x.aval.shape == y.aval.shape)
                shapes[y] = {shape for x in alike for shape in earlier(x)}
        elif node.sizes[0] >= _LEAST_ENTRIES and inputs:
            (x,), order = inputs, node.params["dimensions"]
            before = {tuple(x.aval.shape[n] for n in order)} if order else earlier(x)
            if all(_are_aligned(shape, node.output.aval.shape) for shape in before):
                shapes[node.output] = before
            else:
                found.add(node)
    return found


def _are_aligned(*shapes: Shape) -> bool:
    """Whether some shapes of one array group the same parts."""
    sizes = (itertools.accumulate(shape, operator.mul) for shape in shapes)
    steps = itertools.pairwise(sorted(itertools.chain(*sizes)))
    return all(larger % smaller == 0 for smaller, larger in steps)
