"""Multiplies a chain's operators together first, so that its state is read less."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutensor import _cost
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import ValueOf, View
from jax_cutensor._program.merged import grouping, ranges, spreading
from jax_cutensor._program.merged.links import (
    Link,
    is_worthwhile,
    link_at,
    links_into,
    only_scales,
)
from jax_cutensor._program.merged.operators import Operators
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.node import Node

# The operators that are built together take at most this share of the state's memory.
_MOST_HELD = 1 / 8


def merge_chain(last: Node, graph: Graph) -> None:
    """Merges a chain at its last node, where all its operators are known."""
    modes, limits = Modes(), graph.analysis(_most_links)
    most = limits.get(last, math.inf)
    if not (most and (like := link_at(last, graph))) or only_scales(like):
        return
    places = graph.analysis(_places)
    wanted = min(most + 1, places.get(last, math.inf))
    chain = links_into(modes.of(last.output), like, graph, modes, wanted)
    if chain and last not in places:
        for stretch in spreading.stretches(chain, modes, graph):
            places |= {x.node.anchor: n for n, x in enumerate(stretch, 1)}
        chain = chain[-places[last] :]
    links, groups = _grouped(chain[len(chain) > most :], modes, graph.hardware)
    limits |= dict.fromkeys((link.node.anchor for link in links), 0)
    if len(links) < len(chain):  # To group all the rest again would be quadratic.
        limits[chain[-len(links) - 1].node.anchor] = 2 * len(links)
    # Real data may hold infinities, which the zeros of an operator would make NaNs.
    has_dot = not all(link.node.is_implied for link in links)
    is_state = has_dot or last.output.aval.dtype.kind == "c"
    if groups and is_state and (merged := _merged(links, groups, modes, graph)):
        graph.replace(last, merged)


def _most_links(_: Graph) -> dict[Node, float]:
    """Notes for one sweep: the most links of a chain that ends in some nodes."""
    return {}


def _places(_: Graph) -> dict[Node, int]:
    """Notes for one sweep: each link's place in the stretch that may merge with it."""
    return {}


def _grouped(
    links: Sequence[Link], modes: Modes, hardware: Hardware
) -> tuple[Sequence[Link], list[grouping.Group]]:
    """The end of a chain and its groups, whose products together fit in one state.

    The scale of each product depends on the others, so all may be held at once. The
    links that are left out are merged as a chain of their own.
    """
    if len(links) < 2:
        return links, []
    groups = grouping.groups(links, modes, hardware)
    held = sum(group.pair.lhs.bytes for group in groups)
    pieces = math.ceil(held / max(group.pair.rhs.bytes for group in groups))
    if pieces == 1:
        return links, groups
    return _grouped(links[-math.ceil(len(links) / pieces) :], modes, hardware)


def _merged(
    links: Sequence[Link],
    groups: Sequence[grouping.Group],
    modes: Modes,
    graph: Graph,
) -> list[JaxprEqn]:
    """The equations that replace the chain, or none if it is best left as it is."""
    hardware = graph.hardware
    operators = [modes.tensor(link.operator) for link in links]
    are_given = all(_is_given(link, graph) for link in links)
    rounds = list(_rounds(groups, operators, modes, are_given))

    # XLA fuses a run of broadcast products into one pass.
    runs = itertools.groupby(groups, _is_broadcast)
    passes = (x for is_fused, run in runs for x in [*run][: 1 if is_fused else None])
    ms = sum(_cost.pair_ms(group.pair, hardware) for group in passes)
    ms += sum(products.estimate_ms(hardware) for products in rounds)
    if len(groups) == 1 and not _is_broadcast(groups[0]):
        # The state is then multiplied by a number too.
        ms += _cost.uncached_ms(2 * groups[0].pair.out.bytes, hardware)
    largest = max(modes.tensor(link.result).bytes for link in links)
    if not is_worthwhile(ms, [link.node for link in links], hardware) or any(
        group.pair.out.bytes > largest for group in groups
    ):
        return []
    last = links[-1]

    def run(value_of: ValueOf) -> list[jax.Array]:
        state = value_of(links[0].state.atom)
        arrays = [jnp.asarray(link.array(value_of)) for link in links]
        built = [x for products in rounds for x in products.trace(arrays)]
        built = ranges.restored(built, [x for each in rounds for x in each.gains])
        for group, operator in zip(groups, built, strict=False):
            if _is_broadcast(group):
                state = _broadcast_product(group.pair, operator, state)
            else:
                count = sum(links[n].node.params["merged"] for n in group.members)
                state = group.like.contract(group.pair, operator, state, merged=count)
        if len(groups) == 1:
            state = lax.mul(state, built[-1].astype(state.dtype))
        state = state.astype(last.result.atom.aval.dtype)
        return [lax.reshape(state, last.result.atom.aval.shape)]

    inputs = [links[0].state.atom, *(x for link in links for x in link.needs)]
    return graph.traced(last.node.anchor, run, inputs, [last.result.atom])


def _is_given(link: Link, graph: Graph) -> bool:
    """Whether its operator is an input of the jaxpr, or a part of one."""
    node = graph.producer(link.operator.atom)
    while node and (isinstance(node, View) or node.name in ("slice", "unstack")):
        node = graph.producer(node.inputs[0])
    return not (node or link.node.is_implied)


def _is_broadcast(group: grouping.Group) -> bool:
    """Whether it is a diagonal that the program did not write as a contraction."""
    return group.like.is_implied and group.pair.rhs.modes == group.pair.out.modes


def _broadcast_product(pair: Pair, operator: jax.Array, state: jax.Array) -> jax.Array:
    lhs, rhs, out = pair.tensors
    state = lax.reshape(state, rhs.shape).astype(out.dtype)
    shape = [lhs.extents.get(mode, 1) for mode in rhs.modes]
    factor = lax.reshape(operator.astype(out.dtype), shape)
    return lax.mul(state.conj() if rhs.conjugate else state, factor)


def _rounds(
    groups: Sequence[grouping.Group],
    operators: Sequence[Tensor],
    modes: Modes,
    are_given: bool,
) -> Iterator[Operators]:
    """Builds the operators a few at a time, as all at once could outgrow the state."""
    products, held = Operators(operators, modes.extents, are_given), 0
    for members, pair, _ in groups:
        size = pair.lhs.bytes + sum(operators[number].bytes for number in members)
        if held and held + size > _MOST_HELD * pair.rhs.bytes:
            yield products
            products, held = Operators(operators, modes.extents, are_given), 0
        products.add(sorted(members), pair.lhs)
        held += size
    yield products
