"""The Euclidean norm of a flat array, over the whole range of its dtype."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _dtypes
from jax_cutensor._network import powers


def norm(data: jax.Array) -> jax.Array:
    if not jnp.issubdtype(data.dtype, jnp.inexact):
        data = data.astype(float if data.dtype.itemsize == 8 else _dtypes.FLOAT32)
    wide = data if data.dtype.itemsize >= 4 else data.astype(_dtypes.FLOAT32)
    return _length(wide).astype(_dtypes.real_part(data.dtype))


@jax.custom_jvp
def _length(x: jax.Array) -> jax.Array:
    """Sums the squares at three scales, of which one is sure to be in range.

    That is one reduction, so it compiles far sooner than first finding the scale would.
    """
    real, reach = _dtypes.real_part(x.dtype), powers.reach(x.dtype)
    step = 2.0 ** (5 * reach // 7)
    # XLA would otherwise square the scales together with any constant factor of x.
    scales = jax.lax.optimization_barrier(np.array([[1], [step], [1 / step]], real))
    parts = (x.real, x.imag) if _dtypes.is_complex(x.dtype) else (x,)
    squares = functools.reduce(jnp.add, (jnp.square(scales * p[None]) for p in parts))
    plain, raised, lowered = jnp.sqrt(squares.sum(axis=1))
    length = jnp.where(plain < 2.0 ** (-reach // 4), raised / step, plain)
    return jnp.where(plain == jnp.inf, lowered * step, length)


@_length.defjvp
def _length_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    direction = _direction(powers.times(x, -powers.span(x).high))
    return _length(x), (direction.conj() * dx).real.sum()


@jax.custom_jvp
def _direction(x: jax.Array) -> jax.Array:
    """`x / |x|`. It is zero at zero, so that the square of a norm has its gradient."""
    length = jnp.linalg.norm(x)
    return x / jnp.where(length == 0, 1, length).astype(x.dtype)


@_direction.defjvp
def _direction_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """It is NaN at zero, where any number would give a wrong second derivative."""
    _, tangent = jax.jvp(
        lambda x: x / jnp.linalg.norm(x).astype(x.dtype), primals, tangents
    )
    return _direction(*primals), tangent
