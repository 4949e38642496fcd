"""`accelerate` keeps a GPU from looping over the updates of a complex128 array."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import accelerate
from tests.helpers import assert_close, cuda_program, random

DIAGONAL = np.arange(6)
UPDATES = {
    "a diagonal": lambda x, y: x.at[DIAGONAL, DIAGONAL].set(y[0]),
    "rows": lambda x, y: x.at[np.array([4, -1, 0])].set(y[:3]),
    "repeated rows": lambda x, y: x.at[np.array([2, 2, 5, 2])].set(y[:4]),
    "dropped": lambda x, y: x.at[np.array([1, 9, 3])].set(y[:3], mode="drop"),
    "clipped": lambda x, y: x.at[np.array([1, 9, 3])].set(y[:3], mode="clip"),
    "a batch": jax.vmap(lambda x, y: x.at[np.array([3, 1])].set(y[:2])),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *xs, cuda, default: cuda(*xs))


@pytest.mark.parametrize("name", UPDATES)
def test_values_and_gradients_are_those_of_the_cpu(as_on_a_gpu, name):
    update = UPDATES[name]
    x, y, weights = (random((6, 6), "complex128", seed) for seed in range(3))

    def both(f):
        gradient = jax.grad(lambda *xs: (f(*xs) * weights).real.sum(), (0, 1))
        return jax.jit(f)(x, y), jax.jit(gradient)(x, y)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = both(update)
    assert_close(both(accelerate(update)), expected, 1e-15)


def test_a_gpu_gets_no_complex_scatter_unless_the_array_is_far_larger():
    def complex_scatters(side):
        x = jax.ShapeDtypeStruct((side, 6), jnp.complex128)
        f = accelerate(lambda x: x.at[DIAGONAL, DIAGONAL].set(1j))
        return len(re.findall(r"\^bb0\(%\w+: tensor<complex<f64>>", cuda_program(f, x)))

    assert complex_scatters(6) == 0
    assert complex_scatters(2**24) == 1


def test_a_function_that_is_applied_to_some_entries_is_kept(as_on_a_gpu):
    def f(x):
        return x.at[DIAGONAL, DIAGONAL].apply(lambda entry: entry + 1)

    x = random((6, 6), "complex128")
    assert_close(jax.jit(accelerate(f))(x), x + np.eye(6), 1e-15)
