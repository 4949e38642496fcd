"""`contract` accepts what `jnp.einsum` does, and gives the same answer."""

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
import pytest

from jax_cutensor import contract, einsum
from tests.helpers import assert_close, operands, primitives, random, reference

pytestmark = [
    pytest.mark.usefixtures("route"),
    pytest.mark.any_jax,
    pytest.mark.covering(route=["auto", "cutensor"]),
]

EXPRESSIONS = [
    ("ij,jk->ik", [(2, 3), (3, 4)]),
    ("ij,jk->ki", [(2, 3), (3, 4)]),
    ("ba,aC", [(2, 3), (3, 4)]),
    (" i j , j k -> i k ", [(2, 3), (3, 4)]),
    ("αβ,βé->éα", [(2, 3), (3, 4)]),
    ("\t...,\t...", [(2, 3), (2, 3)]),
    ("12,2_->1_", [(2, 3), (3, 4)]),
    ("i,i->", [(5,), (5,)]),
    ("i,j->ji", [(2,), (3,)]),
    ("ij,ij->ij", [(2, 3), (2, 3)]),
    ("ikb,kjb->ijb", [(2, 3, 4), (3, 5, 4)]),
    ("awstc,wxus->auxtc", [(3, 5, 2, 2, 3), (5, 5, 2, 2)]),
    (",->", [(), ()]),
    (",ij->ji", [(), (2, 3)]),
    ("", [()]),
    ("ij->ji", [(2, 3)]),
    ("ii", [(3, 3)]),
    ("iji->ij", [(3, 2, 3)]),
    ("ijk->j", [(2, 3, 4)]),
    ("iij,jkk->ik", [(2, 2, 3), (3, 4, 4)]),
    ("iii,ij->j", [(3, 3, 3), (3, 2)]),
    ("ij,kl->k", [(2, 3), (4, 5)]),
    ("...ij,...jk", [(5, 2, 3), (4, 1, 3, 2)]),
    ("i...,...i->...", [(2, 3, 4), (4, 2)]),
    ("a...b,b->a", [(2, 3, 4), (4,)]),
    ("ij,j->...i", [(2, 3), (3,)]),
    ("...,...", [(), (3,)]),
    ("ij,jk->ik", [(2, 1), (3, 4)]),
    ("ij,ij->ij", [(1, 3), (2, 1)]),
    ("iij,ij->i", [(1, 1, 3), (2, 3)]),
    ("ij,jk->ik", [(0, 3), (3, 4)]),
    ("ij,ij->j", [(1, 3), (0, 3)]),
    ("ij,jk,kl->il", [(2, 3), (3, 4), (4, 5)]),
    ("ab,ac,ad->bcd", [(2, 3), (2, 4), (2, 5)]),
    ("ab,ab,ab->", [(2, 1), (1, 3), (2, 3)]),
    ("ab,bc,cd,de,ea,->", [(2, 3), (3, 2), (2, 4), (4, 3), (3, 2), ()]),
]


@pytest.mark.parametrize(("subscripts", "shapes"), EXPRESSIONS)
def test_matches_jnp_einsum(subscripts, shapes):
    arrays = operands(shapes)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jnp.einsum(subscripts, *arrays)
    result = contract(subscripts, *arrays)
    assert jax.typeof(result) == jax.typeof(expected)
    assert_close(result, expected)


@pytest.mark.parametrize(
    "labels",
    [
        ([0, 1, 2], [2, 3], [3, 1, 0]),
        ([900, 7, 2], [2, -4]),
        ([0, 1, 2], [2, 3], None),
        ([..., 5], [5, 1], [1, ...]),
        (("left", "spin", "bond"), ("bond", "right")),
        (np.array([4, 3, 2]), np.array([2, 1])),
    ],
)
def test_interleaved_labels(labels):
    a, b = operands([(2, 3, 4), (4, 5)])
    arguments = (a, labels[0], b, *labels[1:])
    assert_close(contract(*arguments), opt_einsum.contract(*arguments))


def test_more_labels_than_letters():
    matrices = [random((2, 2), seed=seed) for seed in range(60)]
    arguments = [x for i, m in enumerate(matrices) for x in (m, [i, i + 1])]
    assert_close(contract(*arguments), np.linalg.multi_dot(matrices), 1e-10)


def test_high_rank():
    state, gate = operands([(2,) * 12, (2,) * 4], "complex128")
    subscripts = "abcdefghijkl,XYck->abXdefghijYl"
    assert_close(contract(subscripts, state, gate), reference(subscripts, state, gate))


@pytest.mark.parametrize(
    "optimize",
    [
        True,
        False,
        None,
        "greedy",
        "dp",
        [(2, 3), (0, 1), (0, 1)],
        [(3,), (0, 1, 2), (1, 0)],
        [(-1, -2), (0, 1), (0, -1)],
        ["einsum_path", (0, 1), (0, 1), (0, 1)],
        opt_einsum.RandomGreedy(max_repeats=2),
    ],
    ids=lambda optimize: str(optimize).split()[0],
)
def test_optimize(optimize):
    arrays = operands([(2, 3), (3, 4), (4, 5), (5, 2)])
    result = contract("ab,bc,cd,de->ae", *arrays, optimize=optimize)
    assert_close(result, np.linalg.multi_dot(arrays))


@pytest.mark.parametrize(
    ("optimize", "intermediate"), [("auto", (9,)), ([(0, 1), (0, 1)], (9, 9))]
)
def test_follows_the_path(optimize, intermediate):
    def chain(*arrays):
        return contract("ij,jk,k->i", *arrays, optimize=optimize)

    first, _ = jax.make_jaxpr(chain)(*operands([(9, 9), (9, 9), (9,)])).eqns
    assert first.outvars[0].aval.shape == intermediate


@pytest.mark.parametrize(
    ("subscripts", "conjugate"),
    [
        ("ii->i", [True]),
        ("ij,jk,kk->i", [True, False, True]),
        ("ij,jk,kl", np.ones(3, bool)),
    ],
)
def test_conjugate_with_any_number_of_operands(subscripts, conjugate):
    arrays = operands([(3, 3)] * len(conjugate), "complex128")
    result = contract(subscripts, *arrays, conjugate=conjugate)
    assert_close(result, reference(subscripts, *arrays, conjugate=list(conjugate)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tf32_serves_16_bit_operands_on_any_route(dtype):
    arrays = operands([(2, 3), (3, 4)], dtype)
    result = contract("ij,jk", *arrays, precision="TF32_TF32_F32")
    assert_close(result, reference("ij,jk", *arrays))


def test_objects_that_convert_to_arrays():
    class Wrapped:
        def __jax_array__(self):
            return jnp.arange(3.0)

    assert einsum("i,i,", Wrapped(), np.ones(3), np.float64(2)) == 6


def test_a_pair_is_one_primitive():
    arrays = operands([(2, 3), (3, 4)], ["float32", "complex128"])

    def product(*arrays):
        return contract("ij,jk->ki", *arrays, conjugate=(False, True))

    assert primitives(product, *arrays) == ["cutensor_contract"]


def test_eager_calls_compile_once(caplog):
    arrays = operands([(7, 3), (3, 11)])
    contract("ij,jk", *arrays)
    with jax.log_compiles():
        contract("ij,jk", *arrays)
        assert "Compiling" not in caplog.text
        contract("pq,qr->rp", *arrays)
        assert "Compiling" in caplog.text


def test_with_jit_disabled():
    a, b = operands([(2, 3), (3, 4)])
    with jax.disable_jit():
        assert_close(contract("ij,jk,", a, b, 2.0), 2 * a @ b)
