"""`BlockSparse`, `allowed_blocks`, and the inference of structure."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import contract, options, sparse, tensordot
from jax_cutensor.sparse import BlockSparse, allowed_blocks
from jax_cutensor.sparse._blocks import matching
from tests.helpers import random

SECTIONS = [(1, 2), (2, 0, 1)]
BLOCKS = {(1, 0): np.array([[3.0, 4], [5, 6]]), (0, 2): np.array([[1j]])}
DENSE = np.array([[0, 0, 1j], [3, 4, 0], [5, 6, 0]])


@pytest.mark.parametrize(
    "dense_function",
    [
        lambda x: contract("ij,jk", x, x),
        lambda x: tensordot(x, x, 1),
    ],
    ids=["contract", "tensordot"],
)
def test_dense_functions_point_to_the_sparse_one(dense_function):
    with pytest.raises(TypeError, match=r"is a BlockSparse\. Use sparse\.contract"):
        dense_function(BlockSparse.from_blocks(SECTIONS, BLOCKS))


def test_the_data_is_the_blocks_in_order():
    tensor = BlockSparse.from_blocks(SECTIONS, BLOCKS)
    np.testing.assert_array_equal(tensor.data, [1j, 3, 4, 5, 6], strict=True)
    np.testing.assert_array_equal(tensor.todense(), DENSE)
    np.testing.assert_array_equal(tensor.conj().todense(), DENSE.conj())
    assert (tensor.shape, tensor.dtype) == ((3, 3), "complex128")
    assert tensor.sections == ((1, 2), (2, 0, 1))
    np.testing.assert_equal(jax.device_get(tensor.blocks), BLOCKS)
    assert repr(tensor) == (
        "BlockSparse(complex128[3, 3], 2 of 2x3 blocks, 5 of 9 elements)"
    )


def test_it_is_a_pytree_with_a_hashable_structure():
    one = BlockSparse.from_blocks(SECTIONS, BLOCKS)
    same = BlockSparse.from_dense(DENSE + 7 * (DENSE == 0), SECTIONS, BLOCKS)
    other = BlockSparse.from_dense(DENSE, SECTIONS, [(1, 0)])
    assert len(set(map(jax.tree.structure, (one, same, other)))) == 2
    np.testing.assert_array_equal(jax.tree.map(jnp.add, one, same).todense(), 2 * DENSE)
    swapped = BlockSparse.from_dense(DENSE, SECTIONS, [(0, 0), (1, 2)])
    assert repr(jax.tree.structure(one)) != repr(jax.tree.structure(swapped))
    assert "data=None" in repr(jax.tree.map(lambda _: None, one))


def test_conversions_are_differentiable():
    def round_trip(x):
        blocks = BlockSparse.from_dense(x, SECTIONS, BLOCKS).blocks
        return BlockSparse.from_blocks(SECTIONS, blocks).todense().sum()

    gradient = jax.jit(jax.grad(round_trip))(np.ones((3, 3)))
    np.testing.assert_array_equal(gradient, DENSE != 0)


@pytest.mark.parametrize(
    ("sections", "blocks", "dense"),
    [
        (SECTIONS, {}, np.zeros((3, 3))),
        ([], {(): 2.0}, 2.0),
        ([], {}, 0.0),
        ([()], {}, []),
    ],
)
def test_empty_tensors_and_scalars(sections, blocks, dense):
    tensor = BlockSparse.from_blocks(sections, blocks)
    np.testing.assert_array_equal(tensor.todense(), np.array(dense), strict=True)
    again = BlockSparse.from_dense(np.array(dense), sections, blocks)
    np.testing.assert_array_equal(again.data, tensor.data)


def test_blocks_stay_on_their_device():
    device = jax.devices("cpu")[2]
    tensor = jax.device_put(BlockSparse.from_blocks(SECTIONS, BLOCKS), device)
    assert BlockSparse.from_blocks(SECTIONS, tensor.blocks).data.devices() == {device}


def test_data_on_explicit_axes():
    rows = jax.NamedSharding(
        jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")), jax.P("x")
    )
    dense = random((4, 4))
    tensor = BlockSparse.from_dense(
        jax.device_put(dense, rows), [(4,), (1, 3)], [(0, 0), (0, 1)]
    )
    tensor = jax.device_put(tensor, rows)
    np.testing.assert_array_equal(tensor.todense(), dense)
    np.testing.assert_array_equal(tensor.blocks[0, 1], dense[:, 1:])
    stack = jax.device_put(jax.tree.map(lambda x: np.stack([x] * 4), tensor), rows)
    transposed = jax.vmap(lambda x: sparse.contract("ij->ji", x).todense())(stack)
    np.testing.assert_array_equal(transposed, [dense.T] * 4)


def test_a_scalar_under_strict_promotion():
    tensor = BlockSparse.from_blocks(SECTIONS, BLOCKS)
    with jax.numpy_dtype_promotion("strict"):
        doubled = sparse.contract("ij,->ij", tensor, 2.0).todense()
    np.testing.assert_array_equal(doubled, 2 * DENSE)


def test_indices_that_need_64_bits_do_not_wrap():
    def convert(x):
        return BlockSparse.from_dense(x, [(40_000,) * 2] * 2, [(0, 0), (1, 1)])

    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        jax.eval_shape(convert, jax.ShapeDtypeStruct((80_000,) * 2, "float32"))


def matrix(*sections):
    return BlockSparse.from_blocks(sections, {})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: BlockSparse.from_blocks(SECTIONS, {(1, 0): np.ones((2, 3))}),
            ValueError,
            r"Block \(1, 0\) has shape \(2, 3\).*\(2, 2\).*axis 1",
        ),
        (
            lambda: BlockSparse.from_blocks(SECTIONS, {(0, 3): 1}),
            ValueError,
            r"Block \(0, 3\) is out of range on axis 1",
        ),
        (
            lambda: BlockSparse.from_dense(DENSE, SECTIONS, [(-1, 0)]),
            ValueError,
            r"Block \(-1, 0\) is out of range on axis 0",
        ),
        (
            lambda: BlockSparse.from_dense(DENSE, SECTIONS, [(1, 0), (0, 0), [1, 0]]),
            ValueError,
            r"Block \(1, 0\) is given more than once",
        ),
        (
            lambda: BlockSparse.from_dense(DENSE, SECTIONS, [(1,)]),
            ValueError,
            "1 coord",
        ),
        (
            lambda: BlockSparse.from_dense(DENSE, SECTIONS, [(0.5, 1)]),
            TypeError,
            "integers",
        ),
        (lambda: BlockSparse.from_dense(DENSE[1:], SECTIONS, []), ValueError, "axis 0"),
        (lambda: BlockSparse.from_blocks(SECTIONS, [DENSE]), TypeError, "must map"),
        (
            lambda: matrix((1,), (2, -1)),
            ValueError,
            "Axis 1 has a section of extent -1",
        ),
        (lambda: matrix(1, 2), TypeError, "sequence of whole extents"),
        (
            lambda: sparse.contract(
                "ij,jk", matrix((1,), (1, 2)), matrix((2, 1), (1,))
            ),
            ValueError,
            r"'j' has sections \(1, 2\) on axis 1 of operand 0, but \(2, 1\) on axis 0",
        ),
        (lambda: sparse.contract("i,i", matrix((1,)), matrix((3,))), ValueError, "'i'"),
        (lambda: sparse.contract("ijk", matrix((2,), (3,))), ValueError, r"\(2, 3\)"),
        (lambda: sparse.contract("ij", DENSE), TypeError, "from_dense"),
        (
            lambda: jax.tree.map(lambda x: x[None], matrix((1,))).todense(),
            ValueError,
            "vmap",
        ),
        (lambda: allowed_blocks([[0]], [1, 1]), ValueError, "1 axes, but 2 sign"),
        (lambda: allowed_blocks([[0]], [2]), ValueError, "sign of axis 0"),
        (lambda: allowed_blocks([[0], [0.5]], [1, 1]), TypeError, "axis 1"),
        (lambda: allowed_blocks([0], [1]), TypeError, "Axis 0"),
        (lambda: allowed_blocks([[0]], [1], modulus=0), ValueError, "modulus"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("modulus", [None, 1, 2, 3])
def test_allowed_blocks_are_those_that_conserve_the_charge(modulus):
    rng = np.random.default_rng(0)
    for rank, total in itertools.product(range(5), range(-2, 3)):
        charges = [rng.integers(-2, 3, rng.integers(0, 6)) for _ in range(rank)]
        signs = rng.choice([1, -1], rank)
        expected = []
        for block in itertools.product(*(range(len(axis)) for axis in charges)):
            terms = zip(charges, signs, block, strict=True)
            excess = sum(sign * axis[i] for axis, sign, i in terms) - total
            if (excess % modulus if modulus else excess) == 0:
                expected.append(block)
        assert allowed_blocks(charges, signs, total, modulus) == expected


def test_allowed_blocks_among_more_combinations_than_could_be_visited():
    assert len(allowed_blocks([[0, 1]] * 60, [1] * 60, total=2)) == 60 * 59 // 2
    diagonal = allowed_blocks([range(100_000)] * 2, [1, -1])
    assert diagonal == [(i, i) for i in range(100_000)]


@pytest.mark.any_jax
def test_inference_among_more_pairs_than_could_be_visited():
    count = 100_000
    blocks = {(i, (i + 1) % count): np.ones((1, 1)) for i in range(count)}
    shift = BlockSparse.from_blocks([(1,) * count] * 2, blocks)
    twice = jax.eval_shape(lambda x: sparse.contract("ij,jk", x, x), shift)
    coordinates = twice._structure.coordinates
    np.testing.assert_array_equal(coordinates[:, 1], (np.arange(count) + 2) % count)

    # This gradient's operands are two vectors, whose blocks all meet.
    vector = BlockSparse.from_dense(
        np.ones(count), shift.sections[:1], np.arange(count)[:, None]
    )
    total = jax.grad(lambda x: sparse.contract("ij,j->i", x, vector).data.sum())
    np.testing.assert_array_equal(total(shift).data, np.ones(count))


def test_rows_keep_their_order_when_their_keys_would_overflow():
    rows = (1e6 * np.abs(random((200, 12)))).astype(np.int64)
    rows[:100, :9] = rows[100:, :9]
    order = np.argsort(matching.row_keys(rows))
    assert rows[order].tolist() == sorted(rows.tolist())


def test_a_transposition_on_xla_exports_with_no_custom_call():
    tensor = BlockSparse.from_blocks(SECTIONS, BLOCKS)

    def transposed(data):
        return sparse.contract("ij->ji", jax.tree.map(lambda _: data, tensor)).todense()

    stack = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5"), tensor.dtype)
    export = jax.export.export(jax.jit(jax.vmap(transposed)), platforms=["cpu", "cuda"])
    with options(route="xla"):
        exported = export(stack)
    np.testing.assert_array_equal(exported.call(tensor.data[None]), [DENSE.T])


def test_an_eager_transposition_makes_no_implicit_transfer():
    tensor = BlockSparse.from_blocks(SECTIONS, BLOCKS)
    with jax.transfer_guard("disallow"):
        moved = sparse.contract("ij->ji", tensor)
    np.testing.assert_array_equal(moved.todense(), DENSE.T)


def test_python_s_sum_adds_tensors_and_no_other_number():
    tensor = BlockSparse.from_blocks(SECTIONS, BLOCKS)
    np.testing.assert_array_equal(sum([tensor, tensor]).todense(), 2 * DENSE)
    with pytest.raises(TypeError, match="unsupported operand"):
        1 + tensor


def test_a_term_with_no_block_widens_no_sum():
    tensor = BlockSparse.from_blocks(SECTIONS, BLOCKS).astype("complex64")
    assert (BlockSparse.from_blocks(SECTIONS, {}) + tensor).dtype == "complex64"


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        ("float32", 1e20),
        ("float32", 1e-25),
        ("float32", 6e37),
        ("complex64", 1e-37j),
        ("float64", 1e-300),
        ("float16", 1e3),
    ],
)
def test_the_norm_has_the_range_of_its_dtype(dtype, scale):
    x = BlockSparse.from_blocks([[2]], {(0,): np.array([3 * scale, 4 * scale], dtype)})
    norm, gradient = jax.value_and_grad(BlockSparse.norm)(x)
    tolerance = 4 * float(np.finfo(dtype).eps)
    assert norm.dtype == np.finfo(dtype).dtype
    np.testing.assert_allclose(float(norm), 5 * abs(scale), tolerance)
    expected = np.array([0.6, 0.8]) * abs(scale) / scale
    np.testing.assert_allclose(gradient.data, expected, tolerance)


def norm_of(data):
    return BlockSparse.from_blocks([data.shape], {(0,): data}).norm()


@pytest.mark.parametrize(
    ("data", "norm"),
    [([], 0), ([3, -4], 5), ([True], 1), ([np.inf, 1], np.inf), ([np.nan, 0], np.nan)],
)
def test_the_norm_of_unusual_entries(data, norm):
    np.testing.assert_array_equal(norm_of(np.array(data)), norm)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_the_derivatives_of_a_squared_norm(outer):
    gradient = jax.grad(lambda x: norm_of(x) ** 2)
    hessian = jax.jit(outer(gradient))
    np.testing.assert_allclose(hessian(np.array([3.0, 4])), 2 * np.eye(2), atol=1e-14)
    assert gradient(np.zeros(2)).tolist() == [0, 0]
    assert np.isnan(hessian(np.zeros(2))).all()  # A finite answer would be wrong.
