"""Times the gradient of `examples/fermions.py`, on fermions, on bosons, or on symmray.

Fermions and bosons converge differently, so each call makes the same number of moves
and of GMRES's steps. It starts from the environment that the first call found.
symmray also needs quimb.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax

from benchmarks.harness import Options, Report, Suite, overridden
from examples import fermions
from jax_cutensor import sparse

_MOVES, _STEPS = 10, 10


class Case(NamedTuple):
    bond: int
    chi: int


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
        from benchmarks.programs import on_symmray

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


def _run(cases: dict[str, Case], options: Options, report: Report) -> None:
    add_row = report.table("program | first call, s | later calls, s")
    for name, case in cases.items():
        if name == "symmray" and not report.can_import(["symmray", "quimb"], name):
            continue
        with (
            jax.enable_x64(True),
            _program(name, *overridden(case, options)) as (site, start),
        ):
            gradient = jax.jit(
                jax.value_and_grad(functools.partial(fermions.energy), has_aux=True)
            )
            seconds = []
            for _ in range(4):
                began = time.perf_counter()
                (energy, start), slope = jax.block_until_ready(gradient(site, start))
                seconds.append(time.perf_counter() - began)
            energy, norm = float(energy), float(slope.norm())
        add_row(name, seconds[0], statistics.median(seconds[1:]))
        report.note(f"{name}: E = {energy:.10f}, gradient {norm:.8f}.")
        if name != "bosons":
            report.agree("energies", energy, 1e-4)
            report.agree("gradients", norm, 1e-4)


_NAMES = "fermions", "bosons", "symmray"
SUITE = Suite(
    _run,
    {
        "full": dict.fromkeys(_NAMES, Case(4, 64)),
        "tiny": dict.fromkeys(_NAMES, Case(2, 4)),
    },
    {flag: {"type": int} for flag in ("--bond", "--chi")},
)
