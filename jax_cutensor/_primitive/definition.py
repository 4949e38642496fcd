"""The primitive's rules for `grad` and `vmap`, which relabel modes and use it again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.interpreters import xla as xla_interpreter
from jax.sharding import NamedSharding

from jax_cutensor import _compat, _dtypes, _precision
from jax_cutensor._algorithms import xla
from jax_cutensor._dtypes import DType
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair, Subscripts, Tensor, unused_mode
from jax_cutensor._spelling import Spelling, with_mode

contract_p = Primitive("cutensor_contract")


def contract_pair(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    subscripts: Subscripts,
    conjugate: tuple[bool, bool],
    dtype: DType,
    precision: _precision.Precision,
    options: Options,
    out_sharding: NamedSharding | None,
    spelling: Spelling | None = None,
    merged: int = 1,
) -> jax.Array:
    """Contracts two arrays to `dtype`, taking the real part if that is real.

    `merged` says how many of the program's own pairs this one stands for. Derivatives
    keep it for `explain`, and lowering drops it.
    """
    params: dict[str, Any] = {
        "subscripts": subscripts,
        "conjugate": conjugate,
        "dtype": dtype,
        "precision": precision,
        "spelling": spelling or Spelling.of_einsum(*subscripts),
    }
    if not _dtypes.is_supported(dtype):
        return xla.einsum(to_pair(lhs, rhs, **params), lhs, rhs, dtype, out_sharding)
    if _compat.has_pending_reduction(lhs, rhs, out_sharding):
        if options.route not in ("auto", "xla"):
            raise ValueError(
                f"route={options.route!r} cannot run {subscripts}: only XLA handles "
                "reduced and unreduced shardings. Use route='auto' or route='xla'."
            )
        return xla.contract(to_pair(lhs, rhs, **params), lhs, rhs, out_sharding)
    result: jax.Array = contract_p.bind(
        *_compat.vary_alike(lhs, rhs),
        **params,
        options=options,
        out_sharding=out_sharding,
        merged=merged,
    )
    return result


def contractions_saveable(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves the results of contractions.

    Use it in place of `jax.checkpoint_policies.dots_saveable`, which does not see
    `contract`. It saves the results of `contract`, `sparse.contract` and JAX's own
    products, if they are real. Complex ones are computed again in the backward pass,
    because JAX raises an error when a policy saves them. JAX calls the policy itself.

    Args:
      primitive: the operation that JAX asks about.
      *args: the abstract values of its operands.
      **params: its parameters.

    Returns:
      Whether to save that operation's result for the backward pass.

    Example:
      >>> def layer(x):
      ...     return jnp.sum(contract("ij,jk->ik", x, x) ** 2)
      >>> layer = jax.checkpoint(layer, policy=contractions_saveable)
      >>> jax.jit(jax.grad(layer))(jnp.ones((2, 2))).tolist()
      [[16.0, 16.0], [16.0, 16.0]]
    """
    dots_saveable = jax.checkpoint_policies.dots_saveable
    if primitive.name.startswith("cutensor_"):  # The block-sparse one too.
        dtypes = [params["dtype"]]
    elif dots_saveable(primitive, *args, **params):
        dtypes = [params.get("preferred_element_type"), *(x.dtype for x in args)]
    else:
        return False
    return not any(
        _dtypes.is_complex(np.dtype(dtype)) for dtype in dtypes if dtype is not None
    )


def to_pair(
    lhs: Any,
    rhs: Any,
    *,
    subscripts: Subscripts,
    conjugate: tuple[bool, bool],
    dtype: DType,
    precision: _precision.Precision,
    spelling: Spelling | None = None,
) -> Pair:
    """Describes one use of the primitive, given arrays or their abstract values."""
    modes, shape = subscripts.lhs + subscripts.rhs, lhs.shape + rhs.shape
    out_shape = tuple(shape[modes.index(mode)] for mode in subscripts.out)
    preset = None
    if _dtypes.is_supported(dtype):
        preset = _precision.complex_preset(precision, lhs.dtype, rhs.dtype, dtype)
        precision = _precision.for_types(precision, lhs.dtype, rhs.dtype, dtype)
    return Pair(
        Tensor(
            subscripts.lhs,
            lhs.shape,
            lhs.dtype,
            conjugate[0] and _dtypes.is_complex(lhs.dtype),
        ),
        Tensor(
            subscripts.rhs,
            rhs.shape,
            rhs.dtype,
            conjugate[1] and _dtypes.is_complex(rhs.dtype),
        ),
        Tensor(subscripts.out, out_shape, dtype),
        precision,
        preset,
        spelling,
    )


def abstract_eval(
    lhs: Any,
    rhs: Any,
    *,
    options: Options,
    out_sharding: Any,
    merged: int,
    **params: Any,
) -> Any:
    pair = to_pair(lhs, rhs, **params)
    weak_type = lhs.weak_type and rhs.weak_type
    if out_sharding is None and _compat.are_placed_alike(lhs, rhs):
        return lhs.update(
            shape=pair.out.shape,
            dtype=pair.out.dtype,
            weak_type=weak_type,
            sharding=lhs.sharding.update(spec=jax.P()),
        )
    # Tracing the dot is slow, but inherits its rules for sharding and for varying axes.
    dot = functools.partial(xla.contract, pair, out_sharding=out_sharding)
    (out,) = jax.make_jaxpr(dot)(lhs, rhs).out_avals
    return out.update(weak_type=weak_type)


def transpose_lhs(
    cotangent: jax.Array,
    lhs: Any,
    rhs: jax.Array,
    *,
    subscripts: Subscripts,
    conjugate: tuple[bool, bool],
    dtype: DType,
    spelling: Spelling,
    out_sharding: NamedSharding | None,
    **params: Any,
) -> jax.Array:
    # JAX transposes without conjugating, so only the operand's own flag does that:
    # the transpose of x -> conj(x) y is c -> conj(c y), which is conj(c) conj(y).
    out = _compat.cotangent_type(lhs)
    # An operand that was made outside the mesh has none, and counts as replicated.
    mesh = jax.typeof(cotangent).sharding.mesh
    product = contract_pair(
        cotangent,
        rhs,
        subscripts=Subscripts(subscripts.out, subscripts.rhs, subscripts.lhs),
        conjugate=(conjugate[0], conjugate[0] != conjugate[1]),
        dtype=out.dtype,
        spelling=spelling.transposed(conjugate[0]),
        out_sharding=NamedSharding(mesh, out.sharding.spec)
        if mesh.explicit_axes
        else None,
        **params,
    )
    # A dot casts its cotangent back to another dtype, and that restores a weak type.
    if out.weak_type and out.dtype != dtype:
        return _compat.convert(product, out.dtype, weak_type=True)
    return product


def transpose_rhs(
    cotangent: jax.Array,
    lhs: jax.Array,
    rhs: Any,
    *,
    subscripts: Subscripts,
    conjugate: tuple[bool, bool],
    spelling: Spelling,
    **params: Any,
) -> jax.Array:
    return transpose_lhs(
        cotangent,
        rhs,
        lhs,
        subscripts=Subscripts(subscripts.rhs, subscripts.lhs, subscripts.out),
        conjugate=conjugate[::-1],
        spelling=spelling.mirrored(),
        **params,
    )


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int]:
    return contract_pair(*operands, **batched_params(operands, axes, **params)), 0


def batched_params(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    subscripts: Subscripts,
    spelling: Spelling,
    out_sharding: NamedSharding | None,
    **params: Any,
) -> dict[str, Any]:
    """The parameters under `vmap`. The mapped axis becomes a mode, so nothing moves."""
    mode = unused_mode(*subscripts)
    lhs, rhs = map(with_mode, subscripts[:2], (mode, mode), axes)
    if out_sharding is not None:
        mesh_axes = [
            jax.typeof(operand).sharding.spec.partitions[axis]
            for operand, axis in zip(operands, axes, strict=True)
            if axis is not None
        ]
        spec = out_sharding.spec
        out_sharding = out_sharding.update(
            spec=spec.update(partitions=(mesh_axes[0], *spec.partitions))
        )
    return {
        "subscripts": Subscripts(lhs, rhs, mode + subscripts.out),
        "spelling": spelling.batched(mode, axes),
        "out_sharding": out_sharding,
        **params,
    }


contract_p.def_impl(functools.partial(xla_interpreter.apply_primitive, contract_p))
contract_p.def_abstract_eval(abstract_eval)
ad.defbilinear(contract_p, transpose_lhs, transpose_rhs)
batching.primitive_batchers[contract_p] = _batch
