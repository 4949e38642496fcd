"""NumPy's forms of the nodes from which indices and small operators are made."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import opt_einsum

from jax_cutensor._pair import Subscripts
from jax_cutensor._program import movement
from jax_cutensor._program.node import Node

_Table: TypeAlias = dict[str, Callable[..., Any]]

PERIODIC: _Table = {"sin": np.sin, "cos": np.cos, "exp": np.exp}
LOW_DEGREE: _Table = {
    **dict.fromkeys(("add", "add_any"), np.add),
    **dict.fromkeys(("convert_element_type", "device_put", "pvary"), np.asarray),
    **dict.fromkeys(("stop_gradient", "name"), np.asarray),
    **{name: getattr(np, name) for name in ("conj", "real", "imag", "square")},
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "complex": lambda real, imaginary: real + 1j * imaginary,
    "select_n": lambda which, *cases: functools.reduce(
        lambda x, n: np.where(which >= n, cases[n], x), range(len(cases)), cases[0]
    ),
}
_ELEMENTWISE: _Table = {
    **PERIODIC,
    **LOW_DEGREE,
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "ge", "gt")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "div": np.true_divide,
    "rem": np.fmod,
    "sqrt": np.sqrt,
    "pow": np.float_power,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
}


def _dot(params: Any, lhs: np.ndarray, rhs: np.ndarray) -> Any:
    subscripts = Subscripts.of_dot(lhs.ndim, rhs.ndim, params["dimension_numbers"])
    return opt_einsum.contract("{},{}->{}".format(*subscripts), lhs, rhs)


def _pair(params: Any, *operands: np.ndarray) -> Any:
    sides = zip(operands, params["conjugate"], strict=True)
    lhs, rhs = (x.conj() if is_conjugate else x for x, is_conjugate in sides)
    return opt_einsum.contract("{},{}->{}".format(*params["subscripts"]), lhs, rhs)


def _pad(params: Any, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(params["padding_config"]):
        places = low + (gap + 1) * np.arange(x.shape[axis])
        length = low + max(0, x.shape[axis] * (gap + 1) - gap) + high
        is_kept = (places >= 0) & (places < length)
        old = np.moveaxis(x, axis, 0)
        new = np.full((length, *old.shape[1:]), fill, np.result_type(x, fill))
        new[places[is_kept]] = old[is_kept]
        x = np.moveaxis(new, 0, axis)
    return x


# Each takes a node's parameters, and its operands.
_OTHERS: _Table = {
    "iota": lambda p: np.indices(p["shape"])[p["dimension"]],
    "integer_pow": lambda p, x: x ** p["y"],
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"])),
    "reduce_prod": lambda p, x: x.prod(tuple(p["axes"])),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "pad": _pad,
    "dot_general": _dot,
    "cutensor_contract": _pair,
}
_MOVES = {*movement.NAMES, *movement.READS, *movement.UPDATES}
# Where their integer operands are constant, these are of at most the second degree.
POLYNOMIALS = {*LOW_DEGREE, *_MOVES, *_OTHERS} - {"integer_pow", "reduce_prod"}
_NAMES = {*_ELEMENTWISE, *_OTHERS, *_MOVES}


def can_compute(node: Node) -> bool:
    if node.name == "div" and node.output.aval.dtype.kind in "iu":
        return False
    return node.name in movement.NAMES or (node.name in _NAMES and not node.outputs[1:])


def results(node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    """The results of a node that `can_compute`. Each is at least as wide as its own."""
    result = node.output.aval
    if node.name in movement.NAMES:
        return movement.moved(node, result.shape, *arrays)
    with np.errstate(all="ignore"):
        if node.name in _ELEMENTWISE:
            x = np.asarray(_ELEMENTWISE[node.name](*arrays))
        elif node.name in _OTHERS:
            x = np.asarray(_OTHERS[node.name](node.params, *arrays))
        else:
            x = movement.through_windows(node, *arrays)
        x = x if result.dtype.kind in "cb" else x.real
        is_inexact = result.dtype.kind in "fc" and x.dtype.kind in "fcO"
        return [
            x.astype(np.result_type(x, result.dtype) if is_inexact else result.dtype)
        ]
