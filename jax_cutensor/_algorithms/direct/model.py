"""Estimates the time of a direct kernel. `python -m benchmarks fit` fits it."""

import math
from typing import NamedTuple

from jax_cutensor import _cost
from jax_cutensor._algorithms.direct import launch
from jax_cutensor._algorithms.direct.launch import THREADS, Plan
from jax_cutensor._algorithms.kernels.product import WARP, Product
from jax_cutensor._hardware import Hardware
from jax_cutensor._integers import ceil_div

_LINE_BYTES = 128


class Constants(NamedTuple):
    """The defaults were fitted to 280 timings on an H100, and are off by a fifth."""

    # These are in clock cycles.
    launch: float = 3010.0
    line_read: float = 1.0  # For each line of the cache that a warp's access touches.
    line_written: float = 5.35
    entry_latency: float = 61.9  # For each entry of the operator.
    step_latency: float = 433.0  # For each fibre that a thread adds to a long sum.
    miss_latency: float = 1170.0  # This comes on top, if the fibre is not in the cache.
    reduction: float = 1830.0  # Adding up the sums of a block's threads.
    second_kernel: float = 3340.0

    # These multiply the times that counting operations and bytes gives.
    arithmetic_cost: float = 5.5
    memory_cost: float = 1.16


FITTED = Constants()


def milliseconds(
    product: Product, plan: Plan, hardware: Hardware, constants: Constants = FITTED
) -> float:
    sides, widths = product.sides(product.extents), product.widths
    modes = plan.long_modes(product)
    missed = _cost.missed_share(product.bytes, hardware)
    fibres = math.prod(mode.extent for mode in modes)
    a_lines, b_lines, out_lines = _lines_touched(product, modes, plan.width)
    if plan.is_sum:
        blocks = sides.batch * plan.chunks
        access_cycles = constants.line_read * (a_lines + b_lines)
        step_cycles = constants.step_latency + missed * constants.miss_latency
        waiting_cycles = ceil_div(fibres, blocks * THREADS) * step_cycles
        fixed_cycles = constants.reduction + constants.second_kernel * (plan.chunks > 1)
    else:
        blocks = ceil_div(fibres, THREADS)
        access_cycles = (
            constants.line_read * a_lines + constants.line_written * out_lines
        )
        waiting_cycles = constants.entry_latency * sides.terms * sides.columns
        fixed_cycles = 0.0

    rate = hardware.rates.float64 if widths.is_double else hardware.rates.float32
    arithmetic_cycles = 2 * math.prod(sides) * widths.products / rate
    busiest_share = ceil_div(blocks, hardware.processors) / blocks
    cycles = math.hypot(
        busiest_share * access_cycles,
        busiest_share * constants.arithmetic_cost * arithmetic_cycles,
        waiting_cycles,
    )
    memory_ms = constants.memory_cost * hardware.memory_ms(missed * product.bytes)
    fixed_ms = (constants.launch + fixed_cycles) / hardware.cycles_per_ms
    return fixed_ms + max(memory_ms, cycles / hardware.cycles_per_ms)


def _lines_touched(
    product: Product, modes: list[launch.Mode], width: int
) -> list[float]:
    """The cache lines that all the warps' accesses touch, in each tensor."""
    warp = zip(*(launch.offsets_of(modes, lane) for lane in range(WARP)), strict=True)
    return [
        tensor.size
        / (WARP * width)
        * len({offset // _LINE_BYTES for offset in offsets})
        for tensor, offsets in zip(product.tensors, warp, strict=True)
    ]
