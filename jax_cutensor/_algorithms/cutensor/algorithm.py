"""When cuTENSOR competes for a pair, and which of its plans are timed."""

import concurrent.futures
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import ClassVar

import jax

from jax_cutensor import _cost, _dtypes, _shim
from jax_cutensor._algorithms import traits
from jax_cutensor._algorithms.bench import Bench, warm_up
from jax_cutensor._algorithms.cutensor.library import OnCutensor
from jax_cutensor._algorithms.cutensor.plan import Plan, compute_types, refusals, within
from jax_cutensor._algorithms.plans import (
    SMALL_WORKSPACE,
    RefusedError,
    UnavailableError,
    is_lean,
)
from jax_cutensor._algorithms.protocol import (
    Estimate,
    Fit,
    Prospect,
    require_custom_calls,
)
from jax_cutensor._algorithms.target import Target
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import LONGEST_MODE, Pair, Tensor

# Each of these is a time divided by the floor, the least time that the GPU allows.
_AT_THE_FLOOR = 1.15
_BEST_PLANS = 1.35  # Even the best plans seldom beat this where memory is the limit.
_STREAMING = 2.0  # The default plan applies a small operand at least this fast.
_IN_LONG_RUNS = 2.1  # In 64 bits, slower arithmetic leaves time for scattered access.
UNTRUSTED = 5.0  # Elsewhere it can be twenty times slower than the best plan.

# The shortest contiguous run that the GPU moves at full speed, if it is aligned.
_LONG_RUN_BYTES = 32
_BUDGET_SECONDS = 1.0  # For timing one pair's plans. The first is always timed.


class Cutensor(OnCutensor[Pair]):
    name = "cuTENSOR"
    plan_type: ClassVar[type[Plan]] = Plan
    is_tunable = True

    def prospect(self, pair: Pair, target: Target) -> Prospect | None:
        require_custom_calls(target)
        compute_types(pair)
        for extent in pair.extents.values():
            if isinstance(extent, int) and extent > LONGEST_MODE:
                raise RefusedError(
                    f"an axis has size {extent}, and cuTENSOR takes at most "
                    f"{LONGEST_MODE}"
                )
        if objection := traits.why_no_library(pair, target):
            return Prospect(Fit.POOR, objection)
        if traits.is_plain(pair):
            return Prospect(Fit.POOR, traits.PLAIN)
        if pair.has_batch_innermost:  # None of its plans beats XLA then.
            return Prospect(Fit.POOR, "a batch mode is a tensor's last axis")
        return Prospect()

    def estimate(self, pair: Pair, target: Target) -> Estimate:
        if pair.width.name == "bfloat16" and self._may_widen(pair, target):
            slowdown, reason = UNTRUSTED, "cuTENSOR may lack this layout in bfloat16"
        elif _streams(pair):
            slowdown, reason = _STREAMING, "cuTENSOR streams the large tensor"
        elif pair.width == _dtypes.FLOAT64 and all(
            tensor.shape[-1] * tensor.dtype.itemsize >= 4 * _LONG_RUN_BYTES
            for tensor in pair.major_tensors
        ):
            slowdown, reason = _IN_LONG_RUNS, "cuTENSOR can read it without a copy"
        else:
            slowdown, reason = UNTRUSTED, "cuTENSOR's default plan may be slow"
        ms = slowdown * target.hardware.floor_ms(pair)
        return Estimate(ms + _cost.complex_penalty_ms(pair, target.hardware), reason)

    def _may_widen(self, pair: Pair, target: Target) -> bool:
        return not target.is_imagined and self.default_plan(pair, target).widen

    def default_plan(self, pair: Pair, target: Target) -> Plan:
        """The plan that cuTENSOR picks for itself.

        Without a GPU to ask, this reserves a workspace for the handler to plan within.
        """
        self.load(target)
        plan = self.plan_type(compute_types(pair)[0])
        gpu, limit = target.own_gpu, self.workspace_limit(pair, target)
        if gpu is None:
            # cuTENSOR 2.9 contracts 16-bit operands to float32, but does not promise
            # to. It also lacks some layouts in bfloat16.
            widen = pair.width != _dtypes.real_part(pair.product_dtype)
            if target.options.route == "auto" and not target.is_imagined:
                widen |= pair.width.name == "bfloat16"
            bound = max(SMALL_WORKSPACE, pair.bytes // 4 if pair.is_static else 0)
            offered = within(bound, limit)
            plan = dataclasses.replace(plan, workspace_limit=offered, widen=widen)
            return plan.sized(pair, gpu)
        try:
            return _with_suggested_workspace(plan, pair, gpu, limit)
        except RefusedError:
            if pair.width not in _dtypes.HALVES:
                raise
        widened = dataclasses.replace(plan, widen=True)
        return _with_suggested_workspace(widened, pair, gpu, limit)

    def workspace_limit(self, pair: Pair, target: Target) -> int | None:
        """The most workspace that cuTENSOR itself may use."""
        return target.options.workspace_limit

    def bound_ms(self, pair: Pair, target: Target) -> float:
        memory_ms = _BEST_PLANS * target.hardware.memory_ms(pair.bytes)
        return max(memory_ms, target.hardware.arithmetic_ms(pair))

    def prepare(self, pair: Pair, target: Target) -> None:
        """Plans in the background, as a process's first plan takes half a second."""
        if target.can_measure(pair):
            warm_up(functools.partial(self.default_plan, pair, target))

    def measure(self, pair: Pair, target: Target, bench: Bench) -> None:
        default, hardware = self.default_plan(pair, target), target.hardware
        buffers = default.buffers(pair)
        size = sum(tensor.bytes for tensor in buffers)
        bench.require_room(size + default.workspace_bytes)
        others = _alternatives(
            default, pair, hardware, self.workspace_limit(pair, target)
        )
        # Planning can take 50 ms, so all are planned at once.
        with concurrent.futures.ThreadPoolExecutor(None, "jax_cutensor") as pool:
            futures = {p: pool.submit(p.sized, pair, target.gpu) for p in others}
        plans = [default]
        for plan, future in futures.items():
            with bench.skipping(plan):
                bench.require_room(size + future.result().workspace_bytes)
                plans.append(future.result())

        bench.allocate(buffers, max(plan.workspace_bytes for plan in plans))
        around_ms = hardware.memory_ms(default.moved_bytes(pair))
        good_enough = _AT_THE_FLOOR * hardware.floor_ms(pair) + around_ms
        deadline = time.perf_counter() + _BUDGET_SECONDS
        for plan in plans:
            bench.time(plan, around_ms)
            is_fast = bench.times.get(plan, good_enough) < good_enough
            is_best = is_fast and is_lean(plan.workspace_bytes, 0, pair)
            if is_best or time.perf_counter() > deadline:
                return


def _with_suggested_workspace(
    plan: Plan, pair: Pair, gpu: jax.Device, limit: int | None
) -> Plan:
    # cuTENSOR also refuses everything while the GPU is full, so this must not be kept.
    with refusals(UnavailableError):
        wanted = _shim.native.suggested_workspace(
            gpu.local_hardware_id, plan.contraction(pair)
        )
        offered = within(wanted, limit)
        return dataclasses.replace(plan, workspace_limit=offered).sized(pair, gpu)


def _alternatives(
    default: Plan, pair: Pair, hardware: Hardware, limit: int | None
) -> Iterator[Plan]:
    """The plans that most often beat the default one, the likeliest first."""
    small = within(SMALL_WORKSPACE, limit)
    # This is room to transpose all three tensors. Left unbounded, plans ask far more.
    all_three = sum(tensor.bytes for tensor in default.buffers(pair))
    ample = within(all_three + 2 * SMALL_WORKSPACE, limit)
    variant = functools.partial(dataclasses.replace, default, workspace_limit=ample)
    yield variant(algorithm="patient")
    for rank in (1, 2, 3, 4, 5):
        yield variant(kernel_rank=rank)
    yield variant(algorithm="ttgt")
    if default.workspace_bytes > 2 * small:
        yield variant(workspace_limit=small)
    # These algorithms make no transposed copy, which can take seconds where each entry
    # is read many times.
    memory_ms = hardware.memory_ms(pair.bytes)
    if hardware.arithmetic_ms(pair) < 4 * memory_ms:
        yield variant(algorithm="tgett")
        for rank in (0, 1, 2):
            yield variant(algorithm="gett", kernel_rank=rank, workspace_limit=small)
    # More accurate arithmetic has other kernels, and is free while memory is the limit.
    exact = dataclasses.replace(pair, precision="highest")
    if hardware.arithmetic_ms(exact) < 2 * memory_ms:
        for compute in compute_types(pair)[1:]:
            yield dataclasses.replace(default, compute=compute)


def _streams(pair: Pair) -> bool:
    """Whether a small operand is applied to a large one whose order is kept."""
    small, large = sorted((pair.lhs, pair.rhs), key=lambda tensor: tensor.bytes)
    kept = [mode for mode in large.modes if mode in pair.out.modes]
    if small in pair.major_tensors or not kept:
        return False
    if kept != [mode for mode in pair.out.modes if mode in large.modes]:
        return False

    def stride(tensor: Tensor) -> int:
        return pair.size(tensor.modes.partition(kept[-1])[2])

    # The innermost of those modes must be one long run, both to read and to write.
    run = pair.extents[kept[-1]] * large.dtype.itemsize
    is_long = run % _LONG_RUN_BYTES == 0 or run >= 4 * _LONG_RUN_BYTES
    return is_long and stride(large) == stride(pair.out)
