"""The product of matrices that the factorisations and their derivatives use.

On a known GPU it comes straight from cuBLASLt. The gradient of a truncated SVD has
dozens of products, and XLA would spend most of the first call on tuning them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_cutensor import _compat, _shim
from jax_cutensor._algorithms.solvers import batches, cublas
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import Options, current_options

multiply_p = Primitive("cutensor_multiply")


def product(lhs: Array, rhs: Array) -> Array:
    """`lhs @ rhs`, never in TF32."""
    return _bind(lhs, rhs, is_adjoint=False, options=current_options())


def overlaps(lhs: Array, rhs: Array) -> Array:
    """`adjoint(lhs) @ rhs`."""
    return _bind(lhs, rhs, is_adjoint=True, options=current_options())


def outside(basis: Array, vectors: Array) -> Array:
    """The part of `vectors` that lies outside the span of an orthonormal `basis`."""
    return vectors - product(basis, overlaps(basis, vectors))


def _bind(lhs: Array, rhs: Array, *, is_adjoint: bool, options: Options) -> Array:
    dtype = lhs.dtype if jnp.iscomplexobj(lhs) else rhs.dtype
    lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    if any(_compat.is_divided(jax.typeof(x)) for x in (lhs, rhs)):
        return _by_xla(lhs, rhs, is_adjoint)
    operands = _compat.vary_alike(lhs, rhs)
    result: Array = multiply_p.bind(*operands, is_adjoint=is_adjoint, options=options)
    return result


def _by_xla(lhs: Array, rhs: Array, is_adjoint: bool) -> Array:
    if not is_adjoint:
        return batches.product(lhs, rhs)
    # Conjugating makes a copy, and `rhs` is seldom the larger.
    return batches.adjoint(batches.product(batches.adjoint(rhs), lhs))


def _by_cublas(lhs: Array, rhs: Array, is_adjoint: bool) -> Array:
    batch = lhs.shape[:-2]
    lhs, rhs = (x.reshape(math.prod(batch), *x.shape[-2:]) for x in (lhs, rhs))
    result = cublas.overlaps(lhs, rhs) if is_adjoint else cublas.product(lhs, rhs)
    return result.reshape(*batch, *result.shape[1:])


def lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    is_cuda: bool,
    is_adjoint: bool,
    options: Options,
) -> Any:
    types: Any = ctx.avals_in
    is_direct = (
        Target.of_lowering(ctx, options, is_cuda=is_cuda).knows_hardware
        and options.route != "xla"
        and _compat.devices_to_divide_among(ctx) == 1
        and all(isinstance(n, int) and n > 0 for x in types for n in x.shape)
        and not isinstance(_shim.cublas_version(), str)
    )
    emit = functools.partial(
        _by_cublas if is_direct else _by_xla, is_adjoint=is_adjoint
    )
    return mlir.lower_fun(emit, multiple_results=False)(ctx, *operands)


def _abstract_eval(lhs: Any, rhs: Any, *, is_adjoint: bool, options: Options) -> Any:
    return rhs.update(shape=(*rhs.shape[:-2], lhs.shape[is_adjoint - 2], rhs.shape[-1]))


def _transpose_lhs(
    cotangent: Array, _: Any, rhs: Array, *, is_adjoint: bool, options: Options
) -> Array:
    if is_adjoint:
        return _bind(rhs, cotangent.mT, is_adjoint=False, options=options).conj()
    return _bind(cotangent, rhs.mT, is_adjoint=False, options=options)


def _transpose_rhs(
    cotangent: Array, lhs: Array, _: Any, *, is_adjoint: bool, options: Options
) -> Array:
    conjugate = _bind(lhs, cotangent.conj(), is_adjoint=not is_adjoint, options=options)
    return conjugate.conj()


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    lhs, rhs = (
        jnp.broadcast_to(x, (size, *x.shape))
        if axis is None
        else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    )
    return _bind(lhs, rhs, **params), 0


multiply_p.def_impl(functools.partial(xla.apply_primitive, multiply_p))
multiply_p.def_abstract_eval(_abstract_eval)
ad.defbilinear(multiply_p, _transpose_lhs, _transpose_rhs)
batching.primitive_batchers[multiply_p] = _batch
mlir.register_lowering(multiply_p, functools.partial(lower, is_cuda=False))
mlir.register_lowering(multiply_p, functools.partial(lower, is_cuda=True), "cuda")
