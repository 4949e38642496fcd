"""The search behind `optimize="auto"`: exact for a few tensors, and else cotengra's.

Every host must find the same path. So the random numbers are seeded, the effort is
counted and never timed, and cotengra's optional Rust backend is not used.
"""

import collections
import contextlib
import math
import random
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import cotengra
from cotengra import ContractionTree, path_basic

from jax_cutensor import _cost
from jax_cutensor._hardware import NOMINAL
from jax_cutensor._network import numbering, optimal

# Each step names two tensors. Operands are numbered first, then the steps' results.
Pairs: TypeAlias = tuple[tuple[int, int], ...]

# A path's cost is its time, counted in multiply-adds. All paths launch as often.
# The GPU is always the nominal one, so that hosts with other GPUs agree.
TERMS_PER_ELEMENT = _cost.terms_per_element(NOMINAL)
_OBJECTIVE = f"combo-{TERMS_PER_ELEMENT}"

# Effort is counted in moves of the annealer, which take some 10 µs each. A network that
# costs that GPU 0.15 ms gets the most.
_TERMS_PER_MOVE = 10_000
_MOST_MOVES = 500_000
_LEAST_MOVES = 20_000  # Reordering subtrees is worth this many on any network.
_HOPELESS = 2**128  # No search brings such a cost within reach.
MOST_ELEMENTS = 2**58  # XLA counts an array's bytes in a signed 64-bit integer.
_MOST_ROUNDS = 8
_MOVES_PER_ROUND = _MOST_MOVES // _MOST_ROUNDS
_SWEEPS_PER_TENSOR = 16  # A small network has settled by then.
_TEMPERATURES = 20
_HOTTEST, _COLDEST = 1.0, 0.05

# A sweep may start this many times costlier than a greedy path, and still end cheaper.
_SWEEP_HANDICAP = 64
_MOST_FOR_RESTARTS = 500  # A network of more tensors is never started afresh.
_GREEDY_MOVES = 20  # What a greedy search costs for each tensor.
_SUBTREE_MOVES = 100  # What it costs to reorder one subtree.
_SUBTREE_TENSORS = 6
_MOST_FOR_EXACT = 8  # A network of so few tensors gets its optimal path.


def best_pairs(
    inputs: Sequence[str],
    output: str,
    extents: Mapping[str, int],
    rivals: Sequence[Pairs],
) -> Pairs:
    """The cheapest path that the search finds, or the first rival that is as cheap."""
    order = numbering.sweep(inputs, output, extents)
    found = _search([inputs[tensor] for tensor in order], output, extents)
    names = [*order, *range(len(order), 2 * len(order))]
    best = tuple((min(names[a], names[b]), max(names[a], names[b])) for a, b in found)
    least = cost(best, inputs, output, extents)
    for rival in reversed(rivals):
        if (its := cost(rival, inputs, output, extents, bound=least)) <= least:
            best, least = rival, its
    return best


def from_left_to_right(count: int) -> Pairs:
    """The path in which each operand in turn joins the product of those before it."""
    return ((0, 1), *((n, count + n - 2) for n in range(2, count)))[: count - 1]


def cost(
    pairs: Pairs,
    inputs: Sequence[str],
    output: str,
    extents: Mapping[str, int],
    bound: float = math.inf,
) -> int:
    """The path's time in multiply-adds. Counting stops once it has passed `bound`."""
    uses = _uses(inputs, output)
    tensors = [{mode for mode in modes if uses[mode] > 1} for modes in inputs]
    total = 0
    for lhs, rhs in pairs:
        uses.subtract(tensors[lhs] & tensors[rhs])
        modes = tensors[lhs] | tensors[rhs]
        tensors.append({mode for mode in modes if uses[mode] > 1})
        total += math.prod(extents[mode] for mode in modes)
        total += TERMS_PER_ELEMENT * math.prod(extents[mode] for mode in tensors[-1])
        if total > bound:
            break
    return total


def _search(inputs: Sequence[str], output: str, extents: Mapping[str, int]) -> Pairs:
    if len(inputs) <= _MOST_FOR_EXACT:
        return optimal.cheapest_pairs(inputs, output, extents, TERMS_PER_ELEMENT)
    return _Search(inputs, output, extents).run()


def _uses(inputs: Sequence[str], output: str) -> collections.Counter[str]:
    return collections.Counter(m for modes in (*inputs, output) for m in set(modes))


class _Search:
    """Starts from a sweep or a greedy path, and anneals while that may be worth it."""

    def __init__(
        self, inputs: Sequence[str], output: str, extents: Mapping[str, int]
    ) -> None:
        # Modes become numbers, so that nothing depends on their names or their hashes.
        uses = _uses(inputs, output)
        shared = dict.fromkeys(m for modes in inputs for m in modes if uses[m] > 1)
        numbers = {m: n for n, m in enumerate(shared) if extents[m] > 1}
        *terms, out = (
            tuple(numbers[mode] for mode in dict.fromkeys(modes) if mode in numbers)
            for modes in (*inputs, output)
        )
        self._written = inputs, output, extents
        self._network = terms, out, {n: extents[mode] for mode, n in numbers.items()}
        self._count = len(inputs)
        self._random = random.Random(0)
        self._spent = 0.0

    def run(self) -> Pairs:
        starts = self._starts()
        self._spent = 0  # Every network needs a start, so the budget is for the rest.
        best = min(starts, key=_cost_of)
        _, output, extents = self._written
        can_exist = math.prod(extents[mode] for mode in output) <= MOST_ELEMENTS
        if can_exist and _cost_of(best) < _HOPELESS:
            best = self._improved(min(map(self._polished, starts), key=_cost_of))
        return tuple(best.get_ssa_path())

    def _improved(self, best: ContractionTree) -> ContractionTree:
        for number in range(_MOST_ROUNDS):
            left = self._budget(best) - self._spent
            if left < _TEMPERATURES * self._moves_per_sweep(best):
                break
            # A new start escapes a poor overall shape, which annealing seldom changes.
            restarts = number % 2 and self._count <= _MOST_FOR_RESTARTS
            start = (self._greedy(at_random=True) if restarts else None) or best
            annealed = self._annealed(start, min(left, _MOVES_PER_ROUND))
            best = min(best, self._polished(annealed), key=_cost_of)
        return best

    def _budget(self, tree: ContractionTree) -> int:
        return min(_cost_of(tree) // _TERMS_PER_MOVE, _MOST_MOVES)

    def _moves_per_sweep(self, tree: ContractionTree) -> float:
        """A move on tensors of high rank counts as several."""
        return sum(max(1, len(tree.get_legs(node)) / 12) for node in tree.children)

    def _tree(self, pairs: Sequence[Sequence[int]]) -> ContractionTree:
        return ContractionTree.from_path(*self._network, ssa_path=pairs)

    def _starts(self) -> list[ContractionTree]:
        """A greedy path and, if it has a chance, the sweep in the tensors' order."""
        sweep, greedy = from_left_to_right(self._count), self._greedy(at_random=False)
        if greedy is None:
            return [self._tree(sweep)]
        bound = _SWEEP_HANDICAP * _cost_of(greedy)
        has_a_chance = cost(sweep, *self._written, bound=bound) < bound
        return [self._tree(sweep), greedy] if has_a_chance else [greedy]

    def _greedy(self, *, at_random: bool) -> ContractionTree | None:
        self._spent += _GREEDY_MOVES * self._count
        # Its scores are floats, which the sizes of a hopeless network overflow.
        with contextlib.suppress(OverflowError):
            if not at_random:
                return self._tree(
                    path_basic.optimize_greedy(*self._network, use_ssa=True)
                )
            pairs, _ = path_basic.optimize_random_greedy_track_flops(
                *self._network, seed=self._random, use_ssa=True
            )
            return self._tree(pairs)
        return None

    def _annealed(self, tree: ContractionTree, moves: float) -> ContractionTree:
        per_sweep = self._moves_per_sweep(tree)
        sweeps = min(moves / per_sweep, _SWEEPS_PER_TENSOR * self._count)
        repeats = math.ceil(sweeps / _TEMPERATURES)
        self._spent += _TEMPERATURES * repeats * per_sweep
        return tree.simulated_anneal(
            tstart=_HOTTEST,
            tfinal=_COLDEST,
            tsteps=_TEMPERATURES,
            numiter=repeats,
            minimize=_OBJECTIVE,
            seed=self._random,
        )

    def _polished(self, tree: ContractionTree) -> ContractionTree:
        """Reorders subtrees of a few tensors."""
        # Outer products count, because they are what merges a layer of gates.
        exact = cotengra.OptimalOptimizer(_OBJECTIVE, search_outer=True, accel=False)
        # After each subtree, cotengra ranks all the others again.
        price = self._moves_per_sweep(tree) * (_SUBTREE_MOVES / self._count + 1 / 8)
        moves = min(max(self._budget(tree), _LEAST_MOVES), _MOVES_PER_ROUND)
        subtrees = min(self._count, int(moves // price))
        self._spent += 2 * subtrees * price
        # Working down from the root straightens a sweep, and then the peaks are left.
        for select in ("descend", "max"):
            polished = tree.subtree_reconfigure(
                _SUBTREE_TENSORS,
                select=select,
                maxiter=subtrees,
                optimize=exact,
                minimize=_OBJECTIVE,
            )
            tree = min(tree, polished, key=_cost_of)
        return tree


def _cost_of(tree: ContractionTree) -> int:
    return int(tree.combo_cost(TERMS_PER_ELEMENT))
