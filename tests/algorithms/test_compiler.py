"""Compiling the kernels with NVRTC, and lowering them. None of it needs a GPU."""

import concurrent.futures
import dataclasses
import functools
import threading

import jax
import pytest

from jax_cutensor import _shim, contract, options
from jax_cutensor._algorithms.kernels import compiler
from tests.helpers import (
    CARDS,
    H200,
    abstract,
    best_plan,
    canonical_pair,
    cuda_program,
    kernel_calls,
    linux_only,
    output_of,
)

pytestmark = [linux_only, pytest.mark.any_jax]


@pytest.fixture(autouse=True)
def _as_in_a_new_process(no_gpu):
    compiler._image.cache_clear()
    yield
    compiler._image.cache_clear()


@pytest.mark.covering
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
    ("architecture", "start"), [("sm_90", b"\x7fELF"), ("compute_80", b"//")]
)
def test_nvrtc_compiles_them(subscripts, shapes, dtypes, architecture, start):
    pair = canonical_pair(subscripts, shapes, dtypes)
    plan = dataclasses.replace(best_plan(pair), architecture=architecture)
    assert plan.image(pair).startswith(start)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("card", CARDS)
def test_nvrtc_compiles_for_other_gpus(card, dtype):
    pair = canonical_pair("ab,bc->ac", [(99_999, 32), (32, 32)], [dtype] * 2)
    assert best_plan(pair, CARDS[card]).image(pair).startswith(b"\x7fELF")


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(
    tuning_cache, monkeypatch
):
    pair = canonical_pair("ab,bc->ac", [(999, 4), (4, 4)], ["float32"] * 2)
    plan, compiled = best_plan(pair), []
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiled.append(1) or b"code")

    def in_a_new_process():
        compiler._image.cache_clear()
        return plan.image(pair), len(compiled)

    assert in_a_new_process() == (b"code", 1)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_load", lambda: "not needed")
        assert in_a_new_process() == (b"code", 1)
    (path,) = tuning_cache.glob("kernels/*/*")
    path.write_bytes(path.read_bytes()[:-1])
    assert in_a_new_process() == (b"code", 2)


def test_a_process_does_not_wait_at_exit_for_kernels_that_it_never_needed():
    code = """
    import concurrent.futures, threading, time
    from jax_cutensor._algorithms.kernels import compiler
    compiler._pool = concurrent.futures.ThreadPoolExecutor(1)
    has_begun = threading.Event()
    compiler._image = lambda *_: (has_begun.set(), time.sleep(0.5), print("compiled"))
    for variant in range(20):
        compiler.prefetch(variant, "sm_90")
    has_begun.wait(30)
    """
    assert 1 <= output_of(code).count("compiled") < 10


def test_a_kernel_that_is_needed_does_not_wait_for_those_ahead_of_it(monkeypatch):
    is_busy, may_finish, compiled = threading.Event(), threading.Event(), []

    def compile_slowly(variant, architecture):
        if variant == "ahead":
            is_busy.set()
            may_finish.wait(30)
        compiled.append(variant)

    monkeypatch.setattr(compiler, "_image", functools.cache(compile_slowly))
    compiler._pool = concurrent.futures.ThreadPoolExecutor(1)
    for variant in ("ahead", "needed"):
        compiler.prefetch(variant, "sm_90")
    assert is_busy.wait(30)
    compiler.image("needed", "sm_90")
    may_finish.set()
    compiler.image("ahead", "sm_90")
    assert compiled == ["needed", "ahead"]


def test_a_thread_that_outlives_the_main_one_still_gets_its_kernels():
    code = """
    import threading
    from jax_cutensor._algorithms.kernels import compiler
    compiler._image = lambda *_: "compiled"

    def late():
        threading.main_thread().join()
        compiler.prefetch(0, "sm_90")
        print(compiler.image(0, "sm_90"))

    threading.Thread(target=late).start()
    """
    assert output_of(code) == "compiled"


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


@pytest.mark.parametrize(("version", "has_cache"), [([12, 4], False), ([13, 0], True)])
def test_nvrtc_s_own_cache_is_off_where_it_has_one(monkeypatch, version, has_cache):
    call, flags = compiler._call, []

    def spy(function, *arguments):
        if function == "nvrtcCompileProgram":
            flags.extend(arguments[-1])
        return version if function == "nvrtcVersion" else call(function, *arguments)

    monkeypatch.setattr(compiler, "_call", spy)
    pair = canonical_pair("ab,bc->ac", [(999, 4), (4, 4)], ["float32"] * 2)
    best_plan(pair).image(pair)
    assert flags
    assert (b"--no-cache" in flags) == has_cache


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


@pytest.mark.parametrize(
    ("major", "reason"), [(7, r"capability 8\.0"), (99, "older than this GPU")]
)
def test_gpus_that_the_kernels_cannot_serve(monkeypatch, major, reason):
    monkeypatch.setattr(_shim, "local_gpu", lambda: jax.devices("cpu")[0])
    monkeypatch.setattr(_shim, "properties", lambda _: H200._replace(major=major))
    with pytest.raises(ValueError, match=reason):
        lowered([abstract((43, 3)), abstract((3, 2))])


def test_without_nvrtc_the_error_names_the_command(without_nvrtc):
    with pytest.raises(ValueError, match="pip install 'cuda-bindings"):
        lowered([abstract((42, 3)), abstract((3, 2))])
