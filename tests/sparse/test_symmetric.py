"""`sparse.symmetric` keeps all of an array, or says that it cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import sparse
from jax_cutensor.sparse import BlockSparse, Leg
from tests.helpers import assert_close, random
from tests.sparse.symmetric import dense

pytestmark = pytest.mark.any_jax

SPIN = Leg([1, -1], [1, 1])
LEGS = [SPIN, SPIN.dual()]
SZ, RAISING = np.diag([0.5, -0.5]), np.eye(2, k=1)


def operator(array, **keywords):
    return sparse.symmetric(array, LEGS, **keywords)


WAYS = {
    "numpy": lambda f, x: f(x),
    "list": lambda f, x: f(x.tolist()),
    "device": lambda f, x: f(jnp.asarray(x)),
    "constant": lambda f, x: jax.jit(lambda: f(x))(),
    "closure": lambda f, x: jax.jit(lambda y=jax.device_put(x): f(y))(),  # noqa: B008
    "grad": lambda f, x: jax.grad(lambda y: f(y).data.sum())(x),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(
    ("array", "legs", "message"),
    [
        (np.eye(2), [SPIN, SPIN], r"\(0, 0\) .* is 1\.0.*total=2,.*dual\(\)"),
        (SZ + RAISING / 4, LEGS, r"\(0, 1\) .* is 0\.25.*total=2, but .* is 0"),
        (np.array([[1, 5], [np.nan, 1]]), LEGS, r"\(1, 0\) .* is nan.*total=-2"),
        (np.array([[np.inf, 1], [0, np.nan]]), LEGS, r"\(0, 1\)"),
    ],
)
def test_known_entries_outside_the_blocks_are_refused(array, legs, message, way):
    with pytest.raises(ValueError, match=f"Entry {message}.*project=True"):
        way(lambda x: sparse.symmetric(x, legs), array)


def test_the_total_that_the_error_names_fits():
    leg = Leg([(0, 0), (5, 1), (1, 2), (2, 1)], [2, 0, 1, 2], modulus=(None, 3))
    array = np.zeros((5, 5))
    array[2, 4] = 1
    with pytest.raises(ValueError, match=r"\(2, 4\).*total=\(-1, 1\)"):
        sparse.symmetric(array, [leg, leg.dual()])
    assert_close(dense(sparse.symmetric(array, [leg, leg.dual()], (-1, 1))), array)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        ("float32", 1e-28),
        ("complex64", 3e38 + 3e38j),
        ("float64", 1e300),
        ("float16", 1),
        ("bfloat16", 1e-20),
    ],
)
def test_rounding_is_relative_to_the_array_and_its_dtype(dtype, scale):
    eps = float(jnp.finfo(dtype).eps)
    rounded, broken = (
        jnp.asarray(scale * (np.eye(2) + leak * RAISING), dtype)
        for leak in (2 * eps, eps**0.5)
    )
    for convert in (operator, lambda x: operator(np.asarray(x))):
        np.testing.assert_array_equal(convert(rounded).data, np.diag(rounded))
        with pytest.raises(ValueError, match="breaks the symmetry"):
            convert(broken)
    data = jax.vmap(operator)(jnp.stack([rounded, broken])).data
    np.testing.assert_array_equal(data[0], np.diag(rounded), strict=True)
    assert jnp.isnan(data[1]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gate_that_was_rounded_in_another_basis_is_accepted(dtype):
    leg = Leg([0, 1, 2], [16, 32, 16])
    charges = np.repeat(leg.charges, leg.extents)
    half = random((64, 64), dtype) * (charges[:, None] == charges)
    rotation = np.linalg.qr(random((64, 64), dtype, 1))[0]
    values, vectors = np.linalg.eigh(rotation @ (half + half.T) @ rotation.T)
    vectors = rotation.T @ vectors
    gate = vectors * np.exp(-0.1j * values) @ vectors.T
    assert gate[0, -1] != 0
    assert_close(dense(sparse.symmetric(gate, [leg, leg.dual()])), gate)


def test_what_is_not_finite_within_the_blocks_is_kept():
    array = np.diag([complex(np.inf, 1), 2])
    for convert in (operator, jax.jit(operator)):
        np.testing.assert_array_equal(convert(array).data, np.diag(array))


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_integers_are_checked_exactly(place):
    assert operator(place(np.eye(2, dtype=bool))).data.tolist() == [True, True]
    with pytest.raises(ValueError, match=r"\(1, 0\) of the array is -1,"):
        operator(place([[2**62, 0], [-1, 0]]))


def test_a_traced_array_whose_result_cannot_hold_a_nan_is_refused():
    integers = np.ones((2, 2), int)
    with pytest.raises(TypeError, match=r"int64 has none.*project=True"):
        jax.jit(operator)(integers)
    with pytest.raises(ValueError, match=r"allow no entry.*project=True"):
        jax.jit(lambda x: operator(x, total=1))(RAISING)
    projected = jax.jit(lambda x: operator(x, project=True))(integers)
    assert projected.data.tolist() == [1, 1]


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_derivatives_are_nan_where_the_value_is(derivative):
    def energy(fields):
        return operator(fields[0] * SZ + fields[1] * RAISING).data[0]

    slopes = jax.jit(derivative(energy))
    assert slopes(np.array([3.0, 0])).tolist() == [0.5, 0]
    assert np.isnan(slopes(np.array([3.0, 1]))).all()


def test_a_list_of_traced_entries():
    convert = jax.jit(lambda x: operator([[1.0, x], [0.0, 2.0]]).data)
    np.testing.assert_array_equal([convert(0.0), convert(1.0)], [[1, 2], [np.nan] * 2])


def test_on_a_mesh():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    rows = jax.NamedSharding(mesh, jax.P("x"))
    assert operator(jax.device_put(SZ, rows)).data.tolist() == [0.5, -0.5]
    with pytest.raises(ValueError, match="breaks the symmetry"):
        operator(jax.device_put(RAISING, rows))
    each = jax.shard_map(
        lambda x: operator(x).data, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec
    )
    data = jax.jit(each)(jax.device_put(np.vstack([SZ, RAISING]), rows))
    np.testing.assert_array_equal(data, [0.5, -0.5, np.nan, np.nan])


@pytest.mark.parametrize(("place", "size"), [(np.asarray, 11), (jax.device_put, 12)])
def test_an_eager_call_compiles_at_most_its_check(place, size, caplog):
    def compilations(extents):
        leg = Leg([0, 1], extents)
        caplog.clear()
        with jax.log_compiles(), jax.transfer_guard("disallow"):
            sparse.symmetric(array, [leg, leg.dual()])
        return caplog.text.count("Finished XLA compilation")

    array = place(np.eye(size + 1))
    # A GPU also compiles a padding and a kernel's call, which other structures share.
    on_device = 1 if jax.default_backend() == "cpu" else 4
    assert compilations([size, 1]) <= (on_device if place is jax.device_put else 0)
    assert compilations([1, size]) == 0


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        jnp.asarray,
        operator,
        lambda x: BlockSparse.from_dense(x, x.sections, x.coordinates),
        lambda x: BlockSparse.from_blocks([[2], [2]], {(0, 0): x}),
    ],
)
def test_a_tensor_is_not_taken_for_an_array(convert):
    with pytest.raises(TypeError, match=r"todense\(\)"):
        convert(operator(SZ))


def test_project_must_be_a_bool():
    with pytest.raises(TypeError, match="project must be a bool"):
        operator(SZ, project="no")
