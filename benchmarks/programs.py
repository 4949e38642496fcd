"""Times whole programs with us and without, and their first calls.

The baseline is a program in plain JAX. A *way* is how it is given to us: rewritten with
`contract`, or unchanged under `accelerate`, before or after its gradient is taken.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

import jax_cutensor
from benchmarks import (
    agreement,
    circuits,
    libraries,
    report,
    tensor_networks,
    timing,
    workloads,
)
from jax_cutensor import _shim

# These are written only in plain JAX.
PLAIN = libraries.PROGRAMS | circuits.PROGRAMS | tensor_networks.PROGRAMS


class Way(NamedTuple):
    einsum: workloads.Einsum = jnp.einsum
    before_grad: workloads.Wrap = workloads.unchanged
    after_grad: workloads.Wrap = workloads.unchanged


WAYS = {
    "plain": Way(),
    "contract": Way(einsum=jax_cutensor.contract),
    "accelerate": Way(before_grad=jax_cutensor.accelerate),
    "after-grad": Way(after_grad=jax_cutensor.accelerate),
}


class Job(NamedTuple):
    name: str
    size: str
    way: str

    @property
    def baseline(self) -> "Job":
        return self._replace(way="plain")


class FirstCall(NamedTuple):
    """A program's first call, less the time of its second, and what that compiled."""

    seconds: float
    temporary_bytes: int
    executable: tuple[Any, Any, Any]


def _flat_program(job: Job) -> tuple[Callable[..., Any], list[Any]]:
    """It takes and returns plain arrays, so that any process can run it."""
    einsum, before_grad, after_grad = WAYS[job.way]
    if job.name in PLAIN:
        function, arguments = PLAIN[job.name](job.size, before_grad)
    else:
        jax.config.update("jax_enable_x64", True)
        build = workloads.PROGRAMS[job.name]
        function, arguments = build(einsum, job.size, before_grad)
    function = after_grad(function)
    leaves, tree = jax.tree.flatten(arguments)
    return lambda *xs: jax.tree.leaves(function(*jax.tree.unflatten(tree, xs))), leaves


def _first_call(job: Job, caches: Path) -> FirstCall:
    os.environ["JAX_CUTENSOR_CACHE_DIR"] = str(caches.joinpath(*job))
    return first_call(*_flat_program(job))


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


def _compare(job: Job, theirs: FirstCall, ours: FirstCall) -> dict[str, Any]:
    load_libraries()
    _, arguments = _flat_program(job.baseline)
    with jax.enable_x64(True):
        programs = {
            side: serialize_executable.deserialize_and_load(
                *call.executable, execution_devices=jax.devices()[:1]
            )
            for side, call in {"jnp": theirs, "ours": ours}.items()
        }
        times = timing.milliseconds(
            {side: timing.jax_batch(f, *arguments) for side, f in programs.items()}
        )
        error, correct = agreement.compare(*(f(*arguments) for f in programs.values()))
    return job._asdict() | {
        "device": jax.devices()[0].device_kind,
        "jnp_ms": times["jnp"],
        "ms": times["ours"],
        "jnp_bytes": theirs.temporary_bytes,
        "bytes": ours.temporary_bytes,
        "jnp_seconds": theirs.seconds,
        "cold_seconds": ours.seconds,
        "error": error,
        "correct": correct,
    }


def processes(count: int, *, tasks_each: int | None) -> Any:
    # They share the GPU, so none may take most of its memory in advance.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax_cutensor"])  # Importing starts no backend.
    return concurrent.futures.ProcessPoolExecutor(
        count, context, max_tasks_per_child=tasks_each
    )


def _first_calls(
    jobs: Sequence[Job], caches: Path, at_once: int
) -> dict[Job, FirstCall]:
    """Each is in a fresh process, as XLA and cuTENSOR keep what they have tuned."""
    with processes(at_once, tasks_each=1) as pool:
        calls = pool.map(_first_call, jobs, [caches] * len(jobs))
        return dict(zip(jobs, calls, strict=True))


def _line(row: dict[str, Any]) -> str:
    speed = row["jnp_ms"] / row["ms"]
    first = [row.get(f"{side}_seconds") for side in ("jnp", "cold", "warm")]
    return (
        f"{row['name']:13} {row['size']:6} {row['way']:10}"
        f" | {row['jnp_ms']:8.3f} {row['ms']:8.3f} ms, {speed:.2f}x"
        f" | {row['jnp_bytes'] >> 20:5} {row['bytes'] >> 20:5} MiB"
        f" | {' '.join(f'{seconds:5.1f}' for seconds in filter(None, first))} s"
        + ("" if row["correct"] else f" | WRONG by {row['error']:.1e}")
    )


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.programs", description=__doc__
    )
    names, sizes = [*workloads.PROGRAMS, *PLAIN], workloads.SIZES
    parser.add_argument("--only", action="append", choices=names, help="repeatable")
    parser.add_argument("--size", action="append", choices=sizes, help="repeatable")
    parser.add_argument(
        "--way",
        action="append",
        choices=[*WAYS][1:],
        help="repeatable. The default is contract, or for other libraries accelerate",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="the first calls to make at once. They slow and disturb each other",
    )
    parser.add_argument(
        "--warm", action="store_true", help="also time first calls with a warm cache"
    )
    parser.add_argument("--output", type=Path, help="also write the rows as JSON lines")
    arguments = parser.parse_args(argv)
    arguments.only = arguments.only or list(workloads.PROGRAMS)
    arguments.size = arguments.size or ["gpu"]
    has_library = not PLAIN.keys().isdisjoint(arguments.only)
    if has_library and not set(arguments.size) <= set(libraries.SIZES):
        parser.error(f"other libraries' programs have only the sizes {libraries.SIZES}")
    if has_library and "contract" in (arguments.way or ()):
        parser.error("other libraries' programs cannot be written with contract")
    return arguments


def _jobs(arguments: argparse.Namespace) -> list[Job]:
    return [
        Job(name, size, way)
        for name in arguments.only
        for size in arguments.size
        for way in arguments.way or ["accelerate" if name in PLAIN else "contract"]
    ]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    jobs = _jobs(arguments)
    baselines = dict.fromkeys(job.baseline for job in jobs)
    with tempfile.TemporaryDirectory() as folder:
        calls = _first_calls([*baselines, *jobs], Path(folder), arguments.jobs)
        warm = _first_calls(
            jobs if arguments.warm else [], Path(folder), arguments.jobs
        )

    print("Each pair is without us, then with. First calls: theirs, cold, any warm.")
    rows = []
    with processes(1, tasks_each=None) as timer:
        for job in jobs:
            row = timer.submit(_compare, job, calls[job.baseline], calls[job]).result()
            if warm:
                row["warm_seconds"] = warm[job].seconds
            rows.append(row)
            print(_line(row), flush=True)
            if arguments.output:
                report.save(rows, arguments.output)
    print(rows[0]["device"])
    return int(not all(row["correct"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
