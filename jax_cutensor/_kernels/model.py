"""Estimates a tiling's time.

The rates are an H200's, fitted to several thousand timings. Only their ratios matter.
"""

import math
from typing import NamedTuple

from jax_cutensor._kernels.layout import SECTOR_BYTES, TERM_BYTES, Footprint
from jax_cutensor._kernels.product import Product, Run, Sides, Tile, Widths, run_of
from jax_cutensor._kernels.sharing import WARP, Share
from jax_cutensor._kernels.tiling import Tiling

_NOMINAL_CYCLES_PER_MS = 132 * 1_800_000  # Of all the processors together.

# Bytes that one processor moves in a cycle.
_READ_RATE = 20.6
_WRITE_RATE = 16.4
_CACHE_READ_RATE = 27.0
_CACHE_WRITE_RATE = 37.1

# Bytes that it costs to start a run in memory, or to start it within a sector.
_READ_RUN = 18.0
_WRITE_RUN = 23.0
_UNALIGNED_WRITE = 280.0

# Cycles.
_MEMORY_LATENCY = 1500.0
_STEP_LATENCY = 590.0
_ROUND_LATENCY = 69.0
_STAGING_LATENCY = 290.0
_BLOCK_LATENCY = 4300.0
_LINE_COST = 0.46  # For each line of the cache that a store touches.
_REQUEST_COST = 3.5
_RUN_COST = 0.11
_SECOND_KERNEL = 2700.0

_STEP_INSTRUCTIONS = 93.0
_STORE_INSTRUCTIONS = 14.0
_ARITHMETIC_COST = 1.2
_SHARED_COST = 0.67
_ISSUE_COST = 0.63
_SERIAL_COST = 0.5
_RAMP_COST = 1.0
_IMBALANCE = 0.032  # Processors differ in speed, which only many waves even out.
_OVERLAP = 3.2  # The norm in which the times of different units add up.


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

    def copies(self, role: int, threads: int) -> int:
        """A thread's accesses to one tile."""
        access = self.runs[role].access_bytes(self.itemsizes[role])
        return -(-self.bytes[role] // (access * threads))

    def ideal_footprint(self, product: Product, tiling: Tiling) -> Footprint:
        """As if no padding were needed, and no two lanes met in a bank."""
        a, b, out = self.bytes
        staging = out // self.itemsizes[2] * product.sum_bytes * tiling.workers[3]
        return Footprint(
            fixed_bytes=TERM_BYTES * self.size.terms
            + tiling.is_resident * b
            + tiling.is_staged * staging,
            stage_bytes=a + (not tiling.is_resident) * b,
            a_passes=product.widths.a,
            b_passes=product.widths.b,
            store_passes=product.widths.sum,
            store_waste=self.sector_waste(2),
        )


def nominal_ms(cycles: float, processors: int) -> float:
    return cycles * processors / _NOMINAL_CYCLES_PER_MS


def scalar_cycles(terms: int, widths: Widths) -> float:
    """The least that one processor takes for that many, without tensor cores."""
    return terms * widths.products / (64 if widths.is_double else 128)


def registers(tiling: Tiling, traffic: Traffic, share: Share) -> int:
    """A bound on a thread's, under which the compiler seldom spills."""
    copies = traffic.copies(0, tiling.threads)
    copies += (not tiling.is_resident) * traffic.copies(1, tiling.threads)
    copies += 2 * tiling.is_staged * traffic.copies(2, tiling.threads)
    return 8 * math.ceil((1.2 * share.registers + 2.6 * copies + 24) / 8)


class Costs:
    """The cycles that a tiling takes on each unit, however its blocks are scheduled."""

    def __init__(
        self,
        product: Product,
        tiling: Tiling,
        traffic: Traffic,
        share: Share,
        footprint: Footprint,
    ) -> None:
        self._product, self._tiling, self._traffic = product, tiling, traffic
        self._groups, self._units = tiling.groups_and_units(traffic.tiles)
        self._steps = math.prod(traffic.tiles)
        self._stage_bytes = footprint.stage_bytes
        a_bytes, b_bytes, out_bytes = traffic.bytes
        warps = tiling.threads // WARP

        wastes = [traffic.sector_waste(role) for role in range(3)]
        a_run, b_run, out_run = map(traffic.run_bytes, range(3))
        write_run = _WRITE_RUN + _UNALIGNED_WRITE * (wastes[2] > 1)
        self._memory = (
            product.a.bytes * (1 + _READ_RUN / a_run) / _READ_RATE
            + product.b.bytes * (1 + _READ_RUN / b_run) / _READ_RATE
            + product.out.bytes * (1 + write_run / out_run) / _WRITE_RATE
        )

        # For one step, or for one flush of its sums.
        self._a_read = a_bytes * (wastes[0] + _READ_RUN / a_run) / _CACHE_READ_RATE
        self._b_read = b_bytes * (wastes[1] + _READ_RUN / b_run) / _CACHE_READ_RATE
        store_waste = wastes[2] if tiling.is_staged else footprint.store_waste
        self._write = out_bytes * store_waste / _CACHE_WRITE_RATE
        if not tiling.is_staged:
            self._write += (
                _LINE_COST
                * share.warps
                * share.rows
                * share.columns
                * footprint.store_passes
            )
        loads = traffic.copies(0, tiling.threads)
        loads += (not tiling.is_resident) * traffic.copies(1, tiling.threads)
        rounds = share.warps * share.rounds
        passes = share.a_loads * footprint.a_passes + share.b_loads * footprint.b_passes
        self._arithmetic = _ARITHMETIC_COST * rounds * share.arithmetic
        self._arithmetic *= max(1, 4 / share.warps) ** 0.5
        self._shared = _SHARED_COST * (rounds * (passes + 2) + self._stage_bytes / 128)
        for role in range(2 - tiling.is_resident):
            requests = warps * traffic.copies(role, tiling.threads)
            runs = traffic.bytes[role] / traffic.run_bytes(role)
            self._shared += _REQUEST_COST * requests + _RUN_COST * runs
        self._issue = (
            _ISSUE_COST
            * (rounds * share.instructions + warps * (_STEP_INSTRUCTIONS + 4 * loads))
            / 4
        )
        self._latency = _STEP_LATENCY + _ROUND_LATENCY * share.rounds
        stores = share.warps * share.rows * share.columns
        unloads = tiling.is_staged * traffic.copies(2, tiling.threads)
        self._flush_shared = _SHARED_COST * (
            stores * footprint.store_passes + tiling.is_staged * out_bytes / 64
        )
        self._flush_issue = _STORE_INSTRUCTIONS * (stores + warps * unloads) / 4
        self._flush_latency = tiling.is_staged * _STAGING_LATENCY
        self._flush_latency += 8 * (share.workers.terms - 1) * unloads
        self._is_synchronous = any(
            traffic.runs[role].access_bytes(traffic.itemsizes[role]) < 4
            for role in range(2 - tiling.is_resident)
        )

    def cycles(self, processors: int, together: int, stages: int, chunks: int) -> float:
        """The time of a launch, with `together` blocks at once on each processor."""
        tiling, steps = self._tiling, self._steps
        blocks = self._groups * chunks
        flushes = blocks if tiling.is_split else self._groups * self._units
        partials = tiling.is_split * 2 * flushes * self._traffic.bytes[2] / _READ_RATE
        waves = math.ceil(blocks / (processors * together))

        cache = steps * self._a_read + flushes * self._write
        cache += self._b_read * (blocks if tiling.is_resident else steps)
        arithmetic = steps * self._arithmetic
        shared = steps * self._shared + flushes * self._flush_shared
        issue = steps * self._issue + flushes * self._flush_issue
        # One block's phases follow each other. Only other blocks fill the gaps.
        serial = steps * self._latency + flushes * self._flush_latency
        serial += _SERIAL_COST * (arithmetic + shared + issue)
        waiting = steps * _MEMORY_LATENCY / (1 if self._is_synchronous else stages - 1)
        starting = blocks * _BLOCK_LATENCY + tiling.is_resident * blocks * self._b_read

        # A last wave that is not full, or blocks with a unit more than the others.
        uneven = -(-self._units // chunks) * chunks / self._units
        crowding = uneven * math.ceil(blocks / processors) * processors / blocks
        times = (
            self._memory + partials,
            cache,
            crowding * arithmetic,
            crowding * shared,
            crowding * issue,
            (uneven * max(serial, waiting) + starting) * waves * processors / blocks,
        )
        total: float = sum([time**_OVERLAP for time in times]) ** (1 / _OVERLAP)
        ramp = _RAMP_COST * together * (self._stage_bytes + self._traffic.bytes[2])
        total *= (1 + _IMBALANCE / math.sqrt(waves)) / processors
        return total + ramp / _READ_RATE + tiling.is_split * _SECOND_KERNEL
