"""The signs of fermions, for the algorithms that have no table to hold them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor.sparse._algorithms import indexed
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair


def applied_apart(emit: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A plan's `emit`, with blocks negated before it and after it."""

    @functools.wraps(emit)
    def signed(
        plan: Any, problem: SparsePair, lhs: jax.Array, rhs: jax.Array, name: str
    ) -> jax.Array:
        left, right, out = problem.terms
        return _signed(
            emit(plan, problem, _signed(lhs, left), _signed(rhs, right), name), out
        )

    return signed


def _signed(data: jax.Array, term: Term) -> jax.Array:
    if not (term.negated and len(data)):
        return data
    indexed.require_indexable(len(data))
    sizes = np.diff(term.structure.offsets)
    is_negated = jnp.repeat(term.is_negated, sizes, total_repeat_length=len(data))
    return jnp.where(is_negated, -data, data)
