"""What operands say about the mesh that they are on, while tracing."""

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

_Result = TypeVar("_Result")


def sharding_of(operand: Any) -> NamedSharding:
    """An operand's sharding. Only a concrete array shows its Auto axes."""
    is_traced = isinstance(operand, jax.core.Tracer)
    sharding = None if is_traced else getattr(operand, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return sharding
    return jax.typeof(operand).sharding  # type: ignore[no-any-return]


def axes_in(entry: Any, sizes: Mapping[Any, int]) -> tuple[Hashable, ...]:
    """The mesh axes of several devices that one entry of a `PartitionSpec` names."""
    named = entry if isinstance(entry, tuple) else (entry,)
    return tuple(axis for axis in named if sizes.get(axis, 1) > 1)


def shard_counts(operand: Any) -> list[int]:
    """The number of devices that each axis is known to be divided among."""
    sharding = sharding_of(operand)
    sizes, spec = sharding.mesh.shape, sharding.spec.partitions
    return [math.prod(sizes[a] for a in axes_in(entry, sizes)) for entry in spec]


def common_mesh(*shardings: NamedSharding | None) -> AbstractMesh:
    """The active mesh or the shardings' mesh, whichever has more devices.

    All of its devices take part in a contraction, even if the operands are replicated.
    """
    meshes = [sharding.mesh.abstract_mesh for sharding in shardings if sharding]
    return max([jax.sharding.get_abstract_mesh(), *meshes], key=lambda mesh: mesh.size)


def dividing_axes(mesh: AbstractMesh) -> dict[Any, int]:
    """The sizes of the mesh axes that have several devices, outside any `shard_map`."""
    return {a: n for a, n in mesh.shape.items() if n > 1 and a not in mesh.manual_axes}


def replicated(x: jax.Array) -> jax.Array:
    """`x`, with no Explicit axis dividing it."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec.partitions):
        return x
    return jax.reshard(x, sharding.update(spec=jax.P()))  # type: ignore[no-any-return]


def on_their_mesh(
    *operands: Any, out_sharding: NamedSharding | None = None
) -> contextlib.AbstractContextManager[Any]:
    """A context in which new arrays, and those made outside the mesh, join it."""
    placed = (x for x in operands if not isinstance(x, np.ndarray))
    mesh = common_mesh(*map(sharding_of, placed), out_sharding)
    return jax.sharding.use_abstract_mesh(mesh)


def with_auto_axes(
    function: Callable[..., _Result], first: NamedSharding, *others: NamedSharding
) -> Callable[..., _Result]:
    """`function`, with all shardings but those of its results left to XLA."""
    return jax.sharding.auto_axes(  # type: ignore[no-any-return]
        function,
        axes=first.mesh.explicit_axes,
        out_sharding=(first, *others) if others else first,
    )
