"""Two-site DMRG for the open Hubbard chain at half filling, with U(1) x U(1).

    python examples/hubbard.py
    python examples/hubbard.py --sites 12 --bond 1000    # For a GPU.

A charge is the number of electrons with spin up, and with spin down. The legs are
fermionic, so they keep track of every sign. Truncation gives each bond new sectors, so
nothing here is under `jit`.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_cutensor import sparse
from jax_cutensor.sparse import BlockSparse, Leg

HOPPING, REPULSION = 1.0, 4.0
LANCZOS_STEPS = 10

electrons = functools.partial(Leg, fermionic=(True, True))


def creators() -> list[BlockSparse]:
    """The operators that add an electron of each spin to a site."""
    up, down = (electrons([(0, 0), one], [1, 1]) for one in [(1, 0), (0, 1)])
    add_up, add_down = (
        sparse.symmetric(np.eye(2, k=-1), [x, x.dual()], x.charges[1])
        for x in (up, down)
    )
    both = (
        sparse.contract("ac,bd->abcd", *factors)
        for factors in [(add_up, sparse.eye(down)), (sparse.eye(up), add_down)]
    )
    return [sparse.fuse(sparse.fuse(x, (0, 1)), (1, 2)) for x in both]


def site_operator() -> BlockSparse:
    """The MPO's tensor W[left, out, in, right].

    A term starts in channel 0 of its bond and ends in channel 1. In the others, an
    electron is on its way to the next site.
    """
    up, down = (sparse.contract("us,tv->uvst", x, x.conj()) for x in creators())
    hops = -HOPPING * (up + down + (up + down).conj().transpose((2, 3, 0, 1)))
    leave, _, arrive = sparse.svd("uvst->usx,xvt", hops, cutoff=1e-9, absorb="left")
    ways, site, _ = arrive.legs
    channels = electrons([(0, 0), *ways.charges], [2, *ways.extents])
    w = np.zeros((6, 4, 4, 6))
    w[0, ..., 0] = w[1, ..., 1] = np.eye(4)
    w[0, ..., 1] = np.diag([REPULSION * math.prod(charge) for charge in site.charges])
    w[0, ..., 2:], w[2:, ..., 1] = leave.todense(), arrive.todense()
    return sparse.symmetric(w, [channels, site, site.dual(), channels.dual()])


def bond_leg(left: int, right: int, bond: int) -> Leg:
    """About `bond` states between so many sites, shared out as in a generic state."""
    half, extents = (left + right) // 2, {}
    for charge in itertools.product(range(min(left, half) + 1), repeat=2):
        before = math.prod(math.comb(left, n) for n in charge)
        after = math.prod(math.comb(right, half - n) for n in charge)
        if after:
            extents[charge] = min(before, after)
    share = min(1, bond / sum(extents.values()))
    return electrons(extents, [math.ceil(share * n) for n in extents.values()])


def boundary(leg: Leg, channels: Leg, channel: int) -> BlockSparse:
    """E[bra, channel, ket] beyond an end of the chain, whose last legs are these."""
    only = np.eye(sum(channels.extents))[channel].reshape(1, -1, 1)
    return sparse.symmetric(only, [leg, channels.dual(), leg.dual()])


def extend_left(left: BlockSparse, site: BlockSparse, w: BlockSparse) -> Any:
    t = sparse.contract("awb,bsc->awsc", left, site)
    t = sparse.contract("awsc,wusx->auxc", t, w)
    return sparse.contract("auxc,aud->dxc", t, site.conj())


def extend_right(right: BlockSparse, site: BlockSparse, w: BlockSparse) -> Any:
    t = sparse.contract("bsc,dxc->bsxd", site, right)
    t = sparse.contract("bsxd,wusx->bwud", t, w)
    return sparse.contract("bwud,aud->awb", t, site.conj())


def lowest(
    apply: Callable[[BlockSparse], BlockSparse], start: BlockSparse
) -> tuple[float, BlockSparse]:
    """The lowest eigenvalue and its vector, after a few steps of Lanczos."""
    basis, matrix = [start / float(start.norm())], np.zeros((LANCZOS_STEPS,) * 2)
    for step in range(LANCZOS_STEPS):
        image = apply(basis[step])
        matrix[step, step] = float(sparse.vdot(basis[step], image))
        for earlier in range(max(step - 1, 0), step + 1):
            image -= float(matrix[step, earlier]) * basis[earlier]
        norm = float(image.norm())
        if step + 1 == LANCZOS_STEPS or norm < 1e-7:
            break
        matrix[step + 1, step] = norm
        basis.append(image / norm)
    values, vectors = np.linalg.eigh(matrix[: len(basis), : len(basis)])
    first, *rest = (c * v for c, v in zip(vectors[:, 0].tolist(), basis, strict=True))
    return float(values[0]), sum(rest, first)


class Chain:
    """An MPS, with an MPO and the environments to the left and right of each site."""

    def __init__(self, mpo: list[Any], bonds: list[Leg], rank: int) -> None:
        """A random state on these bonds, whose tensors are right isometries."""
        self.mpo, self.rank, self.mps = mpo, rank, dict[int, Any]()
        leg = bonds[-1].dual()
        self.left = {0: boundary(bonds[0], mpo[0].legs[0], 0)}
        self.right = {len(mpo) - 1: boundary(leg, mpo[-1].legs[-1], 1)}
        for i, w in reversed(list(enumerate(mpo))):
            tensor = sparse.random(jax.random.key(i), [bonds[i], w.legs[1], leg])
            self.mps[i] = sparse.svd("asb->ax,xsb", tensor)[2]
            self.right[i - 1] = extend_right(self.right[i], self.mps[i], w)
            leg = self.mps[i].legs[0].dual()

    def update(self, i: int, moves_right: bool) -> float:
        """Optimises sites `i` and `i + 1`, and leaves the weights on the next one."""
        # The state's last leg is a bra, on which the inner product needs a twist.
        left, right = self.left[i], sparse.twist(self.right[i + 1], 0)

        def hamiltonian(psi: BlockSparse) -> Any:
            t = sparse.contract("awb,bstc->awstc", left, psi)
            t = sparse.contract("awstc,wusx->auxtc", t, self.mpo[i])
            t = sparse.contract("auxtc,xvty->auvyc", t, self.mpo[i + 1])
            return sparse.contract("auvyc,dyc->auvd", t, right)

        start = sparse.contract("asb,btc->astc", self.mps[i], self.mps[i + 1])
        energy, psi = lowest(hamiltonian, start)
        absorb = "right" if moves_right else "left"
        first, _, second = sparse.svd("astc->asx,xtc", psi, self.rank, absorb=absorb)
        self.mps[i], self.mps[i + 1] = first, second
        if moves_right:
            self.left[i + 1] = extend_left(left, first, self.mpo[i])
        else:
            self.right[i] = extend_right(self.right[i + 1], second, self.mpo[i + 1])
        return energy

    def sweep(self) -> float:
        """Goes to the right and back, and returns the last energy."""
        last = len(self.mps) - 2
        for i in range(last):
            self.update(i, moves_right=True)
        for i in range(last, 0, -1):
            energy = self.update(i, moves_right=False)
        return energy


def random_chain(sites: int, bond: int) -> Chain:
    bonds = [bond_leg(i, sites - i, bond) for i in range(sites + 1)]
    return Chain([site_operator()] * sites, bonds, bond)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=6)
    parser.add_argument("--bond", type=int, default=256)
    parser.add_argument("--sweeps", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.sites < 4 or arguments.sites % 2:
        parser.error("--sites must be even, and at least 4")
    jax.config.update("jax_enable_x64", True)
    chain = random_chain(arguments.sites, arguments.bond)
    for number in range(1, arguments.sweeps + 1):
        print(f"sweep {number}  E = {chain.sweep():.12f}")


if __name__ == "__main__":
    main()
