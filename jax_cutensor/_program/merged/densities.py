"""Reads the observables of two states from a few reduced density matrices.

Where their operators could cancel, the observables' own pairs run instead.
"""

import contextlib
import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutensor import _cost, _dtypes
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, ValueOf
from jax_cutensor._program.merged import cancellation
from jax_cutensor._program.merged.links import (
    Link,
    is_worthwhile,
    new_pair,
)
from jax_cutensor._program.merged.small_products import SmallProducts
from jax_cutensor._program.modes import MisalignedError, Modes, Named
from jax_cutensor._program.node import SMALLNESS, variables

# An observable joins a pass that it slows by less than this share of a pass of its own.
_MOST_SLOWING = 0.3
# Each observable reads the whole of its density matrix, so none grows past this size.
_MOST_SHARED = 1 << 12


class Observable(NamedTuple):
    """Each of two `sides` applies operators to a state, and `node` contracts those.

    Attributes:
      unchecked: the links whose operators must be checked as the program runs.
    """

    node: Dense
    states: Sequence[Named]
    sides: Sequence[Sequence[Link]]
    result: Named
    unchecked: Sequence[Link] = ()

    @classmethod
    def of(
        cls,
        node: Dense,
        operands: Sequence[Named],
        sides: Sequence[Sequence[Link]],
        result: Named,
        graph: Graph,
        modes: Modes,
    ) -> "Observable":
        states = []
        for operand, side in zip(operands, sides, strict=True):
            state = modes.source(side[0].state if side else operand, graph, node.anchor)
            is_conjugate = state.conjugate and modes.tensor(state).is_complex
            states.append(state._replace(conjugate=is_conjugate))
        return cls(node, states, sides, result)

    @property
    def links(self) -> list[Link]:
        return [link for side in self.sides for link in side]

    @property
    def nodes(self) -> list[Dense]:
        return [*(link.node for link in self.links), self.node]


class _Fate(enum.IntEnum):
    """What a density matrix does with an axis. A later fate can give an earlier one."""

    SUMMED = enum.auto()
    DIAGONAL = enum.auto()
    OPEN = enum.auto()


_Arrays: TypeAlias = Sequence[jax.Array]
_Fates: TypeAlias = tuple[_Fate, ...]


class _Density(NamedTuple):
    """One density matrix, and the numbers of the observables that are read from it."""

    fates: _Fates
    members: list[int]


class Densities:
    """Plans the density matrices for some observables of the same two states.

    Each density matrix takes one pass over both of the states. Observables whose
    states do not match axis for axis are left as they are. None may depend on another.
    """

    def __init__(
        self, observables: Sequence[Observable], modes: Modes, hardware: Hardware
    ) -> None:
        self._observables, self._modes, self._hardware = observables, modes, hardware
        self._like = observables[0].node.pair
        self._shape = self._common_shape()
        self._ket, self._bra = modes.new(*self._shape), modes.new(*self._shape)
        self._pair = functools.cache(self._density_pair)
        self._fates = {
            number: fates
            for number, observable in enumerate(observables)
            if (fates := self._fates_in(observable)) and self._is_small(fates)
        }

    def replace(self, graph: Graph) -> None:
        """The new equations all stand in the place of the first observable."""
        passes = [each for each in self._passes() if self._count(each) > 1]
        numbers = [number for each in passes for number in each.members]
        wide = [self._density(n, each.fates) for each in passes for n in each.members]
        traces = SmallProducts(wide, self._modes.extents)
        for place, number in enumerate(numbers):
            traces.add([place], self._density(number, self._fates[number]))
        observables = [self._observables[number] for number in numbers]
        links = [link for each in observables for link in each.links]
        endings = self._endings(numbers)

        ms = sum(self._ms(each.fates) for each in passes)
        ms += sum(each.estimate_ms(self._hardware) for each in (traces, endings))
        old = [node for each in observables for node in each.nodes]
        if not is_worthwhile(ms, old, self._hardware):
            return

        first = self._observables[min(numbers)]
        needs = [x for link in links for x in link.needs]
        inputs = [*dict.fromkeys(variables([*(x.atom for x in first.states), *needs]))]
        unchecked = [link for each in observables for link in each.unchecked]

        def shared(*arrays: jax.Array) -> list[jax.Array]:
            values = dict(zip(inputs, arrays, strict=True))
            value_of = functools.partial(graph.evaluate, values=values)
            states = [value_of(x.atom) for x in first.states]
            densities = traces.trace(self._trace_passes(passes, states))
            operators = (jnp.asarray(link.array(value_of)) for link in links)
            results = endings.trace([*densities, *operators])
            return list(map(_as_result, results, observables))

        def apart(*arrays: jax.Array) -> list[jax.Array]:
            results, states, others = [], arrays[:count], arrays[count:]
            for each in observables:
                alone = functools.partial(_trace_alone, graph, each, inputs)
                result = jax.checkpoint(alone)(*states, *others)
                # One at a time, since memory is set aside even if this never runs.
                result, states = lax.optimization_barrier((result, states))
                results.append(result)
            return results

        def run(value_of: ValueOf) -> Any:
            if not unchecked:
                return shared(*map(value_of, inputs))
            is_safe = cancellation.cannot_cancel(unchecked, value_of, self._modes)
            # The usual branch would otherwise store zeros for the other one's states.
            fallback = jax.checkpoint(apart, prevent_cse=False)
            # `explain` knows this cond by its predicate, which comes from `opaque_p`.
            return lax.cond(is_safe, shared, fallback, *map(value_of, inputs))

        count = len({id(x.atom) for x in first.states})
        anchor, results = first.node.anchor, [each.result.atom for each in observables]
        graph.replace(anchor, graph.traced(anchor, run, inputs, results))

    def _common_shape(self) -> tuple[int, ...]:
        """Splits the states' modes until all agree, which takes two rounds."""
        modes = self._modes
        states = [state for each in self._observables for state in each.states]
        shape = modes.tensor(states[0]).shape
        for state in 2 * states:
            with contextlib.suppress(MisalignedError):
                shape = modes.shape("".join(modes.per_axis(state.modes, shape)))
        return shape

    def _fates_in(self, observable: Observable) -> _Fates | None:
        ket, bra = map(self._modes.tensor, observable.states)
        if not ket.shape == bra.shape == self._shape:
            return None
        small = [observable.result, *(link.operator for link in observable.links)]
        needed = {mode for node in small for mode in self._modes.finest(node.modes)}
        fates = []
        for row, column in zip(ket.modes, bra.modes, strict=True):
            if row == column:
                fates.append(_Fate.DIAGONAL if row in needed else _Fate.SUMMED)
            elif row in bra.modes:
                return None
            else:
                fates.append(_Fate.OPEN)
        return tuple(fates)

    def _passes(self) -> list[_Density]:
        """Groups the observables into passes, placing the widest ones first."""
        passes: list[_Density] = []
        widths = {number: (sum(fates), fates) for number, fates in self._fates.items()}
        for number in sorted(widths, key=widths.__getitem__, reverse=True):
            fates = self._fates[number]
            options = [
                (self._ms(wider) - self._ms(each.fates), place, wider)
                for place, each in enumerate(passes)
                if self._is_small(wider := tuple(map(max, each.fates, fates)))
                and (wider == each.fates or self._pair(wider).out.size <= _MOST_SHARED)
            ]
            slowing, place, wider = min(options, default=(math.inf, 0, fates))
            if slowing < _MOST_SLOWING * self._ms(fates):
                passes[place] = _Density(wider, [*passes[place].members, number])
            else:
                passes.append(_Density(fates, [number]))
        return passes

    def _count(self, each: _Density) -> int:
        return sum(len(self._observables[number].nodes) for number in each.members)

    def _is_small(self, fates: _Fates) -> bool:
        size = self._modes.size(_density_modes(self._ket, self._bra, fates))
        return size * SMALLNESS <= math.prod(self._shape)

    def _ms(self, fates: _Fates) -> float:
        return _cost.pair_ms(self._pair(fates), self._hardware)

    def _density_pair(self, fates: _Fates) -> Pair:
        axes = zip(self._ket, self._bra, fates, strict=True)
        bra = "".join(col if fate == _Fate.OPEN else row for row, col, fate in axes)
        states = map(self._modes.tensor, self._observables[0].states)
        lhs, rhs = (
            dataclasses.replace(state, modes=modes, shape=self._shape)
            for state, modes in zip(states, (self._ket, bra), strict=True)
        )
        return new_pair(lhs, rhs, _density_modes(lhs.modes, bra, fates), self._like)

    def _density(self, number: int, fates: _Fates) -> Tensor:
        """A density matrix in one observable's modes, which repeat on a diagonal."""
        ket, bra = map(self._modes.tensor, self._observables[number].states)
        modes = _density_modes(ket.modes, bra.modes, fates)
        return dataclasses.replace(self._pair(fates).out, modes=modes)

    def _endings(self, numbers: Sequence[int]) -> SmallProducts:
        """Contracts each observable's own density matrix with its operators."""
        modes, observables = self._modes, [self._observables[n] for n in numbers]
        inputs = [self._density(number, self._fates[number]) for number in numbers]
        inputs += [modes.tensor(x.operator) for each in observables for x in each.links]
        products = SmallProducts(inputs, modes.extents, marked=len(numbers))
        operators = iter(range(len(numbers), len(inputs)))
        for place, each in enumerate(observables):
            members = [place, *islice(operators, len(each.links))]
            products.add(members, self._result(each))
        return products

    def _result(self, observable: Observable) -> Tensor:
        """It is complex if any factor is, though a measurement is its real part."""
        parts = *observable.states, *(link.operator for link in observable.links)
        result = self._modes.tensor(observable.result)
        dtype = _dtypes.at_width(result.dtype, *(x.atom.aval.dtype for x in parts))
        return dataclasses.replace(result, dtype=dtype)

    def _trace_passes(
        self, passes: Sequence[_Density], states: _Arrays
    ) -> list[jax.Array]:
        """For each observable, the density matrix of its pass."""
        like, densities = self._observables[0].node, []
        for each in passes:
            pair = self._pair(each.fates)
            old = (x for n in each.members for x in self._observables[n].nodes)
            count = sum(x.params["merged"] for x in old)
            density = like.contract(pair, states[0], states[1], merged=count)
            densities += [density] * len(each.members)
        return densities


def _trace_alone(
    graph: Graph, observable: Observable, inputs: Sequence[Any], *arrays: jax.Array
) -> Any:
    """The observable's own nodes. They will most likely never run, so none is tuned."""
    options = observable.node.params["options"]
    if options.route == "auto":
        options = dataclasses.replace(options, route="xla")
    values = dict(zip(inputs, arrays, strict=True))
    return graph.evaluate(observable.result.atom, values, options=options)


def _density_modes(ket: str, bra: str, fates: _Fates) -> str:
    rows = (m for m, fate in zip(ket, fates, strict=True) if fate > _Fate.SUMMED)
    columns = (m for m, fate in zip(bra, fates, strict=True) if fate == _Fate.OPEN)
    return "".join((*rows, *columns))


def _as_result(x: jax.Array, observable: Observable) -> jax.Array:
    like = observable.result.atom.aval
    x = x if like.dtype.kind == "c" else x.real
    return lax.reshape(x.astype(like.dtype), like.shape)
