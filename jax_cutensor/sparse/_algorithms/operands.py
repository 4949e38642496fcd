"""Custom calls that take their table as an operand, and so serve any structure."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jax_cutensor import _dtypes, _precision, _shim
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.target import Target
from jax_cutensor._dtypes import DType
from jax_cutensor._options import Options
from jax_cutensor.sparse._blocks import buffers, programs
from jax_cutensor.sparse._blocks.problems import BlockProblem

_LARGEST_BLOCK = 2**31 - 1  # Offsets within a block have 32 bits.
# Each matrix of a batch has a tile to itself, so XLA is better at very many tiny ones.
_MANY_MATRICES, _TINY_MATRIX = 1 << 16, 64
LEAST_WORDS = 16  # The shim asks this much of a table and of a workspace.


# It takes the two operands and a length, and returns a buffer of that length.
Runner: TypeAlias = Callable[..., Any]


class Call(NamedTuple):
    """All that the executable depends on, beside the lengths of its buffers."""

    target: str
    attributes: tuple[tuple[str, Hashable], ...] = ()

    @classmethod
    def of_kernels(
        cls,
        image: bytes,
        grids: dict[str, tuple[int, int]],
        threads: int,
        dtypes: Sequence[DType],
    ) -> "Call":
        """`grids` has each kernel's thread blocks for an SM, and its shared bytes."""
        attributes = {
            "image": image,
            "kernels": " ".join(grids),
            "grids": sum(grids.values(), ()),
            "threads": np.int64(threads),
            "types": " ".join(dtype.name for dtype in dtypes),
        }
        return cls(_shim.OPERAND_CALL_TARGET, tuple(attributes.items()))

    def __call__(
        self, lhs: Any, rhs: Any, table: Any, *results: tuple[int, DType]
    ) -> Sequence[jax.Array]:
        """The result and the workspace, of these lengths and dtypes."""
        both: Any = programs.run(
            _with_a_table, lhs, rhs, table, call=self, results=results
        )
        return tuple(both)


def _with_a_table(
    *operands: jax.Array, call: Call, results: Sequence[tuple[int, DType]]
) -> Any:
    shapes = [jax.ShapeDtypeStruct((length,), dtype) for length, dtype in results]
    attributes = {
        name: np.int32(value) if isinstance(value, tuple) else value  # type: ignore[arg-type]
        for name, value in call.attributes
    }
    return jax.ffi.ffi_call(call.target, shapes)(
        *operands, version=np.int64(_shim.TABLE_FORMAT), **attributes
    )


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A call with one problem's table. If `is_swapped`, the second operand leads."""

    call: Call
    table: Any
    dtype: DType
    workspace_words: int
    is_swapped: bool

    def __call__(self, lhs: Any, rhs: Any, length: int) -> jax.Array:
        operands = (rhs, lhs) if self.is_swapped else (lhs, rhs)
        workspace = self.workspace_words, np.dtype(np.int32)
        return self.call(*operands, self.table, (length, self.dtype), workspace)[0]


def on_the_device(table: np.ndarray) -> jax.Array:
    """A table with one of a few lengths, since that too decides the executable."""
    length = buffers.capacity(1)
    while length < len(table):
        length *= 4
    result: jax.Array = jax.device_put(buffers.padded(table, length))
    return result


class OperandPlan(abc.ABC):
    """A plan that can take its table as an operand."""

    @abc.abstractmethod
    def prepared(self, problem: BlockProblem) -> Prepared: ...

    def runner(self, problem: BlockProblem, options: Options) -> Runner:
        """What eager calls run. Its table and workspace have the usual lengths too."""
        prepared, limit = self.prepared(problem), options.workspace_limit
        words = buffers.capacity(prepared.workspace_words)
        if limit is not None and 4 * words > limit:
            words = prepared.workspace_words
        return dataclasses.replace(
            prepared, table=on_the_device(prepared.table), workspace_words=words
        )


def require_served(problem: BlockProblem, target: Target) -> None:
    """Raises unless a table can describe the problem, and is fit for it."""
    if problem.precision not in _precision.SERVED:
        raise RefusedError(
            f"no kernel has an equivalent of precision={problem.precision}"
        )
    widths = {_dtypes.real_part(tensor.dtype) for tensor in problem.tensors}
    if widths not in ({_dtypes.FLOAT32}, {_dtypes.FLOAT64}):
        raise RefusedError("its dtypes are not all of 32 bits, or all of 64")
    if problem.longest_reach > _LARGEST_BLOCK:
        raise RefusedError(f"a block has more than {_LARGEST_BLOCK} elements")
    table = problem.table
    matrices = int(table.shapes[0].sum())
    is_wide = matrices > max(_MANY_MATRICES, _TINY_MATRIX * len(table.extents[2]))
    if (
        is_wide
        and matrices > problem.flops // (2 * _TINY_MATRIX)
        and target.options.route == "auto"
    ):
        raise RefusedError("its blocks are long batches of tiny products")
