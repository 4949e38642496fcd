"""Lets rules see into `jit`s that only contract, such as one that applies a gate."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import DropVar, JaxprEqn, Var, primitives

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
    if _only_contracts(call, graph):
        arguments = list(filter(graph.producer, call.inputs))
        first, *others = graph.replace(call, _flattened(call, graph))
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


def _flattened(call: Node, graph: Graph) -> Iterator[JaxprEqn]:
    closed = call.params["jaxpr"]
    body = closed.jaxpr
    inner = [*body.constvars, *(x for each in body.eqns for x in each.outvars)]
    renamed: dict[Var, Any] = {x: Var(x.aval) for x in inner}
    renamed |= zip(body.invars, call.inputs, strict=True)
    # The body may read a result that the caller drops.
    results = zip(body.outvars, call.outputs, strict=True)
    renamed |= {x: outer for x, outer in results if not isinstance(outer, DropVar)}
    if closed.consts:  # A list of equations cannot hold them, but a call can.
        with call.equation.ctx.manager:
            (constants,) = jax.make_jaxpr(jax.jit(lambda: list(closed.consts)))().eqns
        yield constants.replace(outvars=[renamed[x] for x in body.constvars])
    for node in (Node(call.adopted(equation, renamed)) for equation in body.eqns):
        is_flattened = _only_contracts(node, graph)
        yield from _flattened(node, graph) if is_flattened else [node.equation]


def _only_contracts(call: Node, graph: Graph) -> bool:
    """Whether the call is a plain `jit` whose large tensors are pairs or views."""
    if call.primitive is not primitives.jit_p or not _has_no_settings(call):
        return False
    jaxpr = call.params["jaxpr"].jaxpr
    body = list(graph.within(jaxpr))
    results = {*variables(jaxpr.outvars)} - {*jaxpr.invars, *jaxpr.constvars}
    if len(results) < len(jaxpr.outvars) or not all(x.is_whole for x in body):
        return False
    sizes = {node: max(node.sizes, default=0) for node in body}
    largest = max(sizes.values(), default=0)
    return bool(body) and all(
        isinstance(node, View)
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
