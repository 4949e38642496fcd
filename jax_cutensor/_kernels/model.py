"""Completes a tile to a tiling, and estimates its time in one processor's cycles.

The rates are a Hopper GPU's, fitted to measurements. Only their ratios matter.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_cutensor._kernels import geometry
from jax_cutensor._kernels.launch import TERM_BYTES
from jax_cutensor._kernels.product import (
    BATCH,
    COLUMNS,
    ROWS,
    Product,
    Run,
    Sides,
    Tile,
    run_of,
)
from jax_cutensor._kernels.tiling import (
    WARP,
    Lanes,
    Tiling,
    columns_stored_at_once,
    sums_per_thread,
    units_of,
)

MEMORY_BYTES_PER_CYCLE = 17.5
_CACHE_BYTES_PER_CYCLE = 28.0
_SHARED_BYTES_PER_CYCLE = 128
_SECTOR_BYTES = 32
_RUN_OVERHEAD_BYTES = 16.0  # What starting a run in memory costs.
_LATENCY = 1100.0
_STEP_LATENCY = 250.0
_STEP_INSTRUCTIONS = 60.0
_BLOCK_LATENCY = 3000.0
_SECOND_KERNEL = 5000.0
_OVERLAP = 3.0  # The norm in which the times of different units add up.

_REGISTERS = 65536
_MOST_REGISTERS = 255
_MOST_THREADS = 1024
_MOST_SUM_REGISTERS = 128
_RESERVED_SHARED_BYTES = 3072  # The walk's origins, and what the driver keeps.
_LONGEST_FLOAT32_SUM = 2048  # Additions in series, beyond which rounding adds up.
_STEPS_PER_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a launch may use.

    Attributes:
      shared_bytes: of one processor.
    """

    processors: int
    shared_bytes: int
    workspace_bytes: int | None


class Engine(NamedTuple):
    on_tensor_cores: bool
    threads: int


class Estimate(NamedTuple):
    cycles: float
    tiling: Tiling


class _Numbers(NamedTuple):
    """The sizes of a product's numbers, in words of four bytes."""

    a: int
    b: int
    sum: int
    products: int  # Real ones, for each term.
    is_double: bool


class _Sharing(NamedTuple):
    """Workers for a tile, and the cycles for which its products occupy each unit."""

    workers: Sides
    rows: int
    columns: int
    registers: int
    arithmetic: float
    shared: float
    issue: float


def _norm(*times: float) -> float:
    return float(sum([time**_OVERLAP for time in times]) ** (1 / _OVERLAP))


@functools.lru_cache(maxsize=64)
def _numbers(product: Product) -> _Numbers:
    a, b, out = product.tensors
    return _Numbers(
        max(1, a.dtype.itemsize // 4),
        max(1, b.dtype.itemsize // 4),
        product.sum_bytes // 4,
        1 << min(a.is_complex + b.is_complex, 1 + out.is_complex),
        product.is_double,
    )


def _ways_to_share(size: Sides, lanes: Lanes, threads: int) -> Iterator[Sides]:
    def counts(needed: int, available: int) -> set[int]:
        most = min(needed, available)
        return {most, *(1 << i for i in range(most.bit_length()))} - {0}

    available = threads // lanes.threads // size.batch
    for columns in counts(-(-size.columns // lanes.columns), available):
        for rows in counts(-(-size.rows // lanes.rows), available // columns):
            slices = min(available // (rows * columns), size.terms // lanes.terms)
            yield Sides(size.batch, rows, columns, 1)
            if slices > 1:
                yield Sides(size.batch, rows, columns, slices)


@functools.lru_cache(maxsize=1 << 14)
def _share(
    size: Sides, lanes: Lanes, threads: int, numbers: _Numbers, long_sum: bool
) -> _Sharing | None:
    """The best way to share a tile, if its sums fit in registers."""
    best, least = None, math.inf
    for workers in _ways_to_share(size, lanes, threads):
        rows, columns = sums_per_thread(size, workers, lanes)
        sums = rows * columns * numbers.sum
        if sums > _MOST_SUM_REGISTERS:
            continue
        warps = -(-math.prod(workers) * lanes.threads // WARP)
        rounds = warps * -(-size.terms // (workers.terms * lanes.terms))
        products = rows * columns * numbers.products
        if lanes.threads > 1:
            a_loads, b_loads = rows * lanes.terms // 4, columns * lanes.terms // 8
            words = shared = a_loads * numbers.a + b_loads * numbers.b
            products //= 4
            arithmetic = products * (4.0 if numbers.is_double else 2.0)
            issue = products + 2 * (a_loads + b_loads) + (not numbers.is_double) * words
        else:
            words = shared = rows * numbers.a + columns * numbers.b
            if workers.rows >= WARP:  # A warp's lanes then read the same column.
                shared -= columns * (numbers.b // 2)
            arithmetic = products / (2 if numbers.is_double else 4)
            issue = products + 2 * (rows + columns)
        # A processor has four schedulers, and a warp can use only one.
        busy = rounds * max(1, 4 / warps) ** 0.5
        sharing = _Sharing(
            workers,
            rows,
            columns,
            sums + words + 2 * (rows + columns),
            busy * arithmetic,
            rounds * (shared + 2),
            busy * (issue + 8) / 4,
        )
        cost = _norm(*sharing[-3:]) + (not long_sum) * (workers.terms > 1) * (
            4 * warps * sums + 8 * workers.terms
        )
        cost *= 1 + sums / 256
        if cost < least:
            best, least = sharing, cost
    return best


def _waste(run: Run, itemsize: int) -> float:
    """The time to move a tensor in such runs, over the time to move it in one."""
    is_aligned = run.alignment * itemsize % _SECTOR_BYTES == 0
    overhead = _RUN_OVERHEAD_BYTES + (not is_aligned) * (_SECTOR_BYTES - itemsize)
    return 1 + overhead / (run.length * itemsize)


def _stored_together(
    product: Product, tile: Tile, sharing: _Sharing, engine: Engine, itemsize: int
) -> int:
    """The contiguous bytes that a warp writes straight from its registers."""
    adjacent = 2 if engine.on_tensor_cores else sharing.columns
    at_once = columns_stored_at_once(product, tile, adjacent, itemsize)
    if engine.on_tensor_cores:
        reach = {BATCH: 1, ROWS: 8, COLUMNS: 8 if at_once == 2 else 1}
    else:
        reach, lanes = {}, WARP
        for mode in reversed(product.out.modes):
            if (kind := product.kinds[mode]) not in reach:
                reach[kind] = min(lanes, sharing.workers[kind])
                lanes //= reach[kind]
        reach[COLUMNS] = reach.get(COLUMNS, 1) * at_once
    together = itemsize
    for mode in reversed(product.out.modes):
        kind = product.kinds[mode]
        taken = min(tile[mode], reach[kind])
        together *= taken
        if taken < product.extents[mode]:
            break
        reach[kind] //= taken
    return together


def estimates(
    product: Product, tile: Tile, engine: Engine, limits: Limits
) -> Iterator[Estimate]:
    """The ways to run with this tile that fit the limits."""
    size, tiles = product.sides(tile), product.sides(product.counts(tile))
    lanes = Lanes.of(product, engine.on_tensor_cores)
    sharing = _share(size, lanes, engine.threads, _numbers(product), tiles.terms > 3)
    if (
        sharing is None
        or len(product.ragged_terms(tile)) > 1
        or sum(extent > 1 for extent in tile.values()) > geometry.MOST_TILED_MODES
    ):
        return
    results = tiles.batch * tiles.rows * tiles.columns
    steps = results * tiles.terms
    is_sliced = sharing.workers.terms > 1
    is_resident = tiles.terms == 1 and tiles.rows >= 4

    series = tiles.terms * size.terms // (sharing.workers.terms * lanes.terms)
    fewest_splits = 1 if product.is_double else -(-series // _LONGEST_FLOAT32_SUM)
    fewest_splits = min(fewest_splits, tiles.terms)
    most_splits = tiles.terms
    if limits.workspace_bytes is not None:
        room = limits.workspace_bytes // (product.out.size * product.sum_bytes)
        most_splits = min(most_splits, max(room, 1))
    if fewest_splits > most_splits:
        return
    is_split = fewest_splits > 1 or (most_splits > 1 and results < limits.processors)
    groups, units = units_of(tiles, is_resident, is_split)

    a, b, out = product.tensors
    stored = product.sum_bytes if is_split else out.dtype.itemsize
    itemsizes = a.dtype.itemsize, b.dtype.itemsize, stored
    a_bytes = size.batch * size.rows * size.terms * itemsizes[0]
    b_bytes = size.batch * size.columns * size.terms * itemsizes[1]
    out_bytes = size.batch * size.rows * size.columns * stored
    runs = [run_of(tensor, tile) for tensor in product.tensors]
    wastes = list(map(_waste, runs, itemsizes))
    accesses = list(map(Run.access_bytes, runs, itemsizes))
    if is_sliced:
        accesses[2] = stored
    copies = [
        -(-total // (access * engine.threads))
        for total, access in zip((a_bytes, b_bytes, out_bytes), accesses, strict=True)
    ]
    loads = copies[0] + (not is_resident) * copies[1]
    stage_bytes = a_bytes + (not is_resident) * b_bytes
    warps = engine.threads // WARP
    stores = sharing.rows * sharing.columns

    # Overlapping tiles and second readings come from the cache.
    memory = (
        sum(
            tensor.bytes * waste
            for tensor, waste in zip(product.tensors, wastes, strict=True)
        )
        / MEMORY_BYTES_PER_CYCLE
    )

    for is_staged in (True,) if is_sliced else (False, True):
        registers = sharing.registers + 2 * (loads + is_staged * copies[2]) + 32
        if registers > _MOST_REGISTERS:
            continue
        fixed_bytes = TERM_BYTES * size.terms + is_resident * b_bytes + 256
        if is_sliced:
            slice_bytes = (out_bytes // stored + 1) * product.sum_bytes
            fixed_bytes += sharing.workers.terms * slice_bytes
        elif is_staged:
            fixed_bytes += out_bytes
        if is_staged:
            store_waste = wastes[2]
            flush_shared = warps * stores * product.sum_bytes / 4 + out_bytes / 128
            flush_issue = warps * (3 * stores + 5 * copies[2]) / 4
            flush_latency = _STEP_LATENCY + 8 * sharing.workers.terms * copies[2]
        else:
            together = _stored_together(product, tile, sharing, engine, stored)
            store_waste = max(wastes[2], _SECTOR_BYTES / together + 0.25)
            flush_shared = out_bytes / min(128, 2 * together)
            flush_issue = warps * 4 * stores / 4
            flush_latency = 0

        for stages in (2, 3, 4):
            needed = fixed_bytes + stages * (stage_bytes + 16)
            if needed + _RESERVED_SHARED_BYTES > limits.shared_bytes:
                break
            together_blocks = min(
                max(
                    1, limits.shared_bytes // int(1.1 * needed + _RESERVED_SHARED_BYTES)
                ),
                _REGISTERS // (engine.threads * registers),
                _MOST_THREADS // engine.threads,
            )
            slots = limits.processors * together_blocks
            waves = 1
            if not is_split and not (is_resident and b_bytes > 2 * a_bytes):
                waves = min(8, max(1, steps // (slots * _STEPS_PER_BLOCK)))
            if groups > slots // 8:  # One wave would leave many slots empty.
                waves = max(waves, 4)
            chunks = min(units, max(1, slots * waves // groups))
            if is_split:
                chunks = min(max(chunks, fewest_splits), most_splits)
            blocks = groups * chunks
            flushes = blocks if is_split else results
            loaded = steps * a_bytes * wastes[0] + b_bytes * wastes[1] * (
                blocks if is_resident else steps
            )
            partials = is_split * 2 * flushes * out_bytes
            cache = loaded + flushes * out_bytes * store_waste + partials
            shared = (
                steps * (sharing.shared + max(stage_bytes / 128, loads * warps))
                + flushes * flush_shared
            )
            issue = steps * (
                sharing.issue + warps * (_STEP_INSTRUCTIONS + 4 * loads) / 4
            )
            issue += flushes * flush_issue
            arithmetic = steps * sharing.arithmetic
            # One block's phases follow each other. Only other blocks fill the gaps.
            serial = (
                steps * _STEP_LATENCY
                + flushes * flush_latency
                + blocks * _BLOCK_LATENCY
                + arithmetic
                + (shared + issue) / 2
            )
            waiting = steps * _LATENCY / (stages - 1 if min(accesses[:2]) > 2 else 1)
            active = min(1.0, blocks / slots) * together_blocks
            busy = min(1.0, blocks / limits.processors)
            cycles = _norm(
                max(
                    memory + partials / MEMORY_BYTES_PER_CYCLE,
                    cache / _CACHE_BYTES_PER_CYCLE,
                ),
                arithmetic / busy,
                shared / busy,
                issue / busy,
                max(serial, waiting) / active,
            )
            yield Estimate(
                cycles / limits.processors + is_split * _SECOND_KERNEL,
                Tiling(
                    tile=tuple(tile.values()),
                    workers=tuple(sharing.workers),  # type: ignore[arg-type]
                    on_tensor_cores=engine.on_tensor_cores,
                    threads=engine.threads,
                    blocks_per_processor=together_blocks,
                    stages=stages,
                    is_resident=is_resident,
                    is_staged=is_staged,
                    is_split=is_split,
                    chunks=chunks,
                    shared_limit=limits.shared_bytes - _RESERVED_SHARED_BYTES,
                ),
            )
