"""Finds a region's operator, by running the region on a basis of its open axes.

A piece is then a list of *rows*, one for each place along the axes where entries move.
A row's own axes are the diagonal ones, and then the basis. Moving entries only reorders
such a list, and arithmetic stays in NumPy until it meets a factor that is traced.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from opt_einsum import get_symbol

from jax_cutensor._program import movement
from jax_cutensor._program.gates.axes import Axes, Labels
from jax_cutensor._program.gates.regions import Factor, Region, Step
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.movement import READS, UPDATES, UnknownError, windows

_Rows: TypeAlias = list[Any]

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "add_any", "scatter-add"), operator.add),
    **dict.fromkeys(("mul", "scatter-mul"), operator.mul),
    "sub": operator.sub,
    "div": operator.truediv,
    "neg": operator.neg,
    "convert_element_type": lambda x: x,
}


def matrix(
    region: Region,
    axes: Axes,
    summed: Sequence[int],
    value_of: Callable[[Any], Any],
    graph: Graph,
) -> Any:
    """An array of the result's rows, by the diagonal axes, by the `summed` axes."""
    source, dtype = region.source, region.result.aval.dtype
    shape = axes.local_shape(source)
    extents = [n if axis in summed else 1 for axis, n in enumerate(shape)]
    numbers = np.broadcast_to(np.arange(math.prod(extents)).reshape(extents), shape)
    basis = np.eye(math.prod(extents), dtype=dtype)
    row_shape = (*(source.aval.shape[n] for n in axes.diagonal), len(basis))
    run = _Run(axes, value_of, graph, np.zeros(row_shape, dtype))
    run.rows[source] = [np.broadcast_to(basis[n], row_shape) for n in numbers.flat]
    for step in region.steps:
        run.rows |= zip(step.node.outputs, run.take(step), strict=True)
    return _stacked(run.rows[region.result])


def _stacked(rows: _Rows) -> Any:
    is_known = all(isinstance(row, np.ndarray) for row in rows)
    return np.stack(rows) if is_known else jnp.stack(rows)


def _listed(array: Any) -> _Rows:
    if len(array) == 1:
        return [array.reshape(array.shape[1:])]
    return list(array if isinstance(array, np.ndarray) else lax.unstack(array))


class _Run:
    def __init__(
        self, axes: Axes, value_of: Callable[[Any], Any], graph: Graph, zero: np.ndarray
    ) -> None:
        self._axes, self._value_of = axes, value_of
        self._graph, self._zero = graph, zero
        self.rows: dict[Any, _Rows] = {}

    def take(self, step: Step) -> list[_Rows]:
        node, axes = step.node, self._axes
        if isinstance(node, Dense):
            return [self._contracted(step)]
        if node.name in (*READS, *UPDATES):
            return [self._through_windows(step)]
        if node.name in movement.NAMES:
            return self._moved(step)
        labels, shape = axes.labels[node.output], node.output.aval.shape
        if node.name == "select_n":
            which, *cases = step.operands
            chosen = self._spread(self._known(which.atom), which, labels, shape)
            lists = [self._rows(x, labels, shape) for x in cases]
            return [list(map(_selected, chosen, *lists))]
        operands = (self._rows(x, labels, shape) for x in step.operands)
        return [_combined(_ARITHMETIC[node.name], *operands)]

    def _known(self, atom: Any) -> np.ndarray:
        if (value := self._graph.constant(atom)) is None:
            raise UnknownError
        return value

    def _rows(self, x: Any, labels: Labels, shape: Sequence[int]) -> _Rows:
        """An operand, which has these labels and this shape once it is broadcast."""
        local = self._axes.shortened(shape, labels)
        if not isinstance(x, Factor):
            own = np.arange(len(self.rows[x])).reshape(self._axes.local_shape(x))
            return [self.rows[x][n] for n in np.broadcast_to(own, local).flat]
        value = self._value_of(x.atom).astype(self._zero.dtype)
        if value.size > 1:
            return _listed(self._spread(value, x, labels, shape))
        if isinstance(value, np.ndarray):
            return [value.reshape(()) + self._zero] * math.prod(local)
        return [value.reshape(())] * math.prod(local)

    def _spread(
        self, value: Any, x: Factor, labels: Labels, shape: Sequence[int]
    ) -> Any:
        """A factor as a stack of rows, which may have an extent of 1 on any axis."""
        axes, xp = self._axes, np if isinstance(value, np.ndarray) else jnp
        extents = movement.spread(value.shape, x.axes, len(shape), 1)
        local = [n for n, a in enumerate(labels) if axes.is_local(a) and shape[n] > 1]
        diagonal = [labels.index(a) if a in labels else None for a in axes.diagonal]
        order = [*local, *diagonal]
        # Axes of extent 1 are left out, so that gates on other modes look the same.
        varied = [n for n, extent in enumerate(extents) if extent > 1]
        value = value.reshape([extents[n] for n in varied])
        value = value.transpose([varied.index(n) for n in order if n in varied])
        sizes = [1 if n is None else extents[n] for n in order]
        rows, rest = [shape[n] for n in local], sizes[len(local) :]
        value = xp.broadcast_to(value.reshape(sizes), rows + rest)
        return value.reshape(math.prod(rows), *rest, 1)

    def _moved(self, step: Step) -> list[_Rows]:
        node, every, numbers = step.node, [self._zero], []
        for x, atom in zip(step.operands, node.inputs, strict=True):
            if isinstance(x, Factor):  # These zeros lie beside a piece.
                labels = self._axes.labels[step.pieces[0]]
                shape = self._axes.shortened(atom.aval.shape, labels)
                numbers.append(np.zeros(shape, int))
            else:
                own = len(every) + np.arange(len(self.rows[x]))
                numbers.append(own.reshape(self._axes.local_shape(x)))
                every += self.rows[x]
        results = movement.moved(node, self._axes.local_shape(node.output), *numbers)
        return [[every[n] for n in result.flat] for result in results]

    def _through_windows(self, step: Step) -> _Rows:
        node, (_, places, parts) = step.node, windows(step.node)
        whole = node.inputs[0] if node.name in READS else node.output
        labels, shape = self._axes.labels[whole], self._axes.local_shape(whole)
        rows = self._rows(step.operands[0], labels, whole.aval.shape)
        kept = {place: labels[n] for n, place in enumerate(places) if place is not None}
        own = tuple(map(kept.get, range(parts.aval.ndim)))
        local = self._axes.shortened(parts.aval.shape, own)
        found = movement.positions(node, self._known, shape, local)
        if node.name in READS:
            return [rows[n] for n in found]
        new = self._rows(
            step.operands[node.inputs.index(parts, 1)], own, parts.aval.shape
        )
        if combine := _ARITHMETIC.get(node.name):
            new = _combined(combine, [rows[n] for n in found], new)
        updated = dict(zip(found, new, strict=True))
        return [updated.get(n, row) for n, row in enumerate(rows)]

    def _contracted(self, step: Step) -> _Rows:
        node, (piece,) = step.node, step.pieces
        side = int(isinstance(step.operands[0], Factor))
        *terms, out = node.params["subscripts"]
        if node.params["conjugate"][side]:
            raise UnknownError
        value = self._value_of(node.inputs[1 - side]).astype(self._zero.dtype)
        value = value.conj() if node.params["conjugate"][1 - side] else value
        shapes = self._axes.local_shape(piece), self._axes.local_shape(node.output)
        own, out = (
            "".join(m for m, n in zip(modes, shape, strict=True) if n > 1)
            for modes, shape in zip((terms[side], out), shapes, strict=True)
        )
        x = _stacked(self.rows[piece])
        x = x.reshape(*(n for n in shapes[0] if n > 1), -1)
        modes = dict.fromkeys(terms[1 - side] + own)
        names = {ord(m): get_symbol(place) for place, m in enumerate(modes)}
        subscripts = f"{terms[1 - side]},{own}...->{out}...".translate(names)
        if isinstance(value, np.ndarray) and isinstance(x, np.ndarray):
            product = np.einsum(subscripts, value, x)
        else:
            product = jnp.einsum(subscripts, value, x, precision="highest")
        return _listed(product.reshape(-1, *self._zero.shape))


def _combined(function: Callable[..., Any], *lists: _Rows) -> _Rows:
    with np.errstate(all="ignore"):
        return list(map(function, *lists))


def _selected(which: np.ndarray, *cases: Any) -> Any:
    """A case that is not chosen may be infinite, so it is not multiplied by zero."""
    result = cases[int(which.flat[0])]
    for number in sorted({*which.astype(int).flat} - {int(which.flat[0])}):
        is_known = isinstance(result, np.ndarray) and isinstance(
            cases[number], np.ndarray
        )
        result = (np if is_known else jnp).where(which == number, cases[number], result)
    return result
