"""Moves values between the flat array, separate blocks and a dense array."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_cutensor import _compat, _meshes
from jax_cutensor._dtypes import DType
from jax_cutensor.sparse._structure import Structure

# An eager call then compiles once for a structure, and not for each of its blocks.
_jit = functools.partial(jax.jit, static_argnums=1, inline=_compat.INLINE)


@_jit
def joined(blocks: Sequence[ArrayLike], dtype: DType) -> jax.Array:
    flat = [_meshes.replicated(jnp.asarray(block, dtype)).ravel() for block in blocks]
    return jnp.concatenate(flat)


@_jit
def split(data: jax.Array, structure: Structure) -> list[jax.Array]:
    if not len(structure):
        return []
    # The transpose of a split is one concatenation. That of each slice would be a pad.
    pieces = lax.split(_meshes.replicated(data), np.diff(structure.offsets).tolist())
    return list(map(jnp.reshape, pieces, structure.block_shapes.tolist()))


@_jit
def from_dense(array: jax.Array, structure: Structure) -> jax.Array:
    with _meshes.on_their_mesh(array):
        return _meshes.replicated(array)[None][_indices(structure)]


@_jit
def to_dense(data: jax.Array, structure: Structure) -> jax.Array:
    with _meshes.on_their_mesh(data):
        places = jnp.zeros((1, *structure.shape), data.dtype).at[_indices(structure)]
        return places.set(_meshes.replicated(data), unique_indices=True)[0]


def require_indexable(size: int) -> None:
    if size > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(f"Indexing {size} elements needs jax_enable_x64.")


def _indices(structure: Structure) -> tuple[jax.Array, ...]:
    """Of each stored element, under an extra first axis, which a scalar needs.

    They are worked out on the device, as constants would outweigh the data.
    """
    require_indexable(structure.size)
    element = jnp.arange(structure.size)
    offsets = jnp.asarray(structure.offsets)
    block = jnp.searchsorted(offsets, element, side="right") - 1
    rest, indices = element - offsets[block], []
    for axis, extents in reversed(list(enumerate(structure.sections))):
        starts = np.cumsum([0, *extents])[structure.coordinates[:, axis]]
        rest, within = jnp.divmod(
            rest, jnp.asarray(structure.block_shapes[:, axis])[block]
        )
        indices.append(jnp.asarray(starts)[block] + within)
    return jnp.zeros_like(element), *reversed(indices)
