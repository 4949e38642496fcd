"""Runs a pair shard by shard on a mesh's Explicit axes, through `shard_map`."""

from collections.abc import Callable

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.target import Target
from jax_cutensor._primitive import local, pair_counts, partition


def on_shards(
    division: partition.Partition,
    target: Target,
    mesh: AbstractMesh,
    result_spec: PartitionSpec,
) -> Callable[[jax.Array, jax.Array], jax.Array] | None:
    """The function that runs the pair, or `None` if it is best left whole to XLA."""
    plan = local.plan(division.pair, division.local, target, pair_counts.queue(target))
    # XLA can overlap its own dot with the sum, and fuse it with its neighbours.
    if isinstance(plan, xla.Plan) and xla.Plan(fuse=True).keeps_modes(division.local):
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
            result: jax.Array = jax.reshard(product, result_spec)
        return result

    return run
