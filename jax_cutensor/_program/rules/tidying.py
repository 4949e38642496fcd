"""Removes small nodes that repeat others, or undo them."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jax_cutensor._program.builders import builders_of, has_pairs, is_simple
from jax_cutensor._program.constants import is_small, number_key
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, Reshape, ValueOf
from jax_cutensor._program.node import Node, variables


def share_equal_nodes(node: Node, graph: Graph) -> None:
    """Makes a node read the first of any equal ones, which leaves the others unread."""
    firsts = graph.analysis(_first_equals)
    if not firsts.keys().isdisjoint(variables(node.inputs)):
        graph.rewire(node, firsts)


def _first_equals(graph: Graph) -> dict[Var, Var]:
    firsts: dict[Var, Var] = {}
    seen: dict[Hashable, Node] = {}
    for node in () if graph.has_donation else builders_of(graph):
        if isinstance(node, Dense) or node.name == "slice" or is_simple(node):
            operands = (number_key(x) or firsts.get(x, x) for x in node.inputs)
            key = node.primitive, *node.params.items(), node.barriers, node.equation.ctx
            if (first := seen.setdefault((*key, *operands), node)) is not node:
                firsts[node.output] = first.output
    return firsts


class _Row(NamedTuple):
    """A block of an array, numbered along some `axes`. With none, it is the array."""

    array: Any
    axes: tuple[int, ...] = ()
    number: int = 0


def restack(node: Node, graph: Graph) -> None:
    """Takes a stack of an array's own rows from that array, in a few slices."""
    if node.params["axis"] or len(node.inputs) < 2 or not node.is_whole:
        return
    result = node.output.aval
    if (
        result.weak_type
        or result.manual_axis_type.varying
        or not graph.analysis(_has_pairs)
    ):
        return
    rows = [_row(x, node, graph) for x in node.inputs]
    runs = list(_runs(rows))
    if not any(row.axes for row in rows) or 2 * len(runs) > len(rows):
        return
    shape, (array, axes, _) = node.types[0].shape, rows[0]
    is_whole = axes == (0,) and array.aval == node.output.aval
    in_order = rows == [_Row(array, axes, number) for number in range(len(rows))]
    if (
        is_whole
        and in_order
        and not (node.output in graph.outputs or graph.has_donation)
    ):
        for reader in graph.readers(node.output):
            graph.rewire(reader, {node.output: array})
        return

    def run(value_of: ValueOf) -> list[jax.Array]:
        parts = []
        for each in runs:
            x, axes, start = value_of(each[0].array), each[0].axes, each[0].number
            if not axes:
                parts.append(lax.stack([value_of(row.array) for row in each]))
                continue
            x = lax.transpose(x, [*axes, *(n for n in range(x.ndim) if n not in axes)])
            x = lax.reshape(x, (x.size // math.prod(shape), *shape))
            stride = each[1].number - start if each[1:] else 1
            x = x[start : each[-1].number + 1 : stride or 1]
            parts.append(jnp.broadcast_to(x, (len(each), *shape)))
        return [lax.concatenate(parts, 0)]

    inputs = [row.array for row in rows]
    graph.replace(node, graph.traced(node, run, inputs, node.outputs))


def join_reshapes(node: Reshape, graph: Graph) -> None:
    """Building and batching leave many in turn, and each would be differentiated."""
    before = graph.producer(node.inputs[0], node)
    is_second = (
        node.name == "reshape"
        and isinstance(before, Reshape)
        and not graph.has_donation
    )
    if before and is_second and is_small(node) and graph.analysis(_has_pairs):
        graph.rewire(node, {before.output: before.inputs[0]})


def skip_reshape(node: Reshape, graph: Graph) -> None:
    """Makes the readers of a small reshape that changes nothing read its operand."""
    (x, *_), result = node.inputs, node.output
    is_idle = node.name == "reshape" and isinstance(x, Var) and x.aval == result.aval
    if (
        is_idle
        and is_small(node)
        and not graph.has_donation
        and graph.analysis(_has_pairs)
    ):
        for reader in graph.readers(result):
            graph.rewire(reader, {result: x})


def _has_pairs(graph: Graph) -> bool:
    return any(has_pairs(node, graph) for node in graph)


def _row(atom: Any, reader: Node, graph: Graph) -> _Row:
    source = atom
    while isinstance(node := graph.producer(source, reader), Reshape):
        source = node.inputs[0]
    if node and node.name == "unstack":
        return _Row(node.inputs[0], (node.params["axis"],), node.outputs.index(source))
    if node and node.name == "slice" and not node.params["strides"] and node.is_whole:
        before, after = (each.shape for each in node.types)
        axes = tuple(n for n, extent in enumerate(before) if after[n] != extent)
        if axes and all(after[n] == 1 for n in axes) and is_small(node):
            starts = [node.params["start_indices"][n] for n in axes]
            number = np.ravel_multi_index(starts, [before[n] for n in axes])
            return _Row(node.inputs[0], axes, int(number))
    return _Row(atom)


def _runs(rows: Sequence[_Row]) -> Iterator[list[_Row]]:
    """Whole arrays in turn, or rows of one array that are evenly spaced."""
    run = [rows[0]]
    for row in rows[1:]:
        last, step = run[-1], row.number - run[-1].number
        is_even = step >= 0 and (len(run) < 2 or step == last.number - run[-2].number)
        is_same = row.array is last.array and is_even
        if row.axes != last.axes or (row.axes and not is_same):
            yield run
            run = []
        run.append(row)
    yield run
