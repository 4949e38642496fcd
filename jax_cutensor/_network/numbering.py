"""Numbers a network's tensors by its structure, whatever order they were listed in."""

import collections
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# Tensors that look alike from this far away are taken to be symmetric.
_MOST_ROUNDS = 16
# A mode on more tensors than this is like a batch label, and makes none a neighbour.
_MOST_NEIGHBOURS = 16

# For each mode, the tensors that have it, and on which of their axes.
_Ends = Mapping[str, Sequence[tuple[int, int]]]


def sweep(inputs: Sequence[str], output: str, extents: Mapping[str, int]) -> list[int]:
    """The tensors' positions, in the order of a sweep from one edge of the network."""
    ends = collections.defaultdict(list)
    for tensor, modes in enumerate(inputs):
        for axis, mode in enumerate(modes):
            ends[mode].append((tensor, axis))
    colours = _colours(inputs, output, extents, ends)
    counts = collections.Counter(colours)
    rarest = sorted(range(len(inputs)), key=lambda t: (counts[colours[t]], colours[t]))
    # The tensor that one walk reaches last lies on an edge of the network.
    *_, farthest = _walk(rarest, inputs, ends, colours)
    return list(_walk([farthest, *rarest], inputs, ends, colours))


def _colours(
    inputs: Sequence[str], output: str, extents: Mapping[str, int], ends: _Ends
) -> list[int]:
    """A number for each tensor, which differs where their surroundings do."""
    colours = _ranks([tuple((extents[m], output.find(m)) for m in t) for t in inputs])
    for _ in range(_MOST_ROUNDS):
        seen = [tuple(sorted((colours[t], a) for t, a in e)) for e in ends.values()]
        of_mode = dict(zip(ends, _ranks(seen), strict=True))
        refined = _ranks(
            [(colours[t], *map(of_mode.get, modes)) for t, modes in enumerate(inputs)]
        )
        if refined == colours:
            break
        colours = refined
    return colours


def _ranks(values: Sequence[Any]) -> list[int]:
    ranks = {value: rank for rank, value in enumerate(sorted(set(values)))}
    return [ranks[value] for value in values]


def _walk(
    starts: Sequence[int], inputs: Sequence[str], ends: _Ends, colours: Sequence[int]
) -> Iterator[int]:
    """Visits the tensors breadth first, each connected part from its first start."""
    visited, followed, clock = set(), set(), itertools.count()
    for start in starts:
        queue = [(False, next(clock), start)]
        while queue:
            *_, tensor = heapq.heappop(queue)
            if tensor in visited:
                continue
            visited.add(tensor)
            yield tensor
            for mode in inputs[tensor]:
                if mode not in followed:
                    followed.add(mode)
                    is_crowded = len(ends[mode]) > _MOST_NEIGHBOURS
                    for other, _ in sorted(ends[mode], key=lambda e: colours[e[0]]):
                        heapq.heappush(queue, (is_crowded, next(clock), other))
