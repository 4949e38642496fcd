"""A *builder* is a small node that leads to a pair, as those that make gates do."""

import collections
import functools
import itertools
import operator

from jax.extend.core import Var

from jax_cutensor._program.constants import is_small
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.node import SMALLNESS, Node, donates, variables
from jax_cutensor._program.opaque import opaque_p

# The first two sets have finite derivatives. The others are batched only if constant.
ENTRYWISE = {
    *("add", "add_any", "sub", "mul", "neg", "sin", "cos", "exp", "conj", "complex"),
    *("real", "imag", "convert_element_type", "copy"),
}
SMOOTH = {
    *ENTRYWISE,
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "concatenate", "stack"),
    "reduce_sum",
}
_OTHERS = {"div", "sqrt", "integer_pow"}


def builders_of(graph: Graph) -> dict[Node, None]:
    """The small nodes that lead to pairs, in order."""
    wanted: set[Node | None] = set()
    pairs = {node for node in graph if has_pairs(node, graph) and node.is_whole}
    largest = max((max(node.sizes) for node in pairs), default=0)
    for node in reversed(graph) if largest else ():
        is_light = node in wanted and node.is_whole and max(node.sizes) <= largest / 2
        if (
            node in pairs
            or _is_diagonal(node)
            or is_light
            or (node in wanted and is_small(node))
        ):
            wanted.update([node], map(graph.producer, node.inputs))
    return {node: None for node in graph if node in wanted and is_small(node)}


def has_pairs(node: Node, graph: Graph) -> bool:
    """Whether it is a pair, or the branch that follows a check of some operators."""
    if node.name != "cond":
        return isinstance(node, Dense)
    cast = graph.producer(node.inputs[0])
    check = cast and cast.inputs and graph.producer(cast.inputs[0])
    return bool(check and check.primitive is opaque_p)


def _is_diagonal(node: Node) -> bool:
    """Whether it multiplies a large tensor by a small one."""
    is_large = node.name == "mul" and node.is_whole and not is_small(node)
    return is_large and 1 < min(node.sizes) <= max(node.sizes) / SMALLNESS


def dependencies(graph: Graph) -> tuple[dict[Var, int], dict[Node, int]]:
    """As bits, the arguments that lead to each variable, and where each node leads.

    JAX differentiates, maps and transposes a stack as a whole. So nodes are batched
    only if it would treat them alike whichever arguments and results it were asked for.
    """
    bits = (1 << number for number in itertools.count())
    arguments: dict[Var, int] = collections.defaultdict(bits.__next__)
    arguments |= dict.fromkeys(graph.constants, 0)
    results = {x: next(bits) for x in graph.outputs}
    cut = next(bits)
    for node in graph:
        masks = [arguments[x] for x in variables(node.inputs)]
        masks += [cut] * (node.name == "stop_gradient")
        arguments |= dict.fromkeys(
            node.outputs, functools.reduce(operator.or_, masks, 0)
        )
    ends: dict[Node, int] = {}
    for node in reversed(graph):
        masks = [results.get(x, 0) for x in node.outputs]
        masks += [ends[reader] for x in node.outputs for reader in graph.readers(x)]
        is_cut = node.name == "stop_gradient"
        ends[node] = cut if is_cut else functools.reduce(operator.or_, masks, 0)
    return arguments, ends


def is_simple(node: Node) -> bool:
    """Whether it is arithmetic with one result, which `vmap` is sure to take."""
    if node.name != "jit":
        return node.name in SMOOTH or node.name in _OTHERS
    body = map(Node, node.params["jaxpr"].jaxpr.eqns)
    is_plain = len(node.outputs) == 1 and not donates(node.equation)
    return is_plain and all(x.name != "jit" and is_simple(x) for x in body)
