"""Decides how many values each sector keeps, and so what the bond's leg is."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor._factorise import keywords
from jax_cutensor._factorise.numerics import (
    reciprocal,
    resolution,
    times,
    unit_scale,
)
from jax_cutensor.sparse import _programs, _shuttle
from jax_cutensor.sparse._charges import Charge, Group
from jax_cutensor.sparse._legs import Leg


def read_rank(rank: Any, group: Group) -> int | Leg | None:
    if not isinstance(rank, Leg):
        try:
            return keywords.read_rank(rank)
        except TypeError:
            raise TypeError(
                f"rank must be a static integer, a Leg or None, but is {rank!r}."
            ) from None
    if Group(rank.modulus) != group:
        raise ValueError(
            f"rank is a leg of {Group(rank.modulus)}, but the tensor is of {group}."
        )
    if len(set(rank.charges)) < len(rank.charges):
        raise ValueError(
            f"A bond has one section for each charge, but rank is {rank}, which "
            "repeats a charge. List each charge once."
        )
    return rank


def allowed_counts(
    sizes: Mapping[Charge, int], rank: int | Leg | None
) -> dict[Charge, int]:
    """The most values that each of the bond's sections can keep, whatever the data."""
    if not isinstance(rank, Leg):
        return dict(sizes)
    wanted = zip(rank.charges, rank.extents, strict=True)
    return {charge: min(n, sizes.get(charge, 0)) for charge, n in wanted}


def kept_counts(
    sizes: Mapping[Charge, int],
    values: Mapping[Charge, jax.Array],
    rank: int | Leg | None,
    cutoff: Any,
) -> dict[Charge, int]:
    """The extent of each of the bond's sections, where the values decide it.

    Args:
      sizes: the number of values that each sector has.
      values: those values by descending magnitude, followed by padding.
    """
    known: list[Any] = [_shuttle.known(values[charge]) for charge in sizes]
    if any(x is None for x in known) or isinstance(cutoff, jax.core.Tracer):
        raise TypeError(
            "With an integer rank or a cutoff, the data decide which sectors are kept, "
            "so this cannot run under jit, vmap or scan. There, pass a Leg as rank, "
            "such as the bond of an earlier call."
        )
    lengths = list(sizes.values())
    spectrum: Any = np.concatenate([x[:n] for x, n in zip(known, lengths, strict=True)])
    sectors = np.repeat(np.arange(len(sizes)), lengths)
    magnitudes = abs(spectrum)
    largest = magnitudes.max()
    # Of two opposite values the positive one leads, whatever the rounding.
    merits = magnitudes + resolution(spectrum, largest) * (spectrum > 0)
    # NaNs lead too, since dropping their sector would hide them.
    merits = np.isnan(spectrum).astype(int) if np.isnan(largest) else merits
    order = np.argsort(-merits, kind="stable")
    order = order[~(magnitudes[order] < (cutoff or 0) * largest)]
    chosen = sectors[order[:rank] if isinstance(rank, int) else order]
    found = np.bincount(chosen, minlength=len(sizes)).tolist()
    best = dict(zip(sizes, found, strict=True))
    if isinstance(rank, Leg):
        return allowed_counts(best, rank)
    return {charge: n for charge, n in best.items() if n}


def discarded_weight(values: jax.Array, is_kept: Any) -> jax.Array:
    """The dropped values' share of the sum of all the values' squares."""
    weight: jax.Array = _programs.run(_share, values, ~is_kept)
    return weight


def _share(values: jax.Array, is_dropped: jax.Array) -> jax.Array:
    squares = jnp.square(times(values, unit_scale(values)))
    whole = squares.sum()
    return times(squares, is_dropped).sum() * reciprocal(whole, whole != 0)
