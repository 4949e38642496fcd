"""Branches and loops that also serve under `vmap` and `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

_State = TypeVar("_State")


@jax.custom_batching.custom_vmap
def _in_any_example(flag: Array) -> Array:
    return flag


@_in_any_example.def_vmap
def _over_a_batch(size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return _in_any_example(flags.any()), False


def varying_like(reference: Array, state: _State) -> _State:
    """Makes a state vary over the mesh axes of `reference`, as `shard_map` demands."""
    zero = jnp.zeros_like(reference, shape=(), dtype=bool)
    marked: _State = jax.tree.map(lambda x: jnp.where(zero, x, x), state)
    return marked


def replace_if(flag: Array, compute: Callable[[], _State], otherwise: _State) -> _State:
    """`compute()` if `flag` is set. It is skipped unless some example needs it.

    Under `vmap`, a plain `cond` would run both of its branches every time.
    """
    otherwise = varying_like(flag, otherwise)

    def replace() -> Any:
        return jax.tree.map(lambda x, y: jnp.where(flag, x, y), compute(), otherwise)

    result: _State = lax.cond(_in_any_example(flag), replace, lambda: otherwise)
    return result


def repeat_while(
    goes_on: Callable[[_State], Array],
    step: Callable[[_State], _State],
    start: _State,
    data: Array,
) -> _State:
    """A `while_loop` whose state comes to depend on `data`, though `start` may not."""
    return lax.while_loop(goes_on, step, varying_like(data, start))
