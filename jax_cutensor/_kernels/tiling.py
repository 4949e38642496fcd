"""One way to cut a product into tiles, and to share a tile among a block's threads."""

import dataclasses
import math
from typing import NamedTuple

from jax_cutensor._kernels.product import (
    COLUMNS,
    Product,
    Sides,
    Tile,
    run_of,
)

WARP = 32


@dataclasses.dataclass(frozen=True)
class Tiling:
    """All that is chosen. The rest of a launch follows from this and the product.

    Attributes:
      tile: each mode's extent in a tile, in the order of `Product.extents`.
      workers: how many share each side of a tile. A worker is a thread or, on tensor
        cores, a warp.
      stages: how many tiles of an operand shared memory holds.
      is_resident: whether a block keeps one tile of `b` throughout.
      is_staged: whether the result passes through shared memory, to be reordered.
      is_split: whether several blocks share each sum, and leave partial ones.
      chunks: the blocks that share a split sum, a resident tile, or else all tiles.
      shared_limit: the most shared memory that a block may use, in bytes.
    """

    tile: tuple[int, ...]
    workers: tuple[int, int, int, int]
    on_tensor_cores: bool
    threads: int
    blocks_per_processor: int
    stages: int
    is_resident: bool
    is_staged: bool
    is_split: bool
    chunks: int
    shared_limit: int


class Lanes(NamedTuple):
    """The threads of one worker, and the least that they multiply at once."""

    threads: int
    rows: int
    columns: int
    terms: int

    @classmethod
    def of(cls, product: Product, on_tensor_cores: bool) -> "Lanes":
        if on_tensor_cores:
            return cls(WARP, 16, 8, 4 if product.is_double else 8)
        return cls(1, 1, 1, 1)


def sums_per_thread(size: Sides, workers: Sides, lanes: Lanes) -> tuple[int, int]:
    """Its rows and columns. A lane has two by two of each tensor-core product."""
    each = 2 if lanes.threads > 1 else 1
    return (
        each * -(-size.rows // (workers.rows * lanes.rows)),
        each * -(-size.columns // (workers.columns * lanes.columns)),
    )


def columns_stored_at_once(
    product: Product, tile: Tile, adjacent: int, itemsize: int
) -> int:
    """How many of a thread's `adjacent` columns one store to the result can take."""
    columns = {m: tile[m] if k == COLUMNS else 1 for m, k in product.kinds.items()}
    widest = run_of(product.out, columns).access_bytes(itemsize) // itemsize
    return math.gcd(widest, adjacent)


def units_of(tiles: Sides, is_resident: bool, is_split: bool) -> tuple[int, int]:
    """The groups of blocks, and the units of work that each group's blocks share."""
    results = tiles.batch * tiles.rows * tiles.columns
    if is_split:
        return results, tiles.terms
    return (results // tiles.rows, tiles.rows) if is_resident else (1, results)
