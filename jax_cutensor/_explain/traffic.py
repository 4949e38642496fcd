"""Estimates the time of the equations that only move memory, as XLA would fuse them.

An array is stored if it is a result, or if something that cannot fuse reads it. Any
other is computed again within each kernel that needs it, from the arrays behind it.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax_cutensor._network.memory import MOST_ELEMENTS

_MOST_OPERANDS = 96  # Of one of XLA's fusions.

_ALIASES = {"reshape", "squeeze", "expand_dims", "stop_gradient", "name", "pvary"}
_SELECTIONS = {"slice", "dynamic_slice", "gather", "split", "unstack"}
_UPDATES = ("dynamic_update_slice", "scatter")
_REDUCTIONS = ("reduce", "argm", "cum")


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """One array of a program. It equals only itself."""

    bytes: float

    @classmethod
    def of(cls, aval: Any) -> "Buffer":
        shape = getattr(aval, "shape", None)
        if shape is None:  # It is a token.
            return cls(0)
        if not all(isinstance(extent, int) for extent in shape):
            raise ValueError(f"explain needs concrete shapes, but {shape} is symbolic.")
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(
                f"No memory could hold the program's array {aval}. Check the "
                "arguments' shapes, and the order of the program's contractions."
            )
        return cls(math.prod(shape) * aval.dtype.itemsize)


class Operation(NamedTuple):
    """An equation, by its primitive's name.

    Attributes:
      is_apart: whether it cannot fuse. Its own time is then counted elsewhere.
    """

    name: str
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    is_apart: bool


def kernel_bytes(
    operations: Sequence[Operation], results: Sequence[Buffer]
) -> Iterator[float]:
    """For each kernel that XLA should make of the operations, the bytes it moves."""
    stored = _stored(operations, results)
    sources: dict[Buffer, set[Buffer]] = {}
    for name, inputs, outputs, is_apart in operations:
        if is_apart:
            continue
        if name.startswith(_UPDATES):  # The array is changed in place.
            changed = max(x.bytes for x in inputs[1:])
            yield changed + _total(_behind(inputs[1:], sources))
            continue
        read = _behind(inputs, sources)
        is_reduction = name.startswith(_REDUCTIONS) and name != "reduce_precision"
        for output in outputs:
            if name in _ALIASES:
                sources[output] = read
                continue
            own = read
            if name in _SELECTIONS:
                own = {Buffer(_total(read) * output.bytes / max(inputs[0].bytes, 1))}
            if output in stored or is_reduction or len(own) > _MOST_OPERANDS:
                yield _total(own) + output.bytes
            else:
                sources[output] = own


def _stored(operations: Sequence[Operation], results: Sequence[Buffer]) -> set[Buffer]:
    stored = set(results)
    for name, inputs, outputs, is_apart in reversed(operations):
        if is_apart or (name in _ALIASES and outputs[0] in stored):
            stored.update(inputs)
        elif name.startswith(_UPDATES):
            stored.add(inputs[0])
    return stored


def _behind(
    arrays: Sequence[Buffer], sources: dict[Buffer, set[Buffer]]
) -> set[Buffer]:
    """The stored arrays that a kernel reads to compute these."""
    return set().union(*(sources.get(array, {array}) for array in arrays))


def _total(arrays: set[Buffer]) -> float:
    return math.fsum(array.bytes for array in arrays)
