"""Finds *observables*: pairs of two large states with a small result, as <psi|O|psi>.

Their operators need never touch a state, if the pair leaves those modes open instead.
Its result is then a reduced density matrix, which `densities.py` shares among several.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutensor import _cost
from jax_cutensor._hardware import Hardware
from jax_cutensor._program import cancellation, chains, pairs, views
from jax_cutensor._program.densities import Densities, Observable
from jax_cutensor._program.equations import Graph, variables
from jax_cutensor._program.modes import Modes, Node


def merge_observables(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any], hardware: Hardware
) -> list[JaxprEqn]:
    graph, modes = Graph(equations, outputs), Modes()
    numbers: dict[int, int] = collections.defaultdict(itertools.count().__next__)

    def identity(state: Node) -> tuple[int, bool]:
        return numbers[id(state.atom)], state.conjugate

    generations = _generations(equations)
    families = collections.defaultdict(list)
    for pair in filter(_is_observable, equations):
        found = _observable(pair, graph, modes, hardware)
        if identity(found.states[0]) > identity(found.states[1]):
            found = found._replace(states=found.states[::-1], sides=found.sides[::-1])
        key = *map(identity, found.states), pairs.settings(pair), generations[pair]
        families[key].append(found)
    replaced: dict[JaxprEqn, list[JaxprEqn]] = {}
    for family in families.values():
        if len(family) > 1 or family[0].links:
            replaced |= Densities(family, modes, hardware).replacements()
    edited = [new for old in equations for new in replaced.get(old, [old])]
    return views.without_unread(_in_order(edited), outputs)


def _generations(equations: Sequence[JaxprEqn]) -> dict[JaxprEqn, int]:
    """The most observables that lead in turn to each equation.

    Those of one generation do not depend on each other, so they can be found at once.
    """
    generations: dict[JaxprEqn, int] = {}
    after: dict[Var, int] = {}
    for equation in equations:
        count = max((after.get(x, 0) for x in variables(equation.invars)), default=0)
        generations[equation] = count
        after |= dict.fromkeys(equation.outvars, count + _is_observable(equation))
    return generations


def _in_order(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Moves up the equations whose results are needed before they stand."""
    graph = Graph(equations, ())
    placed: dict[JaxprEqn, None] = {}
    pending = list(reversed(equations))
    while pending:
        producers = map(graph.producer, pending[-1].invars)
        if missing := [each for each in producers if each and each not in placed]:
            pending += reversed(missing)
        else:
            placed[pending.pop()] = None
    return list(placed)


def _is_observable(equation: JaxprEqn) -> bool:
    if not pairs.can_regroup(equation):
        return False
    lhs, rhs, out = pairs.sizes(equation)
    return lhs == rhs >= out * pairs.SMALLNESS


def _observable(
    pair: JaxprEqn, graph: Graph, modes: Modes, hardware: Hardware
) -> Observable:
    result = modes.of(pair.outvars[0])
    operands = modes.operands(pair, result)
    sides = [_local_chain(x, pair, graph, modes, hardware) for x in operands]
    # The branch that guards operators cannot be typed for a `shard_map`'s varying axes.
    is_varying = result.atom.aval.manual_axis_type.varying
    if is_varying or not cancellation.act_apart(sides[0] + sides[1], modes):
        sides = [[], []]
    states = []
    for operand, side in zip(operands, sides, strict=True):
        state = modes.source(side[0].state if side else operand, graph.producer)
        is_conjugate = state.conjugate and modes.tensor(state).is_complex
        states.append(state._replace(conjugate=is_conjugate))
    return Observable(pair, states, sides, result)


def _local_chain(
    operand: Node, pair: JaxprEqn, graph: Graph, modes: Modes, hardware: Hardware
) -> list[chains.Link]:
    """The operators that lead to one operand of an observable, if they are local."""
    end = modes.source(operand, graph.private_producer)
    if not graph.private_producer(end.atom):
        return []
    chain = chains.links_into(end, pair, graph, modes)
    return chain if chain and _is_local(chain, modes, hardware) else []


def _is_local(chain: Sequence[chains.Link], modes: Modes, hardware: Hardware) -> bool:
    """Whether the chain acts on few enough modes to be part of an observable.

    If not, it counts as preparing the state.
    """
    before, after = modes.tensor(chain[0].state), modes.tensor(chain[-1].result)
    touched = {mode for link in chain for mode in modes.finest(link.operator.modes)}
    ends = "".join(m for m in dict.fromkeys(before.modes + after.modes) if m in touched)
    last = pairs.pair_of(chain[-1].pair)
    density = pairs.new_pair(before, after, ends, last)
    return (
        before.size == after.size >= density.out.size * pairs.SMALLNESS
        and _cost.pair_ms(density, hardware) < 2 * _cost.pair_ms(last, hardware)
    )
