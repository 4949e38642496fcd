"""Evaluates a sliced schedule in loops, whose size does not depend on the slices'."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutensor import _compat, _dtypes, _meshes
from jax_cutensor._api.arguments import Request
from jax_cutensor._api.evaluation import evaluate

Positions = Mapping[str, jax.Array]  # For each mode that is sliced, which of its parts.


def evaluate_in_slices(request: Request, *operands: jax.Array) -> jax.Array:
    schedule = request.schedule
    if not schedule.parts:
        return evaluate(request, *operands)
    operands = tuple(map(jnp.asarray, operands))
    network, widths = schedule.network, schedule.slice_extents
    kept = {mode: n for mode, n in schedule.parts if mode in network.output}
    summed = {mode: n for mode, n in schedule.parts if mode not in kept}
    # A run of elements lies on one device, but every n-th element is spread over all.
    is_interleaved = bool(_meshes.dividing_axes(jax.sharding.get_abstract_mesh()))

    def cut(operand: jax.Array, modes: str, positions: Positions) -> jax.Array:
        for axis, mode in enumerate(modes):
            if mode in positions and is_interleaved:
                before, after = operand.shape[:axis], operand.shape[axis + 1 :]
                operand = operand.reshape(*before, widths[mode], -1, *after)
                operand = lax.dynamic_index_in_dim(
                    operand, positions[mode], axis + 1, False
                )
            elif mode in positions:
                start = positions[mode] * widths[mode]
                operand = lax.dynamic_slice_in_dim(operand, start, widths[mode], axis)
        return operand

    # A loop adds up an operand's cotangents in its dtype, so a narrow one is widened.
    dtypes = [operand.dtype for operand in operands]
    wide = [
        x
        if dict(schedule.parts).keys() <= set(modes)
        else _cast(x, _accumulator(x.dtype))
        for x, modes in zip(operands, network.inputs, strict=True)
    ]

    # The gradient computes each slice again, where a loop would store them all. Each
    # reverse pass uses up one checkpoint, and second derivatives are common.
    @jax.checkpoint
    @jax.checkpoint
    def one_slice(outer: jax.Array, inner: jax.Array) -> jax.Array:
        positions = _positions(outer, kept) | _positions(inner, summed)
        terms = zip(wide, network.inputs, dtypes, strict=True)
        pieces = (_cast(cut(x, modes, positions), dtype) for x, modes, dtype in terms)
        return evaluate(request, *pieces)

    first = jnp.zeros((), int)
    block = jax.eval_shape(one_slice, first, first)
    dtype = _accumulator(block.dtype)

    def one_block(outer: jax.Array) -> jax.Array:
        """The sum that gives one block of the result."""
        if not summed:
            return jnp.asarray(one_slice(outer, first))

        def add(carry: Any, _: None) -> tuple[Any, None]:
            inner, total = carry
            return (inner + 1, total + one_slice(outer, inner).astype(dtype)), None

        zeros, *_ = _compat.vary_alike(jnp.zeros(block.shape, dtype), *operands)
        (_, total), _ = lax.scan(add, (first, zeros), length=math.prod(summed.values()))
        return jnp.asarray(total).astype(block.dtype)

    if kept:
        blocks = lax.map(one_block, jnp.arange(math.prod(kept.values())))
        result = _assemble(blocks, kept, network.output, is_interleaved)
    else:
        result = one_block(first)
    return _compat.convert(result, block.dtype, weak_type=block.weak_type)


def _accumulator(dtype: _dtypes.DType) -> _dtypes.DType:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return _dtypes.FLOAT32 if is_narrow else dtype


def _cast(x: jax.Array, dtype: _dtypes.DType) -> jax.Array:
    return _compat.convert(x, dtype, weak_type=jax.typeof(x).weak_type)


def _positions(index: jax.Array, parts: Mapping[str, int]) -> dict[str, jax.Array]:
    positions = {}
    for mode in reversed(list(parts)):
        index, positions[mode] = jnp.divmod(index, parts[mode])
    return positions


def _assemble(
    blocks: jax.Array,
    parts: Mapping[str, int],
    output: Sequence[str],
    is_interleaved: bool,
) -> jax.Array:
    """Puts the blocks, which are stacked along the first axis, side by side."""
    widths = blocks.shape[1:]
    blocks = blocks.reshape(*parts.values(), *widths)
    # Each axis of parts goes next to the axis that it is a part of.
    places = [3 * output.index(mode) + (1 if is_interleaved else -1) for mode in parts]
    places += [3 * axis for axis in range(len(output))]
    shape = [parts.get(mode, 1) * n for mode, n in zip(output, widths, strict=True)]
    return blocks.transpose(np.argsort(places).tolist()).reshape(shape)
