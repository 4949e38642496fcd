"""*Moves* take strided pieces of one flat array to places in another.

They transpose, fuse, embed and concatenate tensors, take their diagonals and sums, and
carry their blocks to and from dense arrays and the matrices of sectors.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cutensor.sparse._blocks import programs
from jax_cutensor.sparse._blocks.structure import Integers, Structure


class Places(NamedTuple):
    """Where some pieces lie in a flat array: a start and a row of strides for each."""

    starts: Integers
    strides: Integers

    @classmethod
    def of(cls, structure: Structure, blocks: Any = slice(None)) -> "Places":
        """Those of some of a structure's blocks, or of all."""
        return cls(structure.offsets[:-1][blocks], structure.strides[blocks])

    def along(self, axes: Sequence[int]) -> "Places":
        return Places(self.starts, self.strides[:, list(axes)])

    def shifted(self, corners: Integers) -> "Places":
        """The places of parts of the pieces, which begin at these indices."""
        return Places(self.starts + (corners * self.strides).sum(1), self.strides)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Moves:
    """A linear map that adds each piece of a source to its place in an array of zeros.

    Two places in one array are the same, or do not overlap. An axis along which the
    target's strides are all zero is summed.

    Attributes:
      shapes: a row for each piece. None is empty.
      negated: for each piece, whether it changes its sign.
    """

    shapes: Integers
    source: Places
    target: Places
    negated: Any

    @classmethod
    def of(
        cls, shapes: Integers, source: Places, target: Places, negated: Any = False
    ) -> "Moves":
        """The same, from pieces that may be empty."""
        kept = np.flatnonzero(shapes.all(axis=1))
        source, target = (Places(x[kept], y[kept]) for x, y in (source, target))
        return cls(
            shapes[kept], source, target, (np.zeros(len(shapes), bool) ^ negated)[kept]
        )

    @classmethod
    @functools.lru_cache(maxsize=programs.CAPACITY)
    def first(cls, count: int) -> "Moves":
        """Those that copy the first so many entries."""
        places = Places(np.zeros(1, np.int64), np.ones((1, 1), np.int64))
        return cls.of(np.array([[count]]), places, places)

    def __repr__(self) -> str:
        return f"{self.size} entries in {len(self.shapes)} pieces"

    @functools.cached_property
    def size(self) -> int:
        return int(self.shapes.prod(axis=1).sum())

    @functools.cached_property
    def transposed(self) -> "Moves":
        return Moves(self.shapes, self.target, self.source, self.negated)

    def reaches(self, places: Places) -> Integers:
        """How far beyond its start each piece's last entry lies."""
        reaches: Integers = ((self.shapes - 1) * places.strides).sum(axis=1)
        return reaches

    def stacked(self, count: int, source_length: int, target_length: int) -> "Moves":
        """The moves for each of so many arrays that lie end to end."""
        source, target = (
            Places(starts, np.insert(strides, 0, length, axis=1))
            for (starts, strides), length in (
                (self.source, source_length),
                (self.target, target_length),
            )
        )
        shapes = np.insert(self.shapes, 0, count, axis=1)
        return Moves.of(shapes, source, target, self.negated)

    def indices(self, xp: Any) -> tuple[Any, Any, Any]:
        """Each entry's piece, and its indices in the source and in the target.

        `xp` is NumPy or `jax.numpy`, in which constants would outweigh the data.
        """
        entry = xp.arange(self.size)
        sizes = self.shapes.prod(axis=1)

        def of_entries(values: Integers) -> Any:
            # Given no dtype, JAX reuses the one that it chose before x64 was switched.
            return xp.asarray(values, entry.dtype)[piece]

        piece = xp.searchsorted(xp.asarray(sizes.cumsum(), entry.dtype), entry, "right")
        rest = entry - of_entries(sizes.cumsum() - sizes)
        source, target = of_entries(self.source.starts), of_entries(self.target.starts)
        for axis in np.flatnonzero((self.shapes > 1).any(axis=0))[::-1]:
            rest, digit = xp.divmod(rest, of_entries(self.shapes[:, axis]))
            source += digit * of_entries(self.source.strides[:, axis])
            target += digit * of_entries(self.target.strides[:, axis])
        return piece, source, target
