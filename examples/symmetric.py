"""A U(1) effective Hamiltonian of the Heisenberg chain, applied block by block.

    python examples/symmetric.py
    python examples/symmetric.py --sites 20    # For a GPU.

The middle site of the chain lies between two exact environments, as in DMRG with no
truncation. The energy's gradient is a `BlockSparse` too, and leads to the ground state.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_cutensor import sparse
from jax_cutensor.sparse import BlockSparse

Dense = NDArray[np.float64]

SPINS = np.array([1, -1])  # Twice Sz, so that charges are integers.
CHANNELS = np.array([0, 2, -2, 0, 0])  # What each of the MPO's bonds has added to that.


def site_operator() -> Dense:
    """W[left, right, bra, ket]. A term starts in channel 0, and ends in channel 4."""
    up, z = np.array([[0.0, 1], [0, 0]]), np.diag([0.5, -0.5])
    w = np.zeros((5, 5, 2, 2))
    w[0, :4] = np.eye(2), up, up.T, z
    w[1:, 4] = up.T / 2, up / 2, z, np.eye(2)
    return w


def environment(w: Dense, sites: int, first: int) -> tuple[Dense, NDArray[np.int64]]:
    """E[bra, channel, ket] of so many sites, and the charge of each of their states."""
    block, charges = np.eye(5)[first].reshape(1, 5, 1), np.zeros(1, np.int64)
    for _ in range(sites):
        charges = np.add.outer(charges, SPINS).ravel()
        block = np.einsum("avb,vwst->aswbt", block, w)
        block = block.reshape(len(charges), 5, len(charges))
    return block, charges


def symmetric(
    array: Dense, charges: list[NDArray[np.int64]], signs: list[int]
) -> BlockSparse:
    """Sorts each axis by charge, and keeps the blocks that conserve it."""
    array = array[np.ix_(*(np.argsort(axis, kind="stable") for axis in charges))]
    sectors, sections = zip(
        *(np.unique(c, return_counts=True) for c in charges), strict=True
    )
    return BlockSparse.from_dense(
        array, sections, sparse.allowed_blocks(sectors, signs)
    )


def ground_energy(sites: int, steps: int) -> float:
    w = site_operator()
    left, a = environment(w, sites // 2, first=0)
    right, b = environment(w.swapaxes(0, 1), sites // 2 - 1, first=4)
    hamiltonian = (
        symmetric(left, [a, CHANNELS, a], [1, -1, -1]),
        symmetric(w, [CHANNELS, CHANNELS, SPINS, SPINS], [1, -1, 1, -1]),
        symmetric(right, [b, CHANNELS, b], [1, 1, -1]),
    )
    guess = np.random.default_rng(0).standard_normal((len(a), 2, len(b)))
    state = symmetric(guess, [a, SPINS, b], [1, 1, 1])

    def energy(state: BlockSparse, *hamiltonian: BlockSparse) -> jax.Array:
        applied = sparse.contract("avb,vwst,cwd,btd->asc", *hamiltonian, state)
        overlap: jax.Array = sparse.contract("asc,asc->", state.conj(), applied)
        return overlap / jnp.vdot(state.data, state.data)

    @jax.jit
    def descend(state: BlockSparse, *hamiltonian: BlockSparse) -> BlockSparse:
        state = jax.tree.map(lambda x: x / jnp.linalg.norm(x), state)
        gradient = jax.grad(energy)(state, *hamiltonian)
        moved: BlockSparse = jax.tree.map(lambda x, g: x - g / sites, state, gradient)
        return moved

    for _ in range(steps):
        state = descend(state, *hamiltonian)
    return float(energy(state, *hamiltonian))


def main() -> None:
    parser = argparse.ArgumentParser(
        description="The Heisenberg chain with U(1) blocks."
    )
    parser.add_argument("--sites", type=int, default=8, help="an even number")
    parser.add_argument("--steps", type=int, default=500, help="of gradient descent")
    args = parser.parse_args()
    if args.sites < 2 or args.sites % 2:
        parser.error("needs an even number of sites")

    jax.config.update("jax_enable_x64", True)
    print(f"energy: {ground_energy(args.sites, args.steps):.10f}")


if __name__ == "__main__":
    main()
