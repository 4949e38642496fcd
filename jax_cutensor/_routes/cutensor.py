"""cuTENSOR, through a custom call to the shim."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._pair import LONGEST_MODE, Pair, Tensor
from jax_cutensor._routes import RefusedError, xla

FORMAT_VERSION = 1  # Of the custom call's attributes, which exported programs hold.

_LEAST_WORKSPACE_BOUND = 32 << 20
_FLOAT32_COMPUTE = {
    "default": "TF32",
    "high": "TF32",
    "TF32_TF32_F32_X3": "3XTF32",
    "highest": "32F",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """Names one of cuTENSOR's plans, so that the handler can make it again.

    Attributes:
      compute: the end of a compute descriptor's name.
      workspace_limit: the workspace that cuTENSOR is offered when it plans.
      workspace_bytes: the size of the buffer that the plan needs.
      widen: whether 16-bit operands are cast to float32 first.
    """

    route: ClassVar[str] = "cutensor"

    compute: str
    algorithm: str = "default"
    kernel_rank: int = 0
    workspace_limit: int = 0
    workspace_bytes: int = 0
    widen: bool = False

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        call_lhs, call_rhs, call_out = self.buffers(pair)
        lhs, rhs = lhs.astype(call_lhs.dtype), rhs.astype(call_rhs.dtype)

        # A real view cannot conjugate. As x conj(z) = conj(x z) for a real x, XLA
        # conjugates whichever of z and the result is smaller.
        conjugate_result = False
        if pair.lhs.conjugate != call_lhs.conjugate:
            conjugate_result = pair.out.size < pair.lhs.size
            lhs = lhs if conjugate_result else jnp.conj(lhs)
        if pair.rhs.conjugate != call_rhs.conjugate:
            conjugate_result = pair.out.size < pair.rhs.size
            rhs = rhs if conjugate_result else jnp.conj(rhs)

        results = [
            jax.ShapeDtypeStruct(call_out.shape, call_out.dtype),
            jax.ShapeDtypeStruct((self.workspace_bytes,), np.uint8),
        ]
        product, _ = jax.ffi.ffi_call(_shim.CALL_TARGET, results)(
            lhs,
            rhs,
            version=np.int64(FORMAT_VERSION),
            name=name,
            lhs_modes=_labels(call_lhs),
            rhs_modes=_labels(call_rhs),
            out_modes=_labels(call_out),
            conjugate_lhs=call_lhs.conjugate,
            conjugate_rhs=call_rhs.conjugate,
            compute=self.compute,
            algorithm=self.algorithm,
            kernel_rank=np.int64(self.kernel_rank),
            workspace_limit=np.int64(self.workspace_limit),
        )
        return xla.cast_result(pair, jnp.conj(product) if conjugate_result else product)

    def buffers(self, pair: Pair) -> tuple[Tensor, Tensor, Tensor]:
        """The pair's tensors as the custom call gets them.

        Beside a real operand, each complex tensor has one mode more than it has axes.
        The shim reads it as real, which saves a cast and half of the arithmetic.
        """
        width = _dtypes.FLOAT32 if self.widen else pair.width
        is_mixed = pair.lhs.is_complex != pair.rhs.is_complex

        def buffer(tensor: Tensor, dtype: _dtypes.DType) -> Tensor:
            if is_mixed and _dtypes.is_complex(dtype):
                modes = tensor.modes + pair.subscripts.unused_mode()
                return Tensor(modes, tensor.shape, dtype)
            return dataclasses.replace(tensor, dtype=dtype)

        return (
            buffer(pair.lhs, _dtypes.at_width(width, pair.lhs.dtype)),
            buffer(pair.rhs, _dtypes.at_width(width, pair.rhs.dtype)),
            buffer(pair.out, pair.product_dtype),
        )

    def contraction(self, pair: Pair) -> Any:
        """What the shim's functions take to describe the custom call."""
        tensors = (
            (
                tensor.dtype.name,
                tensor.shape,
                _labels(tensor).tolist(),
                tensor.conjugate,
            )
            for tensor in self.buffers(pair)
        )
        return (*tensors, self.compute)


def _labels(tensor: Tensor) -> np.ndarray[Any, Any]:
    return np.array([ord(mode) for mode in tensor.modes], np.int32)


def _compute(pair: Pair) -> str:
    if pair.precision not in _FLOAT32_COMPUTE:
        raise RefusedError(f"cuTENSOR has no equivalent of precision={pair.precision}")
    if pair.width == _dtypes.FLOAT32:
        return _FLOAT32_COMPUTE[str(pair.precision)]
    return "64F" if pair.width == _dtypes.FLOAT64 else "32F"


def default_plan(pair: Pair, gpu: jax.Device | None) -> Plan:
    """The plan that cuTENSOR picks for itself on `gpu`.

    Without a GPU, this reserves a workspace, and the handler plans within it later.
    """
    for extent in pair.extents.values():
        if isinstance(extent, int) and extent > LONGEST_MODE:
            raise RefusedError(
                f"a mode has extent {extent}, and cuTENSOR's limit is {LONGEST_MODE}"
            )
    plan = Plan(_compute(pair))
    # cuTENSOR 2.9 contracts 16-bit operands to float32, but does not promise to.
    may_widen = pair.width != _dtypes.real_part(pair.product_dtype)
    if gpu is None:
        bound = max(_LEAST_WORKSPACE_BOUND, pair.bytes // 4 if pair.is_static else 0)
        return dataclasses.replace(
            plan, workspace_limit=bound, workspace_bytes=bound, widen=may_widen
        )
    try:
        return _with_suggested_workspace(plan, pair, gpu)
    except RefusedError:
        if not may_widen:
            raise
    return _with_suggested_workspace(dataclasses.replace(plan, widen=True), pair, gpu)


def _with_suggested_workspace(plan: Plan, pair: Pair, gpu: jax.Device) -> Plan:
    _shim.load_cutensor()
    ordinal, contraction = gpu.local_hardware_id, plan.contraction(pair)
    try:
        limit = _shim.native.suggested_workspace(ordinal, contraction)
        preference = (plan.algorithm, plan.kernel_rank, limit)
        required = _shim.native.required_workspace(ordinal, contraction, preference)
    except _shim.native.Refused as error:
        raise RefusedError(str(error)) from None
    return dataclasses.replace(plan, workspace_limit=limit, workspace_bytes=required)
