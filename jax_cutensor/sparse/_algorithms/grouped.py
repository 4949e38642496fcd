"""The plain JAX algorithm: one batched einsum for all the products of each shape."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from opt_einsum import get_symbol

from jax_cutensor import _compat, _dtypes
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.protocol import Algorithm, Estimate, Fit, Prospect
from jax_cutensor._algorithms.target import Target
from jax_cutensor._integers import ceil_div
from jax_cutensor._precision import Precision
from jax_cutensor.sparse._algorithms import indexed, signs
from jax_cutensor.sparse._blocks import matching
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair

_LEAST_BATCH = 1 << 20  # With fewer elements than this, copies cost less than a loop.

_BLOCKS = lax.ScatterDimensionNumbers((1,), (), (0,))


@dataclasses.dataclass(frozen=True)
class Plan:
    """A plan with no choices, since everything follows from the problem."""

    def __str__(self) -> str:
        return "plain JAX"

    def arithmetic(self, problem: SparsePair) -> str:
        return xla.Plan().arithmetic(problem.dense)

    def workspace(self, problem: SparsePair) -> int:
        return problem.bytes  # A batch of copies is kept to about this size.

    @signs.applied_apart
    def emit(
        self, problem: SparsePair, lhs: jax.Array, rhs: jax.Array, name: str
    ) -> jax.Array:
        *operands, result = problem.terms
        product = contract(operands, result, (lhs, rhs), problem.precision)
        return xla.cast_result(problem.dense, product)


class Grouped(Algorithm[SparsePair]):
    name = "plain JAX"
    route = "xla"
    plan_type = Plan
    is_baseline = True

    def prospect(self, problem: SparsePair, target: Target) -> Prospect:
        return Prospect(Fit.LAST_RESORT, "plain JAX compiles a product for each shape")

    def estimate(self, problem: SparsePair, target: Target) -> Estimate:
        return Estimate(math.inf, "plain JAX copies a block for each of its products")

    def default_plan(self, problem: SparsePair, target: Target) -> Plan:
        return Plan()


def contract(
    operands: Sequence[Term],
    result: Term,
    arrays: Sequence[jax.Array],
    precision: Precision,
) -> jax.Array:
    """Contracts the operands' data into the blocks that `result` has."""
    terms = [*operands, result]
    blocks = matching.products(operands, result)
    shapes = [t.structure.block_shapes[b] for t, b in zip(terms, blocks, strict=True)]
    starts = np.stack(
        [t.structure.offsets[b] for t, b in zip(terms, blocks, strict=True)]
    )
    sizes = [term.structure.size for term in terms]
    indexed.require_indexable(max(sizes))

    dtype = max((x.dtype for x in arrays), key=_dtypes.is_complex)  # All are one width.
    # XLA scatters complex128 one block at a time, so the two parts are summed apart.
    parts = (jnp.real, jnp.imag) if _dtypes.is_complex(dtype) else (jnp.asarray,)
    zeros, *_ = _compat.vary_alike(
        jnp.zeros(sizes[-1], _dtypes.real_part(dtype)), *arrays
    )
    totals = [zeros] * len(parts)
    scatter = lax.scatter_max if dtype == np.bool_ else lax.scatter_add

    def add(shapes: Any, totals: list[jax.Array], starts: Any) -> tuple[Any, None]:
        stacks = (_gather(*each) for each in zip(arrays, starts, shapes, strict=False))
        product = jnp.einsum(
            _batched(terms),
            *(stack.astype(dtype) for stack in stacks),
            precision=precision,
            preferred_element_type=dtype,
        ).reshape(starts.shape[1], -1)
        return [
            scatter(total, starts[-1, :, None], part(product), _BLOCKS, mode="drop")
            for total, part in zip(totals, parts, strict=True)
        ], None

    for group in _groups(np.concatenate(shapes, axis=1)):
        own = [tuple(each[group[0]].tolist()) for each in shapes]
        if all(map(math.prod, own)):
            # A block is copied for each of its products, so only so many go at once.
            most = max(_LEAST_BATCH, sum(sizes)) // sum(map(math.prod, own))
            batches = _in_batches(starts[:, group], most, sizes[-1])
            if len(batches) == 1:
                totals, _ = add(own, totals, batches[0])
            else:
                totals, _ = lax.scan(functools.partial(add, own), totals, batches)
    return lax.complex(*totals) if len(totals) == 2 else totals[0]


def _groups(rows: Any) -> list[Any]:
    """The places of each set of equal rows."""
    keys = matching.row_keys(rows)
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order], prepend=-1)))[1:]


def _in_batches(starts: Any, most: int, beyond: int) -> Any:
    """Cuts the columns into equal batches. Padding is added `beyond` the end."""
    terms, count = starts.shape
    batches = ceil_div(count, most)
    padding = np.zeros((terms, -count % batches), np.int64)
    padding[-1] = beyond
    return np.hstack([starts, padding]).reshape(terms, batches, -1).swapaxes(0, 1)


def _gather(data: jax.Array, starts: Any, shape: tuple[int, ...]) -> jax.Array:
    take = functools.partial(
        lax.dynamic_slice_in_dim,
        data,
        slice_size=math.prod(shape),
        allow_negative_indices=False,
    )
    return jax.vmap(take)(starts).reshape(-1, *shape)


def _batched(terms: Sequence[Term]) -> str:
    """The subscripts, with a first mode over the products."""
    modes = dict.fromkeys("".join(term.modes for term in terms))
    names = str.maketrans({m: get_symbol(index + 1) for index, m in enumerate(modes)})
    *inputs, output = (get_symbol(0) + term.modes.translate(names) for term in terms)
    return f"{','.join(inputs)}->{output}"
