"""`sparse.contract`: checks its arguments, and evaluates the dense path's schedule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutensor import _compat, _dtypes, _meshes, _precision
from jax_cutensor._dtypes import DType
from jax_cutensor._network import parsing, paths
from jax_cutensor._network.schedule import Schedule, schedule
from jax_cutensor._options import current_options
from jax_cutensor.sparse._algorithms import grouped
from jax_cutensor.sparse._blocks import buffers, matching, programs
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair
from jax_cutensor.sparse._blocks.structure import SCALAR, Structure
from jax_cutensor.sparse._primitives.moving import moved
from jax_cutensor.sparse._primitives.pair import Terms, contract_pair
from jax_cutensor.sparse._symmetries import fermions, joining
from jax_cutensor.sparse._symmetries.legs import Symmetry, allowed_structure
from jax_cutensor.sparse._tensors import algebra, layout
from jax_cutensor.sparse._tensors.tensor import BlockSparse, buffer_of, holding

# Is told of each step: its operands' and its result's terms, and then their data.
Observer: TypeAlias = Callable[[Sequence[Term], Sequence[jax.Array]], None]


def contract(
    subscripts: Any,
    /,
    *operands: Any,
    optimize: paths.Optimize = "auto",
    precision: lax.PrecisionLike = None,
) -> Any:
    """An einsum for block-sparse tensors, which multiplies only their stored blocks.

    Fermionic operands are laid side by side as they are written, so the signs do not
    depend on `optimize`.

    Args:
      subscripts: as for `jax_cutensor.contract`. Axes with one label must be cut into
        the same sections, so none broadcasts. A summed label joins a leg to its dual.
      *operands: `BlockSparse` tensors or scalars, of any mix of dtypes.
      optimize: the order in which to contract the operands, as for
        `jax_cutensor.contract`. A search counts costs as if the tensors were dense.
      precision: as for `jax_cutensor.contract`.

    Returns:
      A scalar array if no axis is left, and otherwise a `BlockSparse`. If the
      contraction conserves charge, that has legs and stores every allowed block. An
      operand that only weighs entries, such as singular values or a table of signs,
      leaves the legs as they are. Otherwise, as when a leg is summed alone, the result
      has no legs, and stores each block to which some product contributes.

    Raises:
      ValueError: if the subscripts do not fit the operands, or a label joins sections
        or legs that do not match. Also if a fermionic leg is neither kept nor summed
        with its dual.
      TypeError: if an operand is neither a `BlockSparse` nor a scalar.

    Example:
      >>> spin = sparse.Leg([1, -1], [1, 1])
      >>> raising = sparse.symmetric(jnp.eye(2, k=1), [spin, spin.dual()], total=2)
      >>> product = sparse.contract("ij,kj->ik", raising, raising.conj())
      >>> product.total, product.todense().tolist()
      (0, [[1.0, 0.0], [0.0, 0.0]])
    """
    expression, given = parsing.split_arguments(subscripts, *operands)
    return evaluate(expression, given, optimize, precision)


def evaluate(
    expression: parsing.Expression,
    given: Sequence[Any],
    optimize: paths.Optimize,
    precision: lax.PrecisionLike,
    observe: Observer = lambda terms, arrays: None,
) -> Any:
    """`contract`, after its subscripts are parsed. `explain` enters here."""
    structures, symmetries, arrays = zip(
        *map(_operand, given, range(len(given))), strict=True
    )
    network, symmetry, carried = _checked(expression, structures, symmetries)
    steps = _steps(schedule(network, optimize), structures, carried, symmetry)
    static: Any = {
        "steps": steps,
        "precision": _precision.parse(precision),
        "observe": observe,
    }
    if buffers.are_eager(*arrays) or _compat.is_staging():
        buffer = _take_steps(*arrays, **static)
    else:  # New arrays can join a mesh only within a program.
        buffer = programs.run(_take_steps, *arrays, **static)
    return (
        holding(buffer, steps[-1].terms[-1].structure, symmetry)
        if network.output
        else buffer
    )


class _Step(NamedTuple):
    """The numbers of its operands and of its result, and their terms.

    An operand's own step, which may do nothing, gives the result its number.
    """

    operands: tuple[int, ...]
    result: int
    terms: tuple[Term, ...]


def _take_steps(
    *arrays: Any,
    steps: Sequence[_Step],
    precision: _precision.Precision,
    observe: Observer,
) -> Any:
    # JAX takes far longer over an array than over its dtype.
    dtype = jnp.result_type(
        *(x.dtype if isinstance(x, np.ndarray) else x for x in arrays)
    )
    with _meshes.on_their_mesh(*arrays):
        # A tensor is dropped as soon as it is used, to free its memory.
        live = {number: _cast(x, dtype) for number, x in enumerate(arrays)}
        for numbers, result, terms in steps:
            operands = [live.pop(number) for number in numbers]
            if len(terms) == 2 and terms[0] == terms[1]:
                live[result] = operands[0]
                continue
            with jax.named_scope(
                f"{','.join(x.modes for x in terms[:-1])}->{terms[-1].modes}"
            ):
                live[result] = _take_step(terms, operands, precision)
            observe(terms, (*operands, live[result]))

        (buffer,) = live.values()
        if not steps[-1].terms[-1].modes:  # It has one block, or none.
            return programs.run(_only_element, buffer, dtype=dtype)
        return algebra.as_type(buffer, dtype)


def _operand(value: Any, index: int) -> tuple[Any, Any, Any]:
    """Its structure, its symmetry and its data."""
    if isinstance(value, BlockSparse):
        return value._structure, value._symmetry, buffer_of(value)
    if algebra.is_scalar(value):
        return SCALAR, None, value
    raise TypeError(
        f"Operand {index} must be a BlockSparse or a scalar, but is a "
        f"{type(value).__name__}. Convert an array with sparse.symmetric or "
        "BlockSparse.from_dense."
    )


@functools.lru_cache(maxsize=programs.CAPACITY)
def _checked(
    expression: parsing.Expression,
    structures: tuple[Structure, ...],
    symmetries: tuple[Symmetry | None, ...],
) -> tuple[parsing.Network, Symmetry | None, tuple[fermions.Vectors, ...]]:
    """The network, its result's symmetry, and each operand's fermionic vectors."""
    joining.check_axes(expression, structures, symmetries)
    network = parsing.to_network(expression, tuple(x.shape for x in structures))
    symmetry, carried = joining.of_result(expression, network, structures, symmetries)
    return network, symmetry, tuple(map(fermions.Vectors.of, network.inputs, carried))


@functools.lru_cache(maxsize=programs.CAPACITY)
def _steps(
    planned: Schedule,
    structures: tuple[Structure, ...],
    vectors: tuple[fermions.Vectors, ...],
    symmetry: Symmetry | None,
) -> tuple[_Step, ...]:
    steps, terms = [], []
    side_by_side: dict[int, fermions.Vectors] = {}

    def result(number: int, *operands: Term) -> Term:
        modes = planned.tensors[number]
        if symmetry and number == len(planned.tensors) - 1:
            return Term(modes, allowed_structure(symmetry))
        is_unchanged = len(operands) == 1 and operands[0].modes == modes
        return operands[0] if is_unchanged else matching.infer(operands, modes)

    for number, term in enumerate(map(Term, planned.network.inputs, structures)):
        terms.append(result(number, term))
        signed, side_by_side[number] = fermions.traced(
            term, vectors[number], terms[-1].modes
        )
        steps.append(_Step((number,), number, (signed, terms[-1])))

    for number, step in planned.numbered_steps.items():
        lhs, rhs = terms[step.lhs], terms[step.rhs]
        terms.append(result(number, lhs, rhs))
        # The two operands go to the front, past the others, and so does the result.
        passed, taken = 0, []
        for each in step.lhs, step.rhs:
            earlier = list(side_by_side.values())[: list(side_by_side).index(each)]
            taken.append(side_by_side.pop(each))
            passed += taken[-1].is_odd * sum(x.is_odd for x in earlier)
        own, made = fermions.paired(
            (lhs, rhs, terms[-1]), taken[0], taken[1], passed % 2 == 1
        )
        side_by_side = {number: made} | side_by_side
        steps.append(_Step((step.lhs, step.rhs), number, own))
    return tuple(steps)


def _cast(array: Any, result: DType) -> Any:
    """To the result's width, or float32 if that is more. Real data stays real."""
    is_flat = np.ndim(array) == 1 and not getattr(array, "weak_type", False)
    if (
        is_flat
        and array.dtype == result
        and result.itemsize >= 4
        and buffers.are_plain(array)
    ):
        return array
    kind = jax.typeof(array)
    if jnp.issubdtype(result, jnp.inexact):
        width = _dtypes.common_width(result, _dtypes.FLOAT32)
        result = _dtypes.at_width(width, kind.dtype)
    if (kind.ndim, kind.dtype, kind.weak_type) != (1, result, False):
        array = programs.run(_flat, array, dtype=result)
    return _meshes.replicated(array)


def _flat(array: jax.Array, dtype: DType) -> jax.Array:
    return _compat.convert(jnp.ravel(array), dtype, weak_type=False)


def _only_element(data: jax.Array, dtype: DType) -> jax.Array:
    return data.sum(dtype=data.dtype).astype(dtype)


def _take_step(
    terms: Sequence[Term], arrays: Sequence[jax.Array], precision: _precision.Precision
) -> Any:
    out = terms[-1]
    length = (
        buffers.length_for(out.structure.size, *arrays)
        if out.modes
        else out.structure.size
    )
    if len(arrays) == 1:  # It takes diagonals and sums, and transposes.
        return moved(arrays[0], layout.reducing(*terms), length)
    lhs, rhs = (x.dtype for x in arrays)
    if not _dtypes.is_supported(lhs):
        return programs.run(_of_integers, *arrays, terms=terms, length=length)
    dtype = _dtypes.at_width(lhs, lhs, rhs)
    return contract_pair(
        *arrays,
        terms=terms,
        dtype=dtype,
        length=length,
        precision=_precision.for_types(precision, lhs, rhs, dtype),
        options=current_options(),
    )


def _of_integers(*arrays: jax.Array, terms: Terms, length: int) -> Any:
    problem = SparsePair.of(terms, [arrays[0].dtype] * 3, "highest")
    operands = (
        buffers.resized(x, term.structure.size)
        for x, term in zip(arrays, terms, strict=False)
    )
    return buffers.resized(grouped.Plan().emit(problem, *operands, name=""), length)
