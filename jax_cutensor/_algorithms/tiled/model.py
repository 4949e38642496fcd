"""Estimates a tiling's time.

Bandwidth and arithmetic come from the hardware. The rest describes one SM, which
changes little between GPUs, and `python -m benchmarks fit` fits it to timings.
"""

import math
from typing import NamedTuple

from jax_cutensor import _cost
from jax_cutensor._algorithms.kernels.product import (
    SECTOR_BYTES,
    TERMS,
    WARP,
    Product,
    Run,
    Sides,
    Tile,
    Widths,
    run_of,
)
from jax_cutensor._algorithms.tiled.layout import (
    OUT,
    TERM_BYTES,
    A,
    B,
    Footprint,
)
from jax_cutensor._algorithms.tiled.sharing import Lanes, Share
from jax_cutensor._algorithms.tiled.tiling import Tiling
from jax_cutensor._hardware import Hardware
from jax_cutensor._integers import ceil_div

_SUSTAINED_CLOCK = 0.909  # A busy GPU runs at this share of its peak clock.
_MOST_WARP_TF32 = 1024  # Later GPUs reach higher rates only with other instructions.
_ONE_TILE_CYCLES = 1500  # Loading, multiplying and storing the smallest of tiles.
_FLOAT64_CORE_REGISTERS = 64  # With fewer, the assembler refuses their instruction.


class Constants(NamedTuple):
    """The defaults fit large pairs on an H200, and modest ones on an H100."""

    # The rates of memory, as shares of its peak bandwidth.
    read_share: float = 1.125
    write_share: float = 0.854

    # Bytes that one processor moves in a cycle.
    cache_read_rate: float = 21.0
    cache_write_rate: float = 36.6

    # Bytes that it costs to start a run in memory, or to start it within a sector.
    read_run: float = 14.6
    write_run: float = 47.9
    unaligned_write: float = 336.0

    # These are in clock cycles, or count instructions.
    launch: float = 4600.0
    offset_latency: float = 8.83  # For each mode of a tile.
    memory_latency: float = 725.0
    step_latency: float = 434.0
    round_latency: float = 48.8
    staging_latency: float = 54.3
    block_latency: float = 672.0
    single_step_latency: float = 121.0
    second_kernel: float = 5420.0
    line_cycles: float = 0.622  # For each line of the cache that a store touches.
    request_cycles: float = 3.59  # For each of a warp's copies.

    start_instructions: float = 274.0
    offset_instructions: float = 4.57  # For each mode of a tile.
    step_instructions: float = 151.0
    store_instructions: float = 26.2

    # These multiply the times that counting operations and bytes gives.
    arithmetic_cost: float = 1.52
    shared_cost: float = 1.1
    issue_cost: float = 0.587
    ramp: float = 0.231
    serial_cost: float = 0.469
    part_sector_cost: float = 0.885
    scalar_drag: float = 0.11  # Plain multipliers slow memory as they work.

    # Memory is slower under blocks that take many tiles, and more so in few waves.
    drift: float = 0.0689
    imbalance: float = 0.0313

    overlap: float = 4.0  # The norm in which the times of different units add up.


FITTED = Constants()


class Traffic(NamedTuple):
    """What a tile moves. Each tuple is for `a`, `b` and the result."""

    size: Sides
    tiles: Sides
    bytes: tuple[int, ...]
    runs: tuple[Run, ...]
    itemsizes: tuple[int, ...]

    @classmethod
    def of(cls, product: Product, tile: Tile) -> "Traffic":
        size = batch, rows, columns, terms = product.sides(tile)
        a, b, out = itemsizes = product.itemsizes
        areas = rows * terms * a, columns * terms * b, rows * columns * out
        return cls(
            size,
            product.sides(product.counts(tile)),
            tuple([batch * area for area in areas]),
            tuple([run_of(tensor, tile) for tensor in product.tensors]),
            itemsizes,
        )

    def run_bytes(self, role: int) -> int:
        return self.runs[role].length * self.itemsizes[role]

    def sector_waste(self, role: int) -> float:
        """The bytes of the sectors that a run touches, over its own."""
        aligned = math.gcd(
            self.runs[role].alignment * self.itemsizes[role], SECTOR_BYTES
        )
        return 1 + (SECTOR_BYTES - aligned) / self.run_bytes(role)

    def access_bytes(self, role: int) -> int:
        return self.runs[role].access_bytes(self.itemsizes[role])

    def copies(self, role: int, threads: int) -> int:
        """A thread's accesses to one tile."""
        return ceil_div(self.bytes[role], self.access_bytes(role) * threads)

    def ideal_footprint(self, product: Product, tiling: Tiling) -> Footprint:
        """The footprint if no padding were needed, and no bank conflict arose."""
        a, b, out = self.bytes
        staging = out // self.itemsizes[OUT] * product.sum_bytes * tiling.workers[TERMS]
        return Footprint(
            fixed_bytes=TERM_BYTES * self.size.terms
            + tiling.is_resident * b
            + tiling.is_staged * staging,
            stage_bytes=a + (not tiling.is_resident) * b,
            a_passes=product.widths.a,
            b_passes=product.widths.b,
            store_passes=product.widths.sum,
            store_waste=self.sector_waste(OUT),
        )


def milliseconds(cycles: float, hardware: Hardware) -> float:
    return cycles / (_SUSTAINED_CLOCK * hardware.cycles_per_ms)


def _bandwidth(hardware: Hardware) -> float:
    """One processor's part of the peak, in bytes for each cycle."""
    return hardware.bytes_per_ms * milliseconds(1, hardware) / hardware.processors


def product_cycles(hardware: Hardware, widths: Widths, on_tensor_cores: bool) -> float:
    """How long one of a warp's multiplying instructions keeps a processor busy."""
    rates, lanes = hardware.rates, Lanes.of(widths, on_tensor_cores)
    if not on_tensor_cores:
        return 2 * WARP / (rates.float64 if widths.is_double else rates.float32)
    rate = (
        rates.float64_tensor if widths.is_double else min(rates.tf32, _MOST_WARP_TF32)
    )
    return 2 * lanes.rows * lanes.columns * lanes.terms / rate


def streaming_cycles(product: Product, hardware: Hardware) -> float:
    """The least that moving the tensors takes."""
    read = (product.a.bytes + product.b.bytes) / FITTED.read_share
    written = product.out.bytes / FITTED.write_share
    return (read + written) / (_bandwidth(hardware) * hardware.processors)


def least_ms(product: Product, hardware: Hardware, arithmetic_ms: float) -> float:
    """A time that few tilings beat, for tensors that may lie in the L2 cache."""
    read = (product.a.bytes + product.b.bytes) / FITTED.cache_read_rate
    cache = (read + product.out.bytes / FITTED.cache_write_rate) / hardware.processors
    missed = _cost.missed_share(product.bytes, hardware)
    memory = missed * streaming_cycles(product, hardware)
    is_split = product.out.size < hardware.processors
    waits = FITTED.launch + _ONE_TILE_CYCLES + is_split * FITTED.second_kernel
    moving_ms = milliseconds(math.hypot(cache, memory), hardware)
    # The kernels keep the multipliers half busy at best.
    return milliseconds(waits, hardware) + math.hypot(moving_ms, 2 * arithmetic_ms)


def scalar_cycles(product: Product, hardware: Hardware) -> float:
    """The least that the products take, without tensor cores."""
    warps = math.prod(product.extents.values()) * product.widths.products / WARP
    return warps * product_cycles(hardware, product.widths, False) / hardware.processors


def registers(tiling: Tiling, traffic: Traffic, share: Share, stages: int) -> int:
    """The registers to allow a thread, with which the compiler seldom spills."""
    # A copy keeps its offsets if it is to be repeated, and a store holds its data too.
    loads = sum(traffic.copies(role, tiling.threads) for role in _streamed(tiling))
    copies = loads if stages > 1 else max(0, loads - share.registers // 4)
    copies += 2 * tiling.is_staged * traffic.copies(OUT, tiling.threads)
    needed = 8 * math.ceil((1.2 * share.registers + 2.6 * copies + 24) / 8)
    is_float64_core = tiling.on_tensor_cores and share.lanes.terms == 4
    return max(needed, _FLOAT64_CORE_REGISTERS) if is_float64_core else needed


def _streamed(tiling: Tiling) -> tuple[int, ...]:
    return (A,) if tiling.is_resident else (A, B)


class _Cycles(NamedTuple):
    """The cycles for which each unit of an SM is busy, and those spent waiting."""

    cache: float = 0
    arithmetic: float = 0
    shared: float = 0
    issue: float = 0
    latency: float = 0


class Costs:
    """The cycles that a tiling's parts take, however its blocks are scheduled."""

    def __init__(
        self,
        product: Product,
        tiling: Tiling,
        traffic: Traffic,
        share: Share,
        footprint: Footprint,
        hardware: Hardware,
        constants: Constants = FITTED,
    ) -> None:
        self._fit, self._processors = constants, hardware.processors
        self._read_rate = constants.read_share * _bandwidth(hardware)
        self._write_rate = constants.write_share * _bandwidth(hardware)
        self._multiplying = share.products * product_cycles(
            hardware, product.widths, tiling.on_tensor_cores
        )
        self._tiling, self._traffic, self._share = tiling, traffic, share
        self._footprint, self._warps = footprint, tiling.threads // WARP
        self._memory = self._memory_cycles(product)
        if not tiling.is_staged:  # Writing part of a sector can cost a reading of it.
            parts = 1 - 1 / footprint.store_waste
            self._memory += (
                self._fit.part_sector_cost * parts * product.out.bytes / self._read_rate
            )
        self._missed = _cost.missed_share(product.bytes, hardware)
        self._step, self._flush, self._start = (
            self._of_step(),
            self._of_flush(),
            self._of_start(),
        )

    def _read(self, role: int) -> float:
        traffic = self._traffic
        waste = traffic.sector_waste(role) + self._fit.read_run / traffic.run_bytes(
            role
        )
        return traffic.bytes[role] * waste / self._fit.cache_read_rate

    def _of_step(self) -> _Cycles:
        """The cycles to load one tile and to take its products."""
        share, footprint, roles = self._share, self._footprint, _streamed(self._tiling)
        copies = sum(self._traffic.copies(role, self._tiling.threads) for role in roles)
        rounds = share.warps * share.rounds
        passes = share.a_loads * footprint.a_passes + share.b_loads * footprint.b_passes
        shared = rounds * (passes + 2) + footprint.stage_bytes / 128
        overhead = self._warps * (self._fit.step_instructions + 4 * copies)
        idle_schedulers = math.sqrt(max(1, 4 / share.warps))
        return _Cycles(
            cache=sum(map(self._read, roles)),
            arithmetic=self._fit.arithmetic_cost
            * rounds
            * self._multiplying
            * idle_schedulers,
            shared=self._fit.shared_cost * shared
            + self._fit.request_cycles * self._warps * copies,
            issue=self._fit.issue_cost * (rounds * share.instructions + overhead) / 4,
            latency=self._fit.step_latency + self._fit.round_latency * share.rounds,
        )

    def _of_flush(self) -> _Cycles:
        """The cycles to store one tile of the result."""
        share, footprint, traffic = self._share, self._footprint, self._traffic
        stores = share.warps * share.rows * share.columns
        passes, size = stores * footprint.store_passes, traffic.bytes[OUT]
        if not self._tiling.is_staged:
            return _Cycles(
                cache=size * footprint.store_waste / self._fit.cache_write_rate
                + self._fit.line_cycles * passes,
                shared=self._fit.shared_cost * passes,
                issue=self._fit.store_instructions * stores / 4,
            )
        copies = traffic.copies(OUT, self._tiling.threads)
        return _Cycles(
            cache=size * traffic.sector_waste(OUT) / self._fit.cache_write_rate,
            shared=self._fit.shared_cost * (passes + size / 64),
            issue=self._fit.store_instructions * (stores + self._warps * copies) / 4,
            latency=self._fit.staging_latency + 8 * (share.workers.terms - 1) * copies,
        )

    def _of_start(self) -> _Cycles:
        """The cycles for a block to find its offsets and to load its resident tile."""
        tiling, traffic = self._tiling, self._traffic
        offsets = (
            self._share.rows + self._share.columns + traffic.copies(A, tiling.threads)
        )
        if tiling.is_resident:  # An element at a time, and not several at once.
            offsets += 3 * math.ceil(
                traffic.bytes[B] / traffic.itemsizes[B] / tiling.threads
            )
        else:
            offsets += traffic.copies(B, tiling.threads)
        offsets *= sum(extent > 1 for extent in tiling.tile)
        resident = tiling.is_resident * self._read(B)
        return _Cycles(
            cache=resident,
            issue=self._warps
            * (self._fit.start_instructions + self._fit.offset_instructions * offsets)
            / 4,
            latency=resident + self._fit.offset_latency * offsets,
        )

    def cycles(self, together: int, stages: int, chunks: int) -> float:
        """The time of a launch, with `together` blocks at once on each processor."""
        tiling, traffic, processors = self._tiling, self._traffic, self._processors
        groups, units = tiling.groups_and_units(traffic.tiles)
        steps, blocks = math.prod(traffic.tiles), groups * chunks
        flushes = blocks if tiling.is_split else groups * units
        waves = math.ceil(blocks / (processors * together))
        cache, arithmetic, shared, issue, latency = [
            steps * step + flushes * flush + blocks * start
            for step, flush, start in zip(
                self._step, self._flush, self._start, strict=True
            )
        ]
        partials = tiling.is_split * 2 * flushes * traffic.bytes[OUT] / self._read_rate

        # One block's phases follow each other. Only other blocks fill the gaps.
        serial = latency + self._fit.serial_cost * (arithmetic + shared + issue)
        if stages == 1:
            serial += blocks * self._fit.single_step_latency
            drift = 0.0
        else:
            is_blocking = any(traffic.access_bytes(r) < 4 for r in _streamed(tiling))
            serial = max(
                serial, steps * self._fit.memory_latency / (is_blocking or stages - 1)
            )
            serial += blocks * self._fit.block_latency
            drift = (not tiling.is_split) * (
                self._fit.drift + self._fit.imbalance / math.sqrt(waves)
            )

        # Some blocks have a unit more than others, and the last wave may not be full.
        uneven = math.ceil(units / chunks) * chunks / units
        crowding = uneven * math.ceil(blocks / processors) * processors / blocks
        drag = (not tiling.on_tensor_cores) * self._fit.scalar_drag * arithmetic
        times = (
            (self._memory * (1 + drift) + partials + drag) * self._missed,
            cache,
            crowding * arithmetic,
            crowding * shared,
            crowding * issue,
            uneven * serial * waves * processors / blocks,
        )
        total: float = sum([time**self._fit.overlap for time in times]) ** (
            1 / self._fit.overlap
        )
        # The first loads and the last stores have nothing to overlap with.
        ramp = (
            together
            * (self._footprint.stage_bytes + traffic.bytes[OUT])
            / self._read_rate
        )
        launches = self._fit.launch + tiling.is_split * self._fit.second_kernel
        return total / processors + self._fit.ramp * ramp + launches

    def _memory_cycles(self, product: Product) -> float:
        """The cycles to move each tensor once. Later reads should hit the cache."""
        fit, traffic = self._fit, self._traffic
        write_run = fit.write_run + fit.unaligned_write * (
            traffic.sector_waste(OUT) > 1
        )
        read = sum(
            product.tensors[role].bytes * (1 + fit.read_run / traffic.run_bytes(role))
            for role in (A, B)
        )
        written = product.out.bytes * (1 + write_run / traffic.run_bytes(OUT))
        return read / self._read_rate + written / self._write_rate
