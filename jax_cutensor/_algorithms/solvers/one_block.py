"""Our kernels for small matrices: a block of threads for each, in one launch."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.kernels.algorithm import require_compiler
from jax_cutensor._algorithms.plans import RefusedError, UnavailableError
from jax_cutensor._algorithms.protocol import Estimate, Prospect
from jax_cutensor._algorithms.solvers import algorithm
from jax_cutensor._algorithms.solvers.problem import Factorisation, Factors
from jax_cutensor._algorithms.target import Target
from jax_cutensor._cost import LAUNCH_MS
from jax_cutensor._hardware import Hardware

# These are as in cuda/kernels/matrices.cuh.
_TEAM, _MOST_THREADS, _LONGEST_BOND = 16, 512, 128
# The kernels declare up to this much shared memory themselves, and the driver takes
# some.
_DECLARED_BYTES = 14 << 10
# An SM holds this many threads of these kernels, which need many registers.
_RESIDENT_THREADS = 1024


class _Costs(NamedTuple):
    """A block makes some sweeps, each of which has a step for each column.

    Attributes:
      more_sweeps: how many each further column adds, where the values fall steeply.
      latency: the cycles of a step that has next to no entries.
      touches: how often a step reads or writes each entry of the matrix.
    """

    sweeps: float
    more_sweeps: float
    latency: float
    touches: float


_COSTS = {
    "svd": _Costs(9, 0.04, 1100, 5),
    "qr": _Costs(2, 0, 1100, 5),
    "eigh": _Costs(7, 0.4, 900, 4),
}


class Variant(NamedTuple):
    routine: str
    real: str
    is_complex: bool
    team: int = _TEAM

    @classmethod
    def of(cls, problem: Factorisation) -> "Variant":
        real = "double" if problem.width == _dtypes.FLOAT64 else "float"
        return cls(problem.routine, real, _dtypes.is_complex(problem.dtype))

    @property
    def source(self) -> str:
        return f"solve_{self.routine}.cu"


def _threads(problem: Factorisation) -> int:
    """A team for each column of a QR, and for each pair of columns otherwise."""
    teams = problem.columns if problem.routine == "qr" else math.ceil(problem.bond / 2)
    return min(_MOST_THREADS, 32 * math.ceil(teams * _TEAM / 32))


def _shared_bytes(problem: Factorisation) -> int:
    """At least what the shim will ask for."""
    rows, columns = problem.rows, problem.columns
    bond, side = problem.bond, problem.side
    entries = {
        "svd": (2 * (side | 1) + (bond | 1)) * bond,
        "qr": (rows | 1) * (columns + bond) + columns,
        "eigh": 2 * (side + 2) * (side + 1),
    }
    return _DECLARED_BYTES + entries[problem.routine] * problem.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Plan:
    architecture: str

    def __str__(self) -> str:
        return "kernel"

    def arithmetic(self, problem: Factorisation) -> str:
        return problem.width.name

    def workspace(self, problem: Factorisation) -> int:
        return 0

    def image(self, problem: Factorisation) -> bytes:
        try:
            return compiler.image(Variant.of(problem), self.architecture)
        except RuntimeError as error:
            raise UnavailableError(str(error)) from None

    def emit(self, problem: Factorisation, matrices: jax.Array, name: str) -> Factors:
        count, rows, columns = matrices.shape
        bond, dtype = problem.bond, problem.dtype
        second = {
            "svd": jax.ShapeDtypeStruct((count, bond + 1, columns), dtype),
            "qr": jax.ShapeDtypeStruct((count, bond, columns), dtype),
            "eigh": jax.ShapeDtypeStruct((count, bond), problem.width),
        }
        results = (
            jax.ShapeDtypeStruct((count, rows, bond), dtype),
            second[problem.routine],
        )
        vectors, rest = jax.ffi.ffi_call(_shim.SOLVER_CALL_TARGET, results)(
            matrices,
            matrices,  # Each of our calls takes two operands.
            version=np.int64(_shim.PLAIN_FORMAT),
            name=name,
            image=self.image(problem),
            routine=problem.routine,
            type=dtype.name,
            threads=np.uint32(_threads(problem)),
        )
        if problem.routine != "svd":
            return (vectors, rest) if problem.routine == "qr" else (rest, vectors)
        values = rest[:, bond, :bond].real
        return (vectors, values, rest[:, :bond]) if problem.has_vectors else (values,)


class OneBlock(algorithm.Solver):
    name = "the solvers' kernels"
    route = "kernel"
    plan_type = Plan

    def prospect(self, problem: Factorisation, target: Target) -> Prospect | None:
        algorithm.require_known_gpu(target)
        is_held = _shared_bytes(problem) <= target.hardware.shared_bytes
        if problem.bond > _LONGEST_BOND or not is_held:
            raise RefusedError("a matrix does not fit a kernel's shared memory")
        return Prospect()

    def estimate(self, problem: Factorisation, target: Target) -> Estimate:
        ms = (
            LAUNCH_MS
            + _cycles(problem, target.hardware) / target.hardware.cycles_per_ms
        )
        return Estimate(ms, f"a kernel should take {ms:.2g} ms")

    def default_plan(self, problem: Factorisation, target: Target) -> Plan:
        require_compiler(target.hardware.capability, target)
        return Plan(f"sm_{target.hardware.capability}")

    def make_ready(self, plan: Plan, problem: Factorisation, target: Target) -> None:
        if not target.is_imagined:
            plan.image(problem)


def _cycles(problem: Factorisation, hardware: Hardware) -> float:
    costs, threads = _COSTS[problem.routine], _threads(problem)
    blocks = math.ceil(problem.count / hardware.processors)
    at_once = min(
        _RESIDENT_THREADS // threads, hardware.shared_bytes // _shared_bytes(problem)
    )
    # An SM reads 128 bytes of shared memory in a cycle, but may be slower to multiply.
    entries = costs.touches * problem.rows * problem.columns
    is_double = problem.width == _dtypes.FLOAT64
    rate = hardware.rates.float64 if is_double else hardware.rates.float32
    operations = (
        entries * (8 if _dtypes.is_complex(problem.dtype) else 2) + 60 * threads
    )
    work = max(entries * problem.dtype.itemsize / 128, operations / rate)
    step = math.ceil(blocks / at_once) * costs.latency + blocks * work
    return (costs.sweeps + costs.more_sweeps * problem.bond) * problem.bond * step
