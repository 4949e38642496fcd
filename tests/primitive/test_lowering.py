"""What is emitted for CUDA. None of this needs a GPU, or cuTENSOR."""

import functools
import re
import string

import jax
import jax.numpy as jnp
import pytest

from jax_cutensor import contract, options
from jax_cutensor._algorithms import xla
from tests.helpers import (
    abstract,
    assert_close,
    cuda_program,
    custom_calls,
    exporter,
    random,
    reference,
)


def forced(subscripts, *operands, **keywords):
    with options(route="cutensor"):
        return cuda_program(
            functools.partial(contract, subscripts, **keywords), *operands
        )


def test_the_call_is_canonical_row_major_and_self_describing():
    program = forced(
        "wxyz,zv->vwxy",
        abstract((2, 1, 3, 4), "complex64"),
        abstract((4, 5), "complex64"),
        conjugate=(True, False),
    )
    (call,) = custom_calls(program)
    for expected in [
        "(tensor<6x4xcomplex<f32>>, tensor<4x5xcomplex<f32>>) ->",
        "-> (tensor<5x6xcomplex<f32>>",
        "lhs_modes = dense<[97, 98]>",
        "rhs_modes = dense<[98, 99]>",
        "out_modes = dense<[99, 97]>",
        "conjugate_lhs = true",
        "conjugate_rhs = false",
        "operand_layouts = [dense<[1, 0]> : tensor<2xindex>, dense<[1, 0]>",
        "result_layouts = [dense<[1, 0]>",
        "version = 1",
        'name = "wxyz,zv->vwxy of conj(complex64[2,1,3,4])',
    ]:
        assert expected in call
    assert "transpose" not in program


@pytest.mark.parametrize(
    ("dtypes", "precision", "compute", "buffers"),
    [
        (("float16", "float16"), "default", "32F", ("f16", "f16")),
        (("bfloat16", "bfloat16"), "BF16_BF16_F32", "32F", ("bf16", "bf16")),
        (("float16", "bfloat16"), "default", "TF32", ("f32", "f32")),
        (("float32", "float32"), "tensorfloat32", "TF32", ("f32", "f32")),
        (("float32", "float32"), "TF32_TF32_F32_X3", "3XTF32", ("f32", "f32")),
        (("float32", "float32"), "highest", "32F", ("f32", "f32")),
        (("float32", "float64"), "default", "64F", ("f64", "f64")),
        (("float32", "complex64"), "default", "TF32", ("f32", "complex<f32>")),
        (("complex64", "float64"), "default", "64F", ("complex<f64>", "f64")),
        (("int32", "complex64"), "highest", "32F", ("f32", "complex<f32>")),
    ],
)
def test_types_and_arithmetic(dtypes, precision, compute, buffers):
    operands = abstract((2, 3), dtypes[0]), abstract((3, 4), dtypes[1])
    (call,) = custom_calls(forced("ij,jk", *operands, precision=precision))
    assert f'compute = "{compute}"' in call
    assert f"(tensor<2x3x{buffers[0]}>, tensor<3x4x{buffers[1]}>)" in call


def test_real_with_complex_casts_nothing():
    program = forced("ij,jk", abstract((2, 3)), abstract((3, 4), "complex64"))
    assert "rhs_modes = dense<[98, 99, 100]>" in program
    assert "convert" not in program


def test_derivatives_under_vmap_are_all_calls():
    def loss(a, b):
        return abs(contract("ij,jk", a, b)).sum()

    with options(route="cutensor"):
        gradients = jax.vmap(jax.grad(loss, (0, 1)), (1, None))
        program = cuda_program(
            gradients, abstract((2, 5, 3)), abstract((3, 4), "complex64")
        )
    assert len(custom_calls(program)) == 3
    assert "dot_general" not in program


@pytest.mark.parametrize(
    ("shapes", "keywords", "reason"),
    [
        (
            [(2, 3), (3, 4)],
            {"precision": "BF16_BF16_F32_X6"},
            "no equivalent of precision",
        ),
        ([(2**31, 2), (2, 2)], {}, "size 2147483648"),
    ],
)
def test_what_cutensor_cannot_serve(shapes, keywords, reason):
    operands = [abstract(shape) for shape in shapes]
    with pytest.raises(ValueError, match=reason):
        forced("ij,jk", *operands, **keywords)
    product = functools.partial(contract, "ij,jk", **keywords)
    assert not custom_calls(cuda_program(product, *operands))


@pytest.mark.parametrize("subscripts", ["ibs,tsb->bti", ",ibs->sib", "ibs,ibs->"])
def test_sides_too_long_for_a_dot_are_multiplied_and_summed(subscripts, monkeypatch):
    monkeypatch.setattr(xla, "LONGEST_MODE", 6)
    terms = subscripts.partition("->")[0].split(",")
    shapes = [tuple({"i": 7, "b": 2, "s": 3, "t": 5}[m] for m in t) for t in terms]
    arrays = [random(shapes[0], "float32"), random(shapes[1], "complex128")]
    product = functools.partial(contract, subscripts, conjugate=(False, True))
    with options(route="xla"):
        assert "dot_general" not in cuda_program(product, *arrays)
        result = product(*arrays)
    assert_close(result, reference(subscripts, *arrays, conjugate=(False, True)))


@pytest.mark.parametrize(
    ("last", "seen"), [(2**18, "32x2x8388608"), (2, "x".join("2" * 12))]
)
def test_xla_gets_merged_modes_at_high_rank_unless_the_pair_is_modest(last, seen):
    gate = functools.partial(contract, "abcdefghijkl,Xf->abcdeXghijkl")
    with options(route="xla"):
        program = cuda_program(gate, abstract((2,) * 11 + (last,)), abstract((2, 2)))
    assert f"tensor<{seen}xf32>" in next(
        x for x in program.splitlines() if "dot_general" in x
    )


@pytest.mark.parametrize(
    ("rank", "dtype", "fences"),
    [(24, "float32", 2), (24, "complex64", 0), (12, "float32", 0)],
)
def test_merged_modes_are_fenced_where_xla_may_not_compile(rank, dtype, fences):
    wires = string.ascii_lowercase[:rank]
    gate = functools.partial(contract, f"{wires},Xf->{wires.replace('f', 'X')}")
    with options(route="xla"):
        program = cuda_program(gate, abstract((2,) * rank, dtype), abstract((2, 2)))
    assert program.count("optimization_barrier") == fences


def test_modes_that_hardly_merge_reach_xla_as_written():
    product = functools.partial(contract, "abcdefghi,Xe->Xhifdbgca")
    with options(route="xla"):
        assert "reshape" not in cuda_program(
            product, abstract((2,) * 9), abstract((2, 2))
        )


def test_precision_is_read_when_tracing():
    with jax.default_matmul_precision("default"):
        traced = jax.jit(functools.partial(contract, "ij,jk")).trace(
            *[abstract((2, 2))] * 2
        )
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" not in traced.lower().as_text()


def test_export_with_symbolic_shapes():
    n, m = jax.export.symbolic_shape("n, m")
    chain = functools.partial(
        contract, "nij,jk,kl->nil", conjugate=(False, False, True)
    )
    types = abstract((n, 2, 3)), abstract((3, 4)), abstract((4, m), "complex64")
    with options(route="cutensor"):
        exported = exporter(chain, ["cuda"])(*types)
    assert len(custom_calls(exported.mlir_module())) == 2
    assert exported.out_avals[0].shape == (n, 2, m)


@pytest.mark.parametrize(("dtype", "calls"), [("float16", 1), ("bfloat16", 0)])
def test_auto_exports_no_call_that_cutensor_may_refuse(dtype, calls):
    export = exporter(functools.partial(contract, "asb,ts->atb"), ["cuda"])
    with options(route="auto"):
        exported = export(abstract((4096, 4, 4096), dtype), abstract((4, 4), dtype))
    assert len(custom_calls(exported.mlir_module())) == calls


@pytest.mark.parametrize(
    "subscripts", ["ij,jk->ik", "ij,jk->ki", "ijl,kj->ikl", "bij,jbk->kbi", "ij,j->i"]
)
def test_xla_gets_the_dot_that_jnp_einsum_would_give_it(subscripts):
    extents = {"i": 3, "j": 4, "k": 5, "l": 6, "b": 7}
    terms = subscripts.partition("->")[0].split(",")
    types = [abstract(tuple(map(extents.get, term))) for term in terms]

    def dots(einsum):
        program = cuda_program(functools.partial(einsum, subscripts), *types)
        return re.findall(r"dot_general %\w+, %\w+(.*)", program)

    (theirs,) = dots(jnp.einsum)
    assert dots(contract) == [theirs]


@pytest.mark.parametrize(
    ("then", "is_fenced"),
    [
        (lambda y, _: y.at[0].set(1), True),
        (lambda y, _: jax.jit(lambda y: y.ravel().at[:64].add(1))(y), True),
        (lambda y, _: jnp.sin(y).at[0].set(1), False),
        (lambda y, stack: stack.at[0].set(y), False),
    ],
)
def test_only_a_result_that_is_updated_is_fenced(then, is_fenced):
    def f(x, stack):
        return then(contract("ab,bc->ac", x, x), stack)

    program = cuda_program(f, abstract((64, 64)), abstract((3, 64, 64)))
    assert ("optimization_barrier" in program) == is_fenced
