"""Lower bounds on a canonical pair's time, in milliseconds, and the cost of memory.

`speed` is a GPU's memory bandwidth over the nominal one. Arithmetic is never taken to
be slower than nominal, so that the bounds stay low.
"""

from jax_cutensor import _dtypes
from jax_cutensor._pair import Pair
from jax_cutensor._routes import cutensor, xla

# An H200's, from its data sheet. The rules use these on every GPU, so that they need
# none; they rest on ratios, which differ less than the rates do.
NOMINAL_BYTES_PER_MS = 4.8e9
_VECTOR_FLOPS_PER_MS = 67e9
_TF32_FLOPS_PER_MS = 495e9
_HALF_FLOPS_PER_MS = 990e9

_ACHIEVABLE = 0.92  # A little more of either rate than a copy or a product reaches.


def memory_ms(size: int, speed: float = 1.0) -> float:
    return size / (_ACHIEVABLE * NOMINAL_BYTES_PER_MS * speed)


def arithmetic_ms(pair: Pair) -> float:
    if pair.width in _dtypes.HALVES:
        rate = _HALF_FLOPS_PER_MS
    elif pair.width == _dtypes.FLOAT64 or pair.precision == "highest":
        rate = _VECTOR_FLOPS_PER_MS
    else:
        rate = _TF32_FLOPS_PER_MS
    return pair.flops / (_ACHIEVABLE * rate)


def floor_ms(pair: Pair, speed: float = 1.0) -> float:
    """No route is faster: each tensor is moved once, and each product is taken."""
    return max(memory_ms(pair.bytes, speed), arithmetic_ms(pair) / max(speed, 1.0))


def xla_floor_ms(pair: Pair, speed: float = 1.0) -> float:
    """XLA is no faster: it reads and writes each copy, and then multiplies."""
    # A cast reads half as much as it writes.
    moved = xla.copied_bytes(pair) * (3 if pair.is_mixed else 4) // 2
    return memory_ms(moved, speed) + floor_ms(pair, speed)


def is_lean(workspace: int, other: int, pair: Pair) -> bool:
    """Whether `workspace` exceeds `other` by too little to matter."""
    return workspace <= other + max(cutensor.SMALL_WORKSPACE, pair.bytes // 16) + 4096
