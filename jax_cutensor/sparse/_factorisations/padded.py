"""Factorises sectors by the dense functions, inside matrices of zeros of one shape.

Those take seconds to compile. So an eager call pads to a few common shapes, and one
under `jit` pads sectors of similar size alike. The true shapes are data.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cutensor._factorise import matrices
from jax_cutensor._factorise.leading import Part
from jax_cutensor._factorise.numerics import hermitian_part
from jax_cutensor._primitive.multiplying import outside
from jax_cutensor.sparse._factorisations.batches import Layout, Results, Sector, Task
from jax_cutensor.sparse._symmetries.fusion import Spot
from jax_cutensor.sparse._tensors.norm import norm

# Below this side, a solver's time is mostly that of calling it.
_LEAST_SIDE = 32
# From this side on, doubling would waste too much, so there is a step in between.
_FINER_FROM = 128
# The longer side is the shorter one times a power of this.
_ASPECT = 4
# A GPU takes about as long for a batch within these bounds as for one of its matrices.
_LARGEST_BATCH, _BATCH_ENTRIES = 32, 1 << 19
# Under `jit`, padding may multiply a batch's work by this. No matrix counts as less
# work than a square of this side, which is quicker to solve than another batch is to
# compile.
_MOST_WASTE, _FREE_SIDE = 2.5, 48


@dataclasses.dataclass(frozen=True)
class Padded:
    """`count` matrices of this `shape`, of which the first few hold the sectors."""

    task: Task
    sectors: tuple[Sector, ...]
    shape: tuple[int, int]
    count: int

    @property
    def _bond(self) -> int:
        return self.sectors[0].rank or min(self.shape)

    @functools.cached_property
    def layout(self) -> Layout:
        """A matrix's result is its left factor, above its right one's transpose."""
        (height, width), bond = self.shape, self._bond
        rows = height + width * (self.task.routine in ("svd", "qr"))
        charges = list(enumerate(sector.charge for sector in self.sectors))
        return Layout(
            self.count * height * width,
            tuple(Spot(q, n * height * width, width, 1) for n, q in charges),
            tuple(n * (bond + 1) for n, _ in charges),
            tuple(Spot(q, n * rows * bond, bond, 1) for n, q in charges),
            tuple(Spot(q, (n * rows + height) * bond, 1, bond) for n, q in charges),
        )

    def solve(self, matrices: Array, kept: Any) -> Results:
        shapes = np.tile(np.array(self.shape, np.int32), (self.count, 1))
        shapes[: len(self.sectors)] = [(x.height, x.width) for x in self.sectors]
        # A function is often a new lambda, for which a `jit` would compile again.
        solve = _solve if self.task.function else _jitted_solve
        return solve(
            self.task,
            self.shape,
            self.sectors[0].rank,
            matrices,
            shapes,
            self._own(kept),
        )

    def trimmed(self, results: Results, kept: Any, extents: Any) -> Results:
        is_eigh = self.task.routine == "eigh"
        if not is_eigh and kept is extents:
            return results
        trimmed: Results = _trim(is_eigh, results, self._own(kept), self._own(extents))
        return trimmed

    def _own(self, counts: Any) -> Any:
        numbers = np.resize([sector.number for sector in self.sectors], self.count)
        return counts[numbers].astype(np.int32)


def in_common_shapes(
    task: Task, sectors: Sequence[Sector], is_cpu: bool
) -> Iterator[Padded]:
    """Batches whose executables later tensors can share."""
    alike = collections.defaultdict(list)
    for sector in sectors:
        alike[common_shape(sector.height, sector.width), sector.rank].append(sector)
    for (shape, _), members in alike.items():
        count = min(_LARGEST_BATCH, _BATCH_ENTRIES // (shape[0] * shape[1]))
        count = 1 if is_cpu else max(1, count)
        for start in range(0, len(members), count):
            yield Padded(task, tuple(members[start:][:count]), shape, count)


def in_few_batches(task: Task, sectors: Sequence[Sector]) -> Iterator[Padded]:
    """Batches for one program. Their number grows only with the range of the sizes."""

    def work(height: int, width: int) -> int:
        return max(height * width * min(height, width), _FREE_SIDE**3)

    def shape(members: Sequence[Sector]) -> tuple[int, int]:
        return max(x.height for x in members), max(x.width for x in members)

    def admits(members: list[Sector], sector: Sector) -> bool:
        joined = [*members, sector]
        needed = sum(work(x.height, x.width) for x in joined)
        is_lean = len(joined) * work(*shape(joined)) <= _MOST_WASTE * needed
        rank = members[0].rank
        return is_lean and (
            0 < sector.rank <= rank < sector.size if rank else not sector.rank
        )

    batches: list[list[Sector]] = []
    for sector in sorted(sectors, key=lambda x: (-x.rank, -work(x.height, x.width))):
        if (members := next((x for x in batches if admits(x, sector)), None)) is None:
            batches.append([sector])
        else:
            members.append(sector._replace(rank=members[0].rank))
    return (Padded(task, tuple(x), shape(x), len(x)) for x in batches)


def common_shape(height: int, width: int) -> tuple[int, int]:
    """Among the common shapes that hold a matrix, the one that costs least to solve."""
    short, long = sorted((height, width))
    shapes = []
    for side in itertools.dropwhile(short.__gt__, _sides()):
        length = side
        while length < long:
            length *= _ASPECT
        shapes.append((length * side**2, length, side))
        if side >= long:
            break
    _, length, side = min(shapes)
    return (length, side) if height >= width else (side, length)


def _sides() -> Iterator[int]:
    for doublings in itertools.count():
        side = _LEAST_SIDE << doublings
        yield side
        if side >= _FINER_FROM:
            yield side * 3 // 2


def _solve(
    task: Task, shape: tuple[int, int], rank: int, flat: Array, shapes: Any, kept: Any
) -> Results:
    solve = functools.partial(_solve_one, task, rank or None)
    with jax.numpy_rank_promotion("allow"):
        if len(shapes) == 1:  # Its branches and loops are then JAX's plain ones.
            found = solve(flat.reshape(shape), shapes[0], kept[0])
        else:
            found = jax.vmap(solve)(flat.reshape(-1, *shape), shapes, kept)
    return Results(*(x.ravel() for x in found))


_jitted_solve = jax.jit(_solve, static_argnums=(0, 1, 2))


def _solve_one(
    task: Task, rank: int | None, matrix: Array, shape: Any, kept: Any
) -> Results:
    """In each result, only the leading rows and columns mean anything."""
    square = Part(kept, lengths=(shape[0],))
    if task.function:
        result = matrices.funm(matrix, task.function, square)
        return Results(result, result)
    if task.routine == "qr":  # Every solver leaves the padding's rows of zeros alone.
        q, r = matrices.qr(matrix, kept)
        return Results(jnp.diagonal(r).real, jnp.concatenate([q, r.T]))
    if task.routine == "eigh":
        values, span = matrices.eigh(matrix, rank, square)
        factors, matrix = span, hermitian_part(matrix)
    else:
        u, values, vh, span = matrices.svd(
            matrix, rank, Part(kept, lengths=tuple(shape)), task.powers
        )
        factors = jnp.concatenate([u, vh.T])
    rest = norm(outside(span, matrix).ravel()) if rank else jnp.zeros_like(values[0])
    return Results(jnp.append(values, rest), factors)


@functools.partial(jax.jit, static_argnums=0)
def _trim(is_eigh: bool, results: Results, kept: Array, extents: Array) -> Results:
    def trim(values: Array, factors: Array, kept: Array, extent: Array) -> Results:
        is_kept = jnp.arange(len(values) - 1, dtype=kept.dtype) < kept
        found = jnp.where(is_kept, values[:-1], 0)
        factors = jnp.where(is_kept[None], factors.reshape(-1, len(found)), 0)
        if is_eigh:
            found, factors = matrices.ascending(found, factors, extent)
        return Results(jnp.append(found, values[-1]), factors)

    values, factors = (x.reshape(len(kept), -1) for x in results)
    return Results(*(x.ravel() for x in jax.vmap(trim)(values, factors, kept, extents)))
