"""Which blocks a tensor has, and where they lie in its flat array."""

import dataclasses
import functools
import itertools
import operator
import zlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Sections: TypeAlias = tuple[tuple[int, ...], ...]
Coordinates: TypeAlias = tuple[int, ...]
Integers: TypeAlias = NDArray[np.int64]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """The static part of a block-sparse tensor.

    Attributes:
      sections: for each axis, the extents into which it is cut.
      coordinates: a row for each block, of its section on each axis. They are sorted.
    """

    sections: Sections
    coordinates: Integers

    def __len__(self) -> int:
        return len(self.coordinates)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Structure) and self._key == other._key
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        grid = "x".join(str(len(axis)) for axis in self.sections) or "1"
        return f"{len(self)} of {grid} blocks"

    def __repr__(self) -> str:
        """Tells structures apart, since JAX prints this when two do not match."""
        digest = zlib.crc32(repr(self.sections).encode() + self._key[2])
        return f"{self} of {list(self.shape)} #{digest:08x}"

    @functools.cached_property
    def _key(self) -> tuple[Sections, int, bytes]:
        return self.sections, len(self), self.coordinates.tobytes()

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.sections))

    @functools.cached_property
    def block_shapes(self) -> Integers:
        shapes = np.empty_like(self.coordinates)
        for axis, extents in enumerate(self.sections):
            shapes[:, axis] = np.array(extents, np.int64)[self.coordinates[:, axis]]
        return shapes

    @functools.cached_property
    def offsets(self) -> Integers:
        """Where each block starts, and then where the last one ends."""
        return np.concatenate([[0], self.block_shapes.prod(axis=1).cumsum()])

    @functools.cached_property
    def strides(self) -> Integers:
        """For each block, how far apart its entries lie along each axis."""
        strides = np.ones_like(self.coordinates)
        strides[:, :-1] = self.block_shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
        return strides

    @functools.cached_property
    def size(self) -> int:
        return int(self.offsets[-1])

    def stacked(self, count: int) -> "Structure":
        """The structure of a stack of such tensors: a first axis in sections of 1."""
        first = np.repeat(np.arange(count), len(self))
        rest = np.tile(self.coordinates, (count, 1))
        return Structure(((1,) * count, *self.sections), np.column_stack([first, rest]))

    def with_axis(self, extents: tuple[int, ...], sections: Any = 0) -> "Structure":
        """The structure with a new last axis, on which the blocks have `sections`."""
        last = np.broadcast_to(sections, len(self))
        return Structure(
            (*self.sections, extents), np.column_stack([self.coordinates, last])
        )


SCALAR = Structure((), np.empty((1, 0), np.int64))


def read_sections(sections: Iterable[Iterable[int]]) -> Sections:
    try:
        read = tuple(tuple(map(operator.index, axis)) for axis in sections)
    except TypeError:
        raise TypeError(
            "sections must hold a sequence of whole extents for each axis, but is "
            f"{sections!r:.200}."
        ) from None
    for axis, extents in enumerate(read):
        if min(extents, default=0) < 0:
            raise ValueError(
                f"Axis {axis} has a section of extent {min(extents)}. An extent is a "
                "size, so it cannot be negative."
            )
    return read


def read_block(block: Iterable[int], sections: Sections) -> Coordinates:
    try:
        read = tuple(map(operator.index, block))
    except TypeError:
        raise TypeError(
            f"A block's coordinates must be a sequence of integers, but are {block!r}."
        ) from None
    if len(read) != len(sections):
        raise ValueError(
            f"Block {read} has {len(read)} coordinate(s), but there are sections for "
            f"{len(sections)} axes."
        )
    for axis, (index, extents) in enumerate(zip(read, sections, strict=True)):
        if not 0 <= index < len(extents):
            raise ValueError(
                f"Block {read} is out of range on axis {axis}, which has "
                f"{len(extents)} section(s)."
            )
    return read


def of_blocks(sections: Sections, blocks: Iterable[Coordinates]) -> Structure:
    ordered = sorted(blocks)
    for block, following in itertools.pairwise(ordered):
        if block == following:
            raise ValueError(f"Block {block} is given more than once.")
    coordinates = np.array(ordered, np.int64).reshape(len(ordered), len(sections))
    return Structure(sections, coordinates)
