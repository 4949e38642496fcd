"""Times functions side by side, and finds the ceilings of the device."""

import concurrent.futures
import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_BATCH_SECONDS = 0.02
_ROUNDS = 5
_COMPILING = "/jax/core/compile/"  # JAX's events for tracing, lowering and compiling.

# Makes that many calls without waiting between them, and then waits for the last.
Batch = Callable[[int], None]


def compile_all(functions: Iterable[Callable[..., Any]], *arguments: Any) -> list[Any]:
    # Lowering measures on the GPU, so it must be over before any compile starts.
    lowered = [jax.jit(function).lower(*arguments) for function in functions]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(lambda program: program.compile(), lowered))


def jax_batch(function: Callable[..., Any], *arguments: Any) -> Batch:
    def run(calls: int) -> None:
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)

    return run


def seconds_per_call(batch: Batch, calls: int) -> float:
    start = time.perf_counter()
    batch(calls)
    return (time.perf_counter() - start) / calls


def milliseconds(batches: Mapping[str, Batch]) -> dict[str, float]:
    """Median times. The contenders take turns, so that drifting clocks favour none."""
    calls = {}
    for name, batch in batches.items():
        batch(2)
        calls[name] = max(1, round(_BATCH_SECONDS / seconds_per_call(batch, 2)))
    rounds: dict[str, list[float]] = {name: [] for name in batches}
    names = list(batches)
    for _ in range(_ROUNDS):
        for name in names:
            rounds[name].append(seconds_per_call(batches[name], calls[name]))
        names = names[1:] + names[:1]
    return {name: 1e3 * statistics.median(times) for name, times in rounds.items()}


class Stopwatch:
    """Counts the programs that JAX compiles, and the time that it takes over them."""

    def __init__(self) -> None:
        self.seconds, self.programs = 0.0, 0
        self.spans: list[tuple[float, float]] = []

    def hear(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith(_COMPILING):
            self.programs += "backend_compile" in event
            # A span is reported after those inside it, which must not count twice.
            while self.spans and self.spans[-1][0] >= start_time:
                self.spans.pop()
            self.spans.append((start_time, end_time))

    def __str__(self) -> str:
        compiling = sum(end - start for start, end in self.spans)
        return (
            f"{self.seconds:.2f} s, with {compiling:.2f} s for {self.programs} programs"
        )


@contextlib.contextmanager
def stopwatch() -> Iterator[Stopwatch]:
    watch, start = Stopwatch(), time.perf_counter()
    jax.monitoring.register_event_time_span_listener(watch.hear)
    try:
        yield watch
    finally:
        jax.monitoring.unregister_event_time_span_listener(watch.hear)
    watch.seconds = time.perf_counter() - start


def _random(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    block = np.random.default_rng(0).standard_normal(100_003).astype(dtype)
    return jnp.asarray(np.resize(block, shape))


def bytes_per_ms() -> float:
    """The rate of a large copy within the device, counting reads and writes."""
    data = _random((1 << (22 if jax.default_backend() == "cpu" else 28),), np.float32)
    return 2 * data.nbytes / milliseconds({"": jax_batch(jax.jit(jnp.copy), data)})[""]


def flops_per_ms(dtype: str, precision: str) -> float:
    """The rate of a large matrix product."""
    n = 256 if jax.default_backend() == "cpu" else 8192
    matrix = _random((n, n), jnp.dtype(dtype))
    product = jax.jit(lambda a, b: jnp.matmul(a, b.T, precision=precision))
    return 2 * n**3 / milliseconds({"": jax_batch(product, matrix, matrix)})[""]
