"""Turns a network and a path into the steps that evaluate it, and its slices."""

import collections
import dataclasses
import functools
import heapq
import math
from collections.abc import Mapping

from jax_cutensor._network import ordering, paths, slicing
from jax_cutensor._network.parsing import Network
from jax_cutensor._network.search import Pairs
from jax_cutensor._pair import Subscripts


@dataclasses.dataclass(frozen=True)
class Pairing:
    """A step's two tensors. Operands are numbered first, then the steps' results."""

    lhs: int
    rhs: int
    subscripts: Subscripts

    @property
    def modes(self) -> str:
        """All the modes that the step loops over."""
        return "".join(dict.fromkeys(self.subscripts.lhs + self.subscripts.rhs))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How to evaluate a network.

    Attributes:
      reduced: each operand's modes, once its diagonals are taken and the modes that
        are its alone are summed.
      most_elements: the limit on an intermediate, if there is one.
      cuts: each mode that is sliced, with its width in one slice.
      hoisted: the tensors that are made once, before the loop over the slices.
    """

    network: Network
    reduced: tuple[str, ...]
    steps: tuple[Pairing, ...]
    most_elements: int | None = None
    cuts: tuple[tuple[str, int], ...] = ()
    hoisted: frozenset[int] = frozenset()

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """Each mode's extent within one slice."""
        return dict(self.network.extents + self.cuts)

    @functools.cached_property
    def parts(self) -> dict[str, int]:
        return slicing.parts(dict(self.network.extents), dict(self.cuts))

    @property
    def slices(self) -> int:
        return math.prod(self.parts.values())

    @functools.cached_property
    def tensors(self) -> tuple[str, ...]:
        """The modes of the reduced operands, and then those of each step's result."""
        return (*self.reduced, *(step.subscripts.out for step in self.steps))

    @property
    def numbered_steps(self) -> dict[int, Pairing]:
        """Each step, under the number of its result."""
        return dict(enumerate(self.steps, len(self.reduced)))

    @property
    def intermediates(self) -> dict[int, str]:
        """The tensors that are neither an operand as it was given, nor the result."""
        inputs, made = self.network.inputs, enumerate(self.tensors[:-1])
        return {n: modes for n, modes in made if n >= len(inputs) or modes != inputs[n]}


def schedule(
    network: Network,
    optimize: paths.Optimize,
    most_elements: int | None = None,
    shards: Mapping[str, int] | None = None,
) -> Schedule:
    """The schedule for a network, sliced to at most `most_elements` a tensor.

    Slicing leaves a mode divisible by its number of `shards`, if the limit allows.
    """
    sharded = tuple((mode, n) for mode, n in (shards or {}).items() if n > 1)
    return _schedule(network, paths.hashable(optimize), most_elements, sharded)


@functools.lru_cache(maxsize=4096)
def _schedule(
    network: Network,
    optimize: paths.Method,
    most_elements: int | None,
    shards: tuple[tuple[str, int], ...],
) -> Schedule:
    slices_too = optimize == "cuquantum"  # Other paths do not depend on the limit.
    order = paths.find(network, optimize, most_elements if slices_too else None)
    plain = _steps(network, order.pairs)
    # Symbolic extents cannot be sliced, so an optimiser then gives only its path.
    can_slice = network.is_static and 0 not in dict(network.extents).values()
    if (most_elements is not None or order.sliced) and can_slice:
        plain = _sliced(plain, order, most_elements, dict(shards))
    widths = paths.nominal_extents(network) | dict(plain.cuts)
    return dataclasses.replace(plain, steps=_reordered(plain, widths))


def _steps(network: Network, pairs: Pairs) -> Schedule:
    if not pairs:
        return Schedule(network, (network.output,), ())

    # How many of the remaining tensors, the output among them, have each mode.
    uses = collections.Counter(network.output)
    for modes in network.inputs:
        uses.update(set(modes))
    tensors = [
        "".join(mode for mode in dict.fromkeys(modes) if uses[mode] > 1)
        for modes in network.inputs
    ]
    reduced = tuple(tensors)

    steps: list[Pairing] = []
    for lhs, rhs in pairs:
        modes = tensors[rhs] + tensors[lhs]
        uses.subtract(modes)
        out = "".join(mode for mode in dict.fromkeys(modes) if uses[mode] > 0)
        if len(steps) == len(pairs) - 1:
            out = network.output
        uses.update(out)
        steps.append(Pairing(lhs, rhs, Subscripts(tensors[lhs], tensors[rhs], out)))
        tensors.append(out)
    return Schedule(network, reduced, tuple(steps))


def _sliced(
    plain: Schedule,
    order: paths.Order,
    most_elements: int | None,
    shards: Mapping[str, int],
) -> Schedule:
    network, intermediates = plain.network, list(plain.intermediates.values())
    extents = dict(network.extents)
    widest = extents | dict.fromkeys(order.sliced, 1)
    if (count := slicing.size(set(order.sliced), extents)) > slicing.MOST_SLICES:
        raise ValueError(
            f"optimize= asks for 2^{math.log2(count):.1f} slices, but the limit is "
            f"{slicing.MOST_SLICES}. Let the optimiser slice fewer indices."
        )
    if most_elements is None:  # The optimiser's slices imply a limit.
        most_elements = max((slicing.size(x, widest) for x in intermediates), default=0)
    widths = slicing.choose_widths(
        intermediates,
        # Each part of a sum adds to the whole result, which is one more loop.
        [*(step.modes for step in plain.steps), network.output],
        extents,
        most_elements,
        widest=widest,
        suggested=dict(order.suggested),
        shards=shards,
    )
    cuts = tuple((mode, widths[mode]) for mode in slicing.parts(extents, widths))
    plain = dataclasses.replace(plain, most_elements=most_elements, cuts=cuts)
    return dataclasses.replace(plain, hoisted=_hoisted(plain, most_elements))


def _hoisted(plain: Schedule, room: int) -> frozenset[int]:
    """The tensors that are the same in every slice, and so are made only once.

    Those that the loop reads stay in memory, so together they must fit in `room`.
    """
    if not plain.cuts:
        return frozenset()
    steps, widths = plain.numbered_steps, plain.widths
    # For each tensor that no slice changes, the work that it takes from the operands.
    work = {
        number: slicing.size(set(modes), widths) * (modes != plain.reduced[number])
        for number, modes in enumerate(plain.network.inputs)
        if plain.parts.keys().isdisjoint(modes)
    }
    read = dict.fromkeys(work)
    for number, step in steps.items():
        if step.lhs in work and step.rhs in work:
            own = slicing.size(step.modes, widths)
            work[number], read[number] = own + work[step.lhs] + work[step.rhs], None
            del read[step.lhs], read[step.rhs]

    sizes = {n: slicing.size(x, widths) for n, x in plain.intermediates.items()}
    queue = sorted((-work[number], number) for number in read)
    hoisted: list[int] = []
    while queue:
        _, number = heapq.heappop(queue)
        if sizes.get(number, 0) <= room:
            room -= sizes.get(number, 0)
            hoisted.append(number)
        elif number in steps:  # The tensors that it is made of may still fit.
            for factor in steps[number].lhs, steps[number].rhs:
                heapq.heappush(queue, (-work[factor], factor))
    for number in hoisted:  # The list grows, until it holds all that these are made of.
        if number in steps:
            hoisted += steps[number].lhs, steps[number].rhs
    return frozenset(hoisted)


def _reordered(plain: Schedule, extents: Mapping[str, int]) -> tuple[Pairing, ...]:
    """The same steps, each intermediate in the order that suits it and its consumer."""
    consumers = {
        tensor: step for step in plain.steps for tensor in (step.lhs, step.rhs)
    }
    tensors, steps = list(plain.tensors), []
    for index, step in plain.numbered_steps.items():
        subscripts = Subscripts(tensors[step.lhs], tensors[step.rhs], tensors[index])
        if consumer := consumers.get(index):
            other = tensors[consumer.lhs + consumer.rhs - index]
            use = Subscripts(tensors[index], other, consumer.subscripts.out)
            tensors[index] = ordering.best_order(subscripts, use, extents)
        steps.append(
            Pairing(step.lhs, step.rhs, subscripts._replace(out=tensors[index]))
        )
    return tuple(steps)
