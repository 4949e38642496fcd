"""Derivatives, `vmap` and control flow, against the same code with `jnp.einsum`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

from jax_cutensor import contract, contractions_saveable
from tests.helpers import CONJUGATIONS, assert_close, operands, primitives, random

pytestmark = [pytest.mark.usefixtures("route"), pytest.mark.covering(route=["auto"])]


def assert_same_as_jnp(program, *arguments):
    """`program` takes an einsum, and then `arguments`."""
    result = jax.jit(functools.partial(program, contract))(*arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(functools.partial(program, jnp.einsum))(*arguments)
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, expected)
    assert_close(result, expected, 1e-12)


@pytest.mark.parametrize("conjugate", CONJUGATIONS, ids=str)
@pytest.mark.parametrize("lhs", ["float64", "complex128"])
@pytest.mark.mostly_any_jax
def test_second_derivatives_against_finite_differences(lhs, conjugate):
    arrays = operands([(2, 3, 4), (4, 2, 3)], [lhs, "complex128"])
    product = functools.partial(contract, "bij,jbk->kib", conjugate=conjugate)
    check_grads(product, tuple(map(jnp.asarray, arrays)), order=2)


@pytest.mark.parametrize(
    "modes",
    list(itertools.product([jax.jacrev, jax.jacfwd], repeat=3)),
    ids=lambda modes: "-".join(mode.__name__ for mode in modes),
)
@pytest.mark.mostly_any_jax
def test_third_derivatives_in_any_order_of_modes(modes):
    def program(einsum, x, z):
        def loss(x):
            return jnp.abs(einsum("i,ij,j->", x, z, jnp.sin(x))) ** 2

        return modes[0](modes[1](modes[2](loss)))(x)

    assert_same_as_jnp(program, *operands([(2,), (2, 2)], ["float64", "complex128"]))


@pytest.mark.parametrize(
    "in_axes",
    [a for a in itertools.product([None, 0, 1, 2], repeat=2) if a != (None, None)],
    ids=str,
)
def test_vmap_on_any_axis_moves_nothing(in_axes):
    shapes = [
        shape if axis is None else (*shape[:axis], 5, *shape[axis:])
        for shape, axis in zip([(2, 3), (3, 4)], in_axes, strict=True)
    ]

    def program(einsum, a, b):
        return jax.vmap(functools.partial(einsum, "ij,jk->ki"), in_axes)(a, b)

    arrays = operands(shapes, ["float64", "complex128"])
    assert_same_as_jnp(program, *arrays)
    assert primitives(functools.partial(program, contract), *arrays) == [
        "cutensor_contract"
    ]


def test_nested_vmap_moves_nothing():
    def program(einsum, a, b):
        product = functools.partial(einsum, "ab,bc->ac")
        return jax.vmap(jax.vmap(jax.vmap(product, (None, 1)), (2, None)), (1, 3))(a, b)

    arrays = operands([(2, 6, 3, 5), (3, 7, 4, 6)])
    assert_same_as_jnp(program, *arrays)
    assert primitives(functools.partial(program, contract), *arrays) == [
        "cutensor_contract"
    ]


def test_vmap_inside_and_outside_grad():
    def program(einsum, states, operator):
        def loss(state, operator):
            return jnp.sum(jnp.abs(einsum("asb,ts->atb", state, operator)) ** 2)

        each = jax.vmap(jax.grad(loss, (0, 1)), (1, None))(states, operator)
        total = jax.grad(lambda *xs: jax.vmap(loss, (1, None))(*xs).sum(), (0, 1))
        return each, total(states, operator)

    assert_same_as_jnp(
        program, *operands([(3, 5, 2, 3), (2, 2)], ["complex128", "float64"])
    )


def test_derivatives_bind_only_the_primitive():
    def pullback(a, b, cotangent):
        product = functools.partial(contract, "ij,jk", conjugate=(True, True))
        return jax.vjp(product, a, b)[1](cotangent)

    arrays = operands([(2, 3), (3, 4), (2, 4)], ["float32", "complex128", "complex128"])
    assert primitives(pullback, *arrays) == ["cutensor_contract"] * 3


def test_eager_transformations():
    a, b = operands([(5, 3), (3,)])
    gradients = jax.vmap(jax.grad(lambda row: contract("i,i", row, b)))(a)
    assert_close(gradients, np.broadcast_to(b, a.shape))


def test_scan_and_its_gradient():
    def program(einsum, environment, sites):
        def absorb(environment, site):
            return einsum("ab,asc,bsd->cd", environment, site.conj(), site), None

        return jax.value_and_grad(
            lambda sites: einsum("aa", lax.scan(absorb, environment, sites)[0]).real
        )(sites)

    assert_same_as_jnp(program, *operands([(3, 3), (4, 3, 2, 3)], "complex128"))


def test_while_loop_and_cond_in_forward_mode():
    def program(einsum, matrix, vectors):
        def power(vector):
            def step(v):
                return lax.cond(
                    v[0] > 0, lambda: einsum("ij,j", matrix, v), lambda: 2 * v
                )

            return lax.while_loop(lambda v: einsum("i,i", v, v) < 1e3, step, vector)

        return jax.jvp(jax.vmap(power), (vectors,), (vectors,))

    assert_same_as_jnp(program, random((3, 3)) + 4 * np.eye(3), random((2, 3)))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_linear_transpose(dtype):
    def program(einsum, x, z, cotangent):
        transposed = jax.linear_transpose(lambda x: einsum("iij,jk->k", x, z), x)
        return transposed(cotangent), jax.linear_transpose(transposed, cotangent)((x,))

    shapes, dtypes = [(2, 2, 3), (3, 4), (4,)], [dtype, "complex128", "complex128"]
    assert_same_as_jnp(program, *operands(shapes, dtypes))


@pytest.mark.parametrize(
    ("policy", "contractions"),
    [(None, 4), (contractions_saveable, 3)],
    ids=["none", "saveable"],
)
def test_checkpoint(policy, contractions):
    def program(einsum, a, b):
        layer = jax.checkpoint(
            lambda a, b: jnp.sin(einsum("ij,jk", a, b)), policy=policy
        )
        return jax.value_and_grad(lambda a, b: layer(a, b).sum(), (0, 1))(a, b)

    arrays = operands([(2, 3), (3, 4)])
    assert_same_as_jnp(program, *arrays)
    names = primitives(functools.partial(program, contract), *arrays)
    assert names.count("cutensor_contract") == contractions


@pytest.mark.parametrize("einsum", [contract, jnp.einsum], ids=["ours", "dot"])
@pytest.mark.parametrize("dtypes", [["complex128"] * 2, ["float64", "complex128"]])
def test_the_checkpoint_policy_takes_complex_results(einsum, dtypes):
    def loss(einsum, a, b):
        return jnp.sin(einsum("ij,jk", a, b)).sum().real

    arrays = operands([(2, 3), (3, 4)], dtypes)
    saving = jax.checkpoint(
        functools.partial(loss, einsum), policy=contractions_saveable
    )
    expected = jax.grad(functools.partial(loss, jnp.einsum), (0, 1))(*arrays)
    assert_close(jax.grad(saving, (0, 1))(*arrays), expected)


def test_the_checkpoint_policy_saves_real_dots():
    layer = jax.checkpoint(lambda a: jnp.sin(a @ a).sum(), policy=contractions_saveable)
    names = primitives(jax.value_and_grad(layer), random((3, 3)))
    assert names.count("dot_general") == 3


def test_vmap_does_not_transpose_an_operand_that_broadcasts():
    def program(einsum, a, b):
        return jax.vmap(functools.partial(einsum, "bij,bjk->bik"), (2, None))(a, b)

    arrays = operands([(1, 3, 7, 4), (5, 4, 6)])
    assert_same_as_jnp(program, *arrays)
    assert "transpose" not in primitives(functools.partial(program, contract), *arrays)
