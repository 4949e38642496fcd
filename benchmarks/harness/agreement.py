"""Whether two whole programs gave the same result."""

from typing import Any

import jax
import numpy as np


def largest_error(expected: Any, result: Any) -> float:
    """Over two pytrees, relative to the largest entry of each expected leaf."""
    theirs, ours = (jax.device_get(jax.tree.leaves(x)) for x in (expected, result))
    pairs = zip(ours, theirs, strict=True)
    return float(np.max([np.max(abs(x - y)) / np.max(abs(y)) for x, y in pairs]))


def is_double(result: Any) -> bool:
    return jax.tree.leaves(result)[0].dtype in (np.float64, np.complex128)


def compare(expected: Any, result: Any) -> tuple[float, bool]:
    """That error, and whether rounding explains it."""
    error = largest_error(expected, result)
    # In 32 bits, both sides round to TF32 at every gate.
    return error, error < (1e-9 if is_double(result) else 5e-2)
