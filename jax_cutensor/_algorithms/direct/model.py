"""Estimates the time of a direct kernel. `python -m benchmarks.fit` fits it."""

import math
from typing import NamedTuple

from jax_cutensor._algorithms.direct import launch
from jax_cutensor._algorithms.direct.launch import THREADS, Plan
from jax_cutensor._algorithms.kernels.product import SECTOR_BYTES, WARP, Product
from jax_cutensor._hardware import Hardware
from jax_cutensor._integers import ceil_div


class Constants(NamedTuple):
    """The defaults were fitted to timings on an H100."""

    cache_rate: float = 24.0  # Bytes that one processor moves in a cycle.

    # Cycles.
    launch: float = 3370.0
    reduction: float = 1680.0  # Adding up the sums of a block's threads.
    second_kernel: float = 3370.0
    load_cycles: float = 3.0  # For each of a warp's loads from the operator.

    # Factors on what is counted.
    arithmetic_cost: float = 1.3
    memory_cost: float = 1.08


FITTED = Constants()


def milliseconds(
    product: Product, plan: Plan, hardware: Hardware, constants: Constants = FITTED
) -> float:
    sides, widths = product.sides(product.extents), product.widths
    modes = plan.long_modes(product)
    fibres = math.prod(mode.extent for mode in modes)
    blocks = sides.batch * plan.chunks if plan.is_sum else ceil_div(fibres, THREADS)

    rate = hardware.rates.float64 if widths.is_double else hardware.rates.float32
    operations = 2 * math.prod(sides) * widths.products
    loads = 0 if plan.is_sum else math.prod(sides) / plan.width / WARP
    busy_cycles = math.hypot(
        _moved_bytes(product, plan, modes) / constants.cache_rate,
        constants.arithmetic_cost * operations / rate,
        constants.load_cycles * loads,
    ) / min(blocks, hardware.processors)
    fixed_cycles = (
        constants.launch
        + constants.reduction * plan.is_sum
        + constants.second_kernel * (plan.chunks > 1)
    )
    missed_bytes = hardware.missed_share(product.bytes) * product.bytes
    return fixed_cycles / hardware.cycles_per_ms + max(
        constants.memory_cost * hardware.memory_ms(missed_bytes),
        busy_cycles / hardware.cycles_per_ms,
    )


def _moved_bytes(product: Product, plan: Plan, modes: list[launch.Mode]) -> float:
    """Of the two large tensors. A warp moves the whole of each sector it meets."""
    warp = [launch.offsets_of(modes, lane) for lane in range(WARP)]
    moved = 0.0
    for role in (0, 1) if plan.is_sum else (0, 2):
        sectors = {offsets[role] // SECTOR_BYTES for offsets in warp}
        wanted = WARP * plan.width * product.itemsizes[role]
        waste = max(1, len(sectors) * SECTOR_BYTES / wanted)
        moved += waste * product.tensors[role].bytes
    return moved
