"""Estimates the time of a block-sparse kernel, in milliseconds.

Each takes the longest of its traffic, its arithmetic and its waits for memory, and no
less than its slowest tile does alone.
"""

import math
from typing import Any

import numpy as np

from jax_cutensor._cost import LAUNCH_MS
from jax_cutensor._hardware import Hardware
from jax_cutensor.sparse._algorithms.launches import (
    DEPTH,
    SHORT_SIDE,
    THREADS,
    OperatorPlan,
    ProductPlan,
    SumPlan,
    count_tiles,
)
from jax_cutensor.sparse._blocks.problems import BlockProblem

# In cycles: what a thread block waits to start and to store, to look up a product, and
# for one round of loads.
_TILE_CYCLES, _PRODUCT_CYCLES, _LOAD_CYCLES = 2000, 500, 800
_CACHE_BYTES_PER_CYCLE = 24  # What one SM draws from the L2 cache while all do.
_BUSY_SHARE = 0.75  # Of the multipliers, in a tile that is whole.


def of_operators(
    problem: BlockProblem, plan: OperatorPlan, hardware: Hardware
) -> float:
    table = plan.table(problem)
    if table.only_copies:
        return LAUNCH_MS + hardware.memory_ms(problem.bytes)
    matrices, rows, columns = table.shapes
    rounds = table.by_block(-(-table.terms // SHORT_SIDE))
    passes = matrices * _padded(rows, 32) * -(-columns // SHORT_SIDE)
    return _combined(
        problem,
        hardware,
        tiles=count_tiles(table, plan.rows * THREADS, SHORT_SIDE),
        waits=_PRODUCT_CYCLES * table.by_block(1) + _LOAD_CYCLES * rounds,
        resident=plan.blocks_per_processor,
        cycles=passes * rounds * SHORT_SIDE**2 * _cycles_per_term(problem, hardware),
        loaded=passes @ table.by_block(table.terms) * _item_bytes(problem),
    )


def of_sums(problem: BlockProblem, plan: SumPlan, hardware: Hardware) -> float:
    table = plan.table(problem)
    _, rows, columns = table.shapes
    tiles, terms = (
        count_tiles(table, SHORT_SIDE, SHORT_SIDE),
        table.by_block(table.terms),
    )
    parts = np.maximum(plan.parts(problem), 1)
    sides = np.minimum(rows, SHORT_SIDE) + np.minimum(columns, SHORT_SIDE)
    adding = _TILE_CYCLES + _LOAD_CYCLES * float(parts.max()) / 64
    return (
        LAUNCH_MS
        + adding / hardware.cycles_per_ms
        + _combined(
            problem,
            hardware,
            tiles=tiles * parts,
            waits=_PRODUCT_CYCLES + _LOAD_CYCLES * np.ceil(terms / parts / 2 / THREADS),
            resident=plan.variant(problem).blocks_per_processor,
            cycles=tiles * terms * SHORT_SIDE**2 * _cycles_per_term(problem, hardware),
            loaded=(tiles * sides) @ terms * _item_bytes(problem),
        )
    )


def of_products(problem: BlockProblem, plan: ProductPlan, hardware: Hardware) -> float:
    table = plan.table(problem)
    matrices, rows, columns = table.shapes
    terms = table.by_block(_padded(table.terms, 4))
    stages = table.by_block(-(-table.terms // DEPTH))
    # The warps of a tile wait for the one that has the most fragments.
    area = _padded(rows, 16 * plan.warps_down) * _padded(columns, 8 * plan.warps_across)
    per_term = _cycles_per_term(problem, hardware, plan.on_tensor_cores) / _BUSY_SHARE
    edges = rows * -(-columns // plan.columns) + columns * -(-rows // plan.rows)
    return _combined(
        problem,
        hardware,
        tiles=count_tiles(table, plan.rows, plan.columns),
        waits=_PRODUCT_CYCLES * table.by_block(1)
        + _LOAD_CYCLES * stages / (plan.stages - 1),
        resident=plan.blocks_per_processor,
        cycles=matrices * area * terms * per_term,
        loaded=(matrices * edges) @ terms * _item_bytes(problem),
    )


def _combined(
    problem: BlockProblem,
    hardware: Hardware,
    *,
    tiles: Any,
    waits: Any,
    resident: int,
    cycles: Any,
    loaded: float,
) -> float:
    """The first two are for each block of the result: its tiles, and what each waits.

    Args:
      resident: the tiles that one SM runs at once.
      cycles: for each block, those of one SM for all its arithmetic.
      loaded: the bytes that are read through the L2 cache.
    """
    waits = waits + _TILE_CYCLES
    totals = tiles @ waits / resident, cycles.sum(), loaded / _CACHE_BYTES_PER_CYCLE
    limits = [total / hardware.processors / hardware.cycles_per_ms for total in totals]
    limits.append(hardware.memory_ms(problem.bytes))
    overlapped = math.sqrt(math.hypot(*(ms**2 for ms in limits)))
    slowest = np.maximum(waits, cycles / tiles).max() / hardware.cycles_per_ms
    return LAUNCH_MS + max(overlapped, float(slowest))


def _cycles_per_term(
    problem: BlockProblem, hardware: Hardware, on_tensor_cores: bool = False
) -> float:
    rates, (lhs, rhs, _) = hardware.rates, problem.tensors
    rate = rates.float64 if problem.width.itemsize == 8 else rates.float32
    operations = 2 << (lhs.is_complex + rhs.is_complex)
    return operations / (rates.float64_tensor if on_tensor_cores else rate)


def _item_bytes(problem: BlockProblem) -> int:
    return problem.product_dtype.itemsize


def _padded(sizes: Any, multiple: int) -> Any:
    return -(-sizes // multiple) * float(multiple)
