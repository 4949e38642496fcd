"""Chooses the plan for a canonical pair: by the options, the rules, or measurement."""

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
      is_imagined: whether the decision is only to be explained, for a nominal GPU.
    """

    is_cuda: bool
    is_sharded: bool
    gpu: jax.Device | None
    is_imagined: bool = False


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
        return _on_one_gpu(pair, options, target)
    except RefusedError as refusal:
        if options.route == "auto":
            return Decision(xla.Plan(fuse=True), str(refusal))
        raise ValueError(
            f"route={options.route!r} cannot run this contraction: {refusal}. "
            "route='auto' would leave it to XLA."
        ) from None


def _on_one_gpu(pair: Pair, options: Options, target: Target) -> Decision:
    if options.route == "auto" and target.gpu is not None:
        _require_cutensor()
    contest = rules.screen(pair, options)
    if isinstance(contest, Decision):
        return contest
    by_rule = functools.partial(_by_rule, pair, options, target)
    if target.gpu is None or not _may_measure(options) or rules.is_small(pair):
        return by_rule(contest)
    return tuning.decide(pair, target.gpu, options, contest, by_rule)


def _by_rule(
    pair: Pair, options: Options, target: Target, contest: Contest
) -> Decision:
    """The first route that is favoured and can run. One that was named must."""
    limit, reason = options.workspace_limit, contest.without_xla

    def on_kernel(*, near_the_floor: bool) -> Decision | None:
        if target.is_imagined:
            hardware = kernel.NOMINAL
        elif target.gpu is None and options.route == "auto":
            raise RefusedError("a kernel would tie the program to this process's GPU")
        else:
            hardware = kernel.hardware_of(target.gpu)
        plan, nominal_ms = kernel.candidates(pair, hardware, limit)[0]
        why = reason or rules.favours_kernel(pair, nominal_ms)
        if not why or near_the_floor != rules.is_near_the_floor(pair, nominal_ms):
            return None
        if not target.is_imagined:
            plan.image(pair)
        return Decision(plan, why)

    def on_cutensor() -> Decision | None:
        why = reason or rules.favours_cutensor(pair)
        return (
            Decision(cutensor.default_plan(pair, target.gpu, limit), why)
            if why
            else None
        )

    obstacle = "only a measurement could favour another route"
    for is_entered, attempt in (
        (contest.kernel, functools.partial(on_kernel, near_the_floor=True)),
        (contest.cutensor, on_cutensor),
        (contest.kernel, functools.partial(on_kernel, near_the_floor=False)),
    ):
        try:
            if is_entered and (decision := attempt()):
                return decision
        except RefusedError as refusal:
            if options.route != "auto":
                raise
            obstacle = str(refusal)
    return Decision(xla.Plan(), obstacle)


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
