"""Batches small nodes that differ only in their numbers, as those of gates do.

A class of like nodes becomes a `stack` of their operands, one node, and an `unstack`.
Another rule removes each `stack` of what was just unstacked, so a whole subgraph ends
up batched. XLA then has far less to compile, and to launch.
"""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from jax_cutensor._program.constants import is_small
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, Reshape, ValueOf
from jax_cutensor._program.merged.small_products import SmallProducts
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.node import Node, donates, variables

_FEWEST, _MANY_PAIRS = 4, 32
_MOST_TERMS = 1 << 16  # Of one pair.

# The first two sets have finite derivatives. The others are batched only if constant.
_ENTRYWISE = {
    *("add", "add_any", "sub", "mul", "neg", "sin", "cos", "exp", "conj", "complex"),
    *("real", "imag", "convert_element_type", "copy"),
}
_SMOOTH = {
    *_ENTRYWISE,
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "concatenate", "stack"),
    "reduce_sum",
}
_OTHERS = {"div", "sqrt", "integer_pow"}


def share_equal_nodes(node: Node, graph: Graph) -> None:
    """Makes a node read the first of any equal ones, which leaves the others unread."""
    firsts = graph.analysis(_first_equals)
    if not firsts.keys().isdisjoint(variables(node.inputs)):
        graph.rewire(node, firsts)


def _first_equals(graph: Graph) -> dict[Var, Var]:
    firsts: dict[Var, Var] = {}
    seen: dict[Hashable, Node] = {}
    for node in () if graph.has_donation else _builders(graph):
        if isinstance(node, Dense) or node.name == "slice" or _is_simple(node):
            operands = (_number(x) or firsts.get(x, x) for x in node.inputs)
            key = node.primitive, *node.params.items(), node.barriers, node.equation.ctx
            if (first := seen.setdefault((*key, *operands), node)) is not node:
                firsts[node.output] = first.output
    return firsts


def _number(atom: Any) -> Hashable:
    is_literal = isinstance(atom, Literal)
    return (atom.aval, np.asarray(atom.val).tobytes()) if is_literal else None


def _builders(graph: Graph) -> dict[Node, None]:
    """The small nodes that lead to pairs, in order."""
    wanted: set[Node | None] = set()
    pairs = (node for node in graph if isinstance(node, Dense) and node.is_whole)
    largest = max((max(node.sizes) for node in pairs), default=0)
    for node in reversed(graph) if largest else ():
        is_light = node in wanted and node.is_whole and max(node.sizes) <= largest / 2
        if isinstance(node, Dense) or is_light or (node in wanted and is_small(node)):
            wanted.update([node], map(graph.producer, node.inputs))
    return {node: None for node in graph if node in wanted and is_small(node)}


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
    if not (builders := _builders(graph)):
        return {}
    depths: dict[Node | None, int] = {None: 0}
    for node in graph:
        depths[node] = 1 + max(depths[graph.producer(x)] for x in [None, *node.inputs])
    arguments, ends = _dependencies(graph)
    # XLA fuses a tiny pair with nothing, so among many even one alone is replaced.
    has_many_pairs = sum(isinstance(node, Dense) for node in builders) >= _MANY_PAIRS
    has_large_pair = any(isinstance(x, Dense) and x not in builders for x in graph)
    classes = {}
    origins: dict[Var, Any] = {}  # The class or the sliced array that each comes from.

    def kind_of(atom: Any, node: Node) -> Hashable:
        if isinstance(node, Dense):
            return atom.aval.size, isinstance(atom, Var) and arguments[atom]
        aval = atom.aval
        # An axis of size 1 makes no difference where no operand is broadcast along it.
        if node.name in _ENTRYWISE and set(node.sizes) <= {1, node.sizes[-1]}:
            aval = aval.dtype, aval.weak_type, *(n for n in aval.shape if n > 1)
        return _number(atom) or (aval, origins.get(atom), arguments[atom])

    for _, level in itertools.groupby(
        sorted(builders, key=depths.__getitem__), depths.get
    ):
        found = collections.defaultdict(list)
        for node in level:
            is_fixed = not any(arguments[x] for x in node.outputs)
            if node.name == "slice":
                origins[node.output] = id(node.inputs[0])
            elif (job := _job(node, is_fixed)) is not None:
                kinds = (kind_of(x, node) for x in node.inputs)
                found[job, node.barriers, node.equation.ctx, ends[node], *kinds].append(
                    node
                )
        for first, *others in found.values():
            is_batched = 1 + len(others) >= _FEWEST
            if isinstance(first, Dense):
                is_batched = has_many_pairs or (is_batched and has_large_pair)
            if is_batched:
                classes[first] = [first, *others]
                origins |= dict.fromkeys((x.output for x in classes[first]), first)
    return classes


def _dependencies(graph: Graph) -> tuple[dict[Var, int], dict[Node, int]]:
    """As bits, the arguments that lead to each variable, and where each node leads.

    JAX differentiates, maps and transposes a stack as a whole. So nodes are batched
    only if it would treat them alike whichever arguments and results it were asked for.
    """
    bits = (1 << number for number in itertools.count())
    arguments: dict[Var, int] = collections.defaultdict(bits.__next__)
    arguments |= dict.fromkeys(graph.constants, 0)
    results = {x: next(bits) for x in graph.outputs}
    cut = next(bits)
    for node in graph:
        masks = [arguments[x] for x in variables(node.inputs)]
        masks += [cut] * (node.name == "stop_gradient")
        arguments |= dict.fromkeys(
            node.outputs, functools.reduce(operator.or_, masks, 0)
        )
    ends: dict[Node, int] = {}
    for node in reversed(graph):
        masks = [results.get(x, 0) for x in node.outputs]
        masks += [ends[reader] for x in node.outputs for reader in graph.readers(x)]
        is_cut = node.name == "stop_gradient"
        ends[node] = cut if is_cut else functools.reduce(operator.or_, masks, 0)
    return arguments, ends


def _is_simple(node: Node) -> bool:
    """Whether it is arithmetic with one result, which `vmap` is sure to take."""
    if node.name != "jit":
        return node.name in _SMOOTH or node.name in _OTHERS
    body = map(Node, node.params["jaxpr"].jaxpr.eqns)
    is_plain = len(node.outputs) == 1 and not donates(node.equation)
    return is_plain and all(x.name != "jit" and _is_simple(x) for x in body)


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
    if node.name in _SMOOTH or is_scaling or (is_fixed and _is_simple(node)):
        return node.primitive, *node.params.items()
    return None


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


def _has_pairs(graph: Graph) -> bool:
    return any(isinstance(node, Dense) for node in graph)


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
