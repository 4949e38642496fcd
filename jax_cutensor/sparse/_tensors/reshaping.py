"""The functions that give a tensor other legs, or that join two with the same."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _compat
from jax_cutensor.sparse._blocks import matching, programs
from jax_cutensor.sparse._blocks.moves import Moves, Places
from jax_cutensor.sparse._blocks.structure import Integers
from jax_cutensor.sparse._symmetries import fusion
from jax_cutensor.sparse._symmetries.legs import (
    Leg,
    Symmetry,
    allowed_structure,
    group_of,
    made_leg,
    read_symmetry,
)
from jax_cutensor.sparse._tensors import algebra
from jax_cutensor.sparse._tensors.tensor import (
    BlockSparse,
    buffer_of,
    rearranged,
    symmetry_of,
)


def embed(tensor: BlockSparse, legs: Iterable[Leg]) -> BlockSparse:
    """Gives a tensor other legs, and pads it with zeros where they are larger.

    The states of each charge keep their order, and come first among the new leg's
    states of that charge. So tensors whose bonds differ can be made to agree, as the
    carry of a `scan` must.

    Args:
      tensor: a `BlockSparse` with legs.
      legs: a `Leg` for each axis, with the sign and the group of the tensor's own.

    Returns:
      The same tensor on these legs.

    Raises:
      ValueError: if the legs do not fit the tensor, or have no room for an entry that
        is not zero. Under `jit`, every stored entry must have room. Also if one fused
        leg would become another.
      TypeError: if `tensor` is not a `BlockSparse`, or a leg is not a `Leg`.

    Example:
      >>> small, large = sparse.Leg([1], [1]), sparse.Leg([0, 1], [1, 2])
      >>> t = sparse.symmetric(jnp.ones((1, 1)), [small, small.dual()])
      >>> sparse.embed(t, [large, small.dual()]).todense().tolist()
      [[0.0], [1.0], [0.0]]
    """
    symmetry = symmetry_of(tensor, "embed")
    wider, moves = _embedding(symmetry, read_symmetry(legs, None).legs)
    result = rearranged(tensor, moves, allowed_structure(wider), wider)
    if moves.size < tensor._structure.size and not _has_as_many_entries(tensor, result):
        axis, old, new, charge = next(
            (axis, old, new, charge)
            for axis, (old, new) in enumerate(
                zip(symmetry.legs, wider.legs, strict=True)
            )
            for charge in old.charges
            if _states(old, charge) > _states(new, charge)
        )
        raise ValueError(
            f"embed would lose data. On axis {axis}, {old} has {_states(old, charge)} "
            f"state(s) of charge {charge}, but {new} has {_states(new, charge)}. To "
            "truncate a bond, use sparse.svd with a Leg as rank."
        )
    return result


def fuse(tensor: BlockSparse, axes: Iterable[int]) -> BlockSparse:
    """Joins some axes into one, which takes the place and the sign of the first.

    The new leg has one section for each charge, in order, and remembers its parts. Two
    tensors that are fused alike contract as they would have before.

    Args:
      tensor: a `BlockSparse` with legs.
      axes: the axes to join, from the one whose index varies most slowly.

    Returns:
      A tensor with the same total charge, which `unfuse` can take apart again.

    Raises:
      ValueError: if the tensor has no legs, or `axes` is empty, repeats an axis or is
        out of range.
      TypeError: if `tensor` is not a `BlockSparse`, or an axis is not an integer.

    Example:
      >>> spin = sparse.Leg([1, -1], [1, 1])
      >>> singlet = sparse.symmetric(jnp.array([[0.0, 1.0], [-1.0, 0.0]]), [spin, spin])
      >>> pair = sparse.fuse(singlet, (0, 1))
      >>> pair.legs[0].charges, pair.todense().tolist()
      ((-2, 0, 2), [0.0, 1.0, -1.0, 0.0])
    """
    symmetry = symmetry_of(tensor, "fuse")
    if not (chosen := algebra.read_some_axes(axes, tensor.ndim)):
        raise ValueError("fuse needs at least one axis, but axes is empty.")
    fused, moves = fusion.fusing(symmetry, chosen)
    return rearranged(tensor, moves, allowed_structure(fused), fused)


def unfuse(tensor: BlockSparse, axis: int) -> BlockSparse:
    """Splits an axis that `fuse` made into its parts, which take its place.

    Args:
      tensor: a `BlockSparse` with legs. It may come from contracting or factorising a
        fused one.
      axis: an axis whose leg `fuse` made.

    Returns:
      The tensor with those legs in place of the fused one.

    Raises:
      ValueError: if the tensor has no legs, or that axis has no fused leg.
      TypeError: if `tensor` is not a `BlockSparse`, or `axis` is not an integer.

    Example:
      >>> spin = sparse.Leg([1, -1], [1, 1])
      >>> t = sparse.symmetric(jnp.eye(2), [spin, spin.dual()])
      >>> sparse.unfuse(sparse.fuse(t, (0, 1)), 0).legs == t.legs
      True
    """
    symmetry = symmetry_of(tensor, "unfuse")
    (axis,), legs = algebra.read_some_axes([axis], tensor.ndim), symmetry.legs
    if not (parts := legs[axis]._parts):
        raise ValueError(
            f"unfuse needs a leg that fuse made, but axis {axis} has {legs[axis]}."
        )
    parts = tuple(x if legs[axis].sign == 1 else x.dual() for x in parts)
    apart = Symmetry((*legs[:axis], *parts, *legs[axis + 1 :]), symmetry.total)
    _, moves = fusion.fusing(apart, tuple(range(axis, axis + len(parts))))
    return rearranged(tensor, moves.transposed, allowed_structure(apart), apart)


def concatenate(
    tensors: Iterable[BlockSparse], axes: int | Iterable[int]
) -> BlockSparse:
    """The direct sum of tensors over some axes, as in the sum of two MPS.

    Over one axis it is `jnp.concatenate`, and over two it is block diagonal.

    Args:
      tensors: one or more tensors with legs, of one total charge. Their legs must have
        the same sign on each of `axes`, and must be the same on every other axis.
      axes: an axis, or several.

    Returns:
      A tensor whose leg on each of `axes` has the sections of the tensors' legs, one
      after another.

    Raises:
      ValueError: if the tensors do not agree, or `axes` is empty, repeats an axis or is
        out of range.
      TypeError: if a tensor is not a `BlockSparse`, or an axis is not an integer.

    Example:
      >>> leg = sparse.Leg([0], [1])
      >>> t = sparse.symmetric(jnp.ones((1, 1)), [leg, leg.dual()])
      >>> sparse.concatenate([t, 2 * t], (0, 1)).todense().tolist()
      [[1.0, 0.0], [0.0, 2.0]]
    """
    if isinstance(tensors, BlockSparse) or not (given := list(tensors)):
        raise ValueError("concatenate needs a sequence of at least one tensor.")
    symmetries = tuple(symmetry_of(x, "concatenate") for x in given)
    if not (chosen := algebra.read_some_axes(axes, given[0].ndim)):
        raise ValueError("concatenate needs at least one axis, but axes is empty.")
    whole, moves = _direct_sum(symmetries, chosen)
    structure = allowed_structure(whole)
    terms = (
        rearranged(*each, structure, whole) for each in zip(given, moves, strict=True)
    )
    return functools.reduce(operator.add, terms)


def twist(tensor: BlockSparse, axes: int | Iterable[int]) -> BlockSparse:
    """Negates the odd sections of some fermionic axes. Bosonic axes have none.

    That is the sign of a ket that comes before its bra. So it turns the trace of a
    fermionic operator from a difference into a sum.

    Args:
      tensor: a `BlockSparse` with legs.
      axes: an axis, or several.

    Returns:
      A tensor with the same legs.

    Raises:
      ValueError: if the tensor has no legs, or `axes` repeats an axis or is out of
        range.
      TypeError: if `tensor` is not a `BlockSparse`, or an axis is not an integer.

    Example:
      >>> one = sparse.eye(sparse.Leg([0, 1], [1, 1], fermionic=True))
      >>> [float(sparse.contract("aa->", x)) for x in (one, sparse.twist(one, 0))]
      [0.0, 2.0]
    """
    symmetry = symmetry_of(tensor, "twist")
    moves = algebra.twisting(symmetry, algebra.read_some_axes(axes, tensor.ndim))
    return rearranged(tensor, moves, tensor._structure, symmetry) if moves else tensor


def vdot(lhs: BlockSparse, rhs: BlockSparse, /) -> jax.Array:
    """The inner product of two tensors, which is positive for fermions too.

    Args:
      lhs: a `BlockSparse`, whose entries are conjugated.
      rhs: one that could be added to it.

    Returns:
      The sum of the products of their entries, as a scalar.

    Raises:
      ValueError: if they differ in sections, legs or total charge.
      TypeError: if either is not a `BlockSparse`.

    Example:
      >>> one = sparse.eye(sparse.Leg([0, 1], [1, 2], fermionic=True))
      >>> float(sparse.vdot(one, 2 * one))
      6.0
    """
    for tensor in lhs, rhs:
        if not isinstance(tensor, BlockSparse):
            raise TypeError(
                f"vdot needs two BlockSparse, but got a {type(tensor).__name__}."
            )
    product: jax.Array = programs.run(
        _inner_product, *lhs._beside(rhs, "The operands of vdot")[0]
    )
    return product


def _inner_product(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return (lhs.conj() * rhs).sum()


def _states(leg: Leg, charge: Any) -> int:
    return sum(n for q, n in zip(leg.charges, leg.extents, strict=True) if q == charge)


def _has_as_many_entries(*tensors: BlockSparse) -> bool:
    """Whether that is known, and counting only those that are not zero."""
    known = [_compat.concrete_value(buffer_of(x)) for x in tensors]
    if any(x is None for x in known):
        return False
    return len({int(programs.run(jnp.count_nonzero, x)) for x in known}) == 1


@functools.lru_cache(maxsize=programs.CAPACITY)
def _embedding(symmetry: Symmetry, legs: tuple[Leg, ...]) -> tuple[Symmetry, Moves]:
    _require_embeddable(symmetry.legs, legs)
    wider = Symmetry(legs, symmetry.total)
    source, target = allowed_structure(symmetry), allowed_structure(wider)
    blocks, runs = np.arange(len(source)), np.empty((len(source), 0, 5), np.int64)
    for axis, (old, new) in enumerate(zip(symmetry.legs, legs, strict=True)):
        own = _runs(old, new)
        pieces, chosen = matching.join(
            source.coordinates[blocks, axis, None], own[:, :1]
        )
        blocks, runs = blocks[pieces], np.hstack([runs[pieces], own[chosen, None]])
    _, starts, sections, corners, shapes = runs.transpose(2, 0, 1)
    found = matching.join(sections, target.coordinates)[1]
    return wider, Moves.of(
        shapes,
        Places.of(source, blocks).shifted(starts),
        Places.of(target, found).shifted(corners),
    )


def _require_embeddable(own: tuple[Leg, ...], legs: tuple[Leg, ...]) -> None:
    if len(legs) != len(own):
        raise ValueError(
            f"embed needs a leg for each of {len(own)} axes, but got {len(legs)}."
        )
    for axis, (old, new) in enumerate(zip(own, legs, strict=True)):
        if (old.sign, group_of(old)) != (new.sign, group_of(new)):
            raise ValueError(
                f"embed keeps each leg's sign and group, but axis {axis} has {old} "
                f"and was given {new}."
            )
        if old._parts and new._parts and old != new:
            raise ValueError(
                f"embed cannot turn one fused leg into another, as on axis {axis}, "
                "since their parts' states would not line up. Embed first, then fuse."
            )


def _runs(old: Leg, new: Leg) -> Integers:
    """Rows of an old section and a start in it, a new one and a start, and a length."""

    def spans(leg: Leg) -> Integers:
        counts, found = dict.fromkeys(leg.charges, 0), []
        for charge, extent in zip(leg.charges, leg.extents, strict=True):
            found.append((counts[charge], counts[charge] + extent))
            counts[charge] += extent
        return np.array(found, np.int64).reshape(-1, 2)

    group = group_of(old)
    kinds = group.distinct(group.array(old.charges + new.charges))[1][:, None]
    i, j = matching.join(kinds[: len(old.charges)], kinds[len(old.charges) :])
    (first, end), (new_first, new_end) = spans(old)[i].T, spans(new)[j].T
    start = np.maximum(first, new_first)
    lengths = np.minimum(end, new_end) - start
    runs: Integers = np.stack(
        [i, start - first, j, start - new_first, lengths], axis=1
    )[lengths > 0]
    return runs


@functools.lru_cache(maxsize=programs.CAPACITY)
def _direct_sum(
    symmetries: tuple[Symmetry, ...], axes: tuple[int, ...]
) -> tuple[Symmetry, list[Moves]]:
    first = symmetries[0]
    for number, symmetry in enumerate(symmetries):
        _require_summable(first, symmetry, number, axes)
    legs = list(first.legs)
    for axis in axes:
        charges = (q for each in symmetries for q in each.legs[axis].charges)
        extents = (n for each in symmetries for n in each.legs[axis].extents)
        legs[axis] = made_leg(first.group, charges, extents, legs[axis].sign)
    whole = Symmetry(tuple(legs), first.total)
    target, shift, moves = allowed_structure(whole), np.zeros(len(legs), np.int64), []
    for source in map(allowed_structure, symmetries):
        blocks = matching.join(source.coordinates + shift, target.coordinates)[1]
        moves.append(
            Moves.of(source.block_shapes, Places.of(source), Places.of(target, blocks))
        )
        shift[list(axes)] += [len(source.sections[axis]) for axis in axes]
    return whole, moves


def _require_summable(
    first: Symmetry, other: Symmetry, number: int, axes: tuple[int, ...]
) -> None:
    if (len(first.legs), first.total) != (len(other.legs), other.total):
        raise ValueError(
            f"concatenate needs the same number of axes and the same total charge, but "
            f"tensor 0 has {len(first.legs)} and {first.total}, and tensor {number} "
            f"has {len(other.legs)} and {other.total}."
        )
    for axis, (one, leg) in enumerate(zip(first.legs, other.legs, strict=True)):
        if (one.sign, group_of(one)) != (leg.sign, group_of(leg)) or (
            axis not in axes and one != leg
        ):
            need = "the same sign and group" if axis in axes else "the same leg"
            raise ValueError(
                f"concatenate needs {need} on axis {axis}, but tensor 0 has {one} and "
                f"tensor {number} has {leg}."
            )
