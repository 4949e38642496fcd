"""Follows the axes of a region's source through its pieces.

An axis is *open* if the region moves or mixes entries along it, and *diagonal* if only
a factor varies along it. The region treats all the places along any other alike.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jax_cutensor._program.gates.regions import Factor, Region, Step
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.movement import READS, UPDATES, spread, windows

# For each axis of a piece, the axis of the source that it is, if any.
Labels: TypeAlias = tuple[int | None, ...]


class Axes:
    def __init__(self, region: Region) -> None:
        shape = region.source.aval.shape
        self.open = {axis for axis, extent in enumerate(shape) if extent == 1}
        self._varied: set[int | None] = set()
        self.labels: dict[Any, Labels] = {region.source: tuple(range(len(shape)))}
        for step in region.steps:
            self.labels |= dict.fromkeys(step.node.outputs, self._after(step))
        last = self.labels[region.result]
        self._open(axis for axis in range(len(shape)) if last.count(axis) != 1)
        self.diagonal = [n for n in range(len(shape)) if n in self._varied - self.open]

    def local_shape(self, piece: Any) -> tuple[int, ...]:
        return self.shortened(piece.aval.shape, self.labels[piece])

    def shortened(self, shape: Sequence[int], labels: Labels) -> tuple[int, ...]:
        """The shape, with 1 for the axes along which no entry moves."""
        axes = zip(shape, labels, strict=True)
        return tuple(n if self.is_local(label) else 1 for n, label in axes)

    def is_local(self, label: int | None) -> bool:
        return label is None or label in self.open

    def _open(self, labels: Iterable[int | None]) -> None:
        self.open.update(label for label in labels if label is not None)

    def _joined(self, *each: Labels) -> Labels:
        """The labels of pieces that meet entry by entry."""
        for labels in zip(*each, strict=True):
            self._open(labels if len(set(labels)) > 1 else ())
        return each[0]

    def _vary(self, labels: Labels, factor: Factor) -> None:
        axes = zip(factor.axes, factor.atom.aval.shape, strict=True)
        self._varied.update(labels[axis] for axis, extent in axes if extent > 1)

    def _after(self, step: Step) -> Labels:
        node, params = step.node, step.node.params
        if isinstance(node, Dense):
            return self._after_pair(step)
        if node.name in (*READS, *UPDATES):
            return self._after_windows(step)
        labels = self._joined(*(self.labels[x] for x in step.pieces))
        before, after = step.pieces[0].aval.shape, node.output.aval.shape
        match node.name:
            case "transpose":
                return tuple(labels[n] for n in params["permutation"])
            case "reshape" | "squeeze":
                order = params["dimensions"] if node.name == "reshape" else None
                order = range(len(before)) if order is None else order
                spans = _spans([before[n] for n in order])
                known = dict(zip(spans, (labels[n] for n in order), strict=True))
                self._open(known[span] for span in known.keys() - _spans(after))
                return tuple(map(known.get, _spans(after)))
            case "broadcast_in_dim":
                return spread(labels, params["broadcast_dimensions"], len(after), None)  # type: ignore[no-any-return]
            case "stack":
                return (*labels[: params["axis"]], None, *labels[params["axis"] :])
            case "unstack":
                self._open([labels[params["axis"]]])
                return labels[: params["axis"]] + labels[params["axis"] + 1 :]
            case "rev":
                self._open(labels[n] for n in params["dimensions"])
        if len(before) != len(after):  # A piece of one entry has become a factor.
            self._open(range(len(self.labels[next(iter(self.labels))])))
            return (None,) * len(after)
        self._open(itertools.compress(labels, map(operator.ne, before, after)))
        for factor in step.factors:
            self._vary(labels, factor)
        return labels

    def _after_pair(self, step: Step) -> Labels:
        *terms, out = step.node.params["subscripts"]
        own, other = terms[:: -1 if isinstance(step.operands[0], Factor) else 1]
        labels = dict(zip(own, self.labels[step.pieces[0]], strict=True))
        self._open(labels[mode] for mode in own if mode not in out or mode in other)
        return tuple(map(labels.get, out))

    def _after_windows(self, step: Step) -> Labels:
        node, (_, places, parts) = step.node, windows(step.node)
        shape, rank = node.types[0].shape, parts.aval.ndim
        whole = {
            axis: place
            for axis, place in enumerate(places)
            if place is not None and parts.aval.shape[place] == shape[axis]
        }
        if isinstance(step.operands[0], Factor):  # The parts are written into zeros.
            kept = [self.labels[parts][place] for place in whole.values()]
            labels: Labels = spread(kept, list(whole), len(shape), None)
        else:
            labels = self.labels[step.operands[0]]
        self._open(label for axis, label in enumerate(labels) if axis not in whole)
        own: Labels = spread([labels[n] for n in whole], [*whole.values()], rank, None)
        if node.name in READS:
            return own
        if any(x is parts for x in step.pieces):
            self._joined(own, self.labels[parts])
        else:
            self._vary(own, step.operands[node.inputs.index(parts)])
        return labels


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the entries before it and up to it. A reshape keeps those."""
    return list(
        itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1))
    )
