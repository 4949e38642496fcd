"""Every pair of dtypes, and what `precision=` promises."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import contract
from tests.helpers import (
    CONJUGATIONS,
    FLOATS,
    assert_close,
    operands,
    primitives,
    random,
    reference,
    widen,
)

pytestmark = [
    pytest.mark.usefixtures("route"),
    pytest.mark.any_jax,
    pytest.mark.covering(route=["auto", "cutensor"]),
]

PAIRS = list(itertools.product(FLOATS, repeat=2))
TF32_TOLERANCE = 4e-3


def value_and_cotangents(subscripts, a, b, cotangent, **keywords):
    @jax.jit
    def run(a, b, cotangent):
        result, pullback = jax.vjp(
            lambda *xs: contract(subscripts, *xs, **keywords), a, b
        )
        return result, *pullback(cotangent)

    return run(a, b, cotangent)


def expected_of_product(a, b, cotangent, conjugate=(False, False)):
    """What `value_and_cotangents("ij,jk->ik", ...)` should give, worked in NumPy."""
    x, y = (
        widen(v).conj() if flag else widen(v)
        for v, flag in zip((a, b), conjugate, strict=True)
    )

    def project(gradient, primal, flag):
        if primal.dtype.kind != "c":
            return gradient.real
        return gradient.conj() if flag else gradient

    return (
        x @ y,
        project(widen(cotangent) @ y.T, a, conjugate[0]),
        project(x.T @ widen(cotangent), b, conjugate[1]),
    )


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("dtypes", PAIRS, ids="-".join)
def test_every_pair_with_gradients(dtypes, precision):
    a, b = operands([(10, 10), (10, 5)], dtypes)
    promoted = jnp.result_type(a, b)
    cotangent = random((10, 5), promoted, seed=2)
    results = value_and_cotangents("ij,jk->ik", a, b, cotangent, precision=precision)
    assert [x.dtype for x in results] == [promoted, a.dtype, b.dtype]

    may_use_tf32 = precision == "default" and promoted in ("float32", "complex64")
    for result, expected in zip(
        results, expected_of_product(a, b, cotangent), strict=True
    ):
        is_loose = may_use_tf32 and result.dtype != "bfloat16"
        assert_close(result, expected, TF32_TOLERANCE if is_loose else None)


@pytest.mark.parametrize("conjugate", CONJUGATIONS, ids=str)
@pytest.mark.parametrize(
    "dtypes", [pair for pair in PAIRS if "complex" in "".join(pair)], ids="-".join
)
@pytest.mark.covering(route=["cutensor"])
def test_conjugation_with_gradients(dtypes, conjugate):
    # The result is smaller than one operand and larger than the other, because a real
    # view conjugates whichever is smaller.
    a, b = operands([(6, 4), (4, 3)], dtypes)
    cotangent = random((6, 3), jnp.result_type(a, b), seed=2)
    results = value_and_cotangents("ij,jk->ik", a, b, cotangent, conjugate=conjugate)
    assert_close(results, expected_of_product(a, b, cotangent, conjugate))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_sums_accumulate_in_float32(dtype):
    ones = np.ones(4096, jnp.dtype(dtype))
    result, *gradients = value_and_cotangents("i,i->", ones, ones, ones[0])
    assert (result.dtype, float(result)) == (dtype, 4096)
    np.testing.assert_array_equal(widen(gradients), 1)
    assert float(contract("i->", ones)) == 4096
    assert float(contract("i,->", ones, ones[0])) == 4096
    matrix = np.ones((8, 4096), ones.dtype)
    np.testing.assert_array_equal(widen(contract("ik,jk", matrix, matrix)), 4096)


@pytest.mark.parametrize(
    ("dtypes", "preferred"),
    [
        (("float16", "float16"), "float32"),
        (("bfloat16", "bfloat16"), "float32"),
        (("float16", "float16"), "bfloat16"),
        (("float16", "float16"), "complex64"),
        (("float32", "float32"), "float64"),
        (("float32", "float32"), "bfloat16"),
        (("float32", "complex64"), "complex128"),
        (("complex128", "float64"), "complex64"),
        (("int8", "int8"), "float32"),
        (("float8_e4m3fn", "float8_e4m3fn"), "float32"),
    ],
    ids=str,
)
def test_preferred_element_type(dtypes, preferred):
    arrays = operands([(4, 33), (33, 5)], dtypes)
    result = contract("ij,jk", *arrays, preferred_element_type=preferred)
    assert result.dtype == preferred
    assert_close(result, reference("ij,jk", *arrays))


@pytest.mark.parametrize("exact", ["bool", "uint8", "int32", "int64"])
@pytest.mark.parametrize("inexact", ["float16", "float32", "complex128"])
def test_integers_with_floats(exact, inexact):
    a, b = operands([(4, 3, 2), (3, 5)], [exact, inexact])
    result = contract("ijs,jk->ik", a, b)
    assert result.dtype == inexact
    assert_close(result, reference("ijs,jk->ik", a, b))
    assert "cutensor_contract" in primitives(lambda b: contract("ijs,jk->ik", a, b), b)


@pytest.mark.parametrize(
    "dtypes",
    [("bool", "bool"), ("int8", "int8"), ("uint8", "int32"), ("float8_e4m3fn",) * 2],
    ids="-".join,
)
@pytest.mark.parametrize("subscripts", ["ijs,jk->ki", "ijs,ss->ij"])
def test_other_results_are_those_of_jnp_einsum(dtypes, subscripts):
    arrays = operands([(4, 3, 3), (3, 3)], dtypes)
    result, expected = contract(subscripts, *arrays), jnp.einsum(subscripts, *arrays)
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(widen(result), widen(expected))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("scalar", [True, 2, 2.0, 2j])
@pytest.mark.parametrize(
    "other", [3, 3.0, np.int32(3), np.float16(3), np.float32(3)], ids=repr
)
def test_weak_types_promote_as_in_a_product(scalar, other, x64):
    with jax.enable_x64(x64):
        result = contract(",", scalar, other)
        assert jax.typeof(result) == jax.typeof(jnp.multiply(scalar, other))
        assert np.asarray(result) == scalar * 3


def test_a_preferred_type_is_not_weak():
    assert contract(",", 2.0, 3.0).weak_type
    assert not contract(",", 2.0, 3.0, preferred_element_type=float).weak_type


def test_64_bit_operands_without_x64():
    a, b = operands([(2, 3), (3, 4)], ["float64", "complex128"])
    with jax.enable_x64(False):
        result = contract("ij,jk", a, b)
    assert result.dtype == "complex64"
    assert_close(result, a @ b)


def test_strict_promotion_applies_to_the_operands_only():
    a, b = operands([(2, 3), (3, 4)], ["float32", "complex64"])
    with jax.numpy_dtype_promotion("strict"):
        with pytest.raises(ValueError, match="strict"):
            contract("ij,jk", a, b)
        result = contract("ij,jk", a, b, preferred_element_type="complex64")
    assert_close(result, a @ b)


@pytest.mark.parametrize(
    "precision",
    [
        "float32",
        "F32_F32_F32",
        lax.Precision.HIGHEST,
        lax.DotAlgorithmPreset.F32_F32_F32,
        ("default", "highest"),
    ],
    ids=str,
)
def test_spellings_of_highest_precision(precision):
    a, b = operands([(16, 64), (64, 16)], "complex64")
    with jax.default_matmul_precision("default"):
        assert_close(contract("ij,jk", a, b, precision=precision), widen(a) @ b, 1e-6)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_preset_neither_narrows_64_bits_nor_drops_imaginary_parts(dtype):
    a, b = operands([(4, 8), (8, 4)], dtype)
    assert_close(contract("ij,jk", a, b, precision="BF16_BF16_F32"), widen(a) @ b)


def test_operands_are_not_narrowed_to_a_preferred_type():
    small, large = np.float32([1e-3]), np.float32([1e5, 1e5])
    assert contract(",i->", 1e5, small, preferred_element_type="float16") == 100
    assert contract("j,i->", large, small, preferred_element_type="float16") == 200


def test_a_python_type_is_as_wide_as_x64_allows():
    with jax.enable_x64(False):
        assert contract(",", 2, 3, preferred_element_type=float).dtype == "float32"
