"""Chooses one basis among those that a factorisation leaves free."""

import cmath

import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._algorithms.solvers.batches import epsilon, times
from jax_cutensor._factorise import solvers
from jax_cutensor._factorise.control import replace_if
from jax_cutensor._factorise.numerics import (
    are_equal,
    are_zero,
    column_overlaps,
    reciprocal,
)
from jax_cutensor._factorise.problems import Spectrum
from jax_cutensor._factorise.triangular import positive_qr
from jax_cutensor._primitive.multiplying import overlaps, product

# Symmetry gives a vector entries of equal size, and rounding must not pick among them.
NEARLY_LARGEST = 0.99
# A multiplet is a set of degenerate values. Larger ones than this keep the solver's
# basis, as they come from isometries more often than from symmetry.
LARGEST_MULTIPLET = 16


def phases(vectors: Array, values: Array) -> Array:
    """Factors that make the first of the largest entries of each vector positive."""
    sizes = abs(lax.stop_gradient(vectors))
    rows = jnp.argmax(sizes >= NEARLY_LARGEST * sizes.max(0), axis=0, keepdims=True)
    pivots = jnp.take_along_axis(vectors, rows, axis=0)
    # The vector of a zero value may turn at any rate, which its phase must not pass on.
    pivots = jnp.where(are_zero(values), lax.stop_gradient(pivots), pivots)
    return times(pivots.conj(), 1 / abs(pivots))


def fix_multiplets(spectrum: Spectrum, rank: int) -> Spectrum:
    """Gives each multiplet among the first `rank` values a basis of its own.

    That basis diagonalises a fixed, increasing function of the row's index, so it
    depends only on the multiplet's span. So does the kept part of one that is cut.
    """
    values, sides = spectrum.first(rank + LARGEST_MULTIPLET)
    largest, alone = abs(values).max(), jnp.eye(len(values), dtype=bool)
    equal = are_equal(values, values, largest)
    labels = jnp.cumsum(jnp.pad(~jnp.diagonal(equal, 1), (1, 0)), dtype=values.dtype)
    chained = labels[:, None] == labels
    # A chain of close values whose ends differ is no multiplet, and may not be mixed.
    is_loose = (chained & ~equal).any(1) | are_zero(values)
    is_member = ~(chained & is_loose).any(1) & (chained.sum(1) <= LARGEST_MULTIPLET)
    together = (chained & is_member) | alone

    def rotated() -> tuple[Array, ...]:
        # With an irrational offset, no symmetry of the rows gives two vectors one mean.
        heights = jnp.sqrt(jnp.arange(len(sides[0]), dtype=values.dtype) + jnp.pi)
        weighted = times(sides[0], heights[:, None] / heights[-1])
        blocks = times(overlaps(sides[0], weighted), together)
        # Offsets keep the blocks apart and in order, so that one eigh serves them all.
        offsets = 2 * jnp.argmax(together, axis=0)
        rotation = solvers.eigh(blocks + jnp.diag(offsets.astype(blocks.dtype)))[1]
        return tuple(product(x, times(rotation, together)) for x in sides)

    is_needed = (together & ~alone)[:rank].any()
    fixed = zip(spectrum.sides, replace_if(is_needed, rotated, sides), strict=True)
    return spectrum._replace(
        sides=tuple(x.at[:, : len(values)].set(y) for x, y in fixed)
    )


def mix_null_vectors(spectrum: Spectrum, is_mixed: Array) -> Spectrum:
    """Turns the vectors of exact zeros to bases with no structure.

    The reverse pass sees only the diagonal of a loss's derivative among those vectors.
    A solver returns unit vectors for a product state, and along those that diagonal is
    often zero, which would hide that the loss needs the rest.
    """
    values, sides = spectrum.values, []
    is_mixed &= abs(values) <= jnp.finfo(values.dtype).tiny ** 0.5
    for number, vectors in enumerate(spectrum.sides, 1):
        places = jnp.arange(len(values), dtype=values.dtype)
        normal = times((places + 2) ** (number / 3), is_mixed)
        normal *= reciprocal(jnp.linalg.norm(normal), is_mixed.sum() > 1)
        normal = normal[:, None].astype(vectors.dtype)
        reflected = vectors - 2 * product(vectors, normal) * normal.T
        phase = cmath.exp(1j * number) if jnp.iscomplexobj(vectors) else 1
        sides.append(jnp.where(is_mixed, phase * reflected, vectors))
    return Spectrum(values, tuple(sides))


def confine(spectrum: Spectrum, lengths: tuple[Array, ...]) -> Spectrum:
    """Keeps the vectors of a matrix that is padded with zeros out of the padding.

    A solver cannot tell the padding from the matrix's own null space, so the vectors of
    zero values may stray into it. Any that complete the others will do in their place,
    and a QR finds some while it leaves the others as they are.

    Args:
      lengths: the true length of each side's vectors.
    """
    count = jnp.stack(lengths).min()

    def confined(vectors: Array, length: Array) -> Array:
        rows, columns = (jnp.arange(n, dtype=length.dtype) for n in vectors.shape)
        is_inside = (rows < length)[:, None]
        strays = times(vectors, ~is_inside & (columns < count))
        has_strayed = column_overlaps(strays, strays).max() > epsilon(vectors)
        inside = times(vectors, is_inside)
        return replace_if(has_strayed, lambda: positive_qr(inside)[0], vectors)

    return spectrum._replace(sides=tuple(map(confined, spectrum.sides, lengths)))
