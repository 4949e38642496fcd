"""An algorithm for large blocks, which joins them into a few dense matrix products.

cuTENSOR's block-sparse kernel has half of cuBLAS's rate in float64, and no TF32.
Once blocks are large, that loses more than copying them does.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.protocol import Algorithm, Estimate, Fit, Prospect
from jax_cutensor._algorithms.target import Target
from jax_cutensor._hardware import NOMINAL, Hardware
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor.sparse._algorithms import cutensor, kernels, signs
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair
from jax_cutensor.sparse._blocks.structure import Coordinates

_MOST_BLOCKS = 1000  # XLA compiles a copy for each.
_CUBLAS_SHARE = 0.8  # Of the floor, on extents that fit no tile.
_SECTOR_MS = 0.02  # To launch its copies and its product.
_CLOSE = 1.3  # Estimates within this factor of each other do not settle a contest.


class _Side(NamedTuple):
    """The blocks along a matrix's rows or columns, by their coordinates on `modes`."""

    modes: str
    blocks: Sequence[Coordinates]
    shapes: Sequence[tuple[int, ...]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def spans(self) -> list[slice]:
        ends = itertools.accumulate(map(math.prod, self.shapes), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))


@dataclasses.dataclass(frozen=True)
class Plan:
    """A plan with no choices, since everything follows from the problem."""

    def __str__(self) -> str:
        return "matrix products"

    def arithmetic(self, problem: SparsePair) -> str:
        return xla.Plan().arithmetic(problem.dense)

    def workspace(self, problem: SparsePair) -> int:
        return sum(product.bytes for product in _products(problem))

    @signs.applied_apart
    def emit(
        self, problem: SparsePair, lhs: jax.Array, rhs: jax.Array, name: str
    ) -> jax.Array:
        left, right, out = problem.terms
        parts = collections.defaultdict(list)
        for product, (rows, summed, columns) in zip(
            _products(problem), _sectors(problem), strict=True
        ):
            matrix = xla.contract(
                product,
                _join(lhs, left, rows, summed),
                _join(rhs, right, summed, columns),
            )
            places = _places(out, rows.modes + columns.modes)
            order = [(rows.modes + columns.modes).index(mode) for mode in out.modes]
            for (row, height, above), (column, width, across) in itertools.product(
                *(
                    zip(s.blocks, s.shapes, s.spans(), strict=True)
                    for s in (rows, columns)
                )
            ):
                if (place := places.get(row + column)) is not None:
                    block = matrix[above, across].reshape(height + width)
                    parts[place].append(block.transpose(order).ravel())
        sizes = out.structure.block_shapes.prod(axis=1).tolist()
        return jnp.concatenate(
            [
                sum(parts[place], jnp.zeros(size, problem.dense.out.dtype))
                for place, size in enumerate(sizes)
            ]
        )


class Sectors(Algorithm[SparsePair]):
    name = "the sectors' products"
    route = "xla"
    plan_type = Plan

    def prospect(self, problem: SparsePair, target: Target) -> Prospect | None:
        """Competes only where it should win, because its program is slow to compile."""
        blocks = sum(len(term.structure) for term in problem.terms)
        if problem.dense.batch_modes or blocks > _MOST_BLOCKS:
            return None
        limit = target.options.workspace_limit
        if limit is not None and Plan().workspace(problem) > limit:
            return None
        if _beats_cutensor(problem, target.hardware):
            return Prospect(is_in_doubt=_rivals_a_kernel(problem, target))
        # Blocks that are large for one GPU still beat plain JAX on any other.
        is_large = _beats_cutensor(problem, NOMINAL)
        return Prospect(Fit.BAD, "cuTENSOR is as fast here") if is_large else None

    def estimate(self, problem: SparsePair, target: Target) -> Estimate:
        ms = _expected_ms(problem, target.hardware)
        return Estimate(ms, "its blocks are large enough to join into matrices")

    def default_plan(self, problem: SparsePair, target: Target) -> Plan:
        return Plan()

    def environment(self, target: Target) -> str:
        return xla.jaxlib_version()


def _expected_ms(problem: SparsePair, hardware: Hardware) -> float:
    ms = hardware.memory_ms(2 * Plan().workspace(problem))
    for product in _products(problem):
        ms += hardware.floor_ms(product) / _CUBLAS_SHARE + _SECTOR_MS
    return ms


def _beats_cutensor(problem: SparsePair, hardware: Hardware) -> bool:
    return _expected_ms(problem, hardware) < cutensor.expected_ms(problem, hardware)


def _rivals_a_kernel(problem: SparsePair, target: Target) -> bool:
    """Structures change too often to be timed, unless this has a real chance."""
    ms = _expected_ms(problem, target.hardware)
    return bool(target.obstacle) or ms < _CLOSE * kernels.least_ms(problem, target)


def _products(problem: SparsePair) -> list[Pair]:
    """The dense matrix product of each sector."""
    dense, products = problem.dense, []
    for rows, summed, columns in _sectors(problem):
        extents = {"i": rows.size, "j": summed.size, "k": columns.size}
        lhs, rhs, out = (
            Tensor(modes, (extents[modes[0]], extents[modes[1]]), tensor.dtype)
            for modes, tensor in zip(("ij", "jk", "ik"), dense.tensors, strict=True)
        )
        products.append(Pair(lhs, rhs, out, dense.precision))
    return products


@functools.lru_cache(maxsize=16)
def _sectors(problem: SparsePair) -> list[tuple[_Side, _Side, _Side]]:
    """Gathers the summed coordinates that have the same rows and the same columns."""
    pair, (lhs, rhs, _) = problem.dense, problem.terms
    row_modes, column_modes = pair.free_modes
    summed = pair.summed_modes
    rows, columns = _by_sum(lhs, summed, row_modes), _by_sum(rhs, summed, column_modes)
    sectors = collections.defaultdict(list)
    for key in sorted(rows.keys() & columns.keys()):
        sectors[tuple(rows[key]), tuple(columns[key])].append(key)
    return [
        (
            _side(lhs, row_modes, r),
            _side(lhs, summed, keys),
            _side(rhs, column_modes, c),
        )
        for (r, c), keys in sectors.items()
    ]


def _by_sum(term: Term, summed: str, free: str) -> dict[Coordinates, list[Coordinates]]:
    found = collections.defaultdict(list)
    for block in sorted(_places(term, summed + free)):
        found[block[: len(summed)]].append(block[len(summed) :])
    return found


def _side(term: Term, modes: str, blocks: Sequence[Coordinates]) -> _Side:
    sections = [term.structure.sections[term.modes.index(mode)] for mode in modes]
    shapes = [tuple(map(tuple.__getitem__, sections, block)) for block in blocks]
    return _Side(modes, blocks, shapes)


def _places(term: Term, modes: str) -> dict[Coordinates, int]:
    """Each block's number, by its coordinates in the order of `modes`."""
    return {tuple(row): i for i, row in enumerate(term.columns(modes).tolist())}


def _join(data: jax.Array, term: Term, rows: _Side, columns: _Side) -> jax.Array:
    modes, structure = rows.modes + columns.modes, term.structure
    places, order = _places(term, modes), [term.modes.index(mode) for mode in modes]

    def matrix(place: int) -> Any:
        start, stop = structure.offsets[place : place + 2].tolist()
        block = data[start:stop].reshape(structure.block_shapes[place]).transpose(order)
        split = len(rows.modes)
        return block.reshape(
            math.prod(block.shape[:split]), math.prod(block.shape[split:])
        )

    return jnp.block(
        [[matrix(places[r + c]) for c in columns.blocks] for r in rows.blocks]
    )
