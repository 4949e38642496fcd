"""Small arrays whose values are known while a program is rewritten."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor._program import movement
from jax_cutensor._program.node import Node

MOST_ENTRIES = 1 << 12

# These are what indices and constant gates are usually made with.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.true_divide,
    "sqrt": np.sqrt,
    "neg": operator.neg,
    "lt": operator.lt,
    "conj": np.conj,
    "select_n": lambda which, *cases: np.choose(which, cases),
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


def is_small(node: Node) -> bool:
    """Whether it is a pure function of small arrays, alike on all devices."""
    return (
        node.is_whole and all(map(_is_small, node.types)) and not node.equation.effects
    )


def _is_small(aval: Any) -> bool:
    return _is_array(aval) and aval.size <= MOST_ENTRIES


def _is_array(aval: Any) -> bool:
    return (
        isinstance(aval, jax.core.ShapedArray)
        and isinstance(aval.dtype, np.dtype)
        and isinstance(aval.size, int)
        and not aval.manual_axis_type.varying
    )


def can_compute(node: Node) -> bool:
    if node.name == "div" and node.output.aval.dtype.kind in "iu":
        return False
    return node.name in (*movement.NAMES, *_FUNCTIONS, "convert_element_type")


def computed(node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    """The results of a node that `can_compute`."""
    result = node.output.aval
    if node.name in movement.NAMES:
        return movement.moved(node, result.shape, *arrays)
    with np.errstate(all="ignore"):
        x = np.asarray(_FUNCTIONS.get(node.name, lambda x: x)(*arrays))
        return [(x if result.dtype.kind in "cb" else x.real).astype(result.dtype)]
