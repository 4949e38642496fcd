"""The gradient through CTMRG moves whose projectors come from a truncated SVD.

The state is a complex iPEPS that is symmetric under rotations but not reflections, so
one corner and one edge describe its environment, and the corner is not Hermitian.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.programs.workloads import Einsum

Environment: TypeAlias = tuple[Array, Array]

# Each state of a bond has this share of the weight of the one before. Weights that fall
# are what makes a truncation meaningful, and a simple update leaves such weights.
_SCHMIDT_RATIO = 0.8


class Library(NamedTuple):
    """An einsum, and an SVD of a matrix that keeps a given number of triplets."""

    einsum: Einsum
    svd: Callable[[Array, int], tuple[Array, Array, Array]]


def start(bond: int, chi: int) -> tuple[Array, Environment]:
    """A site (spin, up, left, down, right), and a random corner and edge."""
    rng = np.random.default_rng(6)

    def normal(*shape: int) -> Array:
        return jnp.asarray(rng.standard_normal((*shape, 2)) @ np.array([1, 1j]))

    site = np.array(normal(2, bond, bond, bond, bond))
    site[0, 0, 0, 0, 0] = 4
    for _ in range(4):
        site = site.transpose(0, 2, 3, 4, 1) * _SCHMIDT_RATIO ** (np.arange(bond) / 2)
    turns = (site.transpose(0, *np.roll([1, 2, 3, 4], turn)) for turn in range(4))
    return jnp.asarray(sum(turns)), (normal(chi, chi), normal(chi, bond, bond, chi))


def converge(
    library: Library, moves: int, site: Array, environment: Environment
) -> Environment:
    einsum = library.einsum

    def absorb(tensor: Array) -> Array:
        half = einsum("auUlLb,puldr->aULbpdr", tensor, site)
        return einsum("aULbpdr,pULDR->adDbrR", half, site.conj())

    def move(environment: Environment, _: None) -> tuple[Environment, None]:
        corner, edge = environment
        grown = absorb(einsum("xy,alLx,yuUb->auUlLb", corner, edge, edge))
        quarter = grown.reshape(edge.size // len(edge), -1)
        u, s, vh = library.svd(einsum("ij,jk->ik", quarter, quarter), len(corner))
        # These two multiply to the identity, and truncate the bond between quarters.
        into = einsum("ij,xj->ix", quarter, vh.conj()) * lax.rsqrt(s)
        out_of = einsum("ix,ij->jx", u.conj(), quarter) * lax.rsqrt(s)
        corner = einsum("ix,ij,jy->xy", out_of, quarter, into)
        into, out_of = into.reshape(edge.shape), out_of.reshape(edge.shape)
        strip = absorb(einsum("alLx,xuUy->auUlLy", edge, into))
        edge = einsum("adDyrR,adDx->xrRy", strip, out_of)
        return (corner / jnp.linalg.norm(corner), edge / jnp.linalg.norm(edge)), None

    return lax.scan(move, environment, length=moves)[0]


def magnetisation(
    library: Library, moves: int, site: Array, environment: Environment
) -> Array:
    """The spin's mean along x and z after some moves. No gauge changes it."""
    einsum = library.einsum
    corner, edge = converge(library, moves, site, environment)
    side = einsum("xa,alLb->xlLb", corner, edge)
    half = einsum("alLx,xuUb->auUlLb", side, side)
    top = einsum("auUlLb,puldr->aULbpdr", half, site)
    hole = einsum("aULbpdr,bdDrRa->pULDR", top, half)
    density = einsum("pULDR,qULDR->pq", hole, site.conj())
    return ((density[0, 0] - density[1, 1] + 2 * density[0, 1]) / density.trace()).real


def gradient(library: Library, moves: int) -> Callable[..., tuple[Array, Array]]:
    return jax.value_and_grad(lambda *xs: magnetisation(library, moves, *xs))
