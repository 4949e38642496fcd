"""Lets rules see into `jit`s that may only apply a gate, or a part of one."""

import functools
import weakref
from typing import NamedTuple

import jax
from jax.extend.core import Var, primitives

from jax_cutensor._program.gates import regions
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, View
from jax_cutensor._program.node import SMALLNESS, Node, variables


class _Inlined(NamedTuple):
    """A call, its later nodes, and those of its arguments that nodes define."""

    call: Node
    others: list[Node]
    arguments: list[Var]


# These are keyed by each call's first node.
_inlined: weakref.WeakKeyDictionary[Node, _Inlined] = weakref.WeakKeyDictionary()


def inline(call: Node, graph: Graph) -> None:
    opens = functools.partial(_only_contracts, graph=graph)
    if opens(call):
        arguments = list(filter(graph.producer, call.inputs))
        first, *others = graph.replace(call, call.inlined(opens))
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


def _only_contracts(call: Node, graph: Graph) -> bool:
    """Whether the call is a plain `jit` whose large tensors could be those of gates."""
    if call.primitive is not primitives.jit_p or not _has_no_settings(call):
        return False
    jaxpr = call.params["jaxpr"].jaxpr
    body = list(Graph(jaxpr.eqns, jaxpr.outvars, graph.options))
    results = {*variables(jaxpr.outvars)} - {*jaxpr.invars, *jaxpr.constvars}
    if len(results) < len(jaxpr.outvars) or not all(x.is_whole for x in body):
        return False
    sizes = {node: max(node.sizes, default=0) for node in body}
    largest = max(sizes.values(), default=0)
    return bool(body) and all(
        isinstance(node, View)
        or (
            node.name in regions.NAMES and largest >= regions.LEAST_ENTRIES // SMALLNESS
        )
        or (isinstance(node, Dense) and not node.adds)
        or size * SMALLNESS <= largest
        or _only_contracts(node, graph)
        for node, size in sizes.items()
    )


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
