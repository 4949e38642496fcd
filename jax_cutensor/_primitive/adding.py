"""The primitive that adds a pair's product to a third tensor, and its rules.

It has the parameters of `contract_p`, and `addition`. Its operands are the pair's, and
then the addend, which has the type of the product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.interpreters import xla as xla_interpreter

from jax_cutensor import _compat, _dtypes
from jax_cutensor._addition import Addition
from jax_cutensor._primitive import definition
from jax_cutensor._primitive.definition import contract_p, contract_pair

contract_add_p = Primitive("cutensor_contract_add")

_LHS, _RHS, _OUT = range(3)
# A factor further from 1 than this stays on the product, where the program has it. On
# an operand it could overflow or underflow.
_MOST_MOVED = 16
# XLA hands a constant factor to cuBLAS, some of whose kernels move it to an operand.
# Hiding it costs a pass, which only a factor further from 1 than this is worth.
_MOST_HANDED_OVER = 2**32


def contract_add(
    lhs: jax.Array,
    rhs: jax.Array,
    addend: jax.Array,
    *,
    addition: Addition,
    **params: Any,
) -> jax.Array:
    """`alpha * contract_pair(lhs, rhs, **params) + beta * addend`."""
    if any(_compat.is_divided(jax.typeof(x)) for x in (lhs, rhs, addend)):
        return add_apart(contract_pair(lhs, rhs, **params), addend, addition)
    result: jax.Array = contract_add_p.bind(
        *_compat.vary_alike(lhs, rhs, addend), addition=addition, **params
    )
    return result


def add_apart(product: jax.Array, addend: jax.Array, addition: Addition) -> jax.Array:
    """Adds the product to the addend in a separate operation of XLA's."""
    alpha, beta, _ = addition
    if not 1 / _MOST_HANDED_OVER < abs(alpha) < _MOST_HANDED_OVER:
        product = jax.lax.optimization_barrier(product)
    if alpha == -1:
        return _times(beta, addend) - product
    if beta == -1:
        return _times(alpha, product) - addend
    return _times(beta, addend) + _times(alpha, product)


def _times(factor: complex, x: jax.Array) -> jax.Array:
    if factor in (1, -1):
        return x if factor == 1 else -x
    return x * (factor if factor.imag else factor.real)


def _scale_the_smallest(
    alpha: complex,
    types: Sequence[Any],
    conjugate: tuple[bool, bool],
) -> Callable[[int, jax.Array], jax.Array]:
    """Given each of a pair's three tensors in turn, it multiplies just one by `alpha`.

    That is the smallest which can hold the factor as well as the product can.
    """
    dtype = types[_OUT].dtype
    most = 1 if dtype in _dtypes.HALVES else _MOST_MOVED
    is_safe = alpha == -1 or 1 / most < abs(alpha) < most
    is_static = all(isinstance(t.size, int) for t in types)
    roles = [role for role in (_OUT, _LHS, _RHS) if types[role].dtype == dtype]
    chosen = min(roles, key=lambda r: types[r].size) if is_safe and is_static else _OUT
    factor = alpha.conjugate() if (*conjugate, False)[chosen] else alpha
    return lambda role, x: _times(factor, x) if role == chosen else x


def _abstract_eval(
    lhs: Any, rhs: Any, addend: Any, *, addition: Addition, **params: Any
) -> Any:
    out = definition.abstract_eval(lhs, rhs, **params)
    if (addend.shape, addend.dtype) != (out.shape, np.dtype(out.dtype)):
        raise TypeError(f"A product of type {out} cannot be added to {addend}.")
    return out.update(weak_type=out.weak_type and addend.weak_type)


def _impl(*operands: jax.Array, addition: Addition, **params: Any) -> Any:
    """Runs eagerly. The caller keeps its addend, so that is never overwritten."""
    addition = addition._replace(overwrite="never")
    return xla_interpreter.apply_primitive(
        contract_add_p, *operands, addition=addition, **params
    )


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    addition: Addition,
    **params: Any,
) -> tuple[jax.Array, jax.Array]:
    out = contract_add(*primals, addition=addition, **params)
    (lhs, rhs, _), (lhs_dot, rhs_dot, total) = primals, tangents
    terms = [
        operands
        for operands in ((lhs_dot, rhs), (lhs, rhs_dot))
        if not any(isinstance(x, ad.Zero) for x in operands)
    ]
    if not terms:
        return out, _times(addition.beta, total)
    for left, right in terms:
        if isinstance(total, ad.Zero):
            types = [jax.typeof(x) for x in (lhs, rhs, out)]
            scale = _scale_the_smallest(addition.alpha, types, params["conjugate"])
            product = contract_pair(scale(_LHS, left), scale(_RHS, right), **params)
            total = scale(_OUT, product)
        else:
            total = contract_add(left, right, total, addition=addition, **params)
        addition = Addition(addition.alpha, overwrite="always")
    return out, total


def _transpose(
    cotangent: Any, *operands: Any, addition: Addition, **params: Any
) -> list[jax.Array | None]:
    results: list[jax.Array | None] = [None] * 3
    if isinstance(cotangent, ad.Zero):
        return results
    lhs, rhs, addend = operands
    types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands]
    scale = _scale_the_smallest(addition.alpha, types, params["conjugate"])
    if ad.is_undefined_primal(lhs):
        given = scale(_OUT, cotangent), lhs, scale(_RHS, rhs)
        results[_LHS] = scale(_LHS, definition.transpose_lhs(*given, **params))
    elif ad.is_undefined_primal(rhs):
        given = scale(_OUT, cotangent), scale(_LHS, lhs), rhs
        results[_RHS] = scale(_RHS, definition.transpose_rhs(*given, **params))
    if ad.is_undefined_primal(addend):
        results[_OUT] = _times(addition.beta, cotangent)
    return results


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    addition: Addition,
    **params: Any,
) -> tuple[jax.Array, int]:
    """The rule for `vmap`. The sum stays fused if the addend is mapped on axis 0."""
    if axes[_OUT] == 0 and (axes[_LHS], axes[_RHS]) != (None, None):
        params = definition.batched_params(operands[:2], axes[:2], **params)
        return contract_add(*operands, addition=addition, **params), 0

    def apart(lhs: jax.Array, rhs: jax.Array, addend: jax.Array) -> jax.Array:
        return add_apart(contract_p.bind(lhs, rhs, **params), addend, addition)

    return jax.vmap(apart, tuple(axes))(*operands), 0


contract_add_p.def_impl(_impl)
contract_add_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[contract_add_p] = _jvp
ad.primitive_transposes[contract_add_p] = _transpose
batching.primitive_batchers[contract_add_p] = _batch
