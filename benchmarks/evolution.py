"""Times TEBD with a U(1) symmetry outside `jit`, where truncation changes the bonds.

    JAX_PLATFORMS=cpu python -m benchmarks.evolution
    JAX_PLATFORMS=cpu python -m benchmarks.evolution --structures 5000

The second shows whether a process's memory levels off over so many block structures.
"""

import argparse
import pathlib
import re
import statistics
import time
from collections.abc import Sequence

import jax
import numpy as np

from benchmarks import sweep
from examples import tebd
from jax_cutensor import sparse


def evolve(sites: int, bond: int, steps: int) -> None:
    with sweep.reported(f"set-up and {steps} steps"):
        chain = tebd.Chain(sites, bond)
        for _ in range(steps):
            chain.step()
        jax.block_until_ready(chain.mps)
    seconds = []
    with sweep.reported(f"{steps} more"):
        for _ in range(steps):
            start = time.perf_counter()
            chain.step()
            seconds.append(time.perf_counter() - start)
    bonds = [x.shape[0] for x in chain.mps[1:]]
    print(f"  {1e3 * statistics.fmean(seconds):.1f} ms a step, with bonds {bonds}")


def resident_mib() -> float:
    found = re.search(r"VmRSS:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else np.nan


def churn(structures: int) -> None:
    rng, key = np.random.default_rng(0), jax.random.key(0)
    for number in range(1, structures + 1):
        leg = sparse.Leg(range(5), rng.integers(1, 12, 5).tolist())
        site = sparse.random(key, [leg, tebd.SPIN, leg.dual()], total=1)
        both = sparse.contract("asb,btc->astc", site, site)
        u, _, vh = sparse.svd("astc->asx,xtc", both / both.norm(), 12, absorb="left")
        jax.block_until_ready((u + u, vh.conj().transpose()))
        if number % max(1, structures // 10) == 0:
            print(f"{number} structures: {resident_mib():.0f} MiB", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--bond", type=int, default=24)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--structures", type=int, help="watch the memory instead")
    parsed = parser.parse_args(arguments)
    with jax.enable_x64(True):
        print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
        if parsed.structures:
            churn(parsed.structures)
        else:
            evolve(parsed.sites, parsed.bond, parsed.steps)


if __name__ == "__main__":
    main()
