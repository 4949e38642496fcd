"""The route for large blocks: those that meet are joined into a few matrix products.

cuTENSOR's block-sparse kernel has half of cuBLAS's rate in float64, and no TF32.
Once blocks are large, that loses more than copying them does.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._routes import xla
from jax_cutensor._selection import costs
from jax_cutensor.sparse import _matching
from jax_cutensor.sparse._matching import Term
from jax_cutensor.sparse._structure import Coordinates

_MOST_BLOCKS = 1000  # XLA compiles a copy for each.
# Measured on an H200, like the rates in `costs`.
_CUTENSOR_FLOPS_PER_MS = 29e9
_CUBLAS_SHARE = 0.8  # Of the floor, on extents that fit no tile.
_SECTOR_MS = 0.02  # To launch its copies and its product.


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
    """Each sector is a dense product, given by its rows, summed side and columns."""

    pair: Pair
    terms: Sequence[Term]
    sectors: Sequence[tuple[_Side, _Side, _Side]]

    def product(self, rows: _Side, summed: _Side, columns: _Side) -> Pair:
        extents = {"i": rows.size, "j": summed.size, "k": columns.size}
        lhs, rhs, out = (
            Tensor(modes, (extents[modes[0]], extents[modes[1]]), tensor.dtype)
            for modes, tensor in zip(("ij", "jk", "ik"), self.pair.tensors, strict=True)
        )
        return Pair(lhs, rhs, out, self.pair.precision)

    def emit(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        out = self.terms[2]
        parts = collections.defaultdict(list)
        for rows, summed, columns in self.sectors:
            matrix = xla.contract(
                self.product(rows, summed, columns),
                _join(lhs, self.terms[0], rows, summed),
                _join(rhs, self.terms[1], summed, columns),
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
                sum(parts[place], jnp.zeros(size, self.pair.out.dtype))
                for place, size in enumerate(sizes)
            ]
        )


def plan(pair: Pair, terms: Sequence[Term], workspace_limit: int | None) -> Plan | None:
    """One that should beat cuTENSOR, if there is any."""
    lhs, rhs, out = terms
    if pair.batch_modes or sum(len(term.structure) for term in terms) > _MOST_BLOCKS:
        return None
    joined = Plan(pair, terms, _sectors(pair, lhs, rhs))
    products = [joined.product(*sector) for sector in joined.sectors]
    copies = sum(product.bytes for product in products)
    if workspace_limit is not None and copies > workspace_limit:
        return None
    ms = costs.memory_ms(2 * copies)
    ms += sum(costs.floor_ms(each) / _CUBLAS_SHARE + _SECTOR_MS for each in products)

    # cuTENSOR takes only the products that the result keeps.
    left, right, _ = _matching.products([lhs, rhs], out)
    free = [rhs.modes.index(mode) for mode in pair.free_modes[1]]
    sizes = lhs.structure.block_shapes.prod(axis=1, dtype=float)[left]
    multiplications = sizes @ rhs.structure.block_shapes[right][:, free].prod(axis=1)
    flops = pair.flops / math.prod(pair.extents.values()) * multiplications
    return joined if ms < flops / _CUTENSOR_FLOPS_PER_MS else None


def _sectors(pair: Pair, lhs: Term, rhs: Term) -> list[tuple[_Side, _Side, _Side]]:
    """Gathers the summed coordinates that have the same rows and the same columns."""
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
