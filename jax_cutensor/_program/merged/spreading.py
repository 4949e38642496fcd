"""Finds where merging takes a state's NaNs and infinities no further than the program.

An operator multiplies a NaN by its zeros too, and so spreads it along each mode that it
sums. A dot does the same, but a gate made of slices may only move it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cutensor._program.constants import on_the_host
from jax_cutensor._program.gates import regions
from jax_cutensor._program.gates.gate import Gate
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, View
from jax_cutensor._program.merged.links import Link
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.node import SMALLNESS, Node

# These make no NaN of their own. A gather does, for an index that is out of bounds.
_PREPARING = regions.NAMES - {"gather"} | {
    *("convert_element_type", "device_put", "real", "imag", "complex", "pad")
}


class _Step(NamedTuple):
    """A link, and the modes that it sums, that it makes, and that control it."""

    node: Dense
    summed: set[str]
    made: set[str]
    controls: set[str]


def stretches(
    chain: Sequence[Link], modes: Modes, graph: Graph
) -> Iterator[Sequence[Link]]:
    """The chain in parts, from the last back. Each may be merged in any pieces."""
    steps, end = _steps(chain, modes), len(chain)
    if _longest(steps) < end and _is_prepared(chain[0].state.atom, graph):
        yield chain
        return
    while end:
        start = end - max(1, _longest(steps[:end]))
        yield chain[start:end]
        end = start


def is_hidden_by_sum(chain: Sequence[Link], kept: str, modes: Modes) -> bool:
    """Whether merging spreads nothing further, once all other modes are summed."""
    ends = (mode for link in chain[-1:] for mode in modes.finest(link.result.modes))
    summed = {*ends} - {*modes.finest(kept)}
    return _longest(_steps(chain, modes), summed) == len(chain)


def _steps(chain: Sequence[Link], modes: Modes) -> list[_Step]:
    steps = []
    for link in chain:
        before, own, after = ({*modes.finest(x.modes)} for x in link[1:])
        controls = own & before & after
        steps.append(_Step(link.node, before - after, after - before, controls))
    return steps


def _longest(steps: Sequence[_Step], summed: Iterable[str] = ()) -> int:
    """The most links at the end that, as written, mix all the modes that they sum.

    It follows the entries that lead to one entry of the result. They take all the
    places along the `mixed` modes, but along a `moved` one only some, which may depend
    on their other places.
    """
    mixed, moved, longest = {*summed}, set[str](), 0
    for count, step in enumerate(reversed(steps), 1):
        node = step.node
        is_covered = step.made <= mixed and not step.controls & moved
        if is_covered or not isinstance(node, Gate) or node.is_full:
            mixed |= step.summed
        elif node.has_empty_row:
            break
        else:
            moved |= step.summed
        moved -= step.made
        longest = longest if moved else count
    return longest


def _is_prepared(state: Any, graph: Graph) -> bool:
    """Whether it is made from finite constants, by small operators if by any."""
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
        elif (node := graph.producer(x)) and (states := _states(node, graph)):
            pending += states
        else:
            return False
    return True


def _states(node: Node, graph: Graph) -> list[Any]:
    """Its operands other than a small operator, or none if it could make a NaN."""
    is_pair = isinstance(node, Dense) and not node.adds
    if not node.is_whole or not (
        is_pair or isinstance(node, View) or node.name in _PREPARING
    ):
        return []
    if not is_pair and node.name not in ("mul", "div"):
        return node.inputs
    sizes = [
        (x if is_pair else regions.factor_of(x, graph).atom).aval.size
        for x in node.inputs
    ]
    if node.name == "div":
        return node.inputs[:1] if sizes[1] == 1 else []
    operands = zip(node.inputs, sizes, strict=True)
    return [x for x, size in operands if size * SMALLNESS > max(sizes)]
