"""Runs the CUDA lowering and the shim's handlers on a CPU, over an imitation cuTENSOR.

The kernels are built from their own source, over an imitation of the hardware.
This tests our code. It is no evidence of what a GPU does.
"""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
import types
import uuid
from pathlib import Path

import jax
from jax.interpreters import mlir

from jax_cutensor import _shim
from jax_cutensor._algorithms import emulation
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._primitive import lowering, multiplying, solving
from jax_cutensor._primitive.adding import contract_add_p
from jax_cutensor._primitive.definition import contract_p
from jax_cutensor.sparse._primitives import moving, pair

_CXX = os.environ.get("CXX", "c++")
_BUILDS = "STAND_IN_BUILDS"
_is_active = jax.make_user_context(False)


def _lower(lower, ctx, *operands, **params):
    return lower(ctx, *operands, is_cuda=_is_active.value, **params)


def _address(capsule):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    return ctypes.c_void_p(get_pointer(capsule, None))


def share_builds():
    """Gives this process, and all that it starts, one folder for what they compile."""
    if _BUILDS not in os.environ:
        os.environ[_BUILDS] = folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder)
    return Path(os.environ[_BUILDS])


def _shared_library(flags, source):
    """Its path. Sources do not change during a run, so only their names count."""
    name = hashlib.sha256(repr((flags, source.name)).encode()).hexdigest()
    path = share_builds() / f"{name}.so"
    if not path.exists():
        partial = path.with_stem(uuid.uuid4().hex)
        command = [_CXX, "-std=c++20", "-shared", "-fPIC", "-xc++", source, *flags]
        subprocess.run([*command, "-o", partial], check=True)
        # Unlike a rename, a link never replaces a file that another process has loaded.
        with contextlib.suppress(FileExistsError):
            path.hardlink_to(partial)
    return str(path)


@functools.cache
def _build():
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-isystem", jax.ffi.include_dir()]
    flags.append("-Wl,-Bsymbolic")  # The real cuTENSOR's symbols may be loaded too.
    for source in sorted(Path(__file__).parent.glob("*.cc")):
        flags += ["-include", source]  # As one file, they compile in half the time.
    path = _shared_library(flags, Path(os.devnull))
    library = ctypes.CDLL(path)

    with tempfile.TemporaryDirectory() as folder:
        # A copy has its own globals, so the real cuTENSOR can be in use beside it.
        copy = shutil.copy(_shim.native.__file__, folder)
        spec = importlib.util.spec_from_file_location("stand_in._native", copy)
        native = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
        version = native.load(path, path)
        native.load_cublas(path)

    # nanobind's translators are the process's, so the original now raises the copy's.
    _shim.native.Refused, _shim.native.OutOfMemory = native.Refused, native.OutOfMemory

    def on_host(index, stages, execute):
        handlers = (_address(stages[name]) for name in ("initialize", "execute"))
        library.SetStages(index, *handlers)
        execute = jax.ffi.pycapsule(execute)
        return lambda: {"instantiate": stages["instantiate"], "execute": execute}

    library.SetLaunchMilliseconds.argtypes = [ctypes.c_float]
    library.SetEmulationMilliseconds.argtypes = [ctypes.c_float]
    library.FailedFunction.restype = ctypes.c_char_p
    on_cpu = types.SimpleNamespace(
        FFI_API_VERSION=native.FFI_API_VERSION,
        state_type=native.state_type,
        cutensor_stages=on_host(0, native.cutensor_stages(), library.ExecuteCutensor),
        kernel_stages=on_host(1, native.kernel_stages(), library.ExecuteKernel),
        sparse_stages=on_host(2, native.sparse_stages(), library.ExecuteSparse),
        emulated_stages=on_host(3, native.emulated_stages(), library.ExecuteEmulated),
        table_stages=on_host(4, native.table_stages(), library.ExecuteTable),
        solver_stages=on_host(5, native.solver_stages(), library.ExecuteSolver),
        product_stages=on_host(6, native.product_stages(), library.ExecuteProduct),
        operand_stages=on_host(7, native.operand_stages(), library.ExecuteOperand),
    )
    jax.devices("cpu")  # Left until it starts, it would take handlers before types.
    _shim.register(on_cpu, "cpu")
    for primitive, rule in [
        (contract_p, lowering.lower),
        (contract_add_p, lowering.lower_sum),
        (pair.sparse_contract_p, pair.lower),
        (moving.move_p, moving.lower),
        (solving.solve_p, solving.lower),
        (multiplying.multiply_p, multiplying.lower),
    ]:
        mlir.register_lowering(primitive, functools.partial(_lower, rule), "cpu")
    return library, native, version


@functools.cache
def _kernel_folder():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for name, text in compiler.sources().items():
        (folder / name).write_bytes(text)
    shutil.copytree(Path(__file__).with_name("kernels"), folder, dirs_exist_ok=True)
    return folder


@functools.cache
def _host_image(variant, architecture):
    """Builds the kernels for the host. The imitation driver loads them by path."""
    # The suite builds over a thousand variants, so it leaves out what they never use.
    flags = ["-pipe", "-fvisibility-inlines-hidden", "-fno-use-linker-plugin"]
    flags += ["-fno-exceptions", "-fno-asynchronous-unwind-tables"]
    flags += ["-nostdinc++", "-nostdlib", "-lgcc"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += ["-fno-gnu-unique", "-Wl,-Bsymbolic"]  # Variants share their names.
    flags += [*compiler.definitions(variant), f'-DSOURCE="{variant.source}"']
    return os.fsencode(_shared_library(flags, _kernel_folder() / "launch.cc"))


@contextlib.contextmanager
def activate(monkeypatch):
    """Makes the first CPU pass for a GPU. Yields the imitation, for its controls."""
    library, native, version = _build()
    cpu = jax.local_devices(backend="cpu")[0]
    monkeypatch.setattr(_shim, "native", native)
    monkeypatch.setattr(_shim, "_load", lambda: version)
    monkeypatch.setattr(emulation, "_load", lambda: native.load_cublas(""))
    monkeypatch.setattr(_shim, "cublas_version", lambda: native.load_cublas(""))
    monkeypatch.setattr(_shim, "local_gpu", lambda: cpu)
    monkeypatch.setattr(compiler, "image", _host_image)
    monkeypatch.setattr(compiler, "prefetch", lambda *_: None)
    with jax.default_device(cpu):
        _is_active.set_global(True)  # Global, so that it reaches a test's threads.
        try:
            yield library
        finally:
            _is_active.set_global(False)
            library.FailOnce(b"")
            library.InitializeFirst(False)
            library.SetDeviceOffset(0)
            library.RefuseMixedWidths(False)
            library.SetFastestKernelRank(0)
            library.SetLaunchMilliseconds(1)
            library.SetEmulationMilliseconds(1)


def make_plans(extents):
    """Makes and caches a plan for each, on the stand-in if it is active."""
    for extent in extents:
        vector = ("float64", [extent], [0], False)
        dot = (vector, vector, ("float64", [], [], False), "64F")
        _shim.native.required_workspace(0, dot, ("default", 0, 0))
