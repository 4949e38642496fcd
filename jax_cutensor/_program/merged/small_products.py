"""Contracts many networks of small tensors in few launches, and at full precision.

Steps of one size whose operands are ready are stacked, and taken together. Most are
written as a product and a sum, which XLA fuses into one loop with the transposes before
it. A dot would cost several launches.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import opt_einsum
from jax import lax

from jax_cutensor import _cost
from jax_cutensor._dtypes import DType
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Tensor

# Unless XLA fuses the sum, all its terms are stored. Past both these counts, for one
# entry and for a whole stack, a dot is used instead.
_MOST_TERMS_EACH = 8
_MOST_TERMS = 1 << 20


class Step(NamedTuple):
    """A product of two tensors, or the diagonal and sums of one. All are numbered.

    Attributes:
      kinds: for a product its batch, row, column and summed modes. For one tensor its
        kept and summed modes, and then the kept and summed ones that it has twice.
    """

    operands: tuple[int, ...]
    result: int
    kinds: tuple[str, ...]


class Batch(NamedTuple):
    """What steps must share to be taken together."""

    job: str
    sizes: tuple[int, ...]
    dtype: DType
    marks: tuple[bool, ...]


class _Reading(NamedTuple):
    """How an array is reshaped, transposed and conjugated."""

    shape: list[int]
    order: list[int]
    is_conjugated: bool


def stacked(arrays: Sequence[jax.Array]) -> jax.Array:
    """One array is left as it is, as it is about to be reshaped anyway."""
    return lax.stack(arrays) if arrays[1:] else arrays[0]


def unstacked(stack: jax.Array) -> Sequence[jax.Array]:
    return lax.unstack(stack) if len(stack) > 1 else [stack]


def stacks(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """One for each shape and dtype."""
    rows = collections.defaultdict(list)
    for x in arrays:
        rows[x.shape, x.dtype].append(x.ravel())
    # XLA turns a stack of equal constants into a broadcast, which it does not fold.
    return [lax.concatenate(xs, 0).reshape(-1, *key[0]) for key, xs in rows.items()]


def _wanted(batch: Batch, step: Step) -> list[tuple[int, str]]:
    """Each operand of a step, with the order of modes in which it is read."""
    kinds = step.kinds
    if batch.job != "multiply":
        return [(step.operands[0], "".join(kinds + kinds[2:]))]
    return [
        (x, kinds[0] + kinds[1 + side] + kinds[3])
        for side, x in enumerate(step.operands)
    ]


class SmallProducts:
    """Plans first, so that the cost is known before anything is traced.

    What comes from the first `marked` inputs is never stacked with what does not. JAX
    can then transpose the products, if they are linear in those.
    """

    def __init__(
        self, inputs: Sequence[Tensor], extents: Mapping[str, int], marked: int = 0
    ) -> None:
        self._marks = [number < marked for number in range(len(inputs))]
        self._extents, self._inputs = extents, inputs
        self._modes = [tensor.modes for tensor in inputs]
        self._steps: dict[Step, Batch] = {}
        self._is_conjugated: dict[int, bool] = {}  # For each input that is used.
        self._results: list[tuple[int, Tensor]] = []

    def add(self, members: Sequence[int], out: Tensor) -> None:
        """Asks for the einsum of some of the inputs."""
        numbers = list(members)
        for number in numbers:
            tensor = self._inputs[number]
            self._is_conjugated[number] = tensor.conjugate and tensor.is_complex
        uses = collections.Counter(out.modes)
        uses.update(mode for n in numbers for mode in set(self._modes[n]))
        for place, number in enumerate(numbers):
            modes = self._modes[number]
            if any(uses[mode] == 1 or modes.count(mode) > 1 for mode in modes):
                numbers[place] = self._reduce(number, uses, out.dtype)
        self._results.append((self._combine(numbers, uses, out), out))

    def estimate_ms(self, hardware: Hardware) -> float:
        """Each term counts as one read, and a stack takes a launch of its own."""
        return sum(
            min(len(steps), 2) * _cost.LAUNCH_MS
            + hardware.memory_ms(
                len(steps) * math.prod(batch.sizes) * batch.dtype.itemsize
            )
            for batch, steps in self._batches()
        )

    def trace(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The results that were asked for, in order."""
        values = {number: arrays[number] for number in self._is_conjugated}
        for batch, steps in self._batches():
            steps.sort(key=functools.partial(self._order, batch))
            is_product = batch.job == "multiply"
            take = self._take_products if is_product else self._take_reductions
            stack = take(batch, steps, values)
            values |= zip(
                (step.result for step in steps), unstacked(stack), strict=True
            )
        return [
            self._ordered([values[n]], self._reading(n, out.modes), out.shape)
            for n, out in self._results
        ]

    def _order(self, batch: Batch, step: Step) -> Any:
        """Steps that read alike share equations, and inputs in order share a slice."""
        return [self._reading(*each) for each in _wanted(batch, step)], step.operands

    def _batches(self) -> Iterator[tuple[Batch, list[Step]]]:
        """The steps in order. Those that can wait do, to be taken with others."""
        waiting: collections.Counter[int] = collections.Counter()  # Steps after each.
        for step in reversed(self._steps):
            for number in step.operands:
                waiting[number] = max(waiting[number], waiting[step.result] + 1)
        left, done = list(self._steps), set(range(len(self._inputs)))
        while left:
            ready = [step for step in left if done.issuperset(step.operands)]
            batch = self._steps[max(ready, key=lambda step: waiting[step.result])]
            steps = [step for step in ready if self._steps[step] == batch]
            yield batch, steps
            done.update(step.result for step in steps)
            left = [step for step in left if step.result not in done]

    def _combine(
        self, numbers: list[int], uses: collections.Counter[str], out: Tensor
    ) -> int:
        """Multiplies tensors in a cheap order, keeping modes that have other uses."""
        numbers = list(numbers)
        if len(numbers) > 1:
            inputs = [frozenset(self._modes[number]) for number in numbers]
            own = collections.Counter(mode for modes in inputs for mode in modes)
            kept = {mode for mode in own if own[mode] < uses[mode]}
            extents = {mode: self._extents[mode] for mode in own}
            for places in opt_einsum.paths.greedy(inputs, kept, extents):
                lhs, rhs = (numbers.pop(n) for n in sorted(places, reverse=True))
                numbers.append(self._multiply(lhs, rhs, uses, out.dtype))
        return numbers[0]

    def _reduce(self, number: int, uses: collections.Counter[str], dtype: DType) -> int:
        counts = collections.Counter(self._modes[number])
        kinds = tuple(
            "".join(
                m for m in counts if counts[m] == count and (uses[m] > 1) == is_kept
            )
            for count in (1, 2)
            for is_kept in (True, False)
        )
        return self._plan("reduce", (number,), kinds, kinds[0] + kinds[2], dtype)

    def _multiply(
        self, lhs: int, rhs: int, uses: collections.Counter[str], dtype: DType
    ) -> int:
        # The larger comes first, so that more steps are of one size.
        lhs, rhs = sorted((lhs, rhs), key=lambda n: -self._size(self._modes[n]))
        left, right = self._modes[lhs], self._modes[rhs]
        shared = [mode for mode in left if mode in right]
        uses.subtract(shared)
        kinds = (
            "".join(mode for mode in shared if uses[mode] > 1),
            "".join(mode for mode in left if mode not in right),
            "".join(mode for mode in right if mode not in left),
            "".join(mode for mode in shared if uses[mode] == 1),
        )
        return self._plan("multiply", (lhs, rhs), kinds, "".join(kinds[:3]), dtype)

    def _plan(
        self,
        job: str,
        operands: tuple[int, ...],
        kinds: tuple[str, ...],
        out: str,
        dtype: DType,
    ) -> int:
        marks = tuple(self._marks[number] for number in operands)
        self._marks.append(any(marks))
        batch = Batch(job, tuple(map(self._size, kinds)), dtype, marks)
        self._steps[Step(operands, len(self._modes), kinds)] = batch
        self._modes.append(out)
        return len(self._modes) - 1

    def _size(self, modes: str) -> int:
        return math.prod(self._extents[mode] for mode in modes)

    def _reading(self, number: int, wanted: str) -> _Reading:
        modes = self._modes[number]
        # A mode that is wanted twice is taken first from the left, then from the right.
        axes = [
            modes.rindex(mode) if mode in wanted[:place] else modes.index(mode)
            for place, mode in enumerate(wanted)
        ]
        # Neighbours that stay neighbours count as one axis.
        firsts = [n for before, n in itertools.pairwise([-2, *axes]) if n != before + 1]
        cuts = [*sorted(firsts), len(modes)]
        shape = [self._size(modes[a:b]) for a, b in itertools.pairwise(cuts)]
        order = [cuts.index(n) for n in firsts]
        return _Reading(shape, order, self._is_conjugated.get(number, False))

    def _ordered(
        self, arrays: Sequence[jax.Array], reading: _Reading, shape: Sequence[int]
    ) -> jax.Array:
        """The arrays in turn, each with its entries in the order that is wanted."""
        x, order = stacked(arrays), None
        if len(reading.order) > 1:
            x = lax.reshape(x, (len(arrays), *reading.shape))
            order = [0, *(n + 1 for n in reading.order)]
        x = lax.reshape(x, shape, order)
        return lax.conj(x) if reading.is_conjugated else x

    def _stack(
        self,
        values: Mapping[int, jax.Array],
        wanted: Sequence[tuple[int, str]],
        shape: Sequence[int],
        dtype: DType,
    ) -> jax.Array:
        def kind(item: tuple[int, str]) -> tuple[_Reading, Any, Any]:
            return self._reading(*item), values[item[0]].shape, values[item[0]].dtype

        parts = []
        for (reading, *_), items in itertools.groupby(wanted, kind):
            arrays = [values[number] for number, _ in items]
            part = self._ordered(arrays, reading, (len(arrays), *shape))
            parts.append(part.astype(dtype))
        return lax.concatenate(parts, 0)

    def _take_products(
        self, batch: Batch, steps: Sequence[Step], values: Mapping[int, jax.Array]
    ) -> jax.Array:
        shared, rows, columns, terms = batch.sizes
        sides = zip(*(_wanted(batch, step) for step in steps), strict=True)
        shapes = (shared, rows, 1, terms), (shared, 1, columns, terms)
        lhs, rhs = (
            self._stack(values, wanted, shape, batch.dtype)
            for wanted, shape in zip(sides, shapes, strict=True)
        )
        if terms > _MOST_TERMS_EACH and lhs.size * columns > _MOST_TERMS:
            axes = ((4,), (4,)), ((0, 1), (0, 1))
            return lax.dot_general(lhs, rhs, axes, lax.Precision.HIGHEST)
        return lax.reduce_sum(lax.mul(lhs, rhs), (4,))

    def _take_reductions(
        self, batch: Batch, steps: Sequence[Step], values: Mapping[int, jax.Array]
    ) -> jax.Array:
        kept, summed, kept_twice, summed_twice = batch.sizes
        side = kept_twice * summed_twice
        wanted = [_wanted(batch, step)[0] for step in steps]
        squares = self._stack(values, wanted, (kept, summed, side * side), batch.dtype)
        diagonals = lax.slice_in_dim(squares, 0, None, side + 1, axis=3)
        return lax.reduce_sum(
            lax.reshape(diagonals, (len(steps), *batch.sizes)), (2, 4)
        )
