"""Finds *observables*: pairs of two large states with a small result, as <psi|O|psi>.

Their operators need never touch a state, if the pair leaves those modes open instead.
Its result is then a reduced density matrix, which `densities.py` shares among several.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import TypeGuard

from jax_cutensor import _cost
from jax_cutensor._hardware import Hardware
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.merged import cancellation
from jax_cutensor._program.merged.densities import Densities, Observable
from jax_cutensor._program.merged.links import (
    Link,
    links_into,
    new_pair,
)
from jax_cutensor._program.modes import Modes, Named
from jax_cutensor._program.node import SMALLNESS, Node


def share_densities(node: Dense, graph: Graph) -> None:
    """Replaces a whole family of observables, when it is shown the first."""
    families, modes = graph.analysis(_families)
    if (family := families.get(node)) and (len(family) > 1 or family[0].links):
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
        if _is_observable(node):
            generations[node] += 1
            found = _observable(node, graph, modes)
            if identity(found.states[0]) > identity(found.states[1]):
                found = found._replace(
                    states=found.states[::-1], sides=found.sides[::-1]
                )
            kind = node.settings, node.barriers, generations[node]
            families[*map(identity, found.states), *kind].append(found)
    return {family[0].node: family for family in families.values()}, modes


def _is_observable(node: Node) -> TypeGuard[Dense]:
    if not (isinstance(node, Dense) and node.can_regroup):
        return False
    lhs, rhs, out = node.sizes
    return lhs == rhs >= out * SMALLNESS


def _observable(pair: Dense, graph: Graph, modes: Modes) -> Observable:
    result = modes.of(pair.output)
    operands = modes.operands(pair, result)
    sides = [_local_chain(x, pair, graph, modes) for x in operands]
    # The branch that guards operators cannot be typed for a `shard_map`'s varying axes.
    is_varying = result.atom.aval.manual_axis_type.varying
    if is_varying or not cancellation.act_apart(sides[0] + sides[1], modes):
        sides = [[], []]
    states = []
    for operand, side in zip(operands, sides, strict=True):
        state = modes.source(side[0].state if side else operand, graph, pair)
        is_conjugate = state.conjugate and modes.tensor(state).is_complex
        states.append(state._replace(conjugate=is_conjugate))
    return Observable(pair, states, sides, result)


def _local_chain(operand: Named, pair: Dense, graph: Graph, modes: Modes) -> list[Link]:
    """The operators that lead to one operand of an observable, if they are local."""
    end = modes.source(operand, graph, pair, is_private=True)
    if not graph.private_producer(end.atom, pair):
        return []
    chain = links_into(end, pair, graph, modes)
    return chain if chain and _is_local(chain, modes, graph.hardware) else []


def _is_local(chain: Sequence[Link], modes: Modes, hardware: Hardware) -> bool:
    """Whether the chain acts on few enough modes to be part of an observable.

    If not, it counts as preparing the state.
    """
    before, after = modes.tensor(chain[0].state), modes.tensor(chain[-1].result)
    touched = {mode for link in chain for mode in modes.finest(link.operator.modes)}
    ends = "".join(m for m in dict.fromkeys(before.modes + after.modes) if m in touched)
    last = chain[-1].node.pair
    density = new_pair(before, after, ends, last)
    return before.size == after.size >= density.out.size * SMALLNESS and _cost.pair_ms(
        density, hardware
    ) < 2 * _cost.pair_ms(last, hardware)
