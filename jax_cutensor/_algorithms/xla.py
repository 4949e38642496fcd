"""XLA's own dot. It serves every pair, on every platform."""

import dataclasses
import functools
import importlib.metadata
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jax_cutensor import _cost, _dtypes
from jax_cutensor._algorithms import traits
from jax_cutensor._algorithms.bench import Bench
from jax_cutensor._algorithms.protocol import Algorithm, Estimate, Fit, Prospect
from jax_cutensor._algorithms.target import Target
from jax_cutensor._dtypes import DType
from jax_cutensor._pair import LONGEST_MODE, Pair, Tensor
from jax_cutensor._spelling import Spelling

_HIGHEST_WRITTEN_RANK = 8
_MOST_TILINGS = 200_000  # About ten seconds of compilation.


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a pair is handed to XLA, which plans the rest itself.

    Attributes:
      fuse: whether fusing with its neighbours matters more than the pair's own speed.
      at_any_rank: whether that holds even where merging would remove many modes.
    """

    fuse: bool = False
    at_any_rank: bool = False

    def __str__(self) -> str:
        return "xla"

    def keeps_modes(self, written: Pair) -> bool:
        """Whether XLA should see the pair as it was written, not in canonical form.

        It is then the very program of plain JAX, with no reshape to stop a fusion.
        """
        highest_rank = max(_HIGHEST_WRITTEN_RANK, written.canonical().rank + 2)
        return (
            self.fuse
            and (self.at_any_rank or written.rank <= highest_rank)
            and not is_too_long_for_a_dot(written)
            and not may_not_compile(written)
        )

    def arithmetic(self, pair: Pair) -> str:
        if pair.width != _dtypes.FLOAT32 or pair.precision == "highest":
            return _dtypes.common_width(pair.width, _dtypes.FLOAT32).name
        return "tf32" if pair.precision in ("default", "high") else str(pair.precision)

    def workspace(self, pair: Pair) -> int:
        return copied_bytes(pair)

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        if is_too_long_for_a_dot(pair):
            return _multiply_and_sum(pair, lhs, rhs)
        return contract(_summed_as_in_the_larger(pair), lhs, rhs)


class Xla(Algorithm[Pair]):
    name = "XLA"
    route = "xla"
    plan_type = Plan
    is_baseline = True

    def prospect(self, pair: Pair, target: Target) -> Prospect:
        limit = target.options.workspace_limit
        if may_not_compile(pair) and (copied_bytes(pair) or not pair.is_matrix_product):
            objection = "XLA may not finish compiling so many modes"
        elif pair.is_matrix_product and is_too_long_for_a_dot(pair):
            objection = "a side of the product is too long for XLA's dot"
        elif limit is not None and pair.is_static and copied_bytes(pair) > limit:
            objection = "XLA's copies would exceed workspace_limit"
        else:
            return Prospect()
        return Prospect(Fit.LAST_RESORT, objection)

    def estimate(self, pair: Pair, target: Target) -> Estimate:
        time = dot_time(pair, target)
        return Estimate(time.low_ms, time.reason)

    def default_plan(self, pair: Pair, target: Target) -> Plan:
        if pair.is_static and target.is_modest(pair) and not target.obstacle:
            return Plan(fuse=True, at_any_rank=True)
        is_alone = target.obstacle or target.options.route == self.route
        return Plan(bool(is_alone or traits.why_it_fuses(pair, target)))

    def bound_ms(self, pair: Pair, target: Target) -> float:
        return dot_time(pair, target).least_ms

    def fusion_ms(self, pair: Pair, target: Target) -> float:
        """A pair that XLA runs as a loop can fuse with what makes its operands."""
        return 0.0 if pair.is_matrix_product else target.hardware.floor_ms(pair) / 2

    def measure(self, pair: Pair, target: Target, bench: Bench) -> None:
        # XLA's tuning takes a second or two, and does nothing for broad float64 pairs.
        rows, columns, terms = pair.sides
        is_broad = min(rows, columns, terms) >= 128 and rows * columns >= 1 << 20
        is_settled = is_broad and pair.product_dtype == _dtypes.FLOAT64
        bench.race(Plan(fuse=not pair.is_matrix_product), tune_xla=not is_settled)

    def environment(self, target: Target) -> str:
        return jaxlib_version()


def dot_time(pair: Pair, target: Target) -> _cost.DotTime:
    is_modest = target.is_modest(pair)
    return _cost.dot_time(pair, copied_bytes(pair), target.hardware, is_modest)


@functools.cache
def jaxlib_version() -> str:
    return importlib.metadata.version("jaxlib")


def _summed_as_in_the_larger(pair: Pair) -> Pair:
    """Lists the summed modes in the larger operand's order, to spare its transpose."""
    if not pair.is_static:
        return pair
    larger = max(pair.lhs, pair.rhs, key=lambda tensor: tensor.size)
    summed = "".join(mode for mode in larger.modes if mode in pair.summed_modes)
    spelling = Spelling.of_einsum(*pair.subscripts)._replace(summed=summed)
    return dataclasses.replace(pair, spelling=spelling)


def copied_bytes(pair: Pair) -> int:
    """The least that XLA must transpose or make complex, to call a matrix product."""
    if not pair.is_matrix_product:
        return 0  # One fused loop can read its operands in any order.
    kinds = (pair.batch_modes, pair.summed_modes, *pair.free_modes)
    kind_of = {mode: index for index, modes in enumerate(kinds) for mode in modes}

    def is_grouped(modes: str) -> bool:
        runs = [kind for kind, _ in itertools.groupby(modes, kind_of.get)]
        return len(runs) == len(set(runs))

    def suffices(copied: tuple[bool, ...]) -> bool:
        kept = [t.modes for t, c in zip(pair.tensors, copied, strict=True) if not c]
        return all(map(is_grouped, kept)) and all(
            len({"".join(m for m in modes if m in kind) for modes in kept} - {""}) <= 1
            for kind in kinds
        )

    is_cast = [pair.is_mixed and not t.is_complex for t in (pair.lhs, pair.rhs)]
    is_cast.append(False)
    sizes = [
        t.bytes * (1 + cast) for t, cast in zip(pair.tensors, is_cast, strict=True)
    ]
    return min(
        sum(itertools.compress(sizes, copied))
        for copied in itertools.product(*({cast, True} for cast in is_cast))
        if suffices(copied)
    )


def may_not_compile(pair: Pair) -> bool:
    """Whether XLA's GPU compiler may take minutes, and all the host's memory.

    Its time grows with the number of ways to tile a transposed tensor by powers of two.
    It does not search those for a complex product, which compiles quickly at any rank.
    """
    if not pair.is_static or _dtypes.is_complex(pair.product_dtype):
        return False
    tilings = (
        math.prod((extent - 1).bit_length() + 1 for extent in tensor.shape)
        for tensor in pair.tensors
    )
    return max(tilings) > _MOST_TILINGS


def is_too_long_for_a_dot(pair: Pair) -> bool:
    """Whether a side of the matrix product would overflow cuBLAS's 32-bit sizes."""
    sides = (*pair.free_modes, pair.summed_modes, pair.batch_modes)
    return pair.is_static and max(map(pair.size, sides)) > LONGEST_MODE


def einsum(
    pair: Pair,
    lhs: jax.Array,
    rhs: jax.Array,
    dtype: DType,
    out_sharding: NamedSharding | None,
) -> jax.Array:
    """The dot that plain JAX would make, with its transpositions and conjugations."""
    spelling = pair.spelling or Spelling.of_einsum(*pair.subscripts)

    def operand(x: jax.Array, tensor: Tensor, modes: str) -> tuple[jax.Array, str]:
        x = jnp.conj(x) if tensor.conjugate != spelling.conjugates_result else x
        return lax.transpose(x, [*map(tensor.modes.index, modes)]), modes

    operands = (
        operand(lhs, pair.lhs, spelling.lhs),
        operand(rhs, pair.rhs, spelling.rhs),
    )
    (lhs, left), (rhs, right) = operands[:: -1 if spelling.is_swapped else 1]
    modes, out = spelling.product, pair.out.modes
    if out_sharding is not None:
        spec = out_sharding.spec
        partitions = [*spec.partitions, *[None] * len(out)]
        partitions = [partitions[out.index(mode)] for mode in modes]
        out_sharding = out_sharding.update(spec=spec.update(partitions=partitions))
    summed_axes, batch_axes = (
        ([*map(left.index, kind)], [*map(right.index, kind)])
        for kind in (spelling.summed, spelling.batch)
    )
    product = lax.dot_general(
        lhs,
        rhs,
        (summed_axes, batch_axes),
        precision=pair.precision,
        preferred_element_type=dtype,
        out_sharding=out_sharding,
    )
    product = lax.transpose(product, [*map(modes.index, out)])
    return jnp.conj(product) if spelling.conjugates_result else product


def contract(
    pair: Pair,
    lhs: jax.Array,
    rhs: jax.Array,
    out_sharding: NamedSharding | None = None,
) -> jax.Array:
    dtype = _dtypes.at_width(pair.width, lhs.dtype, rhs.dtype)
    product = einsum(
        pair, lhs.astype(dtype), rhs.astype(dtype), pair.product_dtype, out_sharding
    )
    return cast_result(pair, product)


def _multiply_and_sum(pair: Pair, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Contracts in one fused loop, for a pair with a side too long for cuBLAS.

    Beside a side that long, the others are too short to gain from tiles.
    """
    modes = pair.out.modes + pair.summed_modes
    shape = tuple(pair.extents[mode] for mode in modes)
    width = _dtypes.common_width(pair.product_dtype, _dtypes.FLOAT32)

    def spread(x: jax.Array, tensor: Tensor) -> jax.Array:
        x = x.astype(_dtypes.at_width(width, pair.product_dtype))
        axes = [modes.index(mode) for mode in tensor.modes]
        x = jnp.transpose(
            jnp.conj(x) if tensor.conjugate else x, np.argsort(axes).tolist()
        )
        return lax.broadcast_in_dim(x, shape, sorted(axes))

    terms = spread(lhs, pair.lhs) * spread(rhs, pair.rhs)
    return cast_result(pair, terms.sum(range(len(pair.out.modes), len(modes))))


def cast_result(pair: Pair, product: jax.Array) -> jax.Array:
    """Converts a sum, as any route computes it, to the type of the pair's result."""
    return (product if pair.out.is_complex else jnp.real(product)).astype(
        pair.out.dtype
    )
