"""Decides how many values each sector keeps, and so what the bond's leg is."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _compat
from jax_cutensor._algorithms.solvers.batches import times
from jax_cutensor._factorise import budget, keywords
from jax_cutensor._factorise.numerics import reciprocal, resolution, unit_scale
from jax_cutensor._factorise.truncation import Truncation
from jax_cutensor.sparse._blocks import programs
from jax_cutensor.sparse._blocks.structure import Integers
from jax_cutensor.sparse._factorisations.batches import Sector
from jax_cutensor.sparse._symmetries.charges import Charge, Group
from jax_cutensor.sparse._symmetries.fusion import Sectors
from jax_cutensor.sparse._symmetries.legs import Leg, Symmetry

NEEDS_VALUES = (
    "With an integer rank, or a truncation without a rank, the data decide the bond's "
    "sections, so this cannot run under jit, vmap or scan. There, pass a Leg as rank, "
    "such as the bond of an earlier call."
)

# A sector is first taken to keep up to this many times its share of an integer rank.
_MOST_SHARE = 2
_LEAST_ITERATED = 16  # Fewer values take no less time to find.


def read_rank(
    rank: Any, symmetry: Symmetry, sizes: Mapping[Charge, int]
) -> int | Leg | None:
    """Checks `rank` against the number of values that each sector has."""
    group = symmetry.group
    if not isinstance(rank, Leg):
        try:
            return keywords.read_rank(rank)
        except TypeError:
            raise TypeError(
                f"rank must be a static integer, a Leg or None, but is {rank!r}."
            ) from None
    if rank.modulus != group.modulus:
        raise ValueError(
            f"rank is a leg of {Group(rank.modulus)}, but the tensor is of {group}."
        )
    if len(set(rank.charges)) < len(rank.charges):
        raise ValueError(
            f"A bond has one section for each charge, but rank is {rank}, which "
            "repeats a charge. List each charge once."
        )
    _require_the_bond_s_charges(rank, symmetry, sizes)
    return rank


def _require_the_bond_s_charges(
    rank: Leg, symmetry: Symmetry, sizes: Mapping[Charge, int]
) -> None:
    """Refuses a leg that would discard the state by naming the charges otherwise.

    A bond has the charges of the first factor's legs. A leg of the second factor has
    their opposites, which the tensor's total may shift. A leg may still name a charge
    that no sector has, as an earlier call's bond can.
    """
    group, wanted = symmetry.group, sum(rank.extents)

    def kept(charges: Iterable[Charge]) -> int:
        pairs = zip(charges, rank.extents, strict=True)
        return sum(min(n, sizes.get(charge, 0)) for charge, n in pairs)

    renamings = [
        [group.add(shift, charge, sign) for charge in rank.charges]
        for shift, sign in [
            (group.neutral, -1),
            (symmetry.total, -1),
            (symmetry.total, 1),
        ]
    ]
    best, found = max(renamings, key=kept), kept(rank.charges)
    named = {charge for charge, n in zip(rank.charges, rank.extents, strict=True) if n}
    is_misnamed = kept(best) > found and (kept(best) == wanted or named - sizes.keys())
    if is_misnamed or (sizes and wanted and not found):
        fitting = Leg(best, rank.extents, rank.sign, rank.modulus, rank.fermionic)
        advice = f" {fitting} would keep {kept(best)}." if is_misnamed else ""
        raise ValueError(
            f"rank has the charges {list(rank.charges)}, but the bond has the charges "
            f"{list(sizes)}, with at most {list(sizes.values())} values. So only "
            f"{found} of the {wanted} that rank asks for would be kept.{advice} A "
            "bond's charge is the sum of those of the first factor's other legs, times "
            "their signs."
        )


def limits(sizes: Mapping[Charge, int], rank: int | Leg | None) -> Integers:
    """The most values that each sector can keep, whatever the data."""
    if isinstance(rank, Leg):
        wanted = dict(zip(rank.charges, rank.extents, strict=True))
        return np.array([min(n, wanted.get(q, 0)) for q, n in sizes.items()], np.int64)
    return np.array([min(n, rank or n) for n in sizes.values()], np.int64)


def ranks(sectors: Sectors, counts: Integers, given: Truncation) -> tuple[int, ...]:
    """How many values to find by iteration in order to keep so many, or 0 for all."""
    # Whether a multiplet is split shows in the first value that is dropped.
    wanted = counts + (given.multiplet_tolerance is not None)
    found = np.maximum(wanted, 1).tolist()
    if not _compat.is_staging():  # Later tensors can then share the executable.
        found = [max(_LEAST_ITERATED, 1 << (n - 1).bit_length()) for n in found]
    shapes = zip(sectors.shapes.values(), found, strict=True)
    return tuple(n * budget.may_iterate(shape, n) for shape, n in shapes)


def guesses(
    sectors: Sectors, rank: int | Leg | None, given: Truncation
) -> tuple[int, ...]:
    """The same before the values are known. An integer rank is shared out by size."""
    counts = limits(sectors.sizes, rank)
    if isinstance(rank, int) and len(counts):
        sizes = limits(sectors.sizes, None)
        counts = np.minimum(
            counts, _MOST_SHARE * min(rank, sizes.sum()) * sizes // sizes.sum()
        )
    return ranks(sectors, counts, given)


def counts(
    spectrum: Any,
    sectors: Sequence[Sector],
    most: Integers,
    rank: int | Leg | None,
    given: Truncation,
) -> tuple[Any, bool]:
    """How many values each sector keeps, and whether enough were found to tell.

    Args:
      spectrum: each sector's values by descending magnitude, in NumPy or in JAX.
      most: the limit of each sector.
    """
    xp, (numbers, places) = (
        spectrum.__array_namespace__(),
        _places(tuple(x.size for x in sectors)),
    )
    found = np.array([x.found for x in sectors])
    seen, unseen = (
        np.flatnonzero(test(places, found[numbers])) for test in (np.less, np.equal)
    )
    values, magnitudes = spectrum[seen], abs(spectrum[seen])
    largest = magnitudes.max()
    with np.errstate(all="ignore"):
        # Of two opposite values the positive one leads, whatever the rounding.
        merits = magnitudes + xp.where(values > 0, resolution(values, largest), 0)
        # NaNs lead too, since dropping their sector would hide them.
        merits = xp.where(
            xp.isnan(largest), xp.isnan(values).astype(values.dtype), merits
        )
        order = xp.argsort(-merits, stable=True)
        owners = xp.asarray(numbers[seen])[order]
        is_allowed, was_enough = xp.asarray((places < most[numbers])[seen])[order], True
        if isinstance(rank, int):
            is_allowed[rank:] = False
            # The value after the cut must be known too, as it may be in a multiplet.
            reached = np.bincount(owners[: rank + 1], minlength=len(found))
            wanted = most + (given.multiplet_tolerance is not None)
            was_enough = not any(
                x.rank and n >= x.rank < m
                for x, n, m in zip(sectors, reached, wanted, strict=True)
            )
        unit = xp.where(largest > 0, largest, 1)
        rest = unit * xp.sqrt(((spectrum[unseen] / unit) ** 2).sum())
        is_kept = given.keeps(magnitudes[order], is_allowed, rest)
    length = {"minlength" if xp is np else "length": len(found)}
    return xp.bincount(owners, is_kept.astype(int), **length).astype(int), was_enough


def discarded_weight(
    spectrum: jax.Array, sizes: Mapping[Charge, int], kept: Any
) -> jax.Array:
    """The dropped values' share of the sum of all the values' squares."""
    numbers, places = (
        np.resize(x, len(spectrum)) for x in _places(tuple(sizes.values()))
    )
    weight: jax.Array = programs.run(_share, spectrum, kept[numbers] <= places)
    return weight


@functools.lru_cache(maxsize=programs.CAPACITY)
def _places(sizes: tuple[int, ...]) -> tuple[Integers, Integers]:
    """The sector of each value, and its place in that."""
    counts = np.array(sizes, np.int64)
    numbers = np.repeat(np.arange(len(counts)), counts)
    return numbers, np.arange(len(numbers)) - (counts.cumsum() - counts)[numbers]


def _share(values: jax.Array, is_dropped: jax.Array) -> jax.Array:
    squares = jnp.square(times(values, unit_scale(values)))
    whole = squares.sum()
    return times(squares, is_dropped).sum() * reciprocal(whole, whole != 0)
