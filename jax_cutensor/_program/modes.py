"""Names the modes of a jaxpr's variables, backwards from a result and through views.

A variable's modes are listed in row-major order, and need not be its axes. A reshape
therefore changes nothing, and a mode is split only where an axis is found to end in it.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from opt_einsum import get_symbol

from jax_cutensor._pair import Tensor
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Conjugation, Dense, Permutation, View
from jax_cutensor._program.node import Node


class MisalignedError(Exception):
    """Two shapes of one array have no common parts, as (2, 3) and (3, 2) have none."""


class Named(NamedTuple):
    """A variable or literal of the jaxpr, as a tensor of a network."""

    atom: Any
    modes: str
    conjugate: bool = False


class Modes:
    """The modes of one network, a character each. None has an extent of 1."""

    def __init__(self) -> None:
        self.extents: dict[str, int] = {}
        self._parts: dict[str, str] = {}

    def new(self, *extents: int) -> str:
        wanted = [extent for extent in extents if extent > 1]
        names = [get_symbol(len(self.extents) + n) for n in range(len(wanted))]
        self.extents |= zip(names, wanted, strict=True)
        return "".join(names)

    def of(self, atom: Any) -> Named:
        return Named(atom, self.new(*atom.aval.shape))

    def finest(self, modes: str) -> str:
        """The modes, with each that has since been split replaced by its parts."""
        parts = self._parts
        return "".join(self.finest(parts[m]) if m in parts else m for m in modes)

    def shape(self, modes: str) -> tuple[int, ...]:
        return tuple(self.extents[mode] for mode in modes)

    def size(self, modes: Iterable[str]) -> int:
        return math.prod(self.extents[mode] for mode in modes)

    def tensor(self, x: Named) -> Tensor:
        modes = self.finest(x.modes)
        return Tensor(modes, self.shape(modes), x.atom.aval.dtype, x.conjugate)

    def per_axis(self, modes: str, shape: Sequence[int]) -> list[str]:
        """The modes that make up each axis of an array of this shape."""
        pending, axes = list(reversed(self.finest(modes))), []
        for left in shape:
            axis = ""
            while left > 1:
                mode = pending.pop()
                extent = self.extents[mode]
                if extent > left and extent % left == 0:
                    self._parts[mode] = self.new(left, extent // left)
                    pending += reversed(self._parts[mode])
                elif left % extent == 0:
                    axis, left = axis + mode, left // extent
                else:
                    raise MisalignedError
            axes.append(axis)
        return axes

    def before(self, view: View, x: Named) -> Named:
        """The view's operand, given its result."""
        modes = x.modes
        if isinstance(view, Permutation):
            axes = self.per_axis(modes, x.atom.aval.shape)
            placed = zip(view.origins, axes, strict=True)
            modes = "".join(axis for _, axis in sorted(placed))
        return Named(
            view.inputs[0], modes, x.conjugate != isinstance(view, Conjugation)
        )

    def views_before(
        self, x: Named, graph: Graph, near: Node
    ) -> Iterator[tuple[View, Named]]:
        """The views that lead to `x` while they are aligned, with their operands."""
        with contextlib.suppress(MisalignedError):
            while (
                isinstance(view := graph.producer(x.atom, near), View) and view.is_whole
            ):
                yield view, (x := self.before(view, x))

    def source(self, x: Named, graph: Graph, near: Node) -> Named:
        """The tensor before all those views."""
        return [x, *(y for _, y in self.views_before(x, graph, near))][-1]

    def operands(self, pair: Dense, result: Named) -> tuple[Named, Named]:
        lhs, rhs = pair.inputs
        subscripts = pair.params["subscripts"]
        axes = self.per_axis(result.modes, result.atom.aval.shape)
        names = dict(zip(subscripts.out, axes, strict=True))
        summed = zip(subscripts.lhs, lhs.aval.shape, strict=True)
        names |= {mode: self.new(n) for mode, n in summed if mode not in names}
        left, right = ("".join(names[m] for m in term) for term in subscripts[:2])
        conjugate = [flag != result.conjugate for flag in pair.params["conjugate"]]
        return Named(lhs, left, conjugate[0]), Named(rhs, right, conjugate[1])
