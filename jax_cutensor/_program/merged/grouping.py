"""Divides a chain's operators into groups, each to be applied in one pass.

A chain is a tensor network, so any grouping gives the same result. Only operators
whose predecessors are done are tried, because any other would widen the state.
"""

import collections
import heapq
import itertools
from collections.abc import Iterator, MutableMapping, Sequence
from typing import NamedTuple

from jax_cutensor import _cost, _dtypes
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.merged.links import (
    Link,
    new_pair,
)
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.node import SMALLNESS

_CANDIDATES = 64  # So that a wide circuit takes no longer for each gate.
_GIVING_UP = 2.0  # A group stops growing at this many times its best cost for a gate.
# The search for an order of products is quadratic in the operators that act in turn.
_MOST_IN_TURN = 16
# So many diagonal gates in turn, each on several modes, get a pass of their own. Among
# other operators they would make each product long, and slow to build.
_LONG_RUN = 8


class Group(NamedTuple):
    """Some of the links, by number, and the pair that applies their product.

    Attributes:
      like: the link whose precision the pair has, which is the least among them.
    """

    members: tuple[int, ...]
    pair: Pair
    like: Dense


def groups(links: Sequence[Link], modes: Modes, hardware: Hardware) -> list[Group]:
    search, found = _Search(links, modes, hardware), []
    while search.ready:
        found.append(search.take(search.best()))
    return found


def singles(links: Sequence[Link], modes: Modes, hardware: Hardware) -> list[Group]:
    """A group for each link, in the program's order."""
    search = _Search(links, modes, hardware)
    return [search.take(next(search.grown())[0]) for _ in links]


class _Search:
    """Grows a group from the first operator left, and cuts it where it gains most."""

    def __init__(self, links: Sequence[Link], modes: Modes, hardware: Hardware) -> None:
        self._modes, self._hardware = modes, hardware
        self._operators = [modes.tensor(link.operator) for link in links]
        self._results = [modes.finest(link.result.modes) for link in links]
        self._state = modes.tensor(links[0].state)
        self._nodes = [link.node for link in links]
        self._alone_ms = [node.written_ms(hardware) for node in self._nodes]
        # For each mode, how many of the operators left have it, and the result too.
        self._uses = collections.Counter(self._results[-1])
        self._uses.update(mode for each in self._operators for mode in each.modes)
        self._in_run: list[bool] = []
        for is_diagonal, run in itertools.groupby(links, self._is_wide_diagonal):
            count = len(list(run))
            self._in_run += [is_diagonal and count >= _LONG_RUN] * count
        self._successors = self._dependencies(links)
        self._awaited = collections.Counter(n for ns in self._successors for n in ns)
        self.ready = {n for n in range(len(links)) if not self._awaited[n]}
        self._done, self._furthest = 0, -1

    def _is_wide_diagonal(self, link: Link) -> bool:
        is_wide = len(self._modes.finest(link.operator.modes)) > 1
        return link.node.is_implied and is_wide and link.is_diagonal(self._modes)

    def _dependencies(self, links: Sequence[Link]) -> list[set[int]]:
        """For each operator, the ones that must follow it.

        Those that are diagonal in a mode commute, between the operator that makes the
        mode and the one that sums it.
        """
        successors: list[set[int]] = [set() for _ in self._operators]
        users: dict[str, list[int]] = collections.defaultdict(list)
        makers: dict[str, list[int]] = collections.defaultdict(list)
        for number, link in enumerate(links):
            state = self._modes.finest(link.state.modes)
            for mode in self._operators[number].modes:
                is_summed = mode not in self._results[number]
                for earlier in (users if is_summed else makers)[mode]:
                    successors[earlier].add(number)
                users[mode].append(number)
                makers[mode] += [number] * (mode not in state)
        return successors

    def best(self) -> Group:
        grown = self.grown()
        best, least = next(grown)
        for group, cost in grown:
            is_small = group.pair.lhs.size * SMALLNESS <= self._state.size
            if cost > _GIVING_UP * least or not is_small:
                break
            if cost < least:
                best, least = group, cost
        return best

    def take(self, group: Group) -> Group:
        for number in group.members:
            self._uses.subtract(self._operators[number].modes)
            self._release(number, self.ready, self._awaited)
        self._done += len(group.members)
        self._furthest = max(self._furthest, *group.members)
        self._state = group.pair.out
        return group

    def _release(
        self, number: int, ready: set[int], awaited: MutableMapping[int, int]
    ) -> None:
        ready.remove(number)
        for successor in self._successors[number]:
            awaited[successor] -= 1
            if not awaited[successor]:
                ready.add(successor)

    def grown(self) -> Iterator[tuple[Group, float]]:
        """Ever larger groups, each with its time divided by that of its links alone."""
        ready = set(self.ready)
        awaited = collections.ChainMap({}, self._awaited)
        used: collections.Counter[str] = collections.Counter()
        members: tuple[int, ...] = ()
        layout, number = self._state.modes, min(ready)
        building_ms = alone_ms = 0.0
        depths: dict[str, int] = {}
        while True:
            modes = self._operators[number].modes
            depth = 1 + max((depths.get(mode, 0) for mode in modes), default=0)
            if depth > _MOST_IN_TURN:
                return
            depths |= dict.fromkeys(modes, depth)
            members += (number,)
            used.update(modes)
            self._release(number, ready, awaited)
            layout = self._layout_after(number, layout, used)
            group = self._group(members, layout, used)
            if len(members) > 1:  # Each entry of the product sums a few terms.
                building_ms += self._hardware.memory_ms(4 * group.pair.lhs.bytes)
            alone_ms += self._alone_ms[number]
            yield (
                group,
                (_cost.pair_ms(group.pair, self._hardware) + building_ms) / alone_ms,
            )
            alike = (n for n in ready if self._in_run[n] == self._in_run[number])
            if not (candidates := heapq.nsmallest(_CANDIDATES, alike)):
                return
            number = min(candidates, key=lambda each: self._growth(each, used))

    def _is_open(self, mode: str, used: int) -> bool:
        """Whether the product has a mode that `used` of its operators have."""
        return used > 0 and (used < self._uses[mode] or mode in self._state.modes)

    def _growth(
        self, number: int, used: collections.Counter[str]
    ) -> tuple[float, bool]:
        """How the product would grow, and whether no later operator would share it."""
        growth = 1.0
        for mode in self._operators[number].modes:
            change = self._is_open(mode, used[mode] + 1) - self._is_open(
                mode, used[mode]
            )
            growth *= self._modes.extents[mode] ** change
        next_modes = (
            m for n in self._successors[number] for m in self._operators[n].modes
        )
        return growth, not any(map(used.__getitem__, next_modes))

    def _layout_after(
        self, number: int, layout: str, used: collections.Counter[str]
    ) -> str:
        """The state's modes once an operator has replaced those that it sums."""
        operator = self._operators[number].modes
        summed = [m for m in layout if m in operator and used[m] == self._uses[m]]
        new = [m for m in self._results[number] if m in operator and m not in layout]
        if not summed:
            return "".join(new) + layout
        places = [*new[: len(summed) - 1], *[""] * (len(summed) - 1 - len(new))]
        places.append("".join(new[len(summed) - 1 :]))
        return layout.translate(dict(zip(map(ord, summed), places, strict=True)))

    def _group(
        self, members: tuple[int, ...], layout: str, used: collections.Counter[str]
    ) -> Group:
        # A state that the program itself had keeps the order that its author gave it.
        furthest = max(self._furthest, *members)
        if furthest + 1 == self._done + len(members):
            layout = self._results[furthest]
        state = self._state
        summed = (mode for mode in state.modes if mode not in layout)
        modes = "".join(mode for mode in (*layout, *summed) if used[mode])
        dtypes = (self._operators[number].dtype for number in members)
        like = min((self._nodes[n] for n in members), key=lambda node: node.is_implied)
        dtype = _dtypes.at_width(like.pair.out.dtype, *dtypes)
        operator = Tensor(modes, self._modes.shape(modes), dtype)
        return Group(members, new_pair(operator, state, layout, like.pair), like)
