"""Turns a network and a path into the steps that evaluate it, and its slices."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping

from jax_cutensor._network import ordering, paths, slicing
from jax_cutensor._network.parsing import Network
from jax_cutensor._pair import Subscripts


@dataclasses.dataclass(frozen=True)
class Step:
    """Contracts two tensors. Operands are numbered first, then the steps' results."""

    lhs: int
    rhs: int
    subscripts: Subscripts


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How to evaluate a network.

    Attributes:
      reduced: each operand's modes, once its diagonals are taken and the modes that
        are its alone are summed.
      most_elements: the limit on an intermediate, if there is one.
      parts: each mode that is sliced to meet it, with the number of its parts.
    """

    network: Network
    reduced: tuple[str, ...]
    steps: tuple[Step, ...]
    most_elements: int | None = None
    parts: tuple[tuple[str, int], ...] = ()

    @property
    def slices(self) -> int:
        return math.prod(count for _, count in self.parts)

    @property
    def slice_extents(self) -> dict[str, int]:
        parts = dict(self.parts)
        return {m: n // parts[m] if m in parts else n for m, n in self.network.extents}


def schedule(
    network: Network,
    optimize: paths.Optimize,
    most_elements: int | None = None,
    shards: Mapping[str, int] | None = None,
) -> Schedule:
    """Slices leave a mode divisible by its number of `shards`, if the limit allows."""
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
    path, suggested = paths.find(
        network, optimize, most_elements if slices_too else None
    )
    plain = _steps(network, path)
    extents = paths.nominal_extents(network)
    if most_elements is not None and 0 not in dict(network.extents).values():
        parts = _parts(plain, extents, most_elements, suggested, dict(shards))
        plain = dataclasses.replace(
            plain, most_elements=most_elements, parts=tuple(parts.items())
        )
        extents = plain.slice_extents
    return dataclasses.replace(plain, steps=_reordered(plain, extents))


def _steps(network: Network, path: paths.Path) -> Schedule:
    pairs = list(paths.pairs(path, len(network.inputs)))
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

    steps: list[Step] = []
    for lhs, rhs in pairs:
        modes = tensors[rhs] + tensors[lhs]
        uses.subtract(modes)
        out = "".join(mode for mode in dict.fromkeys(modes) if uses[mode] > 0)
        if len(steps) == len(pairs) - 1:
            out = network.output
        uses.update(out)
        steps.append(Step(lhs, rhs, Subscripts(tensors[lhs], tensors[rhs], out)))
        tensors.append(out)
    return Schedule(network, reduced, tuple(steps))


def _parts(
    plain: Schedule,
    extents: Mapping[str, int],
    most_elements: int,
    suggested: slicing.Parts,
    shards: Mapping[str, int],
) -> dict[str, int]:
    operands = zip(plain.network.inputs, plain.reduced, strict=True)
    made = [kept for modes, kept in operands if kept != modes]
    made += [step.subscripts.out for step in plain.steps]
    loops = [
        "".join(dict.fromkeys(step.subscripts.lhs + step.subscripts.rhs))
        for step in plain.steps
    ]
    loops.append(plain.network.output)  # Each part of a sum adds to the whole result.
    return slicing.choose_parts(
        made[:-1], loops, extents, most_elements, suggested, shards
    )


def _reordered(plain: Schedule, extents: Mapping[str, int]) -> tuple[Step, ...]:
    """The same steps, each intermediate in the order that suits it and its consumer."""
    consumers = {
        tensor: step for step in plain.steps for tensor in (step.lhs, step.rhs)
    }
    tensors = [*plain.reduced, *(step.subscripts.out for step in plain.steps)]
    steps = []
    for index, step in enumerate(plain.steps, len(plain.reduced)):
        subscripts = Subscripts(tensors[step.lhs], tensors[step.rhs], tensors[index])
        if consumer := consumers.get(index):
            other = tensors[consumer.lhs + consumer.rhs - index]
            use = Subscripts(tensors[index], other, consumer.subscripts.out)
            tensors[index] = ordering.best_order(subscripts, use, extents)
        steps.append(Step(step.lhs, step.rhs, subscripts._replace(out=tensors[index])))
    return tuple(steps)
