"""The block-sparse kernels as algorithms: the pairs that each takes, and its tiles."""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from jax_cutensor._algorithms.bench import Bench
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.kernels.algorithm import (
    OLDEST_CAPABILITY,
    require_compiler,
)
from jax_cutensor._algorithms.plans import RefusedError, is_lean
from jax_cutensor._algorithms.protocol import (
    Algorithm,
    Estimate,
    Prospect,
    require_custom_calls,
)
from jax_cutensor._algorithms.target import Target
from jax_cutensor._hardware import Hardware
from jax_cutensor.sparse._algorithms import costs, operands
from jax_cutensor.sparse._algorithms.launches import (
    OperatorPlan,
    ProductPlan,
    SumPlan,
    TablePlan,
)
from jax_cutensor.sparse._blocks.problems import BlockProblem

_MOST_MODES = 16  # The most modes that one side of a matrix may have, as in table.cc.
_SHORTLIST = 3
_NEAR = 1.5  # A plan whose estimate is within this factor of the best may yet win.
# An SM has this much shared memory, on any GPU that the kernels run on.
_LEAST_SHARED_BYTES = 100 << 10
_RESERVED_SHARED_BYTES = 1 << 10  # The driver takes this for each thread block.

# For sums of 8 bytes and of 16: a thread's rows, and the thread blocks of an SM.
_OPERATOR_TILES = {8: [(4, 4), (2, 6), (8, 2)], 16: [(2, 4), (4, 2), (1, 6)]}
_SUM_TERMS = (4096,)
# For the same: a tile's rows and columns, its warps down and across, and the thread
# blocks whose registers fit an SM.
_PRODUCT_TILES = {
    8: [
        (64, 64, 2, 2, 3),
        (32, 32, 2, 2, 6),
        (64, 128, 2, 2, 2),
        (128, 64, 2, 2, 2),
        (64, 128, 2, 4, 2),
        (128, 128, 2, 4, 1),
    ],
    16: [(64, 64, 2, 2, 2), (32, 32, 2, 2, 4), (64, 32, 2, 2, 3), (64, 64, 2, 4, 2)],
}
# Until they are timed, these many of each list are chosen from. Each costs a second to
# compile, so a program whose structures change should meet few.
_USUAL = {"operators": 1, "products": 2}

Ranked = list[tuple[float, TablePlan]]


class BlockKernel(Algorithm[BlockProblem]):
    route = "kernel"

    @abc.abstractmethod
    def plans(
        self, problem: BlockProblem, target: Target, *, all_tiles: bool
    ) -> Iterator[TablePlan]: ...

    @abc.abstractmethod
    def device_ms(
        self, problem: BlockProblem, plan: Any, hardware: Hardware
    ) -> float: ...

    def prospect(self, problem: BlockProblem, target: Target) -> Prospect | None:
        require_custom_calls(target)
        if not target.knows_hardware and target.options.route == "auto":
            # As for dense pairs: the code would be PTX, which an older driver refuses.
            return None
        operands.require_served(problem, target)
        if (modes := problem.table.longest_side) > _MOST_MODES:
            raise RefusedError(
                f"it has {modes} modes of one kind (summed, batch or free), and a "
                f"kernel takes at most {_MOST_MODES}"
            )
        ranked = _ranked(self, problem, target)
        if ranked and ranked[0][0] <= _NEAR * least_ms(problem, target):
            return Prospect(is_in_doubt=False)
        return None

    def estimate(self, problem: BlockProblem, target: Target) -> Estimate:
        ms, _ = _ranked(self, problem, target)[0]
        return Estimate(ms, f"a kernel should take {ms:.2g} ms")

    def default_plan(self, problem: BlockProblem, target: Target) -> TablePlan:
        require_compiler(_capability(target), target)
        return _ranked(self, problem, target)[0][1]

    def candidates(self, problem: BlockProblem, target: Target) -> Ranked:
        """All of this kernel's plans, with their estimates, the fastest first."""
        return _ranked(self, problem, target, all_tiles=True)

    def prepare(self, problem: BlockProblem, target: Target) -> None:
        plan = self.default_plan(problem, target)
        compiler.prefetch(plan.variant(problem), plan.architecture)

    def measure(self, problem: BlockProblem, target: Target, bench: Bench) -> None:
        plans = self._shortlist(problem, target)
        for plan in plans:
            compiler.prefetch(plan.variant(problem), plan.architecture)
        bench.allocate(problem.tensors, max(p.workspace(problem) for p in plans))
        for plan in plans:
            bench.time(plan)

    def make_ready(
        self, plan: TablePlan, problem: BlockProblem, target: Target
    ) -> None:
        if not target.is_imagined:
            plan.image(problem, is_operand=target.is_eager)

    def _shortlist(self, problem: BlockProblem, target: Target) -> list[TablePlan]:
        best = [plan for _, plan in self.candidates(problem, target)[:_SHORTLIST]]
        return list(dict.fromkeys([self.default_plan(problem, target), *best]))


class Operators(BlockKernel):
    name = "the kernel for operators on blocks"
    plan_type = OperatorPlan

    def plans(
        self, problem: BlockProblem, target: Target, *, all_tiles: bool
    ) -> Iterator[OperatorPlan]:
        matrices, rows, columns = problem.table.shapes
        is_swapped = bool(matrices @ columns > matrices @ rows)
        tiles = _OPERATOR_TILES[max(8, problem.product_dtype.itemsize)]
        for tile in tiles if all_tiles else tiles[: _USUAL["operators"]]:
            yield OperatorPlan(_architecture(target), is_swapped, *tile)

    def device_ms(self, problem: BlockProblem, plan: Any, hardware: Hardware) -> float:
        return costs.of_operators(problem, plan, hardware)


class Sums(BlockKernel):
    name = "the kernel for sums over blocks"
    plan_type = SumPlan

    def plans(
        self, problem: BlockProblem, target: Target, *, all_tiles: bool
    ) -> Iterator[SumPlan]:
        if problem.table.only_copies:
            return
        limit = target.options.workspace_limit
        for terms in _SUM_TERMS:
            plan = SumPlan(_architecture(target), False, terms)
            workspace = plan.workspace(problem)  # With no product, it is nothing.
            is_allowed = limit is None or workspace <= limit
            if workspace and is_allowed and is_lean(workspace, 0, problem):
                yield plan

    def device_ms(self, problem: BlockProblem, plan: Any, hardware: Hardware) -> float:
        return costs.of_sums(problem, plan, hardware)


class Products(BlockKernel):
    name = "the grouped product"
    plan_type = ProductPlan

    def plans(
        self, problem: BlockProblem, target: Target, *, all_tiles: bool
    ) -> Iterator[ProductPlan]:
        hardware, table = target.hardware, problem.table
        if table.places:  # Moves multiply no matrices.
            return
        # Tensor cores take 32-bit operands in 64 bits, if that is no slower.
        on_tensor_cores = hardware.rates.float64_tensor >= hardware.rates.float32
        # A GPU that is not known may be 64 times slower in 64 bits.
        on_tensor_cores &= target.knows_hardware or problem.width.itemsize == 8
        # Eight lanes store neighbouring rows, so those should be neighbours in memory.
        is_swapped = table.modes[2][-1] in table.side(2, 1)
        room = hardware.shared_bytes if target.knows_hardware else _LEAST_SHARED_BYTES
        tiles = _PRODUCT_TILES[16 if problem.product_dtype.kind == "c" else 8]
        for *tile, blocks in tiles if all_tiles else tiles[: _USUAL["products"]]:
            rows, columns, down, across = tile
            stage = ProductPlan(
                _architecture(target),
                is_swapped,
                *(rows, columns, down, across),
                stages=1,
                blocks_per_processor=blocks,
                on_tensor_cores=on_tensor_cores,
            )
            size = stage.shared_bytes(problem)
            if blocks := min(blocks, room // (2 * size + _RESERVED_SHARED_BYTES)):
                stages = min(3, (room // blocks - _RESERVED_SHARED_BYTES) // size)
                yield dataclasses.replace(
                    stage, stages=stages, blocks_per_processor=blocks
                )

    def device_ms(self, problem: BlockProblem, plan: Any, hardware: Hardware) -> float:
        return costs.of_products(problem, plan, hardware)


KERNELS = (Operators(), Sums(), Products())


def least_ms(problem: BlockProblem, target: Target) -> float:
    """The estimate of the best kernel."""
    ranked = (_ranked(each, problem, target) for each in KERNELS)
    return min((ms for each in ranked for ms, _ in each), default=math.inf)


@functools.lru_cache(maxsize=32)
def _ranked(
    kernel: BlockKernel, problem: BlockProblem, target: Target, all_tiles: bool = False
) -> Ranked:
    plans = kernel.plans(problem, target, all_tiles=all_tiles)
    ranked = [(kernel.device_ms(problem, p, target.hardware), p) for p in plans]
    return sorted(ranked, key=lambda entry: entry[0])


def _capability(target: Target) -> int:
    return target.hardware.capability if target.knows_hardware else OLDEST_CAPABILITY


def _architecture(target: Target) -> str:
    return f"{'sm' if target.knows_hardware else 'compute'}_{_capability(target)}"
