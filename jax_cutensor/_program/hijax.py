"""Opens JAX's high-level primitives, which keep their jaxprs and rules in an object.

`custom_root` is one since JAX 0.11, and so are `checkpoint`, `custom_jvp` and
`custom_vjp` under the flags `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`.
Their attributes are not public, so check this file for each new JAX.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

# The parameter of an equation that holds the object.
PARAMETER = "_prim"
# The object's parameters that hold Python functions from arrays to arrays.
FUNCTIONS = (
    *("fwd", "bwd", "remat_rules", "jvp_fun", "jvp_rule"),
    *("f", "solve", "tangent_solve"),
)
# `custom_root` calls these on tangents.
LINEARISED = ("tangent_solve",)
# This backward rule returns nothing, and adds to its arguments instead.
ACCUMULATING_RULE = "bwd_accums"


def edited(primitive: Any, edit: Callable[[str, Any], Any]) -> Any:
    """A high-level primitive with each parameter replaced by `edit(name, value)`.

    It is the same object if none changes, or if only its author knows what they mean.
    """
    if not _is_known(primitive):
        return primitive

    def edit_within(name: str, value: Any) -> Any:
        if isinstance(value, jax.stages.Traced):
            return _with_jaxpr(value, edit(name, value.jaxpr))
        return edited(value, edit) if _is_known(value) else edit(name, value)

    params = {name: edit_within(name, x) for name, x in primitive.params.items()}
    if all(params[name] is x for name, x in primitive.params.items()):
        return primitive
    new = copy.copy(primitive)
    vars(new).update(params, params=params)
    return new


def expanded(jaxpr: Any) -> Any:
    """A jaxpr with constants, with ordinary primitives in place of high-level ones."""
    if not jaxpr.is_high:
        return jaxpr
    traced = jax.jit(jaxpr_as_fun(jaxpr)).trace(*jaxpr.in_avals)
    return traced.lojax.jaxpr


def _is_known(value: Any) -> bool:
    """Whether this is a high-level primitive of JAX's own, and is not for Pallas."""
    package, *modules = type(value).__module__.split(".")
    return package == "jax" and "pallas" not in modules and hasattr(value, "expand")


def _with_jaxpr(traced: Any, jaxpr: Any) -> Any:
    if jaxpr is traced.jaxpr:
        return traced
    new = copy.copy(traced)
    new._params = {**traced._params, "jaxpr": jaxpr}
    for cache in ("_lojax", "_closure_converted"):
        if hasattr(new, cache):
            setattr(new, cache, None)
    return new
