"""Other libraries, with their contractions handed to this one."""

import cotengra
import jax
import jax.numpy as jnp
import opt_einsum
import pytest

import jax_cutensor
from tests.helpers import assert_close, operands, primitives, random

IMPLEMENTATION = jax_cutensor.einsum, jax_cutensor.tensordot

# With the batch label z a library needs einsum, and without it tensordot serves.
NETWORKS = pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("abc,cd,dbe->ea", [(2, 3, 4), (4, 5), (5, 3, 6)]),
        ("zab,zbc,cd->dza", [(2, 3, 4), (2, 4, 5), (5, 6)]),
    ],
    ids=["tensordot", "einsum"],
)


def assert_served(function, plain, *arguments):
    """Every product of `function` and its gradient is ours, and equals `plain`'s."""

    def with_gradient(f):
        def loss(arguments):
            result = f(*arguments)
            return jnp.sum(jnp.sin(result)), result

        return jax.jit(jax.grad(loss, has_aux=True))

    ours = with_gradient(function)
    names = primitives(ours, arguments)
    assert "cutensor_contract" in names
    assert "dot_general" not in names
    assert_close(ours(arguments), with_gradient(plain)(arguments), 1e-11)


def assert_serves_einsum(function, subscripts, shapes):
    assert_served(function, lambda *xs: jnp.einsum(subscripts, *xs), *operands(shapes))


@NETWORKS
def test_opt_einsum(subscripts, shapes, route):
    def network(*arrays):
        return opt_einsum.contract(subscripts, *arrays, backend="jax_cutensor")

    assert_serves_einsum(network, subscripts, shapes)


@NETWORKS
def test_an_opt_einsum_expression(subscripts, shapes):
    expression = opt_einsum.contract_expression(subscripts, *shapes)
    assert_serves_einsum(
        lambda *arrays: expression(*arrays, backend="jax_cutensor"), subscripts, shapes
    )


@NETWORKS
def test_cotengra(subscripts, shapes):
    def network(*arrays):
        return cotengra.einsum(subscripts, *arrays, implementation=IMPLEMENTATION)

    assert_serves_einsum(network, subscripts, shapes)


@NETWORKS
def test_quimb(subscripts, shapes):
    qtn = pytest.importorskip("quimb.tensor")
    inputs, output = subscripts.split("->")

    def network(*arrays):
        tensors = map(qtn.Tensor, arrays, map(tuple, inputs.split(",")))
        return (
            qtn.TensorNetwork(list(tensors))
            .contract(output_inds=tuple(output), implementation=IMPLEMENTATION)
            .data
        )

    assert_serves_einsum(network, subscripts, shapes)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("Dense", {"features": 5}),
        ("DenseGeneral", {"features": (2, 5), "axis": (1, 2)}),
    ],
)
def test_flax_linen(name, keywords):
    layer = getattr(pytest.importorskip("flax.linen"), name)
    ours, plain = (
        layer(**keywords, param_dtype=jnp.float64, dot_general=dot)
        for dot in (jax_cutensor.dot_general, None)
    )
    x = random((2, 3, 4))
    shapes = jax.eval_shape(ours.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: random(leaf.shape), shapes)
    assert_served(ours.apply, plain.apply, variables, x)


@pytest.mark.any_jax  # flax 0.12.12 cannot import nnx on JAX 0.12.2.
def test_flax_nnx():
    nnx = pytest.importorskip("flax.nnx")

    def linear(dot):
        layer = nnx.Linear(4, 5, param_dtype=float, dot_general=dot, rngs=nnx.Rngs(0))
        graph, state = nnx.split(layer)
        return lambda state, x: nnx.merge(graph, state)(x), state

    ours, state = linear(jax_cutensor.dot_general)
    plain, _ = linear(jax.lax.dot_general)
    assert_served(ours, plain, state, random((3, 4)))
