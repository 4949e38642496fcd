"""Finds the order in which a network's operands are contracted."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from opt_einsum import paths

from jax_cutensor._network import cuquantum
from jax_cutensor._network.parsing import Network

# As in opt_einsum: each step names positions in a list of tensors, which are removed
# from the list while their product is appended to it.
Path: TypeAlias = tuple[tuple[int, ...], ...]
Optimize: TypeAlias = str | bool | Sequence[Any] | Callable[..., Any] | None

# Operands. Nine take it seconds, and each one more multiplies that by ten or so.
MOST_FOR_OPTIMAL = 12

_SYMBOLIC_EXTENT = 8  # What a path is optimised for when an extent is not yet known.


@dataclasses.dataclass(frozen=True)
class _Optimizer:
    """Equal only if it holds the same object, which need not be hashable itself."""

    identity: int
    optimizer: Any = dataclasses.field(compare=False)


Method: TypeAlias = str | Path | _Optimizer | None  # `None` is from left to right.


def hashable(optimize: Optimize) -> Method:
    if optimize is False:
        return None
    if optimize is None or optimize is True:
        return "optimal" if optimize else "auto"
    if isinstance(optimize, str):
        return optimize
    return (
        _Optimizer(id(optimize), optimize) if callable(optimize) else _as_path(optimize)
    )


def nominal_extents(network: Network) -> dict[str, int]:
    return {
        mode: max(extent, 1) if isinstance(extent, int) else _SYMBOLIC_EXTENT
        for mode, extent in network.extents
    }


@functools.lru_cache(maxsize=4096)
def find(
    network: Network, method: Method, most_elements: int | None
) -> tuple[Path, dict[str, int]]:
    """A path and, if the method slices too, the parts that it cuts each mode into."""
    inputs, output, extents = network.inputs, network.output, nominal_extents(network)
    if method is None:
        return ((0, 1),) * (len(inputs) - 1), {}
    if isinstance(method, tuple):
        return method, {}
    optimizer = _named(method) if isinstance(method, str) else method.optimizer
    if len(inputs) <= 2:
        return (tuple(range(len(inputs))),), {}
    if optimizer is cuquantum.search:
        path, parts = optimizer(inputs, output, extents, most_elements)
        return _as_path(path), parts
    if hasattr(optimizer, "search"):  # One of cotengra's. Not all take a memory limit.
        terms = [tuple(modes) for modes in inputs]
        return _as_path(optimizer(terms, tuple(output), extents)), {}
    return _as_path(_search_with_opt_einsum(optimizer, network)), {}


def _search_with_opt_einsum(optimizer: Any, network: Network) -> Any:
    count = len(network.inputs)
    advice = "Use optimize='auto', 'auto-hq' or 'cuquantum'."
    if optimizer is paths.optimal and count > MOST_FOR_OPTIMAL:
        raise ValueError(
            f"optimize='optimal', or True, tries every order. It takes up to "
            f"{MOST_FOR_OPTIMAL} operands, but there are {count}. {advice}"
        )
    sets = [frozenset(modes) for modes in network.inputs]
    try:
        return optimizer(
            sets, frozenset(network.output), nominal_extents(network), None
        )
    except RecursionError:
        raise ValueError(
            f"The path search recursed too deeply on {count} operands. {advice}"
        ) from None


def _named(name: str) -> Any:
    if name == "cuquantum":
        cuquantum.bindings()  # Even where one pair leaves it nothing to do.
        return cuquantum.search
    try:
        return paths.get_path_fn(name)
    except KeyError as error:
        raise ValueError(f"optimize={name!r}: {error.args[0]}") from None


def _as_path(steps: Any) -> Path:
    try:
        return tuple(
            tuple(map(operator.index, step))
            for step in steps
            if not (isinstance(step, str) and step == "einsum_path")  # NumPy's heading.
        )
    except TypeError:
        raise TypeError(
            "optimize must be a bool, 'cuquantum', the name of an opt_einsum algorithm,"
            f" a path optimiser or a list of tuples of positions, but is {steps!r}."
        ) from None


def pairs(path: Path, count: int) -> Iterator[tuple[int, int]]:
    """Checks `path`, and numbers its tensors as `schedule.Step` does."""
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
