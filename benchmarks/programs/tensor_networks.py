"""Tensor-network programs that know nothing of us, whose time goes to `jnp.linalg`.

Each takes a size and `wrap` as those of `circuits.py` do. No gauge changes a result.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.programs.workloads import Program, Wrap, unchanged

_X, _I_Y, _Z = np.array([[[0, 1], [1, 0]], [[0, 1], [-1, 0]], [[1, 0], [0, -1]]]) / 2
_XX, _YY, _ZZ = np.kron(_X, _X), -np.kron(_I_Y, _I_Y), np.kron(_Z, _Z)


def _ring(sites: int, bond: int) -> tuple[Array, Array]:
    """Right-canonical tensors, and Schmidt values that fall by five decades."""
    jax.config.update("jax_enable_x64", True)
    weights = np.exp(-11 * np.sqrt(np.arange(bond) / bond))
    weights /= np.linalg.norm(weights)
    noise = np.random.default_rng(0).standard_normal((sites, bond, 2, bond, 2)) @ [
        1,
        1j,
    ]
    isometries = np.linalg.qr((noise * weights).reshape(sites, bond, -1).mT)[0].mT
    tensors = isometries.reshape(sites, bond, 2, bond)
    return jnp.asarray(tensors), jnp.asarray(np.tile(weights, (sites, 1)))


def _xxz(anisotropy: Array) -> tuple[Array, Array]:
    """A bond's Hamiltonian, and its gate for one step of time."""
    energy = _XX + _YY + anisotropy * _ZZ
    w, v = jnp.linalg.eigh(energy)
    gate = (v * jnp.exp(-0.05j * w)) @ v.T
    return energy.reshape(2, 2, 2, 2), gate.reshape(2, 2, 2, 2)


def _update(
    weights: Array, left: Array, right: Array, gate: Array
) -> tuple[Array, ...]:
    """Hastings' step, which divides by no Schmidt value, and the lost weight."""
    bond = len(weights)
    pair = jnp.einsum("stuv,auvc->astc", gate, jnp.tensordot(left, right, 1))
    theta = (weights[:, None, None, None] * pair).reshape(2 * bond, 2 * bond)
    _, s, vh = jnp.linalg.svd(theta, full_matrices=False)
    norm, right = jnp.linalg.norm(s[:bond]), vh[:bond].reshape(right.shape)
    left = jnp.einsum("astc,btc->asb", pair, right.conj()) / norm
    return left, s[:bond] / norm, right, jnp.sum(s[bond:] ** 2) / jnp.sum(s**2)


def _energies(weights: Array, tensors: Array, energy: Array) -> Array:
    theta = jnp.einsum(
        "ia,iasb,ibtc->iastc", weights, tensors, jnp.roll(tensors, -1, 0)
    )
    found = jnp.einsum("iastc,stuv,iauvc->i", theta.conj(), energy, theta)
    return found.real / jnp.sum(abs(theta) ** 2, (1, 2, 3, 4))


def tebd(size: str, wrap: Wrap = unchanged) -> Program:
    """One even and one odd layer of real-time evolution, a bond at a time."""
    sites, bond = {"tiny": (4, 8), "mid": (8, 128), "gpu": (8, 256)}[size]

    def step(stack: Array, spectra: Array, anisotropy: Array) -> Any:
        energy, gate = _xxz(anisotropy)
        tensors, weights, lost = list(stack), list(spectra), []
        for i in [*range(0, sites, 2), *range(1, sites, 2)]:
            j = (i + 1) % sites
            tensors[i], weights[j], tensors[j], share = _update(
                weights[i], tensors[i], tensors[j], gate
            )
            lost.append(share)
        spectra = jnp.stack(weights)
        return _energies(spectra, jnp.stack(tensors), energy), spectra, sum(lost)

    return wrap(step), (*_ring(sites, bond), jnp.asarray(0.7))


def tebd_vmap(size: str, wrap: Wrap = unchanged) -> Program:
    """Four layers under `scan`, with `vmap` over the bonds of each."""
    sites, bond = {"tiny": (4, 8), "mid": (16, 32), "gpu": (16, 128)}[size]

    def evolve(tensors: Array, weights: Array, anisotropy: Array) -> Any:
        energy, gate = _xxz(anisotropy)

        def layer(ring: tuple[Array, Array], _: None) -> Any:
            """Updates the even bonds, and then turns the ring by one site."""
            tensors, weights = ring
            left, middle, right, lost = jax.vmap(_update, (0, 0, 0, None))(
                weights[::2], tensors[::2], tensors[1::2], gate
            )
            ring = (
                tensors.at[::2].set(left).at[1::2].set(right),
                weights.at[1::2].set(middle),
            )
            return tuple(jnp.roll(x, -1, 0) for x in ring), lost.sum()

        (tensors, weights), lost = lax.scan(layer, (tensors, weights), length=4)
        return _energies(weights, tensors, energy), weights, lost

    return wrap(evolve), (*_ring(sites, bond), jnp.asarray(0.7))


@jax.custom_vjp
def _broadened_eigh(matrix: Array) -> tuple[Array, Array]:
    w, v = jnp.linalg.eigh(matrix)
    return w, v


def _broadened_pullback(factors: Any, cotangents: Any) -> tuple[Array]:
    (w, v), (dw, dv) = factors, cotangents
    gaps = w - w[:, None]
    change = v @ (jnp.diag(dw) + gaps / (gaps**2 + 1e-12) * (v.T @ dv)) @ v.T
    return ((change + change.T) / 2,)


_broadened_eigh.defvjp(lambda x: (_broadened_eigh(x),) * 2, _broadened_pullback)


def _move(site: Array, corner: Array, edge: Array, chi: int) -> tuple[Array, Array]:
    side = len(edge) * len(site)
    grown = jnp.einsum("ab,aiu,bjl,uldr->jdir", corner, edge, edge, site).reshape(
        side, -1
    )
    w, v = _broadened_eigh((grown + grown.T) / jnp.linalg.norm(grown + grown.T))
    kept = jnp.argsort(-abs(w))[:chi]
    # Fixed signs let `checkpoint` recompute the same vectors.
    v = v[:, kept] * jnp.sign(np.cos(np.arange(side) ** 2.0) @ v[:, kept])
    v = v.reshape(len(edge), len(site), -1)
    edge = jnp.einsum("ijl,iux,uldr,jdy->xyr", edge, v, site, v)
    edge += edge.transpose(1, 0, 2)
    return jnp.diag(w[kept]), edge / jnp.linalg.norm(edge)


def ipeps(size: str, wrap: Wrap = unchanged) -> Program:
    """The gradient of a Heisenberg iPEPS's energy, through CTMRG with `eigh`."""
    bond, chi, moves = {"tiny": (2, 8, 6), "mid": (3, 32, 12), "gpu": (4, 64, 12)}[size]
    jax.config.update("jax_enable_x64", True)

    def energy(state: Array) -> Array:
        for mirror in (0, 1, 4, 3, 2), (0, 3, 2, 1, 4), (0, 4, 3, 2, 1):
            state += state.transpose(mirror)
        state /= jnp.linalg.norm(state)
        double = jnp.einsum("suldr,tULDR->stuUlLdDrR", state, state)
        double = double.reshape(2, 2, *[bond**2] * 4)
        site, end = jnp.trace(double), jnp.eye(bond).ravel()
        corner = jnp.einsum("uldr,u,l->dr", site, end, end)
        edge = jnp.einsum("uldr,l->udr", site, end)
        while len(corner) < chi:
            corner, edge = _move(site, corner, edge, chi)
        move = jax.checkpoint(lambda x, _: (_move(site, x[0], x[1], chi), None))
        (corner, edge), _ = lax.scan(move, (corner, edge), length=moves)
        side = jnp.einsum("ab,bcl,cd->adl", corner, edge, corner)
        half = jnp.einsum("abl,aiu,bjd,stuldr->stijr", side, edge, edge, double)
        density = jnp.einsum("stijr,uvijr->sutv", half, half).reshape(4, 4)
        # Every other spin is turned by π about y.
        return 2 * jnp.vdot(density, _YY - _XX - _ZZ) / jnp.trace(density)

    state = np.random.default_rng(2).standard_normal((2, *[bond] * 4)) / 4
    state[0, 0, 0, 0, 0] += 1
    return jax.value_and_grad(wrap(energy)), (jnp.asarray(state),)


def _import_varipeps() -> Any:
    """Without its compiled SVD, which is for CPUs only and fits one version of JAX."""
    sys.modules["varipeps.utils.extensions._svd_only_u_vt"] = mock.MagicMock()
    with mock.patch("jax.ffi.register_ffi_target"):
        import varipeps
    svd = varipeps.utils.svd
    svd.svd_only_u = lambda matrix, use_qr: tuple(svd.svd_wrapper(matrix, use_qr))[:2]
    svd.svd_only_vt = lambda matrix, use_qr: tuple(svd.svd_wrapper(matrix, use_qr))[1:]
    return varipeps


def varipeps_move(size: str, wrap: Wrap = unchanged) -> Program:
    """One CTMRG move from a random environment, with three SVDs, and its gradient."""
    sizes = {"tiny": (2, 6, float), "mid": (4, 64, float), "gpu": (5, 50, complex)}
    D, chi, dtype = sizes[size]
    jax.config.update("jax_enable_x64", True)
    varipeps, random = _import_varipeps(), np.random.default_rng(0)

    def tensor(*shape: int) -> jax.Array:
        real, imaginary = random.standard_normal((2, *shape))
        x = real + 1j * imaginary if dtype is complex else real
        return jnp.asarray(x / abs(x).max() + 0.05)

    cell = varipeps.peps.PEPS_Unit_Cell.random([[0]], 2, D, chi, dtype, chi, seed=1)
    site = dataclasses.replace(
        cell.get_unique_tensors()[0],
        **{f"C{corner}": tensor(chi, chi) for corner in (1, 2, 3, 4)},
        T1=tensor(chi, D, D, chi),
        T2=tensor(D, D, chi, chi),
        T3=tensor(chi, chi, D, D),
        T4=tensor(chi, D, D, chi),
    )

    def loss(tensors: list[jax.Array], cell: Any) -> Any:
        moved, _ = varipeps.ctmrg.absorption.do_left_absorption(
            tensors, cell, varipeps.varipeps_config, varipeps.varipeps_global_state
        )
        (new,) = moved.get_unique_tensors()
        return sum(jnp.sum(abs(x) ** 4) for x in (new.C1, new.T4, new.C4))

    arguments = [site.tensor], cell.replace_unique_tensors([site])
    return jax.value_and_grad(wrap(loss)), arguments


PROGRAMS: dict[str, Callable[..., Program]] = {
    "tebd": tebd,
    "tebd_vmap": tebd_vmap,
    "ipeps": ipeps,
    "varipeps_move": varipeps_move,
}
