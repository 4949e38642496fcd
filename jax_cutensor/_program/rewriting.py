"""Applies the rules to every jaxpr of a program.

A jaxpr holds others, and Python functions for its custom derivatives. Those functions,
like a program that is run without being traced, bind primitives that hold more jaxprs.
"""

import contextlib
import contextvars
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var, primitives
from jax.extend.linear_util import WrappedFun

from jax_cutensor import _compat
from jax_cutensor._options import Options, current_options
from jax_cutensor._primitive import solving
from jax_cutensor._program import hijax
from jax_cutensor._program.capture import capture
from jax_cutensor._program.constants import UNKNOWN_CALLER, Caller, constants_of
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.interception import Runner, called_by, intercepting
from jax_cutensor._program.rules import optimise
from jax_cutensor._program.samples import Samples


class _Version(NamedTuple):
    """A rewritten jaxpr, and the answers that its caller gave on the way.

    `None` stands for no change: the jaxpr itself would keep its own entry alive.
    """

    jaxpr: Any | None
    answers: dict[Var, Any]


# A jitted function may be given other constant operators by any number of programs.
_MOST_VERSIONS = 64
# JAX keys its executables on a jaxpr's identity, so each must be rewritten only once.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Hashable, list[_Version]]] = (
    weakref.WeakKeyDictionary()
)
# A JVP rule is written in terms of its tangents, and any operand there may be one.
_has_tangents = contextvars.ContextVar("has_tangents", default=False)


def rewrite(value: Any, options: Options, caller: Caller = UNKNOWN_CALLER) -> Any:
    """Rewrites the jaxprs in a parameter. It is the same object if none changes."""
    if isinstance(value, tuple):
        items = [rewrite(item, options, caller) for item in value]
        if _are_identical(items, value):
            return value
        return getattr(value, "_make", tuple)(items)  # It may be a named tuple.
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    key = options, _has_tangents.get(), caller.fixed
    versions = _rewritten.setdefault(value, {}).setdefault(key, [])
    for new, answers in versions:
        if all(caller.samples(x) == answer for x, answer in answers.items()):
            return new or value
    asked: dict[Var, Any] = {}
    noting = caller._replace(samples=lambda x: asked.setdefault(x, caller.samples(x)))
    new = _rewrite_jaxpr(value, options, noting)
    versions[:] = [*versions[-_MOST_VERSIONS:], _Version(new, asked)]
    if new is not None:  # It needs no second pass.
        _rewritten.setdefault(new, {})[key] = [_Version(None, {})]
    return new or value


def rewriting_calls(options: Options | None) -> contextlib.AbstractContextManager[None]:
    """A context, to be entered at once, that rewrites each primitive as it is bound.

    Without `options`, each primitive takes those that are in force at the time.
    """
    return intercepting(functools.partial(_bind_rewritten, options))


def run_piecewise(options: Options | None, thunk: Callable[[], Any]) -> Any:
    """Runs `thunk` without tracing it, and rewrites each jaxpr that it calls."""
    with rewriting_calls(options):
        return thunk()


def _rewrite_jaxpr(jaxpr: Any, options: Options, caller: Caller) -> Any | None:
    constants, bare = constants_of(jaxpr), getattr(jaxpr, "jaxpr", jaxpr)
    if bare is not jaxpr and not constants:  # Older JAX wraps one to attach those.
        inner = rewrite(bare, options, caller)
        return None if inner is bare else jaxpr.replace(jaxpr=inner)
    constants |= dict.fromkeys(caller.fixed)

    @functools.cache
    def samples() -> Samples:
        return Samples(Graph(bare.eqns, bare.outvars, options, constants, caller))

    def passed(equation: JaxprEqn, x: Var) -> Any:
        """An eager call has new constants each time, and would be compiled for each."""
        return None if caller.is_eager else samples().passed(equation, x)

    def caller_of(equation: JaxprEqn) -> Caller:
        fixed = _fixed_inputs(equation, constants)
        return Caller(fixed, functools.partial(passed, equation), caller.depth + 1)

    equations = [_rewrite_parameters(x, options, caller_of(x)) for x in bare.eqns]
    equations = optimise(
        equations, bare.outvars, options, constants, caller, _has_tangents.get()
    )
    if _are_identical(equations, bare.eqns):
        return None
    return _compat.with_equations(jaxpr, equations)


def _rewrite_parameters(
    equation: JaxprEqn, options: Options, caller: Caller
) -> JaxprEqn:
    if _compat.is_compiled_apart(equation):
        return equation
    params = {
        name: _parameter(name, x, options, caller)
        for name, x in equation.params.items()
    }
    if _are_identical(params.values(), equation.params.values()):
        return equation
    rewritten: JaxprEqn = equation.replace(params=params)
    return rewritten


def _fixed_inputs(equation: JaxprEqn, constants: Collection[Var]) -> frozenset[Var]:
    """JAX makes inputs of the constants of a `scan`'s body. No tangent reaches them."""
    if equation.primitive is not primitives.scan_p:
        return frozenset()
    pairs = zip(equation.invars, equation.params["jaxpr"].jaxpr.invars, strict=True)
    given = frozenset(y for x, y in pairs if isinstance(x, Var) and x in constants)
    return given.difference(_compat.carried_variables(equation))


def _parameter(
    name: str, value: Any, options: Options, caller: Caller = UNKNOWN_CALLER
) -> Any:
    if name in _compat.RULE_TRACERS:
        return _called_by(
            lambda trace_rule: rewrite(trace_rule(), options), name, value
        )
    if name == _compat.BACKWARD_RULE and isinstance(value, WrappedFun):
        return called_by(functools.partial(_run_rule, options), value)
    if name == hijax.PARAMETER:
        return hijax.edited(value, functools.partial(_hijax_parameter, options))
    return rewrite(value, options, caller)


def _hijax_parameter(options: Options, name: str, value: Any) -> Any:
    if name in hijax.FUNCTIONS:
        runner = functools.partial(_run_rule, options)
    elif name == hijax.ACCUMULATING_RULE:  # Tracing it would leak what it adds.
        runner = functools.partial(run_piecewise, options)
    else:
        return rewrite(value, options)
    return jax.tree.map(functools.partial(_called_by, runner, name), value)


def _called_by(runner: Runner, name: str, function: Any) -> Any:
    """As `called_by`, for a parameter or a primitive whose name may show a JVP rule."""

    def with_tangents(thunk: Callable[[], Any]) -> Any:
        token = _has_tangents.set(True)
        try:
            return runner(thunk)
        finally:
            _has_tangents.reset(token)

    is_jvp = "jvp" in name or name in hijax.LINEARISED
    return called_by(with_tangents if is_jvp else runner, function)


def _run_rule(options: Options, rule: Callable[[], Any]) -> Any:
    if not _compat.is_staging():  # The rule may look at its values, as JAX allows.
        return run_piecewise(options, rule)
    call = capture(rule)
    return call.evaluate(rewrite(call.jaxpr, options))


def _bind_rewritten(
    fixed: Options | None,
    primitive: Primitive,
    args: Sequence[Any],
    params: dict[str, Any],
) -> Any:
    options = fixed or current_options()
    if primitive is primitives.dot_general_p:
        dot = rewrite(_jitted_dot(**params).trace(*args).jaxpr, options)
        return jax.core.eval_jaxpr(dot.jaxpr, dot.consts, *args)[0]
    if primitive in solving.ROUTINES:
        bind = functools.partial(primitive.bind, **params)
        return solving.with_our_solvers(bind, options)(*args)
    if _compat.compiles_apart(primitive):
        return primitive.bind(*args, **params)
    if "subfuns" in params:
        # Derivative rules may run later, when other options are in force.
        primal, *rules = params["subfuns"]
        runner = functools.partial(run_piecewise, options)
        functions = (
            called_by(functools.partial(run_piecewise, fixed), primal),
            *(_called_by(runner, primitive.name, rule) for rule in rules),
        )
        return primitive.bind(*args, **{**params, "subfuns": functions})
    params = {name: _parameter(name, x, options) for name, x in params.items()}
    return primitive.bind(*args, **params)


@functools.lru_cache(maxsize=1024)
def _jitted_dot(**params: Any) -> Any:
    """One dot, as a function whose jaxprs JAX remembers."""
    return jax.jit(functools.partial(primitives.dot_general_p.bind, **params))


def _are_identical(new: Collection[Any], old: Collection[Any]) -> bool:
    return len(new) == len(old) and all(map(operator.is_, new, old))
