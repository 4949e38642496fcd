"""The primitive for a block-sparse pair, and its rules. Each binds it again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cutensor import _compat, _meshes
from jax_cutensor._dtypes import DType
from jax_cutensor._pair import unused_mode
from jax_cutensor.sparse import _algorithms
from jax_cutensor.sparse._blocks import buffers
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair
from jax_cutensor.sparse._primitives import running

Terms = tuple[Term, Term, Term]  # Of the operands and the result.

sparse_contract_p = Primitive("cutensor_sparse_contract")


def contract_pair(lhs: Any, rhs: Any, **params: Any) -> Any:
    """Contracts buffers into the blocks of `terms[2]`, and drops any others.

    The result is a buffer of that `length`. A real `dtype` takes the real part.
    """
    if buffers.are_plain(lhs, rhs):
        return _run(lhs, rhs, **params)
    return sparse_contract_p.bind(*_compat.vary_alike(lhs, rhs), **params)


def _run(lhs: Any, rhs: Any, **params: Any) -> Any:
    dtypes = lhs.dtype, rhs.dtype, params["dtype"]
    arguments = params["terms"], dtypes, params["precision"]
    if runner := running.without_compiling(
        SparsePair.of, arguments, _algorithms.FOR_PAIRS, params["options"], lhs, rhs
    ):
        return runner(lhs, rhs, params["length"])
    return running.compiled(sparse_contract_p, lhs, rhs, **params)


def lower(
    ctx: mlir.LoweringRuleContext, *operands: Any, is_cuda: bool, **params: Any
) -> Any:
    emit = running.emitter(ctx, problem_of, _algorithms.FOR_PAIRS, params, is_cuda)

    def contract(*arrays: jax.Array) -> Any:
        sizes = (term.structure.size for term in params["terms"])
        return buffers.resized(
            emit(*map(buffers.resized, arrays, sizes)), params["length"]
        )

    return mlir.lower_fun(contract, multiple_results=False)(ctx, *operands)


def problem_of(avals: Sequence[Any], params: dict[str, Any]) -> SparsePair:
    dtypes = avals[0].dtype, avals[1].dtype, params["dtype"]
    return SparsePair.of(params["terms"], dtypes, params["precision"])


def _abstract_eval(lhs: Any, rhs: Any, *, length: int, dtype: DType, **_: Any) -> Any:
    on_mesh = rhs if lhs.sharding.mesh.empty else lhs
    return on_mesh.update(shape=(length,), dtype=dtype, weak_type=False)


def _transpose_lhs(
    cotangent: jax.Array, lhs: Any, rhs: jax.Array, *, terms: Terms, **params: Any
) -> jax.Array:
    params |= {"dtype": _compat.cotangent_type(lhs).dtype, "length": lhs.aval.size}
    return buffers.as_jax(contract_pair(cotangent, rhs, terms=terms[::-1], **params))


def _transpose_rhs(
    cotangent: jax.Array, lhs: jax.Array, rhs: Any, *, terms: Terms, **params: Any
) -> jax.Array:
    swapped = terms[1], terms[0], terms[2]
    return _transpose_lhs(cotangent, rhs, lhs, terms=swapped, **params)


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    terms: Terms,
    length: int,
    **params: Any,
) -> tuple[jax.Array, int]:
    """The rule for `vmap`. The batch becomes a first mode, in sections of size 1."""
    mapped = list(zip(operands, axes, strict=True))
    count = next(x.shape[axis] for x, axis in mapped if axis is not None)
    if not isinstance(count, int):
        raise ValueError(
            f"sparse.contract cannot be mapped over a symbolic {count}. Give vmap a "
            "batch of a concrete size."
        )
    mode = unused_mode(*(term.modes for term in terms))
    stacked = tuple(
        term
        if axis is None
        else Term(
            mode + term.modes, term.structure.stacked(count), term.negated * count
        )
        for term, axis in zip(terms, [*axes, 0], strict=True)
    )
    flat = (
        x
        if axis is None
        else _meshes.replicated(jnp.moveaxis(x, axis, 0))[
            :, : term.structure.size
        ].ravel()
        for (x, axis), term in zip(mapped, terms, strict=False)
    )
    size = terms[2].structure.size
    out = contract_pair(*flat, terms=stacked, length=count * size, **params)
    return jax.vmap(lambda x: buffers.resized(x, length))(out.reshape(count, size)), 0


sparse_contract_p.def_impl(lambda *xs, **params: buffers.as_jax(_run(*xs, **params)))
sparse_contract_p.def_abstract_eval(_abstract_eval)
ad.defbilinear(sparse_contract_p, _transpose_lhs, _transpose_rhs)
batching.primitive_batchers[sparse_contract_p] = _batch
mlir.register_lowering(sparse_contract_p, functools.partial(lower, is_cuda=False))
mlir.register_lowering(
    sparse_contract_p, functools.partial(lower, is_cuda=True), "cuda"
)
