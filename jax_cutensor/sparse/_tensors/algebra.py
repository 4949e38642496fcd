"""What the operators of `BlockSparse` do to structures and to flat arrays."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_cutensor._dtypes import DType
from jax_cutensor.sparse._blocks import matching, programs
from jax_cutensor.sparse._blocks.moves import Moves, Places
from jax_cutensor.sparse._blocks.structure import Structure
from jax_cutensor.sparse._symmetries import fermions
from jax_cutensor.sparse._symmetries.legs import Symmetry, allowed_structure


def is_scalar(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    return isinstance(value, int | float | complex) or (is_array and value.ndim == 0)


def cast(buffer: jax.Array, dtype: DTypeLike) -> jax.Array:
    return buffer.astype(dtype)


def as_type(buffer: jax.Array, dtype: DType) -> jax.Array:
    return buffer if buffer.dtype == dtype else programs.run(cast, buffer, dtype=dtype)


def keeping_the_padding(
    buffer: jax.Array, size: jax.Array, scalar: Any, operation: Callable[..., jax.Array]
) -> jax.Array:
    """An operation that might make something of the zeros after so many entries."""
    is_entry = lax.iota(np.int32, len(buffer)) < size
    result = operation(jnp.where(is_entry, buffer, jnp.ones_like(buffer)), scalar)
    return jnp.where(is_entry, result, jnp.zeros_like(result))


def power(buffer: jax.Array, exponent: Any) -> jax.Array:
    """A zero stays zero under any power but the 0th, as a value that was cut must."""
    if not jnp.issubdtype(buffer.dtype, jnp.inexact):
        buffer = buffer.astype(float)
    is_pole = (buffer == 0) & (jnp.real(exponent) < 1) & (exponent != 0)
    return jnp.where(is_pole, 0, jnp.where(is_pole, 1, buffer) ** exponent)


def dividing(buffer: jax.Array, scalar: Any) -> jax.Array:
    return jnp.where(buffer == 0, 0, scalar / jnp.where(buffer == 0, 1, buffer))


def symmetry_of_sum(
    lhs: Symmetry | None, rhs: Symmetry | None, subject: str
) -> Symmetry | None:
    """The symmetry that the terms of a sum state. If both do, they must agree."""
    if lhs is None or rhs is None or lhs is rhs:
        return lhs or rhs
    for axis, (one, other) in enumerate(zip(lhs.legs, rhs.legs, strict=False)):
        if one != other:
            raise ValueError(
                f"{subject} must have the same legs, but on axis {axis} they "
                f"have {one} and {other}."
            )
    if len(lhs.legs) == len(rhs.legs) and lhs.total != rhs.total:
        raise ValueError(
            f"{subject} must have the same total charge, but have "
            f"{lhs.total} and {rhs.total}."
        )
    return lhs


def union(lhs: Structure, rhs: Structure, subject: str) -> Structure:
    """The structure with the blocks of both."""
    if lhs == rhs:
        return lhs
    if len(lhs.sections) != len(rhs.sections):
        raise ValueError(
            f"{subject} must have the same axes, but have shapes "
            f"{lhs.shape} and {rhs.shape}."
        )
    for axis, (one, other) in enumerate(zip(lhs.sections, rhs.sections, strict=True)):
        if one != other:
            raise ValueError(
                f"{subject} must have the same sections, but on axis {axis} "
                f"they have {one} and {other}."
            )
    both = np.concatenate([lhs.coordinates, rhs.coordinates])
    return Structure(lhs.sections, matching.distinct(both)[0])


@functools.lru_cache(maxsize=programs.CAPACITY)
def transposing(
    structure: Structure, symmetry: Symmetry | None, axes: tuple[int, ...]
) -> tuple[Moves, Structure, Symmetry | None]:
    coordinates, places = matching.distinct(structure.coordinates[:, list(axes)])
    result = Structure(tuple(structure.sections[axis] for axis in axes), coordinates)
    odd = fermions.parities(symmetry.legs if symmetry else (), structure.coordinates)
    moves = Moves.of(
        result.block_shapes[places],
        Places.of(structure).along(axes),
        Places.of(result, places),
        fermions.reordering(odd, axes),
    )
    return moves, result, symmetry.transposed(axes) if symmetry else None


@functools.lru_cache(maxsize=programs.CAPACITY)
def conjugating(symmetry: Symmetry) -> tuple[Moves | None, Symmetry]:
    """An adjoint has its vectors in the opposite order, and they are put back."""
    order = range(len(symmetry.legs))[::-1]
    return _negating(symmetry, fermions.reordering, order), symmetry.conjugate()


@functools.lru_cache(maxsize=programs.CAPACITY)
def twisting(symmetry: Symmetry, axes: tuple[int, ...]) -> Moves | None:
    return _negating(symmetry, fermions.twisting, axes)


def _negating(symmetry: Symmetry, rule: Callable[..., Any], axes: Any) -> Moves | None:
    """The moves that give the blocks a rule's signs, if it negates any."""
    if not symmetry.group.fermionic:
        return None
    structure = allowed_structure(symmetry)
    negated = rule(fermions.parities(symmetry.legs, structure.coordinates), axes)
    sizes = np.diff(structure.offsets)[:, None]
    places = Places(structure.offsets[:-1], np.ones_like(sizes))
    return Moves.of(sizes, places, places, negated) if negated.any() else None


def read_axes(axes: Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(reversed(range(ndim)))
    given, read = _integers(axes, ndim)
    if sorted(read) != list(range(ndim)):
        raise ValueError(f"axes must name each of {ndim} axes once, but is {given}.")
    return read


def read_some_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    given, read = _integers(
        [axes] if isinstance(axes, int | np.integer) else axes, ndim
    )
    if len(set(read) & set(range(ndim))) < len(read):
        raise ValueError(
            f"axes must name some of {ndim} axes once each, but is {given}."
        )
    return read


def _integers(axes: Any, ndim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes as they were given, and as counted from the first."""
    try:
        given = tuple(map(operator.index, axes))
    except TypeError:
        raise TypeError(
            f"axes must be a sequence of integers, but is {axes!r}."
        ) from None
    return given, tuple(axis + ndim if axis < 0 else axis for axis in given)
