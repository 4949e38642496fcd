"""Makes a pair add its product to another tensor, the addend, as it stores it.

Apart, a pair writes its product, and XLA reads that and the addend to write their sum.
Together they make two passes over memory instead of those four. But XLA's own sum can
compute its addend on the way, and can be part of whatever reads it. A pair's cannot.
So a sum is fused only if both the addend and the sum would be stored anyway.

The call takes only constant factors. One that is traced would have to multiply an
operand instead, which could then overflow or underflow where the product does not.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_cutensor import _compat, _meshes
from jax_cutensor._addition import Addition, Overwrite
from jax_cutensor._primitive.adding import contract_add_p
from jax_cutensor._primitive.overwriting import shares_memory
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, Diagonal, Sum
from jax_cutensor._program.node import SMALLNESS, Node, variables

# XLA adds a smaller product in the time of a launch, which other work may share.
_LEAST_BYTES = 100_000
# XLA fuses nothing into these or out of them.
_OPAQUE = {
    *("scan", "while", "cond", "optimization_barrier", "ffi_call", "fft"),
    *("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"),
}


class _Multiple(NamedTuple):
    """`source` in any shape, times the constant, as `nodes` compute it."""

    source: Any
    constant: complex
    nodes: tuple[Node, ...] = ()


class _Fusion(NamedTuple):
    """A multiple of a pair's product, and one of an addend."""

    pair: Dense
    product: _Multiple
    addend: _Multiple


def fuse_sum(node: Sum, graph: Graph) -> None:
    if not (fusion := graph.analysis(_fusions).get(node)):
        return
    pair, product, addend = fusion
    wanted = pair.output.aval
    term, total = (
        x if x.aval == wanted else Var(wanted) for x in (addend.source, node.output)
    )

    def reshaping(old: Any, new: Any) -> list[Any]:
        if old is new:
            return []
        return graph.traced(
            node,
            lambda value_of: [lax.reshape(value_of(old), new.aval.shape)],
            [old],
            [new],
        )

    alpha = product.constant if product.constant.imag else product.constant.real
    fused = pair.equation.replace(
        primitive=contract_add_p,
        invars=[*pair.inputs, term],
        outvars=[total],
        params={**pair.params, "addition": Addition(alpha, addend.constant.real)},
    )
    before, after = reshaping(addend.source, term), reshaping(total, node.output)
    graph.replace(node, [*before, fused, *after])


def overwrite_addend(node: Dense, graph: Graph) -> None:
    """Lets a sum take its addend's memory, if nothing can need that later."""
    old = node.params["addition"]
    if (new := old._replace(overwrite=_overwrite(node, graph))) != old:
        params = {**node.params, "addition": new}
        graph.replace(node, [node.equation.replace(params=params)])


def _fusions(graph: Graph) -> dict[Node, _Fusion]:
    if not any(map(_may_add, graph)):
        return {}
    # Each sum of a chain is the next one's addend, so they stand or fall together.
    stored, possible = _stored(graph.flattened(lambda _: True)), {}
    addends = set(stored)
    for node in graph:
        if isinstance(node, Sum) and (found := list(_readings(node, graph, addends))):
            # The later product leaves the earlier one to be its addend.
            possible[node] = max(found, key=lambda each: each.pair.place)
            addends.add(node.output)
    chosen: dict[Node, _Fusion] = {}
    for node, fusion in reversed(possible.items()):
        if node.output in stored:
            chosen[node] = fusion
            stored.add(fusion.addend.source)
    return chosen


def _stored(graph: Graph) -> set[Var]:
    """The variables that XLA is sure to hold in memory. It may fuse any other."""
    stored = {
        x for node in graph for x in variables(node.inputs) if not graph.producer(x)
    }
    stored |= graph.outputs
    for node in graph:
        # XLA makes a loop of any pair but a matrix product.
        is_product = isinstance(node, Dense) and node.pair.is_matrix_product
        if is_product or node.name in _OPAQUE:
            stored.update(variables(node.inputs), node.outputs)
    reshapes = [node for node in graph if shares_memory(node.equation)]
    for node in [*reversed(reshapes), *reshapes]:
        if stored.intersection(ends := variables([*node.inputs, node.output])):
            stored.update(ends)
    return stored


def _may_add(node: Node | None) -> TypeGuard[Dense]:
    """Whether the node is a large pair that one device may run as a custom call."""
    return (
        isinstance(node, Dense)
        and not (node.adds or _compat.is_compiled_apart(node.equation))
        and node.pair.is_static
        and node.pair.out.bytes >= _LEAST_BYTES
        and bool(node.pair.summed_modes)
        and node.params["options"].route != "xla"
        and not node.output.aval.weak_type
        and not any(
            _compat.is_divided(t) or _meshes.dividing_axes(t.sharding.mesh)
            for t in node.types
        )
    )


def _readings(node: Sum, graph: Graph, addends: Container[Var]) -> Iterator[_Fusion]:
    """The ways to read the node as a sum that a pair could do."""
    if _compat.is_compiled_apart(node.equation):
        return
    for first, second in (node.terms, node.terms[::-1]):
        *_, product = _multiples(*first, graph)
        pair = graph.producer(product.source)
        if not _may_add(pair) or not _is_private(product, node, graph):
            continue
        for addend in _multiples(*second, graph):
            if addend.constant.imag or not isinstance(addend.source, Var):
                break
            if addend.source in addends:
                found = _Fusion(pair, product, addend)
                if _takes_its_factors(found) and _can_wait(found, node, graph):
                    yield found
                break


def _multiples(atom: Any, sign: int, graph: Graph) -> Iterator[_Multiple]:
    """The ways to write a term, from itself back to its earliest source."""
    yield (found := _Multiple(atom, float(sign)))
    while node := graph.producer(found.source):
        if isinstance(node, Diagonal):
            nodes = (*found.nodes, node, *node.steps)
            yield (
                found := _Multiple(node.operand, found.constant * node.factor, nodes)
            )
        elif shares_memory(node.equation):
            nodes = (*found.nodes, node)
            yield (found := _Multiple(node.inputs[0], found.constant, nodes))
        else:
            return


def _is_private(product: _Multiple, total: Sum, graph: Graph) -> bool:
    """Whether only one term of the sum reads the product, or any step on the way."""
    steps = {product.source, *(node.output for node in product.nodes)}
    readers = {reader for x in steps for reader in graph.readers(x)}
    return (
        readers <= {total, *product.nodes}
        and steps.isdisjoint(graph.outputs)
        and sum(isinstance(x, Var) and x in steps for x in total.inputs) == 1
    )


def _takes_its_factors(found: _Fusion) -> bool:
    """Whether the constants are in the range of the type in which the call has them."""
    limits = jnp.finfo(found.pair.output.aval.dtype)
    return all(
        float(limits.tiny) <= abs(each.constant) <= float(limits.max)
        for each in (found.product, found.addend)
    )


def _can_wait(found: _Fusion, total: Sum, graph: Graph) -> bool:
    """Whether the pair can run where its sum does, which is later."""
    node, pair = found.pair, found.pair.pair
    if any(x.barriers != total.barriers for x in (node, *found.addend.nodes)):
        return False
    *_, origin = _multiples(found.addend.source, 1, graph)
    maker = graph.producer(origin.source)
    if not maker or maker.place < node.place:
        return True
    # Until the addend is made, memory holds the operands in place of the product.
    operands = zip(node.inputs, pair.tensors, strict=False)
    held = sum(tensor.bytes for x, tensor in operands if graph.producer(x))
    return held <= pair.out.bytes + pair.out.bytes // SMALLNESS


def _overwrite(node: Dense, graph: Graph) -> Overwrite:
    buffer = node.inputs[2]  # A reshape has the memory of its operand.
    while (maker := graph.producer(buffer)) and shares_memory(maker.equation):
        buffer = maker.inputs[0]
    aliases, others = [buffer], set()
    for alias in aliases:
        for reader in graph.readers(alias):
            if shares_memory(reader.equation):
                aliases.append(reader.output)
            elif reader is not node or any(x is alias for x in node.inputs[:2]):
                others.add(reader)
    # XLA copies the addend unless its other readers are sure to have finished: they
    # must lead to this node, and must not be computed again in later fusions.
    start = min((other.place for other in others), default=node.place)
    leading, unseen = set(), list[Node]([node])
    while unseen:
        for each in map(graph.producer, unseen.pop().inputs):
            if each and each not in leading and each.place >= start:
                leading.add(each)
                unseen.append(each)
    are_done = others <= leading and all(isinstance(x, Dense) for x in others)
    if not (are_done and graph.outputs.isdisjoint(aliases)):
        return "never"
    return "always" if maker else "if writable"
