"""Finds good tilings, by growing a tile one mode at a time under the cost model."""

import collections
import functools
import math
from collections.abc import Iterator

from jax_cutensor._kernels import model
from jax_cutensor._kernels.product import TERMS, Product

_BEAM = 4
_LONGEST_SIDE = 4096
_MOST_OVERLAP = 1.1
_MOST_TILES = 2**31 - 1


@functools.lru_cache(maxsize=1024)
def _ladder(extent: int) -> tuple[int, ...]:
    """A tile's likely extents along one mode: those that waste little of it."""
    rungs = {extent} if extent <= _LONGEST_SIDE else set()
    for power in range(1, _LONGEST_SIDE.bit_length()):
        most = 1 << power
        if most >= extent:
            break
        options = range(most, most // 2, -1)
        divisors = [n for n in options if extent % n == 0]
        rungs.update(divisors[:1], [n for n in divisors if n % 8 == 0][:1])
        balanced = -(-extent // -(-extent // most))
        for rung in (most, balanced + balanced % 2):
            if -(-extent // rung) * rung <= _MOST_OVERLAP * extent:
                rungs.add(rung)
                break
    return tuple(sorted(rungs))


def _larger_tiles(product: Product, tile: dict[str, int]) -> Iterator[dict[str, int]]:
    """Only a tensor's innermost unfinished mode of some kind is worth growing."""
    frontier: dict[tuple[int, int], str] = {}
    for role, tensor in enumerate(product.tensors):
        for mode in reversed(tensor.modes):
            if tile[mode] < product.extents[mode]:
                frontier.setdefault((role, product.kinds[mode]), mode)
    for mode in dict.fromkeys(frontier.values()):
        rungs = [rung for rung in _ladder(product.extents[mode]) if rung > tile[mode]]
        for rung in rungs:
            if rung <= 2 * tile[mode] or rung in (rungs[0], product.extents[mode]):
                yield {**tile, mode: rung}


@functools.lru_cache(maxsize=256)
def tilings(
    product: Product, engine: model.Engine, limits: model.Limits
) -> tuple[model.Estimate, ...]:
    """The best way to run each tile that was visited, from the fastest."""
    start = dict.fromkeys(product.extents, 1)
    seen = {tuple(start.values())}
    # Tiles compete only with those of about their volume. Those that hold a whole sum
    # compete apart, because that pays only once they are large.
    levels: dict[tuple[int, bool], list[model.Estimate]] = collections.defaultdict(list)
    found = []

    def visit(tile: dict[str, int]) -> None:
        ways = model.estimates(product, tile, engine, limits)
        if best := min(ways, key=lambda way: way.cycles, default=None):
            tiles = product.sides(product.counts(tile))
            volume = math.prod(tile.values())
            levels[volume.bit_length(), tiles[TERMS] == 1].append(best)
            if math.prod(tiles) <= _MOST_TILES:
                found.append(best)

    visit(start)
    while levels:
        level = sorted(levels.pop(min(levels)), key=lambda way: way.cycles)
        for way in level[:_BEAM]:
            tile = dict(zip(product.extents, way.tiling.tile, strict=True))
            for larger in _larger_tiles(product, tile):
                if (key := tuple(larger.values())) not in seen:
                    seen.add(key)
                    visit(larger)
    return tuple(sorted(found, key=lambda way: way.cycles))
