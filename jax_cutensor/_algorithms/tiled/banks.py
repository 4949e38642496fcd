"""Pads a tile in shared memory, so that the lanes of a warp fall in different banks."""

import collections
import math
from collections.abc import Mapping, Sequence

from jax_cutensor._algorithms.kernels.product import Tile

_BANKS, _BANK_BYTES = 32, 4
_LINE_BYTES = _BANKS * _BANK_BYTES

# For each lane of a warp, the index of each mode in the element that it accesses.
Access = Sequence[Mapping[str, int]]


def passes(addresses: Mapping[int, int], itemsize: int) -> int:
    """The cycles that shared memory takes to serve these lanes' addresses."""
    width = max(itemsize, _BANK_BYTES)
    together = _LINE_BYTES // width  # Lanes that are served at once, at best.
    items = {
        (lane // together, address // width) for lane, address in addresses.items()
    }
    banks = collections.Counter((group, item % together) for group, item in items)
    worst = {group: count for (group, _), count in reversed(banks.most_common())}
    # Lanes that read few words between them are served two groups at once.
    is_broadcast = width > _BANK_BYTES and len({i for _, i in items}) <= together
    return max(1, sum(worst.values()) >> is_broadcast)


def padded_strides(
    modes: str, tile: Tile, itemsize: int, grain: int, padding: float, access: Access
) -> tuple[dict[str, int], int]:
    """Strides that keep the order of `modes`, and the tile's size, all in bytes.

    Args:
      grain: the bytes that one copy moves, and that must stay together and aligned.
      padding: the most by which the tile may grow, as a fraction of its size.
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
            lanes = [i for i, at in enumerate(access) if not any(map(at.get, outer))]
            most = min(size + _LINE_BYTES - 1, int((1 + padding) * unpadded))
            fewest = math.inf
            for stride in range(size, max(size, most) + 1, grain):
                tried = {i: addresses[i] + indices[i] * stride for i in lanes}
                if (cost := passes(tried, itemsize)) < fewest:
                    fewest, size = cost, stride
                if fewest <= max(1, itemsize // _BANK_BYTES) * len(lanes) / len(access):
                    break
        strides[mode] = size
        addresses = [a + i * size for a, i in zip(addresses, indices, strict=True)]
        size *= tile[mode]
        unpadded *= tile[mode]
    return strides, size
