"""XLA's own dot. It serves every pair, on every platform."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_cutensor import _dtypes
from jax_cutensor._dtypes import DType
from jax_cutensor._pair import LONGEST_MODE, Pair, Tensor

_HIGHEST_UNMERGED_RANK = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    route: ClassVar[str] = "xla"

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        if is_too_long_for_a_dot(pair):
            return _multiply_and_sum(pair, lhs, rhs)
        return contract(pair, lhs, rhs)


def is_best_unmerged(pair: Pair) -> bool:
    """Whether XLA should see the pair as it was written, not in canonical form.

    Reshapes can keep XLA from folding one step's transposition into the next. But on
    many modes, its compiler can take unbounded time and memory.
    """
    return pair.rank <= _HIGHEST_UNMERGED_RANK and not is_too_long_for_a_dot(pair)


def is_too_long_for_a_dot(pair: Pair) -> bool:
    """Whether a side of the matrix product would overflow cuBLAS's 32-bit sizes."""
    sides = (*pair.free_modes, pair.summed_modes, pair.batch_modes)
    return pair.is_static and max(map(pair.size, sides)) > LONGEST_MODE


def einsum(
    pair: Pair,
    lhs: jax.Array,
    rhs: jax.Array,
    dtype: DType,
    out_sharding: NamedSharding | None,
) -> jax.Array:
    """Exactly what `jnp.einsum` does with the pair."""
    return jnp.einsum(
        str(pair.subscripts),
        jnp.conj(lhs) if pair.lhs.conjugate else lhs,
        jnp.conj(rhs) if pair.rhs.conjugate else rhs,
        precision=pair.precision,
        preferred_element_type=dtype,
        out_sharding=out_sharding,
    )


def contract(
    pair: Pair,
    lhs: jax.Array,
    rhs: jax.Array,
    out_sharding: NamedSharding | None = None,
) -> jax.Array:
    dtype = _dtypes.at_width(pair.width, lhs.dtype, rhs.dtype)
    product = einsum(
        pair, lhs.astype(dtype), rhs.astype(dtype), pair.product_dtype, out_sharding
    )
    return cast_result(pair, product)


def _multiply_and_sum(pair: Pair, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """One fused loop. Beside a side that long, the others are too short to tile."""
    modes = pair.out.modes + pair.summed_modes
    shape = tuple(pair.extents[mode] for mode in modes)
    width = _dtypes.common_width(pair.product_dtype, _dtypes.FLOAT32)

    def spread(x: jax.Array, tensor: Tensor) -> jax.Array:
        x = x.astype(_dtypes.at_width(width, pair.product_dtype))
        axes = [modes.index(mode) for mode in tensor.modes]
        x = jnp.transpose(
            jnp.conj(x) if tensor.conjugate else x, np.argsort(axes).tolist()
        )
        return jax.lax.broadcast_in_dim(x, shape, sorted(axes))

    terms = spread(lhs, pair.lhs) * spread(rhs, pair.rhs)
    return cast_result(pair, terms.sum(range(len(pair.out.modes), len(modes))))


def cast_result(pair: Pair, product: jax.Array) -> jax.Array:
    """Converts a sum, as any route computes it, to the type of the pair's result."""
    return (product if pair.out.is_complex else jnp.real(product)).astype(
        pair.out.dtype
    )
