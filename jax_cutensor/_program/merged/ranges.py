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
from typing import NamedTuple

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


class Scale(NamedTuple):
    """The exponent that was divided out of a tensor, and its gain before that."""

    removed: jax.Array
    gain: jax.Array

    def times(self, other: "Scale") -> "Scale":
        return Scale(*map(lax.add, self, other))


def balanced(stack: jax.Array, factors: int) -> tuple[jax.Array, Scale]:
    """Scales each row as little as keeps a product of that many of them moderate."""
    return _within(_MOST_BUILT / factors, stack)


def bounded(stack: jax.Array, factors: int) -> tuple[jax.Array, Scale]:
    """Scales each row as little as keeps a product of that many of them in range.

    Large operators may undo each other, and their product would vanish if each were
    balanced. So only the product is.
    """
    return _within(_MOST_PASSING / factors, stack)


def restored(tensors: Sequence[jax.Array], scales: Sequence[Scale]) -> list[jax.Array]:
    """Balanced operators, rescaled so that applying them in turn gives the true result.

    A single pass cannot bear every gain, so one operator is followed by a number, which
    must multiply the state too.
    """
    restore = functools.partial(_restore, jnp.finfo(tensors[0].dtype).dtype)
    (stack,) = without_derivative(restore, *itertools.chain(*scales))
    halves = lax.split(stack, [1] * len(stack))
    results = [
        times(times(x, first), second)
        for x, first, second in zip(tensors, halves[::2], halves[1::2], strict=False)
    ]
    return results if len(tensors) > 1 else [*results, lax.mul(*halves[2:])]


def times(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Multiplies by a real number, which may have axes of size 1."""
    return lax.mul(x, lax.reshape(factor.astype(x.dtype), ()))


def _within(share: float, stack: jax.Array) -> tuple[jax.Array, Scale]:
    most = max(2, int(share * jnp.finfo(stack.dtype).maxexp))
    # XLA would otherwise build the operators twice, once only to measure them.
    stack = lax.optimization_barrier(stack)
    factor, *scale = without_derivative(functools.partial(_balance, most), stack)
    return lax.mul(stack, factor), Scale(*scale)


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
    return [factors[:, None], removed, gains]


def _restore(real: DType, *exponents: jax.Array) -> list[jax.Array]:
    """Two factors for each pass's `Scale`, as their product might not be in range."""
    if len(exponents) == 2:
        exponents += (jnp.zeros_like(exponents[0]),) * 2
    removed, gains = exponents[::2], exponents[1::2]
    wanted = _shared_out(gains, jnp.finfo(real).maxexp)
    shifts = [a - b + c for a, b, c in zip(removed, gains, wanted, strict=True)]
    halves = [half for x in shifts for half in (x >> 1, x - (x >> 1))]
    # Without the barrier, XLA would repeat all this for each operator.
    return [lax.optimization_barrier(_power_of_two(jnp.concatenate(halves), real))]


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
