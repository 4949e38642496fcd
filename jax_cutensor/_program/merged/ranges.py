"""Keeps a merged chain within the range of its dtype, by exact powers of two.

A product of operators can overflow where the states that they lead to do not, and so
can a state once its operators have changed places. So each product is built near 1 in
size, and what was divided out is then shared among the passes over the state.

A *gain* is the binary exponent of an operator's largest entry. It estimates how many
bits the operator adds to a state, and is seldom much too low. A *scale* is two numbers:
the exponent that was divided out of a tensor, and its gain before that.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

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


def balanced(stack: jax.Array, factors: int) -> tuple[jax.Array, jax.Array]:
    """Scales each row as little as keeps a product of that many of them moderate."""
    return _within(_MOST_BUILT / factors, stack)


def bounded(stack: jax.Array, factors: int) -> tuple[jax.Array, jax.Array]:
    """Scales each row as little as keeps a product of that many of them in range.

    Large operators may undo each other, and their product would vanish if each were
    balanced. So only the product is.
    """
    return _within(_MOST_PASSING / factors, stack)


def restored(
    tensors: Sequence[jax.Array], scales: Sequence[jax.Array]
) -> list[jax.Array]:
    """Balanced operators, rescaled so that applying them in turn gives the true result.

    A single pass cannot bear every gain, so one operator is followed by a number, which
    must multiply the state too.
    """
    restore = functools.partial(_restore, tuple(x.dtype for x in tensors))
    halves = without_derivative(restore, lax.stack(scales))
    results = [
        lax.mul(lax.mul(x, first), second)
        for x, first, second in zip(tensors, halves[::2], halves[1::2], strict=False)
    ]
    return results if len(tensors) > 1 else [*results, lax.mul(*halves[2:])]


def _within(share: float, stack: jax.Array) -> tuple[jax.Array, jax.Array]:
    most = max(2, int(share * jnp.finfo(stack.dtype).maxexp))
    # XLA would otherwise build the operators twice, once only to measure them.
    stack = lax.optimization_barrier(stack)
    factor, scales = without_derivative(functools.partial(_balance, most), stack)
    return lax.mul(stack, factor), scales


def _balance(most: int, stack: jax.Array) -> list[jax.Array]:
    # The size of a complex number could overflow, where those of its parts do not.
    peaks = jnp.max(jnp.maximum(abs(stack.real), abs(stack.imag)), axis=1)
    info = jnp.finfo(peaks.dtype)
    # The gain is rounded up, but a peak that is 1 up to rounding counts as none.
    bits = lax.bitcast_convert_type(peaks * (1 - 2**-10), f"int{info.bits}")
    biased = (bits >> info.nmant).astype(np.int32)
    is_normal = (biased > 0) & (biased < 2 * info.maxexp - 1)
    gains = jnp.where(is_normal, biased - (info.maxexp - 2), 0)
    removed = gains - jnp.clip(gains, -most, most)
    factors = _power_of_two(-removed, peaks.dtype).astype(stack.dtype)
    # XLA would give a stack a launch of its own.
    is_first = lax.iota(np.int32, 2)[None] == 0
    return [factors[:, None], jnp.where(is_first, removed[:, None], gains[:, None])]


def _restore(dtypes: Sequence[DType], scales: jax.Array) -> list[jax.Array]:
    """Two factors for each pass's scale, as their product might not be in range."""
    if len(scales) == 1:
        scales, dtypes = jnp.pad(scales, [(0, 1), (0, 0)]), 2 * [*dtypes]
    real, (removed, gains) = jnp.finfo(dtypes[0]).dtype, scales.T
    # Every thread works out all the gains, and keeps one. With a stack, each would take
    # its own path through the kernel.
    wanted, places = jnp.zeros_like(gains), lax.iota(np.int32, len(gains))
    for place, gain in enumerate(_shared_out(list(gains), jnp.finfo(real).maxexp)):
        wanted = jnp.where(places == place, gain, wanted)
    halves = ((removed - gains + wanted)[:, None] + lax.iota(np.int32, 2)[None]) >> 1
    # Without the barrier, XLA would repeat all this for each operator.
    factors = lax.optimization_barrier(_power_of_two(halves.ravel(), real))
    return [x.astype(dtypes[n // 2]) for n, x in enumerate(lax.unstack(factors))]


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
