import functools

import jax
import numpy as np
import pytest

from jax_cutensor import ncon
from tests.helpers import assert_close, equations, operands, primitives, reference

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize(
    ("subscripts", "shapes", "labels"),
    [
        ("ij,jk->ik", [(2, 3), (3, 4)], [[-1, 1], [1, -2]]),
        ("ij,jk->ki", [(2, 3), (3, 4)], np.array([[-2, 7], [7, -1]])),
        ("ij,jk,ki->", [(2, 3), (3, 4), (4, 2)], [(3, 1), (1, 2), (2, 3)]),
        ("ii->", [(3, 3)], [[1, 1]]),
        ("ijik,kl->lj", [(2, 3, 2, 4), (4, 5)], [[1, -2, 1, 2], [2, -1]]),
        ("i,,j->ji", [(2,), (), (3,)], [[-2], [], [-1]]),
    ],
)
def test_networks(subscripts, shapes, labels):
    tensors = operands(shapes, "complex128")
    assert_close(ncon(tensors, labels), reference(subscripts, *tensors))


def test_more_labels_than_letters():
    rotation = np.array([[0.6, -0.8], [0.8, 0.6]])
    labels = [[i + 1, (i + 1) % 60 + 1] for i in range(60)]
    expected = np.trace(np.linalg.matrix_power(rotation, 60))
    assert_close(ncon([rotation] * 60, labels), expected)


def test_the_keywords_of_contract():
    a, b = operands([(2, 3), (3, 4)], "complex64")
    result = ncon(
        [a, b],
        [[-1, 1], [1, -2]],
        conjugate=[True, False],
        preferred_element_type="complex128",
    )
    assert result.dtype == "complex128"
    assert_close(result, reference("ij,jk->ik", a.conj(), b))
    with pytest.raises(TypeError, match="sequence"):
        ncon([a, b], [[-1, 1], [1, -2]], sequence=[1])


def test_the_gradient(route):
    gradient = jax.jit(jax.grad(lambda *xs: ncon(xs, [[1, 2], [2, 3], [3, 1]])))
    a, b, c = operands([(2, 3), (3, 4), (4, 2)])
    assert "cutensor_contract" in primitives(gradient, a, b, c)
    assert_close(gradient(a, b, c), (b @ c).T)


@pytest.mark.parametrize(
    ("shapes", "labels", "error", "message"),
    [
        ([], [], ValueError, "one or more tensors"),
        ([(2,), (2,)], [[1]], ValueError, r"2 tensor\(s\) and 1 list"),
        ([(2,)], None, TypeError, "list of lists of labels"),
        ([(2,)], [-1], TypeError, "tensor 0 must be a sequence of integers"),
        ([(2,), (2,)], [[1], [1.0]], TypeError, "tensor 1 must be a sequence"),
        ([(2, 3)], [[-1]], ValueError, r"Tensor 0 has shape \(2, 3\)"),
        ([(2,), (2,)], [[0], [0]], ValueError, "label 0"),
        ([(2, 3)], [[-1, 1]], ValueError, "Label 1 appears 1 time"),
        ([(2,)] * 3, [[1]] * 3, ValueError, r"3 time\(s\), in tensor\(s\) \[0, 1, 2\]"),
        ([(2,), (2,)], [[-1], [-1]], ValueError, "Label -1 appears 2 time"),
        ([(2, 3)], [[-1, -3]], ValueError, r"no gap, but are \[-1, -3\]"),
        ([(2,), (1,)], [[1], [1]], ValueError, "size 2 in tensor 0, but size 1 in"),
    ],
)
def test_bad_labels(shapes, labels, error, message):
    with pytest.raises(error, match=message):
        ncon(operands(shapes), labels)


def intermediates(tensors, labels, *arguments, **keywords):
    def network(*tensors):
        return ncon(tensors, labels, *arguments, **keywords)

    pairs = [e for e in equations(network, *tensors) if "contract" in e.primitive.name]
    return [sorted(pair.outvars[0].aval.shape) for pair in pairs[:-1]]


CHAIN = operands([(2, 3), (3, 4), (4, 5), (5, 6)]), [[-1, 1], [1, 2], [2, 3], [3, -2]]


@pytest.mark.parametrize(
    ("order", "shapes"),
    [
        ([1, 2, 3], [[2, 4], [2, 5]]),
        (np.array([3, 2, 1]), [[4, 6], [3, 6]]),
        ((3, 1, 2), [[4, 6], [2, 4]]),
    ],
)
def test_order_is_followed(order, shapes):
    assert intermediates(*CHAIN, order) == shapes
    assert_close(ncon(*CHAIN, order), functools.reduce(np.matmul, CHAIN[0]))


def test_order_with_traces_double_bonds_and_separate_parts():
    tensors = operands([(2, 2, 3, 4), (4, 3, 5), (6,), (), (6, 2)])
    labels = [[4, 4, 1, 2], [2, 1, -2], [3], [], [3, -1]]
    assert_close(
        ncon(tensors, labels, order=[2, 4, 3, 1], max_intermediate_bytes=16),
        reference("aabc,cbd,e,,ef->fd", *tensors),
    )


def test_forder_orders_any_negative_labels():
    a, b = operands([(2, 3, 4), (4, 5)])
    assert_close(
        ncon([a, b], [[-1, -7, 1], [1, -2]], None, [-2, -1, -7]),
        reference("ijk,kl->lij", a, b),
    )


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (
            {"order": [1, 2]},
            ValueError,
            r"order must list each positive .* lacks \[3\]",
        ),
        ({"order": [1, 2, 3, 0]}, ValueError, r"has \[0\] too many"),
        ({"order": [1, 2, 3, 3]}, ValueError, r"has \[3\] too many"),
        ({"order": "123"}, TypeError, "order must be a sequence of integers"),
        ({"forder": [1, 2]}, ValueError, "forder must list each negative label"),
        ({"order": [1, 2, 3], "optimize": "greedy"}, ValueError, "Pass only one"),
    ],
)
def test_bad_orders(keywords, error, message):
    with pytest.raises(error, match=message):
        ncon(*CHAIN, **keywords)


@pytest.mark.parametrize(
    ("labels", "pattern"), [([[-1]] * 2, "a batch label"), ([[1]] * 3, "a hyper-edge")]
)
def test_other_patterns_are_pointed_to_contract(labels, pattern):
    with pytest.raises(ValueError, match=f"For {pattern}, use contract"):
        ncon(operands([(2,)] * len(labels)), labels)


def test_a_path_may_be_an_iterator():
    result = ncon(*CHAIN, optimize=iter([(0, 1)] * 3))
    assert_close(result, functools.reduce(np.matmul, CHAIN[0]))
