"""Chooses the plan for a canonical pair: by the options, the rules, or measurement."""

import contextlib
import dataclasses
import functools
import os
import re
import warnings

import jax

from jax_cutensor import _shim
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import RefusedError, cutensor, kernel, xla
from jax_cutensor._selection import rules, tuning
from jax_cutensor._selection.decision import Contest, Decision


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a pair will run.

    Attributes:
      is_sharded: whether XLA's partitioner has yet to split it among devices.
      gpu: the device to plan and measure on, or `None` to decide without one.
    """

    is_cuda: bool
    is_sharded: bool
    gpu: jax.Device | None


def planning_gpu() -> jax.Device | None:
    """The local GPU, unless other processes must lower the same program as this one."""
    gpu = _shim.local_gpu()
    return gpu if gpu is not None and jax.process_count() == 1 else None


def choose(pair: Pair, options: Options, target: Target) -> Decision:
    if pair.is_empty:
        return Decision(xla.Plan(fuse=True), "a tensor is empty")
    if options.route == "xla":
        return Decision(xla.Plan(fuse=True), "route='xla'")
    try:
        if not target.is_cuda:
            raise RefusedError("the program is not for an NVIDIA GPU")
        if target.is_sharded:
            raise RefusedError("it is sharded, outside a shard_map over all mesh axes")
        return _on_one_gpu(pair, options, target.gpu)
    except RefusedError as refusal:
        if options.route == "auto":
            return Decision(xla.Plan(fuse=True), str(refusal))
        raise ValueError(
            f"route={options.route!r} cannot run this contraction: {refusal}. "
            "route='auto' would leave it to XLA."
        ) from None


def _on_one_gpu(pair: Pair, options: Options, gpu: jax.Device | None) -> Decision:
    if options.route == "auto" and gpu is not None:
        _require_cutensor()
    contest = rules.screen(pair, options)
    if isinstance(contest, Decision):
        return contest
    by_rule = functools.partial(_by_rule, pair, options, gpu)
    if gpu is None or not _may_measure(options) or rules.is_small(pair):
        return by_rule(contest)
    return tuning.decide(pair, gpu, options, contest, by_rule)


def _by_rule(
    pair: Pair, options: Options, gpu: jax.Device | None, contest: Contest
) -> Decision:
    limit, reason = options.workspace_limit, contest.without_xla
    if options.route == "kernel":
        return Decision(kernel.candidates(pair, gpu, limit)[0].plan, str(reason))
    if options.route == "cutensor":
        return Decision(cutensor.default_plan(pair, gpu, limit), str(reason))

    # In order of preference: a kernel near the floor, cuTENSOR, any other kernel, XLA.
    last_resort = Decision(xla.Plan(), "only a measurement could favour another route")
    if contest.kernel and gpu is not None:  # A kernel is for one model of GPU.
        with contextlib.suppress(RefusedError):
            plan, nominal_ms = kernel.candidates(pair, gpu, limit)[0]
            if why := reason or rules.favours_kernel(pair, nominal_ms):
                last_resort = Decision(plan, why)
                if rules.is_near_the_floor(pair, nominal_ms):
                    return last_resort
    if contest.cutensor and (why := reason or rules.favours_cutensor(pair)):
        try:
            return Decision(cutensor.default_plan(pair, gpu, limit), why)
        except RefusedError as refusal:
            if last_resort.plan.route == "xla":
                return Decision(xla.Plan(), str(refusal))
    return last_resort


def _may_measure(options: Options) -> bool:
    """Timings vary, so they must not decide for a user who asks for repeatable runs."""
    flags = dict(re.findall(r"--(xla_gpu_\w+)=?(\S*)", os.environ.get("XLA_FLAGS", "")))
    switches = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
    return (
        options.autotune
        and flags.get("xla_gpu_autotune_level") != "0"
        and all(flags.get(name, "0").lower() in ("0", "false") for name in switches)
    )


def _require_cutensor() -> None:
    try:
        _shim.load_cutensor()
    except _shim.MissingCutensorError as error:
        _warn_once(f"{error}. Until then, jax_cutensor runs everything through XLA.")
        raise RefusedError("cuTENSOR is not installed") from None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
