"""Small arrays whose values are known while a program is rewritten."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jax_cutensor._program import arithmetic, movement
from jax_cutensor._program.node import Node

MOST_ENTRIES = 1 << 12

# These are what indices and constant gates are usually made with. NumPy rounds them as
# XLA does, so its results can stand in a program.
_EXACT = {
    *("add", "sub", "mul", "div", "sqrt", "neg", "lt", "conj", "select_n"),
    *("convert_element_type", *movement.NAMES),
}


@dataclasses.dataclass(frozen=True)
class Constant:
    """A function that returns an array, and equals those that return the same."""

    data: bytes = dataclasses.field(repr=False)
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray) -> "Constant":
        return cls(array.tobytes(), array.shape, array.dtype)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def __call__(self) -> list[jax.Array]:
        return [jnp.asarray(self.array)]


class Caller(NamedTuple):
    """What a jaxpr's caller knows.

    Attributes:
      fixed: the inputs that it gives constants.
      samples: gives an input's values in some trials, as `samples.py` has them.
      depth: how many jaxprs lie around it.
      is_eager: whether it runs the jaxpr once, an equation at a time.
    """

    fixed: frozenset[Var] = frozenset()
    samples: Callable[[Var], tuple[Constant, ...] | None] = lambda _: None
    depth: int = 0
    is_eager: bool = False


UNKNOWN_CALLER = Caller()


def constants_of(closed: Any) -> dict[Any, Any]:
    """A jaxpr's constants that are neither traced nor references."""
    if not (values := getattr(closed, "consts", ())):
        return {}
    return {
        x: value
        for x, value in zip(closed.jaxpr.constvars, values, strict=True)
        if _is_array(x.aval) and not isinstance(value, jax.core.Tracer)
    }


def on_the_host(value: Any, aval: Any) -> np.ndarray | None:
    if value is None:
        return None
    if isinstance(value, jax.Array):
        if value.is_deleted() or not value.is_fully_addressable:
            return None
        value = jax.device_get(value)
    return np.asarray(value, aval.dtype)


def number_key(atom: Any) -> Hashable:
    """What equal literals share, or `None` for a variable."""
    is_literal = isinstance(atom, Literal)
    return (atom.aval, np.asarray(atom.val).tobytes()) if is_literal else None


def is_small(node: Node) -> bool:
    """Whether it is a pure function of small arrays, alike on all devices."""
    is_alike = all(map(_is_array, node.types))
    return node.is_whole and is_alike and is_pure_and_small(node, MOST_ENTRIES)


def is_pure_and_small(node: Node, most: int) -> bool:
    return not node.equation.effects and all(has_at_most(x, most) for x in node.types)


def has_at_most(aval: Any, entries: int) -> bool:
    return _has_entries(aval) and aval.size <= entries


def _is_array(aval: Any) -> bool:
    return _has_entries(aval) and not aval.manual_axis_type.varying


def _has_entries(aval: Any) -> bool:
    return (
        isinstance(aval, jax.core.ShapedArray)
        and isinstance(aval.dtype, np.dtype)
        and isinstance(aval.size, int)
    )


def computed(node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    """A node's results, or none if they must be left to the program."""
    if node.name not in _EXACT or not arithmetic.can_compute(node):
        return []
    with np.errstate(all="ignore"):
        results = arithmetic.results(node, *arrays)
        return [x.astype(node.output.aval.dtype, copy=False) for x in results]
