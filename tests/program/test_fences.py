"""Transposes on both sides of a reshape that scrambles the axes are not fused."""

import jax
import numpy as np
import pytest

from jax_cutensor import accelerate
from tests.helpers import assert_close, primitives, random

SHAPE, ORDER = (3, 5, 2, 5, 5, 5, 2, 5), (0, 1, 2, 3, 4, 7, 5, 6)
ARRAYS = random((3, 3), "complex128"), random(SHAPE, "complex128")


def scrambled(matrix, x, between=lambda x: x):
    x = between(x.transpose(ORDER).reshape(12500, 3).T)
    return x.reshape(12500, 3).T, matrix @ matrix


def barriers(function):
    return primitives(accelerate(function), *ARRAYS).count("optimization_barrier")


@pytest.mark.parametrize(
    "between", [lambda x: x, lambda x: (2 * x).ravel()], ids=["direct", "scaled"]
)
def test_indices_that_xla_would_overflow_on_a_gpu(between):
    def function(matrix, x):
        return scrambled(matrix, x, between)

    assert barriers(function) == barriers(accelerate(function)) == 2
    results, pull_back = jax.vjp(jax.jit(accelerate(function)), *ARRAYS)
    assert_close(results, function(*ARRAYS), 1e-14)
    # The map is a multiple of a permutation, which its transpose undoes.
    assert_close(pull_back(results)[1], between(between(np.ones(1))) * ARRAYS[1], 1e-14)


def test_reshapes_that_split_or_join_axes_are_left_to_fuse():
    def regrouped(matrix, x):
        return matrix @ x.transpose(ORDER).reshape(30, -1).T.reshape(-1, 3, 10)

    def without_pairs(matrix, x):
        return x.reshape(12500, 3).T.reshape(12500, 3).T

    assert barriers(regrouped) == barriers(without_pairs) == 0
