"""Multiplies a chain's operators together first, so that its state is read less."""

import collections
import math
from collections.abc import Iterator, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutensor import _cost
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Tensor
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.merged import grouping, ranges
from jax_cutensor._program.merged.links import (
    Link,
    is_link,
    is_worthwhile,
    links_into,
)
from jax_cutensor._program.merged.operators import Operators
from jax_cutensor._program.modes import Modes

# The operators that are built together take at most this share of the state's memory.
_MOST_HELD = 1 / 8


def merge_chain(last: Dense, graph: Graph) -> None:
    """Merges a chain at its last pair, where all its operators are known."""
    modes, limits = Modes(), graph.analysis(_most_links)
    if not (is_link(last) and (most := limits[last])):
        return
    chain = links_into(modes.of(last.output), last, graph, modes, most + 1)
    links, groups = _grouped(chain[len(chain) > most :], modes, graph.hardware)
    limits |= dict.fromkeys((link.node for link in links), 0)
    if len(links) < len(chain):  # To group all the rest again would be quadratic.
        limits[chain[-len(links) - 1].node] = 2 * len(links)
    if merged := _merged(links, groups, modes, graph.hardware):
        graph.replace(last, merged)


def _most_links(_: Graph) -> dict[Dense, float]:
    """For each node, the most links of a chain that ends there."""
    return collections.defaultdict(lambda: math.inf)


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
    hardware: Hardware,
) -> list[JaxprEqn]:
    """The equations that replace the chain, or none if it is best left as it is."""
    if not groups:
        return []
    operators = [modes.tensor(link.operator) for link in links]
    rounds = list(_rounds(groups, operators, modes))

    ms = sum(_cost.pair_ms(group.pair, hardware) for group in groups)
    ms += sum(products.estimate_ms(hardware) for products in rounds)
    if len(groups) == 1:  # The state is then multiplied by a number too.
        ms += _cost.uncached_ms(2 * groups[0].pair.out.bytes, hardware)
    largest = max(modes.tensor(link.result).bytes for link in links)
    if not is_worthwhile(ms, [link.node for link in links], hardware) or any(
        group.pair.out.bytes > largest for group in groups
    ):
        return []
    last = links[-1]

    def run(state: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        built = [x for products in rounds for x in products.trace(arrays)]
        built = ranges.restored(built, [x for each in rounds for x in each.scales])
        for (members, pair), operator in zip(groups, built, strict=False):
            count = sum(links[number].node.params["merged"] for number in members)
            state = last.node.contract(pair, operator, state, merged=count)
        if len(groups) == 1:
            state = ranges.times(state, built[-1])
        state = state.astype(last.result.atom.aval.dtype)
        return [lax.reshape(state, last.result.atom.aval.shape)]

    inputs = [links[0].state.atom, *(link.operator.atom for link in links)]
    return last.node.traced(run, inputs, [last.result.atom])


def _rounds(
    groups: Sequence[grouping.Group], operators: Sequence[Tensor], modes: Modes
) -> Iterator[Operators]:
    """Builds the operators a few at a time, as all at once could outgrow the state."""
    products, held = Operators(operators, modes.extents), 0
    for members, pair in groups:
        size = pair.lhs.bytes + sum(operators[number].bytes for number in members)
        if held and held + size > _MOST_HELD * pair.rhs.bytes:
            yield products
            products, held = Operators(operators, modes.extents), 0
        products.add(sorted(members), pair.lhs)
        held += size
    yield products
