"""Lowers the block-sparse primitive: chooses its route, and emits that."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from jax_cutensor import _compat
from jax_cutensor._dtypes import DType
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._precision import Precision
from jax_cutensor._routes import RefusedError, xla
from jax_cutensor._selection import choice
from jax_cutensor.sparse import _cutensor, _grouped, _sectors
from jax_cutensor.sparse._primitive import Terms, sparse_contract_p

_logger = logging.getLogger("jax_cutensor")


def register() -> None:
    mlir.register_lowering(sparse_contract_p, functools.partial(lower, is_cuda=False))
    mlir.register_lowering(
        sparse_contract_p, functools.partial(lower, is_cuda=True), "cuda"
    )


def lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    is_cuda: bool,
    terms: Terms,
    dtype: DType,
    precision: Precision,
    options: Options,
) -> Any:
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    lhs, rhs, out = (
        Tensor(term.modes, term.structure.shape, aval.dtype)
        for term, aval in zip(terms, avals, strict=True)
    )
    pair = Pair(lhs, rhs, out, precision)

    target = choice.Target.of_program(is_cuda, _compat.is_exporting(ctx))
    emit = _choose(pair, terms, options, target)
    return mlir.lower_fun(emit, multiple_results=False)(ctx, *operands)


def _choose(
    pair: Pair, terms: Terms, options: Options, target: choice.Target
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def in_groups(*arrays: jax.Array) -> jax.Array:
        product = _grouped.contract(terms[:2], terms[2], arrays, pair.precision)
        return xla.cast_result(pair, product)

    if not all(term.structure.size for term in terms):
        return in_groups
    if options.route in ("auto", "xla"):
        if joined := _sectors.plan(pair, terms, options.workspace_limit):
            _logger.info(
                "Block-sparse %s is %d matrix products", pair, len(joined.sectors)
            )
            return joined.emit
        if options.route == "xla":
            return in_groups
    try:
        if options.route == "kernel":
            raise RefusedError("the kernels take no block-sparse tensors")
        target.require_usable(options)
        planned = _cutensor.plan(pair, terms, options, target.gpu)
    except RefusedError as refusal:
        choice.require_auto(options, refusal)
        _logger.info("Block-sparse %s runs in plain JAX: %s", pair, refusal)
        return in_groups
    target.load_cutensor()
    return planned.emit
