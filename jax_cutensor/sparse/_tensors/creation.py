"""The functions that make tensors with legs."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_cutensor.sparse._blocks import buffers, programs
from jax_cutensor.sparse._blocks.moves import Moves, Places
from jax_cutensor.sparse._blocks.structure import Structure
from jax_cutensor.sparse._primitives.moving import moved
from jax_cutensor.sparse._symmetries import fermions
from jax_cutensor.sparse._symmetries.charges import Charge
from jax_cutensor.sparse._symmetries.legs import (
    Leg,
    Symmetry,
    allowed_structure,
    read_symmetry,
)
from jax_cutensor.sparse._tensors import conservation, layout
from jax_cutensor.sparse._tensors.reading import read_blocks, read_dense
from jax_cutensor.sparse._tensors.tensor import BlockSparse, holding

# A generator is slow to compile for a GPU, which draws this many numbers in no time.
_LEAST_DRAWN_ON_A_GPU = 1 << 22


def symmetric(
    array: ArrayLike | Mapping[Any, ArrayLike],
    legs: Iterable[Leg],
    total: Charge | None = None,
    *,
    project: bool = False,
) -> BlockSparse:
    """Makes a symmetric tensor from a dense array, or from blocks.

    It keeps the blocks that the symmetry allows. All other entries must be zero, up to
    rounding: within `eps ** 0.75` times the largest entry, which is 6e-6 in float32 and
    2e-12 in float64. Otherwise this raises an error. If the array is traced, as under
    `jit` or `vmap`, the result and its derivatives are NaN instead.

    Derivatives are taken among symmetric arrays, so a gradient is zero outside the
    allowed blocks.

    Args:
      array: the dense tensor. Each axis runs through its leg's sections, in order.
        Or a mapping from coordinates to blocks, in which absent blocks are zero.
      legs: a `Leg` for each axis, all of one symmetry group.
      total: the tensor's charge, by default zero. A block is allowed if its charges,
        each times its leg's sign, sum to this.
      project: whether to discard the entries outside the allowed blocks, unchecked.

    Returns:
      A `BlockSparse` with these legs, which holds every allowed block.

    Raises:
      ValueError: if an entry breaks the symmetry, an array's shape is not that of the
        legs, or the legs are not all of one group.
      TypeError: if a leg is not a `Leg`, `total` is not a charge of their group, or the
        array is a `BlockSparse`. Also if traced integers are to be checked, since they
        cannot become NaN.

    Example:
      >>> spin = sparse.Leg([1, -1], [1, 1])
      >>> legs = [spin, spin.dual()]
      >>> sparse.symmetric(jnp.array([[0.0, 1.0], [0.0, 0.0]]), legs, total=2).data.size
      1
      >>> sparse.symmetric(jnp.ones((2, 2)), legs, project=True).todense().tolist()
      [[1.0, 0.0], [0.0, 1.0]]
    """
    if not isinstance(project, bool | np.bool_):
        raise TypeError(f"project must be a bool, but is {project!r}.")
    symmetry = read_symmetry(legs, total)
    structure = allowed_structure(symmetry)
    index_of: Any
    if isinstance(array, Mapping):
        entries, given = read_blocks(structure.sections, array)
        moves, index_of = (
            layout.between(given, structure),
            functools.partial(_dense_index, given),
        )
    else:
        entries, moves = read_dense(array, structure), layout.from_dense(structure)
        index_of = functools.partial(np.unravel_index, shape=structure.shape)
    if project:
        buffer = layout.buffer_from(entries, moves, structure.size)
    else:
        buffer = conservation.allowed_buffer(entries, moves, symmetry, index_of)
    return holding(buffer, structure, symmetry)


def zeros(
    legs: Iterable[Leg], total: Charge | None = None, dtype: DTypeLike = float
) -> BlockSparse:
    """Makes a symmetric tensor whose entries are all zero.

    Args:
      legs: a `Leg` for each axis, all of one symmetry group.
      total: the tensor's charge, by default zero, as for `sparse.symmetric`.
      dtype: that of the entries.

    Returns:
      A `BlockSparse` with these legs, which holds every allowed block.

    Raises:
      ValueError: if the legs are not all of one group.
      TypeError: if a leg is not a `Leg`, or `total` is not a charge of their group.

    Example:
      >>> leg = sparse.Leg([0, 1], [1, 2])
      >>> sparse.zeros([leg, leg.dual()]).data.tolist()
      [0.0, 0.0, 0.0, 0.0, 0.0]
    """
    symmetry = read_symmetry(legs, total)
    structure = allowed_structure(symmetry)
    return holding(
        jnp.zeros(buffers.length_for(structure.size), dtype), structure, symmetry
    )


def eye(leg: Leg, dtype: DTypeLike = float) -> BlockSparse:
    """Makes the identity on a leg: contracting with it leaves a tensor as it is.

    If the leg is fermionic and has the sign -1, its bras come before their kets, so the
    odd entries are -1.

    Args:
      leg: that of the first axis. The second has its dual.
      dtype: that of the entries.

    Returns:
      A `BlockSparse` of total charge zero.

    Raises:
      TypeError: if `leg` is not a `Leg`.

    Example:
      >>> sparse.eye(sparse.Leg([0, 1], [1, 1])).todense().tolist()
      [[1.0, 0.0], [0.0, 1.0]]
    """
    if not isinstance(leg, Leg):
        raise TypeError(f"eye needs a Leg, but got {leg!r:.200}.")
    symmetry = read_symmetry([leg, leg.dual()], None)
    structure = allowed_structure(symmetry)
    buffer = moved(
        jnp.ones(1, dtype), _diagonal(symmetry), buffers.length_for(structure.size)
    )
    return holding(buffer, structure, symmetry)


def random(
    key: jax.Array,
    legs: Iterable[Leg],
    total: Charge | None = None,
    dtype: DTypeLike = float,
) -> BlockSparse:
    """Makes a symmetric tensor whose allowed entries are standard normal numbers.

    Args:
      key: a random key, such as `jax.random.key(0)`.
      legs: a `Leg` for each axis, all of one symmetry group.
      total: the tensor's charge, by default zero, as for `sparse.symmetric`.
      dtype: a real or complex floating-point type.

    Returns:
      A `BlockSparse` with these legs, which holds every allowed block.

    Raises:
      ValueError: if the legs are not all of one group, or `dtype` is not a
        floating-point type.
      TypeError: if a leg is not a `Leg`, or `total` is not a charge of their group.

    Example:
      >>> parity = sparse.Leg([0, 1], [2, 3], modulus=2)
      >>> odd = sparse.random(jax.random.key(0), [parity, parity], total=1)
      >>> odd.shape, odd.coordinates
      ((5, 5), [(0, 1), (1, 0)])
    """
    symmetry = read_symmetry(legs, total)
    structure = allowed_structure(symmetry)
    size = structure.size
    if not (buffers.are_eager(key) and _ignores_the_length(key)):
        return BlockSparse(jax.random.normal(key, (size,), dtype), structure, symmetry)
    least = 1 if jax.default_backend() == "cpu" else _LEAST_DRAWN_ON_A_GPU
    drawn = jax.random.normal(key, (buffers.capacity(max(size, least)),), dtype)
    return holding(
        moved(drawn, Moves.first(size), buffers.capacity(size)), structure, symmetry
    )


def _ignores_the_length(key: jax.Array) -> bool:
    """Whether the key's first numbers are the same however many are drawn."""
    is_threefry = jax.random.key_impl(key) == "threefry2x32"
    return is_threefry and bool(jax.config.values["jax_threefry_partitionable"])


@functools.lru_cache(maxsize=programs.CAPACITY)
def _diagonal(symmetry: Symmetry) -> Moves:
    structure = allowed_structure(symmetry)
    blocks = np.flatnonzero(np.equal(*structure.coordinates.T))
    starts, strides = Places.of(structure, blocks)
    diagonal = Places(starts, strides.sum(axis=1, keepdims=True))
    odd = fermions.parities(symmetry.legs, structure.coordinates[blocks])
    negated = fermions.twisting(odd, [0] * (symmetry.legs[0].sign == -1))
    one = Places(0 * starts, 0 * diagonal.strides)
    return Moves.of(structure.block_shapes[blocks, :1], one, diagonal, negated)


def _dense_index(structure: Structure, place: int) -> list[int]:
    block = np.searchsorted(structure.offsets, place, "right") - 1
    within = np.unravel_index(
        place - structure.offsets[block], structure.block_shapes[block]
    )
    sections = zip(
        structure.sections, structure.coordinates[block], within, strict=True
    )
    return [sum(extents[:section]) + int(index) for extents, section, index in sections]
