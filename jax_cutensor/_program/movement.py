"""NumPy's forms of the nodes that only move entries."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cutensor._program.node import Node

# Each takes a node's parameters, its result's shape, and its operands.
_MOVES: dict[str, Callable[..., Any]] = {
    "slice": lambda p, _, x: x[
        *map(
            slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim
        )
    ],
    "reshape": lambda p, shape, x: (
        x if p["dimensions"] is None else x.transpose(p["dimensions"])
    ).reshape(shape),
    "squeeze": lambda _, shape, x: x.reshape(shape),
    "broadcast_in_dim": lambda p, shape, x: np.broadcast_to(
        x.reshape(spread(x.shape, p["broadcast_dimensions"], len(shape), 1)), shape
    ),
    "transpose": lambda p, _, x: x.transpose(p["permutation"]),
    "rev": lambda p, _, x: np.flip(x, p["dimensions"]),
    "concatenate": lambda p, _, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, _, *xs: np.stack(xs, p["axis"]),
    "split": lambda p, _, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "unstack": lambda p, _, x: list(np.moveaxis(x, p["axis"], 0)),
    "copy": lambda _, __, x: x,
}
NAMES = frozenset(_MOVES)
READS = "gather", "dynamic_slice"
UPDATES = "scatter", "scatter-add", "scatter-mul", "dynamic_update_slice"
_COMBINATIONS: dict[str, np.ufunc] = {"scatter-add": np.add, "scatter-mul": np.multiply}


class UnknownError(Exception):
    """Where a node's entries go is not known before it runs."""


class Windows(NamedTuple):
    """The parts of an array that a node reads or updates.

    Attributes:
      indexed: the axes of the array along which the indices say where one starts.
      places: for each axis of the array, where it lies among the axes of the parts.
    """

    indexed: Sequence[int]
    places: tuple[int | None, ...]
    parts: Any


def moved(node: Node, shape: Sequence[int], *arrays: np.ndarray) -> list[np.ndarray]:
    """Its results. Axes that it leaves whole may be shortened, in `shape` too."""
    results = _MOVES[node.name](node.params, tuple(shape), *arrays)
    return list(map(np.asarray, results if isinstance(results, list) else [results]))


def applies_function(node: Node) -> bool:
    """`x.at[...].apply(f)` is a `scatter` too, whose updates mean nothing."""
    return node.name == "scatter" and node.params["update_jaxpr"] is not None


def windows(node: Node) -> Windows:
    rank = node.types[0].ndim
    if node.name.startswith("dynamic"):
        parts = node.output if node.name in READS else node.inputs[1]
        return Windows(range(rank), tuple(range(rank)), parts)
    places, dropped, indexed, *_ = numbers = node.params["dimension_numbers"]
    kept = [
        n for n in range(rank) if n not in (*dropped, *numbers.operand_batching_dims)
    ]
    parts = node.output if node.name in READS else node.inputs[2]
    return Windows(indexed, spread(places, kept, rank, None), parts)


def positions(
    node: Node,
    value_of: Callable[[Any], np.ndarray],
    whole: Sequence[int],
    parts: Sequence[int],
) -> np.ndarray:
    """Where each entry of the parts lies in the whole. Both shapes may be shortened."""
    if applies_function(node):
        raise UnknownError
    indexed, places, _ = windows(node)
    if node.name.startswith("dynamic"):
        starts = np.array([value_of(x) for x in node.inputs[-len(whole) :]])
    elif node.params["dimension_numbers"].operand_batching_dims:
        raise UnknownError
    else:
        starts = value_of(node.inputs[1])
    # Each entry of the parts lies at its window's start, plus its place in that.
    grid = np.indices(parts, sparse=True)
    starts = starts[*(x for n, x in enumerate(grid) if n not in places)]
    position = [0 if place is None else grid[place] for place in places]
    for number, axis in enumerate(indexed):
        position[axis] = position[axis] + starts[..., number].astype(int)
    try:
        found = np.broadcast_to(np.ravel_multi_index(position, whole), parts).ravel()
    except ValueError:  # An index is out of bounds.
        raise UnknownError from None
    if node.name in UPDATES and len(set(found)) < len(found):
        raise UnknownError
    return found


def through_windows(node: Node, *arrays: np.ndarray) -> np.ndarray:
    """The result of one of the `READS` or the `UPDATES`."""
    values = dict(zip(map(id, node.inputs), arrays, strict=True))
    whole, parts = arrays[0], windows(node).parts
    found = positions(node, lambda x: values[id(x)], whole.shape, parts.aval.shape)
    if node.name in READS:
        return np.take(whole, found).reshape(parts.aval.shape)
    new = values[id(parts)].ravel()
    result = whole.astype(np.result_type(whole, new)).ravel()
    combine = _COMBINATIONS.get(node.name)
    result[found] = combine(result[found], new) if combine else new
    return result.reshape(whole.shape)


def spread(items: Sequence[Any], places: Sequence[int], count: int, fill: Any) -> Any:
    """A tuple with the items in their places."""
    placed = dict(zip(places, items, strict=True))
    return tuple(placed.get(place, fill) for place in range(count))
