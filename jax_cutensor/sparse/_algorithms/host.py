"""Block-sparse products on a CPU, in C++ that reads a table and needs no compiling."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_cutensor import _shim
from jax_cutensor._algorithms.protocol import Algorithm, Estimate, Prospect
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import Options
from jax_cutensor.sparse._algorithms import cutensor, operands
from jax_cutensor.sparse._blocks import buffers
from jax_cutensor.sparse._blocks.problems import BlockProblem

# Less than this is done before XLA's threads could have woken.
_MOST_FLOPS_AT_ONCE = 1 << 21


@dataclasses.dataclass(frozen=True)
class Plan(operands.OperandPlan):
    """A plan with no choices, since everything follows from the problem."""

    def __str__(self) -> str:
        return "a table of blocks on the CPU"

    def arithmetic(self, problem: BlockProblem) -> str:
        return "float64"

    def workspace(self, problem: BlockProblem) -> int:
        return 0

    def prepared(self, problem: BlockProblem) -> operands.Prepared:
        # Rows are the side that is taken in vectors, so they should be the longer.
        _, rows, columns = problem.table.shapes
        is_swapped = bool(columns.sum() > rows.sum())
        table = problem.table.swapped if is_swapped else problem.table
        return operands.Prepared(
            operands.Call(_shim.HOST_CALL_TARGET),
            table.words(follows_result=True),
            problem.tensors[2].dtype,
            workspace_words=0,
            is_swapped=is_swapped,
        )

    def runner(self, problem: BlockProblem, options: Options) -> operands.Runner:
        if problem.flops > _MOST_FLOPS_AT_ONCE:
            return super().runner(problem, options)
        prepared = self.prepared(problem)

        def run(lhs: Any, rhs: Any, length: int) -> Any:
            out = np.zeros(length, prepared.dtype)
            arrays = (rhs, lhs) if prepared.is_swapped else (lhs, rhs)
            first, second = map(np.ascontiguousarray, arrays)
            _shim.native.contract_on_host(prepared.table, first, second, out)
            return buffers.beside(out, lhs, rhs)

        return run

    def emit(
        self, problem: BlockProblem, lhs: jax.Array, rhs: jax.Array, name: str
    ) -> jax.Array:
        return self.prepared(problem)(lhs, rhs, problem.tensors[2].size)


class OnHost(Algorithm[BlockProblem]):
    name = "the CPU's table of blocks"
    route = "kernel"
    plan_type = Plan

    def prospect(self, problem: BlockProblem, target: Target) -> Prospect | None:
        """Serves only `auto`, since `route="kernel"` asks for a GPU's kernels."""
        if not (target.is_cpu and _shim.IS_BUILT and target.options.route == "auto"):
            return None
        operands.require_served(problem, target)
        return Prospect(is_in_doubt=False)

    def estimate(self, problem: BlockProblem, target: Target) -> Estimate:
        """Estimates as for cuTENSOR, which competes with dense dots in the same way."""
        ms = cutensor.expected_ms(problem, target.hardware)
        return Estimate(ms, "our CPU code needs no compiling")

    def default_plan(self, problem: BlockProblem, target: Target) -> Plan:
        return Plan()
