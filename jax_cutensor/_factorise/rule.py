"""Gives a function of one matrix a derivative rule that JAX cannot lose.

`jax.custom_jvp` would not do. Differentiating a `scan` in reverse replaces such a
function by its body, and a second derivative would then go through the solver itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from jax_cutensor import _meshes

_Result = TypeVar("_Result")

# A rule takes the matrix, its change and any settings. It returns the results and the
# changes of the first few of them. The other results are treated as constants.
Rule = Callable[..., tuple[Any, Any]]

# Its `jaxpr` is the function's body, which `accelerate` and `explain` can read.
_call_p = Primitive("factorisation")
_call_p.multiple_results = True


def call(
    function: Callable[..., _Result], rule: Rule, matrix: Array, *settings: Any
) -> _Result:
    """`function(matrix, *settings)`, whose derivative is `rule`.

    Neither may capture a tracer, so other arrays that they need travel as `settings`.
    Those are pytrees, and are not differentiated.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(matrix, *settings)
    arrays, tree = jax.tree.flatten(lax.stop_gradient(settings))

    def flat_rule(matrix: Array, change: Array, *arrays: Array) -> tuple[Any, Any]:
        return rule(matrix, change, *jax.tree.unflatten(tree, arrays))

    leaves = _call_p.bind(matrix, *arrays, jaxpr=jaxpr, rule=flat_rule)
    result: _Result = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    return result


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, jaxpr: Any, rule: Rule
) -> tuple[list[Any], list[Any]]:
    matrix, *settings = primals
    with jax.numpy_rank_promotion("allow"):
        results, changes = map(jax.tree.leaves, rule(matrix, tangents[0], *settings))
    constants = results[len(changes) :]
    return results, changes + [
        ad.Zero(jax.typeof(x).to_tangent_aval()) for x in constants
    ]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Any, rule: Rule
) -> tuple[list[Array], list[int]]:
    (stack, *settings), axis = operands, axes[0]
    # JAX cannot lower the QR of a batch that an Explicit mesh axis divides.
    whole = stack if axis is None else _meshes.replicated(stack)
    function = jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes))
    results = call(function, jax.vmap(rule, (axis, *axes)), whole, *settings)
    if whole is not stack:
        sharding = jax.typeof(stack).sharding
        along_batch = sharding.update(spec=jax.P(sharding.spec[axis]))
        results = jax.reshard(results, along_batch)
    return results, [0] * len(results)


def _run(*operands: Array, jaxpr: Any, rule: Rule) -> Any:
    return jaxpr_as_fun(jaxpr)(*operands)


_call_p.def_impl(functools.partial(xla.apply_primitive, _call_p))
_call_p.def_abstract_eval(lambda *operands, jaxpr, rule: jaxpr.out_avals)
ad.primitive_jvps[_call_p] = _jvp
batching.primitive_batchers[_call_p] = _batch
mlir.register_lowering(_call_p, mlir.lower_fun(_run))
