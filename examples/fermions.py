"""A fermionic iPEPS for a gapped superconductor, optimised through CTMRG's fixed point.

    python examples/fermions.py
    python examples/fermions.py --bond 4 --chi 64    # For a GPU.

Spinless fermions hop and pair on the square lattice, so only their parity is conserved.
Each side of a site has a ket and a bra, in that order. The four directions then have
the same legs, so their tensors are stacked, and `vmap` moves them all at once.
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import lax

from jax_cutensor import sparse
from jax_cutensor.sparse import BlockSparse, Leg

PAIRING, POTENTIAL = 1.0, 6.0  # In units of the hopping. The gap closes at 4.
CUTOFF, TOLERANCE, MOST_MOVES = 1e-12, 1e-10, 200


def parity_leg(size: int, fermionic: bool = True) -> Leg:
    return Leg([0, 1], [size - size // 2, size // 2], modulus=2, fermionic=fermionic)


def exact_energy() -> float:
    """That of a site, from Bogoliubov's quasiparticles."""
    x, y = np.meshgrid(*[np.linspace(0, 2 * np.pi, 200, endpoint=False)] * 2)
    band = POTENTIAL - 2 * (np.cos(x) + np.cos(y))
    gap = 2 * PAIRING * (np.sin(x) + np.sin(y))
    return float(np.mean(band - np.hypot(band, gap)) / 2)


def bond_hamiltonian(mode: Leg) -> Any:
    """H[out, out, in, in] of two neighbours, with a quarter of each one's potential."""
    both = functools.partial(sparse.contract, "ac,bd->abcd")
    create = sparse.symmetric(np.eye(2, k=-1), [mode, mode.dual()], total=1)
    remove, one = create.conj().transpose(), sparse.eye(mode)
    number = sparse.contract("ab,bc->ac", create, remove)
    half = PAIRING * both(create, create) - both(create, remove)
    half += POTENTIAL / 8 * (both(number, one) + both(one, number))
    return half + half.conj().transpose((2, 3, 0, 1))


class Environment(NamedTuple):
    """Each has a stack of four, clockwise from the left edge and the corner above it.

    Attributes:
      projectors: those of the last move, whose basis the next one keeps.
    """

    corners: BlockSparse
    edges: BlockSparse
    projectors: BlockSparse


def turned(stack: Any, quarters: int) -> Any:
    """What each direction sees so many quarter turns further on."""
    return jax.tree.map(lambda x: jnp.roll(x, -quarters, 0), stack)


def stacked(tensors: list[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *tensors)


def sandwiches(site: BlockSparse) -> Any:
    """The site between its ket and its bra, as seen from each direction."""
    sides = ["lL", "uU", "Rr", "Dd"]
    outputs = ("".join(sides[n:] + sides[:n]) for n in range(4))
    return stacked(
        [sparse.contract(f"slurd,SLURD->sS{x}", site, site.conj()) for x in outputs]
    )


def as_matrix(tensor: Any) -> BlockSparse:
    """Fuses the first three axes, and the next three."""
    return sparse.fuse(sparse.fuse(tensor, (3, 4, 5)), (0, 1, 2))


@jax.vmap
def enlarged(corner: Any, left: Any, top: Any, sandwich: Any) -> tuple[Any, Any]:
    """The corner and the top edge, each with one more site."""
    edge = sparse.contract("iUuo,sslLuURrDd->ilLorRDd", top, sandwich)
    side = sparse.contract("iLlx,xy->iLly", left, corner)
    quarter = sparse.contract("iLly,ylLorRDd->iDdorR", side, edge)
    return as_matrix(quarter), as_matrix(edge)


def move(site: BlockSparse, old: Environment) -> Environment:
    """Grows the environment in every direction, and cuts its bonds back."""
    bond = jax.tree.map(lambda x: x[0], old.corners).legs[0]

    @jax.vmap
    def projectors(first: Any, second: Any, earlier: Any) -> tuple[Any, Any]:
        half = sparse.contract("ab,bc->ac", first, second)
        u, _, vh = sparse.svd("ac->ax,xc", half, bond, CUTOFF, absorb=(-0.5, -0.5))
        into = sparse.contract("bc,xc->bx", second, vh.conj())
        out_of = sparse.contract("ax,ab->xb", u.conj(), first)
        # The bond's basis is free, and only a steady one makes a fixed point.
        overlap = lax.stop_gradient(sparse.contract("yb,bx->yx", earlier, into))
        u, _, vh = sparse.svd("yx->yz,zx", overlap)
        turn = sparse.contract("yz,zx->yx", u, vh)
        return (
            sparse.contract("bx,yx->by", into, turn.conj()),
            sparse.contract("yx,xb->yb", turn, out_of),
        )

    @jax.vmap
    def projected(out_of: Any, tensor: Any, into: Any) -> Any:
        smaller = sparse.contract("xa,ab...,by->x...y", out_of, tensor, into)
        return smaller / smaller.norm()

    quarters, edges = enlarged(
        old.corners, old.edges, turned(old.edges, 1), sandwiches(site)
    )
    into, out_of = projectors(quarters, turned(quarters, 1), old.projectors)
    return Environment(
        projected(turned(out_of, -1), quarters, into),
        turned(projected(out_of, edges, into), -1),
        lax.stop_gradient(out_of),
    )


def gmres(linear: Any, target: Any) -> Any:
    settings: Any = {"tol": 1e-8, "maxiter": 5, "solve_method": "incremental"}
    return jax.scipy.sparse.linalg.gmres(linear, target, **settings)[0]


@jax.custom_vjp
def converged(site: BlockSparse, start: Environment) -> Environment:
    """CTMRG's fixed point. Its gradient is a linear solve, which stores no moves."""

    def goes_on(state: tuple[Environment, Any, Any]) -> Any:
        return (state[1] > TOLERANCE) & (state[2] < MOST_MOVES)

    def step(state: tuple[Environment, Any, Any]) -> tuple[Environment, Any, Any]:
        new = move(site, state[0])
        return new, abs(new.corners.data - state[0].corners.data).max(), state[2] + 1

    return lax.while_loop(goes_on, step, (start, jnp.inf, 0))[0]


def converged_forward(site: BlockSparse, start: Environment) -> Any:
    found = converged(site, start)
    return found, (site, found)


def converged_backward(saved: Any, cotangent: Environment) -> Any:
    """Sums the cotangent's pullbacks through 0, 1, 2, ... moves: a geometric series."""
    _, pull_back = jax.vjp(move, *saved)

    def less_its_pullback(x: Environment) -> Any:
        return jax.tree.map(jnp.subtract, x, pull_back(x)[1])

    return pull_back(gmres(less_its_pullback, cotangent))[0], None


converged.defvjp(converged_forward, converged_backward)


def energy(site: BlockSparse, start: Environment) -> tuple[jax.Array, Environment]:
    """That of a site, and the environment from which the next search can start."""

    @jax.vmap
    def half(
        below: Any, bottom: Any, left: Any, above: Any, top: Any, middle: Any
    ) -> Any:
        rim = sparse.contract("idDw,wx,xLly,yz->idDLlz", bottom, below, left, above)
        return sparse.contract("idDLlz,zUuo,sSlLuURrDd->sSiRro", rim, top, middle)

    @jax.vmap
    def of_bond(first: Any, second: Any) -> Any:
        density = sparse.contract("sSiRro,tTorRi->stST", first, second)
        return sparse.contract("STst,stST->", hamiltonian, density) / sparse.contract(
            "stst->", density
        )

    assert site.legs
    hamiltonian, found = bond_hamiltonian(site.legs[0]), converged(site, start)
    corners, edges, _ = found
    rim = turned(corners, -1), turned(edges, -1), edges, corners, turned(edges, 1)
    halves = half(*rim, sandwiches(site))
    first, second = (jax.tree.map(lambda x, n=n: x[n : n + 2], halves) for n in (0, 2))
    return of_bond(first, second).sum(), found


def guess(
    bond: int, chi: int, fermionic: bool = True
) -> tuple[BlockSparse, Environment]:
    """A state near the empty lattice, and the environment of an open boundary."""
    mode, inner, outer, edge = (parity_leg(n, fermionic) for n in (2, bond, chi, 1))
    legs = [mode, inner, inner, inner.dual(), inner.dual()]
    empty = sparse.symmetric(np.ones((1,) * 5), [edge] * 3 + [edge.dual()] * 2)
    site = sparse.embed(empty, legs) + sparse.random(jax.random.key(0), legs) / (
        3 * bond**2
    )

    corner = sparse.embed(sparse.eye(edge), [outer, outer.dual()])
    side = sparse.contract("io,kb->ikbo", corner, sparse.eye(inner))
    projector = sparse.zeros([outer, outer.dual(), inner.dual(), inner])
    tensors = corner, side, sparse.fuse(projector, (1, 2, 3))
    return site, Environment(*(stacked([x] * 4) for x in tensors))


with_gradient = jax.jit(jax.value_and_grad(energy, has_aux=True))


def lowest_energy(site: BlockSparse, environment: Environment, steps: int) -> float:
    def loss(data: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal environment
        trial = jax.tree.map(lambda _: jnp.asarray(data), site)
        (value, environment), gradient = with_gradient(trial, environment)
        return float(value), np.asarray(gradient.data)

    settings = {"jac": True, "method": "L-BFGS-B", "options": {"maxiter": steps}}
    return float(scipy.optimize.minimize(loss, site.data, **settings).fun)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bond", type=int, default=2)
    parser.add_argument("--chi", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    if min(arguments.bond, arguments.chi) < 2:
        parser.error("--bond and --chi must be at least 2")
    jax.config.update("jax_enable_x64", True)
    found = lowest_energy(*guess(arguments.bond, arguments.chi), arguments.steps)
    print(f"exact {exact_energy():.6f}  iPEPS {found:.6f}")


if __name__ == "__main__":
    main()
