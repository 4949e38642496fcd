"""A derivative has the type that it has in plain JAX, which may be a weak one."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutensor import accelerate, contract, dot_general
from tests.helpers import assert_close, merged_away, random

# JAX 0.12.2 deprecates its own dot of real operands to a complex result.
pytestmark = pytest.mark.filterwarnings("ignore:Input type is incompatible")

# A Python type stands for its weak type.
KINDS = (float, complex, "float32", "bfloat16", "complex64")


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield


def matrix(kind):
    return jnp.full((2, 2), kind(2)) if callable(kind) else jnp.ones((2, 2), kind)


def derivative_types(function, *arrays):
    def derivatives(*arrays):
        result, pullback = jax.vjp(function, *arrays)
        strong = jnp.ones(result.shape, result.dtype)
        return jax.jvp(function, arrays, arrays), pullback(result), pullback(strong)

    return jax.make_jaxpr(derivatives)(*arrays).out_avals


def check_types(ours, theirs, count):
    for kinds in itertools.product(KINDS if count < 3 else KINDS[::2], repeat=count):
        # With x64, JAX refuses to narrow a weak complex type.
        is_refused = (
            jax.config.jax_enable_x64
            and complex in kinds
            and any(isinstance(kind, str) for kind in kinds)
        )
        if any(map(callable, kinds)) and not is_refused:
            arrays = [matrix(kind) for kind in kinds]
            actual, expected = (derivative_types(f, *arrays) for f in (ours, theirs))
            assert actual == expected, kinds


PROGRAMS = {
    "matmul": jnp.matmul,
    "views": lambda a, b: (a.T.conj() @ b).T.conj().real,
    "cast": lambda a, b: a.astype(jnp.result_type(a, 1j)) @ b,
    "cast and reshape": lambda a, b: a.astype(complex).reshape(4) @ b.T.reshape(4),
    "preferred": functools.partial(
        jnp.einsum, "ij,jk->ki", preferred_element_type=complex
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_accelerate(name, x64):
    check_types(accelerate(PROGRAMS[name]), PROGRAMS[name], 2)


def test_accelerate_of_three_operands(x64):
    einsum = functools.partial(jnp.einsum, "ij,jk,kl->il")
    check_types(accelerate(einsum), einsum, 3)


@pytest.mark.parametrize("cast", [lambda x: x, lambda x: x.astype(complex)])
def test_a_weak_operator_in_a_merged_chain(cast, free_checks):
    def f(gates, state):
        for gate in gates:
            state = lax.dot(cast(gate), state, preferred_element_type=state.dtype)
        return state.real.sum()

    # Sums of integers are exact, in whatever order a GPU takes them.
    state = jnp.round(8 * random((2, 2**20), "complex128"))
    arrays = [matrix(float)] * 3, state
    assert merged_away(accelerate(f), *arrays) == 2
    actual, expected = (jax.jit(jax.grad(g))(*arrays) for g in (accelerate(f), f))
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("subscripts", "preferred"),
    [
        ("ij->ji", None),
        ("ij->j", None),
        ("ij,jk->ki", None),
        ("ij,jk->ki", complex),
        ("ii,ij->", None),
        ("ij,jk,kl->il", None),
    ],
)
def test_contract(subscripts, preferred, x64):
    ours, theirs = (
        functools.partial(einsum, subscripts, preferred_element_type=preferred)
        for einsum in (contract, jnp.einsum)
    )
    check_types(ours, theirs, subscripts.count(",") + 1)


def test_dot_general(x64):
    ours, theirs = (
        functools.partial(dot, dimension_numbers=(((1,), (0,)), ((), ())))
        for dot in (dot_general, lax.dot_general)
    )
    check_types(ours, theirs, 2)


@pytest.mark.covering(route=["auto"])
@pytest.mark.parametrize("limit", [None, 16])
@pytest.mark.parametrize("other", [float, complex, "float64"])
def test_values_with_weak_operands(other, limit, route):
    def gradient(einsum):
        return jax.grad(lambda *xs: einsum("ab,bc,cd,da->", *xs).real, (0, 1))

    arrays = [matrix(float), matrix(other)] * 2
    ours = gradient(functools.partial(contract, max_intermediate_bytes=limit))
    assert_close(jax.jit(ours)(*arrays), gradient(jnp.einsum)(*arrays))
