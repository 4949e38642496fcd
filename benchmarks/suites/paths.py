"""Times searches for a path, and tracing on a given one. Neither needs a GPU."""

import functools
import statistics
import time
from typing import Any

import cotengra
import jax
import jax.numpy as jnp
import opt_einsum

from benchmarks.harness import Options, Report, Suite
from benchmarks.harness.report import scientific
from benchmarks.programs import lattices
from jax_cutensor import contract
from jax_cutensor._network import parsing, paths, schedule, search

_NETWORKS = {
    "mps": (
        r"⟨ψ\|H\|ψ⟩ of an MPS, 40 sites, bond 64",
        lattices.mps_expectation(40, 64),
    ),
    "lattice": ("8 x 8 lattice, bond 8", lattices.square_lattice(8, 8)),
    "cube": ("4 x 4 x 4 lattice, bond 3", lattices.cubic_lattice(4, 3)),
    "peps": ("norm of a 6 x 6 PEPS, bond 4", lattices.peps_norm(6, 4)),
    "circuit": ("amplitude of a 25-qubit circuit", lattices.circuit_amplitude(5, 200)),
    "graph": ("random graph of degree 3, bond 3", lattices.random_graph(120, 3)),
    "glass": (
        "16 spin glasses of 80 spins, as hyper-edges",
        lattices.spin_glass(80, 160, 16),
    ),
    "gates": ("a layer of two-qubit gates on 26 qubits", lattices.gate_layer(26, 2)),
}
_SEARCHES = {
    "default": lambda: "auto",
    "opt_einsum": lambda: opt_einsum.paths.auto,
    "cotengra": lambda: cotengra.AutoOptimizer(cache=False),
    "cuquantum": lambda: "cuquantum",
}
_REPEATS = 3
_MOST_FOR_JNP = 1000  # Tensors. Its time grows with their square.


def timed_search(network: lattices.Network, optimize: Any) -> tuple[Any, int, float]:
    """The path in opt_einsum's form, its cost, and the seconds that finding it took."""
    subscripts, shapes = network
    parsed = parsing.to_network(parsing.split_arguments(subscripts)[0], tuple(shapes))
    start = time.perf_counter()
    pairs = paths.find(parsed, paths.hashable(optimize), None).pairs
    seconds = time.perf_counter() - start
    cost = search.cost(pairs, parsed.inputs, parsed.output, dict(parsed.extents))
    return [*map(tuple, cotengra.ssa_to_linear(pairs))], cost, seconds


def _search(cases: dict[str, Any], options: Options, report: Report) -> None:
    add_row = report.table(
        "network | tensors | default | opt_einsum | cotengra | cuQuantum"
    )
    libraries = options.search or [*_SEARCHES]
    if "cuquantum" in libraries and not report.can_import(["cuquantum"], "A column"):
        libraries.remove("cuquantum")
    for title, network in cases.values():
        cells = dict.fromkeys(_SEARCHES, "not measured")
        for library in libraries:
            _, cost, seconds = timed_search(network, _SEARCHES[library]())
            cells[library] = f"{scientific(cost)}, {seconds:.{1 + (seconds < 0.1)}f} s"
        add_row(title, len(network[1]), *cells.values())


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


def _trace(cases: dict[str, Any], _: Options, report: Report) -> None:
    add_row = report.table(
        "network | tensors | tracing | `jnp.einsum`'s | lowering | `jnp.einsum`'s"
    )
    for title, network in cases.values():
        path = timed_search(network, "greedy" if title == "a circuit" else None)[0]
        cells = ["not measured"] * 4
        for side, einsum in enumerate((contract, jnp.einsum)):
            if einsum is contract or len(network[1]) <= _MOST_FOR_JNP:
                times = [_seconds(einsum, network, path) for _ in range(_REPEATS)]
                medians = map(statistics.median, zip(*times, strict=True))
                cells[side::2] = [f"{seconds:.2f}" for seconds in medians]
        add_row(title, f"{len(network[1]):,}", *cells)


def _traced(*counts: int) -> dict[str, Any]:
    circuit = "a circuit", lattices.circuit_amplitude(4, counts[0])
    chains = {
        f"mps/{n}": ("an MPS", lattices.mps_expectation(n // 3, 4)) for n in counts
    }
    return {"circuit": circuit, **chains}


SEARCH = Suite(
    _search,
    {"full": _NETWORKS, "tiny": {"gates": _NETWORKS["gates"]}},
    {"--search": {"nargs": "+", "choices": _SEARCHES, "help": "fills only these"}},
)
TRACING = Suite(_trace, {"full": _traced(300, 999, 9999), "tiny": _traced(36)})
