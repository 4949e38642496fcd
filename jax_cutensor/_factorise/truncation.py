"""Decides which values to keep, where that depends on the values themselves."""

from typing import Any, NamedTuple

import jax.numpy as jnp


class Truncation(NamedTuple):
    """The keywords of the same names. Any of them may be traced."""

    cutoff: Any = None
    max_discarded: Any = None
    multiplet_tolerance: Any = None

    @property
    def is_given(self) -> bool:
        return any(x is not None for x in self)

    def is_in_range(self) -> Any:
        return jnp.stack([(x >= 0) & (x <= 1) for x in self if x is not None]).all()

    def keeps(self, sizes: Any, is_allowed: Any, rest: Any = 0) -> Any:
        """Which of the allowed values are kept. No keyword ever drops the largest.

        Args:
          sizes: the values' magnitudes, which descend, in NumPy or in JAX.
          rest: the norm of any further values that were not found.
        """
        xp, is_kept = sizes.__array_namespace__(), is_allowed
        if self.cutoff is not None:
            is_kept = is_kept & ~(sizes < self.cutoff * sizes[:1])
        multiplets = xp.arange(len(sizes))
        if self.multiplet_tolerance is not None:
            is_apart = sizes[:-1] - sizes[1:] > self.multiplet_tolerance * sizes[:-1]
            multiplets = xp.cumsum(xp.concatenate([xp.zeros(1, bool), is_apart]))
            is_split = ~is_apart & (is_kept[:-1] != is_kept[1:])
            first = xp.min(multiplets[1:], where=is_split, initial=len(sizes))
            whole = is_kept & (multiplets < first)
            is_kept = xp.where(whole.any(), whole, is_kept)
        if self.max_discarded is not None:
            unit = xp.where(sizes[:1] > 0, sizes[:1], 1)
            squares, unseen = (sizes / unit) ** 2, (rest / unit) ** 2
            lost = unseen + xp.where(is_kept, 0, squares).sum()
            # Summed from the least, a small weight keeps its digits.
            tails = lost + xp.cumsum(xp.where(is_kept, squares, 0)[::-1])[::-1]
            is_spare = tails <= self.max_discarded * (unseen + squares.sum())
            is_needed = is_kept & ~(is_spare & (xp.cumsum(is_kept) > 1))
            # A multiplet goes only if all of it is spare, so that the bound holds.
            last = xp.max(multiplets, where=is_needed, initial=0)
            is_kept = is_kept & (multiplets <= last)
        return is_kept
