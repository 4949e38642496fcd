"""`sparse.contract`: checks its arguments, and evaluates the dense path's schedule."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _compat, _dtypes, _meshes, _precision
from jax_cutensor._dtypes import DType
from jax_cutensor._network import parsing
from jax_cutensor._network.schedule import Schedule, schedule
from jax_cutensor._options import current_options
from jax_cutensor.sparse import _grouped, _lowering, _matching, _primitive
from jax_cutensor.sparse._matching import Term
from jax_cutensor.sparse._structure import SCALAR, Structure
from jax_cutensor.sparse._tensor import BlockSparse, checked_data

_lowering.register()


def contract(subscripts: Any, /, *operands: Any) -> Any:
    """Einstein summation of block-sparse tensors, which multiplies only their blocks.

    Args:
      subscripts: as for `jax_cutensor.contract`. Axes with one label must have the same
        sections, so none broadcasts.
      *operands: `BlockSparse` tensors or scalars, of any mix of dtypes.

    Returns:
      A `BlockSparse` with every block that gets a product, or a scalar array if no
      axis is left.

    Raises:
      ValueError, TypeError: if the subscripts and operands do not agree.
    """
    expression, given = parsing.split_arguments(subscripts, *operands)
    read = [_operand(value, index) for index, value in enumerate(given)]
    structures = tuple(structure for structure, _ in read)
    planned = _schedule(expression, structures)
    arrays = [array for _, array in read]
    with _meshes.on_their_mesh(*arrays):
        return _evaluate(planned, structures, _precision.parse(None), *arrays)


def _operand(value: Any, index: int) -> tuple[Structure, Any]:
    if isinstance(value, BlockSparse):
        return value._structure, checked_data(value)
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if isinstance(value, int | float | complex) or (is_array and value.ndim == 0):
        return SCALAR, value
    raise TypeError(
        f"Operand {index} must be a BlockSparse or a scalar, but is a "
        f"{type(value).__name__}. Convert an array with BlockSparse.from_dense."
    )


@functools.lru_cache(maxsize=1024)
def _schedule(
    expression: parsing.Expression, structures: tuple[Structure, ...]
) -> Schedule:
    shapes = tuple(structure.shape for structure in structures)
    first: dict[Hashable, tuple[int, int]] = {}
    for operand, labels in enumerate(parsing.label_axes(expression, shapes)):
        for axis, label in enumerate(labels):
            places = first.setdefault(label, (operand, axis)), (operand, axis)
            sections = [structures[i].sections[j] for i, j in places]
            if sections[0] != sections[1]:
                one, other = (
                    f"{extents} on axis {j} of operand {i}"
                    for (i, j), extents in zip(places, sections, strict=True)
                )
                raise ValueError(f"Label {label!r} has sections {one}, but {other}.")
    return schedule(parsing.to_network(expression, shapes), "auto")


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=_compat.INLINE)
def _evaluate(
    planned: Schedule,
    structures: Sequence[Structure],
    precision: _precision.Precision,
    *arrays: Any,
) -> Any:
    dtype = jnp.result_type(*arrays)
    tensors = []
    for modes, kept, structure, array in zip(
        planned.network.inputs, planned.reduced, structures, arrays, strict=True
    ):
        term, data = Term(modes, structure), _cast(jnp.ravel(array), dtype)
        if kept != modes:
            operand, term = term, _matching.infer((term,), kept)
            data = _grouped.contract([operand], term, [data], "highest")
        tensors.append((term, data))

    for step in planned.steps:
        (lhs, x), (rhs, y) = tensors[step.lhs], tensors[step.rhs]
        out = _matching.infer((lhs, rhs), step.subscripts.out)
        with jax.named_scope(str(step.subscripts)):
            tensors.append((out, _take_step((lhs, rhs, out), (x, y), precision)))

    term, data = tensors[-1]
    if not term.modes:  # It has one block, or none.
        return data.sum(dtype=data.dtype).astype(dtype)
    return BlockSparse(data.astype(dtype), term.structure)


def _cast(data: jax.Array, result: DType) -> jax.Array:
    """To the result's width, or float32 if that is more. Real data stays real."""
    if jnp.issubdtype(result, jnp.inexact):
        width = _dtypes.common_width(result, _dtypes.FLOAT32)
        result = _dtypes.at_width(width, data.dtype)
    return _meshes.replicated(_compat.convert(data, result, weak_type=False))


def _take_step(
    terms: _primitive.Terms,
    arrays: Sequence[jax.Array],
    precision: _precision.Precision,
) -> jax.Array:
    lhs, rhs = (x.dtype for x in arrays)
    if not _dtypes.is_supported(lhs):
        return _grouped.contract(terms[:2], terms[2], arrays, "highest")
    dtype = _dtypes.at_width(lhs, lhs, rhs)
    return _primitive.contract_pair(
        *arrays,
        terms=terms,
        dtype=dtype,
        precision=_precision.for_types(precision, lhs, rhs, dtype),
        options=current_options(),
    )
