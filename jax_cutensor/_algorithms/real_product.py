"""A complex64 product as one real product, which tensor cores take twice as fast.

The large operand and the result are read as real tensors, with a last mode over their
real and imaginary parts. Each entry z of the small operand becomes the real matrix that
multiplies by z, so that operand alone is doubled.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutensor import _cost, _dtypes
from jax_cutensor._addition import Addend
from jax_cutensor._algorithms import traits, xla
from jax_cutensor._algorithms.cutensor import algorithm as cutensor
from jax_cutensor._algorithms.cutensor.plan import Plan
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.protocol import (
    Algorithm,
    Estimate,
    Prospect,
    require_custom_calls,
)
from jax_cutensor._algorithms.target import Target
from jax_cutensor._pair import LONGEST_MODE, Pair, Tensor, unused_mode

_REAL_TF32_SLOWDOWN = 1.4  # A large real product takes this many times the floor.
_BROAD = 256  # Sides this long fill cuBLAS's tiles.

# For each precision preset that XLA has only for real dtypes: how many products it
# takes, and the field of `Rates` that gives their rate.
_PRESETS = {
    "BF16_BF16_F32": (1, "half"),
    "BF16_BF16_F32_X3": (3, "half"),
    "BF16_BF16_F32_X6": (6, "half"),
    "BF16_BF16_F32_X9": (9, "half"),
    "TF32_TF32_F32_X3": (3, "tf32"),
}


class _Doubling:
    """The real product that equals a pair.

    Attributes:
      tensors: the large operand, the doubled one and the result. Those that are complex
        have one more mode than they have axes, which runs over their two parts.
    """

    def __init__(self, pair: Pair) -> None:
        self._is_swapped = pair.rhs.bytes > pair.lhs.bytes
        large, small = (pair.rhs, pair.lhs) if self._is_swapped else pair.tensors[:2]
        self._large, self._small, out = large, small, pair.out
        summed_part = unused_mode(*pair.subscripts)
        kept_part = unused_mode(*pair.subscripts, summed_part) * out.is_complex
        # We are free to lay the doubled operand out as a matrix that needs no copy.
        kept = [mode for mode in out.modes if mode in small.modes]
        kept.sort(key=lambda mode: mode not in large.modes)
        self._kept = "".join(kept)
        self._summed = "".join(mode for mode in large.modes if mode not in out.modes)
        modes = self._kept + kept_part + self._summed
        shape = tuple(pair.extents.get(mode, 2) for mode in modes)
        self.tensors = (
            Tensor(large.modes + summed_part, large.shape, large.dtype),
            Tensor(modes + summed_part, shape, small.dtype),
            Tensor(out.modes + kept_part, out.shape, out.dtype),
        )

    def operands(self, lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
        large, z = (rhs, lhs) if self._is_swapped else (lhs, rhs)
        z = z.transpose([*map(self._small.modes.index, self._kept + self._summed)])
        z = z.reshape(math.prod(z.shape[: len(self._kept)]), 1, -1)
        x, y = z.real, -z.imag if self._small.conjugate else z.imag
        sign = -1 if self._large.conjugate else 1
        # These are the factors of the large operand's two parts, for each part of the
        # result. Multiplying by 1j instead would turn an infinity into NaN.
        rows = [lax.complex(x, -sign * y), lax.complex(y, sign * x)]
        doubled = jnp.concatenate(rows[: 1 + self.tensors[2].is_complex], axis=1)
        return large, doubled.reshape(self.tensors[1].shape)

    @property
    def doubled_bytes(self) -> int:
        return self.tensors[1].bytes

    @property
    def moved_bytes(self) -> int:
        return self._small.bytes + self.doubled_bytes


@dataclasses.dataclass(frozen=True)
class ViewsPlan(Plan):
    """cuTENSOR reads the three complex buffers as real ones, where they lie."""

    def __str__(self) -> str:
        return super().__str__().replace("cutensor", "real")

    def arithmetic(self, pair: Pair) -> str:
        return f"{super().arithmetic(pair)}, as a real product"

    def workspace(self, pair: Pair) -> int:
        return self.workspace_bytes + _Doubling(pair).doubled_bytes

    def emit(
        self,
        pair: Pair,
        lhs: jax.Array,
        rhs: jax.Array,
        name: str,
        addend: Addend | None = None,
    ) -> jax.Array:
        return self.call(pair, *_Doubling(pair).operands(lhs, rhs), name, addend)

    def buffers(self, pair: Pair) -> tuple[Tensor, Tensor, Tensor]:
        return _Doubling(pair).tensors

    def moved_bytes(self, pair: Pair) -> int:
        return _Doubling(pair).moved_bytes


class RealProduct(cutensor.Cutensor):
    name = "the real product"
    plan_type = ViewsPlan

    def prospect(self, pair: Pair, target: Target) -> Prospect | None:
        hardware = target.hardware
        # It gains only on a GPU that has TF32, which an unknown one may lack.
        if not (target.knows_hardware and _is_large_complex64(pair, target)):
            return None
        if pair.is_mixed or not hardware.uses_tf32(pair):
            return None  # These are no faster as real products.
        doubling_ms = hardware.memory_ms(_Doubling(pair).moved_bytes)
        if doubling_ms > _cost.complex_penalty_ms(pair, hardware):
            return None  # The pair is limited by memory, so nothing would be gained.
        require_custom_calls(target)
        if (self.workspace_limit(pair, target) or 0) < 0:
            raise RefusedError("a real copy of an operand would exceed workspace_limit")
        return Prospect()

    def estimate(self, pair: Pair, target: Target) -> Estimate:
        large, *_ = _Doubling(pair).tensors
        # The parts of a number are adjacent, so they must extend a side of the matrix.
        is_matrix = (
            traits.is_plain(pair)
            and large.modes[-2] in pair.summed_modes
            and pair.out.modes[-1] not in large.modes
        )
        is_trusted = is_matrix and min(pair.sides) >= _BROAD
        slowdown = _REAL_TF32_SLOWDOWN if is_trusted else cutensor.UNTRUSTED
        ms = self.bound_ms(pair, target)
        ms += (slowdown - 1) * target.hardware.floor_ms(pair)
        return Estimate(ms, "it can run as one real product")

    def workspace_limit(self, pair: Pair, target: Target) -> int | None:
        limit = target.options.workspace_limit
        return None if limit is None else limit - _Doubling(pair).doubled_bytes

    def bound_ms(self, pair: Pair, target: Target) -> float:
        doubling_ms = target.hardware.memory_ms(_Doubling(pair).moved_bytes)
        return target.hardware.floor_ms(pair) + doubling_ms


@dataclasses.dataclass(frozen=True)
class CopiesPlan:
    """The real product on XLA, which must copy complex tensors into real ones."""

    def __str__(self) -> str:
        return "real(xla)"

    def arithmetic(self, pair: Pair) -> str:
        return f"{pair.preset}, as a real product"

    def workspace(self, pair: Pair) -> int:
        return pair.bytes + min(pair.lhs.bytes, pair.rhs.bytes) + xla.copied_bytes(pair)

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        if pair.is_mixed and not pair.out.is_complex:
            lhs, rhs, terms = lhs.real, rhs.real, list(pair.subscripts)
        elif pair.is_mixed:
            # Nothing needs doubling, since the two parts are a free mode of their own.
            lhs = jnp.conj(lhs) if pair.lhs.conjugate else lhs
            rhs = jnp.conj(rhs) if pair.rhs.conjugate else rhs
            part = unused_mode(*pair.subscripts)
            terms = [t.modes + part * t.is_complex for t in pair.tensors]
        else:
            doubling = _Doubling(pair)
            lhs, rhs = doubling.operands(lhs, rhs)
            terms = [tensor.modes for tensor in doubling.tensors]
        operands = (
            jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
            for x in (lhs, rhs)
        )
        product = jnp.einsum(
            "{},{}->{}".format(*terms),
            *operands,
            precision=pair.preset,
            preferred_element_type=_dtypes.FLOAT32,
        )
        return (
            lax.complex(*jnp.unstack(product, axis=-1))
            if pair.out.is_complex
            else product
        )


class RealProductWithPreset(Algorithm[Pair]):
    """Runs a precision preset on XLA's real dot, since its complex dot has none."""

    name = "the real product with a preset"
    route = "xla"
    plan_type = CopiesPlan

    def prospect(self, pair: Pair, target: Target) -> Prospect | None:
        # Only NVIDIA's GPUs from the A100 on are sure to have these presets.
        has_presets = target.knows_hardware and target.hardware.capability >= 80
        if pair.preset not in _PRESETS or not has_presets or target.obstacle:
            return None
        as_real = dataclasses.replace(
            pair,
            **{
                role: dataclasses.replace(getattr(pair, role), dtype=_dtypes.FLOAT32)
                for role in ("lhs", "rhs", "out")
            },
        )
        if not _is_large_complex64(pair, target) or xla.may_not_compile(as_real):
            return None
        limit = target.options.workspace_limit
        if limit is not None and CopiesPlan().workspace(pair) > limit:
            raise RefusedError("a real product's copies would exceed workspace_limit")
        has_a_chance = self.bound_ms(pair, target) < target.hardware.floor_ms(pair)
        return Prospect() if has_a_chance else None

    def estimate(self, pair: Pair, target: Target) -> Estimate:
        ms = _REAL_TF32_SLOWDOWN * self.bound_ms(pair, target)
        return Estimate(ms, f"it can run as one real product in {pair.preset}")

    def default_plan(self, pair: Pair, target: Target) -> CopiesPlan:
        return CopiesPlan()

    def bound_ms(self, pair: Pair, target: Target) -> float:
        hardware, (products, unit) = target.hardware, _PRESETS[str(pair.preset)]
        rate = getattr(hardware.rates, unit)
        copying_ms = hardware.memory_ms(2 * CopiesPlan().workspace(pair))
        return copying_ms + hardware.operations_ms(products * pair.flops, rate)

    def environment(self, target: Target) -> str:
        return xla.jaxlib_version()


def _is_large_complex64(pair: Pair, target: Target) -> bool:
    """Whether the pair is a large product of 32-bit parts, with a complex operand."""
    return (
        (pair.lhs.is_complex or pair.rhs.is_complex)
        and all(_dtypes.real_part(t.dtype) == _dtypes.FLOAT32 for t in pair.tensors)
        and not traits.why_no_library(pair, target)
        and 2 * max(pair.sides) <= LONGEST_MODE
    )


ON_EACH_ROUTE = RealProduct(), RealProductWithPreset()
