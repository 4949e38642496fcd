"""Checks the legs that a contraction joins, and finds the symmetry of its result."""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax_cutensor._network import parsing
from jax_cutensor._network.parsing import Network
from jax_cutensor.sparse._blocks.structure import Structure
from jax_cutensor.sparse._symmetries.legs import Leg, Symmetry


class _End(NamedTuple):
    """One of the axes that have a label."""

    operand: int
    axis: int
    extents: tuple[int, ...]
    leg: Leg | None

    def __str__(self) -> str:
        shown = self.extents if self.leg is None else self.leg
        return f"{shown} on axis {self.axis} of operand {self.operand}"


def check_axes(
    expression: parsing.Expression,
    structures: Sequence[Structure],
    symmetries: Sequence[Symmetry | None],
) -> None:
    """Axes with one label must have the same sections, and the same charges."""
    shapes = [structure.shape for structure in structures]
    terms = parsing.label_axes(expression, shapes)
    for label, ends in _ends(terms, structures, symmetries).items():
        charged = [end for end in ends if end.leg is not None]
        for end in charged[1:]:
            if advice := _mismatch(charged[0].leg, end.leg):
                raise ValueError(
                    f"Label {label!r} joins legs that do not match: {charged[0]}, and "
                    f"{end}. {advice}"
                )
        for end in ends:
            if end.extents != ends[0].extents:
                one, other = (x._replace(leg=None) for x in (ends[0], end))
                raise ValueError(
                    f"Label {label!r} has sections {one}, but {other}. Axes with one "
                    "label must be cut into sections of the same sizes."
                )


def _mismatch(one: Any, other: Any) -> str:
    """Why two legs cannot have one label, if they cannot."""
    if one.fermionic != other.fermionic:
        return "Both must be fermionic in the same way, or neither."
    if (one.charges, one.extents, one.modulus) != (
        other.charges,
        other.extents,
        other.modulus,
    ):
        return "They must have the same charges and extents, in the same order."
    if one._parts and other._parts and one._parts != other._parts:
        return "They were fused from different legs, so their states are not the same."
    return ""


def of_result(
    expression: parsing.Expression,
    network: Network,
    structures: Sequence[Structure],
    symmetries: Sequence[Symmetry | None],
) -> tuple[Symmetry | None, list[Symmetry | None]]:
    """The result's symmetry, and those of the operands whose charges flow into it.

    There is none unless each leg is kept or is summed with its dual. An operand without
    legs adds no block then, since it only weighs the states of the others' legs.
    """
    terms = parsing.label_axes(expression, [each.shape for each in structures])
    modes = {
        label: mode
        for labels, own in zip(terms, network.inputs, strict=True)
        for label, mode in zip(labels, own, strict=True)
    }
    carried = _without_masks(network, symmetries)
    kept: dict[str, Leg] = {}
    leaks = []
    for label, ends in _ends(terms, structures, carried).items():
        legs, mode = [end.leg for end in ends if end.leg], modes[label]
        if mode in network.output and len(legs) == 1:
            kept[mode] = legs[0]
        elif mode not in network.output and len(legs) == 2:
            if legs[0].sign == legs[1].sign:
                one, other = (end for end in ends if end.leg)
                raise ValueError(
                    f"Label {label!r} must join a leg to its dual, but joins {one} to "
                    f"{other}, which has the same sign. Is a conj() or dual() missing?"
                )
        elif legs or mode in network.output:
            leaks.append(label)

    charged = {i: each for i, each in enumerate(symmetries) if each is not None}
    if not charged:
        return None, carried
    group = charged[min(charged)].group
    for index, symmetry in charged.items():
        if symmetry.group != group:
            raise ValueError(
                f"Operand {min(charged)} has the group {group}, but operand {index} "
                f"has {symmetry.group}. All legs must have the same symmetry group."
            )
    if leaks and group.fermionic:
        raise ValueError(
            f"Label {leaks[0]!r} must be one fermionic leg that is kept, or join one "
            "to its dual. Any other sum or diagonal of fermions has no definite sign."
        )
    if leaks or not network.output:
        return None, carried
    total = functools.reduce(group.add, (each.total for each in carried if each))
    return Symmetry(tuple(kept[mode] for mode in network.output), total), carried


def _without_masks(
    network: Network, symmetries: Sequence[Symmetry | None]
) -> list[Symmetry | None]:
    """The symmetries, but none for an operand that multiplies another entry by entry.

    The other's legs then describe the product. Of two with the same modes, neither has
    the better claim, so they must agree.
    """
    operands = [
        (index, dict(zip(modes, each.legs, strict=True)), each.total)
        for index, (modes, each) in enumerate(
            zip(network.inputs, symmetries, strict=True)
        )
        if each is not None
    ]
    carried = list(symmetries)
    for index, legs, total in operands:
        if legs.keys() <= set(network.output) and any(
            legs.keys() < wider.keys()
            or (other < index and (legs, total) == (wider, its))
            for other, wider, its in operands
        ):
            carried[index] = None
    return carried


def _ends(
    terms: Sequence[parsing.Labels],
    structures: Sequence[Structure],
    symmetries: Sequence[Symmetry | None],
) -> dict[Hashable, list[_End]]:
    ends = collections.defaultdict(list)
    for operand, (labels, symmetry) in enumerate(zip(terms, symmetries, strict=True)):
        for axis, label in enumerate(labels):
            leg = symmetry.legs[axis] if symmetry else None
            extents = structures[operand].sections[axis]
            ends[label].append(_End(operand, axis, extents, leg))
    return ends
