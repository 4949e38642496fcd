"""Which variables XLA is sure to hold in memory.

Whatever is not known to be stored counts as fused into its readers.
"""

from collections.abc import Iterable
from typing import Any

from jax.extend.core import Var

from jax_cutensor._primitive.overwriting import called_jaxpr, shares_memory
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.node import Node, variables

# XLA fuses nothing into these or out of them.
_OPAQUE = {
    *("scan", "while", "cond", "optimization_barrier", "ffi_call", "fft"),
    *("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"),
}


def stored_variables(graph: Graph) -> set[Var]:
    """The variables that a reader, their producer or the caller keeps in memory."""
    given = {x for y in graph for x in variables(y.inputs) if not graph.producer(x)}
    return _with_results(graph, given | _needed(graph, graph.outputs))


def _is_opaque(node: Node) -> bool:
    # XLA makes a loop of any pair but a matrix product.
    return (
        node.pair.is_matrix_product if isinstance(node, Dense) else node.name in _OPAQUE
    )


def _needed(graph: Graph, outputs: Iterable[Any]) -> set[Var]:
    """The outputs, and the variables that an opaque node reads."""
    needed = set(variables(outputs))
    for node in reversed(graph):
        if inner := called_jaxpr(node.equation):
            results = zip(inner.outvars, node.outputs, strict=True)
            within = _needed(
                graph.within(inner), [x for x, y in results if y in needed]
            )
            operands = zip(inner.invars, node.inputs, strict=True)
            needed.update(variables(outer for x, outer in operands if x in within))
        elif _is_opaque(node) or (
            shares_memory(node.equation) and node.output in needed
        ):
            needed.update(variables(node.inputs))
    return needed


def _with_results(graph: Graph, stored: set[Var]) -> set[Var]:
    """Adds the results of opaque nodes, and the reshapes of what is stored."""
    for node in graph:
        if inner := called_jaxpr(node.equation):
            within = _with_results(graph.within(inner), set())
            results = zip(inner.outvars, node.outputs, strict=True)
            stored.update(outer for x, outer in results if within & {*variables([x])})
        elif _is_opaque(node) or (
            shares_memory(node.equation) and stored & {*variables(node.inputs)}
        ):
            stored.update(node.outputs)
    return stored
