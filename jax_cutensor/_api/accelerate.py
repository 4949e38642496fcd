"""`accelerate`, which reroutes the products in a function of plain JAX."""

import functools
import re
import types
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax

from jax_cutensor import _compat
from jax_cutensor._options import current_options
from jax_cutensor._program.capture import capture
from jax_cutensor._program.constants import Caller
from jax_cutensor._program.donation import capture_with_safe_donations
from jax_cutensor._program.rewriting import rewrite, run_piecewise
from jax_cutensor._program.rules.factorisations import truncate_svds

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_ADVICE = (
    "\n\naccelerate traces the whole function, as jit does. If the function needs the "
    "values of its arrays, as Python control flow does, call it inside "
    "`with jax_cutensor.accelerating():` instead, which accelerates each jitted "
    "function that it calls."
)

# For each living function under a `jit`, by its `id`, the function that accelerates it.
# JAX keys its caches on the latter, so `accelerate(jitted)` compiles only once.
_bodies: dict[int, Callable[..., Any]] = {}


def accelerate(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Speeds up the contractions and factorisations in a function of plain JAX.

    Each product of two tensors in `fn` then runs as it would in `contract`: on
    cuTENSOR, on our own kernels or on XLA. That covers `jnp.einsum`, `jnp.tensordot`,
    `@` and all else that JAX turns into a `dot_general`, also inside `jit`, control
    flow, `checkpoint`, `shard_map` and custom derivative rules. Transposes, reshapes,
    conjugations and real-to-complex casts beside a product become part of it. Products
    that cannot gain, such as those of integers, are left as they are.

    JAX's SVD, QR and `eigh` run on the fastest solver, so the phases of their vectors
    may change. An SVD of which `fn` reads only a leading slice computes only that.

    Small operators that act in turn on a large tensor are multiplied together first,
    and `y + a @ b` may become one operation. Both change the rounding.

    Apply it before `grad` and `jit`: `jit(grad(accelerate(f)))`. Other orders work too.
    `explain(fn, *args)` estimates the gain without running anything.

    Args:
      fn: a function that JAX can trace. It receives its arguments as they are given,
        so they need not be arrays. The `options` in force around each call apply.

    Returns:
      A function with the same arguments and results. If `fn` is jitted then so is
      this one, with the same static arguments, donation and shardings. Otherwise each
      call traces `fn` again.

    Raises:
      TypeError: if `fn` is not callable, or when it returns arrays inside an object
        that is not a pytree.
      jax.errors.ConcretizationTypeError: when `fn` needs the value of an array that it
        computes, as in `if error < 1e-9`. JAX may raise a related error instead. Use
        `accelerating` for such a function.

    Example:
      >>> def loss(x):
      ...     return jnp.sum(x @ x.T)
      >>> jax.jit(jax.grad(accelerate(loss)))(jnp.ones((2, 3))).tolist()
      [[4.0, 4.0, 4.0], [4.0, 4.0, 4.0]]
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, but got {fn!r}.")
    if isinstance(fn, types.MethodType) and _compat.as_jitted(fn.__func__):
        return types.MethodType(accelerate(fn.__func__), fn.__self__)
    if jitted := _compat.as_jitted(fn):
        again = jax.jit(_body(jitted), **jitted.keywords)
        # Its `__wrapped__` keeps alive the function that the body refers to weakly.
        functools.update_wrapper(again, fn, updated=())
        return cast(Callable[Parameters, Result], again)

    @functools.wraps(fn, updated=())  # A callable object's attributes are its own.
    def accelerated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return cast(Result, _call(fn, args, kwargs))
        except Exception as error:
            _advise(error)
            raise

    return accelerated


def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    @functools.wraps(fn, updated=())
    def thunk() -> Any:
        return fn(*args, **kwargs)

    options = current_options()
    if is_staging := _compat.is_staging():
        call = capture(thunk)
    elif _compat.is_debugging():  # JAX must meet each value at the line that makes it.
        return run_piecewise(options, thunk)
    else:
        call = capture_with_safe_donations(thunk)
    caller = Caller(is_eager=not is_staging)
    return call.evaluate(rewrite(truncate_svds(call.jaxpr), options, caller))


def _body(jitted: _compat.Jitted) -> Callable[..., Any]:
    key = id(jitted.function)
    function: Any = weakref.ref(jitted.function, lambda _: _bodies.pop(key, None))

    def body(*args: Any, **kwargs: Any) -> Any:
        return _call(function(), args, kwargs)

    body.__name__ = getattr(jitted.function, "__name__", "accelerated")
    vars(body)["__signature__"] = jitted.signature
    return _bodies.setdefault(key, body)


def _advise(error: Exception) -> None:
    """Adds advice to an error about a tracer, whatever the error's type."""
    match error.args:
        case [str(message)] if _ADVICE not in message:
            is_jax = type(error).__module__ == jax.errors.__name__
            if is_jax or re.search(r"Tracer\b", message):
                error.args = (message + _ADVICE,)
