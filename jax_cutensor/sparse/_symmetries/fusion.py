"""Numbers the states of several legs as those of one, charge by charge.

Fusing some legs into rows and the others into columns makes a symmetric tensor a
block-diagonal matrix. A *sector* is one of its blocks, and is named by its rows'
charge.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cutensor.sparse._blocks import matching, programs
from jax_cutensor.sparse._blocks.moves import Moves, Places
from jax_cutensor.sparse._blocks.structure import Integers, Structure
from jax_cutensor.sparse._symmetries import fermions
from jax_cutensor.sparse._symmetries.charges import Charge
from jax_cutensor.sparse._symmetries.legs import (
    Leg,
    Symmetry,
    allowed_structure,
    group_of,
    made_leg,
)


def _charges(
    legs: Sequence[Leg], coordinates: Integers, like: Leg
) -> tuple[list[Charge], Integers]:
    """The signed sums of some sections, in order, and the place of each among those."""
    group = group_of(like)
    sums = np.zeros((len(coordinates), len(group.moduli)), np.int64)
    for leg, sections in zip(legs, coordinates.T, strict=True):
        sums += leg.sign * group.array(leg.charges)[sections]
    distinct, places = group.distinct(sums)
    return group.charges(distinct), places


def _numbered(
    sectors: Integers, coordinates: Integers, shapes: Integers
) -> tuple[Places, Integers]:
    """Where each box of states lies among those of its sector, and the sectors' sizes.

    States keep their dense order, by which the dense functions fix phases and
    triangles. A box is then strided, as each index has equally many ways of being
    completed.
    """
    rows = np.concatenate([sectors[:, None], coordinates], axis=1)
    _, first, boxes = np.unique(matching.row_keys(rows), True, True)
    rows, shapes = rows[first], shapes[first]
    # A *run* is the boxes that agree in their sector and in their first few sections.
    is_new = np.ones_like(rows, bool)
    is_new[1:] = np.logical_or.accumulate(rows[1:] != rows[:-1], axis=1)
    heads = np.maximum.accumulate(is_new * np.arange(len(rows))[:, None])
    states = np.ones_like(rows)  # Of each box, from each axis on.
    states[:, :-1] = shapes[:, ::-1].cumprod(axis=1)[:, ::-1]
    before, levels = states.cumsum(axis=0) - states, np.arange(rows.shape[1])
    in_run = np.zeros_like(rows)
    np.add.at(in_run, (heads, levels), states)
    starts = before[heads[:, 1:], levels[:-1]] - before[heads[:, :-1], levels[:-1]]
    strides = in_run[heads[:, 1:], levels[1:]]
    return Places(starts.sum(axis=1)[boxes], strides[boxes]), in_run[is_new[:, 0], 0]


class Spot(NamedTuple):
    """Where a sector's matrix lies in a flat array."""

    charge: Charge
    start: int
    down: int
    across: int


@dataclasses.dataclass(frozen=True, eq=False)
class Sectors:
    """A tensor's sectors that are not empty, and where its blocks lie in them.

    Attributes:
      shapes: by the sectors' charges, which ascend.
      blocks: the tensor's blocks that are not empty, with the rows' axes first.
      numbers: the sector of each of those.
    """

    shapes: dict[Charge, tuple[int, int]]
    extents: Integers
    blocks: Places
    numbers: Integers
    rows: Places
    columns: Places
    negated: Any

    @functools.cached_property
    def sizes(self) -> dict[Charge, int]:
        """The number of values that each sector has, which is its shorter side."""
        return {charge: min(shape) for charge, shape in self.shapes.items()}


@functools.lru_cache(maxsize=programs.CAPACITY)
def sectors(
    symmetry: Symmetry,
    rows: tuple[int, ...],
    columns: tuple[int, ...],
    is_square: bool = False,
) -> Sectors:
    """If `is_square`, the matrix is the map that contracting the columns applies."""
    structure, legs = allowed_structure(symmetry), symmetry.legs
    kept = np.flatnonzero(structure.block_shapes.all(axis=1))
    coordinates, extents = structure.coordinates[kept], structure.block_shapes[kept]
    charges, numbers = _charges([legs[a] for a in rows], coordinates[:, rows], legs[0])
    (down, heights), (across, widths) = (
        _numbered(numbers, coordinates[:, axes], extents[:, axes])
        for axes in (rows, columns)
    )
    shapes = zip(heights.tolist(), widths.tolist(), strict=True)
    # A map's columns meet a state from the last one back, and a ket then comes first.
    order = rows + columns[:: -1 if is_square else 1]
    kets = [axis for axis in columns if is_square and legs[axis].sign == 1]
    odd = fermions.parities(legs, coordinates)
    return Sectors(
        dict(zip(charges, shapes, strict=True)),
        extents[:, rows + columns],
        Places.of(structure, kept).along(rows + columns),
        numbers,
        down,
        across,
        fermions.reordering(odd, order) ^ fermions.twisting(odd, kets),
    )


@functools.lru_cache(maxsize=2 * programs.CAPACITY)
def to_matrices(whole: Sectors, spots: tuple[Spot, ...]) -> Moves:
    """The moves from a tensor's data to those of its sectors that have a spot."""
    given = {charge: place for charge, *place in spots}
    places = np.array([given.get(q, (-1, 0, 0)) for q in whole.shapes], np.int64)
    start, down, across = places.reshape(-1, 3)[whole.numbers].T
    rows, columns = whole.rows, whole.columns
    target = Places(
        start + down * rows.starts + across * columns.starts,
        np.concatenate(
            [down[:, None] * rows.strides, across[:, None] * columns.strides], axis=1
        ),
    )
    extents = whole.extents * (start >= 0)[:, None]
    return Moves.of(extents, whole.blocks, target, whole.negated)


class _Fused(NamedTuple):
    """A leg of sign 1, and the section and place in it of each box of its parts."""

    leg: Leg
    sections: Integers
    places: Places


@functools.lru_cache(maxsize=64)
def _fused(parts: tuple[Leg, ...]) -> _Fused:
    grid = tuple(len(leg.charges) for leg in parts)
    every = np.indices(grid).reshape(len(grid), -1).T
    boxes = Structure(tuple(leg.extents for leg in parts), every)
    charges, sections = _charges(parts, every, parts[0])
    places, extents = _numbered(sections, every, boxes.block_shapes)
    leg = made_leg(group_of(parts[0]), charges, extents.tolist(), 1, parts)
    return _Fused(leg, sections, places)


@functools.lru_cache(maxsize=programs.CAPACITY)
def fusing(symmetry: Symmetry, axes: tuple[int, ...]) -> tuple[Symmetry, Moves]:
    """The symmetry with these axes as one, and the moves that lead to its data."""
    structure, legs = allowed_structure(symmetry), symmetry.legs
    others = [axis for axis in range(len(legs)) if axis not in axes]
    place, is_ket = sum(axis < axes[0] for axis in others), legs[axes[0]].sign == 1
    fused = _fused(tuple(legs[a] if is_ket else legs[a].dual() for a in axes))
    new_legs = [legs[axis] for axis in others]
    new_legs.insert(place, fused.leg if is_ket else fused.leg.dual())
    result = Symmetry(tuple(new_legs), symmetry.total)

    coordinates, grid = structure.coordinates, [len(legs[a].charges) for a in axes]
    boxes = np.ravel_multi_index(tuple(coordinates[:, axes].T), grid)
    found = np.insert(coordinates[:, others], place, fused.sections[boxes], axis=1)
    wider = allowed_structure(result)
    starts, strides = Places.of(wider, matching.join(found, wider.coordinates)[1])
    step = strides[:, place]
    within = step[:, None] * fused.places.strides[boxes]
    target = Places(
        starts + step * fused.places.starts[boxes],
        np.concatenate([strides[:, :place], within, strides[:, place + 1 :]], axis=1),
    )

    # A fused bra must give 1 with its ket, as the parts would. So it has them in the
    # opposite order, and a sign for each odd part that is itself a ket.
    odd = fermions.parities(legs, coordinates)
    order = [*others[:place], *axes, *others[place:]]
    signed = [*others[:place], *axes[:: 1 if is_ket else -1], *others[place:]]
    kets = [] if is_ket else [axis for axis in axes if legs[axis].sign == 1]
    negated = fermions.reordering(odd, signed) ^ fermions.twisting(odd, kets)
    source = Places.of(structure).along(order)
    return result, Moves.of(structure.block_shapes[:, order], source, target, negated)
