"""Runs the CUDA lowering and the shim's handlers on a CPU, over an imitation cuTENSOR.

This tests our code. It is no evidence of what a GPU does.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
import types
from pathlib import Path

import jax
from jax.interpreters import mlir

from jax_cutensor import _shim
from jax_cutensor._primitive import lowering
from jax_cutensor._primitive.definition import contract_p

_is_active = jax.make_user_context(False)


def _lower(ctx, *operands, **params):
    return lowering.lower(ctx, *operands, is_cuda=_is_active.value, **params)


def _address(capsule):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    return ctypes.c_void_p(get_pointer(capsule, None))


@functools.cache
def _build():
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "libstand_in.so")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
        flags.append("-Wl,-Bsymbolic")  # The real cuTENSOR's symbols may be loaded too.
        sources = Path(__file__).parent.glob("*.cc")
        headers = ["-isystem", jax.ffi.include_dir()]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, *headers, *sources, "-o", path], check=True)
        library = ctypes.CDLL(path)

        # A copy has its own globals, so the real cuTENSOR can be in use beside it.
        copy = shutil.copy(_shim.native.__file__, folder)
        spec = importlib.util.spec_from_file_location("stand_in._native", copy)
        native = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
        version = native.load(path, path)

    stages = native.stages()
    library.SetStages(_address(stages["initialize"]), _address(stages["execute"]))
    on_cpu = types.SimpleNamespace(
        FFI_API_VERSION=native.FFI_API_VERSION,
        state_type=native.state_type,
        stages=lambda: {
            "instantiate": stages["instantiate"],
            "execute": jax.ffi.pycapsule(library.Execute),
        },
    )
    jax.devices("cpu")  # Left until it starts, it would take handlers before types.
    _shim.register(on_cpu, "cpu")
    mlir.register_lowering(contract_p, _lower, "cpu")
    return library, native, version


@contextlib.contextmanager
def activate(monkeypatch):
    """Makes the first CPU pass for a GPU. Yields the imitation, for its controls."""
    library, native, version = _build()
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(_shim, "native", native)
    monkeypatch.setattr(_shim, "_load", lambda: version)
    monkeypatch.setattr(_shim, "local_gpu", lambda: cpu)
    with jax.default_device(cpu):
        _is_active.set_global(True)  # Global, so that it reaches a test's threads.
        try:
            yield library
        finally:
            _is_active.set_global(False)
            library.FailOnce(b"")
            library.InitializeFirst(False)
            library.RefuseMixedWidths(False)
            library.SetFastestKernelRank(0)
