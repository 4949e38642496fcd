"""Transposes on both sides of a reshape that scrambles the axes are not fused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import accelerate, qr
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


@pytest.mark.parametrize("call", [jax.jit, jax.checkpoint])
def test_a_call_hides_no_reshape(call):
    inner = call(lambda x: x.reshape(12500, 3).T.reshape(12500, 3))
    assert barriers(lambda matrix, x: inner(matrix @ x.reshape(3, -1)).T) == 2


def test_a_reshape_may_itself_transpose():
    assert barriers(lambda _, x: x.reshape(3, -1).reshape(3, -1, order="F")) == 0
    assert barriers(lambda _, x: x.reshape(3, -1).reshape(-1, 3, order="F")) == 1


HARMLESS = {
    "splits": lambda m, x: m @ x.transpose(ORDER).reshape(30, -1).T.reshape(-1, 3, 10),
    "a factorisation": lambda _, x: qr("asb->bsx,xa", x.reshape(15, 2, -1)),
    "a call": lambda m, x: jax.jit(jnp.transpose)(m @ x.reshape(3, -1)) @ m,
    "few entries": lambda m, _: (m[:2] @ m).reshape(3, 2).T,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_other_programs_are_left_to_fuse(name):
    assert barriers(HARMLESS[name]) == 0
