"""Sharded operands on four CPU devices, lowered by the rule for CUDA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_cutensor import contract, options
from tests.helpers import assert_close, custom_calls, operands

pytestmark = pytest.mark.usefixtures("imitation")


def make_mesh(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))


def shard(mesh, arrays, specs):
    return [
        jax.device_put(x, NamedSharding(mesh, s))
        for x, s in zip(arrays, specs, strict=True)
    ]


def value_and_gradients(product):
    def loss(*arrays):
        result = product(*arrays)
        return jnp.sum(jnp.abs(result) ** 2), result

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("specs", "out_spec"),
    [
        ((P("x"), P("x")), None),
        ((P(None, "x"), P()), None),
        ((P(None, None, "x"), P(None, "x")), P()),
        ((P(None, None, "x"), P(None, "x")), P("x")),
    ],
    ids=["batch", "free", "summed", "summed-and-scattered"],
)
def test_values_and_gradients(axis_type, specs, out_spec):
    mesh = make_mesh(axis_type)
    arrays = operands([(4, 8, 12), (4, 12, 16)], ["float64", "complex128"])
    expected = value_and_gradients(functools.partial(jnp.einsum, "bij,bjk->kbi"))(
        *arrays
    )
    out_sharding = out_spec if axis_type == AxisType.Explicit else None
    with jax.set_mesh(mesh):
        sharded = shard(mesh, arrays, specs)
        ours, theirs = (
            value_and_gradients(
                functools.partial(f, "bij,bjk->kbi", out_sharding=out_sharding)
            )
            for f in (contract, jnp.einsum)
        )
        results = ours(*sharded)
        types = jax.tree.map(jax.typeof, (results, theirs(*sharded)))
    assert_close(results, expected)
    assert types[0] == types[1]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_is_not_gathered(axis_type):
    mesh = make_mesh(axis_type)
    arrays = shard(mesh, operands([(3, 4, 2, 5), (3, 4, 5, 2)]), [P(None, "x")] * 2)
    with jax.set_mesh(mesh):
        lowered = jax.jit(functools.partial(contract, "abij,abjk->abik")).lower(*arrays)
    assert "all-gather" not in lowered.compile().as_text()


@pytest.mark.parametrize(
    ("subscripts", "count"), [("ij->j", 1), ("ij,ik->jk", 2), ("ij,ik,lk->jl", 3)]
)
def test_out_sharding(subscripts, count):
    mesh = make_mesh(AxisType.Explicit)
    arrays = operands([(8, 8)] * count)
    with jax.set_mesh(mesh):
        result = contract(
            subscripts, *shard(mesh, arrays, [P("x")] * count), out_sharding=P("x")
        )
    assert result.sharding.spec[0] == "x"
    assert_close(result, np.einsum(subscripts, *arrays))


def test_vmap_over_an_explicit_axis():
    mesh = make_mesh(AxisType.Explicit)
    a, b = operands([(3, 4), (3, 2)])
    gradient = jax.grad(lambda b, a: contract("i,ij->j", a, b).sum())
    with jax.set_mesh(mesh):
        result = jax.vmap(gradient, (None, 1))(
            *shard(mesh, [b, a], [P(), P(None, "x")])
        )
    assert jax.typeof(result).sharding.spec == P("x", None, None)
    assert_close(result, np.repeat(a.T[:, :, None], 2, axis=2))


@pytest.mark.parametrize("name", ["auto", "cutensor"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_of_a_replicated_operand_in_shard_map(name, check_vma):
    @jax.shard_map(
        mesh=make_mesh(AxisType.Auto),
        in_specs=(P(), P("x")),
        out_specs=P(),
        check_vma=check_vma,
    )
    def loss(w, x):
        return lax.psum(contract("ij,j->i", x, w).sum(), "x")

    arguments = np.ones(2), np.arange(8.0).reshape(4, 2)
    with options(route=name):
        gradient = jax.jit(jax.grad(loss))
        np.testing.assert_array_equal(gradient(*arguments), [12, 16])
        assert bool(custom_calls(gradient.lower(*arguments).as_text())) == (
            name == "cutensor"
        )


def test_cutensor_refuses_to_gather():
    arrays = shard(make_mesh(AxisType.Auto), operands([(4, 2), (2,)]), [P("x"), P()])
    with options(route="cutensor"), pytest.raises(ValueError, match="sharded"):
        contract("ij,j", *arrays)


def test_gradient_of_an_operand_made_outside_the_mesh():
    mesh = make_mesh(AxisType.Explicit)
    x, w = operands([(4, 3), (3, 2)])
    (rows,) = shard(mesh, [x], [P("x")])
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda w: contract("bi,ij->bj", rows, w).sum())(w)
    assert_close(gradient, np.repeat(x.sum(0)[:, None], 2, axis=1))


def test_reduced_and_unreduced_shardings():
    mesh = make_mesh(AxisType.Explicit)
    x, w = operands([(4, 3), (3, 2)])
    rows, weights = shard(mesh, [x, w], [P("x"), P(reduced={"x"})])

    @jax.jit
    def run(rows, weights):
        partial = contract("bi,bj", rows, rows, out_sharding=P(unreduced={"x"}))
        gradient = jax.grad(lambda w: contract("bi,ij->bj", rows, w).sum())(weights)
        return jax.reshard((partial, gradient), P())

    with jax.set_mesh(mesh):
        assert_close(run(rows, weights), (x.T @ x, np.repeat(x.sum(0)[:, None], 2, 1)))
        with options(route="cutensor"), pytest.raises(ValueError, match="unreduced"):
            run(rows, weights)
