"""Takes a tensor with legs apart into batches of sectors, and builds its factors."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutensor import _compat, _dtypes, _meshes, _shim
from jax_cutensor._factorise import bipartition, rule
from jax_cutensor._factorise.numerics import nan_if
from jax_cutensor._factorise.truncation import Truncation
from jax_cutensor._options import Options, current_options
from jax_cutensor.sparse._blocks import buffers, programs
from jax_cutensor.sparse._blocks.moves import Moves, Places
from jax_cutensor.sparse._blocks.structure import Integers, Structure
from jax_cutensor.sparse._factorisations import jacobi, lapack, padded, truncation
from jax_cutensor.sparse._factorisations.batches import Batch, Results, Sector, Task
from jax_cutensor.sparse._primitives.moving import moved
from jax_cutensor.sparse._primitives.running import target_of
from jax_cutensor.sparse._symmetries import fusion
from jax_cutensor.sparse._symmetries.charges import Charge
from jax_cutensor.sparse._symmetries.legs import (
    Leg,
    Symmetry,
    allowed_structure,
    made_leg,
)
from jax_cutensor.sparse._tensors import algebra
from jax_cutensor.sparse._tensors.tensor import BlockSparse, buffer_of, holding

# LAPACK is through with a smaller sector before the iteration repays its compiling.
_LEAST_ITERATED_ON_A_CPU = 384

_read = functools.lru_cache(maxsize=programs.CAPACITY)(bipartition.read)


class Decomposition:
    """One tensor, and one division of its axes into rows and columns.

    `solve` must come before the methods that return its results.
    """

    def __init__(self, subscripts: str, tensor: Any, factors: int) -> None:
        if not isinstance(tensor, BlockSparse):
            raise TypeError(
                f"The tensor must be a BlockSparse, but is a {type(tensor).__name__}. "
                "Convert it with sparse.symmetric, or use the dense factorisation."
            )
        if tensor._symmetry is None:
            raise ValueError(
                "The tensor has no legs, so it has no charge sectors to factorise. "
                "Make it with sparse.symmetric, or factorise its todense()."
            )
        read = _read if isinstance(subscripts, str) else bipartition.read
        self.parts = parts = read(subscripts, tensor.shape, factors)
        self.symmetry, self._dtype = tensor._symmetry, np.dtype(tensor.dtype)
        self.sectors = fusion.sectors(
            self.symmetry, parts.rows.axes, parts.columns.axes, factors < 2
        )
        if not jnp.issubdtype(self._dtype, jnp.inexact):
            self._dtype = jax.dtypes.canonicalize_dtype(float)
        # The solvers need floats of 32 bits or more.
        self._working = self._dtype if self._dtype.itemsize >= 4 else _dtypes.FLOAT32
        self._buffer = algebra.as_type(buffer_of(tensor), self._working)

    def solve(
        self,
        routine: Any,
        rank: int | Leg | None = None,
        keywords: Truncation = Truncation(),  # noqa: B008
        **details: Any,
    ) -> None:
        """Factorises the sectors, and decides how many values each keeps."""
        task, buffer = Task(routine, self._working, **details), self._buffer
        is_known = _compat.evaluates_constants() and all(
            x is None or _compat.concrete_value(x) is not None
            for x in (buffer, *keywords)
        )
        if not (is_known or isinstance(rank, Leg)) and (rank or keywords.is_given):
            raise TypeError(truncation.NEEDS_VALUES)
        self._limits = limits = truncation.limits(self.sectors.sizes, rank)
        self._kept = extents = limits
        with _meshes.on_their_mesh(buffer):
            self._batches = self._planned(
                task, truncation.guesses(self.sectors, rank, keywords)
            )
            if not (self._batches and (keywords.is_given or isinstance(rank, int))):
                self._found = self._solved(buffer, limits)
            elif is_known:
                self._kept = extents = self._solve_and_count(task, rank, keywords)
            else:
                self._kept = self._solve_and_mask(keywords)
            self._results = [
                batch.trimmed(found, self._kept, extents)
                for batch, found in zip(self._batches, self._found, strict=True)
            ]
        self._extents = dict(zip(self.sectors.shapes, extents.tolist(), strict=True))
        charges = (
            rank.charges
            if isinstance(rank, Leg)
            else [q for q, n in self._extents.items() if n]
        )
        sizes = (self._extents.get(charge, 0) for charge in charges)
        # The rows' charge flows out of the first factor through this leg.
        self.bond = made_leg(self.symmetry.group, charges, sizes, -1)

    def left(self) -> BlockSparse:
        """The neutral factor that has the rows."""
        side, neutral = self.parts.rows, self.symmetry.group.neutral
        symmetry, bond, others = self._with_bond(side, self.bond, neutral)
        return self._tensor(symmetry, fusion.sectors(symmetry, others, bond), "left")

    def right(self) -> BlockSparse:
        """The factor that has the columns, and the tensor's total charge."""
        side, total = self.parts.columns, self.symmetry.total
        symmetry, bond, others = self._with_bond(side, self.bond.dual(), total)
        return self._tensor(symmetry, fusion.sectors(symmetry, bond, others), "right")

    def whole(self) -> BlockSparse:
        """The tensor on the same legs whose sectors are the results."""
        return self._tensor(self.symmetry, self.sectors, "left")

    def values(self) -> BlockSparse:
        """The kept values. They weigh the bond's states, and carry no charge."""
        bond, found = self.bond, (x.values for x in self._results)
        structure = _of_values(bond.extents)
        starts = dict(zip(bond.charges, structure.offsets.tolist(), strict=False))
        runs = [_runs(x, starts, self._extents) for x in self._batches]
        return holding(
            self._gathered(found, runs, structure.size, is_real=True), structure
        )

    def discarded(self) -> jax.Array:
        spectrum = self._spectrum(self._found)
        weight = truncation.discarded_weight(spectrum, self.sectors.sizes, self._kept)
        return algebra.as_type(weight, _dtypes.real_part(self._dtype))

    def _planned(self, task: Task, ranks: tuple[int, ...]) -> tuple[Batch, ...]:
        buffer = self._buffer
        if not buffers.are_eager(buffer):
            return tuple(padded.in_few_batches(task, _listed(self.sectors, ranks)))
        known = _compat.concrete_value(buffer)
        device = buffers.device_of(known)
        plan = _eager_batches.__wrapped__ if task.function else _eager_batches
        return plan(
            task,
            self.sectors,
            ranks,
            known is buffer,
            device,
            current_options(),
            _shim.local_gpu,
        )

    def _solved(self, buffer: jax.Array, kept: Any) -> list[Results]:
        return [
            batch.solve(
                moved(
                    buffer,
                    fusion.to_matrices(self.sectors, batch.layout.matrices),
                    batch.layout.length,
                ),
                kept,
            )
            for batch in self._batches
        ]

    def _solve_and_count(
        self, task: Task, rank: int | Leg | None, keywords: Truncation
    ) -> Integers:
        """Reads the values, and solves again if a guess or a derivative needs it."""
        keywords = Truncation(
            *(x if x is None else float(_compat.concrete_value(x)) for x in keywords)
        )

        def count() -> tuple[Integers, bool]:
            self._found = self._solved(self._buffer, self._limits)
            spectrum = np.asarray(_compat.concrete_value(self._spectrum(self._found)))
            return truncation.counts(
                spectrum, self._solved_sectors, self._limits, rank, keywords
            )

        kept, was_enough = count()
        if not was_enough:
            self._batches = self._planned(
                task, truncation.ranks(self.sectors, self._limits, keywords)
            )
            kept, _ = count()
        if buffers.is_traced(self._buffer):
            self._found = self._solved(self._buffer, kept)
        return kept

    def _solve_and_mask(self, keywords: Truncation) -> Any:
        """The same for values that are not known. The counts are then traced."""

        def count(found: list[Results], keywords: Truncation) -> Any:
            spectrum = lax.stop_gradient(self._spectrum(found))
            return truncation.counts(
                spectrum, self._solved_sectors, self._limits, None, keywords
            )[0]

        def solve(buffer: jax.Array, _: Truncation) -> list[Results]:
            return self._solved(buffer, self._limits)

        def knowing_the_counts(
            buffer: jax.Array, keywords: Truncation
        ) -> list[Results]:
            return self._solved(
                buffer, count(solve(lax.stop_gradient(buffer), keywords), keywords)
            )

        keywords = jax.tree.map(
            lambda x: jnp.asarray(x, _dtypes.real_part(self._working)), keywords
        )
        buffer = self._buffer * nan_if(~keywords.is_in_range(), self._buffer).astype(
            self._working
        )
        self._found = rule.call(
            solve, rule.by_differentiating(knowing_the_counts), buffer, keywords
        )
        return count(self._found, keywords)

    @property
    def _solved_sectors(self) -> list[Sector]:
        return sorted(sector for batch in self._batches for sector in batch.sectors)

    def _spectrum(self, found: list[Results]) -> Any:
        """Every sector's values in turn. Zeros fill the places of those not found."""
        sizes = self.sectors.sizes
        starts = dict(
            zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False)
        )
        counts = {x.charge: x.found + bool(x.rank) for x in self._solved_sectors}
        runs = [_runs(batch, starts, counts) for batch in self._batches]
        values = (x.values for x in found)
        return self._summed(
            values, runs, sum(sizes.values()), _dtypes.real_part(self._working)
        )

    def _with_bond(
        self, side: bipartition.Side, bond: Leg, total: Charge
    ) -> tuple[Symmetry, tuple[int], tuple[int, ...]]:
        """A factor's symmetry, the axis of its bond, and its other axes."""
        legs = [self.symmetry.legs[axis] for axis in side.axes]
        legs.insert(side.bond_axis, bond)
        others = tuple(axis for axis in range(len(legs)) if axis != side.bond_axis)
        return Symmetry(tuple(legs), total), (side.bond_axis,), others

    def _tensor(
        self, symmetry: Symmetry, sectors: fusion.Sectors, side: str
    ) -> BlockSparse:
        structure = allowed_structure(symmetry)
        spots = (getattr(batch.layout, side) for batch in self._batches)
        moves = [fusion.to_matrices(sectors, x).transposed for x in spots]
        factors = (x.factors for x in self._results)
        return holding(
            self._gathered(factors, moves, structure.size), structure, symmetry
        )

    def _gathered(
        self,
        arrays: Iterable[jax.Array],
        moves: list[Moves],
        size: int,
        is_real: bool = False,
    ) -> Any:
        """`_summed`, in the dtype of a result, unless a function made it complex."""
        dtype, working = (
            _dtypes.real_part(x) if is_real else x for x in (self._dtype, self._working)
        )
        buffer = self._summed(arrays, moves, size, working)
        return algebra.as_type(buffer, dtype) if buffer.dtype == working else buffer

    def _summed(
        self, arrays: Iterable[jax.Array], moves: list[Moves], size: int, dtype: Any
    ) -> Any:
        """The buffer in which each batch's array has its own places."""
        length = buffers.length_for(size, self._buffer)
        terms = [
            moved(*x, length) for x in zip(arrays, moves, strict=True) if x[1].size
        ]
        if not terms:
            return jnp.zeros_like(self._buffer, dtype, length)
        return functools.reduce(functools.partial(programs.run, operator.add), terms)


def _listed(sectors: fusion.Sectors, ranks: tuple[int, ...]) -> list[Sector]:
    shapes = zip(sectors.shapes.items(), ranks, strict=True)
    return [Sector(n, q, *shape, rank) for n, ((q, shape), rank) in enumerate(shapes)]


@functools.lru_cache(maxsize=programs.CAPACITY)
def _eager_batches(
    task: Task,
    sectors: fusion.Sectors,
    ranks: tuple[int, ...],
    is_plain: bool,
    device: jax.Device,
    options: Options,
    gpus: Any,
) -> tuple[Batch, ...]:
    """Where the values need no derivative, solvers that compile nothing go first."""
    target, left = target_of(device, options, gpus), _listed(sectors, ranks)
    own, batches = list[Sector](), list[Batch]()
    if is_plain and target.is_cpu and lapack.is_served(task):
        own = [x for x in left if not x.rank or x.size < _LEAST_ITERATED_ON_A_CPU]
        batches += [lapack.Lapack(task, _in_full(own))] * bool(own)
    elif is_plain and (own := jacobi.served(task, left, target)):
        batches.append(jacobi.Jacobi(task, _in_full(own), target.hardware.capability))
    left = sorted(set(left) - set(own))
    return (*batches, *padded.in_common_shapes(task, left, target.is_cpu))


def _in_full(sectors: list[Sector]) -> tuple[Sector, ...]:
    return tuple(sector._replace(rank=0) for sector in sectors)


@functools.lru_cache(maxsize=programs.CAPACITY)
def _of_values(extents: tuple[int, ...]) -> Structure:
    return Structure((extents,), np.arange(len(extents))[:, None])


def _runs(
    batch: Batch, starts: Mapping[Charge, int], counts: Mapping[Charge, int]
) -> Moves:
    """The moves of so many of each sector's values, to these starts."""
    places = zip(batch.sectors, batch.layout.values, strict=True)
    return _moving_runs(
        tuple((counts[x.charge], own, starts.get(x.charge, 0)) for x, own in places)
    )


@functools.lru_cache(maxsize=2 * programs.CAPACITY)
def _moving_runs(runs: tuple[tuple[int, int, int], ...]) -> Moves:
    counts, sources, targets = np.array(runs, np.int64).T
    steps = np.ones((len(runs), 1), np.int64)
    return Moves.of(counts[:, None], Places(sources, steps), Places(targets, steps))
