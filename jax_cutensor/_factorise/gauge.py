"""Chooses one basis among those that a factorisation leaves free."""

import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._factorise.control import replace_if
from jax_cutensor._factorise.numerics import (
    are_equal,
    column_overlaps,
    epsilon,
    overlaps,
    product,
    resolution,
    times,
)
from jax_cutensor._factorise.problems import Spectrum
from jax_cutensor._factorise.triangular import positive_qr

# Symmetry gives a vector entries of equal size, and rounding must not pick among them.
_NEARLY_LARGEST = 0.99
# A multiplet is a set of degenerate values. Larger ones than this keep the solver's
# basis, as they come from isometries more often than from symmetry.
_LARGEST_MULTIPLET = 16


def fix_phases(sides: tuple[Array, ...]) -> tuple[Array, ...]:
    """Makes the first of the largest entries of each left vector real and positive."""
    sizes = abs(lax.stop_gradient(sides[0]))
    rows = jnp.argmax(sizes >= _NEARLY_LARGEST * sizes.max(0), axis=0, keepdims=True)
    pivots = jnp.take_along_axis(sides[0], rows, axis=0)
    phases = times(pivots.conj(), 1 / abs(pivots))
    return tuple(side * phases for side in sides)


def fix_multiplets(spectrum: Spectrum, rank: int) -> Spectrum:
    """The first `rank` of `spectrum`, with each multiplet in a basis of its own.

    That basis diagonalises a fixed, increasing function of the row's index, so it
    depends only on the multiplet's span. So does the kept part of one that is cut.
    """
    values, sides = spectrum.first(rank + _LARGEST_MULTIPLET)
    largest, alone = abs(values).max(), jnp.eye(len(values), dtype=bool)
    equal = are_equal(values, values, largest)
    labels = jnp.cumsum(jnp.pad(~jnp.diagonal(equal, 1), (1, 0)), dtype=values.dtype)
    chained = labels[:, None] == labels
    # A chain of close values whose ends differ is no multiplet, and may not be mixed.
    is_loose = (chained & ~equal).any(1) | (abs(values) <= resolution(values, largest))
    is_member = ~(chained & is_loose).any(1) & (chained.sum(1) <= _LARGEST_MULTIPLET)
    together = (chained & is_member) | alone

    def rotated() -> tuple[Array, ...]:
        # With an irrational offset, no symmetry of the rows gives two vectors one mean.
        heights = jnp.sqrt(jnp.arange(len(sides[0]), dtype=values.dtype) + jnp.pi)
        weighted = times(sides[0], heights[:, None] / heights[-1])
        blocks = times(overlaps(sides[0], weighted), together)
        # Offsets keep the blocks apart and in order, so that one eigh serves them all.
        offsets = 2 * jnp.argmax(together, axis=0)
        rotation = jnp.linalg.eigh(blocks + jnp.diag(offsets.astype(blocks.dtype)))[1]
        return tuple(product(x, times(rotation, together)[:, :rank]) for x in sides)

    kept = spectrum.first(rank)
    is_needed = (together & ~alone)[:rank].any()
    return kept._replace(sides=replace_if(is_needed, rotated, kept.sides))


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
