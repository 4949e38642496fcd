"""Batches small nodes that differ only in their numbers, as those of gates do.

A class of like nodes becomes a `stack` of their operands, one node, and an `unstack`.
`tidying.restack` removes each `stack` of what was just unstacked, so a whole subgraph
ends up batched. XLA then has far less to compile, and to launch.
"""

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal, Var

from jax_cutensor._program.builders import (
    ENTRYWISE,
    SMOOTH,
    builders_of,
    dependencies,
    has_pairs,
    is_simple,
)
from jax_cutensor._program.constants import number_key
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, ValueOf
from jax_cutensor._program.merged.small_products import SmallProducts
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.node import Node

_FEWEST, _MANY_PAIRS = 4, 32
_MOST_TERMS = 1 << 16  # Of one pair.


def batch_like_nodes(node: Node, graph: Graph) -> None:
    if not (members := graph.analysis(_classes).get(node)):
        return
    members = [member for member in members if member in graph]
    batch = _batched_pairs if isinstance(node, Dense) else _batched

    def run(value_of: ValueOf) -> Sequence[jax.Array]:
        return batch(members, [list(map(value_of, each.inputs)) for each in members])

    inputs = (x for each in members for x in each.inputs)
    outputs = [member.output for member in members]
    graph.replace(node, graph.traced(node, run, inputs, outputs))


def _batched(members: list[Any], operands: list[list[Any]]) -> Sequence[jax.Array]:
    first, stacks, axes = members[0], [], []
    for atom, column in zip(first.inputs, zip(*operands, strict=True), strict=True):
        is_shared = isinstance(atom, Literal) or all(x is column[0] for x in column)
        shaped = [
            lax.reshape(x, atom.aval.shape) for x in column[: 1 if is_shared else None]
        ]
        stacks.append(shaped[0] if is_shared else lax.stack(shaped))
        axes.append(None if is_shared else 0)
    bind = functools.partial(first.primitive.bind, **first.params)
    batched = jax.vmap(bind, tuple(axes), axis_size=len(members))
    results = lax.unstack(*jax.tree.leaves(batched(*stacks)))
    return [
        lax.reshape(x, y.output.aval.shape)
        for x, y in zip(results, members, strict=True)
    ]


def _batched_pairs(
    members: list[Any], operands: list[list[Any]]
) -> Sequence[jax.Array]:
    modes = Modes()
    results = [modes.of(member.output) for member in members]
    named = itertools.chain(*map(modes.operands, members, results))
    products = SmallProducts(list(map(modes.tensor, named)), modes.extents)
    for number, result in enumerate(results):
        products.add([2 * number, 2 * number + 1], modes.tensor(result))
    found = products.trace(list(itertools.chain(*operands)))
    return [
        lax.reshape(x, y.atom.aval.shape) for x, y in zip(found, results, strict=True)
    ]


def _classes(graph: Graph) -> dict[Node, list[Node]]:
    """The builders, by the first of each class of like ones.

    Nodes of one class have one depth, so none depends on another.
    """
    if not (builders := builders_of(graph)):
        return {}
    depths: dict[Node | None, int] = {None: 0}
    for node in graph:
        depths[node] = 1 + max(depths[graph.producer(x)] for x in [None, *node.inputs])
    arguments, ends = dependencies(graph)
    # XLA fuses a tiny pair with nothing, so among many even one alone is replaced.
    has_many_pairs = sum(isinstance(node, Dense) for node in builders) >= _MANY_PAIRS
    has_large_pair = any(has_pairs(x, graph) and x not in builders for x in graph)
    classes = {}
    origins: dict[Var, Any] = {}  # The class or the sliced array that each comes from.

    def kind_of(atom: Any, node: Node) -> Hashable:
        if isinstance(node, Dense):
            return atom.aval.size, isinstance(atom, Var) and arguments[atom]
        aval = atom.aval
        # An axis of size 1 makes no difference where no operand is broadcast along it.
        if node.name in ENTRYWISE and set(node.sizes) <= {1, node.sizes[-1]}:
            aval = aval.dtype, aval.weak_type, *(n for n in aval.shape if n > 1)
        return number_key(atom) or (aval, origins.get(atom), arguments[atom])

    in_order = sorted(builders, key=depths.__getitem__)
    for _, level in itertools.groupby(in_order, depths.get):
        found = collections.defaultdict(list)
        for node in level:
            is_fixed = not any(arguments[x] for x in node.outputs)
            if node.name == "slice":
                origins[node.output] = id(node.inputs[0])
            elif (job := _job(node, is_fixed)) is not None:
                kinds = (kind_of(x, node) for x in node.inputs)
                key = job, node.barriers, node.equation.ctx, ends[node], *kinds
                found[key].append(node)
        for first, *others in found.values():
            is_batched = 1 + len(others) >= _FEWEST
            if isinstance(first, Dense):
                is_batched = has_many_pairs or (is_batched and has_large_pair)
            if is_batched:
                classes[first] = [first, *others]
                origins |= dict.fromkeys((x.output for x in classes[first]), first)
    return classes


def _job(node: Node, is_fixed: bool) -> Hashable:
    """What nodes must do alike to be batched, or `None` if this one cannot be."""
    if isinstance(node, Dense):
        pair = node.pair
        is_quick = math.prod(pair.extents.values()) <= _MOST_TERMS
        if not (
            node.can_regroup and is_quick and node.params["options"].route == "auto"
        ):
            return None
        return pair.out.dtype, pair.out.size, pair.size(pair.summed_modes)
    is_scaling = node.name == "div" and isinstance(node.inputs[1], Literal)
    if node.name in SMOOTH or is_scaling or (is_fixed and is_simple(node)):
        return node.primitive, *node.params.items()
    return None
