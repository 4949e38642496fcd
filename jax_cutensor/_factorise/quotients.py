"""Decides which terms of a derivative can be trusted, where they divide by little.

A term is a numerator over a gap. If the gap is small, the numerator is often small for
the same reason, and is sometimes nothing but rounding error. Dividing that would give a
finite wrong number, which grows with each truncation of an iteration such as CTMRG. So
each pass weighs the numerator against the rounding errors of what it was made from.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._algorithms.solvers.batches import epsilon
from jax_cutensor._factorise import guards, linear, rule
from jax_cutensor._factorise.numerics import (
    higher_tolerance,
    nan_if,
    reciprocal,
    resolution,
    tolerance,
)

# A numerator is taken for rounding error up to this many times the estimate of that.
_MARGIN = 16
# A term is modest if it is at most this many times the largest cotangent of a value.
_MODEST = 30
# The largest entry of a random vector is about this many times a typical one.
_LENGTH_IN_ENTRIES = 3
# A truncation's gradient counts as right at least up to this error, and up to an
# absolute one of so many eps. CTMRG's multiplets reach a tenth of either, though its
# gradient is exact.
_TRUNCATED_TOLERANCE = 2e-4
_TRUNCATED_NOISE_IN_EPS = 256


class Cut(NamedTuple):
    """How the caller truncates a block's values.

    Attributes:
      is_kept: which of them it keeps.
      is_zero: which cannot be told from zero.
      is_whole: whether it keeps every value that the matrix has.
      replaces_jax: whether the caller asked for JAX's routine. A first derivative then
        keeps an inaccurate term, as JAX's does, and a forward pass may give NaN.
    """

    is_kept: Array
    is_zero: Array
    is_whole: Array
    replaces_jax: Array

    @property
    def on_one_side(self) -> Array:
        return self.is_kept[:, None] == self.is_kept

    @property
    def are_zeros(self) -> Array:
        return self.is_zero[:, None] & self.is_zero


class Purpose(enum.Enum):
    """What turns, which says what is lost by leaving out a term."""

    EIGENVECTORS = enum.auto()
    SINGULAR_VECTORS = enum.auto()
    # These have absorbed the block, so their turning is only a unitary on the bond.
    FACTORS = enum.auto()


class Verdict(NamedTuple):
    """What a reverse pass makes of the pairs' terms.

    Attributes:
      turns: which pairs turn.
      numerators: theirs, less those that are only noise.
      taint: a factor that is NaN if the loss needs a term that rounding has destroyed.
      are_told_apart: which pairs' terms show that the loss depends on their basis.
    """

    turns: Array
    numerators: Array
    taint: Array
    are_told_apart: Array


class Evidence:
    """What the cotangents of a stage's results say about the loss.

    Attributes:
      slopes: the cotangents of the values.
      noise: a table of the rounding errors in the numerators, as far as they arise
        here.
      floor: the error that the largest cotangents may have left in any numerator.
      scale: the size of the gradient's largest entries, apart from the stage's own
        terms.
      reads_vectors: which vectors the loss reads.
    """

    def __init__(
        self, block: Array, sides: Sequence[Array], cut: Cut, cotangents: linear.Vectors
    ) -> None:
        """`cotangents` are the block's, and then each side's."""
        block, sides, (own, *others) = lax.stop_gradient((block, sides, cotangents))
        own = jnp.zeros_like(block) if own is None else own
        self._own, sizes, eps = abs(own), abs(jnp.diagonal(block)), epsilon(block)
        read = [(x, y) for x, y in zip(sides, others, strict=True) if y is not None]
        torques = jnp.zeros_like(self._own)
        for side, cotangent in read:
            lengths = abs(side).max(0) * len(side) ** 0.5
            torques += lengths[:, None] * abs(cotangent).max(0) / _LENGTH_IN_ENTRIES
        self.slopes = jnp.diagonal(own).real
        noise = eps * (self._own * sizes + torques)
        self.noise = noise + noise.T
        # The first value is the largest.
        self.scale = (self._own + torques * reciprocal(sizes[0], sizes[0] > 0)).max()
        self.floor = eps * self.scale * sizes[0]

        self.reads_vectors = jnp.diagonal(torques) != 0
        is_read = (self.slopes != 0) | self.reads_vectors
        is_last = cut.is_kept & ~jnp.pad(cut.is_kept[1:], (0, 1))
        self._reads_all = cut.is_whole & (is_read & is_last).any()
        self._reads_any = bool(read)

    def taint(self, terms: Array, errors: Array, sizes: Array) -> Array:
        """NaN if the errors of these terms spoil the gradient, and otherwise 1.

        An iteration that truncates changes each value by about its own size, so the
        errors of its small values never reach the result. Its cotangents may also be
        only rounding error, as those of a stationary quantity such as ln Z are.

        Args:
          sizes: of the values to which each term belongs.
        """
        largest = sizes.ravel()[0]
        weights = jnp.where(self._reads_all, 1, sizes / largest)
        tables = jnp.stack(jnp.broadcast_arrays(errors * weights, self._own + terms))
        error, norm = jnp.linalg.norm(tables / self.scale, axis=(1, 2))
        is_spoilt = error > tolerance(errors) * jnp.maximum(norm, 1)
        is_beyond_doubt = (error > _TRUNCATED_TOLERANCE * norm) & (
            error * self.scale * largest > _TRUNCATED_NOISE_IN_EPS * epsilon(errors)
        )
        is_spoilt &= self._reads_all | is_beyond_doubt
        return nan_if(self._reads_any & is_spoilt, errors)


class Pairs:
    """The terms by which two vectors of a block turn into each other.

    Attributes:
      sign: 1 if a term divides by the difference of two values, and -1 if by their sum.
      exists: a table of which pairs have a term at all.
      is_safe: which gaps are wide enough for any numerator.
    """

    def __init__(self, block: Array, cut: Cut, sign: int, purpose: Purpose) -> None:
        self.cut, self.sign, self.purpose = cut, sign, purpose
        self.values = values = jnp.diagonal(lax.stop_gradient(block)).real
        self.sizes = _larger_of_each_pair(abs(values))
        self.gaps: Array = abs(values - sign * values[:, None])
        self.exists = cut.on_one_side
        if sign > 0 or not jnp.iscomplexobj(block):
            self.exists &= ~jnp.eye(len(values), dtype=bool)
        self.is_safe = self._is_wide_beside(abs(values[0]))
        # What a side that has absorbed the block does not turn by, the block carries.
        self.is_optional = sign < 0 and purpose is Purpose.FACTORS

    def forward(self, numerators: Array, block_change: Array) -> Array:
        """Which pairs turn in a forward pass."""
        noise = _MARGIN * epsilon(numerators) * abs(block_change).max()
        is_real = self.is_safe | (abs(numerators) > noise)
        return self.exists & self._are_resolved() & is_real

    def backward(self, numerators: Array, evidence: Evidence) -> Verdict:
        sizes, gaps = abs(lax.stop_gradient(numerators)), self.gaps
        slopes, noise = (0 if self.is_optional else 1) * evidence.slopes, evidence.noise
        # A loss that joins the values to their vectors has terms about as large as the
        # differences of the values' cotangents. Any other has none, or far larger ones.
        differences = abs(slopes - self.sign * slopes[:, None])
        is_near = ~self.is_safe & self.cut.on_one_side
        spreads = _larger_of_each_pair(jnp.where(is_near, differences, 0).max(1))
        expected = jnp.maximum(differences, spreads)

        stands_out = expected * gaps > noise
        is_real = stands_out | (sizes > _MARGIN * noise)
        is_modest = (sizes <= _MODEST * abs(slopes).max() * gaps) & (gaps > 0)
        are_distinct = gaps > resolution(self.sizes, abs(self.values[0]))
        is_large = (sizes > _MARGIN * evidence.floor) & are_distinct
        turns = self.exists & (self.is_safe | (is_real & (is_modest | is_large)))

        terms = jnp.where(turns & is_real, sizes / gaps, 0)
        errors = jnp.where(self.cut.replaces_jax, 0, noise / gaps)
        errors = jnp.where(stands_out, errors, expected)
        errors = jnp.where(self.exists & ~self.is_safe, errors, 0)
        taint = evidence.taint(terms, errors, self.sizes)
        # Noise is subtracted as a constant, since its derivative need not be noise.
        numerators -= lax.stop_gradient(jnp.where(is_real, 0, numerators))
        are_told_apart = ~is_modest & (sizes * tolerance(gaps) > noise)
        return Verdict(turns, numerators, taint, are_told_apart)

    def forward_guard(
        self, block: Array, turns: Array, numerators: Array, block_change: Array
    ) -> Array:
        """A row of zeros to add to each side's change, for its higher derivatives.

        In place of JAX's routine, it is NaN in the columns that have lost a term.

        Args:
          block: as it is before it turns.
        """
        may_turn = self.exists & self._are_resolved()
        risks = jnp.where(may_turn, self._risks(may_turn), 0)
        is_fast = turns & guards.are_too_fast(risks, numerators, block_change)
        is_close = turns & self._are_close()
        # A change of a gap is as bad as a turn, if the next change turns the pair.
        shifts = jnp.diagonal(block_change)
        risks = guards.weighted(
            risks, shifts - self.sign * shifts[:, None], block_change
        )
        zeros = guards.of_columns(block, risks, is_fast.any(0), is_close.any(0))
        is_lost = self.exists & ~may_turn & ~self.cut.are_zeros & self.cut.replaces_jax
        is_lost &= abs(numerators) > tolerance(block) * abs(block_change).max()
        return jnp.where(is_lost.any(0), jnp.nan, zeros)

    def backward_guard(
        self, block: Array, cotangent: Array | None, is_read: Array, verdict: Verdict
    ) -> Array:
        """Zeros to add to the block's gradient, for its higher derivatives.

        A change that splits a multiplet is a matrix. A vector of values carries only
        its diagonal, which is enough for the second derivative of their sum, and no
        other.

        Args:
          block: as it is before it turns.
          cotangent: the turned block's.
          is_read: which vectors the loss reads.
        """
        cut, are_resolved = self.cut, self._are_resolved()
        turns, are_told_apart = verdict.turns, verdict.are_told_apart
        # A cut through the zeros has a derivative only along changes that keep them.
        is_cut = cut.are_zeros & cut.is_kept & ~cut.is_whole
        is_dropped = self.exists & ~are_resolved & ~is_cut
        is_lost = is_dropped & ~self.is_safe
        is_lost &= cotangent is not None and not self.is_optional

        # The terms of a loss that tells two vectors apart do not cancel. But it needs
        # any pass that follows to turn them too.
        may_cancel = self.exists & ~are_told_apart & _larger_of_each_pair(is_read)
        may_cancel &= self.is_safe | are_resolved
        risks = jnp.where(may_cancel, self._risks(turns), 0)
        is_missed = is_dropped & turns & are_told_apart
        if self.purpose is Purpose.FACTORS:
            # The block of the zeros need not stay Hermitian, as the other pairs assume.
            beside_zeros = are_told_apart & cut.is_zero & ~cut.is_zero[:, None]
            is_missed |= is_dropped & cut.are_zeros & beside_zeros.any()
        forward_risks = jnp.where(are_resolved, risks, 0)
        forward_risks = jnp.where(is_missed, 1 / tolerance(risks), forward_risks)
        doubts = guards.Doubts(is_lost, cut.is_kept, forward_risks, risks)
        zeros = guards.of_gradient(self.sign, block, cotangent, doubts)
        return zeros + rule.unknown(2, block, may_cancel & turns & self._are_close())

    def _risks(self, turns: Array) -> Array:
        """The rounding errors of the pairs' second derivatives, over what is allowed.

        Those have terms in the rate of turning, squared if the first pass `turns` too.
        A loss that ignores the basis cancels them, but not their errors.
        """
        eps, largest = epsilon(self.gaps), abs(self.values[0])
        inverses = reciprocal(self.gaps, self.gaps > 0)
        gains = largest * inverses * jnp.where(turns, self.sizes * inverses, 1)
        # Where a gap is not safe, two passes may also drop different terms.
        gains *= jnp.where(self.is_safe, 1, _MARGIN)
        risks: Array = eps / higher_tolerance(gains) * gains
        return risks

    def _are_close(self) -> Array:
        """Which pairs cancel too much for a third derivative."""
        least = (epsilon(self.gaps) / higher_tolerance(self.gaps)) ** (1 / 3)
        are_close: Array = self.gaps < least * self.sizes
        return are_close

    def _are_resolved(self) -> Array:
        """Which pairs may turn in a forward pass, which cannot know the loss."""
        if self.purpose is Purpose.FACTORS:
            is_wide: Array = self.gaps > epsilon(self.gaps) ** 0.5 * self.sizes
            return is_wide & ~self.cut.are_zeros
        # Zeros are a multiplet if they lie far below all the other values. But a whole
        # SVD turns their vectors as JAX does, so that `(u * s) @ vh` follows any
        # change.
        least = jnp.where(self.cut.is_zero, jnp.inf, abs(self.values)).min()
        if self.purpose is Purpose.SINGULAR_VECTORS:
            least = jnp.where(self.cut.is_whole, 0, least)
        sizes = jnp.maximum(self.sizes, least)
        is_open = self.gaps > _MARGIN * epsilon(sizes) * sizes
        return jnp.where(self.cut.replaces_jax, is_open, self._is_wide_beside(sizes))

    def _is_wide_beside(self, sizes: Array) -> Array:
        return self.gaps * tolerance(sizes) > epsilon(sizes) * sizes


class Columns:
    """The terms by which the vectors of zero values leave the span of a thin SVD."""

    def __init__(self, block: Array, cut: Cut) -> None:
        self.values: Array = jnp.diagonal(lax.stop_gradient(block)).real
        self.exists: Array = cut.is_zero & cut.is_kept & cut.is_whole

    def forward(self, numerators: Array, block_change: Array) -> Array:
        """Which vectors leave in a forward pass."""
        sizes = abs(numerators).max(0)
        largest = jnp.maximum(abs(block_change).max(), sizes.max())
        is_real = sizes > _MARGIN * epsilon(sizes) * largest
        return self.exists & is_real & (self.values > 0)

    def backward(self, numerators: Array, evidence: Evidence) -> tuple[Array, Array]:
        """Which vectors leave in a reverse pass, and NaN if one that must cannot."""
        values, sizes = self.values, abs(lax.stop_gradient(numerators)).max(0)
        is_modest = (sizes <= _MODEST * evidence.scale * values) & (values > 0)
        errors = jnp.where(self.exists & (values == 0), abs(evidence.slopes), 0)
        taint = evidence.taint(jnp.zeros_like(values), jnp.diag(errors), values)
        return self.exists & is_modest & (sizes > 0), taint


def _larger_of_each_pair(x: Array) -> Array:
    return jnp.maximum(x, x[:, None])
