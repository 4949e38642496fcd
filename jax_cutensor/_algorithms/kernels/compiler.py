"""Compiles the kernels with NVRTC, and caches each variant in memory and on disk."""

import concurrent.futures
import contextlib
import ctypes
import functools
import hashlib
import importlib
import importlib.metadata
import logging
import os
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any, Protocol

from jax_cutensor import _disk, _shim
from jax_cutensor._errors import first_line, pip

_SHELF = _disk.Shelf("kernels", most_files=4096)
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_WHEELS = {
    12: ("cuda-bindings==12.*", "nvidia-cuda-nvrtc-cu12"),
    13: ("cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.*"),
}

_logger = logging.getLogger("jax_cutensor")
# A job on a cluster may have few of its machine's cores. Off Linux nothing is compiled.
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
# One core is left free, as a measurement may be under way.
_THREADS = max(1, _CORES - 1)
_pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "jax_cutensor_nvrtc")
_locks: "weakref.WeakValueDictionary[object, threading.Lock]" = (
    weakref.WeakValueDictionary()
)


class MissingNvrtcError(RuntimeError):
    """There is no usable NVRTC."""


class Variant(Protocol):
    """What a kernel is compiled for: a named tuple, whose fields become macros."""

    @property
    def source(self) -> str: ...
    def _asdict(self) -> dict[str, Any]: ...
    def __hash__(self) -> int: ...


def definitions(variant: Variant) -> list[str]:
    return [
        f"-D{name.upper()}={int(value) if isinstance(value, bool) else value}"
        for name, value in variant._asdict().items()
    ]


@functools.cache
def sources() -> dict[str, bytes]:
    """The kernels' source files, which the build installs beside the shim."""
    shim: Any = importlib.import_module("jax_cutensor._native")
    folder = Path(shim.__file__).with_name("kernel_sources")
    return {path.name: path.read_bytes() for path in sorted(folder.glob("*.cu*"))}


@functools.cache
def _load() -> Any:
    """The bindings, or why they did not load. Searching again would be slow."""
    try:
        if _shim.cuda_version() == 12:
            _load_the_wheel_for_cuda_12()
        bindings = importlib.import_module("cuda.bindings.nvrtc")
        _, major, minor = bindings.nvrtcVersion()
        _load_builtins(f"libnvrtc-builtins.so.{major}.{minor}")
    except (ImportError, RuntimeError, OSError) as error:
        return first_line(error)
    if major > _shim.cuda_version():  # The driver may refuse what it compiles.
        return f"it is for CUDA {major}, but JAX is for CUDA {_shim.cuda_version()}"
    return bindings


def _load_the_wheel_for_cuda_12() -> None:
    """Loads CUDA 12's NVRTC first, or the bindings would prefer CUDA 13's."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
        ctypes.CDLL(str(wheel.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))


def _load_builtins(name: str) -> None:
    """Loads NVRTC's companion library, which CUDA 13.0's NVRTC can fail to find.

    That happens when JAX has loaded NVRTC first.
    """
    import cuda.pathfinder

    nvrtc = cuda.pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    if nvrtc and (builtins := Path(nvrtc).with_name(name)).exists():
        ctypes.CDLL(str(builtins))


def cure() -> str:
    """The command that installs the newest NVRTC for JAX's version of CUDA."""
    return pip("install", *_WHEELS[_shim.cuda_version()], "--upgrade")


def _call(function: str, *arguments: Any) -> list[Any]:
    bindings = _load()
    if isinstance(bindings, str):
        raise MissingNvrtcError(
            f"NVRTC could not be loaded ({bindings}). Run `{cure()}`"
        )
    status, *results = getattr(bindings, function)(*arguments)
    if status:
        raise RuntimeError(f"{function} returned {status.name}")
    return list(results)


def version() -> str:
    return ".".join(map(str, _call("nvrtcVersion")))


def knows(capability: int) -> bool:
    """Whether NVRTC can compile for a compute capability, such as 90."""
    return capability in _call("nvrtcGetSupportedArchs")[0]


@functools.lru_cache(maxsize=1024)
def prefetch(variant: Variant, architecture: str) -> None:
    """Compiles in the background, so that `image` may not have to."""

    def work() -> None:
        # Python finishes a pool's queue before it exits, but refuses new work by then.
        # So this call raises once nobody needs the image.
        _pool.submit(bool)
        image(variant, architecture)

    # Whoever needs the image compiles it if the pool has not, and meets any error then.
    with contextlib.suppress(RuntimeError):
        _pool.submit(work)


def image(variant: Variant, architecture: str) -> bytes:
    """A cubin for an architecture such as `sm_90`, or PTX for one like `compute_80`."""
    with _locks.setdefault((variant, architecture), threading.Lock()):
        return _image(variant, architecture)


@functools.lru_cache(maxsize=1024)
def _image(variant: Variant, architecture: str) -> bytes:
    options = [f"--gpu-architecture={architecture}", "--std=c++17"]
    options.append("--device-as-default-execution-space")
    options += definitions(variant)
    is_cubin = architecture.startswith("sm_")
    # Any driver of one major version loads a cubin, so finding one needs no NVRTC.
    maker = _shim.cuda_version() if is_cubin else version()
    key = hashlib.sha256(repr((maker, variant.source, options, sources())).encode())
    path = _SHELF.path(key.hexdigest())

    def checksum(content: bytes) -> bytes:
        return hashlib.sha256(key.digest() + content).digest()

    stored = _SHELF.read(path)
    if stored[:_CHECKSUM_BYTES] == checksum(stored[_CHECKSUM_BYTES:]):
        return stored[_CHECKSUM_BYTES:]

    began = time.perf_counter()
    compiled = _compile(variant.source, options, "CUBIN" if is_cubin else "PTX")
    _logger.debug("Compiled %s in %.2f s", variant, time.perf_counter() - began)
    _SHELF.write(path, checksum(compiled) + compiled)
    return compiled


def _compile(source: str, options: list[str], kind: str) -> bytes:
    # Without this flag NVRTC lifts the whole process's stack limit, and a child process
    # that starts meanwhile inherits that.
    options = [*options, "--modify-stack-limit=false"]
    if _call("nvrtcVersion") >= [12, 9]:
        # NVRTC's own cache would duplicate ours, and would start the driver.
        options.append("--no-cache")
    headers = {name.encode(): text for name, text in sources().items()}
    name = source.encode()
    main = headers.pop(name)
    (program,) = _call(
        "nvrtcCreateProgram", main, name, len(headers), [*headers.values()], [*headers]
    )

    def output(what: str) -> bytes:
        buffer = bytearray(*_call(f"nvrtcGet{what}Size", program))
        _call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    try:
        _call("nvrtcCompileProgram", program, len(options), [*map(str.encode, options)])
        return output(kind)
    except RuntimeError as error:
        log = output("ProgramLog").rstrip(b"\0").decode()
        raise RuntimeError(f"{error}, with {' '.join(options)}:\n{log}") from None
    finally:
        _call("nvrtcDestroyProgram", program)
