"""Times whole sweeps of DMRG for the Hubbard chain, ours or TeNPy's.

    python -m benchmarks.sweep
    python -m benchmarks.sweep --tenpy    # On the CPU. It needs physics-tenpy.

Ours is `examples/hubbard.py`, from a random state at the full bond. TeNPy first grows
its bond from a product state. Both then update each pair of sites once in each
direction, with as many steps of Lanczos, and truncate only by the bond.
"""

import argparse
import contextlib
import os
import pathlib
import platform
import re
import time
from collections.abc import Iterator
from typing import Any

import jax

from examples import hubbard

_COMPILING = "/jax/core/compile/"  # JAX's events for tracing, lowering and compiling.
_MOST_GROWING_SWEEPS = 12


class Stopwatch:
    """Counts the programs that JAX compiles, and the time that it takes over them."""

    def __init__(self) -> None:
        self.programs = 0
        self.spans: list[tuple[float, float]] = []

    def hear(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith(_COMPILING):
            self.programs += "backend_compile" in event
            # A span is reported after those inside it, which must not count twice.
            while self.spans and self.spans[-1][0] >= start_time:
                self.spans.pop()
            self.spans.append((start_time, end_time))


@contextlib.contextmanager
def reported(name: str) -> Iterator[None]:
    watch, start = Stopwatch(), time.perf_counter()
    jax.monitoring.register_event_time_span_listener(watch.hear)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_time_span_listener(watch.hear)
    total, compiling = time.perf_counter() - start, sum(b - a for a, b in watch.spans)
    print(
        f"{name}: {total:.2f} s, with {compiling:.2f} s for {watch.programs} programs",
        flush=True,
    )


def cpu_name() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = found[1] if found else platform.processor()
    return f"{name}, {os.cpu_count()} cores"


def ours(sites: int, bond: int, sweeps: int) -> None:
    jax.config.update("jax_enable_x64", True)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; {cpu_name()}")
    with reported("start"):
        chain = hubbard.random_chain(sites, bond)
    for number in range(1, sweeps + 1):
        with reported(f"sweep {number}"):
            energy = chain.sweep()
        bonds = [chain.mps[i].shape[0] for i in range(1, sites)]
        print(f"  E = {energy:.10f}, bonds {bonds}", flush=True)


def with_tenpy(sites: int, bond: int, sweeps: int) -> None:
    import tenpy

    threads = os.environ.get("OMP_NUM_THREADS", "not set")
    print(f"TeNPy {tenpy.__version__} on {cpu_name()}; OMP_NUM_THREADS {threads}")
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
    print(f"start: {time.perf_counter() - start:.2f} s")
    for number in range(1, sweeps + 1):
        start = time.perf_counter()
        engine.sweep()
        print(f"sweep {number}: {time.perf_counter() - start:.2f} s")
        energy = model.H_MPO.expectation_value(psi)
        print(f"  E = {energy:.10f}, bonds {list(map(int, psi.chi))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=12)
    parser.add_argument("--bond", type=int, default=1000)
    parser.add_argument("--sweeps", type=int, default=1)
    parser.add_argument("--tenpy", action="store_true", help="time TeNPy instead")
    arguments = parser.parse_args()
    if arguments.sites < 4 or arguments.sites % 2:
        parser.error("--sites must be even, and at least 4")
    run = with_tenpy if arguments.tenpy else ours
    run(arguments.sites, arguments.bond, arguments.sweeps)


if __name__ == "__main__":
    main()
