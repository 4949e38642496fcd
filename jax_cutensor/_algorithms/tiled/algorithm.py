"""When our own kernels compete for a pair, and which tilings are timed."""

import collections
import dataclasses
from typing import Any, NamedTuple

from jax_cutensor import _dtypes, _precision
from jax_cutensor._algorithms import traits
from jax_cutensor._algorithms.bench import Bench
from jax_cutensor._algorithms.plans import RefusedError, UnavailableError
from jax_cutensor._algorithms.protocol import (
    Algorithm,
    Estimate,
    Fit,
    Prospect,
    require_custom_calls,
)
from jax_cutensor._algorithms.target import Target
from jax_cutensor._algorithms.tiled import compiler, fitting, model, search
from jax_cutensor._algorithms.tiled.plan import Plan
from jax_cutensor._algorithms.tiled.product import Product
from jax_cutensor._algorithms.tiled.tiling import Tiling
from jax_cutensor._errors import warn_once
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair

_OLDEST_CAPABILITY = 80  # It is the first with asynchronous copies.
# An export holds PTX for the oldest GPU, in the least shared memory that any has.
_PORTABLE = Hardware(_OLDEST_CAPABILITY, 108, 100 << 10, 1.41e6, 2e9, 40 << 20)

_LONGEST_TILE = 128  # The side of cuBLAS's largest tiles.
_SHORTLIST = 7
_NO_CHANCE = 1.3  # Times the best estimate.
_HOPELESS = 5.0  # Times the floor, by the cost model. Other algorithms then do better.


class Candidate(NamedTuple):
    plan: Plan
    ms: float  # The cost model's estimate.


class Tiled(Algorithm[Pair]):
    name = "the kernels"
    route = "kernel"
    plan_type = Plan
    is_tunable = True

    def prospect(self, pair: Pair, target: Target) -> Prospect:
        require_custom_calls(target)
        if not pair.is_static:
            raise RefusedError("its extents are symbolic")
        if pair.precision not in _precision.SERVED:
            raise RefusedError(
                f"no kernel has an equivalent of precision={pair.precision}"
            )
        hardware = target.hardware
        objection = traits.why_it_fuses(pair, target)
        if not objection and traits.is_plain(pair) and not _is_narrow(pair):
            objection = traits.PLAIN
        # Where arithmetic is the limit, NVIDIA's own kernels do better.
        is_heavy = hardware.arithmetic_ms(pair) > 2 * hardware.memory_ms(pair.bytes)
        if is_heavy or target.is_small(pair):
            return Prospect(Fit.BAD, objection or "")
        return Prospect(Fit.POOR, objection) if objection else Prospect()

    def estimate(self, pair: Pair, target: Target) -> Estimate:
        """It can be a third too low, but the rivals are seldom that near their own."""
        ms = _candidates(pair, target)[0].ms
        return Estimate(ms, f"a kernel should take {ms:.2g} ms")

    def default_plan(self, pair: Pair, target: Target) -> Plan:
        return _candidates(pair, target)[0].plan

    def prepare(self, pair: Pair, target: Target) -> None:
        if target.can_measure(pair):
            for plan in _shortlist(pair, target):
                plan.prefetch(pair)
        elif not target.is_imagined:
            self.default_plan(pair, target).prefetch(pair)

    def measure(self, pair: Pair, target: Target, bench: Bench) -> None:
        plans = _shortlist(pair, target)
        bench.allocate(pair.tensors, max(plan.workspace(pair) for plan in plans))
        for plan in plans:
            bench.time(plan)
        # The number of blocks needs no compile, and the model is least sure of it.
        if timed := [plan for plan in plans if plan in bench.times]:
            best = min(timed, key=bench.times.__getitem__)
            for tiling in fitting.with_other_chunks(
                Product.of(pair), best.tiling, target.hardware.processors
            ):
                bench.time(dataclasses.replace(best, tiling=tiling))

    def make_ready(self, plan: Plan, pair: Pair, target: Target) -> None:
        # A kernel that was chosen is usually on disk, and then NVRTC is not loaded.
        if not target.is_imagined:
            plan.image(pair)

    def restore(self, fields: dict[str, Any]) -> Plan:
        tiling: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields["tiling"].items()
        }
        return Plan(Tiling(**tiling), fields["architecture"])

    def revision(self, pair: Pair, target: Target) -> int:
        """The first took float64 to be as fast as on Hopper, and had no A100 cores."""
        is_affected = pair.width == _dtypes.FLOAT64 and target.hardware.capability != 90
        return 2 if is_affected else 1


def _is_narrow(pair: Pair) -> bool:
    """Whether cuBLAS gets a small tensor, and a side shorter than its larger tiles.

    XLA tunes kernels of its own for such shapes, but only in real types under 64 bits.
    """
    return (
        pair.product_dtype.itemsize >= 8
        and len(traits.major_tensors(pair)) < 3
        and min(traits.sides(pair)) < _LONGEST_TILE
    )


def candidates(
    pair: Pair, hardware: Hardware, limit: int | None, effort: search.Effort
) -> list[Candidate]:
    """The ways to run the pair within a workspace, from the one that should be best."""
    limits = fitting.Limits(hardware, limit)
    found = search.best_tilings(
        Product.of(pair), limits, may_use_tensor_cores(pair, hardware), effort
    )
    if not found:
        raise RefusedError(
            "no tiling fits it" + (" within workspace_limit" * (limit is not None))
        )
    architecture = f"sm_{hardware.capability}"
    return [
        Candidate(Plan(tiling, architecture), model.milliseconds(cycles, hardware))
        for cycles, tiling in found
    ]


def may_use_tensor_cores(pair: Pair, hardware: Hardware) -> bool:
    if pair.width == _dtypes.FLOAT64:
        # Where float64 is slow, they are no faster, and their tiles only add padding.
        return hardware.rates.float64_tensor >= hardware.rates.float32 / 2
    # TF32 holds any 16-bit number exactly.
    return pair.width in _dtypes.HALVES or hardware.uses_tf32(pair)


def _candidates(pair: Pair, target: Target) -> list[Candidate]:
    hardware, limit = target.hardware, target.options.workspace_limit
    effort = search.THOROUGH if target.can_measure(pair) else search.QUICK
    if target.knows_hardware:
        if not target.is_imagined:
            _require_compiler(hardware.capability, target)
        return candidates(pair, hardware, limit, effort)
    if target.gpu is not None:
        raise RefusedError(
            "a kernel is for one model of GPU, and the program has several"
        )
    if target.options.route == "auto":
        raise RefusedError("a kernel would tie the program to one model of GPU")
    _require_compiler(_OLDEST_CAPABILITY, target)
    portable = dataclasses.replace(_PORTABLE, allows_tf32=hardware.allows_tf32)
    return [
        Candidate(Plan(plan.tiling, f"compute_{_OLDEST_CAPABILITY}"), ms)
        for plan, ms in candidates(pair, portable, limit, effort)
    ]


def _require_compiler(capability: int, target: Target) -> None:
    if capability < _OLDEST_CAPABILITY:
        raise RefusedError("the kernels need a GPU of compute capability 8.0 or later")
    try:
        if not compiler.knows(capability):
            raise UnavailableError(f"NVRTC {compiler.version()} is older than this GPU")
    except compiler.MissingNvrtcError as error:
        if not target.is_alone and target.options.route == "auto":
            warn_once(f"{error}. Every process of a job needs the same installation.")
        raise UnavailableError(str(error)) from None


def _shortlist(pair: Pair, target: Target) -> list[Plan]:
    found = _candidates(pair, target)
    is_hopeless = found[0].ms > _HOPELESS * target.hardware.floor_ms(pair)
    if is_hopeless and target.options.route == "auto":
        raise RefusedError("no tiling should come near the floor")
    # The model errs alike on tilings of one kind, so each kind gets a turn first.
    seen: collections.Counter[object] = collections.Counter()
    ranks = {}
    for plan, ms in found:
        tiling = plan.tiling
        kind = tiling.on_tensor_cores, tiling.stages == 1
        shape = *kind, tiling.is_staged, tiling.threads, tiling.blocks_per_processor
        if ms < _NO_CHANCE * found[0].ms:
            ranks[plan] = seen[kind] > 0, seen[shape]
            seen.update([kind, shape])
    return sorted(ranks, key=ranks.__getitem__)[:_SHORTLIST]
