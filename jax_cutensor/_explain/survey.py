"""Lists the work in a jaxpr, and counts how often each piece of it runs."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params, primitives
from jax.interpreters import partial_eval

from jax_cutensor import _compat, _cost, _dtypes
from jax_cutensor._algorithms.solvers import algorithm, cusolver_times
from jax_cutensor._algorithms.solvers.problem import Factorisation
from jax_cutensor._algorithms.target import Target
from jax_cutensor._explain import traffic
from jax_cutensor._explain.traffic import Buffer, Operation
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._primitive.adding import contract_add_p
from jax_cutensor._primitive.definition import contract_p
from jax_cutensor._primitive.multiplying import multiply_p
from jax_cutensor._primitive.pair_counts import WHILE_TRIPS
from jax_cutensor._primitive.solving import solve_p
from jax_cutensor._program import hijax
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense
from jax_cutensor._program.node import Node
from jax_cutensor._program.opaque import opaque_p
from jax_cutensor._program.rules import DOTS
from jax_cutensor.sparse._primitive import sparse_contract_p
from jax_cutensor.sparse._problem import SparsePair

OTHER_DOTS, OTHER_TRAFFIC = "dots that stay as they are", "other traffic"

# JAX records this transformation on each equation of a backward pass.
(_TRANSPOSE,) = source_info_util.new_name_stack().transform("transpose").stack

# These may take far longer than moving their operands and results does.
_UNMODELLED = {
    *("conv_general_dilated", "ragged_dot_general", "fft", "sort", "top_k"),
    *("ffi_call", "pure_callback", "io_callback", "tridiagonal_solve"),
}


class Contraction(NamedTuple):
    """A canonical pair, how many were merged into it, and whether it takes a sum."""

    problem: Pair | SparsePair
    options: Options
    merged: int = 1
    adds: bool = False

    @property
    def is_dense(self) -> bool:
        return isinstance(self.problem, Pair)


class Solving(NamedTuple):
    """A factorisation that runs on the fastest solver."""

    problem: Factorisation
    options: Options


class Chore(NamedTuple):
    """Any other work, with the name of its kind and the time of one run."""

    kind: str
    ms: float


Work: TypeAlias = Contraction | Solving | Chore


@dataclasses.dataclass
class Survey:
    """The work of one jaxpr.

    Attributes:
      runs: how often each piece runs. Within a `cond`, that may be a fraction.
      calls: how often each stands in the program.
      caveats: a sentence on each thing that was guessed or left out.
      is_gradient: whether any of it comes from reverse-mode differentiation.
    """

    runs: dict[Work, float] = dataclasses.field(default_factory=dict)
    calls: collections.Counter[Work] = dataclasses.field(
        default_factory=collections.Counter
    )
    caveats: set[str] = dataclasses.field(default_factory=set)
    is_gradient: bool = False

    def add(self, work: Work, runs: float = 1, calls: int = 1) -> None:
        self.runs[work] = self.runs.get(work, 0) + runs
        self.calls[work] += calls

    def include(self, body: "Survey", trips: float) -> None:
        for work, runs in body.runs.items():
            self.add(work, runs * trips, body.calls[work])
        self.caveats |= body.caveats
        self.is_gradient |= body.is_gradient


def survey(jaxpr: Any, target: Target) -> Survey:
    """Dots count as pairs, whose estimates cover the transposes beside them."""
    jaxpr = _opened(hijax.expanded(jaxpr))
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    checks: set[Any] = set()
    _follow_checks(live, checks)
    return _Surveyor(target, checks).survey(live)


class _Surveyor:
    """Surveys jaxprs, and caches each, since one may be called many times."""

    def __init__(self, target: Target, checks: set[Any]) -> None:
        self._target, self._checks = target, checks
        self._surveys: dict[Any, Survey] = {}
        self._equations: dict[Any, list[JaxprEqn]] = {}
        self._canonical: dict[Any, Pair] = {}

    def survey(self, jaxpr: Any) -> Survey:
        if jaxpr not in self._surveys:
            found = self._surveys[jaxpr] = Survey()
            operations: list[Operation] = []
            inputs = [Buffer.of(x.aval) for x in jaxpr.invars]
            results = self._read(jaxpr, inputs, found, operations)
            for size in traffic.kernel_bytes(operations, results):
                found.add(self._pass(size))
        return self._surveys[jaxpr]

    def _read(
        self,
        jaxpr: Any,
        arguments: Sequence[Buffer],
        found: Survey,
        operations: list[Operation],
    ) -> list[Buffer]:
        """Adds to `found` and `operations`. Calls are inlined, since XLA does that."""
        arrays = {x: Buffer.of(x.aval) for x in jaxpr.constvars}
        arrays.update(zip(jaxpr.invars, arguments, strict=True))

        def values(atoms: Sequence[Any]) -> list[Buffer]:
            return [arrays[x] if isinstance(x, Var) else Buffer(0) for x in atoms]

        if jaxpr not in self._equations:
            options = self._target.options
            self._equations[jaxpr] = [
                x.equation
                for x in Graph(jaxpr.eqns, jaxpr.outvars, options).apply([DOTS])
            ]
        for equation in self._equations[jaxpr]:
            found.is_gradient |= _TRANSPOSE in equation.source_info.name_stack.stack
            inputs = values(equation.invars)
            if callee := _callee(equation):
                outputs = self._read(callee, inputs, found, operations)
            else:
                outputs = [Buffer.of(x.aval) for x in equation.outvars]
                moved = sum(array.bytes for array in (*inputs, *outputs))
                is_apart = self._add_apart(equation, moved, found)
                name = equation.primitive.name
                operations.append(Operation(name, inputs, outputs, is_apart))
            arrays.update(zip(equation.outvars, outputs, strict=True))
        return values(jaxpr.outvars)

    def _add_apart(self, equation: JaxprEqn, moved: float, found: Survey) -> bool:
        """Adds the equation's work if it cannot fuse, and says whether that is so."""
        name, hardware = equation.primitive.name, self._target.hardware
        if name in _UNMODELLED or _compat.is_compiled_apart(equation):
            found.add(self._pass(moved))
            found.caveats.add(f"Of {name}, only the operands and results are counted.")
        elif contraction := self._contraction(equation):
            if not contraction.problem.is_empty:
                found.add(contraction)
        elif equation.primitive is solve_p:
            problem = equation.params["original"].problem(equation.invars[0].aval)
            found.add(Solving(problem, equation.params["options"]))
        elif equation.primitive is multiply_p:
            found.add(Chore(OTHER_DOTS, self._multiply_ms(equation)))
        elif equation.primitive is primitives.dot_general_p:
            found.add(Chore(OTHER_DOTS, self._dot_ms(equation, moved)))
        elif solver := cusolver_times.SOLVERS.get(name):
            ms = cusolver_times.of_primitive(name, Node(equation).types, hardware)
            found.add(Chore(solver.name, ms))
        elif bodies := list(_bodies(equation, self._checks, found.caveats)):
            for body, trips in bodies:
                found.include(self.survey(_opened(body)), trips)
            if equation.primitive is primitives.scan_p:
                for size in _slice_bytes(equation):
                    found.add(self._pass(2 * size), equation.params["length"])
        else:
            return False
        return True

    def _contraction(self, equation: JaxprEqn) -> Contraction | None:
        if equation.primitive not in (contract_p, contract_add_p, sparse_contract_p):
            return None
        params = equation.params
        if equation.primitive is sparse_contract_p:
            dtypes = (each.dtype for each in Node(equation).types)
            problem = SparsePair.of(params["terms"], dtypes, params["precision"])
            return Contraction(problem, params["options"])
        pair = Dense(equation).pair
        if pair not in self._canonical:
            self._canonical[pair] = pair.canonical()
        merged, adds = params["merged"], len(equation.invars) > 2
        return Contraction(self._canonical[pair], params["options"], merged, adds)

    def _dot_ms(self, dot: JaxprEqn, moved: float) -> float:
        """A dot's least time. Only floats and 8-bit integers can use tensor cores."""
        hardware = self._target.hardware
        lhs, _, out = Node(dot).types
        (summed, _), _ = dot.params["dimension_numbers"]
        flops = 2 * out.size * math.prod(lhs.shape[axis] for axis in summed)
        has_cores = _dtypes.is_supported(lhs.dtype) or lhs.dtype.itemsize == 1
        rate = hardware.rates.half if has_cores else hardware.rates.float32
        return max(self._pass(moved).ms, hardware.operations_ms(flops, rate))

    def _multiply_ms(self, equation: JaxprEqn) -> float:
        """The time of a product within the iteration of a truncated factorisation."""
        lhs, rhs, _ = Node(equation).types
        matrices = Factorisation(
            "svd", math.prod(lhs.shape[:-2]), lhs.shape[-2], lhs.shape[-1], lhs.dtype
        )
        flops = matrices.product_flops * rhs.shape[-1] / matrices.bond
        return algorithm.product_ms(matrices, self._target.hardware, flops)

    def _pass(self, size: float) -> Chore:
        return Chore(OTHER_TRAFFIC, _cost.pass_ms(size, self._target.hardware))


def _opened(jaxpr: Any) -> Any:
    """The bare jaxpr, which older JAX wraps in order to attach its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _callee(equation: JaxprEqn) -> Any | None:
    """The jaxpr that a plain call, such as a `jit` or a `checkpoint`, runs once."""
    inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
    is_plain = (
        inner is not None
        and equation.primitive.name not in ("scan", "shard_map")
        and not _is_combiner(equation)
        and not _compat.is_compiled_apart(equation)
        and len(_opened(inner).invars) == len(equation.invars)
    )
    return _opened(inner) if is_plain else None


def _is_combiner(equation: JaxprEqn) -> bool:
    """Whether any jaxpr in it only says how to combine two numbers."""
    return equation.primitive.name.startswith(("reduce", "scatter"))


def _bodies(
    equation: JaxprEqn, checks: set[Any], caveats: set[str]
) -> Iterator[tuple[Any, float]]:
    """The jaxprs that an equation runs, and how often. Guesses go into `caveats`."""
    params, primitive = equation.params, equation.primitive
    if primitive is primitives.scan_p:
        yield params["jaxpr"], params["length"]
    elif primitive is primitives.while_p:
        caveats.add(f"Each while_loop is guessed to make {WHILE_TRIPS} trips.")
        yield params["cond_jaxpr"], WHILE_TRIPS
        yield params["body_jaxpr"], WHILE_TRIPS
    elif platforms := params.get("branches_platforms"):
        on_gpu = (names is None or "cuda" in names for names in platforms)
        yield params["branches"][next((i for i, x in enumerate(on_gpu) if x), -1)], 1
    elif primitive is primitives.cond_p and any(
        x in checks for x in equation.invars[:1] if isinstance(x, Var)
    ):
        yield params["branches"][-1], 1
    elif primitive is primitives.cond_p:
        caveats.add("The branches of each cond are guessed to be equally likely.")
        yield from ((x, 1 / len(params["branches"])) for x in params["branches"])
    elif primitive is primitives.linear_solve_p:
        yield params["jaxprs"].solve, 1  # The others are only for its derivatives.
    elif not _is_combiner(equation):
        if primitive.name == "shard_map":
            caveats.add("A shard_map counts as one device's part, with no exchanges.")
        yield from ((inner, 1) for inner in jaxprs_in_params(params))


def _follow_checks(jaxpr: Any, checks: set[Any]) -> None:
    """Adds the variables that hold the answer of a check that `accelerate` put in.

    A `cond` on one is a guard, whose first branch seldom runs. Its branches cannot show
    that, since differentiation splits off guards that have no pair at all.
    """

    def carry(sources: Sequence[Any], copies: Sequence[Any]) -> None:
        ends = zip(reversed(sources), reversed(copies), strict=False)
        checks.update(y for x, y in ends if isinstance(x, Var) and x in checks)

    for equation in jaxpr.eqns:
        if equation.primitive is opaque_p:
            checks.update(equation.outvars)
        elif equation.primitive is primitives.convert_element_type_p:
            carry(equation.invars, equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            carry(equation.invars, inner.invars)
            _follow_checks(inner, checks)
            carry(inner.outvars, equation.outvars)


def _slice_bytes(scan: JaxprEqn) -> Iterator[float]:
    """The bytes of each slice that a trip copies out of a stack, or into one."""
    body = _opened(scan.params["jaxpr"])
    outer: list[Any] = [*scan.invars, *scan.outvars]
    for stack, part in zip(outer, [*body.invars, *body.outvars], strict=True):
        if getattr(stack.aval, "ndim", 0) > getattr(part.aval, "ndim", 0):
            yield Buffer.of(part.aval).bytes
