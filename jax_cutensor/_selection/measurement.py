"""Times plans on a GPU, in memory from JAX's allocator."""

import concurrent.futures
import contextlib
import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._dtypes import DType
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._routes import Plan, cutensor, kernel
from jax_cutensor._selection import costs

_BATCH_MS = 2.0  # Long enough that the first launch's latency hardly counts.
_LOADING_MS = 50.0  # The most that loading a kernel adds to its first run.
_MOST_RUNS = 16
_ROUNDS = 3

_UNTUNED: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@contextlib.contextmanager
def own_configuration(gpu: jax.Device) -> Iterator[None]:
    """Overrides the global settings that would spoil a measurement."""
    with (
        jax.default_device(gpu),
        jax.enable_x64(True),  # Or a 64-bit plan would overrun its arrays.
        jax.disable_jit(False),
        jax.debug_nans(False),  # New arrays hold anything until they are filled.
        jax.debug_infs(False),
    ):
        yield


def speed(gpu: jax.Device) -> float:
    """Its memory's bandwidth, over the one that `costs` assumes."""
    found = _shim.properties(gpu)
    peak = 2 * found.memory_kilohertz * found.memory_bus_bits / 8  # Twice in a cycle.
    return peak / costs.NOMINAL_BYTES_PER_MS or 1.0


def free_bytes(gpu: jax.Device) -> float:
    """Asking first matters, because an allocation takes ten seconds to fail."""
    stats = gpu.memory_stats() or {}
    return float((stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0))


@functools.lru_cache(maxsize=64)
def _allocator(
    gpu: jax.Device, types: tuple[tuple[tuple[int, ...], DType], ...]
) -> Any:
    allocate = jax.jit(
        lambda: [jax.lax.empty(shape, dtype) for shape, dtype in types],
        out_shardings=jax.sharding.make_single_device_sharding(gpu),
    )
    return allocate.lower().compile()


@functools.cache
def _noise(dtype: DType) -> bytes:
    """Zeros would draw less power, and so run faster than real data."""
    return np.random.default_rng(0).uniform(-1, 1, 65_537).astype(dtype).tobytes()


def _allocate(
    gpu: jax.Device, tensors: Sequence[Tensor], filled: int
) -> list[jax.Array]:
    """Arrays for `tensors`, of which the first `filled` hold random numbers."""
    allocate = _allocator(gpu, tuple((t.shape, t.dtype) for t in tensors))
    # This queues behind the device's earlier work, so the device is then idle.
    arrays: list[jax.Array] = jax.block_until_ready(allocate())
    for array in arrays[:filled]:
        address, pattern = (
            array.unsafe_buffer_pointer(),
            _noise(_dtypes.real_part(array.dtype)),
        )
        _shim.native.fill(gpu.local_hardware_id, address, array.nbytes, pattern)
    return arrays


def _runs_for(milliseconds: float) -> int:
    return min(_MOST_RUNS, math.ceil(_BATCH_MS / max(milliseconds, 1e-3)))


class Bench:
    """Holds the memory in which one route's plans for a pair are timed by events."""

    def __init__(
        self, gpu: jax.Device, tensors: Sequence[Tensor], workspace: int
    ) -> None:
        if sum(tensor.bytes for tensor in tensors) + workspace > free_bytes(gpu):
            raise MemoryError("the GPU has no room for it")
        self._ordinal = gpu.local_hardware_id
        # Flat, so that pairs of the same sizes share the allocator's executable.
        flat = [Tensor("i", (tensor.size,), tensor.dtype) for tensor in tensors]
        self._arrays = _allocate(gpu, flat, 2)
        addresses = [array.unsafe_buffer_pointer() for array in self._arrays]
        self._memory = (*addresses, 0, 0)
        if workspace:
            (scratch,) = _allocate(
                gpu, [Tensor("i", (workspace,), np.dtype(np.uint8))], 0
            )
            self._arrays.append(scratch)
            self._memory = (*addresses, scratch.unsafe_buffer_pointer(), workspace)

    def milliseconds(
        self, plan: cutensor.Plan | kernel.Plan, pair: Pair, to_beat: float
    ) -> float:
        """The plan's time, with less care if it is far from `to_beat`."""
        run = functools.partial(plan.time, pair, self._ordinal, self._memory)
        first = run(1)
        if first > 2 * to_beat + _LOADING_MS:
            return first
        second = run(1)
        if second > 1.5 * to_beat or _runs_for(second) == 1:
            return min(first, second)
        return run(_runs_for(second))


def race(
    pair: Pair,
    gpu: jax.Device,
    plans: Sequence[Plan],
    *,
    tune_xla: bool,
    expected_ms: float,
) -> list[float]:
    """Times whole programs in turns, so with the casts and copies around each call."""
    operands = _allocate(gpu, [pair.lhs, pair.rhs], 2)
    lowered = [
        jax.jit(functools.partial(plan.emit, pair, name=str(pair))).lower(*operands)
        for plan in plans
    ]
    with concurrent.futures.ThreadPoolExecutor(
        thread_name_prefix="jax_cutensor"
    ) as pool:
        programs = list(
            pool.map(lambda x: x.compile(None if tune_xla else _UNTUNED), lowered)
        )

    def milliseconds(program: Any, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            result = None  # Frees the last result before the next is allocated.
            result = program(*operands)
        jax.block_until_ready(result)
        return 1e3 * (time.perf_counter() - start) / runs

    for program in programs:
        milliseconds(program, 1)
    runs = _runs_for(expected_ms / 2)
    rounds = [
        [milliseconds(program, runs) for program in programs] for _ in range(_ROUNDS)
    ]
    times: list[float] = np.median(rounds, axis=0).tolist()
    return times
