"""NumPy's forms of the nodes that only move entries."""

from collections.abc import Callable, Sequence
from typing import Any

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


def moved(node: Node, shape: Sequence[int], *arrays: np.ndarray) -> list[np.ndarray]:
    """Its results. Axes that it leaves whole may be shortened, in `shape` too."""
    results = _MOVES[node.name](node.params, tuple(shape), *arrays)
    return list(map(np.asarray, results if isinstance(results, list) else [results]))


def spread(items: Sequence[Any], places: Sequence[int], count: int, fill: Any) -> Any:
    """A tuple with the items in their places."""
    placed = dict(zip(places, items, strict=True))
    return tuple(placed.get(place, fill) for place in range(count))
