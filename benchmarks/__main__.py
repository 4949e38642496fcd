"""Lists the suites and the tools, or runs one."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

# For each section of docs/performance.md, the suites that fill it: where each is, and
# what it measures. Only the one that runs is imported, as some need other libraries.
SUITES = {
    "Programs": {
        "programs": ("programs:CONTRACT", "five programs written with contract"),
        "sizes": ("programs:SIZES", "the same at four more sizes, for the plot"),
    },
    "Under accelerate": {
        "accelerate": ("programs:ACCELERATE", "the same programs, in plain JAX"),
        "circuits": ("programs:CIRCUITS", "circuits, also on other libraries"),
        "simulator": ("simulator:SUITE", "a circuit, beside cuStateVec"),
        "sums": ("sums:SUITE", "large products that are added to a total"),
    },
    "Solvers": {
        "solvers": ("solvers:SUITE", "JAX's SVD, QR and eigh, under accelerate"),
        "solver-programs": ("programs:SOLVERS", "TEBD, CTMRG and a circuit on an MPS"),
        "small-values": ("small_values:SUITE", "the errors of small singular values"),
    },
    "Factorisations": {
        "factorisations": ("factorisations:SUITE", "truncated SVDs, and gradients"),
    },
    "Pairs": {
        "pairs": ("pairs:PAIRS", "large contractions of two tensors"),
    },
    "Large products": {
        "products": ("pairs:PRODUCTS", "complex and emulated matrix products"),
    },
    "Paths": {
        "paths": ("paths:SEARCH", "four libraries' searches for a path"),
        "tracing": ("paths:TRACING", "tracing and lowering on a given path"),
    },
    "Networks": {
        "networks": ("networks:SUITE", "whole networks, beside cuQuantum"),
    },
    "Block-sparse": {
        "block-sparse": ("block_sparse:SUITE", "DMRG's effective Hamiltonian"),
        "sweeps": ("dmrg:SWEEPS", "DMRG on a chain, beside TeNPy"),
        "cylinder": ("dmrg:CYLINDER", "a step of DMRG on a cylinder, beside TeNPy"),
        "tebd": ("tebd:SUITE", "eager TEBD on a CPU, and its memory"),
        "fermions": ("fermions:SUITE", "an iPEPS, beside symmray (needs quimb)"),
    },
    "Small pairs": {
        "small-pairs": ("small_pairs:SUITE", "an eager call, and a step under jit"),
    },
}
TOOLS = {
    "plot-speed": ("plots:speed", "draws docs/speed.png from the rows of pairs"),
    "plot-sizes": ("plots:sizes", "draws docs/sizes.png from programs and sizes"),
    "draw": ("draw:main", "prints a file of random pairs"),
    "fit": ("fit:main", "fits the kernels' cost models to timings"),
}


def _listing() -> str:
    lines = [f"{'suite':16} {'section':17} what it measures"]
    for section, suites in SUITES.items():
        lines += [f"{name:16} {section:17} {x}" for name, (_, x) in suites.items()]
    lines += ["", "tool", *(f"{name:16} {x}" for name, (_, x) in TOOLS.items())]
    return "\n".join(lines)


def main(argv: Sequence[str]) -> int:
    folders = [*(("suites", each) for each in SUITES.values()), ("tools", TOOLS)]
    commands = {
        name: (f"benchmarks.{folder}.{target}", summary)
        for folder, entries in folders
        for name, (target, summary) in entries.items()
    }
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        usage="%(prog)s NAME [--size tiny] [--only CASE ...] [--list] [--help]",
        description="Each suite prints tables for a section of docs/performance.md.",
        epilog=_listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=commands, help=argparse.SUPPRESS)
    name = parser.parse_args(argv[:1] or ["--help"]).name
    target, summary = commands[name]
    parser = argparse.ArgumentParser(f"{parser.prog} {name}", description=summary)
    return int(pkgutil.resolve_name(target)(parser, argv[1:]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
