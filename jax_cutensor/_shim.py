"""Imports the shim, registers its handlers with XLA, and finds cuTENSOR.

The *shim* is this package's C++ extension. XLA calls it through *custom calls*, and it
calls cuTENSOR, cuBLAS or our kernels.
"""

import functools
import importlib
import importlib.metadata
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jax_cutensor._addition import Addend
from jax_cutensor._errors import first_line, pip

CALL_TARGET = "jax_cutensor_contract"
KERNEL_CALL_TARGET = "jax_cutensor_kernel"
SPARSE_CALL_TARGET = "jax_cutensor_block_sparse"
EMULATED_CALL_TARGET = "jax_cutensor_emulated"
TABLE_CALL_TARGET = "jax_cutensor_block_kernel"
OPERAND_CALL_TARGET = "jax_cutensor_block_operand"
SOLVER_CALL_TARGET = "jax_cutensor_solver"
PRODUCT_CALL_TARGET = "jax_cutensor_product"
HOST_CALL_TARGET = "jax_cutensor_block_host"

# The versions of the custom calls' format, which exported programs hold. Each call
# states the oldest version that can describe it.
PLAIN_FORMAT = 1
ADDING_FORMAT = 2
SIGNED_FORMAT = 3
TABLE_FORMAT = 4

IS_BUILT = sys.platform == "linux"  # JAX has no CUDA elsewhere.


class MissingCutensorError(RuntimeError):
    """There is a GPU, but no usable cuTENSOR."""


def _import_native() -> Any:
    try:
        return importlib.import_module("jax_cutensor._native")
    except ImportError as error:
        folder = Path(__file__).parent
        if (folder.parent / "CMakeLists.txt").exists():
            clone = str(folder.parent)
            advice = (
                f"Python found the source folder {folder}, which lacks that C++ part "
                "and shadows any installed copy. Run from another directory, or "
                f"install that folder in place: `{pip('install', '-e', clone)}`."
            )
        else:
            advice = f"The installation in {folder} is damaged. Reinstall it."
        raise ImportError(
            f"jax_cutensor's compiled shim failed to import ({error}). {advice}"
        ) from error


def _runtime_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    parts = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(parts["MAJOR"]), int(parts["MINOR"])


def register(module: Any, platform: str) -> None:
    """Makes the custom calls run the handlers of `module` on `platform`."""
    # XLA's own check comes late, says little, and can stop the backend from starting.
    built, runtime = module.FFI_API_VERSION, _runtime_ffi_version()
    if built > runtime:
        raise ImportError(
            f"jax_cutensor was built for version {built} of XLA's FFI, but jaxlib "
            f"{importlib.metadata.version('jaxlib')} has only {runtime}. Upgrade JAX, "
            "or reinstall jax_cutensor without --no-build-isolation."
        )
    jax.ffi.register_ffi_type(f"{CALL_TARGET}_state", module.state_type(), platform)
    jax.ffi.register_ffi_target(CALL_TARGET, module.cutensor_stages(), platform)
    jax.ffi.register_ffi_target(KERNEL_CALL_TARGET, module.kernel_stages(), platform)
    jax.ffi.register_ffi_target(SPARSE_CALL_TARGET, module.sparse_stages(), platform)
    jax.ffi.register_ffi_target(
        EMULATED_CALL_TARGET, module.emulated_stages(), platform
    )
    jax.ffi.register_ffi_target(TABLE_CALL_TARGET, module.table_stages(), platform)
    jax.ffi.register_ffi_target(OPERAND_CALL_TARGET, module.operand_stages(), platform)
    jax.ffi.register_ffi_target(SOLVER_CALL_TARGET, module.solver_stages(), platform)
    jax.ffi.register_ffi_target(PRODUCT_CALL_TARGET, module.product_stages(), platform)


def call(
    target: str,
    lhs: jax.Array,
    rhs: jax.Array,
    out: jax.ShapeDtypeStruct,
    workspace_bytes: int,
    addend: Addend | None = None,
    **attributes: Any,
) -> jax.Array:
    """Traces a custom call. Its workspace is a second result, so that XLA owns it."""
    results = [out, jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)]
    if addend is None:
        attributes.setdefault("version", np.int64(PLAIN_FORMAT))
        return jax.ffi.ffi_call(target, results)(lhs, rhs, **attributes)[0]
    alpha, beta, overwrite = addend.addition
    aliases = {2: 0} if overwrite == "always" else {}
    return jax.ffi.ffi_call(target, results, input_output_aliases=aliases)(
        lhs,
        rhs,
        addend.array.reshape(out.shape),
        version=np.int64(ADDING_FORMAT),
        alpha_real=np.float64(alpha.real),
        alpha_imag=np.float64(alpha.imag),
        beta=np.float64(beta),
        **attributes,
    )[0]


def local_gpu() -> jax.Device | None:
    """The default GPU, if this process has any."""
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None
    default = jax.default_device.value
    return default if default in gpus else gpus[0]


class Properties(NamedTuple):
    """A GPU's compute capability, its processors, and its memories.

    Attributes:
      float64_ratio: how many times faster float32 is than float64, off tensor cores.
    """

    major: int
    minor: int
    processors: int
    shared_bytes: int
    kilohertz: int
    memory_kilohertz: int
    memory_bus_bits: int
    cache_bytes: int
    float64_ratio: int


def properties(gpu: jax.Device) -> Properties:
    return Properties(**native.properties(gpu.local_hardware_id))


def cuda_version() -> int:
    """The major version whose wheels suit this installation of JAX."""
    gpu = local_gpu()
    return 12 if gpu is not None and "cuda 12" in gpu.client.platform_version else 13


@functools.cache
def _load() -> int | str:
    """cuTENSOR's version, or why it did not load. Searching again would be slow."""
    import cuda.pathfinder

    try:
        path = cuda.pathfinder.load_nvidia_dynamic_lib("cutensor").abs_path
        return native.load(path or "libcutensor.so.2", "libcuda.so.1")
    except (RuntimeError, OSError) as error:
        # The shim's own advice is dropped, since it cannot name CUDA's version.
        cause = first_line(error).partition(". Run `pip")[0]
    # The wheels for CUDA 12 and 13 overwrite each other's files, so pip may believe
    # that the right one is installed when it is not.
    command = pip(
        "install", f"cutensor-cu{cuda_version()}>=2.9,<3", "--force-reinstall"
    )
    return f"cuTENSOR could not be loaded ({cause}). Run `{command}`"


@functools.cache
def cublas_version() -> int | str:
    """Loads cuBLASLt. The result is its version, or why it did not load."""
    import cuda.pathfinder

    try:
        path = cuda.pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path
        return native.load_cublas(path or f"libcublasLt.so.{cuda_version()}")
    except (RuntimeError, OSError) as error:
        return first_line(error)


def load_cutensor() -> str:
    """Loads cuTENSOR unless that is done, and returns its version."""
    version = _load()
    if isinstance(version, str):
        raise MissingCutensorError(version)
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


if TYPE_CHECKING:
    from jax_cutensor import _native

    native = _native
elif IS_BUILT:
    native = _import_native()
    register(native, "CUDA")
    jax.ffi.register_ffi_target(HOST_CALL_TARGET, native.host_handler(), "cpu")
