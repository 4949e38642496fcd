"""Finds a *chain*: pairs or gates that apply small operators in turn to a state."""

import contextlib
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax_cutensor import _cost, _dtypes
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._program.gates.gate import Gate, gate_into
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, ValueOf
from jax_cutensor._program.modes import MisalignedError, Modes, Named
from jax_cutensor._program.node import SMALLNESS, Node, variables

# Estimates are rough, so a change must promise at most this share of the time.
_MOST_TIME = 0.85


class Link(NamedTuple):
    node: Dense
    state: Named
    operator: Named
    result: Named

    @property
    def needs(self) -> list[Any]:
        """The variables from which its operator comes."""
        node = self.node
        return node.needs if isinstance(node, Gate) else variables([self.operator.atom])

    def array(self, value_of: ValueOf) -> Any:
        """Its operator, before any conjugation."""
        node = self.node
        return (
            node.operator(value_of)
            if isinstance(node, Gate)
            else value_of(self.operator.atom)
        )

    def matrices(self, operator: Any, modes: Modes) -> Any:
        """Its operator's array, as a stack of matrices."""
        tensor, kinds = modes.tensor(self.operator), self.kinds(modes)
        order = [tensor.modes.index(mode) for mode in "".join(kinds)]
        ordered = operator.reshape(tensor.shape).transpose(order)
        return ordered.reshape(*map(modes.size, kinds))

    def kinds(self, modes: Modes) -> tuple[str, str, str]:
        """Its operator's batch, row and column modes."""
        own, before, after = (
            modes.finest(x.modes) for x in (self.operator, self.state, self.result)
        )
        return (
            "".join(mode for mode in own if mode in before and mode in after),
            "".join(mode for mode in own if mode not in before),
            "".join(mode for mode in own if mode not in after),
        )

    def is_diagonal(self, modes: Modes) -> bool:
        return {*modes.finest(self.state.modes)} == {*modes.finest(self.result.modes)}


def link_at(node: Node | None, graph: Graph) -> Dense | None:
    """The pair or gate that ends in a node, if it applies a small operator."""
    if not isinstance(node, Dense):
        return gate_into(node, graph) if node else None
    is_link = node.can_regroup and min(node.sizes[:2]) * SMALLNESS <= max(
        node.sizes[:2]
    )
    return node if is_link else None


def links_into(
    result: Named, like: Dense, graph: Graph, modes: Modes, most: float = math.inf
) -> list[Link]:
    """The chain that ends in `result`, in order. Nothing else reads a state in it."""
    links: list[Link] = []
    last = graph.producer(result.atom, like.anchor)
    with contextlib.suppress(MisalignedError):
        while len(links) < most and (node := link_at(last, graph)):
            if node.settings[:2] != like.settings[:2] or not (
                node.is_implied or like.is_implied or node.settings == like.settings
            ):
                break
            near, like = like.anchor, like if node.is_implied else node
            operands = modes.operands(node, result)
            operator, state = sorted(operands, key=lambda x: x.atom.aval.size)
            links.append(Link(node, state, operator, result))
            readers = node.nodes if isinstance(node, Gate) else [node]
            result, last = made_only_for(state, readers, near, graph, modes)
    while links and only_scales(links[-1].node):
        links.pop()
    return links[::-1]


def only_scales(node: Dense) -> bool:
    """At either end of a chain, XLA or a fused sum multiplies by a number for free."""
    return node.is_implied and node.sizes[0] == 1


def made_only_for(
    x: Named, readers: Collection[Node], near: Node, graph: Graph, modes: Modes
) -> tuple[Named, Node | None]:
    """A tensor before its views, and its producer, if only those nodes need them."""
    for view, earlier in [*modes.views_before(x, graph, near), (None, x)]:
        if not graph.is_read_only_by(x.atom, readers):
            return x, None
        if view:
            x, readers = earlier, [view]
    return x, graph.producer(x.atom, near)


def local_chain(
    operand: Named, readers: Collection[Node], like: Dense, graph: Graph, modes: Modes
) -> list[Link]:
    """The operators that lead to one operand of an observable, if they are local.

    If they act on too many modes to be part of it, they count as preparing the state.
    """
    end, last = made_only_for(operand, readers, like.anchor, graph, modes)
    if not (last and (chain := links_into(end, like, graph, modes))):
        return []
    before, after = modes.tensor(chain[0].state), modes.tensor(chain[-1].result)
    touched = {mode for link in chain for mode in modes.finest(link.operator.modes)}
    ends = "".join(m for m in dict.fromkeys(before.modes + after.modes) if m in touched)
    pair, hardware = chain[-1].node.pair, graph.hardware
    density = new_pair(before, after, ends, pair)
    is_small = before.size == after.size >= density.out.size * SMALLNESS
    is_quick = is_small and _cost.pair_ms(density, hardware) < 2 * _cost.pair_ms(
        pair, hardware
    )
    return chain if is_quick else []


def new_pair(lhs: Tensor, rhs: Tensor, out: str, like: Pair) -> Pair:
    """The pair of two other tensors, at the width and the precision of `like`."""
    extents = lhs.extents | rhs.extents
    dtype = _dtypes.at_width(like.out.dtype, lhs.dtype, rhs.dtype)
    shape = tuple(map(extents.__getitem__, out))
    return Pair(lhs, rhs, Tensor(out, shape, dtype), like.precision)


def is_worthwhile(ms: float, nodes: Sequence[Dense], hardware: Hardware) -> bool:
    """Whether a replacement that should take `ms` is clearly faster than the pairs."""
    return ms < _MOST_TIME * sum(x.written_ms(hardware) for x in nodes)
