"""Large products in float64 or complex128, emulated on integer tensor cores.

cuBLASLt does the work, in the mode that keeps as many bits as the operands need to be
as accurate as native arithmetic. Where they need too many, it multiplies natively.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._algorithms import traits, xla
from jax_cutensor._algorithms.bench import Bench
from jax_cutensor._algorithms.cutensor.plan import refusals
from jax_cutensor._algorithms.plans import RefusedError, UnavailableError
from jax_cutensor._algorithms.protocol import (
    Algorithm,
    Estimate,
    Prospect,
)
from jax_cutensor._algorithms.target import Target
from jax_cutensor._errors import first_line
from jax_cutensor._pair import Pair, Tensor

# The integer products that one 64-bit product takes, before and from cuBLAS 13.7.
_SLOW_SCHEME, _FAST_SCHEME = 36, 16
_FIRST_FAST_VERSION = 130_700
_PASSES = 8  # Splitting the operands and joining the result move this many times them.
_SHORTEST_SIDE = 256
_SHARE_OF_MEMORY = 1 / 8  # The most workspace, so that programs that fitted still do.


class _Matrices(NamedTuple):
    """How one of a pair's tensors is given to cuBLASLt, as a batch of matrices.

    Attributes:
      modes: the order of the buffer's modes. XLA makes a copy if the tensor's differs.
      operation: "N" to read each matrix as it is, "T" to transpose it, or "C" to
        transpose and conjugate it.
    """

    tensor: Tensor
    modes: str
    shape: tuple[int, int, int]
    operation: str

    @property
    def needs_conjugating(self) -> bool:
        return self.tensor.conjugate and self.operation != "C"

    def copied_bytes(self, dtype: _dtypes.DType) -> int:
        is_as_given = (self.modes, dtype) == (self.tensor.modes, self.tensor.dtype)
        is_copied = self.needs_conjugating or not is_as_given
        return is_copied * self.tensor.size * dtype.itemsize


def _as_matrices(pair: Pair) -> tuple[bool, list[_Matrices]]:
    """Whether the operands are swapped, and the matrices of `a`, `b` and `a @ b`."""
    is_swapped = pair.out.modes[-1] in pair.free_modes[0]
    a, b = (pair.rhs, pair.lhs) if is_swapped else (pair.lhs, pair.rhs)

    def ordered(kind: str, *tensors: Tensor) -> str:
        """The largest tensor sets the order, so that it is the last to need a copy."""
        largest = max(tensors, key=lambda tensor: tensor.size)
        return "".join(mode for mode in largest.modes if mode in kind)

    batch = ordered(pair.batch_modes, *pair.tensors)
    rows = ordered(pair.free_modes[is_swapped], a, pair.out)
    columns = ordered(pair.free_modes[not is_swapped], b, pair.out)
    terms = ordered(pair.summed_modes, a, b)

    def matrices(tensor: Tensor, first: str, second: str) -> _Matrices:
        operation = "N"
        if tensor is not pair.out and tensor.modes[-1] in first:
            first, second, operation = second, first, "C" if tensor.conjugate else "T"
        shape = pair.size(batch), pair.size(first), pair.size(second)
        return _Matrices(tensor, batch + first + second, shape, operation)

    sides = (a, rows, terms), (b, terms, columns), (pair.out, rows, columns)
    return is_swapped, [matrices(*each) for each in sides]


def _copied_bytes(pair: Pair) -> int:
    return sum(x.copied_bytes(pair.product_dtype) for x in _as_matrices(pair)[1])


def _product(pair: Pair) -> Any:
    """What the shim's functions take to describe the custom call."""
    described = ((x.shape, x.operation) for x in _as_matrices(pair)[1])
    return pair.product_dtype.name, *described


@dataclasses.dataclass(frozen=True)
class Plan:
    """The handler asks cuBLASLt again for an algorithm that fits this workspace."""

    workspace_bytes: int

    def __str__(self) -> str:
        return f"emulated({self.workspace_bytes / 2**20:.0f} MiB)"

    def arithmetic(self, pair: Pair) -> str:
        return "float64, emulated in int8"

    def workspace(self, pair: Pair) -> int:
        return self.workspace_bytes + _copied_bytes(pair)

    def time(self, pair: Pair, device: int, memory: Any, runs: int) -> float:
        return _shim.native.time_emulated(device, _product(pair), memory, runs)

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        is_swapped, (a, b, out) = _as_matrices(pair)

        def buffer(x: jax.Array, matrices: _Matrices) -> jax.Array:
            x = jnp.conj(x) if matrices.needs_conjugating else x
            x = x.transpose([*map(matrices.tensor.modes.index, matrices.modes)])
            return x.reshape(matrices.shape).astype(pair.product_dtype)

        product = _shim.call(
            _shim.EMULATED_CALL_TARGET,
            buffer(rhs if is_swapped else lhs, a),
            buffer(lhs if is_swapped else rhs, b),
            jax.ShapeDtypeStruct(out.shape, pair.product_dtype),
            self.workspace_bytes,
            name=name,
            lhs_operation=a.operation,
            rhs_operation=b.operation,
        ).reshape([pair.extents[mode] for mode in out.modes])
        order = [*map(out.modes.index, pair.out.modes)]
        return xla.cast_result(pair, product.transpose(order))


class Emulation(Algorithm[Pair]):
    name = "emulation"
    route = "cutensor"  # That route stands for NVIDIA's libraries.
    plan_type = Plan

    def prospect(self, pair: Pair, target: Target) -> Prospect | None:
        if pair.width != _dtypes.FLOAT64 or traits.why_no_library(pair, target):
            return None
        # Emulation's speed depends much on the GPU and on cuBLAS, so it must be
        # measured.
        if not target.can_measure(pair):
            return None
        if min(pair.sides) < _SHORTEST_SIDE or xla.is_too_long_for_a_dot(pair):
            return None
        if xla.may_not_compile(pair):  # XLA makes its copies.
            return None
        # The first test spares a pair with no chance the loading of the library.
        native_ms = xla.Xla().bound_ms(pair, target)
        if _least_ms(pair, target, _FAST_SCHEME) > native_ms or isinstance(
            _load(), str
        ):
            return None
        if self.bound_ms(pair, target) >= native_ms:
            return None
        if variable := _shim.native.accuracy_override():
            raise RefusedError(f"{variable} could make emulation less accurate")
        return Prospect()

    def estimate(self, pair: Pair, target: Target) -> Estimate:
        return Estimate(math.inf, "emulation was not measured")

    def default_plan(self, pair: Pair, target: Target) -> Plan:
        assert target.gpu is not None
        room = _most_workspace(target.gpu)
        if (limit := target.options.workspace_limit) is not None:
            room = min(room, max(0, limit - _copied_bytes(pair)))
        with refusals():
            ordinal = target.gpu.local_hardware_id
            return Plan(_shim.native.emulated_workspace(ordinal, _product(pair), room))

    def bound_ms(self, pair: Pair, target: Target) -> float:
        is_fast = _version() >= _FIRST_FAST_VERSION
        return _least_ms(pair, target, _FAST_SCHEME if is_fast else _SLOW_SCHEME)

    def measure(self, pair: Pair, target: Target, bench: Bench) -> None:
        plan, dtype = self.default_plan(pair, target), pair.product_dtype
        buffers = [Tensor("", x.shape, dtype) for x in _as_matrices(pair)[1]]
        bench.allocate(buffers, plan.workspace_bytes)
        bench.time(plan, target.hardware.memory_ms(2 * _copied_bytes(pair)))

    def environment(self, target: Target) -> str:
        assert target.gpu is not None
        return f"{_version()}, with room for {_most_workspace(target.gpu)} bytes"


def _most_workspace(gpu: jax.Device) -> int:
    pool = (gpu.memory_stats() or {}).get("bytes_limit") or np.iinfo(np.int64).max
    # The pool varies a little between runs, and this is part of the cache's key.
    return int(_SHARE_OF_MEMORY * pool) >> 28 << 28


def _version() -> int:
    if isinstance(version := _load(), str):
        raise UnavailableError(version)
    return version


def _least_ms(pair: Pair, target: Target, products: int) -> float:
    hardware, dtype = target.hardware, pair.product_dtype
    flops = (8 if _dtypes.is_complex(dtype) else 2) * math.prod(pair.extents.values())
    size = sum(tensor.size for tensor in pair.tensors) * dtype.itemsize
    moving_ms = hardware.memory_ms(_PASSES * size + 2 * _copied_bytes(pair))
    return moving_ms + hardware.operations_ms(products * flops, hardware.rates.int8)


@functools.cache
def _load() -> int | str:
    """cuBLASLt's version, or why it offers no emulation."""
    if isinstance(version := _shim.cublas_version(), str):
        return f"cuBLASLt offers no emulation: {version}"
    try:
        _shim.native.load_emulation()
    except RuntimeError as error:
        return f"cuBLASLt offers no emulation: {first_line(error)}"
    return version
