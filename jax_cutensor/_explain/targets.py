"""Predicts, for `explain`, the GPU and the shardings that compiling will see."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_cutensor import _meshes, _shim
from jax_cutensor._algorithms.target import Target
from jax_cutensor._network.request import Request
from jax_cutensor._options import current_options
from jax_cutensor._pair import Pair
from jax_cutensor._primitive import partition, placement


class Shard(NamedTuple):
    """The pair that one device runs, its target, and a remark for the report."""

    pair: Pair
    target: Target
    remark: str = ""


def shards(
    request: Request, operands: Sequence[Any], pairs: dict[int, Pair], target: Target
) -> dict[int, Shard]:
    """A shard for each of `pairs`, which are the numbered steps of the schedule."""
    mesh = _meshes.common_mesh(
        *map(_meshes.sharding_of, operands), request.out_sharding
    )
    sizes = _meshes.dividing_axes(mesh)
    if not sizes:
        return {number: Shard(pair, target) for number, pair in pairs.items()}

    is_explicit = (
        sizes.keys() <= set(mesh.explicit_axes) and not request.leaves_shardings_to_xla
    )

    def shard(pair: Pair, given: list[partition.Sharding]) -> Shard:
        sharded = placement.Sharded(
            sizes, given, is_explicit, bool(mesh.manual_axes), has_devices=True
        )
        placed, division = placement.place(pair, target, sharded)
        if division is None:
            return Shard(pair, placed, "; it is sharded by XLA")
        local = division.local
        if not is_explicit and local == pair:
            return Shard(pair, placed, "; if it is sharded, each shard decides")
        remark = f"; it is sharded into {local.lhs} and {local.rhs}"
        if division.summed_axes:
            devices = math.prod(sizes[axis] for axis in division.summed_axes)
            remark += f", and summed over {devices} devices"
        if not is_explicit:
            remark += ", if XLA keeps the operands' shardings"
        return Shard(local, placed, remark)

    # A result is taken to keep its operands' axes.
    schedule, found = request.schedule, {}
    tensors = [
        partition.by_mode(modes, _meshes.sharding_of(operand).spec.partitions, sizes)
        for modes, operand in zip(schedule.network.inputs, operands, strict=True)
    ]
    for step, (number, pair) in zip(schedule.steps, pairs.items(), strict=True):
        lhs = {mode: tensors[step.lhs][mode] for mode in pair.lhs.modes}
        rhs = {mode: tensors[step.rhs][mode] for mode in pair.rhs.modes}
        kept = partition.merge([lhs, rhs])
        out: partition.Sharding = {mode: kept[mode] for mode in pair.out.modes}
        if request.out_sharding is not None and step is schedule.steps[-1]:
            spec = request.out_sharding.spec.partitions
            out = partition.by_mode(pair.out.modes, spec, sizes)
        tensors.append(out)
        found[number] = shard(pair, [lhs, rhs, out])
    return found


def imagined_target(operands: Sequence[Any]) -> tuple[Target, str]:
    """The operands' GPU or a nominal one, and its name. Nothing will run there."""
    found = target_of(operands)
    target = Target(found.options, found.hardware, knows_hardware=True)
    if found.gpu is not None and found.knows_hardware:
        return target, f"this machine's {found.gpu.device_kind}"
    return target, "a nominal H200"


def target_of(operands: Sequence[Any]) -> Target:
    operands = [x for x in operands if not isinstance(x, jax.core.Tracer)]
    gpu, options = _shim.local_gpu(), current_options()
    # As for `jit`: committed operands say where it runs, and else the default device.
    committed = [x for x in operands if getattr(x, "committed", False)]
    devices = sorted(committed[0].devices(), key=lambda d: d.id) if committed else []
    place = devices[0] if devices else jax.default_device.value
    if gpu is not None and getattr(place, "platform", place) in (None, gpu.platform):
        return Target.on(devices, options)
    if options.route == "xla":  # That route runs here too, so no GPU need be imagined.
        return Target.unknown(options, "there is no GPU")
    return Target.imagined(options)
