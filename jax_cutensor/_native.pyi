from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import typing_extensions
from numpy.typing import NDArray

# dtype, shape, modes, whether to conjugate
_Tensor: TypeAlias = tuple[str, Sequence[int], Sequence[int], bool]
# lhs, rhs, result, compute type
_Contraction: TypeAlias = tuple[_Tensor, _Tensor, _Tensor, str]
# modes, the number of sections of each, their extents, and the blocks' coordinates
_SparseTensor: TypeAlias = Sequence[Sequence[int]]
# algorithm, kernel rank, workspace limit
_Preference: TypeAlias = tuple[str, int, int]
# blocks, blocks that add partial sums, threads, bytes of shared memory
_Grid: TypeAlias = tuple[int, int, int, int]
# the addresses of lhs, rhs, result and workspace, and the workspace's size
_Memory: TypeAlias = tuple[int, int, int, int, int]
# dtype, and then the shape and the operation of lhs, rhs and the result
_Matrices: TypeAlias = tuple[Sequence[int], str]
_Product: TypeAlias = tuple[str, _Matrices, _Matrices, _Matrices]

FFI_API_VERSION: tuple[int, int]
CACHE_CAPACITY: int

class Refused(RuntimeError):
    """A library has no kernel for what it was asked."""

class OutOfMemory(RuntimeError):
    """A library or the driver could not allocate memory."""

def cutensor_stages() -> dict[str, Any]:
    """A custom call's handlers, for `jax.ffi.register_ffi_target`."""

def sparse_stages() -> dict[str, Any]:
    """The block-sparse call's."""

def kernel_stages() -> dict[str, Any]:
    """The kernels' call's."""

def emulated_stages() -> dict[str, Any]:
    """The emulated product's."""

def table_stages() -> dict[str, Any]:
    """The block-sparse kernels' call's."""

def operand_stages() -> dict[str, Any]:
    """The call's of the kernels whose table is an operand."""

def solver_stages() -> dict[str, Any]:
    """The call's of the kernels that factorise."""

def product_stages() -> dict[str, Any]:
    """The native matrix product's."""

def load_emulation() -> None:
    """Raises unless the cuBLASLt that is loaded can emulate."""

def host_handler() -> typing_extensions.CapsuleType:
    """The handler of the block-sparse call on the CPU."""

def state_type() -> dict[str, Any]:
    """The handlers' state, for `jax.ffi.register_ffi_type`."""

def load(cutensor: str, driver: str, /) -> int:
    """Opens the libraries at these paths, and returns cuTENSOR's version."""

def suggested_workspace(device: int, contraction: _Contraction, /) -> int:
    """The workspace limit that cuTENSOR suggests for its default algorithm."""

def required_workspace(
    device: int, contraction: _Contraction, preference: _Preference, /
) -> int:
    """Makes and caches a plan, and returns the size of buffer that it needs."""

def sparse_workspace(
    device: int, tensors: Sequence[_SparseTensor], dtype: str, reproducible: bool, /
) -> int:
    """Plans a block-sparse contraction, and returns the size of its workspace."""

def time_plan(
    device: int,
    contraction: _Contraction,
    preference: _Preference,
    memory: _Memory,
    runs: int,
    /,
) -> float:
    """The mean milliseconds of that many runs of a plan, between two device events."""

def time_launch(
    device: int,
    image: bytes,
    geometry: bytes,
    grid: _Grid,
    swap_operands: bool,
    memory: _Memory,
    runs: int,
    /,
) -> float:
    """The same for a launch of our own kernels."""

def time_table(
    device: int,
    image: bytes,
    table: NDArray[np.int32],
    tiling: Sequence[int],
    out_item_bytes: int,
    memory: _Memory,
    runs: int,
    /,
) -> float:
    """The same for a block-sparse kernel."""

def contract_on_host(
    table: NDArray[np.int32], lhs: NDArray[Any], rhs: NDArray[Any], out: NDArray[Any], /
) -> None:
    """Writes the blocks of `out`, on this thread and without XLA."""

def lay_out_table(table: NDArray[np.int32], tiling: Sequence[int], /) -> bytes:
    """The records and tiles that a block-sparse kernel takes as an operand."""

def load_cublas(path: str, /) -> int:
    """Opens cuBLASLt, and returns its version."""

def accuracy_override() -> str:
    """An environment variable that is set and could make emulation less accurate."""

def emulated_workspace(device: int, product: _Product, limit: int, /) -> int:
    """The size of buffer that emulation needs, or a refusal if over `limit`."""

def time_emulated(
    device: int, product: _Product, memory: _Memory, runs: int, /
) -> float:
    """The mean milliseconds of that many runs of an emulated product."""

def fill(device: int, address: int, size: int, pattern: bytes, /) -> None:
    """Fills device memory with repeats of `pattern`."""

def copy(device: int, to: int, source: int, size: int, /) -> None:
    """Copies bytes within a device's memory, and waits until that is done."""

def properties(device: int, /) -> dict[str, int]:
    """The fields of `_shim.Properties`."""
