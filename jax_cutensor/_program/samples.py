"""Runs the small part of a program in NumPy on random inputs, to see what always holds.

A rotation is unitary at every angle, but no equation says so. Only polynomials, sines
and phases are followed here, and an identity among those that holds at a random point
holds everywhere. Any other result is *free*: it is drawn at random, like an input.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cutensor import _compat
from jax_cutensor._primitive.overwriting import called_jaxpr
from jax_cutensor._program import arithmetic, constants, movement
from jax_cutensor._program.constants import Constant
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.node import Node, variables

# A variable's value in each trial. A shorter list repeats, so a constant has one value.
Values: TypeAlias = Sequence[np.ndarray]

# Free variables are of these sizes in turn, so that a small coefficient shows too.
_SIZES = 1.0, 1e9
_MOST_BOUNDED = 1e4
# These bound the time of rewriting.
MOST_ENTRIES, _MOST_TRIALS = 1 << 16, 256

_POLYNOMIALS = {
    *("add", "add_any", "sub", "mul", "neg", "conj", "real", "imag", "complex"),
    *(
        "square",
        "reduce_sum",
        "dot_general",
        "cutensor_contract",
        "select_n",
        "tile",
        "pad",
    ),
    *("convert_element_type", "device_put", "pvary"),
    *(*movement.NAMES, *movement.READS, *movement.UPDATES),
}


class Samples:
    """The values of a graph's variables, in 64 bits, found as they are asked for."""

    def __init__(self, graph: Graph, random: np.random.Generator | None = None) -> None:
        self._graph, self._random = graph, random or np.random.default_rng(0)
        self._values: dict[Var, Values | None] = {}

    def of(self, atom: Any) -> Values | None:
        """It is `None` for a large array, and for integers that are not constant."""
        if not isinstance(atom, Var):
            return [_widened(np.asarray(atom.val, atom.aval.dtype))]
        pending = [atom]
        while pending:
            if (x := pending.pop()) in self._values:
                continue
            node = self._graph.producer(x)
            if not node or not constants.is_pure_and_small(node, MOST_ENTRIES):
                self._values[x] = self._input(x)
            elif missing := {*variables(node.inputs)} - self._values.keys():
                pending += [x, *(y for y in variables(node.inputs) if y in missing)]
            else:
                found = self._results(node) or map(self._free, node.outputs)
                self._values |= zip(node.outputs, found, strict=True)
        return self._values[atom]

    def passed(self, equation: JaxprEqn, inner: Any) -> tuple[Constant, ...] | None:
        """What a call or a `scan` gives one input of its body, unless that is free."""
        is_scan = equation.primitive is primitives.scan_p
        body = equation.params["jaxpr"].jaxpr if is_scan else called_jaxpr(equation)
        carried = _compat.carried_variables(equation)
        if not body or inner not in body.invars or inner in carried:
            return None
        values = self.of(equation.invars[body.invars.index(inner)])
        if not (values and are_bounded(values)):
            return None
        is_sliced = values[0].ndim > inner.aval.ndim
        if is_scan and (is_sliced or values[1:]):  # Each trip is then a trial.
            trips = range(equation.params["length"])
            if not 0 < len(trips) * len(values) <= _MOST_TRIALS:
                return None
            values = [x[n, ...] if is_sliced else x for x in values for n in trips]
        is_whole = values[0].shape == inner.aval.shape
        return tuple(map(Constant.of, values)) if is_whole else None

    def trial(self, number: int) -> Callable[[Any], np.ndarray]:
        """A function from each variable that has values to one of them."""

        def value_of(atom: Any) -> np.ndarray:
            values: Any = self.of(atom)
            return np.asarray(values[number % len(values)])

        return value_of

    def _input(self, x: Var) -> Values | None:
        if not constants.has_at_most(x.aval, MOST_ENTRIES):
            return None
        held = constants.on_the_host(self._graph.constants.get(x), x.aval)
        if held is not None:
            return [_widened(held)]
        if given := self._graph.caller.samples(x):
            # A free variable here must not repeat one that the caller drew.
            seed = int(self._random.integers(1 << 32)), zlib.crc32(given[-1].data)
            self._random = np.random.default_rng(seed)
            return [each.array for each in given]
        return self._free(x)

    def _free(self, x: Any) -> Values | None:
        if not jnp.issubdtype(x.aval.dtype, jnp.inexact):
            return None
        draws = self._random.standard_normal((len(_SIZES), 2, *x.aval.shape))
        return [
            np.asarray(size * (a + 1j * b if x.aval.dtype.kind == "c" else a))
            for size, (a, b) in zip(_SIZES, draws, strict=True)
        ]

    def _results(self, node: Node) -> Sequence[Values | None] | None:
        operands: list[Any] = list(map(self.of, node.inputs))
        if isinstance(function := node.params.get("function"), Constant):
            return [[_widened(function.array)]]
        if node.primitive is primitives.jit_p:
            body = node.params["jaxpr"]
            held, body = constants.constants_of(body), body.jaxpr
            graph = Graph(body.eqns, body.outvars, self._graph.options, held)
            inner = Samples(graph, self._random)
            inner._values |= zip(body.invars, operands, strict=True)
            return list(map(inner.of, body.outvars))
        if not (all(operands) and _is_followed(node, operands)):
            return None
        trials = ([x[n % len(x)] for x in operands] for n in range(count(operands)))
        try:
            results = [arithmetic.computed(node, *arrays) for arrays in trials]
        except movement.UnknownError:
            return None
        return list(zip(*results, strict=True))


def count(every: Sequence[Values]) -> int:
    """How many trials it takes to see these variables together."""
    return math.lcm(*map(len, every))


def are_bounded(values: Values) -> bool:
    """Constants and rotations are, and what grows with a free variable is not."""
    return all(np.all(abs(x) < _MOST_BOUNDED) for x in values)


def _widened(x: np.ndarray) -> np.ndarray:
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return x.astype(complex if x.dtype.kind == "c" else float) if is_inexact else x


def _is_followed(node: Node, operands: Sequence[Values]) -> bool:
    if not arithmetic.can_compute(node):
        return False
    if all(len(x) == 1 for x in operands):
        return True
    match node.name:
        case "sin" | "cos":
            return not any(x.imag.any() for x in operands[0])
        case "exp":
            return not any(x.real.any() for x in operands[0])
        case "div":
            return len(operands[1]) == 1
        case "integer_pow":
            return bool(node.params["y"] >= 0)
    return node.name in _POLYNOMIALS and jnp.issubdtype(
        node.output.aval.dtype, jnp.inexact
    )
