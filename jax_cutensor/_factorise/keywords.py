"""Checks the keywords that say how a factorisation is truncated and returned."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor._factorise.truncation import Truncation

_NAMED_POWERS = {"left": (1.0, 0.0), "right": (0.0, 1.0), "both": (0.5, 0.5)}


def read_rank(rank: Any) -> int | None:
    if rank is None:
        return None
    if isinstance(rank, jax.core.Tracer):
        raise TypeError(
            "rank sets a shape, so it cannot be traced. Make it a static argument of "
            "jit, or use cutoff."
        )
    is_integer = np.ndim(rank) == 0 and np.asarray(rank).dtype.kind in "iu"
    if not is_integer:
        raise TypeError(f"rank must be an integer or None, but is {rank!r}.")
    count = operator.index(rank)
    if count < 1:
        raise ValueError(f"rank must be at least 1, but is {rank}.")
    return count


def read_truncation(
    cutoff: Any, max_discarded: Any, multiplet_tolerance: Any
) -> Truncation:
    return Truncation(
        _read_share("cutoff", cutoff, "the largest value"),
        _read_share(
            "max_discarded", max_discarded, "the sum of all the values' squares"
        ),
        _read_share(
            "multiplet_tolerance", multiplet_tolerance, "the values at the cut"
        ),
    )


def _read_share(name: str, share: Any, whole: str) -> Any:
    if share is None:
        return None
    if not (isinstance(share, float) or _is_real_number(share)):
        raise TypeError(f"{name} must be a real number or None, but is {share!r}.")
    if isinstance(share, jax.core.Tracer):
        return share
    if not 0 <= float(share) <= 1:
        raise ValueError(
            f"{name} is relative to {whole}, so it must be from 0 to 1, but is {share}."
        )
    return float(share)


def read_absorb(absorb: Any) -> tuple[float, float] | None:
    """The power of the singular values that each factor takes."""
    if absorb is None:
        return None
    choices = (
        f"absorb must be 'left', 'right', 'both' or two powers, but is {absorb!r}."
    )
    if isinstance(absorb, str):
        if absorb.strip().lower() not in _NAMED_POWERS:
            raise ValueError(choices)
        return _NAMED_POWERS[absorb.strip().lower()]
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(absorb)):
        raise TypeError("absorb cannot be traced. Make it a static argument of jit.")
    powers = np.asarray(absorb, object)
    if powers.shape != (2,) or not all(map(_is_real_number, powers)):
        raise TypeError(choices)
    left, right = map(float, powers)
    if not np.isfinite([left, right]).all():
        raise ValueError(f"absorb's powers must be finite, but are {absorb}.")
    return left, right


def read_function(function: Any) -> Any:
    if not callable(function):
        raise TypeError(
            "funm's last argument must be a function of one number, such as jnp.exp, "
            f"but is a {type(function).__name__}."
        )
    return function


def _is_real_number(value: Any) -> bool:
    array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    kinds = ("integral", "real floating")
    is_real = array.dtype.kind not in "OSU" and jnp.isdtype(array.dtype, kinds)
    return bool(is_real and not array.ndim)


def read_flag(return_discarded: Any) -> bool:
    if not isinstance(return_discarded, bool | np.bool_):
        raise TypeError(
            f"return_discarded must be a bool, but is {return_discarded!r}."
        )
    return bool(return_discarded)
