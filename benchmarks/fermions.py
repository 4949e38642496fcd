"""Times the gradient of `examples/fermions.py`, on fermions, on bosons, or on symmray.

    python -m benchmarks.fermions fermions bosons
    python -m benchmarks.fermions symmray    # It needs symmray.

Fermions and bosons converge differently, so each call makes the same number of moves
and of GMRES's steps. It starts from the environment that the first call found.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax

from examples import fermions
from jax_cutensor import sparse

_MOVES, _STEPS = 10, 10


@contextlib.contextmanager
def _program(name: str, bond: int, chi: int) -> Iterator[tuple[Any, Any]]:
    """The arguments of `fermions.energy`, while that runs as the name says."""
    arguments: Any = fermions.guess(bond, chi, fermionic=name != "bosons")
    gmres = functools.partial(
        jax.scipy.sparse.linalg.gmres, tol=0, restart=_STEPS, maxiter=1
    )
    changes: dict[str, Any] = {
        "TOLERANCE": -1.0,
        "MOST_MOVES": _MOVES,
        "gmres": lambda *xs: gmres(*xs, solve_method="incremental")[0],
    }
    if name == "symmray":
        from benchmarks import on_symmray

        hamiltonian = on_symmray.Tensor.of(
            fermions.bond_hamiltonian(arguments[0].legs[0])
        )
        changes |= {"sparse": on_symmray, "bond_hamiltonian": lambda _: hamiltonian}
        arguments = jax.tree.map(
            on_symmray.Tensor.of,
            arguments,
            is_leaf=lambda x: isinstance(x, sparse.BlockSparse),
        )
    with mock.patch.multiple(fermions, **changes):
        yield arguments


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=["fermions", "bosons", "symmray"])
    parser.add_argument("--bond", type=int, default=4)
    parser.add_argument("--chi", type=int, default=64)
    parsed = parser.parse_args(arguments)
    for name in parsed.names:
        with (
            jax.enable_x64(True),
            _program(name, parsed.bond, parsed.chi) as (site, start),
        ):
            gradient = jax.jit(
                jax.value_and_grad(functools.partial(fermions.energy), has_aux=True)
            )
            seconds = []
            for _ in range(4):
                began = time.perf_counter()
                (energy, start), slope = jax.block_until_ready(gradient(site, start))
                seconds.append(time.perf_counter() - began)
            print(
                f"{name} on {jax.devices()[0].device_kind}: "
                f"first call {seconds[0]:.1f} s, "
                f"then {statistics.median(seconds[1:]):.3f} s; E = {energy:.10f}, "
                f"gradient {slope.norm():.8f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
