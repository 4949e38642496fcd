"""The primitive that carries out some moves, and its rules. Each binds it again."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cutensor import _dtypes, _meshes
from jax_cutensor._dtypes import DType
from jax_cutensor._options import Options, current_options
from jax_cutensor.sparse import _algorithms
from jax_cutensor.sparse._algorithms import indexed
from jax_cutensor.sparse._blocks import buffers
from jax_cutensor.sparse._blocks.moves import Moves
from jax_cutensor.sparse._blocks.problems import Move
from jax_cutensor.sparse._primitives import running

move_p = Primitive("cutensor_sparse_move")


def moved(source: Any, moves: Moves, length: int) -> Any:
    """A buffer of that length, which is zero wherever no piece goes."""
    run = _run if buffers.are_plain(source) else move_p.bind
    whole = source if run is _run else _meshes.replicated(source)
    return run(whole, moves=moves, length=length, options=_for_moves(current_options()))


@functools.cache
def _for_moves(options: Options) -> Options:
    """The routes that need a GPU name only what runs contractions."""
    return dataclasses.replace(
        options, route="xla" if options.route == "xla" else "auto"
    )


@functools.cache
def _one(dtype: DType, device: jax.Device | None = None) -> Any:
    """A table moves a piece by multiplying it by this."""
    one = np.ones(1, _dtypes.real_part(dtype))
    if device is None or device.platform == "cpu":
        return one
    with jax.default_device(device):
        return jax.device_put(one)


def _run(source: Any, *, moves: Moves, length: int, options: Options) -> Any:
    arguments = moves, source.dtype, (len(source), length)
    if runner := running.without_compiling(
        Move, arguments, _algorithms.FOR_MOVES, options, source
    ):
        return runner(source, _one(source.dtype, buffers.device_of(source)), length)
    return running.compiled(move_p, source, moves=moves, length=length, options=options)


def _impl(source: jax.Array, *, length: int, **params: Any) -> jax.Array:
    """An eager derivative has arrays of any length, which must not compile either."""
    padded = buffers.resized(source, buffers.length_for(len(source), source))
    result = _run(padded, length=buffers.length_for(length, source), **params)
    return buffers.as_jax(buffers.resized(result, length))


def lower(
    ctx: mlir.LoweringRuleContext, source: Any, *, is_cuda: bool, **params: Any
) -> Any:
    emit = running.emitter(ctx, _problem, _algorithms.FOR_MOVES, params, is_cuda)
    return mlir.lower_fun(lambda x: emit(x, _one(x.dtype)), multiple_results=False)(
        ctx, source
    )


def _problem(avals: Sequence[Any], params: dict[str, Any]) -> Move:
    return Move(params["moves"], avals[0].dtype, (avals[0].size, params["length"]))


def _abstract_eval(source: Any, *, length: int, **_: Any) -> Any:
    return source.update(shape=(length,), weak_type=False)


def _transpose(
    cotangent: Any, source: Any, *, moves: Moves, length: int, options: Options
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    length = source.aval.size
    return [
        move_p.bind(cotangent, moves=moves.transposed, length=length, options=options)
    ]


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int],
    *,
    moves: Moves,
    length: int,
    options: Options,
) -> tuple[jax.Array, int]:
    stack = jnp.moveaxis(operands[0], axes[0], 0)
    count, size = stack.shape
    if not isinstance(count, int) or any(jax.typeof(stack).sharding.spec):
        # A table cannot hold a symbolic batch, nor keep one divided among devices.
        with _meshes.on_their_mesh(stack):
            return jax.vmap(lambda x: indexed.moved(x, moves, length))(stack), 0
    stacked = moves.stacked(count, size, length)
    out = move_p.bind(
        stack.ravel(), moves=stacked, length=count * length, options=options
    )
    return out.reshape(count, length), 0


move_p.def_impl(_impl)
move_p.def_abstract_eval(_abstract_eval)
ad.deflinear2(move_p, _transpose)
batching.primitive_batchers[move_p] = _batch
mlir.register_lowering(move_p, functools.partial(lower, is_cuda=False))
mlir.register_lowering(move_p, functools.partial(lower, is_cuda=True), "cuda")
