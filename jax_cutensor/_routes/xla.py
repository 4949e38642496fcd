"""XLA's own dot. It serves every pair, on every platform."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_cutensor import _dtypes
from jax_cutensor._dtypes import DType
from jax_cutensor._pair import Pair

_HIGHEST_UNMERGED_RANK = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    route: ClassVar[str] = "xla"

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        return contract(pair, lhs, rhs)


def is_best_unmerged(pair: Pair) -> bool:
    """Whether XLA should see the pair as it was written, not in canonical form.

    Reshapes can keep XLA from folding one step's transposition into the next. But on
    many modes, its compiler can take unbounded time and memory.
    """
    return pair.rank <= _HIGHEST_UNMERGED_RANK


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


def cast_result(pair: Pair, product: jax.Array) -> jax.Array:
    """Converts a sum, as any route computes it, to the type of the pair's result."""
    return (product if pair.out.is_complex else jnp.real(product)).astype(
        pair.out.dtype
    )
