import concurrent.futures
import contextlib
import functools
import gc
import itertools
import os
import shutil
import sys
import threading

# Child processes, and pytest-xdist's workers, share the GPU with this one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The workers already fill the cores, on which OpenBLAS's idle threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Importing quimb would compile functions that no test here calls.
os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
# Most of the time would go to optimising CPU programs that run only once. The first of
# these flags would reach a GPU's programs too.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
    )

import hypothesis
import jax
import pytest
from jax._src.interpreters import mlir
from jax.extend.mlir import ir

import jax_cutensor
from jax_cutensor import _shim
from jax_cutensor._algorithms import target
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._errors import warn_once
from tests import covering, stand_in
from tests.helpers import FAMILIES, H200, checking_for_free, favouring

stand_in.share_builds()
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# JAX would hash every program for its cache on disk, even though that has no folder.
jax.config.update("jax_enable_compilation_cache", False)
# So that tolerances can be tight. The tests of TF32 ask for it.
jax.config.update("jax_default_matmul_precision", "highest")


def _runs_all_cases(config):
    return _shim.local_gpu() or config.getoption("--all-cases")


def pytest_configure(config):
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=60 if _runs_all_cases(config) else 30,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail the tests that need a GPU, if there is none",
    )
    parser.addoption(
        "--all-cases",
        action="store_true",
        help="run every case, as a GPU does: see tests/covering.py",
    )
    parser.addoption(
        "--kernel-seeds",
        type=int,
        default=60,
        help="how many random pairs to run through the kernels",
    )


def pytest_report_header():
    if gpu := _shim.local_gpu():
        return f"jax {jax.__version__} on {gpu.device_kind}"
    return (
        f"jax {jax.__version__} with no GPU: route='cutensor' runs on a host stand-in"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for earlier, item in itertools.pairwise(items):
        is_later_case = item.function is earlier.function
        if is_later_case and item.get_closest_marker("mostly_any_jax"):
            item.add_marker("any_jax")
    yield  # Here `-k` and `-m` choose.
    if not _runs_all_cases(config):
        spared = covering.spared(items)
        config.hook.pytest_deselected(items=[x for x in items if x in spared])
        items[:] = [x for x in items if x not in spared]


def pytest_collection_finish():
    # The modules and the tests live to the end, so no collection need visit them.
    gc.freeze()
    # Tracing makes many objects that JAX's caches then keep.
    gc.set_threshold(50_000, 20, 20)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _shim.local_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail("needs an NVIDIA GPU, and --require-gpu was given")
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_survives():
    """Tests of lifetimes collect garbage, which would visit all that JAX has cached."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _share_mlir_contexts():
    """JAX 0.10 keeps a context for each program, which doubles a small one's cost."""
    new = mlir.make_ir_context
    of_thread = functools.cache(lambda _: new())

    def context():
        is_nested = ir.Context.current is not None
        return new() if is_nested else of_thread(threading.get_ident())

    with pytest.MonkeyPatch.context() as patch:
        if jax.__version_info__ < (0, 11):
            patch.setattr(mlir, "make_ir_context", context)
        yield


@pytest.fixture(autouse=True)
def tuning_cache(tmp_path, monkeypatch):
    """An empty folder for each test, in place of the user's."""
    folder = tmp_path / "tuning"
    monkeypatch.setenv("JAX_CUTENSOR_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _finish_compiling(monkeypatch):
    """A kernel that still compiled in the background would meet the next test's mocks.

    Asking for `monkeypatch` keeps this test's own in place until then.
    """
    yield
    compiler._pool.shutdown()
    compiler._pool = concurrent.futures.ThreadPoolExecutor(compiler._THREADS)


@pytest.fixture
def imitation(monkeypatch):
    """Runs the test on the stand-in, even if there is a GPU."""
    if sys.platform != "linux":
        pytest.skip("the shim is only built on Linux")
    with stand_in.activate(monkeypatch) as library:
        yield library


@pytest.fixture
def gpu(request):
    """The real one if there is one, and else the stand-in."""
    if not _shim.local_gpu():
        request.getfixturevalue("imitation")


@pytest.fixture
def cutensor(gpu):
    """Forces cuTENSOR: the real one if there is a GPU, and else the stand-in."""
    with jax_cutensor.options(route="cutensor"):
        yield


@pytest.fixture
def kernels(gpu):
    """Forces the kernels: on the GPU if there is one, and else built for the host."""
    with jax_cutensor.options(route="kernel"):
        yield


@pytest.fixture
def no_gpu(monkeypatch):
    """Hides any GPU, so that the rules choose for the nominal one."""
    monkeypatch.setattr(_shim, "local_gpu", lambda: None)


@pytest.fixture
def h200(imitation, monkeypatch):
    """The stand-in, with an H200's properties."""
    monkeypatch.setattr(_shim, "properties", lambda _: H200)
    return imitation


@pytest.fixture
def nothing_modest(monkeypatch):
    """Lets small pairs stand for those that are large enough to be tuned."""
    monkeypatch.setattr(target, "MODEST_MS", 0)


@pytest.fixture
def free_checks():
    with checking_for_free():
        yield


@pytest.fixture
def without_direct():
    with favouring("tiled"):
        yield


@pytest.fixture
def without_nvrtc(monkeypatch):
    warn_once.cache_clear()
    monkeypatch.setattr(compiler, "_load", lambda: "No module named 'cuda.bindings'")


def _on_route(request):
    name = request.param
    if name != "auto" and not _shim.local_gpu():
        request.getfixturevalue("imitation")
    with contextlib.ExitStack() as stack:
        if name in FAMILIES:
            stack.enter_context(favouring(name))
            name = "kernel"
        with jax_cutensor.options(route=name):
            yield name


# Both families of kernels reach JAX through the same custom call.
_TILED = pytest.param("tiled", marks=pytest.mark.any_jax)


@pytest.fixture(params=["auto", "cutensor", "direct", _TILED])
def route(request):
    """Runs the test under `auto`, and with cuTENSOR or a family of kernels forced."""
    yield from _on_route(request)


@pytest.fixture(params=["auto", "cutensor"])
def sparse_route(request):
    """The same for block-sparse tensors. Their kernels have tests of their own."""
    yield from _on_route(request)
