"""`BlockSparse`, the tensor."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_cutensor import _compat
from jax_cutensor._dtypes import DType
from jax_cutensor.sparse._blocks import buffers, programs
from jax_cutensor.sparse._blocks.moves import Moves
from jax_cutensor.sparse._blocks.structure import (
    Coordinates,
    Sections,
    Structure,
    of_blocks,
    read_block,
    read_sections,
)
from jax_cutensor.sparse._primitives.moving import moved
from jax_cutensor.sparse._symmetries.charges import Charge
from jax_cutensor.sparse._symmetries.legs import Leg, Symmetry
from jax_cutensor.sparse._tensors import algebra, layout
from jax_cutensor.sparse._tensors.norm import norm
from jax_cutensor.sparse._tensors.reading import read_blocks, read_dense

# A larger tensor lets go of its padded buffer once its data have been asked for.
_MOST_HELD_TWICE = 1 << 24


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["data"],
    meta_fields=["_structure", "_symmetry"],
)
class BlockSparse:
    """A tensor that is cut into blocks, and stores only some. The others are zero.

    Each axis is cut into sections, and one section of each axis makes a block. The
    numbers of those sections are the block's coordinates.

    Do not call the class itself. `sparse.symmetric` and `sparse.random` make a tensor
    with legs, whose charges decide its blocks. `from_blocks` and `from_dense` make one
    without legs, which has any blocks that you choose.

    It is a pytree whose one leaf is `data`, so optimisers and `jax.tree.map` work on
    it. Its legs, and which blocks it has, are static under `jit`.

    Tensors can be added and subtracted, and multiplied or divided by a scalar. A sum
    stores the blocks of both its terms, and keeps their legs if those allow them all.

    A tensor without legs, such as singular values, also has `weights ** p` and
    `scalar / weights`. Under both, an entry of zero stays zero.

    Raises:
      ValueError: if the terms of a sum differ in sections, legs or total charge.
      TypeError: if a tensor is multiplied or divided by anything but a scalar, or
        one with legs is raised to a power.

    Example:
      >>> x = sparse.BlockSparse.from_blocks([(1, 1), (1, 1)], {(0, 1): [[3.0]]})
      >>> y = x - 2 * x.transpose()
      >>> y.coordinates, y.data.tolist()
      ([(0, 1), (1, 0)], [3.0, -6.0])
    """

    __slots__ = "__weakref__", "_buffer", "_data", "_structure", "_symmetry"

    def __init__(
        self, data: Any, _structure: Structure, _symmetry: Symmetry | None = None
    ) -> None:
        self._data, self._structure, self._symmetry = data, _structure, _symmetry
        # An eager call leaves only this, as the data would need a shape of their own.
        self._buffer: jax.Array | None = None

    # NumPy's scalars then leave `scalar * tensor` to `__rmul__`.
    __array_ufunc__ = None

    @classmethod
    def from_blocks(
        cls, sections: Iterable[Iterable[int]], blocks: Mapping[Coordinates, ArrayLike]
    ) -> "BlockSparse":
        """Makes a tensor without legs from its blocks.

        Args:
          sections: for each axis, the sizes of the sections into which it is cut.
          blocks: a mapping from each block's coordinates to its array. The coordinates
            are a tuple with the number of a section for each axis.

        Returns:
          A tensor that stores these blocks, promoted to one dtype.

        Raises:
          ValueError: if a block is out of range, or has the wrong shape.
          TypeError: if `blocks` is no mapping, or a size or coordinate is no integer.

        Example:
          >>> blocks = {(0, 0): [[1.0]], (1, 1): [[2.0, 3.0]]}
          >>> x = sparse.BlockSparse.from_blocks([(1, 1), (1, 2)], blocks)
          >>> x.todense().tolist()
          [[1.0, 0.0, 0.0], [0.0, 2.0, 3.0]]
        """
        entries, structure = read_blocks(read_sections(sections), blocks)
        is_on_host = isinstance(entries, np.ndarray)
        return holding(buffers.from_host(entries) if is_on_host else entries, structure)

    @classmethod
    def from_dense(
        cls,
        array: ArrayLike,
        sections: Iterable[Iterable[int]],
        coordinates: Iterable[Iterable[int]],
    ) -> "BlockSparse":
        """Makes a tensor without legs from some blocks of a dense array.

        Args:
          array: the dense tensor. Its entries outside those blocks are ignored.
          sections: for each axis, the sizes of the sections into which it is cut.
          coordinates: the blocks to keep, each as a section's number for each axis.

        Returns:
          A tensor that stores these blocks.

        Raises:
          ValueError: if the sections do not add up to the array's shape, or a block is
            out of range or is given twice.
          TypeError: if a size or a coordinate is not an integer.

        Example:
          >>> sections, diagonal = [(1, 1), (1, 2)], [(0, 0), (1, 1)]
          >>> x = sparse.BlockSparse.from_dense(jnp.ones((2, 3)), sections, diagonal)
          >>> x.todense().tolist()
          [[1.0, 0.0, 0.0], [0.0, 1.0, 1.0]]
        """
        cuts = read_sections(sections)
        structure = of_blocks(cuts, (read_block(block, cuts) for block in coordinates))
        dense, moves = read_dense(array, structure), layout.from_dense(structure)
        return holding(layout.buffer_from(dense, moves, structure.size), structure)

    @property
    def data(self) -> jax.Array:
        """A flat array of all the stored entries, which is the pytree's one leaf.

        The blocks lie end to end in the order of their coordinates, each in row-major
        order.

        Example:
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): [3.0, 4.0]})
          >>> x.data.tolist()
          [3.0, 4.0]
        """
        buffer, data = self._buffer, self._data
        if buffer is not None and data is None:
            self._data = data = buffers.data_of(buffer, self._structure.size)
            self._buffer = buffer if len(buffer) <= _MOST_HELD_TWICE else None
        return data  # type: ignore[no-any-return]

    @property
    def sections(self) -> Sections:
        """For each axis, the sizes of the sections into which it is cut.

        Example:
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): [3.0, 4.0]})
          >>> x.sections
          ((1, 2),)
        """
        return self._structure.sections

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense tensor.

        Example:
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): [3.0, 4.0]})
          >>> x.shape
          (3,)
        """
        return self._structure.shape

    @property
    def ndim(self) -> int:
        """The number of axes.

        Example:
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): [3.0, 4.0]})
          >>> x.ndim
          1
        """
        return len(self.sections)

    @property
    def legs(self) -> tuple[Leg, ...] | None:
        """A `Leg` for each axis, or `None` if the tensor carries no charges.

        Example:
          >>> spin = sparse.Leg([1, -1], [1, 1])
          >>> x = sparse.symmetric(jnp.eye(2, k=1), [spin, spin.dual()], total=2)
          >>> x.legs
          (Leg([1, -1], [1, 1], sign=1), Leg([1, -1], [1, 1], sign=-1))
        """
        return self._symmetry.legs if self._symmetry else None

    @property
    def total(self) -> Charge | None:
        """The tensor's total charge, or `None` if it has no legs.

        In each stored block, the charges times their legs' signs sum to this.

        Example:
          >>> spin = sparse.Leg([1, -1], [1, 1])
          >>> x = sparse.symmetric(jnp.eye(2, k=1), [spin, spin.dual()], total=2)
          >>> x.total
          2
        """
        return self._symmetry.total if self._symmetry else None

    @property
    def coordinates(self) -> list[Coordinates]:
        """The coordinates of the stored blocks, in order, as `from_dense` takes them.

        Example:
          >>> spin = sparse.Leg([1, -1], [1, 1])
          >>> x = sparse.symmetric(jnp.eye(2, k=1), [spin, spin.dual()], total=2)
          >>> x.coordinates
          [(0, 1)]
        """
        return list(map(tuple, self._structure.coordinates.tolist()))

    @property
    def dtype(self) -> DType:
        """The dtype of the entries.

        Example:
          >>> block = jnp.ones(2, jnp.float32)
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): block})
          >>> x.dtype
          dtype('float32')
        """
        return (self._data if self._buffer is None else self._buffer).dtype

    @property
    def blocks(self) -> dict[Coordinates, jax.Array]:
        """Each stored block's array, by its coordinates, as `from_blocks` takes them.

        Example:
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): [3.0, 4.0]})
          >>> x.blocks[(1,)].tolist()
          [3.0, 4.0]
        """
        arrays = layout.split(checked_data(self), self._structure)
        return dict(zip(self.coordinates, arrays, strict=True))

    def todense(self) -> jax.Array:
        """Converts the tensor to an ordinary array.

        Returns:
          An array of shape `shape`, with zeros where no block is stored.

        Raises:
          ValueError: if `data` holds a stack of tensors, as `jax.vmap` returns.

        Example:
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): [3.0, 4.0]})
          >>> x.todense().tolist()
          [0.0, 3.0, 4.0]
        """
        dense: jax.Array = layout.to_dense(buffer_of(self), self._structure)
        return dense

    def conj(self) -> "BlockSparse":
        """Takes the complex conjugate, which turns a ket into a bra.

        For fermions it is the adjoint, with its axes put back in their order.

        Returns:
          The tensor with conjugated entries, dual legs and the opposite total charge.

        Example:
          >>> spin = sparse.Leg([1, -1], [1, 1])
          >>> x = sparse.symmetric(jnp.eye(2, k=1), [spin, spin.dual()], total=2)
          >>> x.conj().total, x.conj().legs[0] == spin.dual()
          (-2, True)
        """
        moves, symmetry = (
            algebra.conjugating(self._symmetry) if self._symmetry else (None, None)
        )
        # Unless a sign must change, the data may also be a stack of tensors.
        is_stack = not moves and self._buffer is None and np.ndim(self._data) != 1
        array = buffers.as_jax(self._data) if is_stack else buffer_of(self)
        if jnp.iscomplexobj(array):
            array = programs.run(jnp.conj, array)
        if is_stack:
            return BlockSparse(array, self._structure, symmetry)
        array = moved(array, moves, len(array)) if moves else array
        return holding(array, self._structure, symmetry)

    def transpose(self, axes: Iterable[int] | None = None) -> "BlockSparse":
        """Permutes the axes, together with their legs.

        A block changes its sign for each exchange of two odd, fermionic sections.

        Args:
          axes: as in `numpy.transpose`. By default the axes are reversed.

        Returns:
          The tensor with its axes in that order.

        Raises:
          ValueError: if `axes` does not name each axis once.
          TypeError: if `axes` is not a sequence of integers.

        Example:
          >>> spin = sparse.Leg([1, -1], [1, 1])
          >>> x = sparse.symmetric(jnp.eye(2, k=1), [spin, spin.dual()], total=2)
          >>> x.coordinates, x.transpose((1, 0)).coordinates
          ([(0, 1)], [(1, 0)])
        """
        order = algebra.read_axes(axes, self.ndim)
        if list(order) == sorted(order):
            return holding(buffer_of(self), self._structure, self._symmetry)
        return rearranged(
            self, *algebra.transposing(self._structure, self._symmetry, order)
        )

    def astype(self, dtype: DTypeLike) -> "BlockSparse":
        """Converts the entries to another dtype, as `jax.Array.astype` does.

        Args:
          dtype: the new dtype.

        Returns:
          A tensor with the same blocks and legs.

        Raises:
          TypeError: if `dtype` is not a dtype.

        Example:
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): [3.0, 4.0]})
          >>> x.astype(jnp.complex64).dtype
          dtype('complex64')
        """
        return self._map(algebra.cast, dtype=dtype)

    def norm(self) -> jax.Array:
        """Computes the Frobenius norm.

        The entries are rescaled, so their squares need not fit in the dtype. At a
        tensor of zeros the gradient is zero, and second derivatives are NaN.

        Returns:
          A real scalar: the square root of the sum of the entries' squared magnitudes.

        Raises:
          ValueError: if `data` holds a stack of tensors, as `jax.vmap` returns.

        Example:
          >>> x = sparse.BlockSparse.from_blocks([(1, 2)], {(1,): [3.0, 4.0]})
          >>> round(float(x.norm()), 3)
          5.0
        """
        length: jax.Array = programs.run(norm, buffer_of(self))
        return length

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "A BlockSparse does not become an array by itself, since that may be far "
            "larger. Call todense(), or take its stored entries from .data."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockSparse, (self.data, self._structure, self._symmetry)

    def __add__(self, other: "BlockSparse") -> "BlockSparse":
        if not isinstance(other, BlockSparse):
            return NotImplemented
        return self._combined(operator.add, other)

    def __radd__(self, other: int) -> "BlockSparse":
        # Python's `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "BlockSparse") -> "BlockSparse":
        if not isinstance(other, BlockSparse):
            return NotImplemented
        return self._combined(operator.sub, other)

    def __neg__(self) -> "BlockSparse":
        return self._map(operator.neg)

    def __mul__(self, scalar: ArrayLike) -> "BlockSparse":
        return self._with_scalar(operator.mul, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "BlockSparse":
        return self._with_scalar(operator.truediv, scalar)

    def __rtruediv__(self, scalar: Any) -> "BlockSparse":
        return self._as_weights()._with_scalar(algebra.dividing, scalar)

    def __pow__(self, exponent: ArrayLike) -> "BlockSparse":
        return self._as_weights()._with_scalar(algebra.power, exponent)

    def _as_weights(self) -> "BlockSparse":
        if self._symmetry:
            raise TypeError(
                "Only weights, which have no legs, have powers and reciprocals entry "
                "by entry. For a function of an operator, use sparse.funm."
            )
        return self

    def _map(
        self, function: Callable[..., Any], *scalars: Any, **static: Any
    ) -> "BlockSparse":
        buffer = programs.run(function, buffer_of(self), *scalars, **static)
        return holding(buffer, self._structure, self._symmetry)

    def _with_scalar(self, operation: Callable[..., Any], scalar: Any) -> "BlockSparse":
        size, scalar = self._structure.size, _scalar(scalar)
        if len(buffer_of(self)) == size:
            return self._map(operation, scalar)
        return self._map(
            algebra.keeping_the_padding, np.int32(size), scalar, operation=operation
        )

    def _beside(
        self, other: "BlockSparse", subject: str
    ) -> tuple[list[jax.Array], Structure, Symmetry | None]:
        """Two tensors' buffers with the blocks of both, and what they then share."""
        symmetry = algebra.symmetry_of_sum(self._symmetry, other._symmetry, subject)
        structure = algebra.union(self._structure, other._structure, subject)
        if symmetry and structure != (self if self._symmetry else other)._structure:
            symmetry = None  # A term without legs has added a block that they forbid.
        arrays = [buffer_of(self), buffer_of(other)]
        length = buffers.length_for(structure.size, *arrays)
        terms = [
            buffers.resized(x, length)
            if own.size in (0, structure.size)
            else moved(x, layout.between(own, structure), length)
            for x, own in zip(arrays, (self._structure, other._structure), strict=True)
        ]
        return terms, structure, symmetry

    def _combined(
        self, function: Callable[..., Any], other: "BlockSparse"
    ) -> "BlockSparse":
        terms, structure, symmetry = self._beside(other, "The terms of a sum")
        return holding(programs.run(function, *terms), structure, symmetry)

    def __repr__(self) -> str:
        structure = self._structure
        text = f"{structure}, {structure.size:,} of {math.prod(self.shape):,} elements"
        if self._symmetry:
            text += f", total {self.total} in {self._symmetry.group}"
        is_mapped = getattr(self._data, "shape", None) != (structure.size,)
        if is_mapped and self._buffer is None:  # A tree map may leave any object.
            return f"BlockSparse({list(self.shape)}, {text}, data={self.data!r})"
        return f"BlockSparse({self.dtype}{list(self.shape)}, {text})"


def checked_data(tensor: BlockSparse) -> jax.Array:
    """The tensor's data, checked in case a tree map or `vmap` changed its shape."""
    data, size = buffers.as_jax(tensor.data), tensor._structure.size
    if data.shape != (size,):
        raise ValueError(
            f"A BlockSparse whose blocks hold {size} elements has data of shape "
            f"{data.shape}. A stack of them can only be used under jax.vmap."
        )
    return data


def buffer_of(tensor: BlockSparse) -> Any:
    """The tensor's entries, with as much padding as suits the present context."""
    buffer, size = tensor._buffer, tensor._structure.size
    if buffer is not None and not _compat.is_staging():
        return buffer
    data = checked_data(tensor)
    buffer = _resized(data, size, buffers.length_for(size, data))
    is_new = data is tensor._data and buffer is not data
    if is_new and len(buffer) <= _MOST_HELD_TWICE and not buffers.is_traced(buffer):
        tensor._buffer = buffer
    return buffer


def holding(
    buffer: jax.Array, structure: Structure, symmetry: Symmetry | None = None
) -> BlockSparse:
    """The tensor that has this buffer."""
    if buffer.shape == (structure.size,):
        return BlockSparse(buffers.as_jax(buffer), structure, symmetry)
    # JAX may ask for a result's data only once its transformation has ended.
    size = structure.size
    data = _resized(buffer, size, size) if buffers.is_traced(buffer) else None
    tensor = BlockSparse(data, structure, symmetry)
    tensor._buffer = buffer
    return tensor


def _resized(array: jax.Array, size: int, length: int) -> Any:
    """An eager derivative can follow a move, which needs no compiling."""
    if len(array) != length and size and buffers.is_traced(array):
        return moved(array, Moves.first(size), length)
    return buffers.resized(array, length)


def rearranged(
    tensor: BlockSparse, moves: Moves, structure: Structure, symmetry: Symmetry | None
) -> BlockSparse:
    buffer = buffer_of(tensor)
    length = buffers.length_for(structure.size, buffer)
    return holding(moved(buffer, moves, length), structure, symmetry)


def symmetry_of(tensor: Any, function: str) -> Symmetry:
    """That of an argument of a public function, which must have legs."""
    if not isinstance(tensor, BlockSparse):
        raise TypeError(
            f"{function} needs a BlockSparse, but got a {type(tensor).__name__}. "
            "Convert an array with sparse.symmetric."
        )
    if tensor._symmetry is None:
        raise ValueError(
            f"{function} needs a tensor with legs, but this one has none. Contract "
            "weights into a tensor first, or have sparse.svd absorb them."
        )
    return tensor._symmetry


def _scalar(value: Any) -> Any:
    if not algebra.is_scalar(value):
        shape = f" of shape {value.shape}" if hasattr(value, "shape") else ""
        raise TypeError(
            "A BlockSparse can be multiplied or divided only by a scalar, or raised "
            f"to one, but got a {type(value).__name__}{shape}. For other products, use "
            "sparse.contract."
        )
    return value
