"""`BlockSparse`, the tensor."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_cutensor._dtypes import DType
from jax_cutensor.sparse import _layout, _structure
from jax_cutensor.sparse._structure import Coordinates, Sections, Structure


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockSparse:
    """A tensor that is cut into blocks, and stores only some. The others are zero.

    Make one with `from_blocks` or `from_dense`. It is a pytree with one leaf, so
    optimisers and `jax.tree.map` work on it. Which blocks it has is static.

    Attributes:
      data: the blocks in the order of their coordinates, each row-major, end to end.
    """

    data: jax.Array
    _structure: Structure = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_blocks(
        cls, sections: Iterable[Iterable[int]], blocks: Mapping[Coordinates, ArrayLike]
    ) -> "BlockSparse":
        """Makes one from its blocks, which are promoted to one dtype.

        Args:
          sections: for each axis, the extents into which it is cut.
          blocks: the arrays, by their coordinates: a section's number for each axis.
        """
        if not isinstance(blocks, Mapping):
            raise TypeError(
                "blocks must map coordinates to arrays, but is a "
                f"{type(blocks).__name__}."
            )
        cuts = _structure.read_sections(sections)
        keys = [_structure.read_block(block, cuts) for block in blocks]
        structure = _structure.of_blocks(cuts, keys)
        given = dict(zip(keys, blocks.values(), strict=True))
        arrays = [_block(key, given[key], cuts) for key in sorted(keys)]
        if not arrays:
            return cls(jnp.full(0, 0.0), structure)  # Weak, so that it widens nothing.
        dtype = jnp.result_type(*arrays)
        if any(isinstance(x, jax.Array) for x in arrays):
            return cls(_layout.joined(arrays, dtype), structure)
        # With nothing on a device yet, there is no need to compile.
        data = np.concatenate([np.asarray(x, dtype).ravel() for x in arrays])
        return cls(jnp.asarray(data), structure)

    @classmethod
    def from_dense(
        cls,
        array: ArrayLike,
        sections: Iterable[Iterable[int]],
        coordinates: Iterable[Iterable[int]],
    ) -> "BlockSparse":
        """Takes the blocks at `coordinates` out of `array`, and ignores the rest."""
        cuts = _structure.read_sections(sections)
        keys = (_structure.read_block(block, cuts) for block in coordinates)
        structure = _structure.of_blocks(cuts, keys)
        dense = jnp.asarray(array)
        _require_shape("The array", dense.shape, structure.shape)
        return cls(_layout.from_dense(dense, structure), structure)

    @property
    def sections(self) -> Sections:
        return self._structure.sections

    @property
    def shape(self) -> tuple[int, ...]:
        return self._structure.shape

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def blocks(self) -> dict[Coordinates, jax.Array]:
        """The arrays by their coordinates, as `from_blocks` takes them."""
        keys = map(tuple, self._structure.coordinates.tolist())
        return dict(
            zip(keys, _layout.split(checked_data(self), self._structure), strict=True)
        )

    def todense(self) -> jax.Array:
        dense: jax.Array = _layout.to_dense(checked_data(self), self._structure)
        return dense

    def conj(self) -> "BlockSparse":
        return dataclasses.replace(self, data=jnp.conj(self.data))

    def __repr__(self) -> str:
        structure = self._structure
        text = f"{structure}, {structure.size:,} of {math.prod(self.shape):,} elements"
        if getattr(self.data, "shape", None) != (structure.size,):  # After a tree map.
            return f"BlockSparse({list(self.shape)}, {text}, data={self.data!r})"
        return f"BlockSparse({self.dtype}{list(self.shape)}, {text})"


def checked_data(tensor: BlockSparse) -> jax.Array:
    """Its data, which a tree map or `vmap` may have given another shape."""
    data, size = jnp.asarray(tensor.data), tensor._structure.size
    if data.shape != (size,):
        raise ValueError(
            f"A BlockSparse whose blocks hold {size} elements has data of shape "
            f"{data.shape}. A stack of them can only be used under jax.vmap."
        )
    return data


def _block(key: Coordinates, block: Any, sections: Sections) -> Any:
    array = (
        block
        if isinstance(block, jax.Array | int | float | complex)
        else np.asarray(block)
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
