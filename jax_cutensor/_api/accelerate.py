"""Sends the dots of a function that knows nothing of us through the primitive."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jax_cutensor._options import current_options
from jax_cutensor._program.rewriting import rewrite

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def accelerate(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Returns `fn`, with its `dot_general`s run as `contract` runs a pair.

    That covers `jnp.einsum`, `jnp.tensordot`, `@` and the like, inside `jit`, control
    flow, `checkpoint` and `shard_map` too. Transposes, conjugations and real-to-complex
    casts beside a dot become part of its pair. Other dots, such as those of integers,
    are left as they are.

    Apply it after `grad` and before `jit`: `jit(accelerate(grad(f)))`. The other
    orders work, but `grad(accelerate(f))` misses the dots in custom derivative rules.

    Args:
      fn: a function that JAX can trace. It receives its arguments as they are given,
        so they need not be arrays. The `options` in force around each call apply.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, but got {fn!r}.")

    @functools.wraps(fn, updated=())  # A callable object's attributes are its own.
    def accelerated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        jaxpr, assemble = _trace(lambda: fn(*args, **kwargs))
        return assemble(jaxpr_as_fun(rewrite(jaxpr, current_options()))())

    return accelerated


def _trace(thunk: Callable[[], Result]) -> tuple[Any, Callable[[list[Any]], Result]]:
    """A jaxpr for the arrays in a result, and a way to put them back among the rest."""
    flattened: list[Any] = []

    def arrays_of_result() -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(thunk())
        others = [None if isinstance(x, jax.Array) else x for x in leaves]
        flattened.extend((others, tree))
        return [x for x in leaves if isinstance(x, jax.Array)]

    def assemble(values: list[Any]) -> Any:
        others, tree = flattened
        # A constant comes out of a jaxpr as a literal.
        arrays = (x if isinstance(x, jax.Array) else jnp.asarray(x) for x in values)
        return tree.unflatten([next(arrays) if x is None else x for x in others])

    return jax.make_jaxpr(arrays_of_result)(), assemble
