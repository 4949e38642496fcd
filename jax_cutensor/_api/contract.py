"""`contract`: evaluates a schedule, binding the primitive for each pair."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_cutensor import _compat, _dtypes
from jax_cutensor._api import arguments
from jax_cutensor._dtypes import DType
from jax_cutensor._network.paths import Optimize
from jax_cutensor._options import current_options
from jax_cutensor._primitive.definition import contract_pair


def contract(
    subscripts: Any,
    /,
    *operands: Any,
    optimize: Optimize = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    conjugate: Sequence[bool] | None = None,
) -> jax.Array:
    """Einstein summation, as `jax.numpy.einsum`, on cuTENSOR where that is faster.

    Args:
      subscripts: a string such as `"ij,jk->ik"`. Or the first operand, if operands
        alternate with lists of labels: `contract(a, [0, 1], b, [1, 2], [0, 2])`.
      *operands: arrays or scalars, of any mix of dtypes.
      optimize: how to order the pairwise steps. The name of an opt_einsum algorithm,
        a `PathOptimizer`, a path, `True` for `"optimal"` or `False` for no search.
      precision: as in `jax.lax.dot_general`. By default, float32 and complex64 may be
        multiplied in TF32 on a GPU. `"highest"` forbids that.
      preferred_element_type: the result's dtype, by default the operands' promoted one.
      out_sharding: the result's sharding over the mesh's explicit axes.
      conjugate: for each operand, whether to use its complex conjugate. cuTENSOR
        conjugates as it reads, so this saves the copy that `x.conj()` makes.

    Returns:
      An array with the shape, dtype and weak type that `jax.numpy.einsum` gives.

    Raises:
      ValueError, TypeError: if the subscripts, operands and keywords do not agree.
    """
    request, arrays = arguments.read(
        (subscripts, *operands),
        optimize=optimize,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        conjugate=conjugate,
    )
    result: jax.Array = _contract(request, *arrays)
    return result


# An eager call then runs one cached executable, and a traced call is traced once.
@functools.partial(jax.jit, static_argnums=0, inline=_compat.INLINE)
def _contract(request: arguments.Request, *operands: jax.Array) -> jax.Array:
    if request.out_sharding is None or len(request.schedule.steps) <= 1:
        return _evaluate(request, *operands)
    # Nothing says how to shard the intermediates, so that is left to XLA.
    evaluate = jax.sharding.auto_axes(
        functools.partial(_evaluate, dataclasses.replace(request, out_sharding=None)),
        axes=request.out_sharding.mesh.explicit_axes,
        out_sharding=request.out_sharding,
    )
    result: jax.Array = evaluate(*operands)
    return result


def _evaluate(request: arguments.Request, *operands: jax.Array) -> jax.Array:
    schedule, network = request.schedule, request.schedule.network
    dtype, weak_type = _result_type(operands, request.preferred_dtype)

    tensors = []
    for index, operand in enumerate(operands):
        tensor = lax.squeeze(_cast(operand, dtype), network.broadcast_axes[index])
        sharding = None if schedule.steps else request.out_sharding
        modes, kept = network.inputs[index], schedule.reduced[index]
        tensors.append(_reduce(tensor, modes, kept, dtype, sharding))

    conjugate = [*request.conjugate, *(False for _ in schedule.steps)]
    for step in schedule.steps:
        lhs, rhs = tensors[step.lhs], tensors[step.rhs]
        product = contract_pair(
            lhs,
            rhs,
            subscripts=step.subscripts,
            conjugate=(conjugate[step.lhs], conjugate[step.rhs]),
            dtype=_partial_type(dtype, lhs.dtype, rhs.dtype),
            precision=request.precision,
            options=current_options(),
            out_sharding=request.out_sharding,
        )
        tensors.append(product)

    result = jnp.conj(tensors[-1]) if conjugate[-1] else tensors[-1]
    return _compat.convert(result, dtype, weak_type=weak_type)


def _result_type(
    operands: Sequence[jax.Array], preferred: str | None
) -> tuple[DType, bool]:
    if preferred is None:
        promoted: Any = jax.dtypes.result_type(*operands, return_weak_type_flag=True)
        return promoted[0], promoted[1]
    # This warns, as the rest of JAX does, about a 64-bit type while x64 is off.
    dtype = jax.eval_shape(lambda: jnp.zeros((), preferred)).dtype
    for index, operand in enumerate(operands):
        if _dtypes.is_complex(operand.dtype) and not _dtypes.is_complex(dtype):
            raise TypeError(
                f"preferred_element_type={preferred} would discard the imaginary "
                f"part of operand {index}, which is {operand.dtype}. Take `.real` of "
                "the result instead."
            )
    return dtype, False


def _partial_type(result: DType, *operands: DType) -> DType:
    """The type of a partial result: the final one's, but real while it can be."""
    return (
        _dtypes.at_width(result, *operands) if _dtypes.is_supported(result) else result
    )


def _cast(operand: jax.Array, result: DType) -> jax.Array:
    """Gives the result's width to a weak, integer, bool or 8-bit operand."""
    is_foreign = _dtypes.is_supported(result) and not _dtypes.is_supported(
        operand.dtype
    )
    if is_foreign or jax.typeof(operand).weak_type:
        return lax.convert_element_type(operand, _partial_type(result, operand.dtype))
    return operand


def _reduce(
    operand: jax.Array,
    modes: str,
    kept: str,
    result: DType,
    out_sharding: NamedSharding | None,
) -> jax.Array:
    """A step with one operand: diagonals, sums and a transposition."""
    if modes == kept and out_sharding is None:
        return operand
    dtype = accumulator = _partial_type(result, operand.dtype)
    if _dtypes.is_supported(result):
        width = _dtypes.common_width(operand.dtype, result, _dtypes.FLOAT32)
        accumulator = _dtypes.at_width(width, operand.dtype)
        operand = operand.astype(accumulator)
    return jnp.einsum(
        f"{modes}->{kept}",
        operand,
        preferred_element_type=accumulator,
        out_sharding=out_sharding,
    ).astype(dtype)
