"""Keeps XLA from fusing two transposes across a reshape that scrambles the axes.

XLA composes the indices of what it fuses, in 32 bits. A reshape such as (3, 12500) to
(12500, 3) multiplies their coefficients, and in JAX 0.11 they can overflow on a GPU.
The program as written may escape that by luck, which rewriting it must not undo.
"""

import collections
import itertools
import math
import operator
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend.core import Var

from jax_cutensor._program.builders import has_any_pairs
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, Permutation, ValueOf
from jax_cutensor._program.node import Node, variables

Shape: TypeAlias = tuple[int, ...]

# A pair that runs on XLA transposes its operands and its result.
_TRANSPOSING = Permutation, Dense


def fence_scrambled_operands(node: Node, graph: Graph) -> None:
    if not (isinstance(node, _TRANSPOSING) and node.is_whole):
        return
    shapes = graph.analysis(_transposed_shapes)
    fenced = {
        x: Var(x.aval)
        for x in node.inputs
        if isinstance(x, Var) and not all(_are_aligned(x, each) for each in shapes[x])
    }

    def run(value_of: ValueOf) -> list[jax.Array]:
        return [lax.optimization_barrier(value_of(x)) for x in fenced]

    if fenced:
        barriers = graph.traced(node, run, fenced, [*fenced.values()])
        *_, node = graph.replace(node, [*barriers, node.equation])
        graph.rewire(node, fenced)


def _transposed_shapes(graph: Graph) -> dict[Var, set[Shape]]:
    """For each array, the shapes that the last transposes before it gave."""
    shapes = collections.defaultdict[Var, set[Shape]](set)
    for node in graph if has_any_pairs(graph) else ():
        if not node.is_whole or node.name == "optimization_barrier":
            continue
        earlier = {shape for x in variables(node.inputs) for shape in shapes[x]}
        for x in node.outputs:
            shapes[x] = (
                {x.aval.shape}
                if isinstance(node, _TRANSPOSING)
                else {shape for shape in earlier if math.prod(shape) == x.aval.size}
            )
    return shapes


def _are_aligned(x: Any, other: Shape) -> bool:
    """Whether an array's shape and another group the same parts."""
    sizes = (itertools.accumulate(each, operator.mul) for each in (x.aval.shape, other))
    steps = itertools.pairwise(sorted(itertools.chain(*sizes)))
    return all(larger % smaller == 0 for smaller, larger in steps)
