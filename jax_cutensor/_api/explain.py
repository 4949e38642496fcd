"""`explain`: the report on one contraction, or on a whole function."""

from collections.abc import Callable
from typing import Any, Unpack, overload

from jax_cutensor._api import arguments
from jax_cutensor._api.accelerate import accelerate
from jax_cutensor._api.contract import Keywords, contract
from jax_cutensor._explain import block_sparse, contraction, program
from jax_cutensor._explain.contraction_report import Explanation
from jax_cutensor._explain.program_report import ProgramExplanation


@overload
def explain(
    fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> ProgramExplanation: ...


@overload
def explain(
    subscripts: object,
    /,
    *operands: Any,
    strip_exponent: bool = False,
    **keywords: Unpack[Keywords],
) -> Explanation: ...


def explain(
    subject: Any, /, *args: Any, **kwargs: Any
) -> Explanation | ProgramExplanation:
    """Says how a contraction would run, or what `accelerate` would gain on a function.

    `explain(subscripts, *operands, ...)` lists the steps of a contraction, each with
    its cost, its route (cuTENSOR, our kernels or XLA) and the reason for that route.
    On a GPU it takes the timings that `contract` would take to choose, and caches them.

    `explain(fn, *args, **kwargs)` traces `fn(*args, **kwargs)`, and estimates its time
    as plain JAX and accelerated. It runs and measures nothing. The estimates are for
    the local GPU, or for an H200 if there is none. For `grad(f)`, they are those of the
    faster of `grad(accelerate(f))` and `accelerate(grad(f))`, and `caveats` says which.

    In both forms, a `jax.ShapeDtypeStruct` may stand for an array.

    Args:
      subject: a function, or the first argument of `contract` or `sparse.contract`.
      *args: the function's arguments, or the contraction's operands. A function's
        arrays are traced, also within pytrees, and other values reach it as they are.
      **kwargs: the function's keywords, or those of `contract` or `sparse.contract`.

    Returns:
      A frozen report that prints as a table. For a contraction, it has `steps`,
      `flops`, `largest_intermediate_bytes`, `slices` and `unsliced_flops`. For a
      function, it has `verdict`, `plain_ms`, `accelerated_ms`, `speedup`, `pairs`,
      `factorisations`, `parts`, `bound`, `device` and `caveats`. `help(report)`
      describes them.

    Raises:
      ValueError: if a shape is symbolic, the function returns no array, or a route that
        `options` asked for cannot run a pair.
      TypeError: for the reasons that `contract` has.

    Example:
      >>> a = jax.ShapeDtypeStruct((8, 8), "float32")
      >>> report = explain("ij,jk,kl->il", a, a, a)
      >>> len(report.steps), report.flops, report.steps[0].route
      (2, 2048, 'xla')

      Such small matrices gain nothing from `accelerate`:

      >>> "no clear gain" in explain(lambda x: x @ x, a).verdict
      True
    """
    if callable(subject):
        return program.explain(subject, args, kwargs, accelerate)
    if arguments.are_sparse((subject, *args), kwargs):
        return block_sparse.explain((subject, *args), **kwargs)
    defaults = contract.__kwdefaults__ or {}
    if others := [name for name in kwargs if name not in defaults]:
        raise TypeError(f"explain() got an unexpected keyword argument {others[0]!r}")
    return contraction.explain(*arguments.read((subject, *args), **defaults | kwargs))
