"""The plans of the block-sparse kernels, and the custom call that carries one."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.plans import UnavailableError
from jax_cutensor._pair import Tensor
from jax_cutensor.sparse._algorithms import operands
from jax_cutensor.sparse._blocks.problems import BlockProblem
from jax_cutensor.sparse._blocks.structure import Integers
from jax_cutensor.sparse._blocks.tables import Table

DEPTH = 16  # The terms of one stage of the grouped product, as in panel.cuh.
SHORT_SIDE = 4  # What the other two kernels take of a short side at once.
THREADS = 128
# Where the table is an operand, so many thread blocks for each SM share its tiles, and
# so many clear the result and check the table.
_TILE_BLOCKS, _PREPARING_BLOCKS = 32, 8


class Variant(NamedTuple):
    """What a kernel is compiled for. No extent and no block is among these."""

    kernel: str
    a_type: str
    b_type: str
    out_type: str
    is_double: bool
    modes: int
    tile_rows: int
    tile_columns: int
    blocks_per_processor: int
    threads: int = THREADS
    tile_terms: int = 0
    is_split: bool = False
    on_tensor_cores: bool = False
    warps_down: int = 0
    stages: int = 0
    a_by_rows: bool = False
    b_by_rows: bool = False
    has_signs: bool = False
    is_operand: bool = False

    @property
    def source(self) -> str:
        return f"block_{self.kernel}.cu"


@dataclasses.dataclass(frozen=True)
class TablePlan(operands.OperandPlan):
    """One launch over a table of blocks. If `is_swapped`, the second operand leads."""

    follows_result: ClassVar[bool] = False

    architecture: str
    is_swapped: bool

    @abc.abstractmethod
    def variant(self, problem: BlockProblem) -> Variant: ...

    def order(self, table: Table) -> Integers:
        """Blocks on the same rows read the same operands, which the L2 cache keeps."""
        return np.argsort(table.keys[0], kind="stable")

    def shared_bytes(self, problem: BlockProblem) -> int:
        return 0

    def workspace(self, problem: BlockProblem) -> int:
        return 0

    def arithmetic(self, problem: BlockProblem) -> str:
        return "float64" if self.variant(problem).is_double else "float32"

    def table(self, problem: BlockProblem) -> Table:
        return problem.table.swapped if self.is_swapped else problem.table

    def tensors(self, problem: BlockProblem) -> tuple[Tensor, Tensor, Tensor]:
        lhs, rhs, out = problem.tensors
        return (rhs, lhs, out) if self.is_swapped else (lhs, rhs, out)

    def image(self, problem: BlockProblem, *, is_operand: bool = False) -> bytes:
        """Compiles the kernel. Only then is the plan known to be usable."""
        variant = self.variant(problem)
        if is_operand:  # With signs, the one kernel serves bosons and fermions.
            variant = variant._replace(is_operand=True, has_signs=True)
        try:
            return compiler.image(variant, self.architecture)
        except RuntimeError as error:
            raise UnavailableError(str(error)) from None

    def time(self, problem: BlockProblem, device: int, memory: Any, runs: int) -> float:
        if self.is_swapped:
            memory = memory[1], memory[0], *memory[2:]
        item_bytes = problem.tensors[2].dtype.itemsize
        table = self._words(problem), self._tiling(problem)
        return _shim.native.time_table(
            device, self.image(problem), *table, item_bytes, memory, runs
        )

    def prepared(self, problem: BlockProblem) -> operands.Prepared:
        records = _shim.native.lay_out_table(
            self._words(problem), self._tiling(problem)
        )
        variant, tensors = self.variant(problem), self.tensors(problem)
        grids = dict.fromkeys(("clear", "check"), (_PREPARING_BLOCKS, 0))
        grids["contract"] = _TILE_BLOCKS, self.shared_bytes(problem)
        if variant.is_split:
            grids["add_partials"] = _PREPARING_BLOCKS, 0
        image, dtypes = self.image(problem, is_operand=True), [x.dtype for x in tensors]
        return operands.Prepared(
            operands.Call.of_kernels(image, grids, variant.threads, dtypes),
            np.frombuffer(records, np.int32),
            dtypes[2],
            operands.LEAST_WORDS + self.workspace(problem) // 4,
            self.is_swapped,
        )

    def emit(
        self, problem: BlockProblem, lhs: jax.Array, rhs: jax.Array, name: str
    ) -> jax.Array:
        """A pair's table goes into the attributes, so that it is checked only once."""
        table, tensors = self.table(problem), self.tensors(problem)
        if table.places:
            return self.prepared(problem)(lhs, rhs, tensors[2].size)
        first, second = (rhs, lhs) if self.is_swapped else (lhs, rhs)
        return _shim.call(
            _shim.TABLE_CALL_TARGET,
            first,
            second,
            jax.ShapeDtypeStruct(tensors[2].shape, tensors[2].dtype),
            self.workspace(problem),
            version=np.int64(
                _shim.SIGNED_FORMAT if table.negated.any() else _shim.PLAIN_FORMAT
            ),
            name=name,
            image=self.image(problem),
            types=" ".join(tensor.dtype.name for tensor in tensors),
            order=self.order(table).astype(np.int32),
            tiling=np.array(self._tiling(problem), np.int32),
            **table.attributes(follows_result=self.follows_result),
        )

    def _words(self, problem: BlockProblem) -> np.ndarray:
        table = self.table(problem)
        return table.words(self.order(table), follows_result=self.follows_result)

    def _tiling(self, problem: BlockProblem) -> list[int]:
        v = self.variant(problem)
        tiles = v.tile_rows, v.tile_columns, v.tile_terms
        return [*tiles, v.modes, v.threads, self.shared_bytes(problem)]

    def _variant(self, problem: BlockProblem, kernel: str, **fields: Any) -> Variant:
        a, b, out = (tensor.dtype.name for tensor in self.tensors(problem))
        # Rounding up lets most pairs share one kernel.
        modes = max(2, 1 << (self.table(problem).longest_side - 1).bit_length())
        is_double = problem.width == _dtypes.FLOAT64 or "on_tensor_cores" in fields
        # Moves always take their table as an operand.
        fields["is_operand"] = bool(problem.table.places)
        fields["has_signs"] = fields["is_operand"] or bool(problem.table.negated.any())
        return Variant(kernel, a, b, out, is_double, modes, **fields)


@dataclasses.dataclass(frozen=True)
class OperatorPlan(TablePlan):
    """Applies small blocks to large ones. Each thread takes `rows` rows."""

    follows_result: ClassVar[bool] = True

    rows: int
    blocks_per_processor: int

    def __str__(self) -> str:
        return (
            f"kernel(block operators, {self.rows} rows a thread, "
            f"{self.blocks_per_processor} blocks an SM)"
        )

    def variant(self, problem: BlockProblem) -> Variant:
        return self._variant(
            problem,
            "operators",
            tile_rows=self.rows * THREADS,
            tile_columns=SHORT_SIDE,
            blocks_per_processor=self.blocks_per_processor,
        )


@dataclasses.dataclass(frozen=True)
class SumPlan(TablePlan):
    """Takes long sums. Each thread block takes `terms` terms of one product."""

    terms: int

    def __str__(self) -> str:
        return f"kernel(block sums, {self.terms} terms)"

    def variant(self, problem: BlockProblem) -> Variant:
        return self._variant(
            problem,
            "sums",
            tile_rows=SHORT_SIDE,
            tile_columns=SHORT_SIDE,
            tile_terms=self.terms,
            is_split=True,
            blocks_per_processor=2 if problem.product_dtype.itemsize > 8 else 4,
        )

    def parts(self, problem: BlockProblem) -> Any:
        """The partial sums of each tile of each block of the result."""
        table = self.table(problem)
        return table.by_block(-(-table.terms // self.terms))

    def workspace(self, problem: BlockProblem) -> int:
        tiles = count_tiles(self.table(problem), SHORT_SIDE, SHORT_SIDE)
        sums = int(tiles @ self.parts(problem)) * SHORT_SIDE**2
        return sums * problem.tensors[2].dtype.itemsize


@dataclasses.dataclass(frozen=True)
class ProductPlan(TablePlan):
    """A tile has `rows` by `columns`, and is shared by a grid of warps."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    blocks_per_processor: int
    on_tensor_cores: bool

    def __str__(self) -> str:
        return (
            f"kernel(block products, {self.rows}x{self.columns} in "
            f"{self.warps_down}x{self.warps_across} warps, {self.stages} stages, "
            f"{self.blocks_per_processor} blocks an SM{', swapped' * self.is_swapped})"
        )

    def variant(self, problem: BlockProblem) -> Variant:
        lhs, rhs, out = self.table(problem).modes
        return self._variant(
            problem,
            "products",
            tile_rows=self.rows,
            tile_columns=self.columns,
            blocks_per_processor=self.blocks_per_processor,
            threads=32 * self.warps_down * self.warps_across,
            warps_down=self.warps_down,
            stages=self.stages,
            a_by_rows=lhs[-1] in out,
            b_by_rows=rhs[-1] in out,
            **({"on_tensor_cores": True} if self.on_tensor_cores else {}),
        )

    def order(self, table: Table) -> Integers:
        """The longest sums start first, so that none is left to run alone."""
        return np.argsort(-table.by_block(table.terms), kind="stable")

    def shared_bytes(self, problem: BlockProblem) -> int:
        v, (a, b, _) = self.variant(problem), self.tensors(problem)
        panels = (self.rows, v.a_by_rows, a), (self.columns, v.b_by_rows, b)
        return self.stages * sum(
            DEPTH * (rows * tensor.dtype.itemsize + 32)
            if by_rows
            else rows * (DEPTH + 4) * tensor.dtype.itemsize
            for rows, by_rows, tensor in panels
        )


def count_tiles(table: Table, rows: int, columns: int) -> Integers:
    """The number of tiles in each block of the result."""
    matrices, height, width = table.shapes
    return matrices * -(-height // rows) * -(-width // columns)
