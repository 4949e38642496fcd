"""Reads the pairs of a jaxpr, and traces others to stand in their place."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding
from opt_einsum import get_symbol

from jax_cutensor import _compat, _cost, _dtypes, _precision
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._primitive.definition import contract_p, contract_pair, to_pair
from jax_cutensor._program.equations import types

# A tensor is small beside one that has this many times its entries.
SMALLNESS = 16
# Estimates are rough, so a change must promise at most this share of the time.
_MOST_TIME = 0.85


def is_whole(equation: JaxprEqn) -> bool:
    """Whether an equation's arrays have known sizes, and are not sharded.

    An array's type does not show how an Auto axis divides it, so any such axis counts.
    """
    return not _compat.is_compiled_apart(equation) and all(
        isinstance(each, jax.core.ShapedArray)
        and all(isinstance(extent, int) and extent > 0 for extent in each.shape)
        and not any(each.sharding.spec.partitions)
        and all(each.sharding.mesh.shape[a] == 1 for a in each.sharding.mesh.auto_axes)
        and not (each.sharding.spec.reduced or each.sharding.spec.unreduced)
        and each.memory_space == jax.memory.Space.Device
        for each in types(equation)
    )


def is_whole_pair(equation: JaxprEqn) -> bool:
    """Whether the equation is a pair that may be given other modes."""
    if equation.primitive is not contract_p:
        return False
    result: Any = equation.outvars[0].aval
    return is_whole(equation) and not result.weak_type


def sizes(equation: JaxprEqn) -> list[int]:
    """The entries of each operand, and of the result."""
    return [each.size for each in types(equation)]


def can_regroup(equation: JaxprEqn) -> bool:
    """Whether the equation is a pair that only multiplies, and so is associative.

    One that narrows its result, or takes its real part, does more. In 16 bits, a
    product of operators would too easily overflow.
    """
    if not is_whole_pair(equation):
        return False
    lhs, rhs, out = (each.dtype for each in types(equation))
    natural = _dtypes.at_width(_dtypes.common_width(lhs, rhs, out), lhs, rhs)
    is_served = pair_of(equation).precision in _precision.SERVED
    return is_served and out == natural and out not in _dtypes.HALVES


def settings(pair: JaxprEqn) -> tuple[Any, ...]:
    """What all the pairs that are merged must share."""
    params = pair.params
    return _dtypes.real_part(params["dtype"]), params["precision"], params["options"]


def pair_of(equation: JaxprEqn) -> Pair:
    names = ("subscripts", "conjugate", "dtype", "precision")
    params = {name: equation.params[name] for name in names}
    return to_pair(*(x.aval for x in equation.invars[:2]), **params)


def new_pair(lhs: Tensor, rhs: Tensor, out: str, like: Pair) -> Pair:
    """The pair of two other tensors, at the width and the precision of `like`."""
    extents = lhs.extents | rhs.extents
    dtype = _dtypes.at_width(like.out.dtype, lhs.dtype, rhs.dtype)
    return Pair(
        lhs,
        rhs,
        Tensor(out, tuple(map(extents.__getitem__, out)), dtype),
        like.precision,
    )


def is_worthwhile(ms: float, pairs: Sequence[JaxprEqn], hardware: Hardware) -> bool:
    """Whether a replacement that should take `ms` is clearly faster than the pairs."""
    before_ms = sum(_cost.pair_ms(pair_of(pair), hardware) for pair in pairs)
    return ms < _MOST_TIME * before_ms


def retraced(
    like: JaxprEqn,
    pair: Pair,
    lhs: jax.Array,
    rhs: jax.Array,
    merged: int | None = None,
) -> jax.Array:
    """Traces `pair` with the precision and the options of an equation.

    It stands for `merged` of the program's pairs, or else for as many as `like` does.
    """
    given = like.params["out_sharding"]
    left, right = (t.conjugate and t.is_complex for t in (pair.lhs, pair.rhs))
    # A long chain's modes would otherwise reach messages as unprintable characters.
    modes = dict.fromkeys(pair.lhs.modes + pair.rhs.modes)
    names = {ord(mode): get_symbol(place) for place, mode in enumerate(modes)}
    return contract_pair(
        lax.reshape(lhs, pair.lhs.shape),
        lax.reshape(rhs, pair.rhs.shape),
        subscripts=pair.subscripts.renamed(),
        conjugate=(left, right),
        dtype=pair.out.dtype,
        precision=like.params["precision"],
        options=like.params["options"],
        out_sharding=given and NamedSharding(given.mesh, jax.P()),
        spelling=pair.spelling and pair.spelling.translated(names),
        merged=like.params["merged"] if merged is None else merged,
    )
