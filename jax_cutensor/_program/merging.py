"""Multiplies a chain's operators together first, so that its state is read less."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutensor import _cost
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Tensor
from jax_cutensor._program import chains, grouping, pairs, ranges, views
from jax_cutensor._program.equations import Graph, traced
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.operators import Operators

# The operators that are built together take at most this share of the state's memory.
_MOST_HELD = 1 / 8


def merge_chains(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any], hardware: Hardware
) -> list[JaxprEqn]:
    """Merges each chain at its last pair, where all its operators are known."""
    graph = Graph(equations, outputs)
    replaced: dict[JaxprEqn, list[JaxprEqn]] = {}
    for last in reversed(equations):
        if last in replaced or not chains.is_link(last):
            continue
        modes = Modes()
        chain = chains.links_into(modes.of(last.outvars[0]), last, graph, modes)
        links, groups = _grouped(chain, modes, hardware)
        merged = _merged(links, groups, modes, hardware)
        replaced |= {link.pair: [] if merged else [link.pair] for link in links}
        replaced[last] += merged
    edited = [new for old in equations for new in replaced.get(old, [old])]
    return views.without_unread(edited, outputs)


def _grouped(
    links: Sequence[chains.Link], modes: Modes, hardware: Hardware
) -> tuple[Sequence[chains.Link], list[grouping.Group]]:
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
    links: Sequence[chains.Link],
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
    if not pairs.is_worthwhile(ms, [link.pair for link in links], hardware) or any(
        group.pair.out.bytes > largest for group in groups
    ):
        return []
    last = links[-1]

    def run(state: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        built = [x for products in rounds for x in products.trace(arrays)]
        built = ranges.restored(built, [x for each in rounds for x in each.scales])
        for (members, pair), operator in zip(groups, built, strict=False):
            count = sum(links[number].pair.params["merged"] for number in members)
            state = pairs.retraced(last.pair, pair, operator, state, merged=count)
        if len(groups) == 1:
            state = ranges.times(state, built[-1])
        state = state.astype(last.result.atom.aval.dtype)
        return [lax.reshape(state, last.result.atom.aval.shape)]

    inputs = [links[0].state.atom, *(link.operator.atom for link in links)]
    return traced(run, inputs, [last.result.atom], last.pair)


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
