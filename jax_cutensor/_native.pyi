from collections.abc import Sequence
from typing import Any, TypeAlias

# dtype, shape, modes, whether to conjugate
_Tensor: TypeAlias = tuple[str, Sequence[int], Sequence[int], bool]
# lhs, rhs, result, compute type
_Contraction: TypeAlias = tuple[_Tensor, _Tensor, _Tensor, str]
# algorithm, kernel rank, workspace limit
_Preference: TypeAlias = tuple[str, int, int]
# the addresses of lhs, rhs, result and workspace, and the workspace's size
_Memory: TypeAlias = tuple[int, int, int, int, int]

FFI_API_VERSION: tuple[int, int]
PLAN_CACHE_CAPACITY: int

class Refused(RuntimeError):
    """cuTENSOR has no kernel for what it was asked."""

def stages() -> dict[str, Any]:
    """The custom call's handlers, for `jax.ffi.register_ffi_target`."""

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

def milliseconds(
    device: int,
    contraction: _Contraction,
    preference: _Preference,
    memory: _Memory,
    runs: int,
    /,
) -> float:
    """The mean time of that many runs of a plan, between two device events."""

def fill(device: int, address: int, size: int, pattern: bytes, /) -> None:
    """Fills device memory with repeats of `pattern`."""

def peak_bytes_per_ms(device: int, /) -> float:
    """The bandwidth that the device's memory clock and bus width allow."""
