"""Decides where and how a pair runs. Lowering and `explain` both ask here."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_cutensor import _compat
from jax_cutensor._algorithms import DENSE
from jax_cutensor._algorithms.target import Target
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair
from jax_cutensor._primitive import partition
from jax_cutensor._tuning import chooser
from jax_cutensor._tuning.records import Decision
from jax_cutensor._tuning.tuning_queue import TuningQueue, Use


class Sharded(NamedTuple):
    """What is known of a pair that several devices share.

    Attributes:
      sizes: the number of devices along each mesh axis.
      given: the shardings of its three tensors, as far as their types say.
      is_explicit: whether the types say it all. If not, XLA decides while it compiles.
      has_devices: whether the program is for devices that exist.
    """

    sizes: Mapping[Any, int]
    given: Sequence[partition.Sharding]
    is_explicit: bool
    is_in_shard_map: bool
    has_devices: bool


class Placement(NamedTuple):
    """Where a pair runs. With no `division`, XLA gets it whole; `target` says why."""

    target: Target
    division: partition.Partition | None


def place(pair: Pair, target: Target, sharded: Sharded) -> Placement:
    """Decides whether each device runs its own shard, or XLA gets the whole pair."""
    if not sharded.is_explicit:
        # The plan is then chosen while XLA is compiling and tuning, which is no time to
        # measure.
        target = target.by_rules()
    if obstacle := target.obstacle or _obstacle(pair, target, sharded):
        return Placement(dataclasses.replace(target, obstacle=obstacle), None)
    return Placement(
        target, partition.for_shardings(pair, sharded.given, sharded.sizes)
    )


def _obstacle(pair: Pair, target: Target, sharded: Sharded) -> str | None:
    route = target.options.route
    if pair.is_empty or route == "xla":
        return "XLA is to run it"
    if not pair.is_static:
        return "its shapes are symbolic"
    if sharded.is_explicit:
        # XLA knows more ways to exchange data, so it does that unless a route is named.
        division = partition.for_shardings(pair, sharded.given, sharded.sizes)
        if route == "auto" and division.moves_data(sharded.given):
            return "its shardings disagree, so devices must exchange more than a sum"
        return None
    # Asking XLA for the shards costs the program its place in JAX's persistent cache,
    # so it must promise some gain.
    contest = chooser.Contest(pair.canonical(), DENSE, target)
    if contest.is_uncontested:
        return contest.objections() or "no other route suits it"
    if route == "auto" and target.is_modest(pair):
        return "it is too quick to gain from running shard by shard"
    if sharded.is_in_shard_map:
        return "its shardings are left to XLA inside a shard_map"
    if not sharded.has_devices:
        return "its shardings are left to XLA in an export, or on an abstract mesh"
    if not _compat.has_shardy():
        return "its shardings are left to XLA, and Shardy is switched off"
    return None


def queue_of(uses: Iterable[tuple[Pair, Use]], hardware: Hardware) -> TuningQueue[Pair]:
    return TuningQueue(((pair.canonical(), use) for pair, use in uses), hardware)


def decide(
    pair: Pair, target: Target, queue: TuningQueue[Pair] | None = None
) -> Decision:
    """The plan for the canonical form of the pair that one device runs."""
    return chooser.choose(pair.canonical(), DENSE, target, queue)
