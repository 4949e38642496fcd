"""What NumPy gives for a case in 64 bits, and how far rounding may stray from it."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from tests.helpers import FLOATS, widen

# The relative error of an operand as a GPU multiplies it, which may truncate.
_TF32 = 2.0**-10
_MULTIPLIER_ERRORS = {"highest": 0, "F32_F32_F32": 0, "TF32_TF32_F32_X3": 2.0**-20}
_DEVIATIONS = 10  # A sum of terms with independent signs stays within this many.


class Expected(NamedTuple):
    name: str
    dtype: np.dtype
    value: np.ndarray
    tolerance: np.ndarray | int


def expectations(case, operands, cotangent, *, has_tf32):
    """For the result, and then each cotangent. Non-finite inputs count as zeros."""
    *terms, output = case.terms
    if case.dtype.name not in FLOATS:
        wide = (x.astype(np.int64) for x in operands)
        value = np.asarray(np.einsum(f"{','.join(terms)}->{output}", *wide))
        yield Expected("the result", case.dtype, value.astype(case.dtype), 0)
        return

    factors = []
    for term, x, conjugate in zip(terms, operands, case.conjugate, strict=True):
        x = np.where(np.isfinite(x), widen(x), 0)
        factors.append((term, x.conj() if conjugate else x))
    value, tolerance = _sum(case, factors, output, case.dtype, has_tf32)
    yield Expected("the result", case.dtype, value, tolerance)

    for index in case.differentiated:
        term, operand = terms[index], operands[index]
        others = [(output, widen(cotangent)), *factors[:index], *factors[index + 1 :]]
        sizes = dict(zip(term, operand.shape, strict=True))
        elsewhere = "".join(modes for modes, _ in others)
        kept = "".join(m for m, size in sizes.items() if size != 1 and m in elsewhere)
        value, tolerance = (
            _spread(x, kept, term, operand.shape)
            for x in _sum(case, others, kept, operand.dtype, has_tf32)
        )
        value = value.conj() if case.conjugate[index] else value
        value = value if np.iscomplexobj(operand) else value.real
        yield Expected(f"cotangent {index}", operand.dtype, value, tolerance)


def _spread(x, modes, term, shape):
    """Repeats `x` along the modes that it lacks, and puts it on `term`'s diagonals."""
    distinct = "".join(dict.fromkeys(term))
    missing = [axis for axis, mode in enumerate(distinct) if mode not in modes]
    whole = np.zeros((1, *shape), x.dtype)  # Of a scalar, einsum would give no view.
    np.einsum(f"...{term}->...{distinct}", whole)[...] = np.expand_dims(x, missing)
    return whole[0]


def _sum(case, factors, output, dtype, has_tf32):
    """The einsum of `factors`, and a bound on its error as a `dtype`."""
    terms, arrays = zip(*factors, strict=True)

    def einsum(xs):
        return np.einsum(f"{','.join(terms)}->{output}", *xs, optimize=case.is_large)

    sizes = [np.abs(x) for x in arrays]
    magnitude = einsum(sizes)
    length = math.prod(n for mode, n in case.extents.items() if mode not in output)

    # Each operand's own sum and each pair is rounded once. Additions are never in less
    # than float32, and nothing is multiplied in TF32 for a 64-bit result.
    count = len(case.shapes)
    stored = max(_roundoff(dtype), _roundoff(case.dtype))
    added = min(stored, _roundoff("float32"))
    multiplied = 0
    if has_tf32 and _roundoff(case.dtype) > _roundoff("float64"):
        multiplied = _MULTIPLIER_ERRORS.get(case.precision, _TF32)
    per_term = 2 * count * stored + 2 * (count - 1) * multiplied

    if any(jnp.dtype(name).kind in "bu" for name in case.dtypes):
        # Terms of one sign, and even of one value, can all be rounded the same way.
        return einsum(arrays), (per_term + (length + 4 * count) * added) * magnitude
    deviation = np.sqrt(einsum([size * size for size in sizes]))
    return einsum(arrays), (
        per_term * np.minimum(magnitude, _DEVIATIONS * deviation)
        + (2 * math.sqrt(length) + 4 * count) * added * magnitude
    )


def _roundoff(dtype):
    return float(jnp.finfo(dtype).eps) / 2
