import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec

from jax_cutensor import dot_general, tensordot, transpose
from tests.helpers import (
    abstract,
    assert_close,
    operands,
    primitives,
    random,
    with_gradients,
)

MATMUL = ((1,), (0,)), ((), ())


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ([(2, 3, 4), (3, 4, 5)], 2),
        ([(2, 3), (4,)], 0),
        ([(), ()], 0),
        ([(2, 3), (3, 2)], (0, -1)),
        ([(3, 3, 4), (4, 2, 3)], ([-1, 0], [0, 2])),
        ([(2, 0), (0, 3)], 1),
    ],
)
def test_tensordot(shapes, axes):
    a, b = operands(shapes, ["complex128", "float64"])
    assert_close(tensordot(a, b, axes), np.tensordot(a, b, axes))


def test_tensordot_takes_numpy_integers():
    a, b = operands([(2, 3), (3, 2)])
    assert_close(tensordot(a, b, np.int64(1)), a @ b)
    assert_close(tensordot(a, b, np.array([[1], [0]])), a @ b)


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        (3, TypeError, "lesser rank"),
        (1, TypeError, r"sizes \[3\].*sizes \[1\]"),
        (([0, 1], [1]), TypeError, "match in number"),
        (([0, 0], [1, 1]), TypeError, "repeats an axis"),
        ((0, 2), ValueError, "operand 1: axis 2 is out of bounds"),
        ((0, 1, 1), TypeError, "pair of integers"),
        (1.0, TypeError, "pair of integers"),
    ],
)
def test_tensordot_refuses_what_jax_does(axes, error, message):
    a, b = operands([(2, 3), (1, 2)])
    with pytest.raises(error):
        jnp.tensordot(a, b, axes)
    with pytest.raises(error, match=message):
        tensordot(a, b, axes)


def test_tensordot_refuses_a_negative_count_and_a_list():
    with pytest.raises(TypeError, match="between 0 and"):
        tensordot(np.ones(2), np.ones(2), -1)
    with pytest.raises(TypeError, match="Operand 0 must be an array"):
        tensordot([1.0, 2.0], np.ones(2), 1)


@pytest.mark.parametrize("axes", [None, (1, 2, 0), (-1, 0, 1)])
def test_transpose(axes):
    a = random((2, 3, 4))
    np.testing.assert_array_equal(transpose(a, axes), np.transpose(a, axes))


@pytest.mark.covering(route=["auto"])
@pytest.mark.parametrize(
    ("shapes", "numbers"),
    [
        ([(2, 3), (3, 4)], MATMUL),
        ([(2, 3, 4, 5), (5, 6, 2, 3)], (([1], [3]), ([3, 0], [0, 2]))),
        ([(2, 3), (3,)], (((), ()), ((1,), (0,)))),
    ],
)
def test_dot_general_and_its_gradient(shapes, numbers, route):
    def run(dot, *arrays):
        return jax.jit(with_gradients(lambda a, b: dot(a, b, numbers)))(*arrays)

    a, b = operands(shapes, "complex128")
    assert_close(run(dot_general, a, b), run(lax.dot_general, a, b))


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        (MATMUL, "contracting dimensions to have the same shape"),
        ((((2,), (0,)), ((), ())), "less than the number of axes"),
        ((((0,), (1,)), ((0,), (1,))), "disjoint"),
    ],
)
def test_dot_general_refuses_what_lax_does(numbers, message):
    with pytest.raises(TypeError, match=message):
        dot_general(*operands([(2, 3), (1, 2)]), numbers)


PAIRS = pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        [functools.partial(f, axes=1) for f in (tensordot, jnp.tensordot)],
        [
            functools.partial(f, dimension_numbers=MATMUL)
            for f in (dot_general, lax.dot_general)
        ],
    ],
    ids=["tensordot", "dot_general"],
)


@PAIRS
@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        ("float16", "bfloat16", None),
        ("float64", "complex64", None),
        ("int32", "float16", None),
        ("int8", "int8", "int32"),
        ("bool", "bool", None),
        ("bfloat16", "bfloat16", "float32"),
        (1.0, 1.0, None),
        (1.0, "float32", None),
    ],
)
def test_the_result_type_is_that_of_jax(ours, theirs, lhs, rhs, preferred):
    a, b = (
        jax.ShapeDtypeStruct((2, 2), np.result_type(x), weak_type=True)
        if isinstance(x, float)
        else abstract((2, 2), x)
        for x in (lhs, rhs)
    )
    got, wanted = (
        jax.eval_shape(functools.partial(f, preferred_element_type=preferred), a, b)
        for f in (ours, theirs)
    )
    assert (got.dtype, got.weak_type) == (wanted.dtype, wanted.weak_type)


@PAIRS
def test_the_primitive_is_reached_with_the_precision(ours, theirs):
    a, b = operands([(2, 3), (3, 4)], "float32")
    assert "cutensor_contract" in primitives(ours, a, b)
    assert "dot_general" not in primitives(ours, a, b)
    jaxpr = jax.make_jaxpr(functools.partial(ours, precision="F32_F32_F32"))(a, b)
    with_default = jax.make_jaxpr(functools.partial(ours, precision="default"))(a, b)
    assert str(jaxpr) != str(with_default)


@PAIRS
def test_out_sharding(ours, theirs):
    a, b = operands([(4, 8), (8, 4)])
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        lhs = jax.device_put(a, PartitionSpec(None, "x"))
        rhs = jax.device_put(b, PartitionSpec("x", None))
        result = ours(lhs, rhs, out_sharding=PartitionSpec("x", None))
    assert result.sharding.spec == PartitionSpec("x", None)
    assert_close(result, a @ b)


def test_an_eager_dot_general_is_traced_once():
    a, b = map(jnp.asarray, operands([(2, 13), (13, 3)]))
    dimensions = ([1], np.array([0])), ([], [])
    dot_general(a, b, dimensions, ["highest", "highest"])
    with jax.no_tracing():
        assert_close(
            dot_general(a, b, dimensions, ["highest", "highest"]),
            np.matmul(*jax.device_get((a, b))),
        )
