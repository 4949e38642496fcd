"""The blocks that an abelian symmetry allows."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_cutensor.sparse._blocks import matching, programs
from jax_cutensor.sparse._blocks.structure import Coordinates, Integers
from jax_cutensor.sparse._symmetries.charges import Charge, Group, Modulus, read_group


def allowed_blocks(
    charges: Iterable[Iterable[Charge]],
    signs: Iterable[int],
    total: Charge | None = 0,
    modulus: Modulus = None,
) -> list[Coordinates]:
    """Lists the blocks that a symmetry allows, without making a tensor.

    A block takes one section of each axis. It is allowed if those sections' charges,
    each times its axis's sign, sum to `total`.

    Args:
      charges: for each axis, the charge of each of its sections. A charge is an
        integer, or a tuple of them for a product group.
      signs: for each axis, 1 if its charges flow in, or -1 if they flow out.
      total: the tensor's own charge. 0 and `None` mean zero charge in any group.
      modulus: `n` for the group Z_n, `None` for U(1), or a tuple of these.

    Returns:
      The blocks' coordinates in ascending order, as `BlockSparse.from_dense` takes
      them. Each is a tuple with the number of a section for each axis.

    Raises:
      ValueError: if there is not one sign of 1 or -1 for each axis, or a modulus is not
        positive.
      TypeError: if a charge does not have the form that the group needs.

    Example:
      Two Hubbard sites, labelled by (N, 2 Sz), that hold two electrons with Sz = 0:

      >>> site = [(0, 0), (1, 1), (1, -1), (2, 0)]
      >>> sparse.allowed_blocks([site, site], [1, 1], total=(2, 0))
      [(0, 3), (1, 2), (2, 1), (3, 0)]
    """
    signs = list(signs)
    rows = _read_rows(list(charges), signs)
    total = None if isinstance(total, int) and total == 0 else total
    group = read_group(modulus, itertools.chain(*rows, [total]))
    read = tuple(
        tuple(group.read(charge, f"A charge of axis {axis}") for charge in row)
        for axis, row in enumerate(rows)
    )
    blocks = blocks_with_total(
        read, tuple(map(int, signs)), group, group.read_total(total)
    )
    return list(map(tuple, blocks.tolist()))


@functools.lru_cache(maxsize=programs.CAPACITY)
def blocks_with_total(
    charges: tuple[tuple[Charge, ...], ...],
    signs: tuple[int, ...],
    group: Group,
    total: Charge,
) -> Integers:
    """Their coordinates, in order. A truncation often changes nothing but extents."""
    signed = [sign * group.array(row) for row, sign in zip(charges, signs, strict=True)]
    # For each axis but the first, what it and the later ones can add up to, and which
    # sum each of its sections makes with each of theirs. So no dead end is ever
    # entered.
    sums, makes = group.array([group.neutral]), []
    for own in reversed(signed[1:]):
        rests = len(sums)
        sums, made = group.distinct((own[:, None] + sums).reshape(-1, sums.shape[1]))
        makes.append((made[:, None], rests))

    # With no axis at all, the one block is as if of one neutral section.
    first = signed[0] if signed else sums
    _, kinds = group.distinct(np.concatenate([group.array([total]) - first, sums]))
    sections, owed = matching.join(kinds[: len(first), None], kinds[len(first) :, None])
    blocks = sections[:, None][:, : len(signed)]
    for made, rests in reversed(makes):
        rows, ways = matching.join(owed[:, None], made)
        sections, owed = np.divmod(ways, max(rests, 1))
        blocks = np.concatenate([blocks[rows], sections[:, None]], axis=1)
    return blocks


def _read_rows(charges: list[Any], signs: list[Any]) -> list[list[Any]]:
    if len(charges) != len(signs):
        raise ValueError(
            f"There are charges for {len(charges)} axes, but {len(signs)} sign(s)."
        )
    for axis, (row, sign) in enumerate(zip(charges, signs, strict=True)):
        if sign not in (1, -1):
            raise ValueError(
                f"The sign of axis {axis} must be 1 or -1, but is {sign!r}."
            )
        if not isinstance(row, Iterable):
            raise TypeError(
                f"Axis {axis} needs a charge for each section, not {row!r}."
            )
    return list(map(list, charges))
