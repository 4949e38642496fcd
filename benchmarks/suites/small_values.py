"""Compares the solvers on CTMRG's matrices, whose projectors divide by small values.

The model is Ising's, with the oblique projectors of iPEPS codes. The reference for the
values is LAPACK's `gejsv`, which finds small ones to high relative accuracy.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax

import jax_cutensor
from benchmarks.harness import Options, Report, Suite
from benchmarks.harness.report import scientific

_CUTOFF = 1e-12  # Smaller values are not inverted.
_LEVELS = 1e-8, _CUTOFF


def ctmrg(coupling: float, chi: int, moves: int) -> tuple[Array, Array, Array]:
    """The magnetisation, each move's spectrum, and the last matrix to be factorised."""
    even, odd = np.sqrt(np.cosh(coupling)), np.sqrt(np.sinh(coupling))
    half = np.array([[even, odd], [even, -odd]])
    by_spin = np.einsum("su,sl,sd,sr->suldr", half, half, half, half)
    site = by_spin.sum(0)

    def quarter(corner: Array, edge: Array) -> Array:
        grown = jnp.einsum("xy,alx,yub,uldr->adbr", corner, edge, edge, site)
        return grown.reshape(2 * chi, 2 * chi)

    def move(
        tensors: tuple[Array, Array], _: None
    ) -> tuple[tuple[Array, Array], Array]:
        grown, edge = quarter(*tensors), tensors[1]
        u, s, vh = jnp.linalg.svd(grown @ grown)
        roots = jnp.where(s > _CUTOFF * s[0], s, jnp.inf)[:chi] ** -0.5
        into, out_of = grown @ vh[:chi].T * roots, grown.T @ u[:, :chi] * roots
        corner = out_of.T @ grown @ into
        into, out_of = into.reshape(chi, 2, chi), out_of.reshape(chi, 2, chi)
        edge = jnp.einsum("adx,alb,uldr,buy->xry", out_of, edge, site, into)
        return (corner / abs(corner).max(), edge / abs(edge).max()), s / s[0]

    corner = jnp.zeros((chi, chi)).at[0, 0].set(1)
    edge = jnp.zeros((chi, 2, chi)).at[0, :, 0].set(half[0])
    (corner, edge), spectra = lax.scan(move, (corner, edge), length=moves)
    grown = quarter(corner, edge)
    spin = jnp.einsum(
        "xy,alx,yub,uldr->adbr", corner, edge, edge, by_spin[0] - by_spin[1]
    )
    rest = grown @ grown @ grown
    return (
        jnp.trace(spin.reshape(grown.shape) @ rest) / jnp.trace(grown @ rest),
        spectra,
        grown @ grown,
    )


def _run(cases: dict[str, Any], _: Options, report: Report) -> None:
    jax.config.update("jax_enable_x64", True)
    coupling, chi, moves = cases["ising"]
    run = functools.partial(ctmrg, coupling, chi, moves)
    exact = (1 - np.sinh(2 * coupling) ** -4) ** (1 / 8)

    worst = {}
    ways: dict[str, Any] = {"JAX": jax.jit, "ours": jax_cutensor.accelerate}
    for name, wrap in ways.items():
        magnetisation, spectra, matrix = jax.device_get(jax.jit(wrap(run))())
        changes = abs(np.diff(spectra, axis=0)).max(1)
        scaled, *_, factors, _, _ = scipy.linalg.lapack.dgejsv(matrix)
        reference = scaled * factors[0] / factors[1]
        errors = abs(jax.jit(wrap(jnp.linalg.svd))(matrix)[1] / reference - 1)
        worst[name] = [
            scientific(errors[reference > x * reference[0]].max(), 0) for x in _LEVELS
        ]
        report.agree("magnetisations", float(magnetisation), 1e-8)
        report.note(
            f"{name}: the magnetisation is off by {abs(magnetisation - exact):.1e}. "
            f"{(changes > 1e-12).sum()} moves converge to 1e-12, and the last change "
            f"by {changes[-20:].max():.0e}."
        )
    add_row = report.table("values above | ours | JAX's")
    for level, *cells in zip(_LEVELS, worst["ours"], worst["JAX"], strict=True):
        add_row(f"{scientific(level, 0)} of the largest", *cells)


SUITE = Suite(
    _run, {"full": {"ising": (0.45, 64, 400)}, "tiny": {"ising": (0.6, 8, 60)}}
)
