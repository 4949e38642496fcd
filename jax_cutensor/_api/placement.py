"""Foresees, for `explain`, where lowering will put each pair."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_cutensor import _meshes, _shim
from jax_cutensor._network.request import Request
from jax_cutensor._options import Options, current_options
from jax_cutensor._pair import Pair
from jax_cutensor._primitive import auto_axes, explicit_axes, partition
from jax_cutensor._selection.choice import Target, whole_to_xla


class Shard(NamedTuple):
    """The pair that one device runs, what it is chosen under, and words on that."""

    pair: Pair
    options: Options
    target: Target
    remark: str = ""


def shards(
    request: Request, operands: Sequence[Any], pairs: Sequence[Pair]
) -> list[Shard]:
    """One for each of `pairs`, which are the steps of the request's schedule."""
    options, target = current_options(), _target(operands)
    mesh = _meshes.common_mesh(
        *map(_meshes.sharding_of, operands), request.out_sharding
    )
    sizes = _meshes.dividing_axes(mesh)
    if not sizes:
        return [Shard(pair, options, target) for pair in pairs]

    is_explicit = (
        sizes.keys() <= set(mesh.explicit_axes) and not request.leaves_shardings_to_xla
    )
    if not is_explicit:
        options = dataclasses.replace(options, autotune=False)

    def shard(division: partition.Partition, given: list[partition.Sharding]) -> Shard:
        pair, local = division.pair, division.local
        obstacle = whole_to_xla(
            pair.canonical(), options, target, knows_shards=is_explicit
        )
        if is_explicit:
            obstacle = obstacle or explicit_axes.obstacle(division, given, options)
        else:
            obstacle = obstacle or auto_axes.obstacle(
                is_in_shard_map=bool(mesh.manual_axes), has_devices=True
            )
        if obstacle:
            blocked = dataclasses.replace(target, obstacle=obstacle)
            return Shard(pair, options, blocked, "; it is sharded by XLA")
        if not is_explicit and local == pair:
            return Shard(
                pair, options, target, "; if it is sharded, each shard decides"
            )
        remark = f"; it is sharded into {local.lhs} and {local.rhs}"
        if division.summed_axes:
            devices = math.prod(sizes[axis] for axis in division.summed_axes)
            remark += f", and summed over {devices} devices"
        if not is_explicit:
            remark += ", if XLA keeps the operands' shardings"
        return Shard(local, options, target, remark)

    return [shard(*each) for each in _divisions(request, operands, pairs, sizes)]


def _divisions(
    request: Request,
    operands: Sequence[Any],
    pairs: Sequence[Pair],
    sizes: dict[Any, int],
) -> Iterator[tuple[partition.Partition, list[partition.Sharding]]]:
    """Each pair's partition and shardings, if results keep their operands' axes."""
    schedule = request.schedule
    tensors = [
        partition.by_mode(modes, _meshes.sharding_of(operand).spec.partitions, sizes)
        for modes, operand in zip(schedule.network.inputs, operands, strict=True)
    ]
    for step, pair in zip(schedule.steps, pairs, strict=True):
        lhs = {mode: tensors[step.lhs][mode] for mode in pair.lhs.modes}
        rhs = {mode: tensors[step.rhs][mode] for mode in pair.rhs.modes}
        kept = partition.merge([lhs, rhs])
        out: partition.Sharding = {mode: kept[mode] for mode in pair.out.modes}
        if request.out_sharding is not None and step is schedule.steps[-1]:
            spec = request.out_sharding.spec.partitions
            out = partition.by_mode(pair.out.modes, spec, sizes)
        tensors.append(out)
        yield partition.for_shardings(pair, [lhs, rhs, out], sizes), [lhs, rhs, out]


def _target(operands: Sequence[Any]) -> Target:
    operands = [x for x in operands if not isinstance(x, jax.core.Tracer)]
    gpu = _shim.local_gpu()
    # As for `jit`: committed operands say where it runs, and else the default device.
    committed = [x for x in operands if getattr(x, "committed", False)]
    place = (
        next(iter(committed[0].devices())) if committed else jax.default_device.value
    )
    if gpu is not None and getattr(place, "platform", place) in (None, gpu.platform):
        return Target.of_program(is_cuda=True, is_exported=False)
    return Target(is_cuda=True, gpu=None, is_imagined=True)
