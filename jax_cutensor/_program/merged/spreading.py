"""Finds where merging takes NaNs and infinities no further than the program does.

An operator multiplies a NaN by its zeros too, and so spreads it along each mode that it
sums. A dot does the same, but a gate made of slices may only move it. The NaN may be in
the first state, or come from an operator on the way.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cutensor._program.constants import on_the_host
from jax_cutensor._program.gates import regions
from jax_cutensor._program.gates.gate import Gate
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, View
from jax_cutensor._program.merged.distortion import Distortions
from jax_cutensor._program.merged.links import Link, link_at
from jax_cutensor._program.merged.sources import spoilt_rows
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.node import Node

# These make no NaN of their own. A gather does, for an index that is out of bounds.
_PREPARING = regions.NAMES - {"gather"} | {
    *("convert_element_type", "device_put", "real", "imag", "complex", "pad")
}


class _Step:
    """A link, and the modes that it sums, that it makes, and that control it."""

    def __init__(self, link: Link, modes: Modes, graph: Graph) -> None:
        self.link, self._modes, self._graph = link, modes, graph
        before, own, after = ({*modes.finest(x.modes)} for x in link[1:])
        self.summed, self.made = before - after, after - before
        self.controls = own & before & after

    @functools.cached_property
    def labels(self) -> np.ndarray:
        shape = self._modes.tensor(self.link.operator).shape
        return spoilt_rows(self.link.node, self._graph).reshape(shape)

    def may_spoil_part_of(self, moved: set[str]) -> bool:
        """Whether its operator may be NaN at only some places along these modes."""
        own = self._modes.finest(self.link.operator.modes)
        axes = (n for n, mode in enumerate(own) if mode in moved)
        return any(np.diff(self.labels, axis=axis).any() for axis in axes)


class Stretch(NamedTuple):
    """Links that may merge.

    Attributes:
      suspects: the places of those whose own NaNs the later ones would then spread.
        `marks.py` follows those apart.
    """

    links: Sequence[Link]
    suspects: list[int]


class _Reach(NamedTuple):
    """How some links, as they are written, fall short of mixing all that they sum.

    Attributes:
      moved: the modes along which they only move entries.
      drops: whether they make some entries of the result from none.
    """

    moved: set[str]
    drops: bool


def stretches(chain: Sequence[Link], modes: Modes, graph: Graph) -> Iterator[Stretch]:
    """The chain in parts, from the last back."""
    steps, end = [_Step(link, modes, graph) for link in chain], len(chain)

    def pieces(start: int) -> list[Sequence[Link]]:
        part = chain[start:end]
        return (
            [*graph.analysis(Distortions).stretches(part, modes)]
            if part[1:]
            else [part]
        )

    while end:
        start = _start(steps[:end])
        if start and _is_prepared(chain[0].state.atom, graph):
            start = 0
        suspects = _suspects(steps[start:end])
        # Marks need the part in one piece, and an eager call would compile them again.
        if suspects and (graph.caller.is_eager or pieces(start)[1:]):
            after = start + max(suspects) + 1
            start, suspects = after + _start(steps[after:end]), []
        yield from (Stretch(piece, suspects) for piece in pieces(start))
        end = start


def is_hidden_by_sum(
    chain: Sequence[Link], kept: str, modes: Modes, graph: Graph
) -> bool:
    """Whether merging spreads nothing further, once all other modes are summed."""
    ends = (mode for link in chain[-1:] for mode in modes.finest(link.result.modes))
    summed = {*ends} - {*modes.finest(kept)}
    steps = [_Step(link, modes, graph) for link in chain]
    *_, whole = _reaches(steps, summed)
    return not (whole.moved or whole.drops or _suspects(steps, summed))


def _reaches(steps: Sequence[_Step], summed: Iterable[str] = ()) -> Iterator[_Reach]:
    """Those of the last 0, 1, 2... links.

    It follows the entries that lead to one entry of the result. They take all the
    places along the `mixed` modes, but along a `moved` one only some, which may depend
    on their other places.
    """
    mixed, moved, drops = {*summed}, set[str](), False
    yield _Reach(moved, drops)
    for step in reversed(steps):
        node = step.link.node
        is_covered = step.made <= mixed and not step.controls & moved
        if is_covered or not isinstance(node, Gate) or node.is_full:
            mixed |= step.summed
        else:
            moved, drops = moved | step.summed, drops or node.has_empty_row
        moved = moved - step.made
        yield _Reach(moved, drops)


def _start(steps: Sequence[_Step]) -> int:
    """The first link from which the rest mix all that they sum, or else the last."""
    counts = (n for n, x in enumerate(_reaches(steps)) if not (x.moved or x.drops))
    return len(steps) - max(1, *counts)


def _suspects(steps: Sequence[_Step], summed: Iterable[str] = ()) -> list[int]:
    """The places of the links whose own NaNs the later ones would spread."""
    places = reversed(range(len(steps)))
    return [
        n
        for n, (moved, drops) in zip(places, _reaches(steps, summed), strict=False)
        if steps[n].may_spoil_part_of(moved) or (drops and steps[n].labels.any())
    ]


def _is_prepared(state: Any, graph: Graph) -> bool:
    """Whether it is made so that its entries are all finite, or all NaN."""
    known, passed = graph.analysis(_prepared_states), []
    while state not in known:
        passed.append(state)
        node = graph.producer(state)
        link = None if isinstance(node, View) else link_at(node, graph)
        if link and np.ptp(spoilt_rows(link, graph)):
            known[state] = False
        elif link and not (isinstance(link, Gate) and link.has_empty_row):
            state = max(link.inputs, key=lambda x: x.aval.size)
        elif isinstance(node, View):
            state = node.inputs[0]
        else:
            known[state] = _is_finite_constant(state, graph)
    known |= dict.fromkeys(passed, known[state])
    return known[state]


def _prepared_states(_: Graph) -> dict[Any, bool]:
    """Notes for one sweep, since each of many chains may start where another ends."""
    return {}


def _is_finite_constant(state: Any, graph: Graph) -> bool:
    pending, seen = [state], set[int]()
    while pending:
        x = pending.pop()
        if id(x) in seen or not jnp.issubdtype(x.aval.dtype, jnp.inexact):
            continue
        seen.add(id(x))
        value = graph.constant(x)
        if value is None and x in graph.constants:
            value = on_the_host(graph.constants[x], x.aval)
        if value is not None:
            if not np.isfinite(value).all():
                return False
        elif (node := graph.producer(x)) and _makes_no_nan(node, graph):
            pending += node.inputs
        else:
            return False
    return True


def _makes_no_nan(node: Node, graph: Graph) -> bool:
    if node.name == "div":
        divisor = graph.constant(regions.factor_of(node.inputs[1], graph).atom)
        return node.is_whole and divisor is not None and bool(divisor.all())
    return node.is_whole and (isinstance(node, Dense | View) or node.name in _PREPARING)
