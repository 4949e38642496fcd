"""Estimates what XLA's dot costs a program, where launches and tiles matter most.

The constants were fitted to the kernels that XLA ran for 230 products on an H100. They
are typically off by a quarter.
"""

from jax_cutensor import _dtypes
from jax_cutensor._algorithms import traits
from jax_cutensor._algorithms.protocol import Estimate
from jax_cutensor._cost import LAUNCH_MS
from jax_cutensor._hardware import Hardware
from jax_cutensor._integers import ceil_div
from jax_cutensor._pair import Pair

_IN_CACHE = 0.85  # Data in the cache take this share of the time that memory would.
_ARITHMETIC = 1.8  # The slowdown from the peak, since few tiles keep few SMs busy.
_LONG_SUM = 512  # From here on, a sum with few tiles is split, and costs more launches.

# cuBLAS pads a complex product to tiles of 32 x 32, and takes 16 terms at a step.
_TILE, _STEP = 32, 16
_TILE_CYCLES = 600
_STEP_CYCLES = 290  # A step takes at least this, however fast the arithmetic.

# XLA merges the copy after one dot with the copy before the next, or with a neighbour
# that works element by element. A custom call forfeits that, and any other fusion.
_COPIES_LEFT = 0.6
_AFTER_FUSION = 0.9


def estimate(pair: Pair, copied_bytes: int, hardware: Hardware) -> Estimate:
    rows, columns, terms = traits.sides(pair)
    batch = pair.size(pair.batch_modes)
    tiles = batch * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
    product_ms = max(
        _IN_CACHE * hardware.memory_ms(pair.bytes),
        _ARITHMETIC * hardware.arithmetic_ms(pair),
    )
    padding_ms = 0.0
    if _dtypes.is_complex(pair.product_dtype):  # XLA tunes narrow kernels for the rest.
        cycles = tiles * (
            _TILE_CYCLES + ceil_div(terms, _STEP) * _step_cycles(pair, hardware)
        )
        padded_ms = cycles / (hardware.processors * hardware.cycles_per_ms)
        padding_ms = max(0.0, padded_ms - product_ms)
    is_split = tiles < hardware.processors and terms >= _LONG_SUM
    launches_ms = LAUNCH_MS * (3 if is_split else 1.3)
    copies_ms = 0.0
    if copied_bytes:
        moving_ms = _IN_CACHE * hardware.memory_ms(2 * copied_bytes)
        copies_ms = _COPIES_LEFT * (LAUNCH_MS + moving_ms)

    ms = _AFTER_FUSION * (launches_ms + product_ms + padding_ms + copies_ms)
    if padding_ms > copies_ms:
        return Estimate(ms, "the product is too narrow for cuBLAS")
    if copies_ms:
        return Estimate(ms, "XLA would spend time on copies")
    return Estimate(ms, f"XLA's dot should take {ms:.2g} ms")


def _step_cycles(pair: Pair, hardware: Hardware) -> float:
    if pair.width != _dtypes.FLOAT64:
        return _STEP_CYCLES
    rate = hardware.rates.float64_tensor
    return max(_STEP_CYCLES, 8 * _TILE * _TILE * _STEP / rate)
