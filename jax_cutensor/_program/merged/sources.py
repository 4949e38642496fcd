"""Finds the rows of an operator that one NaN among a program's numbers would spoil.

A NaN angle spoils both rows of a rotation, but only one of a phase gate. So the small
part of the program is run on sets: each entry holds the numbers that it is made from.
"""

import cmath
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_cutensor._program import arithmetic, movement
from jax_cutensor._program.gates import regions
from jax_cutensor._program.gates.gate import Gate
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.node import Node
from jax_cutensor._program.samples import Sample, Samples

# A gate's operator is worked out once for each source, up to so many.
_MOST_SOURCES = 256
_ENTRYWISE = {*arithmetic.PERIODIC, *arithmetic.LOW_DEGREE, "div"} - {"select_n"}


class _Sources(frozenset[object]):
    """A sum or a product has the sources of both its operands. A number has none."""

    def __add__(self, other: object) -> "_Sources":
        return _Sources(self | other) if isinstance(other, _Sources) else self

    __radd__ = __mul__ = __rmul__ = __add__

    def conjugate(self) -> "_Sources":
        return self


def spoilt_rows(link: Dense, graph: Graph) -> np.ndarray:
    """For each entry of the link's operator, a label for the sources of its row.

    Rows with one label are NaN together or not at all. Those with 0 never are.
    """
    side = int(link.sizes[1] < link.sizes[0])
    *terms, out = link.params["subscripts"]
    columns = tuple(n for n, mode in enumerate(terms[side]) if mode not in out)
    entries = _entries(link, link.inputs[side], graph)
    rows = _as_sources(entries.sum(columns, keepdims=True))
    labels = {_Sources(): 0}
    found = [labels.setdefault(row, len(labels)) for row in rows.flat]
    return np.broadcast_to(np.reshape(found, rows.shape), entries.shape)


def _entries(link: Dense, atom: Any, graph: Graph) -> np.ndarray:
    needs = link.needs if isinstance(link, Gate) else [atom]
    # An operator that is not made from angles may also overflow in any entry.
    if not all(x and not x.is_free for x in map(graph.analysis(Samples).of, needs)):
        return _independent(atom.aval.shape)
    value_of = graph.analysis(_SourceSamples).trial(0)
    if not isinstance(link, Gate):
        return _as_sources(value_of(atom))
    every = _Sources().union(*(x for y in needs for x in _as_sources(value_of(y)).flat))
    if len(every) > _MOST_SOURCES:
        return _independent(atom.aval.shape)

    def with_nan(source: object, factor: Any) -> np.ndarray:
        sources = _as_sources(value_of(factor))
        return np.where(np.vectorize(operator.contains)(sources, source), np.nan, 1)

    found = np.full(atom.aval.shape, _Sources())
    for source in every:
        is_nan = np.isnan(link.operator(functools.partial(with_nan, source)))
        found = np.where(is_nan, found + _Sources([source]), found)
    return found


class _SourceSamples(Samples):
    """A variable that is not constant has one trial, whose entries are `_Sources`."""

    def _given(self, x: Any, trials: Sequence[np.ndarray]) -> Sample | None:
        return Sample(trials) if len(trials) == 1 else self._free(x)

    def _free(self, x: Any) -> Sample | None:
        return super()._free(x) and Sample([_independent(x.aval.shape)], True)

    def _computed(self, node: Node, operands: Sequence[Sample]) -> Sequence[Sample]:
        if all(x.at(0).dtype != object for x in operands):
            return super()._computed(node, operands)
        if not (results := _results(node, operands)):
            return []
        results = [
            np.broadcast_to(_as_sources(x), y.aval.shape)
            for x, y in zip(results, node.outputs, strict=True)
        ]
        is_free = any(x.is_free for x in operands)
        if is_free and _may_fail(node, operands):
            results = [np.asarray(x + _independent(x.shape)) for x in results]
        is_free &= node.name not in arithmetic.PERIODIC
        return [Sample([x], is_free) for x in results]


def _results(node: Node, operands: Sequence[Sample]) -> list[np.ndarray]:
    """There are none for a node that is not followed, whose results are new sources."""
    arrays = [x.at(0) for x in operands]
    if node.name in _ENTRYWISE and (node.name != "div" or arrays[1].dtype != object):
        return [np.asarray(functools.reduce(np.add, map(_as_sources, arrays)))]
    if node.name not in arithmetic.POLYNOMIALS or not arithmetic.can_compute(node):
        return []
    try:
        return arithmetic.results(
            node, *(x if x.dtype.kind in "biu" else _as_sources(x) for x in arrays)
        )
    except movement.UnknownError:
        return []


def _may_fail(node: Node, operands: Sequence[Sample]) -> bool:
    """Whether it may overflow, or read the finite half of a complex NaN."""
    if node.name not in ("mul", "div", *regions.SUMS):
        return node.name in ("real", "imag", "square") or isinstance(node, Dense)
    if all(x.is_free for x in operands):
        return True
    sizes = [abs(x.at(0)) for x in operands if x.at(0).dtype != object]
    is_larger = {"mul": np.greater, "div": np.less}.get(node.name)
    return bool(is_larger and any(is_larger(x, 1).any() for x in sizes))


def _independent(shape: Sequence[int]) -> np.ndarray:
    result: np.ndarray = np.vectorize(lambda _: _Sources([object()]), "O")(
        np.ones(shape)
    )
    return result


def _as_sources(x: np.ndarray) -> np.ndarray:
    """Those of a constant are none, unless it is not finite."""

    def of(entry: Any) -> _Sources:
        if isinstance(entry, _Sources):
            return entry
        return _Sources(() if cmath.isfinite(entry) else [None])

    result: np.ndarray = np.vectorize(of, "O")(x)
    return result
