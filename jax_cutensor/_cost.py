"""Estimates the times that the path search, merging, iterating and `explain` go by.

Times are in milliseconds. Each starts from the limits of a `Hardware` value, and adds
what real kernels lose against them. A family of kernels has its own model of its tiles,
and a solver has one of its steps.
"""

import math
from typing import NamedTuple, Protocol

from jax_cutensor import _dtypes
from jax_cutensor._dtypes import DType
from jax_cutensor._hardware import Hardware, Work
from jax_cutensor._integers import ceil_div
from jax_cutensor._pair import Pair

LAUNCH_MS = 0.0017  # The least that a kernel takes in a CUDA graph, on any GPU.
TRIP_MS = 0.025  # Each trip of a `while_loop` waits this long for the host.

# The L2 cache keeps two copies of much of its data. So its help fades as the tensors
# grow from the first of these shares of its size to the second.
_CACHE_FADES = 0.3, 0.9

# A narrow product keeps the multipliers this busy at best, and the faster ones of TF32
# half as busy. A large one reaches the second share of the achievable rate.
_NARROW_SHARE, _BROAD_SHARE = 0.5, 0.85
# A product too small to fill the GPU takes this long for each term of its sums.
_TERM_MS = 2e-5
_LONG_SUM = 512  # From here on, a sum with few tiles is split, and costs more launches.

# NVIDIA's libraries multiply complex64 in TF32 this many times slower than the peak.
_COMPLEX_TF32_SLOWDOWN = 2.2
_SHORTEST_TILE = 16  # The side of cuBLAS's smallest tiles.
# A transpose takes this many times as long as a plain copy. The factor was fitted to
# ten programs on an H100.
_TRANSPOSING = 1.5

# The rest were fitted to the kernels that XLA ran for 230 modest products on an H100.
# They are typically off by a quarter.
_IN_CACHE = 0.85  # Data in the cache take this share of the time that memory would.
_ARITHMETIC = 1.8  # The slowdown from the peak, since few tiles keep few SMs busy.
# cuBLAS pads a complex product to tiles of 32 x 32, and takes 16 terms at a step.
_TILE, _STEP = 32, 16
_TILE_CYCLES = 600
_STEP_CYCLES = 290  # A step takes at least this, however fast the arithmetic.
# XLA merges the copy after one dot with the copy before the next, or with a neighbour
# that works element by element. A custom call forfeits that, and any other fusion.
_COPIES_LEFT = 0.6
_AFTER_FUSION = 0.9

_TOO_NARROW = "the product is too narrow for cuBLAS"
_COPIES = "XLA would spend time on copies"


def missed_share(size: float, hardware: Hardware) -> float:
    """The share of a contraction's bytes that the L2 cache does not hold.

    In a program its operands are fresh, so they are still there if they fit.
    """
    first, last = (share * hardware.cache_bytes for share in _CACHE_FADES)
    return min(1.0, max(0.0, (size - first) / (last - first)))


def uncached_ms(size: float, hardware: Hardware) -> float:
    """The time to move those of so many fresh bytes that the L2 cache does not hold."""
    return hardware.memory_ms(size * missed_share(size, hardware))


def pass_ms(size: float, hardware: Hardware) -> float:
    """The time of one kernel that moves so many bytes."""
    return LAUNCH_MS + hardware.memory_ms(size)


def terms_per_element(hardware: Hardware) -> int:
    """How many float64 multiply-adds take as long as writing and reading a number."""
    term_ms = hardware.operations_ms(2, hardware.rates.float64_tensor)
    return round(hardware.memory_ms(2 * _dtypes.FLOAT64.itemsize) / term_ms)


def pair_ms(work: Work, hardware: Hardware) -> float:
    """What a narrow product takes on its best route, before that is chosen."""
    rates = hardware.rates
    gains_by_tf32 = hardware.uses_tf32(work) and rates.tf32 > rates.float32
    busy = _NARROW_SHARE / (1 + gains_by_tf32)
    times = hardware.memory_ms(work.bytes), hardware.arithmetic_ms(work) / busy
    return LAUNCH_MS + math.sqrt(math.hypot(*(ms**2 for ms in times)))


class Matrices(Work, Protocol):
    """What `product_ms` needs to know of a batch of matrices that is factorised."""

    @property
    def bond(self) -> int: ...
    @property
    def side(self) -> int: ...
    @property
    def product_flops(self) -> int: ...


def product_ms(matrices: Matrices, hardware: Hardware, vectors: int = 0) -> float:
    """cuBLASLt's time to apply matrices to vectors, or to multiply their factors."""
    flops = matrices.product_flops * (vectors / matrices.bond if vectors else 1)
    rates = hardware.rates
    rate = rates.float64_tensor if matrices.width.itemsize == 8 else rates.float32
    return LAUNCH_MS + max(
        hardware.operations_ms(flops, _BROAD_SHARE * rate),
        hardware.memory_ms(matrices.bytes),
        _TERM_MS * min(matrices.side, _LONG_SUM),
    )


def complex_penalty_ms(pair: Pair, hardware: Hardware) -> float:
    """What a library's complex product takes beyond the floor, for being complex."""
    if not (pair.lhs.is_complex and pair.rhs.is_complex and hardware.uses_tf32(pair)):
        return 0.0
    slow_ms = _COMPLEX_TF32_SLOWDOWN * hardware.arithmetic_ms(pair)
    return max(0.0, slow_ms - hardware.floor_ms(pair))


def starves_cublas(pair: Pair) -> bool:
    """Whether two sides are far shorter than a tile, as for a gate on the first qubit.

    XLA has narrow kernels of its own, but only for real types.
    """
    is_complex = _dtypes.is_complex(pair.product_dtype)
    return is_complex and sorted(pair.sides)[1] < _SHORTEST_TILE


class DotTime(NamedTuple):
    """The time of a pair on XLA's dot.

    Attributes:
      least_ms: a lower bound.
      low_ms: the time to beat. It leans low, so that another route is taken only where
        it is sure to win.
      likely_ms: the time to expect, with the costs that `low_ms` understates.
      reason: a clause on what slows it.
    """

    least_ms: float
    low_ms: float
    likely_ms: float
    reason: str


def dot_time(pair: Pair, copied: int, hardware: Hardware, is_modest: bool) -> DotTime:
    """The time of a canonical pair, of which XLA must first copy so many bytes."""
    # XLA reads and writes each copy, but a cast reads half as much as it writes.
    moved = copied * (3 if pair.is_mixed else 4) // 2
    least_ms = hardware.memory_ms(moved) + hardware.floor_ms(pair)
    if is_modest:
        low_ms, reason = _by_tiles(pair, copied, hardware)
    else:
        low_ms, reason = _by_limits(pair, least_ms, hardware)
    likely_ms = low_ms
    if pair.is_matrix_product and starves_cublas(pair):
        likely_ms = max(low_ms, _by_tiles(pair, copied, hardware)[0])
    likely_ms += (_TRANSPOSING - 1) * hardware.memory_ms(2 * copied)
    return DotTime(least_ms, low_ms, likely_ms, reason)


def other_dot_ms(flops: int, size: float, dtype: DType, hardware: Hardware) -> float:
    """The least time of a dot that is no pair, such as one of integers."""
    has_tensor_cores = _dtypes.is_supported(dtype) or dtype.itemsize == 1
    rate = hardware.rates.half if has_tensor_cores else hardware.rates.float32
    return max(pass_ms(size, hardware), hardware.operations_ms(flops, rate))


def _by_limits(pair: Pair, least_ms: float, hardware: Hardware) -> tuple[float, str]:
    """A large dot runs near its bound, unless its type or its shape forbids that."""
    floor_ms = hardware.floor_ms(pair)
    reason = _COPIES if least_ms > floor_ms else "XLA is no faster"
    if penalty_ms := complex_penalty_ms(pair, hardware):
        reason = "cuBLAS is slow at complex64"
    if least_ms + penalty_ms < 2 * floor_ms:
        if starves_cublas(pair):
            return 2 * floor_ms, _TOO_NARROW
        if pair.has_batch_innermost:
            return 2 * floor_ms, "XLA must move a batch mode outwards"
    return least_ms + penalty_ms, reason


def _by_tiles(pair: Pair, copied: int, hardware: Hardware) -> tuple[float, str]:
    """What a dot costs a program where launches and tiles matter most."""
    rows, columns, terms = pair.sides
    batch = pair.size(pair.batch_modes)
    tiles = batch * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
    busy_ms = max(
        _IN_CACHE * hardware.memory_ms(pair.bytes),
        _ARITHMETIC * hardware.arithmetic_ms(pair),
    )
    padding_ms = 0.0
    if _dtypes.is_complex(pair.product_dtype):  # XLA tunes narrow kernels for the rest.
        cycles = tiles * (
            _TILE_CYCLES + ceil_div(terms, _STEP) * _step_cycles(pair, hardware)
        )
        padded_ms = cycles / (hardware.processors * hardware.cycles_per_ms)
        padding_ms = max(0.0, padded_ms - busy_ms)
    is_split = tiles < hardware.processors and terms >= _LONG_SUM
    launches_ms = LAUNCH_MS * (3 if is_split else 1.3)
    copies_ms = 0.0
    if copied:
        moving_ms = _IN_CACHE * hardware.memory_ms(2 * copied)
        copies_ms = _COPIES_LEFT * (LAUNCH_MS + moving_ms)

    ms = _AFTER_FUSION * (launches_ms + busy_ms + padding_ms + copies_ms)
    if padding_ms > copies_ms:
        return ms, _TOO_NARROW
    return ms, _COPIES if copies_ms else f"XLA's dot should take {ms:.2g} ms"


def _step_cycles(pair: Pair, hardware: Hardware) -> float:
    if pair.width != _dtypes.FLOAT64:
        return _STEP_CYCLES
    rate = hardware.rates.float64_tensor
    return max(_STEP_CYCLES, 8 * _TILE * _TILE * _STEP / rate)
