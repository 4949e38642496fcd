"""Compares the default path search with other libraries' searches. It needs no GPU."""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

import cotengra
import opt_einsum

from benchmarks import lattices
from jax_cutensor._network import parsing, paths, search

_NETWORKS = {
    "mps": lambda: lattices.mps_expectation(40, 64),
    "lattice": lambda: lattices.square_lattice(8, 8),
    "cube": lambda: lattices.cubic_lattice(4, 3),
    "peps": lambda: lattices.peps_norm(6, 4),
    "circuit": lambda: lattices.circuit_amplitude(5, 200),
    "graph": lambda: lattices.random_graph(120, 3),
    "glass": lambda: lattices.spin_glass(80, 160, 16),
    "gates": lambda: lattices.gate_layer(26, 2),
}
_SEARCHES = {
    "default": lambda: "auto",
    "opt_einsum": lambda: opt_einsum.paths.auto,
    "cotengra": lambda: cotengra.AutoOptimizer(cache=False),
    "cuquantum": lambda: "cuquantum",
}


def timed_search(network: lattices.Network, optimize: Any) -> tuple[Any, int, float]:
    """The path in opt_einsum's form, its cost, and the seconds that finding it took."""
    subscripts, shapes = network
    parsed = parsing.to_network(parsing.split_arguments(subscripts)[0], tuple(shapes))
    start = time.perf_counter()
    pairs = paths.find(parsed, paths.hashable(optimize), None).pairs
    seconds = time.perf_counter() - start
    cost = search.cost(pairs, parsed.inputs, parsed.output, dict(parsed.extents))
    return [*map(tuple, cotengra.ssa_to_linear(pairs))], cost, seconds


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.paths", description=__doc__
    )
    parser.add_argument("--only", action="append", choices=_NETWORKS)
    parser.add_argument("--search", action="append", choices=_SEARCHES)
    arguments = parser.parse_args(argv)
    for name in arguments.only or _NETWORKS:
        network = _NETWORKS[name]()
        for library in arguments.search or _SEARCHES:
            _, cost, seconds = timed_search(network, _SEARCHES[library]())
            print(f"{name:8} {library:11} cost {cost:.1e} {seconds:7.2f} s", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
