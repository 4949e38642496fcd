"""Moves values between a buffer, separate blocks and a dense array."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_cutensor import _compat, _meshes
from jax_cutensor._dtypes import DType
from jax_cutensor.sparse._algorithms import indexed
from jax_cutensor.sparse._blocks import buffers, matching, programs
from jax_cutensor.sparse._blocks.moves import Moves, Places
from jax_cutensor.sparse._blocks.structure import Structure
from jax_cutensor.sparse._primitives.moving import moved


def as_array(value: Any) -> Any:
    """A JAX array if `value` is or holds one, and else NumPy's with JAX's dtype."""
    if isinstance(value, jax.Array):
        return value
    if any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    return array.astype(jnp.result_type(array), copy=False)


def buffer_from(source: Any, moves: Moves, size: int) -> Any:
    """The buffer of so many entries that these moves make of an array of any shape."""
    if isinstance(source, np.ndarray):
        _, origins, places = moves.indices(np)
        entries = np.zeros(size, source.dtype)
        entries[places] = source.ravel()[origins]
        return buffers.from_host(entries)
    indexed.require_indexable(source.size)
    flat = buffers.resized(source, buffers.length_for(source.size, source))
    return moved(flat, moves, buffers.length_for(size, source))


def joined(blocks: Sequence[ArrayLike], dtype: DType) -> Any:
    """The blocks end to end. Known ones are joined on the host, with no compiling."""
    on_devices = [x for x in blocks if isinstance(x, jax.Array)]
    if any(map(buffers.is_traced, blocks)) or (
        on_devices and not buffers.are_eager(*blocks)
    ):
        return programs.run(_joined, *blocks, dtype=dtype)
    entries = np.concatenate(
        [np.asarray(x, dtype).ravel() for x in jax.device_get(blocks)]
    )
    return buffers.beside(entries, *on_devices) if on_devices else entries


def split(data: jax.Array, structure: Structure) -> list[jax.Array]:
    return list(programs.run(_split, data, structure=structure))


def to_dense(buffer: jax.Array, structure: Structure) -> jax.Array:
    array: jax.Array = programs.run(_to_dense, buffer, structure=structure)
    return array


@functools.lru_cache(maxsize=programs.CAPACITY)
def from_dense(structure: Structure) -> Moves:
    """The moves from a dense array to the structure's blocks."""
    shape, corners = structure.shape, np.empty_like(structure.coordinates)
    for axis, extents in enumerate(structure.sections):
        corners[:, axis] = np.cumsum([0, *extents])[structure.coordinates[:, axis]]
    strides = np.array([math.prod(shape[n + 1 :]) for n in range(len(shape))], np.int64)
    dense = Places(corners @ strides, np.broadcast_to(strides, corners.shape))
    return Moves.of(structure.block_shapes, dense, Places.of(structure))


@functools.lru_cache(maxsize=programs.CAPACITY)
def between(source: Structure, target: Structure) -> Moves:
    """The moves of the blocks that two structures of the same sections both have."""
    own, other = matching.join(source.coordinates, target.coordinates)
    return Moves.of(
        source.block_shapes[own], Places.of(source, own), Places.of(target, other)
    )


@functools.lru_cache(maxsize=programs.CAPACITY)
def reducing(source: matching.Term, target: matching.Term) -> Moves:
    """The moves that take a term's diagonals, sum some modes and reorder the others."""
    own, other = matching.products([source], target)
    modes, structure = list(dict.fromkeys(source.modes)), source.structure

    def places(term: matching.Term, blocks: Any) -> Places:
        starts, strides = Places.of(term.structure, blocks)
        is_mode = [[x == mode for mode in modes] for x in term.modes]
        return Places(
            starts,
            strides
            @ np.reshape(is_mode, (len(term.modes), len(modes))).astype(np.int64),
        )

    shapes = structure.block_shapes[own][:, list(map(source.modes.index, modes))]
    return Moves.of(
        shapes, places(source, own), places(target, other), source.is_negated[own]
    )


def _joined(*blocks: ArrayLike, dtype: DType) -> jax.Array:
    flat = [_meshes.replicated(jnp.asarray(block, dtype)).ravel() for block in blocks]
    return jnp.concatenate(flat)


def _split(data: jax.Array, structure: Structure) -> list[jax.Array]:
    if not len(structure):
        return []
    # The transpose of a split is one concatenation. That of each slice would be a pad.
    pieces = lax.split(_meshes.replicated(data), np.diff(structure.offsets).tolist())
    return list(map(jnp.reshape, pieces, structure.block_shapes.tolist()))


def _to_dense(buffer: jax.Array, structure: Structure) -> jax.Array:
    flat = moved(buffer, from_dense(structure).transposed, math.prod(structure.shape))
    return _compat.convert(flat, flat.dtype, weak_type=False).reshape(structure.shape)
