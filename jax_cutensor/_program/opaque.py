"""Calls a function as one equation, whose results have no derivative.

The function is traced again when it is lowered, so XLA sees all of it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Function: TypeAlias = Callable[..., Sequence[jax.Array]]

opaque_p = Primitive("without_derivative")
opaque_p.multiple_results = True


def constant(function: _Function) -> jax.Array:
    """The one array that `function()` returns."""
    result: jax.Array = opaque_p.bind(function=function)[0]
    return result


def holds(test: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`test(*arrays)`. Under `vmap` it holds for all the batch or for none of it.

    A `cond` on it then stays a branch, and does not run both sides.
    """
    result: jax.Array = opaque_p.bind(*arrays, function=lambda *xs: [test(*xs)])[0]
    return result


def _call(*arrays: jax.Array, function: _Function) -> Sequence[jax.Array]:
    return function(*arrays)


def _abstract_eval(*types: Any, function: _Function) -> Any:
    return jax.make_jaxpr(function)(*types).out_avals


def _jvp(primals: Sequence[jax.Array], _: Any, *, function: _Function) -> Any:
    results = opaque_p.bind(*primals, function=function)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, function: _Function
) -> tuple[list[jax.Array], list[None]]:
    each = jax.vmap(function, tuple(axes))
    return [holds(lambda *xs: each(*xs)[0].all(), *arrays)], [None]


opaque_p.def_impl(_call)
opaque_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[opaque_p] = _jvp
batching.primitive_batchers[opaque_p] = _batch
mlir.register_lowering(opaque_p, mlir.lower_fun(_call, multiple_results=True))
