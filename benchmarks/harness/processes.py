"""Makes first calls in fresh processes, and takes what they compiled to another."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from jax_cutensor import _shim

JOBS_OPTION = {
    "type": int,
    "default": 1,
    "help": "the first calls to make at once. They slow and disturb each other",
}


class FirstCall(NamedTuple):
    """A program's first call, less the time of its second, and what that compiled."""

    seconds: float
    temporary_bytes: int
    executable: tuple[Any, Any, Any]

    def load(self) -> Any:
        return serialize_executable.deserialize_and_load(
            *self.executable, execution_devices=jax.devices()[:1]
        )


def first_call(function: Callable[..., Any], arguments: Sequence[Any]) -> FirstCall:
    """The time of a later call is subtracted."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.block_until_ready(arguments)
    start = time.perf_counter()
    compiled: Any = jax.jit(function).lower(*arguments).compile()
    jax.block_until_ready(compiled(*arguments))
    first = time.perf_counter()
    jax.block_until_ready(compiled(*arguments))
    return FirstCall(
        (first - start) - (time.perf_counter() - first),
        compiled.memory_analysis().temp_size_in_bytes,
        serialize_executable.serialize(compiled),
    )


def load_libraries() -> None:
    """Loads what lowering would have, for a program that was compiled elsewhere."""
    with contextlib.suppress(_shim.MissingCutensorError):
        _shim.load_cutensor()
    _shim.cublas_version()
    jax.jit(jnp.linalg.svd).lower(jnp.eye(2))


def pool(count: int, *, tasks_each: int | None) -> Any:
    # They share the GPU, so none may take most of its memory in advance.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax_cutensor"])  # Importing starts no backend.
    return concurrent.futures.ProcessPoolExecutor(
        count, context, max_tasks_per_child=tasks_each
    )
