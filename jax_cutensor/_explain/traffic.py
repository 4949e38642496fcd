"""Estimates the time of the equations that only move memory, as XLA would fuse them.

An array is stored if it is a result, or if something that cannot fuse reads it. Any
other is computed again within each kernel that needs it, from the arrays behind it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Var

from jax_cutensor._network.search import MOST_ELEMENTS
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.node import Node, variables

_MOST_OPERANDS = 96  # Of one of XLA's fusions.

_ALIASES = {"reshape", "squeeze", "expand_dims", "stop_gradient", "name", "pvary"}
_SELECTIONS = {"slice", "dynamic_slice", "gather", "split", "unstack"}
_UPDATES = ("dynamic_update_slice", "scatter")
_REDUCTIONS = ("reduce", "argm", "cum")


def bytes_of(aval: Any) -> int:
    shape = getattr(aval, "shape", None)
    if shape is None:  # It is a token.
        return 0
    if not all(isinstance(extent, int) for extent in shape):
        raise ValueError(f"explain needs concrete shapes, but {shape} is symbolic.")
    if math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(
            f"No memory could hold the program's array {aval}. Check the "
            "arguments' shapes, and the order of the program's contractions."
        )
    return int(math.prod(shape) * aval.dtype.itemsize)


def kernel_bytes(graph: Graph, apart: set[Node]) -> Iterator[float]:
    """The bytes that each kernel moves, of those for the nodes that can fuse."""
    stored = set(graph.outputs)
    for node in reversed(graph):
        if node in apart or (node.name in _ALIASES and node.output in stored):
            stored.update(variables(node.inputs))
        elif node.name.startswith(_UPDATES):
            stored.update(variables(node.inputs[:1]))
    # For each fused array, the stored ones that it comes from, with the bytes read.
    sources: dict[Var, dict[Var, float]] = {}

    def behind(atoms: Sequence[Any]) -> dict[Var, float]:
        each = (sources.get(x, {x: bytes_of(x.aval)}) for x in variables(atoms))
        return {x: size for read in each for x, size in read.items()}

    for node in (node for node in graph if node not in apart):
        if node.name.startswith(_UPDATES):  # The array is changed in place.
            changed = max(bytes_of(x.aval) for x in node.inputs[1:])
            yield changed + sum(behind(node.inputs[1:]).values())
            continue
        is_reduction = (
            node.name.startswith(_REDUCTIONS) and node.name != "reduce_precision"
        )
        for x in node.outputs:
            read, size = behind(node.inputs), bytes_of(x.aval)
            if node.name in _SELECTIONS:
                read = {x: sum(read.values()) * size / max(bytes_of(node.types[0]), 1)}
            is_kernel = x in stored or is_reduction or len(read) > _MOST_OPERANDS
            if is_kernel and node.name not in _ALIASES:
                yield sum(read.values()) + size
            else:
                sources[x] = read
