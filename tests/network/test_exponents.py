"""`strip_exponent=True`: networks whose value is outside the range of floats."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import contract, explain, ncon
from tests.helpers import assert_close, operands, reference, widen

pytestmark = pytest.mark.any_jax

stripped = functools.partial(contract, strip_exponent=True)
TRIANGLE, SHAPES = "ab,bc,ca->", [(7, 5), (5, 11), (11, 7)]
LIMITS = pytest.mark.parametrize("limit", [None, 100])


def logarithm(result):
    mantissa, exponent = result
    return jnp.log(abs(mantissa)) + exponent * math.log(10)


def unscaled(result, power=0):
    mantissa, exponent = result
    return widen(mantissa) * 10.0 ** (float(exponent) - power)


def test_the_norm_of_a_product_state_whose_halves_overflow_and_underflow():
    sites = [np.float32([3, 4])] * 32 + [np.float32([0.12, 0.16])] * 32
    labels = [[site] for site in range(1, 65) for _ in "kb"]
    tensors = [site for site in sites for _ in "kb"]
    result = ncon(tensors, labels, strip_exponent=True)
    assert unscaled(result) == pytest.approx(1, rel=2e-5)


@pytest.mark.covering(("dtypes", "limit"), "output")
@LIMITS
@pytest.mark.parametrize("output", ["", "b", "ca"])
@pytest.mark.parametrize(
    ("dtypes", "power"),
    [
        (["float32"] * 3, 30),
        (["complex64", "float32", "float32"], -30),
        (["float64", "complex128", "float64"], 300),
        (["float64"] * 3, -300),
        (["float16"] * 3, 3),
        (["bfloat16"] * 3, 30),
    ],
)
def test_values_and_types(dtypes, power, output, limit):
    arrays = [(x * 10.0**power).astype(x.dtype) for x in operands(SHAPES, dtypes)]
    flags = [True, False, False]
    mantissa, exponent = result = stripped(
        TRIANGLE + output, *arrays, conjugate=flags, max_intermediate_bytes=limit
    )
    assert mantissa.dtype == jnp.result_type(*dtypes)
    assert (exponent.shape, exponent % 1) == ((), 0)
    assert exponent.dtype == ("float64" if abs(power) == 300 else "float32")
    assert 1 <= abs(mantissa).max() <= 10
    near_one = [widen(x) / 10.0**power for x in arrays]
    assert_close(
        unscaled(result, 3 * power),
        reference(TRIANGLE + output, *near_one, conjugate=flags),
        20 * float(jnp.finfo(mantissa.dtype).eps),
    )


def test_a_long_product_keeps_the_digits_of_float32():
    """Powers of two multiply exactly, so any error is that of the change of base."""
    mantissa, exponent = stripped("," * 24 + "->", *[np.float32(2.0**120)] * 25)
    assert exponent == math.floor(3000 * math.log10(2))
    assert mantissa == pytest.approx(10 ** (3000 * math.log10(2) % 1), rel=1e-6)


@pytest.mark.covering(route=["auto"])
@LIMITS
def test_derivatives(limit, route):
    arrays = operands(SHAPES, ["complex128", "float64", "float64"])

    def ours(a, *others):
        scaled = (x * 1e200 for x in (a, *others))
        return logarithm(stripped(TRIANGLE, *scaled, max_intermediate_bytes=limit))

    def plain(*arrays):
        # On a GPU, XLA cannot compile these derivatives of a dot of mixed types.
        promoted = (x.astype(complex) for x in arrays)
        return jnp.log(abs(jnp.einsum(TRIANGLE, *promoted))) + 600 * math.log(10)

    def derivatives(f):
        gradient = jax.value_and_grad(f, (0, 1, 2))
        return jax.jvp(jax.jit(gradient), arrays, [x**2 for x in arrays])

    assert_close(derivatives(ours), derivatives(plain), 1e-11)


def test_the_exponent_has_no_derivative():
    gradient = jax.grad(lambda x: stripped("i,i->", x, x)[1])(np.float32([3e20, 4e20]))
    np.testing.assert_array_equal(gradient, 0)


@LIMITS
def test_each_example_of_a_batch_has_its_own_exponent(limit):
    a, b, c = operands(SHAPES, "float32")
    scales = np.float32([1e-30, 1, 1e30])

    def network(s):
        return stripped(TRIANGLE, s * a, s * b, s * c, max_intermediate_bytes=limit)

    expected = np.log(abs(reference(TRIANGLE, a, b, c))) + 3 * np.log(scales)
    assert_close(logarithm(jax.vmap(network)(scales)), expected)


@pytest.mark.parametrize("output", ["", "i"])
@pytest.mark.parametrize("first", [0, 1e-37])
def test_a_slice_of_zeros_or_of_another_scale_hides_no_other(output, first):
    x = np.float32([first, 3e-25, 0, 4e-25])

    def network(x):
        return stripped(f"i,i,i->{output}", x, x, x, max_intermediate_bytes=4)

    assert_close(
        unscaled(network(x), -75), reference(f"i,i,i->{output}", *[x * 1e25] * 3), 1e-6
    )


def test_the_derivative_at_a_slice_of_zeros():
    x, y = np.float32([0, 2]), np.float32([3, 5])

    def network(x):
        return logarithm(stripped("i,i,i->", x, y, y, max_intermediate_bytes=4))

    assert_close(jax.grad(network)(x), y * y / 50)


@LIMITS
@pytest.mark.parametrize("entry", [0, np.inf, np.nan])
def test_a_value_with_no_exponent_stays_as_it_is(entry, limit):
    arrays = [np.full(SHAPES[0], entry), *map(np.ones, SHAPES[1:])]
    mantissa, exponent = stripped(TRIANGLE, *arrays, max_intermediate_bytes=limit)
    np.testing.assert_array_equal(mantissa, entry)
    assert np.isfinite(10**exponent)


def test_one_operand_scalars_and_empty_tensors():
    assert_close(
        stripped("ii->", np.float32(3e38) * np.eye(4, dtype="f")), (1.2, 39), 1e-6
    )
    assert_close(stripped(",i->i", 2e300, np.float32([3, 4])), (np.array([6, 8]), 300))
    assert stripped("ij,jk", np.ones((2, 0)), np.ones((0, 0)))[0].shape == (2, 0)


@LIMITS
@pytest.mark.parametrize("out_sharding", [None, jax.P(None, "x")])
def test_sharded_operands(limit, out_sharding):
    arrays = operands([(8, 8)] * 3)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        rows = jax.device_put(arrays[0], jax.P("x", None))
        result = stripped(
            "ab,bc,cd",
            rows,
            *arrays[1:],
            max_intermediate_bytes=limit,
            out_sharding=out_sharding,
        )
    assert result[0].sharding.spec == (out_sharding or jax.P("x", None))
    assert_close(unscaled(result), reference("ab,bc,cd", *arrays))


@LIMITS
def test_in_shard_map(limit):
    arrays = operands([(4, *shape) for shape in SHAPES])
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    network = jax.vmap(
        functools.partial(stripped, TRIANGLE, max_intermediate_bytes=limit)
    )
    sharded = jax.shard_map(
        network, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    result = sharded(*jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("x"))))
    expected = np.log(abs(reference("zab,zbc,zca->z", *arrays)))
    assert_close(logarithm(jax.device_get(result)), expected)


def test_integers_need_a_floating_result():
    big = np.full(3, 2**30, np.int32)
    with pytest.raises(TypeError, match="needs a floating-point result"):
        stripped("i,i", big, big)
    result = stripped("i,i", big, big, preferred_element_type=float)
    assert unscaled(result) == pytest.approx(3 * 2**60)


def test_explain_takes_it_and_it_must_be_a_bool():
    arrays = operands(SHAPES)
    assert explain(TRIANGLE, *arrays, strip_exponent=True) == explain(TRIANGLE, *arrays)
    with pytest.raises(TypeError, match="strip_exponent must be a bool"):
        contract(TRIANGLE, *arrays, strip_exponent="no")


def test_an_unreduced_result_is_refused():
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        x = jax.device_put(np.ones(4), jax.P("x"))
        with pytest.raises(ValueError, match="cannot be unreduced"):
            stripped("i,i", x, x, out_sharding=jax.P(unreduced={"x"}))


@pytest.mark.parametrize("limit", [None, 4])
def test_large_entries_that_never_meet_hide_no_small_term(limit):
    def network(x, y):
        return stripped("a,a->", x, y, max_intermediate_bytes=limit)

    def product(x, y):
        mantissa, exponent = network(x, y)
        return mantissa * 10**exponent

    @jax.jit
    def results(x, y):
        slope = jax.grad(lambda x: logarithm(network(x, y)))(x)
        return network(x, y), jax.grad(product, (0, 1))(x, y), slope

    for large, small in [(1e10, 1e-10), (1e30, 1e-3), (1e37, 1e5)]:
        x, y = np.float32([[large, 0, small], [0, large, small]])
        result, gradients, slope = results(x, y)
        np.testing.assert_allclose(unscaled(result), small**2, 1e-5)
        np.testing.assert_allclose(gradients, [y, x], 1e-5)
        np.testing.assert_allclose(slope, widen(y) / small**2, 1e-5)


@pytest.mark.parametrize("limit", [None, 4])
def test_a_result_keeps_entries_of_any_ratio_that_a_plain_one_does(limit):
    x = np.float32([1e15, 1e-10, 0, np.inf])
    result = stripped("a,a->a", x, x, max_intermediate_bytes=limit)
    np.testing.assert_allclose(unscaled(result), widen(x) ** 2, 1e-5)


@pytest.mark.parametrize(("dtype", "power"), [("float32", 9), ("complex128", 75)])
def test_random_networks_of_graded_entries_lose_no_entry(dtype, power):
    """Entries of any size stand beside zeros, so that the large ones seldom meet."""
    rng, shape = np.random.default_rng(0), (500, 3, 3)
    phase = 1j if dtype == "complex128" else 1
    a, b, c = arrays = [
        (
            phase * 10 ** rng.uniform(-power, power, shape) * (rng.random(shape) < 0.5)
        ).astype(dtype)
        for _ in range(3)
    ]

    def product(*matrices):
        mantissa, exponent = stripped("ab,bc,cd", *matrices)
        return mantissa * (10**exponent).astype(dtype)

    value, pullback = jax.vjp(jax.jit(jax.vmap(product)), *arrays)
    a, b, c, ones = map(widen, (a, b, c, np.ones(shape, dtype)))
    gradients = [ones @ (b @ c).mT, a.mT @ ones @ c.mT, (a @ b).mT @ ones]
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(value, a @ b @ c, tolerance)
    np.testing.assert_allclose(pullback(ones.astype(dtype)), gradients, tolerance)


def test_the_gradient_of_a_logarithm_as_the_value_passes_the_ends_of_the_range():
    """A plain product's cotangents would underflow before its value overflows."""
    weights = np.full((32, 32), 1 / 32, "float32")
    weights[0, 0] = 1e-20

    def log_z(x):
        return logarithm(stripped("ab,bc,cd,da->", x, x, x, x))

    scales = 10 ** np.arange(-11, 11, 0.125, "float32")[:, None, None]
    gradients = jax.jit(jax.vmap(jax.grad(log_z)))(scales * weights)
    cube = np.linalg.matrix_power(widen(weights), 3)
    expected = 4 * cube.T / np.trace(cube @ weights)
    np.testing.assert_allclose(gradients, expected / scales, 1e-5)


def test_a_summed_axis_may_be_sharded_in_one_operand_or_in_both():
    x, y = operands([(8, 8)] * 2)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        rows = jax.device_put(x, jax.P("x", None))
        for spec in (jax.P(), jax.P("x", None), jax.P(None, "x")):
            columns = jax.device_put(y, spec)
            result = stripped("ab,ab->", columns, rows, out_sharding=jax.P())
            assert_close(unscaled(result), reference("ab,ab->", x, y))
