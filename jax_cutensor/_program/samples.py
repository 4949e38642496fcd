"""Runs the small part of a program in NumPy on random inputs, to see what always holds.

A rotation is unitary at every angle, but no equation says so. Only low powers, sines
and phases are followed here, and an identity among those that holds at random points
almost surely holds at all. Any other result is *free*: it is drawn as an input is.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params, primitives

from jax_cutensor import _compat
from jax_cutensor._primitive.overwriting import called_jaxpr
from jax_cutensor._program import arithmetic, constants, movement
from jax_cutensor._program.constants import Constant
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.node import Node, variables

# Free variables are of these sizes in turn. The last is for small coefficients.
_SIZES = 0.0, 1.0, 1e6
_HIGHEST_POWER = 4
# These bound the time of rewriting.
_MOST_ENTRIES, _MOST_TRIPS = 1 << 16, 128


class Sample(NamedTuple):
    """A variable's value in each trial. A short list repeats, so a constant has one.

    Attributes:
      is_free: whether it depends on a free variable, other than through an angle.
    """

    values: Sequence[np.ndarray]
    is_free: bool = False

    def at(self, trial: int) -> np.ndarray:
        return self.values[trial % len(self.values)]


def trials(samples: Sequence[Sample]) -> range:
    """Those that it takes to see some variables together."""
    return range(math.lcm(*(len(x.values) for x in samples)))


class Samples:
    """Those of a graph's variables, in 64 bits, found as they are asked for."""

    def __init__(self, graph: Graph, random: np.random.Generator | None = None) -> None:
        self._graph = graph
        # A free variable here must not repeat one that a caller drew.
        self._random = random or np.random.default_rng(graph.caller.depth)
        self._found: dict[Var, Sample | None] = {}
        self._firsts: dict[Hashable, Node] = {}
        self._twins: dict[Var, Var] = {}

    def of(self, atom: Any) -> Sample | None:
        """A large array has none, nor have integers that are not constant."""
        if not isinstance(atom, Var):
            return _constant(np.asarray(atom.val, atom.aval.dtype))
        pending = [atom]
        while pending:
            if (x := pending.pop()) in self._found:
                continue
            node = self._graph.producer(x)
            if not node or not constants.is_pure_and_small(node, _MOST_ENTRIES):
                self._found[x] = self._input(x)
            elif missing := [y for y in variables(node.inputs) if y not in self._found]:
                pending += [x, *missing]
            else:
                self._found |= zip(node.outputs, self._outputs(node), strict=True)
        return self._found[atom]

    def trial(self, number: int) -> Callable[[Any], np.ndarray]:
        """A function from each variable that has a sample to its value in one trial."""

        def value_of(atom: Any) -> np.ndarray:
            sample: Any = self.of(atom)
            return np.asarray(sample.at(number))

        return value_of

    def passed(self, equation: JaxprEqn, inner: Any) -> tuple[Constant, ...] | None:
        """What a call, a branch or a loop gives one input of its body, if not free."""
        atom = _argument(equation, inner)
        if atom is None or not (sample := self.of(atom)) or sample.is_free:
            return None
        values, count = sample.values, len(_SIZES)
        is_sliced = values[0].ndim > inner.aval.ndim
        is_scan = equation.primitive is primitives.scan_p
        if is_scan and (is_sliced or len(values) > count):
            # Each trip meets all the sizes, within each trip of the scans around it.
            trips, starts = equation.params["length"], range(0, len(values), count)
            if not isinstance(trips, int) or not 0 < trips * len(starts) <= _MOST_TRIPS:
                return None
            values = [
                sample.at(start + size)[trip if is_sliced else ...]
                for start in starts
                for trip in range(trips)
                for size in range(count)
            ]
        is_whole = values[0].shape == inner.aval.shape  # A `shard_map` may divide it.
        return tuple(map(Constant.of, values)) if is_whole else None

    def _input(self, x: Var) -> Sample | None:
        if not constants.has_at_most(x.aval, _MOST_ENTRIES):
            return None
        held = constants.on_the_host(self._graph.constants.get(x), x.aval)
        if held is not None:
            return _constant(held)
        given = self._graph.caller.samples(x)
        return (
            self._given(x, [each.array for each in given]) if given else self._free(x)
        )

    def _given(self, x: Var, trials: Sequence[np.ndarray]) -> Sample | None:
        return Sample(trials)

    def _free(self, x: Any) -> Sample | None:
        if not jnp.issubdtype(x.aval.dtype, jnp.inexact):
            return None
        real, imaginary = self._random.standard_normal((2, len(_SIZES), *x.aval.shape))
        draws = real + 1j * imaginary if x.aval.dtype.kind == "c" else real
        return Sample(
            [np.asarray(a * b) for a, b in zip(_SIZES, draws, strict=True)], True
        )

    def _outputs(self, node: Node) -> Sequence[Sample | None]:
        """Equal nodes share a draw, as `cos(t[i])` and `sin(t[i])` need."""
        keys = (constants.number_key(x) or self._twins.get(x, x) for x in node.inputs)
        first = self._firsts.setdefault((node.name, *node.params.items(), *keys), node)
        if first is not node:
            self._twins |= zip(node.outputs, first.outputs, strict=True)
            return [self._found[x] for x in first.outputs]
        operands = list(map(self.of, node.inputs))
        return self._followed(node, operands) or list(map(self._free, node.outputs))

    def _followed(self, node: Node, operands: list[Any]) -> Sequence[Sample | None]:
        if isinstance(function := node.params.get("function"), Constant):
            return [_constant(function.array)]
        if node.name != "shard_map" and (body := called_jaxpr(node.equation)):
            held = constants.constants_of(node.params.get("jaxpr"))
            graph = Graph(body.eqns, body.outvars, self._graph.options, held)
            inner = type(self)(graph, self._random)
            inner._found |= zip(body.invars, operands, strict=True)
            return list(map(inner.of, body.outvars))
        return self._computed(node, operands) if all(operands) else []

    def _computed(self, node: Node, operands: Sequence[Sample]) -> Sequence[Sample]:
        if not _can_follow(node, operands):
            return []
        try:
            results = [
                arithmetic.results(node, *(x.at(number) for x in operands))
                for number in trials(operands)
            ]
        except movement.UnknownError:
            return []
        is_free = any(x.is_free for x in operands) and not (
            node.name in arithmetic.PERIODIC and _turns(operands[0])
        )
        return [Sample(values, is_free) for values in zip(*results, strict=True)]


def _constant(x: np.ndarray) -> Sample:
    wide = complex if x.dtype.kind == "c" else float
    return Sample([x.astype(wide) if jnp.issubdtype(x.dtype, jnp.inexact) else x])


def _argument(equation: JaxprEqn, inner: Var) -> Any:
    """The operand that an input of a body is, or is a slice of, each time it runs."""
    if equation.primitive is primitives.while_p:
        bodies = [equation.params["body_jaxpr"].jaxpr]
    elif equation.primitive.name in ("scan", "cond") or called_jaxpr(equation):
        bodies = list(jaxprs_in_params(equation.params))
    else:
        return None
    ends = (zip(x.invars[::-1], equation.invars[::-1], strict=False) for x in bodies)
    found = (outer for each in ends for x, outer in each if x is inner)
    return None if inner in _compat.carried_variables(equation) else next(found, None)


def _can_follow(node: Node, operands: Sequence[Sample]) -> bool:
    if not arithmetic.can_compute(node):
        return False
    if len(trials(operands)) == 1:
        return True
    match node.name:
        case "sin" | "cos":
            return not any(x.imag.any() for x in operands[0].values)
        case "exp":
            return not any(x.real.any() for x in operands[0].values)
        case "div":
            return len(operands[1].values) == 1
        case "integer_pow":
            return bool(0 <= node.params["y"] <= _HIGHEST_POWER)
    is_inexact = jnp.issubdtype(node.output.aval.dtype, jnp.inexact)
    return is_inexact and node.name in arithmetic.POLYNOMIALS


def _turns(angles: Sample) -> bool:
    """Whether each angle that varies did so by enough to show what it can do."""
    values = np.reshape(angles.values, (-1, len(_SIZES), angles.values[0].size))
    changes = abs(values - values[:, :1]).max(1)
    return bool(np.all((changes == 0) | (changes > 0.1)))
