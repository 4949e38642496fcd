"""Times two-site DMRG for the Hubbard model, ours and TeNPy's on the CPU.

Our sweeps are `examples/hubbard.py`'s, from a random state at the full bond. TeNPy
first grows its bond from a product state. Both then update each pair of sites once in
each direction, with as many steps of Lanczos, and truncate only by the bond.

On a cylinder, a step is ten products of Lanczos, the truncation and the next
environment. Both sides take it from the same tensors, which a few steps of ours have
made from a random state.
"""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax

from benchmarks.harness import Options, Report, Suite, overridden, timing
from benchmarks.programs.hubbard import in_the_middle, tenpy_step
from examples import hubbard

_MOST_GROWING_SWEEPS = 12
_SWEEPS = 2


class Chain(NamedTuple):
    sites: int
    bond: int


class Cylinder(NamedTuple):
    length: int
    around: int
    bond: int
    threads: Sequence[int]


def _our_sweeps(sites: int, bond: int, report: Report) -> tuple[list[float], float]:
    jax.config.update("jax_enable_x64", True)
    with timing.stopwatch() as watch:
        chain = hubbard.random_chain(sites, bond)
    watches = [watch]
    for _ in range(_SWEEPS):
        with timing.stopwatch() as watch:
            energy = chain.sweep()
        watches.append(watch)
    bonds = [chain.mps[i].shape[0] for i in range(1, sites)]
    report.note(f"Ours: {'; '.join(map(str, watches))}. The bonds are {bonds}.")
    return [x.seconds for x in watches], energy


def _tenpy_sweeps(sites: int, bond: int, report: Report) -> tuple[list[float], float]:
    import tenpy

    start = time.perf_counter()
    couplings = {"t": hubbard.HOPPING, "U": hubbard.REPULSION, "mu": 0.0}
    model = tenpy.FermiHubbardChain(
        {"L": sites, "bc_MPS": "finite", "cons_N": "N", "cons_Sz": "Sz", **couplings}
    )
    psi = tenpy.MPS.from_lat_product_state(model.lat, [["up"], ["down"]])
    steps = hubbard.LANCZOS_STEPS
    settings = {
        "diag_method": "lanczos",
        "lanczos_params": {"N_min": steps, "N_max": steps},
        "trunc_params": {"chi_max": bond, "svd_min": 1e-30, "trunc_cut": None},
    }
    engine = tenpy.TwoSiteDMRGEngine(psi, model, settings)
    for _ in range(_MOST_GROWING_SWEEPS):
        before = psi.chi
        engine.sweep()
        if psi.chi == before:
            break
    seconds = [time.perf_counter() - start]
    for _ in range(_SWEEPS):
        start = time.perf_counter()
        engine.sweep()
        seconds.append(time.perf_counter() - start)
    threads = os.environ.get("OMP_NUM_THREADS", "not set")
    report.note(
        f"TeNPy {tenpy.__version__}: OMP_NUM_THREADS is {threads}. "
        f"The bonds are {list(map(int, psi.chi))}."
    )
    return seconds, float(model.H_MPO.expectation_value(psi))


def _sweeps(cases: dict[str, Chain], _: Options, report: Report) -> None:
    add_row = report.table(
        "program | set-up, s | first sweep, s | second sweep, s | energy"
    )
    ((name, (sites, bond)),) = cases.items()
    title, run = ("ours", _our_sweeps) if name == "ours" else ("TeNPy", _tenpy_sweeps)
    if name == "ours" or report.can_import(["tenpy"], title):
        seconds, energy = run(sites, bond, report)
        add_row(title, *seconds, f"{energy:.10f}")
        # They start from different states, so they agree only as far as they converge.
        report.agree("energies", energy, 1e-4)


def _chains(options: Options) -> dict[str, Chain]:
    size = Chain(4, 16) if options.size == "tiny" else Chain(12, 1000)
    chain = overridden(size, options)
    if chain.sites < 4 or chain.sites % 2:
        raise ValueError("--sites must be even, and at least 4")
    return {"ours": chain, "tenpy": chain}


def _steps(cases: dict[str, Cylinder], options: Options, report: Report) -> None:
    length, around, bond, threads = overridden(cases["step"], options)
    if threads and not report.can_import(["tenpy", "threadpoolctl"], "TeNPy"):
        threads = ()
    add_row = report.table("program | step, s | energy")
    with jax.enable_x64(True):
        with timing.stopwatch() as watch:
            chain, middle = in_the_middle(length, around, bond)
        report.note(f"Setting up: {watch}.")
        with timing.stopwatch() as watch:
            for i in range(middle, middle + 3):
                chain.update(i, moves_right=True)
            for i in reversed(range(middle, middle + 3)):
                chain.update(i, moves_right=False)
        report.note(f"Six steps there and back: {watch}.")
        for i in range(middle, middle + 3):
            if threads and i == middle + 1:
                theirs = tenpy_step(chain, i)
            with timing.stopwatch() as watch:
                energy = chain.update(i, moves_right=True)
                chain.left[i + 1].norm().block_until_ready()
            widest = max(chain.mps[i].legs[-1].extents)
            report.note(
                f"Site {i}: {watch}. E = {energy:.10f}, sections up to {widest}."
            )
            if i == middle + 1:
                add_row("ours", watch.seconds, f"{energy:.10f}")
                report.agree("energies", energy, 1e-8)
    for count in threads:
        import threadpoolctl

        with threadpoolctl.threadpool_limits(count):
            start, energy = time.perf_counter(), theirs()
        seconds = time.perf_counter() - start
        add_row(f"TeNPy, {count} thread{'s' * (count > 1)}", seconds, f"{energy:.10f}")
        report.agree("energies", energy, 1e-8)


_INT = {"type": int}
SWEEPS = Suite(_sweeps, _chains, {"--sites": _INT, "--bond": _INT}, is_isolated=True)
_FULL, _TINY = Cylinder(6, 4, 4000, [8, 16]), Cylinder(3, 2, 20, [1])
_THREADS = {"type": int, "nargs": "*", "help": "TeNPy's. With none, it does not run"}
CYLINDER = Suite(
    _steps,
    {"full": {"step": _FULL}, "tiny": {"step": _TINY}},
    {"--length": _INT, "--around": _INT, "--bond": _INT, "--threads": _THREADS},
)
