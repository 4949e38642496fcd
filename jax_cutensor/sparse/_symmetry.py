"""The blocks that an abelian symmetry allows."""

import collections
import functools
import operator
from collections.abc import Iterable
from typing import Any

from jax_cutensor.sparse._structure import Coordinates


def allowed_blocks(
    charges: Iterable[Iterable[int]],
    signs: Iterable[int],
    total: int = 0,
    modulus: int | None = None,
) -> list[Coordinates]:
    """The coordinates, in order, of the blocks whose signed charges sum to `total`.

    Args:
      charges: for each axis, the integer charge of each of its sections.
      signs: for each axis, 1 or -1.
      total: the tensor's own charge.
      modulus: `n` for the group Z_n, or `None` for U(1).
    """
    if modulus is not None and _integer(modulus, "modulus") < 1:
        raise ValueError(f"modulus must be positive, or None, but is {modulus}.")

    def reduce(charge: int) -> int:
        return charge if modulus is None else charge % operator.index(modulus)

    axes = []  # For each, the sections that have each signed charge.
    for row in _signed(list(charges), list(signs)):
        axes.append(collections.defaultdict[int, list[int]](list))
        for section, charge in enumerate(row):
            axes[-1][reduce(charge)].append(section)

    # What the axes after each can add up to, so that no dead end is ever entered.
    reachable = [{0}]
    for sections in reversed(axes[1:]):
        reachable.insert(0, {reduce(c + r) for c in sections for r in reachable[0]})

    @functools.cache
    def choices(axis: int, owed: int) -> list[tuple[int, int]]:
        """Each section that can start to pay `owed`, and what is then left."""
        sections, rests = axes[axis], reachable[axis]
        if len(sections) < len(rests):
            rests = rests & {reduce(owed - charge) for charge in sections}
        return sorted((s, r) for r in rests for s in sections.get(reduce(owed - r), ()))

    partial: list[tuple[Coordinates, int]] = [((), reduce(_integer(total, "total")))]
    for axis in range(len(axes)):
        partial = [
            ((*start, section), rest)
            for start, owed in partial
            for section, rest in choices(axis, owed)
        ]
    return [block for block, owed in partial if owed == 0]


def _signed(charges: list[Any], signs: list[Any]) -> list[list[int]]:
    if len(charges) != len(signs):
        raise ValueError(
            f"There are charges for {len(charges)} axes, but {len(signs)} sign(s)."
        )
    rows = []
    for axis, (row, sign) in enumerate(zip(charges, signs, strict=True)):
        if sign not in (1, -1):
            raise ValueError(
                f"The sign of axis {axis} must be 1 or -1, but is {sign!r}."
            )
        if not isinstance(row, Iterable):
            raise TypeError(
                f"Axis {axis} needs a charge for each section, not {row!r}."
            )
        rows.append([int(sign) * _integer(c, f"A charge of axis {axis}") for c in row])
    return rows


def _integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        hint = " Double half-integer spins." * isinstance(value, float)
        raise TypeError(f"{name} must be an integer, but is {value!r}.{hint}") from None
