"""Estimates of time, in milliseconds, on any `Hardware`."""

import math

from jax_cutensor._hardware import Hardware, Work

LAUNCH_MS = 0.0017  # The least that a kernel takes in a CUDA graph, on any GPU.

# A narrow product keeps the multipliers this busy at best, and the faster ones of TF32
# half as busy.
_BUSY_SHARE = 0.5


def memory_ms(size: float, hardware: Hardware) -> float:
    """The time to move so many bytes to or from memory."""
    return hardware.memory_ms(size)


def uncached_ms(size: float, hardware: Hardware) -> float:
    """The time to move those of so many fresh bytes that the L2 cache does not hold."""
    return memory_ms(size * hardware.missed_share(size), hardware)


def pass_ms(size: float, hardware: Hardware) -> float:
    """The time of one kernel that moves so many bytes."""
    return LAUNCH_MS + memory_ms(size, hardware)


def pair_ms(work: Work, hardware: Hardware) -> float:
    """What a narrow product takes on its best route, before that is chosen."""
    rates = hardware.rates
    gains_by_tf32 = hardware.uses_tf32(work) and rates.tf32 > rates.float32
    busy = _BUSY_SHARE / (1 + gains_by_tf32)
    times = memory_ms(work.bytes, hardware), hardware.arithmetic_ms(work) / busy
    return LAUNCH_MS + math.sqrt(math.hypot(*(ms**2 for ms in times)))
