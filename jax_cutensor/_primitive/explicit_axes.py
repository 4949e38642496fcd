"""A pair whose shardings are in its types runs on each shard through `shard_map`."""

from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_cutensor._options import Options
from jax_cutensor._primitive import local, partition
from jax_cutensor._routes import xla


def obstacle(
    division: partition.Partition, given: Sequence[partition.Sharding], options: Options
) -> str | None:
    """XLA knows more ways to exchange data, so it does that unless a route is named."""
    if options.route == "auto" and division.moves_data(given):
        return "its shardings disagree, so devices must exchange more than a sum"
    return None


def on_shards(
    planner: local.Planner, mesh: AbstractMesh, specs: Sequence[PartitionSpec]
) -> Callable[[jax.Array, jax.Array], jax.Array] | None:
    """The function that runs it, or `None` if it is best left to XLA whole."""
    pair = planner.whole
    given = [
        partition.by_mode(tensor.modes, spec.partitions, mesh.shape)
        for tensor, spec in zip(pair.tensors, specs, strict=True)
    ]
    division = partition.for_shardings(pair, given, mesh.shape)
    if reason := obstacle(division, given, planner.options):
        planner.leave_to_xla(reason)
        return None
    plan = planner.plan(division.local)
    # XLA can overlap its own dot with the sum, and fuse it with its neighbours.
    if plan.route == "xla" and xla.Plan(fuse=True).keeps_modes(division.local):
        return None

    def on_one_device(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        product = local.emit(plan, division.local, lhs, rhs)
        return lax.psum(product, division.summed_axes)  # type: ignore[no-any-return]

    *in_specs, out_spec = division.specs
    mapped = jax.shard_map(
        on_one_device,
        in_specs=tuple(in_specs),
        out_specs=out_spec,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )

    def run(*operands: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh):
            product = mapped(*jax.reshard(operands, tuple(in_specs)))
            result: jax.Array = jax.reshard(product, specs[-1])
        return result

    return run
