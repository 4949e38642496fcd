"""Evaluates a schedule: plain JAX for each operand alone, the primitive for pairs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_cutensor import _compat, _dtypes
from jax_cutensor._api import arguments
from jax_cutensor._dtypes import DType
from jax_cutensor._options import current_options
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._primitive.definition import contract_pair, to_pair

# A pair, or one operand before and after its own step.
Work = Pair | tuple[Tensor, Tensor]


def evaluate(
    request: arguments.Request,
    *operands: jax.Array,
    observe: Callable[[Work], None] | None = None,
) -> jax.Array:
    """Calls `observe` with each step, as it is traced."""
    schedule, network = request.schedule, request.schedule.network
    operands = tuple(map(jnp.asarray, operands))  # Unless `jit` is off, it did this.
    dtype, weak_type = _result_type(operands, request.preferred_dtype)

    tensors = []
    for index, operand in enumerate(operands):
        tensor = _cast(operand, dtype, request.preferred_dtype is not None)
        sharding = None if schedule.steps else request.out_sharding
        modes, kept = network.inputs[index], schedule.reduced[index]
        if modes != kept or sharding is not None:
            before = Tensor(modes, tensor.shape, tensor.dtype)
            tensor = _reduce(tensor, f"{modes}->{kept}", dtype, sharding)
            if observe:
                observe((before, Tensor(kept, tensor.shape, tensor.dtype)))
        tensors.append(tensor)

    conjugate = [*request.conjugate, *(False for _ in schedule.steps)]
    for step in schedule.steps:
        lhs, rhs = tensors[step.lhs], tensors[step.rhs]
        params: dict[str, Any] = {
            "subscripts": step.subscripts,
            "conjugate": (conjugate[step.lhs], conjugate[step.rhs]),
            "dtype": _partial_type(dtype, lhs.dtype, rhs.dtype),
            "precision": request.precision,
        }
        if observe:
            observe(to_pair(lhs, rhs, **params))
        with jax.named_scope(str(step.subscripts)):  # For the profiler.
            product = contract_pair(
                lhs,
                rhs,
                **params,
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


def _cast(operand: jax.Array, result: DType, is_preferred: bool) -> jax.Array:
    """Gives the result's width to a weak, integer, bool or 8-bit operand."""
    is_weak = jax.typeof(operand).weak_type
    if not _dtypes.is_supported(result):
        return operand.astype(result) if is_weak else operand
    if is_weak and is_preferred:  # It may be out of a 16-bit result's range.
        result = _dtypes.common_width(result, _dtypes.FLOAT32)
    if is_weak or not _dtypes.is_supported(operand.dtype):
        return operand.astype(_dtypes.at_width(result, operand.dtype))
    return operand


def _reduce(
    operand: jax.Array,
    subscripts: str,
    result: DType,
    out_sharding: NamedSharding | None,
) -> jax.Array:
    """A step with one operand: diagonals, sums and a transposition."""
    dtype = accumulator = result
    if _dtypes.is_supported(result):
        width = _dtypes.common_width(operand.dtype, result)
        dtype = _dtypes.at_width(width, operand.dtype)
        accumulator = _dtypes.FLOAT32 if dtype in _dtypes.HALVES else dtype
        operand = operand.astype(accumulator)
    return jnp.einsum(
        subscripts,
        operand,
        preferred_element_type=accumulator,
        out_sharding=out_sharding,
    ).astype(dtype)
