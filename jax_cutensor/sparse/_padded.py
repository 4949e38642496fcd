"""Factorises a sector's matrix inside a larger one of zeros, whose shape is common.

A factorisation takes about a second to compile, and a sweep meets thousands of shapes.
So these functions compile for a few, and take `sizes` as data: the true height and
width, the number of columns that will be kept, and whether the matrix is a sector's
transpose. In each result only the leading rows and columns mean anything.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutensor._factorise import gauge, matrices
from jax_cutensor._factorise.leading import Part, leading
from jax_cutensor._factorise.numerics import adjoint, times, unit_scale
from jax_cutensor._factorise.problems import HERMITIAN

# Below this side, a solver's time is mostly that of calling it.
_LEAST_SIDE = 32
# From this side on, doubling would waste too much, so there is a step in between.
_FINER_FROM = 128
# The longer side is the shorter one times a power of this.
_ASPECT = 4


def common_shape(height: int, width: int) -> tuple[int, int]:
    """Among the common shapes that hold a matrix, the one that costs least to solve."""
    short, long = sorted((height, width))
    shapes = []
    for side in itertools.dropwhile(short.__gt__, _sides()):
        length = side
        while length < long:
            length *= _ASPECT
        shapes.append((length * side**2, length, side))
        if side >= long:
            break
    _, length, side = min(shapes)
    return (length, side) if height >= width else (side, length)


def _sides() -> Iterator[int]:
    for doublings in itertools.count():
        side = _LEAST_SIDE << doublings
        yield side
        if side >= _FINER_FROM:
            yield side * 3 // 2


@jax.jit
def svd(matrix: Array, sizes: Array) -> tuple[Array, Array, Array]:
    """The values, and the left and the right vectors, for `matrix = left s right.T`.

    Wide sectors come transposed, which halves the number of shapes.
    """
    height, width, kept, is_transposed = sizes
    with jax.numpy_rank_promotion("allow"):
        u, s, vh = matrices.svd(matrix, None, Part(kept, lengths=(height, width)))
        # The phases are fixed on what the caller will take for `u`.
        sides = u, adjoint(vh)
        by_left, by_right = gauge.fix_phases(sides), gauge.fix_phases(sides[::-1])[::-1]
        left, right = (
            jnp.where(is_transposed > 0, x, y)
            for x, y in zip(by_right, by_left, strict=True)
        )
        return s, left, right.conj()


@jax.jit
def qr(matrix: Array, sizes: Array) -> tuple[Array, Array]:
    """The QR. Householder's reflections leave the padding's rows of zeros alone."""
    with jax.numpy_rank_promotion("allow"):
        factors: tuple[Array, Array] = matrices.qr(matrix, sizes[2])
        return factors


@jax.jit
def eigh(matrix: Array, sizes: Array) -> tuple[Array, Array]:
    """The values by descending magnitude, and their vectors."""
    with jax.numpy_rank_promotion("allow"):
        scale = unit_scale(matrix)
        hermitian = matrices.hermitian_part(times(matrix, scale))
        part = Part(sizes[2], lengths=(sizes[0],))
        values, (vectors,) = leading(HERMITIAN, hermitian, len(matrix), part)
        return values / scale, vectors


@jax.jit
def ascending(values: Array, vectors: Array, count: Array) -> tuple[Array, Array]:
    """Puts the first `count` of `eigh`'s results in ascending order."""
    places, last = jnp.arange(len(values), dtype=count.dtype), 2 * len(values)
    # Sorting by value would let rounding reorder the vectors of a multiplet.
    keys = jnp.where(values < 0, places, last - places)
    order = jnp.argsort(jnp.where(places < count, keys, last + 1))
    return values[order], vectors[:, order]
