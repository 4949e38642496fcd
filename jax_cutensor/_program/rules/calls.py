"""Lets rules see into `jit`s that may only apply a gate, or a part of one."""

import math
import weakref
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var, primitives

from jax_cutensor._options import Options
from jax_cutensor._program.gates import regions
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, View
from jax_cutensor._program.node import SMALLNESS, Node, variables


class _Inlined(NamedTuple):
    """A call, its later nodes, and those of its arguments that nodes define."""

    call: Node
    others: list[Node]
    arguments: list[Var]


# A call with no pair is a part of a gate, such as a roll, and has few nodes.
_MOST_NODES = 64

# Each call of one jaxpr gets the same answer.
_weights: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
# These are keyed by each call's first node.
_inlined: weakref.WeakKeyDictionary[Node, _Inlined] = weakref.WeakKeyDictionary()


def inline(call: Node, graph: Graph) -> None:
    if _opens(call):
        arguments = list(filter(graph.producer, call.inputs))
        first, *others = graph.replace(call, call.inlined(_opens))
        _inlined[first] = _Inlined(call, others, arguments)


def restore(first: Node, graph: Graph) -> None:
    """Puts back an inlined call of which no rule made use, so it is compiled once."""
    if first not in _inlined:
        return
    call, others, arguments = _inlined[first]
    nodes = {first, *others}
    inner = {x for node in nodes for x in node.outputs} - {*call.outputs}
    is_closed = nodes.issuperset(node for x in inner for node in graph.readers(x))
    is_intact = all(x in graph for x in nodes) and all(map(graph.producer, arguments))
    if is_closed and is_intact:
        graph.replace(first, [call.equation], *others)


def _opens(call: Node) -> bool:
    return _weight(call) <= _MOST_NODES


def _weight(call: Node) -> float:
    """How many nodes a `jit` has, or 0 if one is a pair.

    It is infinite unless the call is plain, and its large tensors could be a gate's.
    """
    if call.primitive is not primitives.jit_p or not _has_no_settings(call):
        return math.inf
    if (jaxpr := call.params["jaxpr"].jaxpr) not in _weights:
        _weights[jaxpr] = _weight_of(jaxpr)
    return _weights[jaxpr]


def _weight_of(jaxpr: Any) -> float:
    body = list(Graph(jaxpr.eqns, jaxpr.outvars, Options()))
    results = {*variables(jaxpr.outvars)} - {*jaxpr.invars, *jaxpr.constvars}
    if (
        not body
        or len(results) < len(jaxpr.outvars)
        or not all(x.is_whole for x in body)
    ):
        return math.inf
    largest = max(max(node.sizes, default=0) for node in body)
    parts = (
        {*regions.NAMES, "real", "imag", "complex"}
        if largest * SMALLNESS >= regions.LEAST_ENTRIES
        else set()
    )

    def weight(node: Node) -> float:
        if isinstance(node, Dense) and not node.adds:
            return 0
        if _opens(node):
            return _weight(node)
        is_small = max(node.sizes, default=0) * SMALLNESS <= largest
        return (
            1 if is_small or isinstance(node, View) or node.name in parts else math.inf
        )

    weights = list(map(weight, body))
    return 0 if 0 in weights and math.inf not in weights else sum(weights)


def _has_no_settings(call: Node) -> bool:
    params = call.params
    places = (*params["in_shardings"], *params["out_shardings"])
    return call.is_whole and not (
        any(isinstance(place, jax.sharding.Sharding) for place in places)
        or any((*params["in_layouts"], *params["out_layouts"]))
        or any(params["donated_invars"])
        or params["compiler_options_kvs"]
        or call.equation.effects
    )
