"""Two-site DMRG on a Hubbard cylinder: random tensors, a real step, and TeNPy's."""

import itertools
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from examples import hubbard
from jax_cutensor import sparse
from jax_cutensor.sparse import BlockSparse, Leg

_SITE = Leg([(0, 0), (0, 1), (1, 0), (1, 1)], [1, 1, 1, 1])
_CHANNELS = [(1, 0), (-1, 0), (0, 1), (0, -1)]


class Case(NamedTuple):
    """A bond of about so many states, with charges up to `reach` either way.

    With no `reach`, nothing is conserved but the parity of the particles.
    """

    bond: int
    reach: int = 6
    dtype: str = "float64"


def _axes(case: Case) -> list[tuple[list[int], list[int]]]:
    """The charges and extents of a bond, a site and an MPO's bond."""
    if not case.reach:
        return [([0, 1], [case.bond // 2] * 2), ([0, 1], [2, 2]), ([0, 1], [2, 4])]
    span = np.arange(-case.reach, case.reach + 1)
    particles, spin = (x.ravel() for x in np.meshgrid(span, span, indexing="ij"))
    weights = np.exp(-(particles**2) / 6 - spin**2 / 7) * ((particles + spin) % 2 == 0)
    extents = np.round(case.bond * weights / weights.sum()).astype(int)
    # One integer holds both charges: thousands of particles, and twice the spin.
    charges = (1000 * particles + spin)[extents > 0]
    return [
        (charges.tolist(), extents[extents > 0].tolist()),
        ([-1000, 1, -1, 1000], [1] * 4),
        ([0, 1001, 999, -999, -1001], [2, 4, 4, 4, 4]),
    ]


def tensors(case: Case) -> Iterator[BlockSparse]:
    """The left environment, the MPO's tensor, the right environment, and the state."""
    bond, site, mpo = _axes(case)
    noise = np.random.default_rng(0).standard_normal((2, 100_003))
    values = noise[0] + 1j * noise[1] if "complex" in case.dtype else noise[0]
    for axes, signs in [
        ([bond, mpo, bond], [1, 1, -1]),
        ([mpo, mpo, site, site], [-1, 1, 1, -1]),
        ([bond, mpo, bond], [-1, -1, 1]),
        ([bond, site, site, bond], [1, 1, 1, -1]),
    ]:
        charges, sections = zip(*axes, strict=True)
        keys = sparse.allowed_blocks(charges, signs, modulus=None if case.reach else 2)
        blocks = {}
        for index, key in enumerate(keys):
            shape = [s[i] for s, i in zip(sections, key, strict=True)]
            blocks[key] = np.resize(values[index:][: np.prod(shape)], shape)
        yield BlockSparse.from_blocks(sections, blocks)


def mpo(length: int, around: int) -> list[BlockSparse]:
    """Its legs are bosonic, as TeNPy's are, so it has Jordan and Wigner's signs.

    The four kinds of hop have a channel each for the last `around` sites.
    """
    create, sign = np.eye(2, k=-1), np.diag([1.0, -1])
    up, down, parity = (
        np.kron(create, np.eye(2)),
        np.kron(sign, create),
        np.kron(sign, sign),
    )
    leaving = up @ parity, parity @ up.T, down @ parity, parity @ down.T
    channels = Leg([(0, 0), *_CHANNELS], [2, *[around] * 4])
    tensors = []
    for site in range(length * around):
        w = np.zeros((2 + 4 * around, 4, 4, 2 + 4 * around))
        w[0, ..., 0] = w[1, ..., 1] = np.eye(4)
        w[0, ..., 1] = hubbard.REPULSION * up @ up.T @ down @ down.T
        row = site % around
        distances = {around, *[1] * (row > 0), *[around - 1] * (row == around - 1)} - {
            0
        }
        for kind, arriving in enumerate([up.T, up, down.T, down]):
            first = 2 + kind * around
            w[0, ..., first] = leaving[kind]
            for distance in range(1, around):
                w[first + distance - 1, ..., first + distance] = parity
            for distance in distances:
                w[first + distance - 1, ..., 1] = -hubbard.HOPPING * arriving
        legs = [channels, _SITE, _SITE.dual(), channels.dual()]
        tensors.append(sparse.symmetric(w, legs))
    return tensors


def bond_leg(left: int, right: int, bond: int) -> Leg:
    """Each charge's share of the bond is its probability in a random state."""
    half, extents = (left + right) // 2, {}
    for charge in itertools.product(range(min(left, half) + 1), repeat=2):
        before = math.prod(math.comb(left, n) for n in charge)
        after = math.prod(math.comb(right, half - n) for n in charge)
        share = before * after / math.comb(left + right, half) ** 2
        if extent := min(before, after, round(bond * share)):
            extents[charge] = extent
    return Leg(extents, extents.values())


def in_the_middle(length: int, around: int, bond: int) -> tuple[hubbard.Chain, int]:
    """A chain whose weights are on the site that it returns too."""
    sites = length * around
    bonds = [bond_leg(i, sites - i, bond) for i in range(sites + 1)]
    chain, middle = hubbard.Chain(mpo(length, around), bonds, bond), sites // 2 - 2
    for i in range(middle):
        chain.mps[i], _, rest = sparse.svd("asb->asx,xb", chain.mps[i], absorb="right")
        chain.mps[i + 1] = sparse.contract("xb,bsc->xsc", rest, chain.mps[i + 1])
        chain.left[i + 1] = hubbard.extend_left(
            chain.left[i], chain.mps[i], chain.mpo[i]
        )
    return chain, middle


def _for_tenpy(tensor: Any, labels: str) -> Any:
    from tenpy.linalg import np_conserved as npc

    group = npc.ChargeInfo([1, 1])
    legs = [
        npc.LegCharge.from_qind(group, np.cumsum([0, *x.extents]), x.charges, x.sign)
        for x in tensor.legs
    ]
    array, rest = npc.zeros(legs, labels=labels.split()), np.asarray(tensor.data)
    for key in tensor.coordinates:
        block = array.get_block(np.array(key), insert=True)
        block[...], rest = rest[: block.size].reshape(block.shape), rest[block.size :]
    return array


def tenpy_step(chain: hubbard.Chain, i: int) -> Any:
    """A function that takes the step at site `i` as TeNPy's DMRG does."""
    from tenpy.algorithms.mps_common import TwoSiteH
    from tenpy.linalg import np_conserved as npc
    from tenpy.linalg.krylov_based import LanczosGroundState
    from tenpy.linalg.truncation import svd_theta

    left = _for_tenpy(chain.left[i], "vR* wR vR")
    right = _for_tenpy(chain.right[i + 1], "vL* wL vL")
    ws = [_for_tenpy(w, "wL p p* wR") for w in chain.mpo[i : i + 2]]
    first, second = (_for_tenpy(chain.mps[i + n], f"vL p{n} vR") for n in (0, 1))
    environment = types.SimpleNamespace(
        get_LP=lambda *_, **__: left,
        get_RP=lambda *_, **__: right,
        H=types.SimpleNamespace(get_W=ws.__getitem__, dtype=np.dtype(float)),
    )

    def step() -> float:
        effective, steps = TwoSiteH(environment, 0), hubbard.LANCZOS_STEPS
        theta = effective.combine_theta(npc.tensordot(first, second, ["vR", "vL"]))
        settings = {"N_min": steps, "N_max": steps}
        energy, theta, _ = LanczosGroundState(effective, theta, settings).run()
        theta = theta.combine_legs([["vL", "p0"], ["p1", "vR"]], qconj=[1, -1])
        truncation = {"chi_max": chain.rank, "svd_min": 1e-30, "trunc_cut": None}
        site = svd_theta(theta, truncation, inner_labels=["vR", "vL"])[0].split_legs()
        t = npc.tensordot(left, site, ["vR", "vL"])
        t = npc.tensordot(ws[0], t, [["p*", "wL"], ["p0", "wR"]])
        npc.tensordot(site.conj(), t, [["p0*", "vL*"], ["p", "vR*"]])
        return float(energy)

    return step
