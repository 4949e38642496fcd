"""Runs or lowers a block-sparse problem, on the algorithm that the chooser picks."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import mlir, xla

from jax_cutensor import _compat, _shim
from jax_cutensor._algorithms.target import Target
from jax_cutensor._dtypes import DType
from jax_cutensor._options import Options
from jax_cutensor._tuning import chooser
from jax_cutensor.sparse._algorithms import BY_TABLE, Algorithms
from jax_cutensor.sparse._algorithms.operands import OperandPlan, Runner
from jax_cutensor.sparse._blocks import buffers, programs
from jax_cutensor.sparse._blocks.problems import BlockProblem

_logger = logging.getLogger("jax_cutensor")

# It gives an equation's problem, from its operands' types and its parameters.
ProblemOf: TypeAlias = Callable[[Sequence[Any], dict[str, Any]], BlockProblem]

# For each program, the primitives whose kernels have been asked for.
_prepared: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()


def compiled(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """Runs a primitive as a program of its own."""
    if _compat.is_debugging():  # A plain `jit` would then come back to the primitive.
        return xla.apply_primitive(primitive, *operands, **params)
    return programs.run(primitive.bind, *operands, **params)


def without_compiling(
    make: Callable[..., BlockProblem],
    arguments: tuple[Hashable, ...],
    algorithms: Algorithms,
    options: Options,
    *operands: Any,
) -> Runner | None:
    """What runs the problem `make(*arguments)` from a table, if any algorithm can."""
    if options.route not in ("auto", "kernel") or not buffers.are_plain(*operands):
        return None
    device = buffers.device_of(*operands)
    return _runner(make, arguments, algorithms, options, device, _shim.local_gpu)


@functools.lru_cache(maxsize=programs.CAPACITY)
def _runner(
    make: Callable[..., BlockProblem],
    arguments: tuple[Hashable, ...],
    algorithms: Algorithms,
    options: Options,
    device: jax.Device,
    gpus: Any,
) -> Runner | None:
    problem = make(*arguments)
    if problem.is_empty:
        dtype = problem.tensors[2].dtype
        return lambda lhs, rhs, length: programs.run(
            _zeros, lhs, rhs, length=length, dtype=dtype
        )
    target = target_of(device, options, gpus)
    quick = [each for each in algorithms if each in BY_TABLE or each.is_baseline]
    plan = _decide(problem, quick, target)
    if not isinstance(plan, OperandPlan):
        return None
    with jax.default_device(device):
        return plan.runner(problem, options)


@functools.lru_cache(maxsize=16)
def target_of(device: jax.Device, options: Options, gpus: Any) -> Target:
    """Asking the driver takes a millisecond. `gpus` is the function that finds one."""
    return Target.of_device(device, options)


def _zeros(*_: Any, length: int, dtype: DType) -> jax.Array:
    return jnp.zeros(length, dtype)


def emitter(
    ctx: mlir.LoweringRuleContext,
    problem_of: ProblemOf,
    algorithms: Algorithms,
    params: dict[str, Any],
    is_cuda: bool,
) -> Callable[..., jax.Array]:
    """The function that a lowering rule must trace. Its buffers have no padding."""
    target = Target.of_lowering(ctx, params["options"], is_cuda=is_cuda)
    program = _compat.program_being_lowered() if target.gpu else None
    if program and ctx.primitive not in (
        done := _prepared.setdefault(program.jaxpr, set())
    ):
        done.add(ctx.primitive)
        # The kernels of its later problems then compile in the background.
        for equation in _equations(program.jaxpr, set()):
            if (
                equation.primitive is ctx.primitive
                and equation.params["options"] == target.options
            ):
                later = problem_of([x.aval for x in equation.invars], equation.params)
                chooser.Contest(later, algorithms, target).prepare()
    problem = problem_of(ctx.avals_in, params)
    return functools.partial(
        _decide(problem, algorithms, target).emit, problem, name=str(problem)
    )


def _equations(jaxpr: Any, seen: set[Any]) -> Iterator[Any]:
    seen.add(jaxpr)
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from () if inner in seen else _equations(inner, seen)


def _decide(problem: BlockProblem, algorithms: Any, target: Target) -> Any:
    decision = chooser.choose(problem, algorithms, target)
    _logger.info("%s runs on %s: %s", problem, decision.plan, decision.reason)
    return decision.plan
