"""Checks the blocks and the dense arrays that users give, against their sections."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_cutensor.sparse._blocks.structure import (
    Coordinates,
    Sections,
    Structure,
    of_blocks,
    read_block,
)
from jax_cutensor.sparse._tensors import layout


def read_blocks(sections: Sections, blocks: Any) -> tuple[Any, Structure]:
    """The entries of the user's blocks, end to end, and their structure."""
    if not isinstance(blocks, Mapping):
        raise TypeError(
            f"blocks must map coordinates to arrays, but is a {type(blocks).__name__}."
        )
    keys = [read_block(block, sections) for block in blocks]
    structure = of_blocks(sections, keys)
    given = dict(zip(keys, blocks.values(), strict=True))
    arrays = [_block(key, given[key], sections) for key in sorted(keys)]
    if not arrays:
        return jnp.full(0, 0.0), structure  # Weak, so that it widens nothing.
    return layout.joined(arrays, jnp.result_type(*arrays)), structure


def read_dense(array: Any, structure: Structure) -> Any:
    """The user's dense array, which must have the structure's shape."""
    if hasattr(array, "_structure"):
        raise TypeError(
            "The array must be dense, but is a BlockSparse. Convert it with todense()."
        )
    dense = layout.as_array(array)
    _require_shape("The array", dense.shape, structure.shape)
    return dense


def _block(key: Coordinates, block: Any, sections: Sections) -> Any:
    array = (
        block if isinstance(block, int | float | complex) else layout.as_array(block)
    )
    wanted = tuple(extents[i] for extents, i in zip(sections, key, strict=True))
    _require_shape(f"Block {key}", np.shape(array), wanted)
    return array


def _require_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        pairs = enumerate(itertools.zip_longest(shape, wanted))
        axis = next(axis for axis, (got, expected) in pairs if got != expected)
        raise ValueError(
            f"{name} has shape {shape}, but its sections give {wanted}. They differ "
            f"on axis {axis}."
        )
