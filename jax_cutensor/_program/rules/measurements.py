"""Reads a *measurement*, such as `(abs(psi) ** 2).sum(axes)`, as an observable."""

import contextlib
import itertools
from typing import Any

import jax
from jax.extend.core import Var
from opt_einsum import get_symbol

from jax_cutensor import _dtypes
from jax_cutensor._pair import Subscripts
from jax_cutensor._program.gates.regions import LEAST_ENTRIES
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Conjugation, Dense, Sum, View, pair_equation
from jax_cutensor._program.merged import cancellation
from jax_cutensor._program.merged.densities import Observable
from jax_cutensor._program.merged.links import Link, link_at, links_into, local_chain
from jax_cutensor._program.modes import MisalignedError, Modes, Named
from jax_cutensor._program.node import SMALLNESS, Node

# Weights within this factor of each other leave a sum's error as that of its terms.
_MOST_SPREAD = 4


def measurement(node: Node, graph: Graph, modes: Modes) -> Observable | None:
    if node.name != "reduce_sum" or not node.is_whole:
        return None
    terms, total = node.types
    if (
        terms.dtype not in (_dtypes.FLOAT32, _dtypes.FLOAT64)
        or terms.size < max(LEAST_ENTRIES, SMALLNESS * total.size)
        or total.weak_type
        or total.manual_axis_type.varying
    ):
        return None
    result, separate = _average(node, graph, modes) or (modes.of(node.output), None)
    kept = iter(modes.per_axis(result.modes, total.shape))
    axes = (
        modes.new(extent) if axis in node.params["axes"] else next(kept)
        for axis, extent in enumerate(terms.shape)
    )
    squares = modes.source(Named(node.inputs[0], "".join(axes)), graph, node)
    weights = []
    if not _squared(squares.atom, node, graph):
        if not (gate := link_at(graph.producer(squares.atom, node), graph)):
            return None
        weights = links_into(squares, gate, graph, modes)
        if not weights or not all(link.is_diagonal(modes) for link in weights):
            return None
        squares = modes.source(weights[0].state, graph, node)
    if not (found := _squared(squares.atom, node, graph)):
        return None
    psi, readers = found
    pair = _norm_squared(psi, node, graph)
    operands = [Named(psi, squares.modes, conjugate) for conjugate in (False, True)]
    sides: list[list[Link]] = [[], []]
    # A density matrix gives each probability with the rounding error of the largest.
    # That is harmless only for those that are then added to the largest.
    if separate is not None and not weights:
        chains = [local_chain(x, readers, pair, graph, modes) for x in operands]
        rotated = "".join(modes.finest(link.operator.modes) for link in chains[0])
        known = cancellation.known_matrices(chains[0], graph, modes)
        is_summed = set(rotated).isdisjoint(modes.finest(separate))
        if is_summed and known and cancellation.are_unitary(known):
            sides = chains
    found_here = Observable.of(pair, operands, sides, result, graph, modes)
    return found_here._replace(sides=[sides[0] + weights, sides[1]])


def _average(node: Node, graph: Graph, modes: Modes) -> tuple[Named, str] | None:
    """The probabilities, if they only go into a sum with constant and similar weights.

    The second result is the modes that this sum keeps.
    """
    reader = graph.sole_reader(node.output, node)
    while isinstance(reader, View):
        reader = graph.sole_reader(reader.output, node)
    if not (isinstance(reader, Dense) and reader.can_relabel):
        return None
    result = modes.of(reader.output)
    for own, other in itertools.permutations(modes.operands(reader, result)):
        own, weights = modes.source(own, graph, node), graph.constant(other.atom)
        if own.atom is node.output and weights is not None:
            with contextlib.suppress(MisalignedError):
                modes.per_axis(own.modes, own.atom.aval.shape)
                if abs(weights).max() <= _MOST_SPREAD * abs(weights).min():
                    return own._replace(conjugate=False), result.modes
    return None


def _norm_squared(psi: Any, like: Node, graph: Graph) -> Dense:
    """A pair that costs what the measurement does, and is as accurate."""
    modes = "".join(map(get_symbol, range(psi.aval.ndim)))
    sharding = psi.aval.sharding.update(spec=jax.P())
    scalar = Var(psi.aval.update(shape=(), sharding=sharding, weak_type=False))
    subscripts = Subscripts(modes, modes, "")
    return Dense(
        pair_equation(like, (psi, psi, scalar), subscripts, graph.options), like
    )


def _squared(atom: Any, near: Node, graph: Graph) -> tuple[Var, set[Node]] | None:
    """The state whose squared magnitudes these are, and the nodes that read it."""

    def maker(x: Any, name: str) -> Node | None:
        node = graph.producer(x, near)
        return node if node and node.name == name and node.is_whole else None

    def root(x: Any) -> Any:
        node = graph.producer(x, near)
        is_square = node and (
            node.name == "square"
            or (node.name == "integer_pow" and node.params["y"] == 2)
            or (node.name == "mul" and node.inputs[0] is node.inputs[1])
        )
        return node.inputs[0] if node and is_square else None

    node = graph.producer(atom, near)
    if node and (x := root(atom)) is not None and x.aval == atom.aval:
        reader = maker(x, "abs") or node
        return reader.inputs[0], {reader}
    if isinstance(node, Sum) and node.name != "sub":
        for first, second in (node.inputs, node.inputs[::-1]):
            real, imaginary = maker(root(first), "real"), maker(root(second), "imag")
            if real and imaginary and real.inputs[0] is imaginary.inputs[0]:
                return real.inputs[0], {real, imaginary}
    if node and node.name == "real" and (product := maker(node.inputs[0], "mul")):
        for psi, other in (product.inputs, product.inputs[::-1]):
            conjugation = graph.producer(other, near)
            if isinstance(conjugation, Conjugation) and conjugation.inputs[0] is psi:
                return psi, {product, conjugation}
    return None
