"""complex64 as one real product."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jax_cutensor import contract, explain, options
from jax_cutensor._algorithms import bench, real_product
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import current_options
from jax_cutensor._pair import Subscripts
from jax_cutensor._primitive.definition import to_pair
from tests.helpers import (
    CONJUGATIONS,
    abstract,
    assert_close,
    cuda_program,
    custom_calls,
    operands,
    reference,
    widen,
    with_gradients,
)

pytestmark = pytest.mark.any_jax

EXTENTS = {"m": 9, "n": 4, "k": 5, "l": 2, "b": 3}
LAYOUTS = ["mk,kn->mn", "km,nk->nm", "nk,km->mn", "bmk,bkn->bmn", "kmbl,lnkb->nbm"]
LARGE = [abstract((3888, 3888), "complex64")] * 2


def case(subscripts, conjugate, dtypes=("complex64",) * 3):
    terms = subscripts.replace("->", ",").split(",")
    arrays = operands([[*map(EXTENTS.get, t)] for t in terms[:2]], dtypes[:2])
    pair = to_pair(
        *arrays,
        subscripts=Subscripts(*terms),
        conjugate=conjugate,
        dtype=np.dtype(dtypes[2]),
        precision="default",
    )
    expected = reference(subscripts, *arrays, conjugate=conjugate)
    return pair, arrays, expected if pair.out.is_complex else expected.real


def in_place(pair):
    """In full float32, so that a wrong sign cannot hide in TF32's rounding."""
    target = Target.on([], current_options())
    exact = dataclasses.replace(pair, precision="highest")
    return real_product.RealProduct().default_plan(exact, target)


@pytest.mark.parametrize("out", ["complex64", "float32"])
@pytest.mark.parametrize("conjugate", CONJUGATIONS)
@pytest.mark.parametrize("subscripts", LAYOUTS)
def test_on_cutensor(cutensor, subscripts, conjugate, out):
    pair, arrays, expected = case(
        subscripts, conjugate, ("complex64", "complex64", out)
    )
    emit = functools.partial(in_place(pair).emit, pair, name="")
    assert_close(jax.jit(emit)(*arrays), expected)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("complex64", "complex64", "complex64"),
        ("complex64", "complex64", "float32"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float32", "complex64"),
        ("complex64", "float32", "float32"),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("conjugate", CONJUGATIONS)
def test_on_xla(dtypes, conjugate):
    pair, arrays, expected = case(LAYOUTS[-1], conjugate, dtypes)
    pair = dataclasses.replace(pair, preset="F32_F32_F32")
    assert_close(real_product.CopiesPlan().emit(pair, *arrays, ""), expected)


@pytest.mark.parametrize("entry", [np.inf, np.nan, complex(0, np.inf)])
@pytest.mark.parametrize("operand", [0, 1])
def test_the_same_elements_are_not_finite(cutensor, operand, entry):
    pair, arrays, _ = case(LAYOUTS[0], (False, False))
    arrays[operand][1, 2] = entry
    result = in_place(pair).emit(pair, *arrays, "")
    with np.errstate(invalid="ignore"):
        expected = reference(LAYOUTS[0], *arrays)
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(expected))


def test_only_the_smaller_operand_is_copied(imitation):
    shapes = (2**16, 1024), (1024, 1024)
    types = [abstract(shape, "complex64") for shape in shapes]
    with options(autotune=False):
        product = functools.partial(contract, "ij,jk", precision="default")
        (call,) = custom_calls(jax.jit(product).lower(*types).as_text())
        (step,) = explain("ij,jk", *types, precision="default").steps
    assert "(tensor<65536x1024xcomplex<f32>>, tensor<1024x2x1024xcomplex<f32>>)" in call
    assert "-> (tensor<65536x1024xcomplex<f32>>" in call
    assert step.arithmetic == "tf32, as a real product"
    assert 16 << 20 <= step.workspace_bytes < 17 << 20


@pytest.mark.parametrize(
    ("settings", "precision"), [({}, "highest"), ({"workspace_limit": 1e8}, "default")]
)
def test_where_it_is_not_taken(imitation, settings, precision):
    with options(autotune=False, **settings):
        (step,) = explain("ij,jk", *LARGE, precision=precision).steps
    assert (step.route, "real" in step.arithmetic) == ("xla", False)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [("ij,jk", [(3888, 3888)] * 2), ("ba,cad->cbd", [(512, 512), (4096, 512, 8)])],
)
def test_an_export_gains_no_custom_call(imitation, subscripts, shapes):
    product = jax.jit(functools.partial(contract, subscripts, precision="default"))
    types = (abstract(shape, "complex64") for shape in shapes)
    exported = jax.export.export(product, platforms=["cuda"])(*types)
    assert not custom_calls(exported.mlir_module())


def test_with_no_memory_to_measure_in_it_makes_no_copies(imitation, monkeypatch):
    monkeypatch.setattr(bench.Bench, "free_bytes", 0)
    (step,) = explain("ij,jk", *LARGE, precision="TF32_TF32_F32_X3").steps
    assert (step.workspace_bytes, "not measured" in step.reason) == (0, True)


@pytest.mark.parametrize("route", ["auto", "xla"])
@pytest.mark.parametrize("preset", ["TF32_TF32_F32_X3", "BF16_BF16_F32_X3"])
def test_a_preset_serves_complex_operands(imitation, route, preset):
    with options(route=route, autotune=False):
        product = functools.partial(contract, "ij,jk", precision=preset)
        program = cuda_program(product, *LARGE)
        (step,) = explain("ij,jk", *LARGE, precision=preset).steps
    assert "num_primitive_operations = 3" in program
    assert step.arithmetic == f"{preset}, as a real product"


@pytest.mark.parametrize("route", ["cutensor", "kernel", "xla"])
def test_other_routes_and_a_cpu_take_a_preset_for_full_precision(no_gpu, route):
    with options(route=route):
        (step,) = explain("ij,jk", *LARGE, precision="BF16_BF16_F32").steps
    assert step.arithmetic == "float32"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("default", 2e-3), ("TF32_TF32_F32_X3", 1e-4), ("BF16_BF16_F32_X3", 1e-4)],
)
def test_a_large_product_and_its_gradients(precision, tolerance):
    arrays = operands([(2048, 2304), (2304, 1920)], "complex64")
    keywords = {"precision": precision, "conjugate": (True, False)}
    with options(autotune=False):
        assert "real" in explain("ij,jk", *arrays, **keywords).steps[0].arithmetic
        ours = with_gradients(functools.partial(contract, "ij,jk", **keywords))
        result = jax.jit(ours)(*arrays)
    exact = jax.jit(with_gradients(lambda a, b: a.conj() @ b))(*map(widen, arrays))
    assert_close(result, exact, tolerance)
