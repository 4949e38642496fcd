"""Finds *observables*: pairs of two large states with a small result, as <psi|O|psi>.

Their operators need never touch a state, if the pair leaves those modes open instead.
Its result is then a reduced density matrix, which `densities.py` shares among several.
"""

import collections
import itertools
from typing import Any, TypeGuard

from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.merged import cancellation, spreading
from jax_cutensor._program.merged.densities import Densities, Observable
from jax_cutensor._program.merged.links import (
    local_chain,
)
from jax_cutensor._program.modes import Modes, Named
from jax_cutensor._program.node import SMALLNESS, Node
from jax_cutensor._program.rules.measurements import measurement


def share_densities(node: Node, graph: Graph) -> None:
    """Replaces a whole family of observables, when it is shown the first."""
    families, modes = graph.analysis(_families)
    family = families.get(node, [])
    # XLA fuses broadcast products into a sum, so a lone observable needs more to gain.
    links = (link for each in family for link in each.links)
    if family[1:] or not all(x.node.is_implied and x.is_diagonal(modes) for x in links):
        Densities(family, modes, graph.hardware).replace(graph)


def _families(graph: Graph) -> tuple[dict[Node, list[Observable]], Modes]:
    """The observables that have the same states, and can be found at once."""
    modes = Modes()
    numbers: dict[int, int] = collections.defaultdict(itertools.count().__next__)

    def identity(state: Named) -> tuple[int, bool]:
        return numbers[id(state.atom)], state.conjugate

    families = collections.defaultdict(list)
    # This is the most observables that lead in turn to each node. Those with one count
    # do not depend on each other.
    generations: dict[Node | None, int] = {None: 0}
    for node in graph:
        generations[node] = max(
            generations[graph.producer(x)] for x in [None, *node.inputs]
        )
        read: Any = _observable if _is_observable(node) else measurement
        if found := read(node, graph, modes):
            generations[node] += 1
            if identity(found.states[0]) > identity(found.states[1]):
                found = found._replace(
                    states=found.states[::-1], sides=found.sides[::-1]
                )
            kind = found.node.settings, node.barriers, generations[node]
            families[*map(identity, found.states), *kind].append(found)
    return {family[0].node.anchor: family for family in families.values()}, modes


def _is_observable(node: Node) -> TypeGuard[Dense]:
    if not (isinstance(node, Dense) and node.can_regroup):
        return False
    lhs, rhs, out = node.sizes
    return lhs == rhs >= out * SMALLNESS


def _observable(pair: Dense, graph: Graph, modes: Modes) -> Observable:
    result = modes.of(pair.output)
    operands = modes.operands(pair, result)
    is_square = operands[0].atom is operands[1].atom  # The other side needs it too.
    sides = [
        local_chain(x, [pair] * (not is_square), pair, graph, modes) for x in operands
    ]
    links = sides[0] + sides[1]
    known = cancellation.known_matrices(links, graph, modes)
    is_safe = known is None or all(map(cancellation.are_safe, known))
    is_unitary = known is not None and cancellation.are_unitary(known)
    is_accurate = is_unitary or (is_safe and cancellation.act_apart(links, modes))
    if not is_accurate or not all(
        spreading.is_hidden_by_sum(side, result.modes, modes, graph) for side in sides
    ):
        sides, links = [[], []], []
    found = Observable.of(pair, operands, sides, result, graph, modes)
    return found._replace(unchecked=links if known is None else ())
