"""A quench of the Heisenberg chain from the Néel state, by TEBD with a U(1) symmetry.

    python examples/tebd.py

The charge is twice S_z. Entanglement makes the bonds grow, and each truncation may give
one new sectors, so nothing here is under `jit`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import sparse
from jax_cutensor.sparse import BlockSparse, Leg

TIME_STEP = 0.1
SPIN = Leg([1, -1], [1, 1])


def gate(time: float) -> BlockSparse:
    """exp(-i time S·S) for two spins. S·S is half their exchange, less a quarter."""
    exchange = np.eye(4)[[0, 2, 1, 3]]
    coupling = (exchange / 2 - np.eye(4) / 4).reshape(2, 2, 2, 2)
    hamiltonian = sparse.symmetric(coupling, [SPIN, SPIN, SPIN.dual(), SPIN.dual()])
    return sparse.funm("uvst->uv", hamiltonian, lambda w: jnp.exp(-1j * time * w))


def neel_site(number: int) -> BlockSparse:
    """Its one block holds spin up on an even site, and spin down on an odd one."""
    before, after = Leg([number % 2], [1]), Leg([1 - number % 2], [1])
    block = {(0, number % 2, 0): np.ones((1, 1, 1), complex)}
    return sparse.symmetric(block, [before, SPIN, after.dual()])


class Chain:
    """An MPS whose weights are on the site at which the next step begins."""

    def __init__(self, sites: int, bond: int, max_discarded: float = 1e-20) -> None:
        self.mps, self.gate = list(map(neel_site, range(sites))), gate(TIME_STEP)
        self.bond, self.max_discarded, self.moves_right = bond, max_discarded, True

    def step(self) -> None:
        """Applies the gate to each bond in turn. The next step comes back again."""
        bonds = range(len(self.mps) - 1)
        for i in bonds if self.moves_right else reversed(bonds):
            psi = sparse.contract("asb,btc->astc", self.mps[i], self.mps[i + 1])
            psi = sparse.contract("uvst,astc->auvc", self.gate, psi)
            self.mps[i], _, self.mps[i + 1] = sparse.svd(
                "auvc->aux,xvc",
                psi / psi.norm(),
                rank=self.bond,
                max_discarded=self.max_discarded,
                absorb="right" if self.moves_right else "left",
            )
        self.moves_right = not self.moves_right

    def end_spin(self) -> float:
        """⟨S_z⟩ on the site that has the weights."""
        site = self.mps[0 if self.moves_right else -1]
        sz = sparse.symmetric(np.diag([0.5, -0.5]), [SPIN, SPIN.dual()])
        return float(sparse.vdot(site, sparse.contract("st,atb->asb", sz, site)).real)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--bond", type=int, default=24)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.sites < 2:
        parser.error("--sites must be at least 2")
    jax.config.update("jax_enable_x64", True)
    chain = Chain(arguments.sites, arguments.bond)
    for number in range(1, arguments.steps + 1):
        chain.step()
        if chain.moves_right:
            bond = max(site.shape[0] for site in chain.mps)
            print(
                f"t = {number * TIME_STEP:.1f}  Sz = {chain.end_spin():+.8f}  {bond=}"
            )


if __name__ == "__main__":
    main()
