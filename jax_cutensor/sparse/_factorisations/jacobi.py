"""The SVDs of small sectors on a GPU, by one kernel that reads their shapes as data.

It serves values that need no derivative. XLA would take seconds to compile the dense
solvers for each common shape, which is longer than a sweep of such sectors takes.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_cutensor import _dtypes
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.kernels.algorithm import require_compiler
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.target import Target
from jax_cutensor._integers import ceil_div
from jax_cutensor.sparse._algorithms import operands
from jax_cutensor.sparse._blocks import buffers
from jax_cutensor.sparse._factorisations.batches import Layout, Results, Sector, Task
from jax_cutensor.sparse._symmetries.fusion import Spot

# Beyond these sides, the columns of a task no longer stay in an SM's cache.
_LONGEST_BOND, _LONGEST_SIDE = 512, 2048
_MOST_ENTRIES = 1 << 29  # The table counts entries in 32 bits.
_PROGRESS_BYTES = 32  # The workspace has these for each sector, as in sectors.cuh.
_BLOCKS_PER_PROCESSOR = 4


class Variant(NamedTuple):
    real: str
    is_complex: bool
    team: int = 32
    columns_at_once: int = 8

    @property
    def source(self) -> str:
        return "sector_svd.cu"


def served(task: Task, sectors: list[Sector], target: Target) -> list[Sector]:
    """Those of the sectors that the kernel should take."""
    if task.routine != "svd" or not target.gpu or target.options.route == "xla":
        return []
    try:
        require_compiler(target.hardware.capability, target)
    except RefusedError:
        return []
    small = [
        x
        for x in sectors
        if x.size <= _LONGEST_BOND and max(x.height, x.width) <= _LONGEST_SIDE
    ]
    return small if sum(x.height * x.width for x in small) < _MOST_ENTRIES else []


@dataclasses.dataclass(frozen=True)
class Jacobi:
    task: Task
    sectors: tuple[Sector, ...]
    capability: int

    @functools.cached_property
    def _records(self) -> np.ndarray:
        """The kernel's `Sector` for each, and then a row that has the ends."""
        heights, widths = np.array([(x.height, x.width) for x in self.sectors]).T
        rows, columns = np.maximum(heights, widths), np.minimum(heights, widths)
        records = np.zeros((len(rows) + 1, 6), np.int64)
        records[1:, :3] = np.cumsum(
            [rows * columns, (rows + columns) * columns, columns], 1
        ).T
        records[:, 2] += len(rows) * _PROGRESS_BYTES // self._real.itemsize
        records[:-1, 3:] = np.transpose([rows, columns, heights < widths])
        return records

    @property
    def _real(self) -> _dtypes.DType:
        return _dtypes.real_part(self.task.dtype)

    @functools.cached_property
    def layout(self) -> Layout:
        matrices, values, left, right = [], [], [], []
        for sector, record in zip(self.sectors, self._records.tolist(), strict=False):
            start, factors, value, rows, columns, is_transposed = record
            step = -1 if is_transposed else 1
            first, second = (factors, factors + rows)[::step]
            matrices.append(Spot(sector.charge, start, *(1, rows)[::step]))
            values.append(value)
            left.append(Spot(sector.charge, first, 1, rows + columns))
            right.append(Spot(sector.charge, second, rows + columns, 1))
        length = buffers.capacity(int(self._records[-1, 0]))
        return Layout(length, tuple(matrices), tuple(values), tuple(left), tuple(right))

    def solve(self, matrices: jax.Array, kept: Any) -> Results:
        dtype, records = self.task.dtype, self._records
        real = "double" if self._real == _dtypes.FLOAT64 else "float"
        variant = Variant(real, _dtypes.is_complex(dtype))
        # A sector can keep a thread block busy for each two groups of its columns. The
        # largest start first, as they take the longest.
        order = np.argsort(-records[:-1, 4], kind="stable")
        jobs = np.repeat(
            order, ceil_div(records[order, 4], 2 * variant.columns_at_once)
        )
        powers = np.array(self.task.powers or (0, 0), np.float64).view(np.int32)
        parts = [len(order), len(jobs)], powers, records[:-1].ravel(), jobs
        with jax.default_device(buffers.device_of(matrices)):
            table = operands.on_the_device(np.concatenate(parts).astype(np.int32))
        call = operands.Call.of_kernels(
            compiler.image(variant, f"sm_{self.capability}"),
            dict.fromkeys(
                ("clear", "begin", "rotate", "finish"), (_BLOCKS_PER_PROCESSOR, 0)
            ),
            variant.team * variant.columns_at_once,
            [dtype] * 3,
        )
        # The factors are at most twice the matrices, so that length adds no executable.
        results = (
            (2 * len(matrices), dtype),
            (buffers.capacity(int(records[-1, 2])), self._real),
        )
        factors, values = call(matrices, matrices, table, *results)
        return Results(values, factors)

    def trimmed(self, results: Results, kept: Any, extents: Any) -> Results:
        return results
