"""Pads a tile in shared memory, so that the lanes of a warp fall in different banks."""

import collections
from collections.abc import Mapping, Sequence

from jax_cutensor._kernels.product import Tile

_BANKS, _BANK_BYTES = 32, 4
_LINE_BYTES = _BANKS * _BANK_BYTES
_MOST_GROWTH = 1.5

# For each lane of a warp, the index of each mode in the element that it accesses.
Access = Sequence[Mapping[str, int]]


def passes(addresses: Sequence[int], itemsize: int) -> int:
    """The cycles that shared memory takes to serve one access by each lane."""
    width = max(itemsize, _BANK_BYTES)
    lanes = _LINE_BYTES // width
    total = 0
    for start in range(0, len(addresses), lanes):
        items = {address // width for address in addresses[start : start + lanes]}
        total += max(collections.Counter(item % lanes for item in items).values())
    return total


def padded_strides(
    modes: str, tile: Tile, itemsize: int, grain: int, access: Access
) -> tuple[dict[str, int], int]:
    """Strides that keep the order of `modes`, and the tile's size, all in bytes.

    Args:
      grain: the bytes that one copy moves, and that must stay together and aligned.
    """
    inner_first = [mode for mode in reversed(modes) if tile[mode] > 1]
    strides: dict[str, int] = {}
    addresses = [0] * len(access)
    size = unpadded = itemsize
    for position, mode in enumerate(inner_first):
        indices = [lane.get(mode, 0) for lane in access]
        if any(indices) and size % grain == 0:
            # Lanes that differ in an outer mode have their turn with that mode.
            outer = inner_first[position + 1 :]
            counts = [not any(lane.get(m) for m in outer) for lane in access]
            most = min(size + _LINE_BYTES - 1, int(_MOST_GROWTH * unpadded))
            costs = {
                stride: passes(
                    [
                        (address + index * stride) * counted
                        for address, index, counted in zip(
                            addresses, indices, counts, strict=True
                        )
                    ],
                    itemsize,
                )
                for stride in range(size, max(size, most) + 1, grain)
            }
            size = min(costs, key=costs.__getitem__)
        strides[mode] = size
        addresses = [a + i * size for a, i in zip(addresses, indices, strict=True)]
        size *= tile[mode]
        unpadded *= tile[mode]
    return strides, size
