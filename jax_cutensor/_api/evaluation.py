"""Evaluates a schedule: plain JAX for each operand alone, the primitive for pairs."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_cutensor import _compat, _dtypes
from jax_cutensor._api import arguments
from jax_cutensor._dtypes import DType
from jax_cutensor._network import slicing
from jax_cutensor._network.schedule import Schedule
from jax_cutensor._options import current_options
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._primitive.definition import contract_pair, to_pair

# A pair, or one operand before and after its own step.
Work = Pair | tuple[Tensor, Tensor]
Tensors = dict[int, jax.Array]  # Those that are yet to be used, by their numbers.

_STORED_AT_ONCE = 4  # Times the limit on an intermediate.


def evaluate(
    request: arguments.Request,
    *operands: jax.Array,
    observe: Callable[[Work], None] | None = None,
) -> jax.Array:
    """Calls `observe` with each step, as it is traced."""
    schedule, network = request.schedule, request.schedule.network
    operands = tuple(map(jnp.asarray, operands))  # Unless `jit` is off, it did this.
    dtype, weak_type = _result_type(operands, request.preferred_dtype)

    tensors: Tensors = {}
    for index, operand in enumerate(operands):
        tensor = _cast(operand, dtype, request.preferred_dtype is not None)
        sharding = None if schedule.steps else request.out_sharding
        modes, kept = network.inputs[index], schedule.reduced[index]
        if modes != kept or sharding is not None:
            before = Tensor(modes, tensor.shape, tensor.dtype)
            tensor = _reduce(tensor, f"{modes}->{kept}", dtype, sharding)
            if observe:
                observe((before, Tensor(kept, tensor.shape, tensor.dtype)))
        tensors[index] = tensor

    conjugate = [*request.conjugate, *(False for _ in schedule.steps)]

    def take_step(index: int, tensors: Tensors) -> None:
        step = schedule.steps[index]
        lhs, rhs = tensors.pop(step.lhs), tensors.pop(step.rhs)
        params: dict[str, Any] = {
            "subscripts": step.subscripts,
            "conjugate": (conjugate[step.lhs], conjugate[step.rhs]),
            "dtype": _partial_type(dtype, lhs.dtype, rhs.dtype),
            "precision": request.precision,
        }
        if observe:
            observe(to_pair(lhs, rhs, **params))
        with jax.named_scope(str(step.subscripts)):  # For the profiler.
            tensors[len(operands) + index] = contract_pair(
                lhs,
                rhs,
                **params,
                options=current_options(),
                out_sharding=request.out_sharding,
            )

    (result,) = _take_steps(schedule, take_step, tensors).values()
    result = jnp.conj(result) if conjugate[-1] else result
    return _compat.convert(result, dtype, weak_type=weak_type)


def _take_steps(
    schedule: Schedule, take_step: Callable[[int, Tensors], None], tensors: Tensors
) -> Tensors:
    """Under a limit, the gradient stores a few times that, and recomputes the rest.

    It keeps what is live halfway, and goes back over the first half only later.
    """
    extents, limit = schedule.slice_extents, schedule.most_elements
    sizes = [slicing.size(step.subscripts.out, extents, {}) for step in schedule.steps]

    def run(steps: range, tensors: Tensors) -> Tensors:
        stored = [sizes[index] for index in steps[:-1]]
        if limit is None or sum(stored) <= _STORED_AT_ONCE * limit:
            tensors = dict(tensors)
            for index in steps:
                take_step(index, tensors)
            return tensors
        totals = list(itertools.accumulate(stored))
        half = max(1, bisect.bisect(totals, totals[-1] // 2))
        earlier = jax.checkpoint(functools.partial(run, steps[:half]))
        return run(steps[half:], earlier(tensors))

    return run(range(len(schedule.steps)), tensors)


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
