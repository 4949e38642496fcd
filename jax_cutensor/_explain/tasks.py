"""Lists the tasks in a jaxpr, and counts how often each of them runs."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend import source_info_util
from jax.extend.core import Var, jaxprs_in_params, primitives
from jax.interpreters import partial_eval

from jax_cutensor import _compat, _cost
from jax_cutensor._algorithms.solvers import cusolver_times
from jax_cutensor._algorithms.solvers.problem import Factorisation
from jax_cutensor._algorithms.target import Target
from jax_cutensor._explain.traffic import bytes_of, kernel_bytes
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._primitive.multiplying import multiply_p
from jax_cutensor._primitive.pair_counts import WHILE_TRIPS
from jax_cutensor._primitive.solving import solve_p
from jax_cutensor._program import hijax
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.node import Node, variables
from jax_cutensor._program.opaque import opaque_p
from jax_cutensor._program.rules import DOTS
from jax_cutensor.sparse._blocks.problems import SparsePair
from jax_cutensor.sparse._primitives.pair import problem_of, sparse_contract_p

_OTHER_DOTS, _OTHER_TRAFFIC = "dots that stay as they are", "other traffic"

# JAX records this transformation on each equation of a backward pass.
(_TRANSPOSE,) = source_info_util.new_name_stack().transform("transpose").stack

# These may take far longer than moving their operands and results does.
_UNMODELLED = {
    *("conv_general_dilated", "ragged_dot_general", "fft", "sort", "top_k"),
    *("ffi_call", "pure_callback", "io_callback", "tridiagonal_solve"),
}


class Choice(NamedTuple):
    """A task for which one of our algorithms is chosen. A pair is in canonical form.

    Attributes:
      merged: how many of the program's own pairs it stands for.
      adds: whether it also adds its product to a tensor.
    """

    problem: Pair | SparsePair | Factorisation
    options: Options
    merged: int = 1
    adds: bool = False


class Fixed(NamedTuple):
    """A task that runs as in plain JAX, with its kind and the time of one run."""

    kind: str
    ms: float


Task: TypeAlias = Choice | Fixed


@dataclasses.dataclass
class Tasks:
    """The tasks of one jaxpr.

    Attributes:
      runs: how often each runs. Within a `cond`, that may be a fraction.
      calls: how often each stands in the program.
      caveats: a sentence on each thing that was guessed or left out.
      is_gradient: whether any comes from reverse-mode differentiation.
      checks: the variables that hold the answer of a check that `accelerate` put in. A
        `cond` on one is a guard, whose first branch seldom runs.
    """

    runs: dict[Task, float] = dataclasses.field(default_factory=dict)
    calls: dict[Task, int] = dataclasses.field(default_factory=collections.Counter)
    caveats: set[str] = dataclasses.field(default_factory=set)
    is_gradient: bool = False
    checks: set[Any] = dataclasses.field(default_factory=set)

    def add(self, task: Task, runs: float = 1, calls: int = 1) -> None:
        self.runs[task] = self.runs.get(task, 0) + runs
        self.calls[task] += calls

    def include(self, body: "Tasks", trips: float) -> None:
        for task, runs in body.runs.items():
            self.add(task, runs * trips, body.calls[task])
        self.caveats |= body.caveats
        self.is_gradient |= body.is_gradient

    def checks_among(
        self, atoms: Sequence[Any], copies: Sequence[Any]
    ) -> frozenset[Any]:
        """The copies of those atoms that are checks. The two lists end alike."""
        ends = zip(reversed(atoms), reversed(copies), strict=False)
        return frozenset(y for x, y in ends if isinstance(x, Var) and x in self.checks)

    def choices(self, *kinds: type) -> list[Choice]:
        """The tasks whose problems are of these types."""
        every = (task for task in self.runs if isinstance(task, Choice))
        return [task for task in every if isinstance(task.problem, kinds)]


def tasks_of(jaxpr: Any, target: Target) -> Tasks:
    jaxpr = _opened(hijax.expanded(jaxpr))
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return _Reader(target).tasks(live, frozenset())


class _Reader:
    """Reads jaxprs, and caches each, since one may be called many times."""

    def __init__(self, target: Target) -> None:
        self._options, self._hardware = target.options, target.hardware
        self._canonical = functools.cache(Pair.canonical)
        self.tasks = functools.cache(self._tasks)

    def _tasks(self, jaxpr: Any, checks: frozenset[Any]) -> Tasks:
        """Dots count as pairs, whose estimates cover the transposes beside them."""
        graph = Graph(jaxpr.eqns, jaxpr.outvars, self._options).flattened(_is_inlined)
        found, apart = Tasks(checks=set(checks)), set()
        for node in graph.apply([DOTS]):
            found.is_gradient |= (
                _TRANSPOSE in node.equation.source_info.name_stack.stack
            )
            if node.primitive is opaque_p:
                found.checks.update(node.outputs)
            elif node.name in ("convert_element_type", "reshape"):
                found.checks |= found.checks_among(node.inputs[:1], node.outputs)
            if self._add_apart(node, found):
                apart.add(node)
        for size in kernel_bytes(graph, apart):
            found.add(self._traffic(size))
        return found

    def _add_apart(self, node: Node, found: Tasks) -> bool:
        """Adds the node's tasks if it cannot fuse, and says whether that is so."""
        moved = sum(map(bytes_of, node.types))
        if node.name in _UNMODELLED or _compat.is_compiled_apart(node.equation):
            found.add(self._traffic(moved))
            found.caveats.add(
                f"Of {node.name}, only the operands and results are counted."
            )
        elif task := self._task(node, moved):
            if isinstance(task, Fixed) or not task.problem.is_empty:
                found.add(task)
        elif bodies := [(_opened(x), trips) for x, trips in _bodies(node, found)]:
            for body, trips in bodies:
                inner = self.tasks(body, found.checks_among(node.inputs, body.invars))
                found.include(inner, trips)
                found.checks |= inner.checks_among(body.outvars, node.outputs)
            if node.primitive is primitives.scan_p:
                for size in _slice_bytes(node):
                    found.add(self._traffic(2 * size), node.params["length"])
        else:
            return False
        return True

    def _task(self, node: Node, moved: float) -> Task | None:
        """The task of a product, a factorisation or a solve."""
        primitive, params, avals = node.primitive, node.params, node.types
        if isinstance(node, Dense):
            pair = self._canonical(node.pair)
            return Choice(pair, params["options"], params["merged"], node.adds)
        if primitive is sparse_contract_p:
            return Choice(problem_of(avals, params), params["options"])
        if primitive is solve_p:
            return Choice(params["original"].problem(avals[0]), params["options"])
        if primitive is multiply_p:  # It is a step of a factorisation.
            *batch, rows, columns = avals[0].shape
            lhs = Factorisation("svd", math.prod(batch), rows, columns, avals[0].dtype)
            ms = _cost.product_ms(lhs, self._hardware, vectors=avals[1].shape[-1])
            return Fixed(_OTHER_DOTS, ms)
        if primitive is primitives.dot_general_p:
            (summed, _), _ = params["dimension_numbers"]
            flops = 2 * avals[2].size * math.prod(avals[0].shape[a] for a in summed)
            ms = _cost.other_dot_ms(flops, moved, avals[0].dtype, self._hardware)
            return Fixed(_OTHER_DOTS, ms)
        if solver := cusolver_times.SOLVERS.get(primitive.name):
            ms = cusolver_times.of_primitive(primitive.name, avals, self._hardware)
            return Fixed(solver.name, ms)
        return None

    def _traffic(self, size: float) -> Fixed:
        return Fixed(_OTHER_TRAFFIC, _cost.pass_ms(size, self._hardware))


def _opened(jaxpr: Any) -> Any:
    """The bare jaxpr, which older JAX wraps in order to attach its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _is_inlined(call: Node) -> bool:
    return call.name != "shard_map" and not _compat.is_compiled_apart(call.equation)


def _bodies(node: Node, found: Tasks) -> Iterator[tuple[Any, float]]:
    """The jaxprs that a node runs, and how often. Guesses become caveats."""
    params, primitive, caveats = node.params, node.primitive, found.caveats
    if primitive is primitives.scan_p:
        yield params["jaxpr"], params["length"]
    elif primitive is primitives.while_p:
        caveats.add(f"Each while_loop is guessed to make {WHILE_TRIPS} trips.")
        yield params["cond_jaxpr"], WHILE_TRIPS
        yield params["body_jaxpr"], WHILE_TRIPS
    elif platforms := params.get("branches_platforms"):
        on_gpu = (names is None or "cuda" in names for names in platforms)
        yield params["branches"][next((i for i, x in enumerate(on_gpu) if x), -1)], 1
    elif primitive is primitives.cond_p and found.checks & {
        *variables(node.inputs[:1])
    }:
        caveats.add("Operators are guessed to pass their check, as unitary ones do.")
        yield params["branches"][-1], 1
    elif primitive is primitives.cond_p:
        caveats.add("The branches of each cond are guessed to be equally likely.")
        yield from ((x, 1 / len(params["branches"])) for x in params["branches"])
    elif primitive is primitives.linear_solve_p:
        yield params["jaxprs"].solve, 1  # The others are only for its derivatives.
    elif not node.name.startswith(("reduce", "scatter")):  # Theirs combine numbers.
        if primitive.name == "shard_map":
            caveats.add("A shard_map counts as one device's part, with no exchanges.")
        yield from ((inner, 1) for inner in jaxprs_in_params(params))


def _slice_bytes(scan: Node) -> Iterator[float]:
    """The bytes of each slice that a trip copies out of a stack, or into one."""
    body = _opened(scan.params["jaxpr"])
    outer: list[Any] = [*scan.inputs, *scan.outputs]
    for stack, part in zip(outer, [*body.invars, *body.outvars], strict=True):
        if getattr(stack.aval, "ndim", 0) > getattr(part.aval, "ndim", 0):
            yield bytes_of(part.aval)
