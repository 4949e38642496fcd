"""Reaches the function that `jax.grad` differentiates, which no jaxpr shows.

JAX keeps that function only in a closure. If it has moved, there is a warning, and
`explain` describes the gradient as it was given.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from jax_cutensor import _compat

# Both `grad` and `value_and_grad` come down to this function, and this variable of it.
_PRIMAL = ("value_and_grad_f", "fun")


def with_primal(fn: Any, wrap: Callable[[Any], Any]) -> Any:
    """For `grad(f)`, a copy that is `grad(wrap(f))`. Anything else is returned as is.

    The gradient may be inside `functools.partial` and JAX's other transformations.
    """
    new, known = _edited(fn, wrap), jax.grad(abs)
    if new is fn and _edited(known, wrap) is known:
        _compat.warn_of_a_move(LookupError(f"grad's closures have no {_PRIMAL}"))
    return new


def _edited(fn: Any, wrap: Callable[[Any], Any]) -> Any:
    if jitted := _compat.as_jitted(fn):
        inner = _edited(jitted.function, wrap)
        return fn if inner is jitted.function else jax.jit(inner, **jitted.keywords)
    if type(fn) is functools.partial:
        inner = _edited(fn.func, wrap)
        is_same = inner is fn.func
        return fn if is_same else functools.partial(inner, *fn.args, **fn.keywords)
    if not _is_closure_of_jax(fn):
        return fn

    def in_cell(name: str, value: Any) -> Any:
        if value is fn:
            return value
        new = _edited(value, wrap)
        is_primal = (fn.__code__.co_name, name) == _PRIMAL
        return wrap(value) if is_primal and new is value else new

    old = [cell.cell_contents for cell in fn.__closure__]
    new = list(map(in_cell, fn.__code__.co_freevars, old))
    if all(x is y for x, y in zip(new, old, strict=True)):
        return fn
    cells = tuple(map(types.CellType, new))
    copy = types.FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, cells)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return functools.update_wrapper(copy, fn)


def _is_closure_of_jax(fn: Any) -> bool:
    # A transformed function has the `__module__` of the one that it wraps.
    return (
        isinstance(fn, types.FunctionType)
        and fn.__closure__ is not None
        and fn.__globals__.get("__name__", "").startswith("jax.")
    )
