"""A *gate* is a region, read as the pair that would apply its operator."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var
from opt_einsum import get_symbol

from jax_cutensor import _cost
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Subscripts
from jax_cutensor._program.gates import matrices, regions
from jax_cutensor._program.gates.axes import Axes
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, View, pair_equation, undivided
from jax_cutensor._program.movement import UnknownError
from jax_cutensor._program.node import SMALLNESS, Node, variables

# An operator is first worked out in NumPy, so these bound the time of rewriting.
_MOST_ROWS, _MOST_ENTRIES = 64, 1 << 16
_WORST_CONDITION = 16


class Gate(Dense):
    """It is not in the graph, and nothing defines its operator until that is needed.

    Attributes:
      is_full: whether its operator has no entry that is always zero.
      has_empty_row: whether some entry of its result is always zero.
    """

    def __init__(
        self, region: regions.Region, axes: Axes, entries: np.ndarray, graph: Graph
    ) -> None:
        self._region, self._axes, self._graph = region, axes, graph
        self.nodes = region.nodes
        source, result = region.source.aval, region.result.aval
        labels = list(axes.labels[region.result])
        rows = [n for n, label in enumerate(labels) if axes.is_local(label)]
        columns = sorted(axes.open)
        extents = [
            *(result.shape[n] for n in rows),
            *(source.shape[n] for n in columns),
        ]
        # A control of a gate is open, but the operator is diagonal along it.
        same = dict(_diagonals(entries.any(1).reshape(extents), len(rows)))
        for place, row in enumerate(rows):
            labels[row] = columns[same[place]] if place in same else source.ndim + row
        self._summed = [axis for axis in columns if axis not in labels]
        own = [*(labels[n] for n in rows), *axes.diagonal, *self._summed]
        shape = [result.shape[n] for n in rows]
        shape += [source.shape[n] for n in own[len(rows) :]]
        self.is_full = np.count_nonzero(entries) == math.prod(shape)
        self.has_empty_row = not entries.any(2).all()
        terms = ("".join(map(get_symbol, x)) for x in (own, range(source.ndim), labels))
        sharding = result.sharding.update(spec=jax.P())
        operator = Var(result.update(shape=tuple(shape), sharding=sharding))
        atoms, last = [operator, region.source, region.result], self.nodes[0]
        super().__init__(
            pair_equation(last, atoms, Subscripts(*terms), graph.options), last
        )

    @property
    def needs(self) -> list[Var]:
        steps = self._region.steps
        return variables(x.atom for step in steps for x in step.factors)

    def operator(self, value_of: Callable[[Any], Any]) -> Any:
        found = matrices.matrix(
            self._region, self._axes, self._summed, value_of, self._graph
        )
        return found.reshape(self.types[0].shape)

    def written_ms(self, hardware: Hardware) -> float:
        """XLA fuses diagonals with their neighbours, but not their gradients."""
        pairs = (x.written_ms(hardware) for x in self.nodes if isinstance(x, Dense))
        share = 1 if self.pair.size(self.pair.summed_modes) > 1 else 1 / 2
        return max(sum(pairs), share * _cost.pass_ms(2 * self.pair.out.bytes, hardware))


def gate_into(node: Node, graph: Graph) -> Gate | None:
    """The gate that ends in a node, if a small operator can stand for it.

    One that drops entries may be there to drop NaNs, which an operator would spread.
    One that takes differences is exact where they cancel, and an operator is not.
    """
    name = undivided(node, graph.producer)[0].name
    if name not in regions.NAMES or isinstance(node, View) or not node.is_whole:
        return None
    result = node.output.aval
    if (
        len(node.outputs) > 1
        or result.size < regions.LEAST_ENTRIES
        or not regions.width_of(node.output)
        or result.weak_type
        or result.manual_axis_type.varying
        or not (region := regions.region_into(node, graph))
    ):
        return None
    axes = Axes(region)
    rows = max(math.prod(axes.local_shape(piece)) for piece in axes.labels)
    diagonal = math.prod(region.source.aval.shape[n] for n in axes.diagonal)
    most = min(_MOST_ENTRIES, result.size // SMALLNESS)
    if rows > _MOST_ROWS or rows**2 * diagonal > most:
        return None
    random = np.random.default_rng(0).uniform

    def stand_in(atom: Any) -> np.ndarray:
        """With random factors, only entries that are always zero come out as zero."""
        known = graph.constant(atom)
        return np.asarray(random(1, 2, atom.aval.shape)) if known is None else known

    try:
        found = matrices.matrix(region, axes, sorted(axes.open), stand_in, graph)
    except UnknownError:
        return None
    found = found.reshape(len(found), diagonal, -1)
    entries = found != 0
    if not entries.any(0).all() or _may_cancel(region, found, graph):
        return None
    return Gate(region, axes, entries, graph)


def _may_cancel(region: regions.Region, found: np.ndarray, graph: Graph) -> bool:
    """Whether it is constant and ill-conditioned, or scales a sum by what is traced."""
    sums: set[Any] = set()
    is_constant = True
    for step in region.steps:
        is_traced = any(graph.constant(x.atom) is None for x in step.factors)
        is_constant &= not is_traced
        if is_traced and sums.intersection(step.pieces):
            return True
        if step.node.name in (*regions.SUMS, "scatter-add") or sums & {*step.pieces}:
            sums.update(step.node.outputs)
    if not np.isfinite(found).all():
        return True
    has_sums = ((found != 0).sum(2) > 1).any()
    return bool(
        is_constant
        and has_sums
        and (np.linalg.cond(found.swapaxes(0, 1)) > _WORST_CONDITION).any()
    )


def _diagonals(pattern: np.ndarray, rows: int) -> Iterator[tuple[int, int]]:
    """The axes of rows and of columns whose indices agree in all nonzero entries."""
    indices, taken = np.argwhere(pattern).T, set[int]()
    for row in range(rows):
        for column in sorted({*range(rows, pattern.ndim)} - taken):
            is_square = pattern.shape[row] == pattern.shape[column] > 1
            if is_square and (indices[row] == indices[column]).all():
                taken.add(column)
                yield row, column - rows
                break
