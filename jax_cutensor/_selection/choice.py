"""Chooses the plan for a canonical pair, from the options and the rules."""

import dataclasses
import functools
import warnings

import jax

from jax_cutensor import _shim
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import Plan, RefusedError, cutensor, xla
from jax_cutensor._selection import rules


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a pair will run.

    Attributes:
      is_sharded: whether XLA's partitioner has yet to split it among devices.
      gpu: the device to plan on, or `None` if the program is for another machine.
    """

    is_cuda: bool
    is_sharded: bool
    gpu: jax.Device | None


@dataclasses.dataclass(frozen=True)
class Choice:
    plan: Plan
    reason: str


def choose(pair: Pair, options: Options, target: Target) -> Choice:
    if pair.is_empty:
        return Choice(xla.Plan(), "a tensor is empty")
    if options.route == "xla":
        return Choice(xla.Plan(), "route='xla'")
    try:
        if not target.is_cuda:
            raise RefusedError("the program is not for an NVIDIA GPU")
        if target.is_sharded:
            raise RefusedError("it is sharded, outside a shard_map over all mesh axes")
        if options.route == "cutensor":
            return Choice(cutensor.default_plan(pair, target.gpu), "route='cutensor'")
        return _choose_freely(pair, target.gpu)
    except RefusedError as refusal:
        if options.route == "auto":
            return Choice(xla.Plan(), str(refusal))
        raise ValueError(
            f"route={options.route!r} cannot run this contraction: {refusal}. "
            "route='auto' would leave it to XLA."
        ) from None


def _choose_freely(pair: Pair, gpu: jax.Device | None) -> Choice:
    if gpu is not None:
        try:
            _shim.load_cutensor()
        except _shim.MissingCutensorError as error:
            _warn_once(
                f"{error}. Until then, jax_cutensor runs everything through XLA."
            )
            raise RefusedError("cuTENSOR is not installed") from None
    if reason := rules.reason_for_xla(pair):
        return Choice(xla.Plan(), reason)
    return Choice(cutensor.default_plan(pair, gpu), "XLA would have to copy a tensor")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
