"""Multiplies a chain's operators together first, so that its state is read less."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutensor import _cost
from jax_cutensor._pair import Pair
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import ValueOf
from jax_cutensor._program.merged import grouping, marks, spreading
from jax_cutensor._program.merged.distortion import Distortions
from jax_cutensor._program.merged.grouping import Group
from jax_cutensor._program.merged.links import (
    Link,
    is_worthwhile,
    link_at,
    links_into,
    only_scales,
)
from jax_cutensor._program.merged.small_products import SmallProducts
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.node import Node
from jax_cutensor._program.opaque import holds

# The operators that are built together take at most this share of the state's memory.
_MOST_HELD = 1 / 8
# A check takes a few launches, and both of its branches enlarge the CUDA graph.
_CHECK_MS = 0.05
# A branch keeps its operand, so a check that fails, as an MPO's does, costs one more
# state's memory. It must stand to save at least this many passes.
_FEWEST_SAVED_BY_A_CHECK = 2

_Arrays: TypeAlias = Sequence[jax.Array]


def merge_chain(last: Node, graph: Graph) -> None:
    """Merges a chain at its last node, where all its operators are known."""
    modes, places = Modes(), graph.analysis(_places)
    most = places.get(last, math.inf)
    if most < 2 or not (like := link_at(last, graph)) or only_scales(like):
        return
    links = links_into(modes.of(last.output), like, graph, modes, most)
    if links[1:] and last not in places:
        for stretch, suspects in spreading.stretches(links, modes, graph):
            places |= {x.node.anchor: n for n, x in enumerate(stretch, 1)}
            graph.analysis(_suspects)[stretch[-1].node.anchor] = suspects
        links = links[-places[last] :]
    places |= dict.fromkeys((link.node.anchor for link in links), 0)
    # Real data may hold infinities, which the zeros of an operator would make NaNs.
    has_dot = not all(link.node.is_implied for link in links)
    if links[1:] and (has_dot or last.output.aval.dtype.kind == "c"):
        chain = _Chain(links, modes, graph)
        if chain.gains():
            graph.replace(last, chain.equations())


def _places(_: Graph) -> dict[Node, int]:
    """Notes for one sweep: each link's place in the stretch that may merge with it."""
    return {}


def _suspects(_: Graph) -> dict[Node, list[int]]:
    """Notes for one sweep: each `spreading.Stretch`'s suspects, by its last link."""
    return {}


class _Chain:
    """Links that may merge, and the groups in which they would."""

    def __init__(self, links: Sequence[Link], modes: Modes, graph: Graph) -> None:
        self._links, self._modes, self._graph = links, modes, graph
        self._distortions = graph.analysis(Distortions)
        self._is_checked = bool(self._distortions.unknown(links, modes))
        self._suspects = graph.analysis(_suspects).get(links[-1].node.anchor, [])
        self._groups = grouping.groups(links, modes, graph.hardware)
        self._operators = [modes.tensor(link.operator) for link in links]

    def gains(self) -> bool:
        groups, hardware = self._groups, self._graph.hardware
        saved = len(self._links) - len(groups)
        if self._is_checked and saved < _FEWEST_SAVED_BY_A_CHECK:
            return False
        # XLA fuses a run of broadcast products into one pass.
        runs = itertools.groupby(groups, _is_broadcast)
        passes = (
            x for is_fused, run in runs for x in [*run][: 1 if is_fused else None]
        )
        ms = sum(_cost.pair_ms(group.pair, hardware) for group in passes)
        ms += sum(products.estimate_ms(hardware) for products in self._rounds(groups))
        ms += _CHECK_MS * self._is_checked
        largest = max(self._modes.tensor(link.result).bytes for link in self._links)
        if self._suspects:  # XLA may copy the state through their branch.
            ms += _CHECK_MS + _cost.pass_ms(2 * largest, hardware)
        return is_worthwhile(ms, [link.node for link in self._links], hardware) and all(
            group.pair.out.bytes <= largest for group in groups
        )

    def equations(self) -> list[JaxprEqn]:
        links, last = self._links, self._links[-1]

        def run(value_of: ValueOf) -> list[jax.Array]:
            state = value_of(links[0].state.atom)
            operators = [jnp.asarray(link.array(value_of)) for link in links]
            finite = [
                marks.without_nans(x) if n in self._suspects else x
                for n, x in enumerate(operators)
            ]
            state = self._applied(finite, state)
            return [self._marked(operators, state) if self._suspects else state]

        inputs = [links[0].state.atom, *(x for link in links for x in link.needs)]
        return self._graph.traced(last.node.anchor, run, inputs, [last.result.atom])

    def _applied(self, operators: _Arrays, state: jax.Array) -> jax.Array:
        if self._is_checked:
            is_safe = self._distortions.are_small(self._links, operators, self._modes)
            return self._checked(is_safe, operators, state)
        built = self._built(self._groups, operators)
        for group, operator in zip(self._groups, built, strict=True):
            state = self._pass(group, operator, state)
        return self._finished(state)

    def _marked(self, operators: _Arrays, state: jax.Array) -> jax.Array:
        """The result, with the NaNs that the suspects' own would have left in it."""
        stacks, unstack = _packed(lax.stop_gradient(operators))
        singles = grouping.singles(self._links, self._modes, self._graph.hardware)
        singles = singles[min(self._suspects) :]

        @jax.checkpoint  # A gradient then stores no mask.
        def with_nans(state: jax.Array, stacks: _Arrays) -> jax.Array:
            is_nan = marks.reached(singles, self._built(singles, unstack(stacks)))
            return state * jnp.where(is_nan, jnp.nan, 1).astype(state.dtype)

        is_finite = holds(marks.are_finite, *stacks)
        marked = lax.cond(is_finite, lambda x, _: x, with_nans, state.ravel(), stacks)
        return self._finished(marked)

    def _checked(
        self, is_safe: jax.Array, operators: _Arrays, state: jax.Array
    ) -> jax.Array:
        """Applies the operators one at a time, unless they turn out to be safe.

        A `cond` sets memory aside for what either branch stores for its gradient. So
        both store as many states of one shape, which JAX lets them share.
        """
        stacks, unstack = _packed(operators)

        def merged(state: jax.Array, stacks: _Arrays) -> jax.Array:
            built = self._built(self._groups, unstack(stacks))
            for group, operator in zip(self._groups, built, strict=True):
                apply = jax.checkpoint(functools.partial(self._pass, group))
                state = apply(operator, state.ravel())
            return self._finished(state)

        def some(groups: Sequence[Group], stacks: _Arrays, state: jax.Array) -> Any:
            operators = unstack(stacks)
            for group in groups:
                # Tuning each of these pairs would take far longer than compiling it.
                options = dataclasses.replace(
                    group.like.params["options"], autotune=False
                )
                (operator,) = self._built([group], operators)
                state = self._pass(group, operator, state, options=options)
                if not _is_broadcast(group):  # Another `accelerate` would merge these.
                    state = lax.optimization_barrier(state)
            return state

        def apart(state: jax.Array, stacks: _Arrays) -> jax.Array:
            singles = grouping.singles(self._links, self._modes, self._graph.hardware)
            count = len(self._groups)
            cuts = (len(singles) * n // count for n in range(count + 1))
            for start, end in itertools.pairwise(cuts):
                apply = jax.checkpoint(functools.partial(some, singles[start:end]))
                state = apply(stacks, state.ravel())
            return self._finished(state)

        # `explain` knows this cond by its predicate, which comes from `opaque_p`.
        result: jax.Array = lax.cond(is_safe, merged, apart, state, stacks)
        return result

    def _built(self, groups: Sequence[Group], operators: _Arrays) -> list[jax.Array]:
        return [x for each in self._rounds(groups) for x in each.trace(operators)]

    def _rounds(self, groups: Sequence[Group]) -> Iterator[SmallProducts]:
        """Builds a few products at a time, as all at once could outgrow the state."""
        new = functools.partial(SmallProducts, self._operators, self._modes.extents)
        products, held = new(), 0
        for members, pair, _ in groups:
            size = pair.lhs.bytes + sum(self._operators[n].bytes for n in members)
            if held and held + size > _MOST_HELD * pair.rhs.bytes:
                yield products
                products, held = new(), 0
            products.add(sorted(members), pair.lhs)
            held += size
        yield products

    def _pass(
        self, group: Group, operator: jax.Array, state: jax.Array, **changes: Any
    ) -> jax.Array:
        if _is_broadcast(group):
            return _broadcast_product(group.pair, operator, state)
        count = sum(self._links[n].node.params["merged"] for n in group.members)
        return group.like.contract(group.pair, operator, state, merged=count, **changes)

    def _finished(self, state: jax.Array) -> jax.Array:
        result = self._links[-1].result.atom.aval
        return lax.reshape(state.astype(result.dtype), result.shape)


def _packed(arrays: _Arrays) -> tuple[_Arrays, Callable[[_Arrays], _Arrays]]:
    """A few stacks, and a way back. Each operand of a `cond` can cost a launch."""
    numbers = collections.defaultdict(list)
    for number, x in enumerate(arrays):
        numbers[x.shape, x.dtype].append(number)

    def unstack(stacks: _Arrays) -> _Arrays:
        every = itertools.chain(*numbers.values())
        found = dict(
            zip(every, itertools.chain(*map(lax.unstack, stacks)), strict=True)
        )
        return [found[number] for number in range(len(arrays))]

    return [lax.stack([arrays[n] for n in each]) for each in numbers.values()], unstack


def _is_broadcast(group: Group) -> bool:
    """Whether it is a diagonal that the program did not write as a contraction."""
    return group.like.is_implied and group.pair.rhs.modes == group.pair.out.modes


def _broadcast_product(pair: Pair, operator: jax.Array, state: jax.Array) -> jax.Array:
    lhs, rhs, out = pair.tensors
    state = lax.reshape(state, rhs.shape).astype(out.dtype)
    shape = [lhs.extents.get(mode, 1) for mode in rhs.modes]
    factor = lax.reshape(operator.astype(out.dtype), shape)
    return lax.mul(state.conj() if rhs.conjugate else state, factor)
