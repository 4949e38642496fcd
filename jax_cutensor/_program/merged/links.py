"""Finds a *chain*: small operators that pairs apply in turn to one large state."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

from jax_cutensor import _cost, _dtypes
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.modes import MisalignedError, Modes, Named
from jax_cutensor._program.node import SMALLNESS, Node

# Estimates are rough, so a change must promise at most this share of the time.
_MOST_TIME = 0.85


class Link(NamedTuple):
    node: Dense
    state: Named
    operator: Named
    result: Named


def links_into(
    result: Named, like: Dense, graph: Graph, modes: Modes, most: float = math.inf
) -> list[Link]:
    """The chain that ends in `result`, in order. Nothing else reads a state in it."""
    links: list[Link] = []
    node = graph.producer(result.atom, like)
    with contextlib.suppress(MisalignedError):
        while len(links) < most and is_link(node) and node.settings == like.settings:
            operands = modes.operands(node, result)
            operator, state = sorted(operands, key=lambda x: x.atom.aval.size)
            links.append(Link(node, state, operator, result))
            result = modes.source(state, graph, like, is_private=True)
            node = graph.private_producer(result.atom, like)
    return links[::-1]


def is_link(node: Node | None) -> TypeGuard[Dense]:
    if not (isinstance(node, Dense) and node.can_regroup):
        return False
    return min(node.sizes[:2]) * SMALLNESS <= max(node.sizes[:2])


def new_pair(lhs: Tensor, rhs: Tensor, out: str, like: Pair) -> Pair:
    """The pair of two other tensors, at the width and the precision of `like`."""
    extents = lhs.extents | rhs.extents
    dtype = _dtypes.at_width(like.out.dtype, lhs.dtype, rhs.dtype)
    shape = tuple(map(extents.__getitem__, out))
    return Pair(lhs, rhs, Tensor(out, shape, dtype), like.precision)


def is_worthwhile(ms: float, nodes: Sequence[Dense], hardware: Hardware) -> bool:
    """Whether a replacement that should take `ms` is clearly faster than the pairs."""
    return ms < _MOST_TIME * sum(_cost.pair_ms(x.pair, hardware) for x in nodes)
