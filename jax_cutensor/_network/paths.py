"""Orders the operands of a network into pairwise steps."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from opt_einsum import paths

from jax_cutensor._network.parsing import Network
from jax_cutensor._pair import Subscripts

# As in opt_einsum: each step names positions in a list of tensors, which are removed
# from the list while their product is appended to it.
Path: TypeAlias = tuple[tuple[int, ...], ...]
Optimize: TypeAlias = str | bool | Sequence[Any] | paths.PathOptimizer | None

_SYMBOLIC_EXTENT = 8  # What a path is optimised for when an extent is not yet known.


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
    """

    network: Network
    reduced: tuple[str, ...]
    steps: tuple[Step, ...]


def schedule(network: Network, optimize: Optimize) -> Schedule:
    if isinstance(optimize, paths.PathOptimizer):
        return _schedule(network, _search(network, optimize))
    if optimize is False:
        return _schedule(network, ((0, 1),) * (len(network.inputs) - 1))
    if optimize is None or optimize is True:
        optimize = "optimal" if optimize else "auto"
    if isinstance(optimize, str):
        return _schedule_by_name(network, optimize)
    return _schedule(network, _as_path(optimize))


@functools.lru_cache(maxsize=4096)
def _schedule_by_name(network: Network, name: str) -> Schedule:
    try:
        optimizer = paths.get_path_fn(name)
    except KeyError as error:
        raise ValueError(f"optimize={name!r}: {error.args[0]}") from None
    return _schedule(network, _search(network, optimizer))


def _search(network: Network, optimizer: Any) -> Path:
    if len(network.inputs) <= 2:
        return (tuple(range(len(network.inputs))),)
    extents = {
        mode: max(extent, 1) if isinstance(extent, int) else _SYMBOLIC_EXTENT
        for mode, extent in network.extents
    }
    inputs = [frozenset(modes) for modes in network.inputs]
    return _as_path(optimizer(inputs, frozenset(network.output), extents, None))


def _as_path(steps: Any) -> Path:
    try:
        return tuple(
            tuple(map(operator.index, step))
            for step in steps
            if not (isinstance(step, str) and step == "einsum_path")  # NumPy's heading.
        )
    except TypeError:
        raise TypeError(
            "optimize must be a bool, the name of an opt_einsum algorithm, a "
            f"PathOptimizer or a list of tuples of positions, but is {steps!r}."
        ) from None


def _pairs(path: Path, count: int) -> Iterator[tuple[int, int]]:
    """Checks `path`, and numbers its tensors as `Step` does."""
    live = list(range(count))
    for step in path:
        positions = {p % len(live) for p in step if -len(live) <= p < len(live)}
        if not step or len(positions) != len(step):
            raise ValueError(
                f"Step {step} of the path must name distinct positions among the "
                f"{len(live)} tensor(s) that are left."
            )
        product, *others = reversed(
            [live.pop(p) for p in sorted(positions, reverse=True)]
        )
        for other in others:
            yield product, other
            product, count = count, count + 1
        live.append(product)
    if len(live) > 1:
        raise ValueError(f"The path {list(path)} leaves {len(live)} tensors, not one.")


@functools.lru_cache(maxsize=4096)
def _schedule(network: Network, path: Path) -> Schedule:
    if len(network.inputs) == 1:
        list(_pairs(path, 1))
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
    for lhs, rhs in _pairs(path, len(reduced)):
        modes = tensors[rhs] + tensors[lhs]
        uses.subtract(modes)
        out = "".join(mode for mode in dict.fromkeys(modes) if uses[mode] > 0)
        if len(steps) == len(reduced) - 2:
            out = network.output
        uses.update(out)
        steps.append(Step(lhs, rhs, Subscripts(tensors[lhs], tensors[rhs], out)))
        tensors.append(out)
    return Schedule(network, reduced, tuple(steps))
