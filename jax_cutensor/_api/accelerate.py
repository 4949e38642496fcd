"""Sends the dots of a function that knows nothing of us through the primitive."""

import functools
import operator
import weakref
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from jax_cutensor import _compat
from jax_cutensor._api.folding import replace_dots
from jax_cutensor._options import Options, current_options

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# JAX keys its executables on a jaxpr's identity, so each must be rewritten only once.
# `None` stands for no change: the jaxpr itself would keep its own entry alive.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Options, Any]] = (
    weakref.WeakKeyDictionary()
)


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
        return assemble(jaxpr_as_fun(_rewrite(jaxpr, current_options()))())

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


def _rewrite(value: Any, options: Options) -> Any:
    """Rewrites the jaxprs in a parameter. It is the same object if none changes."""
    if isinstance(value, tuple):
        items = [_rewrite(item, options) for item in value]
        if _are_identical(items, value):
            return value
        return getattr(value, "_make", tuple)(items)  # It may be a named tuple.
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    versions = _rewritten.setdefault(value, {})
    if options not in versions:
        versions[options] = _rewrite_jaxpr(value, options)
    return versions[options] or value


def _rewrite_jaxpr(jaxpr: Any, options: Options) -> Any | None:
    if not isinstance(jaxpr, Jaxpr):  # Older JAX wraps one to attach its constants.
        inner = _rewrite(jaxpr.jaxpr, options)
        return None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    equations = [_rewrite_parameters(equation, options) for equation in jaxpr.eqns]
    equations = replace_dots(equations, jaxpr.outvars, options)
    if _are_identical(equations, jaxpr.eqns):
        return None
    return jaxpr.replace(eqns=equations)


def _rewrite_parameters(equation: JaxprEqn, options: Options) -> JaxprEqn:
    if _compat.is_compiled_apart(equation):
        return equation
    params = {name: _rewrite(x, options) for name, x in equation.params.items()}
    if _are_identical(params.values(), equation.params.values()):
        return equation
    rewritten: JaxprEqn = equation.replace(params=params)
    return rewritten


def _are_identical(new: Collection[Any], old: Collection[Any]) -> bool:
    return len(new) == len(old) and all(map(operator.is_, new, old))
