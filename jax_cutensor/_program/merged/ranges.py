"""Keeps a merged chain within the range of its dtype, by exact powers of two.

A product of operators can overflow where the states that they lead to do not, and so
can a state once its operators have changed places. So each product is built near 1 in
size, and what was divided out is then shared among the passes over the state.

A *gain* is the binary exponent of an operator's largest entry. It estimates how many
bits the operator adds to a state, and is seldom much too low.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutensor._dtypes import DType
from jax_cutensor._network import powers
from jax_cutensor._program.opaque import without_derivative

# These are shares of the largest exponent, and leave the rest to the cotangents.
_MOST_BUILT = 3 / 8  # The gain of a product while it is built.
_MOST_PASSING = 7 / 8  # The gain of one that is about to be balanced.
_MOST_APPLIED = 1 / 2  # The gain of one pass, unless the whole chain needs more.
_MOST_STRAYING = 1 / 8  # How far a state may go beyond the chain's first and last.

_ZERO = np.int32(-(2**15))  # It marks a row of zeros, which is left as it is.

# So many gains are added as scalars, which saves a launch but is slow to compile.
_FEW_GAINS = 24


class Gain(NamedTuple):
    """The gain of one row of a stack. What lay beyond `most` was divided out.

    Attributes:
      of_rows: those of the whole stack.
      is_outdated: whether a product that has this row as a factor was measured since.
    """

    of_rows: jax.Array
    row: int
    most: int
    is_outdated: bool = False


def balanced(stack: jax.Array, factors: int) -> tuple[jax.Array, list[Gain]]:
    """Scales each row as little as keeps a product of that many of them moderate."""
    return _within(_MOST_BUILT / factors, stack)


def bounded(stack: jax.Array, factors: int) -> tuple[jax.Array, list[Gain]]:
    """Scales each row as little as keeps a product of that many of them in range.

    Large operators may undo each other, and their product would vanish if each were
    balanced. So only the product is.
    """
    return _within(_MOST_PASSING / factors, stack)


def restored(
    tensors: Sequence[jax.Array], gains: Sequence[Sequence[Gain]]
) -> list[jax.Array]:
    """Balanced operators, rescaled so that applying them in turn gives the true result.

    Each comes with the gains of all that went into it. A single pass cannot bear every
    gain, so one operator is followed by a number, which must multiply the state too.
    """
    stacks = {id(x.of_rows): x.of_rows for each in gains for x in each}
    rows = {
        (id(x.of_rows), x.row): (owner, x.most, x.is_outdated)
        for owner, each in enumerate(gains)
        for x in each
    }
    in_order = [rows[key, n] for key, x in stacks.items() for n in range(len(x))]
    table = np.array(in_order, np.int32)
    restore = functools.partial(_restore, [x.dtype for x in tensors], table)
    halves = without_derivative(restore, *stacks.values())
    results = [
        lax.mul(lax.mul(x, first), second)
        for x, first, second in zip(tensors, halves[::2], halves[1::2], strict=False)
    ]
    return results if len(tensors) > 1 else [*results, lax.mul(*halves[2:])]


def _within(share: float, stack: jax.Array) -> tuple[jax.Array, list[Gain]]:
    most = max(2, int(share * jnp.finfo(stack.dtype).maxexp))
    factor, gains = without_derivative(functools.partial(_balance, most), stack)
    return lax.mul(stack, factor), [Gain(gains, n, most) for n in range(len(stack))]


def _balance(most: int, stack: jax.Array) -> list[jax.Array]:
    # The gain is rounded up, but a peak that is 1 up to rounding counts as none. XLA
    # would give any step after the maximum a launch of its own, if it were a result.
    sizes = powers.sizes(stack) * (1 - 2**-10)
    is_normal = sizes >= jnp.finfo(sizes.dtype).tiny
    peaks = jnp.max(jnp.where(is_normal, powers.level(sizes) + 1, _ZERO), axis=1)
    factors = _power_of_two(-_parts(peaks, most)[1], sizes.dtype)
    return [factors.astype(stack.dtype)[:, None], peaks]


def _parts(peaks: jax.Array, most: Any) -> tuple[jax.Array, jax.Array]:
    """The part of each gain that stays in its row, and the part that is divided out."""
    gains = lax.select(lax.eq(peaks, _ZERO), lax.full_like(peaks, 0), peaks)
    kept = lax.clamp(np.int32(-most), gains, np.int32(most))
    return kept, lax.sub(gains, kept)


def _restore(
    dtypes: Sequence[DType], table: np.ndarray, *stacks: jax.Array
) -> list[jax.Array]:
    """Two factors for each pass's scale, as their product might not be in range.

    Args:
      table: for each row of the stacks, its pass, its `most`, and if it is outdated.
    """
    dtypes = dtypes if dtypes[1:] else 2 * [*dtypes]
    real = jnp.finfo(dtypes[0]).dtype
    kept, removed = _sums(jnp.concatenate(stacks), table, len(dtypes))
    gains = list(map(lax.add, kept, removed))
    shared = _shared_out(gains, jnp.finfo(real).maxexp)
    # Every thread works out all the exponents, and keeps one. With a stack, each would
    # take its own path through the kernel.
    places = lax.iota(np.int32, len(dtypes))
    exponents = jnp.zeros_like(places)
    for place, (wanted, present) in enumerate(zip(shared, kept, strict=True)):
        exponents = jnp.where(places == place, wanted - present, exponents)
    halves = (exponents[:, None] + lax.iota(np.int32, 2)[None]) >> 1
    # Without the barrier, XLA would repeat all this for each operator.
    factors = lax.optimization_barrier(_power_of_two(halves.ravel(), real))
    return [x.astype(dtypes[n // 2]) for n, x in enumerate(lax.unstack(factors))]


def _sums(peaks: jax.Array, table: np.ndarray, count: int) -> list[list[jax.Array]]:
    """For each pass, the gain with which it was built, and what was divided out."""
    owners, most, is_outdated = table.T
    is_own = owners == np.arange(count)[:, None]
    masks = is_own & (is_outdated == 0), is_own
    if len(table) > _FEW_GAINS:
        return [
            list(jnp.where(mask, part, 0).sum(1, np.int32))
            for mask, part in zip(masks, _parts(peaks, most), strict=True)
        ]
    parts, zero = zip(*map(_parts, peaks, most), strict=True), jnp.zeros((), np.int32)
    return [
        [sum(itertools.compress(part, row), zero) for row in mask]
        for mask, part in zip(masks, parts, strict=True)
    ]


def _shared_out(gains: Sequence[jax.Array], largest: int) -> Iterator[jax.Array]:
    """Other gains with the same sum. They differ only where the range requires it.

    XLA makes one kernel of these scalars, and would make several of cumulative sums.
    """
    levels = list(itertools.accumulate(gains))
    total, slack = levels[-1], int(_MOST_STRAYING * largest)
    # The first state and the last are in range, so any whose size is between them is.
    lowest, highest = jnp.minimum(total, 0) - slack, jnp.maximum(total, 0) + slack
    mean = (abs(total).astype(np.float32) * (1 / len(gains))).astype(np.int32)
    most = jnp.maximum(int(_MOST_APPLIED * largest), mean + 2)
    reached = jnp.zeros_like(total)
    for left, level in zip(reversed(range(len(levels))), levels, strict=True):
        wanted = jnp.clip(level, lowest, highest)
        wanted = jnp.clip(wanted, total - left * most, total + left * most)
        gain = jnp.clip(wanted - reached, -most, most)
        reached += gain
        yield gain


def _power_of_two(exponent: jax.Array, real: DType) -> jax.Array:
    """`2**exponent`, or 0 or infinity."""
    most = jnp.finfo(real).maxexp
    return powers.of_two(jnp.clip(exponent, 1 - most, most), real)
