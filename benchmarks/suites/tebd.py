"""Times TEBD with a U(1) symmetry outside `jit`, where truncation changes the bonds.

It runs on the CPU. The second case shows whether a process's memory levels off over
many block structures.
"""

from typing import Any

import jax
import numpy as np
import psutil

from benchmarks.harness import Options, Report, Suite, timing
from examples import tebd
from jax_cutensor import sparse


def _evolve(report: Report, sites: int, bond: int, steps: int) -> None:
    with timing.stopwatch() as first:
        chain = tebd.Chain(sites, bond)
        for _ in range(steps):
            chain.step()
        jax.block_until_ready(chain.mps)
    with timing.stopwatch() as later:
        for _ in range(steps):
            chain.step()
    bonds = [x.shape[0] for x in chain.mps[1:]]
    add_row = report.table(f"compilations | set-up and {steps} steps, s | a step, ms")
    add_row(first.programs, first.seconds, 1e3 * later.seconds / steps)
    report.note(f"Set-up and {steps} steps: {first}. Then: {later}. Bonds: {bonds}.")


def _churn(report: Report, structures: int) -> None:
    memory = {}
    rng, key = np.random.default_rng(0), jax.random.key(0)
    for number in range(1, structures + 1):
        leg = sparse.Leg(range(5), rng.integers(1, 12, 5).tolist())
        site = sparse.random(key, [leg, tebd.SPIN, leg.dual()], total=1)
        both = sparse.contract("asb,btc->astc", site, site)
        u, _, vh = sparse.svd("astc->asx,xtc", both / both.norm(), 12, absorb="left")
        jax.block_until_ready((u + u, vh.conj().transpose()))
        if number % max(1, structures // 10) == 0:
            memory[f"{number:,}"] = psutil.Process().memory_info().rss >> 20
    report.table(" | ".join(["structures", *memory]))("MiB", *memory.values())


def _run(cases: dict[str, Any], _: Options, report: Report) -> None:
    jax.config.update("jax_platforms", "cpu")
    ((function, *arguments),) = cases.values()
    with jax.enable_x64(True):
        function(report, *arguments)


_CASES: dict[str, dict[str, Any]] = {
    "full": {"steps": (_evolve, 10, 24, 10), "memory": (_churn, 5000)},
    "tiny": {"steps": (_evolve, 4, 24, 4), "memory": (_churn, 3)},
}
SUITE = Suite(_run, _CASES, is_isolated=True)
