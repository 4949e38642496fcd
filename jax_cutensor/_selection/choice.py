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
from jax_cutensor._selection.decision import Decision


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
        if options.route == "cutensor":
            return _among_cutensor_plans(pair, options, target.gpu, "route='cutensor'")
        if options.route == "kernel":
            return Decision(
                kernel.candidates(pair, target.gpu, options.workspace_limit)[0].plan,
                "route='kernel'",
            )
        return _among_all_routes(pair, options, target.gpu)
    except RefusedError as refusal:
        if options.route == "auto":
            return Decision(xla.Plan(fuse=True), str(refusal))
        raise ValueError(
            f"route={options.route!r} cannot run this contraction: {refusal}. "
            "route='auto' would leave it to XLA."
        ) from None


def _among_all_routes(pair: Pair, options: Options, gpu: jax.Device | None) -> Decision:
    if gpu is not None:
        _require_cutensor()
    if not pair.is_static:
        return Decision(xla.Plan(fuse=True), "its extents are symbolic")
    if reason := rules.rules_out_xla(pair, options.workspace_limit):
        return _among_cutensor_plans(pair, options, gpu, reason)
    if reason := rules.fuses_in_xla(pair):
        return Decision(xla.Plan(fuse=True), reason)
    if reason := rules.rules_out_cutensor(pair):
        return Decision(xla.Plan(), reason)

    def by_rule() -> Decision:
        reason = rules.favours_cutensor(pair)
        if reason is None:
            return Decision(xla.Plan(), "only a measurement could favour cuTENSOR")
        return _default_plan(pair, options, gpu, reason)

    if gpu is None or not _may_measure(options):
        return by_rule()
    return tuning.decide(pair, gpu, options, by_rule, without_xla=None)


def _among_cutensor_plans(
    pair: Pair, options: Options, gpu: jax.Device | None, reason: str
) -> Decision:
    by_rule = functools.partial(_default_plan, pair, options, gpu, reason)
    if gpu is None or not _may_measure(options) or rules.is_small(pair):
        return by_rule()
    return tuning.decide(pair, gpu, options, by_rule, without_xla=reason)


def _default_plan(
    pair: Pair, options: Options, gpu: jax.Device | None, reason: str
) -> Decision:
    try:
        return Decision(
            cutensor.default_plan(pair, gpu, options.workspace_limit), reason
        )
    except RefusedError as refusal:
        if options.route != "auto":
            raise
        return Decision(xla.Plan(), str(refusal))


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
