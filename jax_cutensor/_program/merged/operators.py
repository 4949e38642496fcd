"""Multiplies groups of operators, in an order and at a scale that lose no digits.

In `(C @ B) @ A`, each rounding error is multiplied by the same factors as one in
`C @ (B @ (A @ x))`. In `C @ (B @ A)` it is not, and the error is far larger if `C`
undoes most of `B`. So operators that act in turn are multiplied from the last one back.
"""

import collections
from collections.abc import Mapping, Sequence

import jax
from jax import lax

from jax_cutensor._dtypes import DType
from jax_cutensor._pair import Tensor
from jax_cutensor._program.merged import ranges
from jax_cutensor._program.merged.small_products import Batch, SmallProducts, Step

# A product can be far smaller than its factors suggest, so it is measured this often.
_MOST_IN_TURN = 3
_SCALINGS = ("balance", "bound", "rebalance")


class Operators(SmallProducts):
    """Small products whose inputs are a chain's operators, in the program's order.

    They `are_given` if they lie in memory, and so take no work to build.
    """

    def __init__(
        self, inputs: Sequence[Tensor], extents: Mapping[str, int], are_given: bool
    ) -> None:
        super().__init__(inputs, extents)
        self._are_given = are_given
        self._most_factors = _MOST_IN_TURN
        self._gains: dict[int, list[ranges.Gain]] = {}

    @property
    def gains(self) -> list[list[ranges.Gain]]:
        """For each result, what `trace` measured on the way to it."""
        return [self._gains[number] for number, _ in self._results]

    def _combine(
        self, numbers: list[int], uses: collections.Counter[str], out: Tensor
    ) -> int:
        dtype, parts = out.dtype, self._independent_parts(numbers, out)
        products = []
        for part in parts:
            is_deep = self._depth(part, out) > 2
            job = "bound" if is_deep else "balance"
            factors = [self._balance(number, dtype, job) for number in part]
            if is_deep:
                product = self._from_the_last(factors, uses, dtype)
            else:  # No operator is between two others, so any order will do.
                product = super()._combine(factors, uses, out)
                self._most_factors = max(self._most_factors, len(factors))
            if is_deep or min(len(part), len(parts)) > 1:
                product = self._balance(product, dtype)
            products.append(product)
        self._most_factors = max(self._most_factors, len(products))
        return super()._combine(products, uses, out)

    def _summed(self, number: int, out: Tensor) -> set[str]:
        return set(self._modes[number]) - set(out.modes)

    def _independent_parts(self, numbers: list[int], out: Tensor) -> list[list[int]]:
        """The operators, divided so that no sum joins two parts."""
        parts: list[tuple[set[str], list[int]]] = []
        for number in numbers:
            modes, members = self._summed(number, out), [number]
            for part in [part for part in parts if part[0] & modes]:
                parts.remove(part)
                modes, members = modes | part[0], members + part[1]
            parts.append((modes, members))
        return [sorted(members, key=numbers.index) for _, members in parts]

    def _depth(self, part: list[int], out: Tensor) -> int:
        """The most operators that act one after another."""
        depths: dict[str, int] = {}
        for number in part:
            modes = self._summed(number, out)
            depth = 1 + max((depths.get(mode, 0) for mode in modes), default=0)
            depths |= dict.fromkeys(modes, depth)
        return max(depths.values(), default=1)

    def _from_the_last(
        self, factors: list[int], uses: collections.Counter[str], dtype: DType
    ) -> int:
        product, count = factors[-1], 1
        for factor in reversed(factors[:-1]):
            if count == _MOST_IN_TURN:
                product, count = self._balance(product, dtype), 1
            product, count = self._multiply(product, factor, uses, dtype), count + 1
        return product

    def _balance(self, number: int, dtype: DType, job: str = "rebalance") -> int:
        modes = self._modes[number]
        return self._plan(job, (number,), (modes,), modes, dtype)

    def _launches(self, batch: Batch, steps: Sequence[Step]) -> int:
        """Balancing is counted with the products, whose launches it can share."""
        return 0 if batch.job in _SCALINGS else super()._launches(batch, steps)

    def _take(
        self, batch: Batch, steps: Sequence[Step], values: Mapping[int, jax.Array]
    ) -> jax.Array:
        if batch.job in _SCALINGS:
            return self._take_balances(batch, steps, values)
        if batch.job == "multiply":
            for step in steps:
                lhs, rhs = (self._gains[number] for number in step.operands)
                self._gains[step.result] = lhs + rhs
        return super()._take(batch, steps, values)

    def _take_balances(
        self, batch: Batch, steps: Sequence[Step], values: Mapping[int, jax.Array]
    ) -> jax.Array:
        wanted = [(step.operands[0], step.kinds[0]) for step in steps]
        stack = self._stack(values, wanted, batch.sizes, batch.dtype)
        if batch.job == "rebalance" or not self._are_given:
            # XLA would otherwise build the operators twice, once only to measure them.
            stack = lax.optimization_barrier(stack)
        if batch.job == "bound":
            stack, gains = ranges.bounded(stack, _MOST_IN_TURN)
        else:
            stack, gains = ranges.balanced(stack, self._most_factors)
        for step, gain in zip(steps, gains, strict=True):
            # The measured gain replaces any estimate from the factors.
            earlier = self._gains.get(step.operands[0], [])
            outdated = (x._replace(is_outdated=True) for x in earlier)
            self._gains[step.result] = [*outdated, gain]
        return stack
