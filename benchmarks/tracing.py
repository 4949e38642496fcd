"""Times tracing and lowering a network, on a path that is given. It needs no GPU."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import lattices, paths
from jax_cutensor import contract
from jax_cutensor._network import parsing, schedule

_REPEATS = 3
_MOST_FOR_JNP = 1000  # Tensors. Its time grows with their square.


def _seconds(einsum: Any, network: lattices.Network, path: Any) -> tuple[float, float]:
    subscripts, shapes = network
    types = [jax.ShapeDtypeStruct(shape, "complex64") for shape in shapes]
    jax.clear_caches()
    parsing.to_network.cache_clear()
    schedule._schedule.cache_clear()
    start = time.perf_counter()
    traced = jax.jit(functools.partial(einsum, subscripts, optimize=path)).trace(*types)
    middle = time.perf_counter()
    traced.lower()
    return middle - start, time.perf_counter() - middle


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tracing", description=__doc__
    )
    parser.add_argument("--tensors", type=int, nargs="+", default=[300, 1000, 10_000])
    counts = parser.parse_args(argv).tensors
    networks = [("circuit", lattices.circuit_amplitude(4, counts[0]))]
    networks += [("mps", lattices.mps_expectation(n // 3, 4)) for n in counts]
    for name, network in networks:
        path, *_ = paths.timed_search(network, "greedy" if name == "circuit" else None)
        count = len(network[1])
        for einsum in (contract, jnp.einsum)[: 1 + (count <= _MOST_FOR_JNP)]:
            times = [_seconds(einsum, network, path) for _ in range(_REPEATS)]
            tracing, lowering = map(statistics.median, zip(*times, strict=True))
            print(
                f"{name:8} {count:6} tensors  {einsum.__name__:9} "
                f"tracing {tracing:.3f} s  lowering {lowering:.3f} s"
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
