"""The tiling of large pairs, and its compilation by NVRTC. None of it needs a GPU."""

import functools
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks import case
from jax_cutensor import _shim, contract, options
from jax_cutensor._kernels import banks, compiler
from jax_cutensor._kernels.layout import Layout
from jax_cutensor._kernels.product import Product
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._routes import RefusedError, kernel
from tests.helpers import H200, abstract, cuda_program, kernel_calls, output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC needs Linux")

CASES = [
    each
    for path in sorted(Path(case.__file__).with_name("cases").glob("*.json"))
    for each in case.load(path)
]
GPU = kernel.NOMINAL


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(_shim, "local_gpu", lambda: None)
    compiler._image.cache_clear()
    yield
    compiler._image.cache_clear()


def pair_of(subscripts, shapes, dtypes, precision="default"):
    lhs, rhs, out = subscripts.replace("->", ",").split(",")
    extents = dict(zip(lhs + rhs, (*shapes[0], *shapes[1]), strict=True))
    types = [*map(jnp.dtype, dtypes), jnp.dtype(jnp.promote_types(*dtypes))]
    tensors = (
        Tensor(modes, tuple(map(extents.get, modes)), dtype)
        for modes, dtype in zip((lhs, rhs, out), types, strict=True)
    )
    return Pair(*tensors, precision).canonical()


def best(pair, gpu=GPU):
    return kernel.candidates(pair, gpu, None)[0].plan


@pytest.mark.parametrize("each", CASES, ids=lambda each: each.name)
def test_every_candidate_fits_the_gpu_and_covers_the_pair(each):
    pair = pair_of(each.subscripts, each.shapes, each.dtypes)
    product = Product.of(pair)
    for plan, _ in kernel.candidates(pair, GPU, None):
        tiling, launch = plan.tiling, plan.launch(pair)
        shared, variant = launch.grid.shared_bytes, launch.variant
        assert shared == Layout(product, tiling).footprint().shared_bytes(tiling.stages)
        assert tiling.blocks_per_processor * (shared + 3072) <= H200.shared_bytes
        assert len(launch.geometry) == 3584  # As the kernels assert.
        assert 0 < launch.grid.blocks < 2**31

        tile = dict(zip(product.extents, tiling.tile, strict=True))
        size, (batch, rows, columns, _) = product.sides(tile), tiling.workers
        row_lanes, column_lanes = (8, 4) if tiling.on_tensor_cores else (1, 1)
        assert batch == size.batch
        assert rows * row_lanes * variant.rows >= size.rows
        assert columns * column_lanes * variant.columns >= size.columns
        assert math.prod(tiling.workers) * row_lanes * column_lanes <= tiling.threads
        copied = variant.a_copies * variant.a_bytes * tiling.threads
        assert copied >= size.batch * size.rows * size.terms * product.itemsizes[0]


def test_a_shuffled_result_is_read_and_written_in_long_runs():
    pair = pair_of("abcd,eb->deca", [(72,) * 4, (24, 72)], ["float64"] * 2)
    tile = dict(zip(Product.of(pair).extents, best(pair).tiling.tile, strict=True))
    assert min(tile["d"], tile["a"]) * 8 >= 64


@pytest.mark.parametrize("subscripts", ["asb,ts->atb", "asb,atb->st"])
def test_gates_on_every_qubit_share_a_few_kernels(subscripts):
    variants = set()
    for qubit in range(23):
        state = (2**qubit, 4, 2 ** (22 - qubit))
        other = (4, 4) if subscripts.endswith("atb") else state
        pair = pair_of(subscripts, [state, other], ["complex64"] * 2)
        variants.add(best(pair).launch(pair).variant)
    assert len(variants) <= 6


def test_no_thread_adds_up_a_long_float32_sum_alone():
    pair = pair_of("ik,jk->ij", [(2, 2**34)] * 2, ["float32"] * 2, "highest")
    tiling = best(pair).tiling
    assert 2**34 / (tiling.chunks * tiling.workers[3]) <= 2100
    with pytest.raises(RefusedError, match="within workspace_limit"):
        kernel.candidates(pair, GPU, 1000)


def test_tensor_cores_keep_to_the_precision():
    def arithmetics(precision):
        pair = pair_of(
            "ab,bc->ac", [(2**20, 32), (32, 32)], ["complex64"] * 2, precision
        )
        return {plan.arithmetic(pair) for plan, _ in kernel.candidates(pair, GPU, None)}

    assert "tf32" in arithmetics("default")
    assert arithmetics("highest") == arithmetics("TF32_TF32_F32_X3") == {"float32"}


@pytest.mark.parametrize(
    ("stride", "itemsize", "passes"),
    [(4, 4, 1), (0, 4, 1), (128, 4, 32), (132, 4, 1), (8, 8, 2), (32, 8, 8)],
)
def test_bank_conflicts_are_counted(stride, itemsize, passes):
    assert banks.passes({lane: lane * stride for lane in range(32)}, itemsize) == passes


def test_padding_parts_the_lanes_that_would_share_a_bank():
    access = [{"r": lane // 4, "k": lane % 4} for lane in range(32)]
    pad = functools.partial(banks.padded_strides, "rk", {"r": 8, "k": 32}, 4, 16)
    assert pad(0.5, access) == ({"k": 4, "r": 144}, 1152)
    assert pad(0.0, access) == ({"k": 4, "r": 128}, 1024)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtypes"),
    [
        ("asb,ts->atb", [(999, 4, 999), (4, 4)], ["complex64", "float32"]),
        ("asb,atb->st", [(999, 4, 999)] * 2, ["complex128"] * 2),
        ("asb,ts->bta", [(999, 33, 999), (40, 33)], ["float64"] * 2),
        ("asb,ts->bta", [(999, 33, 999), (40, 33)], ["bfloat16"] * 2),
        ("ikb,kjb->ijb", [(3, 3, 2**31 + 1)] * 2, ["float16"] * 2),
    ],
)
@pytest.mark.parametrize(
    ("gpu", "start"),
    [(GPU, b"\x7fELF"), (kernel._PORTABLE, b"//")],
    ids=["cubin", "ptx"],
)
def test_nvrtc_compiles_them(subscripts, shapes, dtypes, gpu, start):
    pair = pair_of(subscripts, shapes, dtypes)
    assert best(pair, gpu).image(pair).startswith(start)


@pytest.mark.parametrize("capability", [80, 86, 100, 120])
def test_nvrtc_compiles_for_other_gpus(capability):
    pair = pair_of("ab,bc->ac", [(99_999, 16), (16, 16)], ["float32"] * 2)
    gpu = kernel.Hardware(f"sm_{capability}", capability, 100, 100 << 10)
    assert best(pair, gpu).image(pair).startswith(b"\x7fELF")


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(
    tuning_cache, monkeypatch
):
    pair = pair_of("ab,bc->ac", [(999, 4), (4, 4)], ["float32"] * 2)
    plan, compiled = best(pair), []
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiled.append(1) or b"code")

    def in_a_new_process():
        compiler._image.cache_clear()
        return plan.image(pair), len(compiled)

    assert in_a_new_process() == (b"code", 1)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_load", lambda: "not needed")
        assert in_a_new_process() == (b"code", 1)
    (path,) = tuning_cache.glob("kernels/*")
    path.write_bytes(path.read_bytes()[:-1])
    assert in_a_new_process() == (b"code", 2)


def test_a_process_does_not_wait_at_exit_for_kernels_that_it_never_needed():
    code = """
    import threading, time
    from jax_cutensor._kernels import compiler
    compiler._processors = threading.Semaphore(1)
    compiler._image = lambda *_: (time.sleep(0.5), print("compiled"))
    for variant in range(20):
        compiler.prefetch(variant, "sm_90")
    """
    assert 1 <= output_of(code).count("compiled") < 10


def test_nvrtc_works_when_something_else_loaded_it_first():
    find = """
    from cuda.pathfinder import load_nvidia_dynamic_lib
    print(load_nvidia_dynamic_lib("nvrtc").abs_path)
    """
    code = f"""
    import ctypes, jax, jax_cutensor
    ctypes.CDLL({output_of(find)!r})  # As JAX's CUDA plugin does.
    x = jax.ShapeDtypeStruct((3,), "float32")
    with jax_cutensor.options(route="kernel"):
        traced = jax.jit(lambda x: jax_cutensor.contract("i,i", x, x)).trace(x)
    print(".entry contract" in traced.lower(lowering_platforms=("cuda",)).as_text())
    """
    assert output_of(code, JAX_PLATFORMS="cpu") == "True"


def test_an_nvrtc_that_is_newer_than_jax_s_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(_shim, "cuda_version", lambda: 11)
    assert "JAX is for CUDA 11" in compiler._load.__wrapped__()


def lowered(operands, **keywords):
    with options(route="kernel"):
        return cuda_program(functools.partial(contract, "ij,jk", **keywords), *operands)


def test_the_call_carries_its_own_code():
    (call,) = kernel_calls(lowered([abstract((40, 3)), abstract((3, 2))]))
    assert ".entry contract" in call
    assert "sizes = dense<[480, 24, 320, 0]>" in call


def test_what_the_kernels_cannot_serve(monkeypatch):
    operands = [abstract((41, 3)), abstract((3, 2))]
    with pytest.raises(ValueError, match="no kernel has an equivalent of precision"):
        lowered(operands, precision="BF16_BF16_F32_X6")
    with options(route="kernel"), pytest.raises(ValueError, match="not for an NVIDIA"):
        jax.jit(functools.partial(contract, "ij,jk")).trace(*operands).lower(
            lowering_platforms=("tpu",)
        )
    (n,) = jax.export.symbolic_shape("n")
    product = jax.jit(functools.partial(contract, "ij,jk"))
    with options(route="kernel"), pytest.raises(ValueError, match="symbolic"):
        jax.export.export(product, platforms=["cuda"])(abstract((n, 3)), operands[1])

    for major, reason in [(7, r"capability 8\.0"), (99, "older than this GPU")]:
        monkeypatch.setattr(
            _shim, "properties", lambda _, n=major: H200._replace(major=n)
        )
        with pytest.raises(RefusedError, match=reason):
            kernel.hardware_of(object())


def test_without_nvrtc_the_error_names_the_command(without_nvrtc):
    with pytest.raises(ValueError, match="pip install 'cuda-bindings"):
        lowered([abstract((42, 3)), abstract((3, 2))])
