"""Describes a GPU: its sizes, its peak rates, and the limits that those set on time.

An SM is one of the GPU's processors. A contraction's *floor* is the least time that it
could take, given the GPU's peak bandwidth and peak arithmetic. `_cost.py` estimates the
time that work really takes.
"""

import dataclasses
import functools
import math
import os
import re
from typing import NamedTuple, Protocol

import jax

from jax_cutensor import _dtypes, _shim
from jax_cutensor._dtypes import DType
from jax_cutensor._precision import Precision


class Rates(NamedTuple):
    """The operations of one SM in one cycle. All but the first two use tensor cores."""

    float64: float
    float32: float
    float64_tensor: float
    tf32: float
    half: float
    int8: float


# The rates in float32, TF32, 16 bits and int8 for each compute capability, from
# NVIDIA's data sheets. They are those of its fastest cards, so that a bound on time
# stays a bound for a card that we do not know.
_PEAK_RATES = {
    70: (128, 128, 1024, 512),
    75: (128, 128, 1024, 2048),
    80: (128, 1024, 2048, 4096),
    86: (256, 512, 1024, 2048),
    90: (256, 2048, 4096, 8192),
    100: (256, 4096, 8192, 16384),
    103: (256, 4096, 8192, 512),
    120: (256, 512, 1024, 2048),
}
_FIRST_WITH_TF32 = 80

# The tensor cores of these cards are so many times slower than that, wherever they sum
# in float32. The driver does not report this, so only a card's name tells.
_TENSOR_SLOWDOWNS = {"GeForce": 2, "L40": 2, "H20": 4}

# On these capabilities, tensor cores double the rate of float64 if it is fast already.
_DOUBLE_FLOAT64 = 80, 90
_FAST_FLOAT64_RATIO = 4  # Every card with a higher ratio has 32 or more.

# The share of the peak bandwidth or arithmetic that counts as achievable. It is a
# little more than a copy or a matrix product reaches.
_ACHIEVABLE = 0.92


class Work(Protocol):
    """What an estimate needs to know of a contraction."""

    @property
    def bytes(self) -> int: ...
    @property
    def flops(self) -> int: ...
    @property
    def width(self) -> DType: ...
    @property
    def precision(self) -> Precision: ...


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A GPU. Its times are in milliseconds, and are lower bounds.

    Attributes:
      capability: the compute capability, such as 90.
      processors: the number of SMs.
      shared_bytes: the shared memory of one SM.
      cycles_per_ms, bytes_per_ms: the peak clock, and the peak bandwidth of memory.
      cache_bytes: the size of the L2 cache.
      float64_ratio: how many times faster float32 is than float64, off tensor cores.
        Cards of one capability differ in this, as the H100 and the H20 do.
      tensor_slowdown: how many times slower TF32 and 16 bits are than on the fastest
        cards of this capability.
      allows_tf32: whether float32 operands may be rounded to TF32 at all.
    """

    capability: int
    processors: int
    shared_bytes: int
    cycles_per_ms: float
    bytes_per_ms: float
    cache_bytes: int
    float64_ratio: int = 2
    tensor_slowdown: int = 1
    allows_tf32: bool = True

    @classmethod
    def of(cls, gpu: jax.Device) -> "Hardware":
        found = _shim.properties(gpu)
        # Memory moves data twice in a cycle. A GPU that shares the host's memory
        # reports no bandwidth.
        bandwidth = 2 * found.memory_kilohertz * found.memory_bus_bits / 8
        words = re.findall(r"\w+", gpu.device_kind)
        return cls(
            capability=10 * found.major + found.minor,
            processors=found.processors,
            shared_bytes=found.shared_bytes,
            cycles_per_ms=found.kilohertz,
            bytes_per_ms=bandwidth or NOMINAL.bytes_per_ms,
            cache_bytes=found.cache_bytes,
            float64_ratio=found.float64_ratio,
            tensor_slowdown=math.prod(_TENSOR_SLOWDOWNS.get(word, 1) for word in words),
        )

    def under_the_environment(self) -> "Hardware":
        """The same GPU, with TF32 forbidden if `NVIDIA_TF32_OVERRIDE` is 0."""
        override = os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip()
        return dataclasses.replace(self, allows_tf32=override != "0")

    @property
    def has_fast_float64(self) -> bool:
        return self.float64_ratio <= _FAST_FLOAT64_RATIO

    @functools.cached_property
    def rates(self) -> Rates:
        """A capability that is not listed has the peak rates of the one before it."""
        listed = max((c for c in _PEAK_RATES if c <= self.capability), default=70)
        float32, tf32, half, int8 = _PEAK_RATES[listed]
        float64 = float32 / self.float64_ratio
        is_doubled = self.has_fast_float64 and self.capability in _DOUBLE_FLOAT64
        return Rates(
            float64=float64,
            float32=float32,
            float64_tensor=2 * float64 if is_doubled else float64,
            tf32=max(float32, tf32 / self.tensor_slowdown),
            half=half / self.tensor_slowdown,
            int8=int8,
        )

    def uses_tf32(self, work: Work) -> bool:
        """Whether float32 operands are to be rounded to TF32, for the tensor cores."""
        return (
            work.width == _dtypes.FLOAT32
            and work.precision in ("default", "high")
            and self.allows_tf32
            and self.capability >= _FIRST_WITH_TF32
        )

    def memory_ms(self, size: float) -> float:
        return size / (_ACHIEVABLE * self.bytes_per_ms)

    def operations_ms(self, count: float, rate: float) -> float:
        """The time of `count` operations, at a `rate` that is one of `rates`."""
        return count / (_ACHIEVABLE * rate * self.processors * self.cycles_per_ms)

    def arithmetic_ms(self, work: Work) -> float:
        if work.width in _dtypes.HALVES:
            rate = self.rates.half
        elif work.width == _dtypes.FLOAT64:
            rate = self.rates.float64_tensor
        elif work.precision == "highest" or not self.allows_tf32:
            rate = self.rates.float32
        else:
            rate = self.rates.tf32
        return self.operations_ms(work.flops, rate)

    def floor_ms(self, work: Work) -> float:
        """The least time: each tensor moves once, while all the arithmetic is done."""
        return max(self.memory_ms(work.bytes), self.arithmetic_ms(work))


# An H200. It stands in where the GPU is not known, as in an export.
NOMINAL = Hardware(
    90, 132, 228 << 10, cycles_per_ms=1.98e6, bytes_per_ms=4.8e9, cache_bytes=60 << 20
)
