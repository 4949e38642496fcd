"""Times one algorithm's plans on a GPU, in memory from JAX's allocator."""

import concurrent.futures
import contextlib
import functools
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._algorithms.plans import Plan, Problem, RefusedError, UnavailableError
from jax_cutensor._dtypes import DType
from jax_cutensor._errors import first_line
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Tensor

_BATCH_MS = 2.0  # Long enough that the first launch's latency hardly counts.
_LOADING_MS = 50.0  # The most that loading a kernel adds to its first run.
_MOST_RUNS = 16
_HIDES_DISPATCH_MS = 0.2  # A program must be this long to keep the GPU busy.
_MOST_REPEATS = 6
_ROUNDS = 3

_UNTUNED: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


_logger = logging.getLogger("jax_cutensor")

_measuring = threading.Lock()  # It also guards `_loads`.
_loader = concurrent.futures.ThreadPoolExecutor(1, "jax_cutensor_warm_up")
_loads: list[concurrent.futures.Future[object]] = []  # It holds the latest, if any.


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Waits for any other measurement or warm-up, which would spoil this one."""
    with _measuring:
        concurrent.futures.wait(_loads)
        yield


def warm_up(load: Callable[[], object]) -> None:
    """Loads a library's kernels in the background, unless other work is under way.

    Errors are dropped, as the measurement loads what is missing, and reports its own.
    """
    if not _measuring.acquire(blocking=False):
        return
    try:
        if all(earlier.done() for earlier in _loads):
            with contextlib.suppress(RuntimeError):  # The pool may have no thread.
                _loads[:] = [_loader.submit(load)]
    finally:
        _measuring.release()


class CustomCall(Plan, Protocol):
    """A plan that the shim can run, and time by device events, without XLA."""

    def time(self, problem: Any, device: int, memory: Any, runs: int) -> float: ...


class Bench:
    """Keeps the times of one algorithm's plans, and what kept others from being timed.

    Attributes:
      times: in milliseconds on the device.
      failure, refusal: the message of the last error that may not recur, and of the
        last that will.
      lacked_memory: whether any failure was for want of memory.
    """

    def __init__(
        self, problem: Problem, gpu: jax.Device, leader: tuple[Plan, float] | None
    ) -> None:
        """`leader` is the best plan of the other algorithms so far, with its time."""
        self._problem, self._gpu, self._leader = problem, gpu, leader
        self._arrays: list[jax.Array] = []
        self._memory = (0, 0, 0, 0, 0)
        self.times: dict[Plan, float] = {}
        self.failure: str | None = None
        self.refusal: str | None = None
        self.lacked_memory = False

    @property
    def free_bytes(self) -> float:
        """The GPU's free memory. It is checked, as an allocation takes 10 s to fail."""
        stats = self._gpu.memory_stats() or {}
        limit = stats.get("bytes_limit") or math.inf
        return float(limit - stats.get("bytes_in_use", 0))

    def require_room(self, size: int, purpose: str = "it") -> None:
        if size > self.free_bytes:
            raise MemoryError(f"the GPU has no room for {purpose}")

    @contextlib.contextmanager
    def skipping(self, candidate: object) -> Iterator[None]:
        """Records a candidate's failure and goes on, as the user did not ask for it."""
        try:
            yield
        except Exception as error:
            # JAX reports a lack of memory in a `RuntimeError` or a `ValueError`.
            is_shortage = "RESOURCE_EXHAUSTED" in str(error) or isinstance(
                error, MemoryError | _shim.native.OutOfMemory
            )
            may_pass = is_shortage or isinstance(error, UnavailableError | RuntimeError)
            if not (may_pass or isinstance(error, RefusedError)):
                raise
            _logger.debug("Skipping %s: %s", candidate, str(error))
            if may_pass:
                self.failure = first_line(error)
                self.lacked_memory |= is_shortage
            else:
                self.refusal = str(error)
            traceback.clear_frames(error.__traceback__)  # They may hold arrays.

    def allocate(self, tensors: Sequence[Tensor], workspace: int) -> None:
        """Makes the buffers in which `time` runs its plans."""
        self.require_room(sum(tensor.bytes for tensor in tensors) + workspace)
        # They are flat, so that pairs of equal sizes share the allocator's executable.
        flat = [Tensor("i", (tensor.size,), tensor.dtype) for tensor in tensors]
        self._arrays = _allocate(self._gpu, flat, filled=2)
        if workspace:
            scratch = Tensor("i", (workspace,), np.dtype(np.uint8))
            self._arrays += _allocate(self._gpu, [scratch], filled=0)
        lhs, rhs, out, *rest = (x.unsafe_buffer_pointer() for x in self._arrays)
        self._memory = lhs, rhs, out, sum(rest), workspace

    def release(self) -> None:
        self._arrays = []

    def time(self, plan: CustomCall, extra_ms: float = 0.0) -> None:
        """Times a custom call. `extra_ms` is for what XLA does around it."""
        ordinal, to_beat = self._gpu.local_hardware_id, self.best_ms - extra_ms
        run = functools.partial(plan.time, self._problem, ordinal, self._memory)
        with self.skipping(plan):
            # A plan that is far behind is timed with less care.
            ms = run(1)
            if ms <= 2 * to_beat + _LOADING_MS:
                second = run(1)
                is_enough = second > 1.5 * to_beat or _runs_for(second) == 1
                ms = min(ms, second) if is_enough else run(_runs_for(second))
            self.times[plan] = ms + extra_ms

    def race(
        self,
        plan: Plan,
        *,
        tune_xla: bool = True,
        make_operands: Callable[[], Sequence[jax.Array]] | None = None,
        expected_ms: float = 0.0,
    ) -> None:
        """Times a plan as a whole program, in turns with the leader's program.

        Each program runs its plan often enough to hide its dispatch. The host's clock
        still counts some latency, so only the ratio of the two is used, to scale the
        leader's time on the device. The operands are random, unless they are made.
        """
        rival, rival_ms = self._leader or (
            None,
            Hardware.of(self._gpu).floor_ms(self._problem),
        )
        needed = math.ceil(_HIDES_DISPATCH_MS / max(rival_ms, expected_ms))
        repeats = min(_MOST_REPEATS, needed)
        room = (1 + repeats) * self._problem.bytes
        self.require_room(room, "a whole program and its copies")
        plans = [plan] if rival is None else [rival, plan]
        inputs = self._problem.tensors[:-1]
        operands = make_operands() if make_operands else _allocate(self._gpu, inputs, 2)
        *theirs, ours = _race(self._problem, operands, plans, repeats, tune_xla)
        self.times[plan] = rival_ms * ours / theirs[0] if theirs else ours

    @property
    def best_ms(self) -> float:
        return min(self.times.values(), default=math.inf)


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
    """Random data. Zeros would draw less power, and so run unrealistically fast."""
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


def _repeated(
    plan: Plan, problem: Problem, repeats: int, *operands: jax.Array
) -> list[Any]:
    results = [plan.emit(problem, *operands, name=str(problem))]
    while len(results) < repeats:
        # Without the barrier, XLA would see that the results are equal.
        operands, results = jax.lax.optimization_barrier((operands, results))
        results.append(plan.emit(problem, *operands, name=str(problem)))
    return results


def _race(
    problem: Problem,
    operands: Sequence[jax.Array],
    plans: Sequence[Plan],
    repeats: int,
    tune_xla: bool,
) -> list[float]:
    emitters = (functools.partial(_repeated, p, problem, repeats) for p in plans)
    lowered = [jax.jit(emit).lower(*operands) for emit in emitters]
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
    runs = _runs_for(milliseconds(programs[0], 1) / 4)
    rounds = [
        [milliseconds(program, runs) for program in programs] for _ in range(_ROUNDS)
    ]
    times: list[float] = (np.median(rounds, axis=0) / repeats).tolist()
    return times
