"""Reduces JAX's many spellings of `precision=` to one."""

from typing import Any, TypeAlias

import jax
from jax import lax

from jax_cutensor import _dtypes
from jax_cutensor._dtypes import DType

# One of `_LEVELS`, the name of a `lax.DotAlgorithmPreset`, or a `lax.DotAlgorithm`.
Precision: TypeAlias = str | lax.DotAlgorithm

_LEVELS = ("default", "high", "highest")
# The precisions that every route can run, once `for_types` has simplified them.
SERVED = (*_LEVELS, "TF32_TF32_F32_X3")


def tidy(precision: Any) -> Any:
    """Gives names the case that JAX expects, and makes a pair of them hashable."""
    if isinstance(precision, tuple | list):
        return tuple(map(tidy, precision))
    if not isinstance(precision, str):
        return precision
    name = precision.strip().upper()
    is_preset = name != "DEFAULT" and name in lax.DotAlgorithmPreset.__members__
    return name if is_preset else name.lower()


def parse(precision: lax.PrecisionLike) -> Precision:
    """Validates `precision`. For `None`, it reads `jax.default_matmul_precision`."""
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    if isinstance(precision, lax.DotAlgorithm) or precision in _LEVELS:
        return precision
    name = tidy(precision)
    if isinstance(name, lax.DotAlgorithmPreset):
        name = name.name
    if isinstance(name, str) and name in lax.DotAlgorithmPreset.__members__:
        return "default" if name == "DEFAULT" else name
    levels = name if isinstance(name, tuple) and len(name) == 2 else [name]
    try:
        names = [lax.Precision(level).name.lower() for level in levels]
    except (ValueError, TypeError):
        raise ValueError(
            f"precision must be None, one of {_LEVELS}, a lax.Precision or a pair of "
            "them, a lax.DotAlgorithmPreset or a lax.DotAlgorithm, but is "
            f"{precision!r}."
        ) from None
    return max(names, key=_LEVELS.index)


def for_types(precision: Precision, lhs: DType, rhs: DType, out: DType) -> Precision:
    """Replaces a dot algorithm by one of `_LEVELS`, if that is as accurate here."""
    width = _dtypes.operand_width(lhs, rhs, out)
    if precision in _LEVELS:
        return precision
    if width == _dtypes.FLOAT64 or precision == "F32_F32_F32":
        return "highest"
    native = {"float16": "F16_F16_F32", "bfloat16": "BF16_BF16_F32"}
    # TF32 holds any 16-bit number exactly.
    if precision in ("TF32_TF32_F32", native.get(width.name)):
        return "high"
    if _dtypes.is_complex(lhs) or _dtypes.is_complex(rhs):
        # XLA's algorithms would discard the imaginary parts.
        if "64" in str(precision):
            raise ValueError(
                f"precision={precision} cannot be applied to complex64. Use "
                "preferred_element_type=complex128 for 64-bit arithmetic."
            )
        return "highest"
    return precision


def complex_preset(
    precision: Precision, lhs: DType, rhs: DType, out: DType
) -> str | None:
    """The preset that `for_types` gives up because an operand is complex, if any."""
    reals = [_dtypes.real_part(dtype) for dtype in (lhs, rhs, out)]
    if isinstance(precision, str) and precision not in _LEVELS:
        is_kept_for_reals = for_types(precision, *reals) == precision
        if is_kept_for_reals and for_types(precision, lhs, rhs, out) != precision:
            return precision
    return None
