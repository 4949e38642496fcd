"""Times the circuit's value and gradient beside a simulator on NVIDIA's cuStateVec.

The simulator uses the adjoint method, which undoes each gate and so stores only two
states. It multiplies in full float32, so our side is timed with and without TF32.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutensor
from benchmarks.harness import Options, Report, Suite, agreement, timing
from benchmarks.programs import workloads

_PAULI_Y = np.array([[0, -1j], [1j, 0]])
_WORKSPACE_BYTES = 1 << 26


class Simulator:
    """Holds the costate and then the state, as one vector with an extra qubit."""

    def __init__(self, qubits: int) -> None:
        import cupy
        import cuquantum
        from cuquantum.bindings import custatevec

        self._qubits, self._cupy, self._library = qubits, cupy, custatevec
        self._handle = custatevec.create()
        self._both = cupy.empty((2, 2**qubits), np.complex64)
        self._scratch = cupy.empty(_WORKSPACE_BYTES, np.uint8)
        self._dtype = cuquantum.cudaDataType.CUDA_C_32F
        self._matrix_format = self._dtype, custatevec.MatrixLayout.ROW
        compute = cuquantum.ComputeType.COMPUTE_32F
        self._settings = compute, self._scratch.data.ptr, _WORKSPACE_BYTES

    def value_and_grad(self, angles: Any) -> tuple[Any, Any]:
        gates, generators = _gates_and_generators(angles)
        # On both vectors, Y x K has the expectation 2 Im <costate|K|state>.
        observables = np.kron(_PAULI_Y, generators).astype(np.complex64)
        wall = workloads.brick_wall(self._qubits)
        order = [(layer, qubit) for layer in range(len(angles)) for qubit in wall]

        costate, state = self._both
        self._both.fill(0)
        state[0] = 1
        for layer, qubit in order:
            self._apply(gates[layer, qubit], qubit, state)
        for qubit in workloads.measured_bonds(self._qubits):
            costate += self._apply(workloads.BOND, qubit, state.copy())
        energy = self._cupy.vdot(state, costate).real

        slopes = self._cupy.empty(angles.shape, np.complex128)
        for layer, qubit in reversed(order):
            self._expect(observables[layer, qubit], qubit, slopes[layer, qubit])
            self._apply(gates[layer, qubit].conj().T, qubit, self._both)
        return energy.get(), slopes.get().real / 2

    def _bits(self, qubit: int) -> list[int]:
        """Those of a qubit and the next, from the least significant."""
        return [self._qubits - 2 - qubit, self._qubits - 1 - qubit]

    def _apply(self, gate: Any, qubit: int, vector: Any) -> Any:
        matrix = np.ascontiguousarray(gate, np.complex64)
        is_adjoint, targets, controls = False, (self._bits(qubit), 2), (0, 0, 0)
        self._library.apply_matrix(
            *(self._handle, vector.data.ptr, self._dtype, vector.size.bit_length() - 1),
            *(matrix.ctypes.data, *self._matrix_format, is_adjoint),
            *(*targets, *controls, *self._settings),
        )
        return vector

    def _expect(self, matrices: Any, qubit: int, results: Any) -> None:
        both, bits = self._both, [*self._bits(qubit), self._qubits]
        self._library.compute_expectation_batched(
            *(self._handle, both.data.ptr, self._dtype, self._qubits + 1, 1, both.size),
            results.data.ptr,
            *(matrices.ctypes.data, *self._matrix_format, len(matrices)),
            *(bits, len(bits), *self._settings),
        )


def _gates_and_generators(angles: Any) -> tuple[Any, Any]:
    """A gate's derivative in each of its angles is -i/2 times a generator times it."""
    half = angles[..., None, None] / 2
    rotations = np.cos(half) * np.eye(4) - 1j * np.sin(half) * workloads.GENERATORS
    later, generators = np.eye(4), np.empty_like(rotations)
    for turn in reversed(range(len(workloads.GENERATORS))):
        generators[:, :, turn] = later @ workloads.GENERATORS[turn] @ later.conj().mT
        later = later @ rotations[:, :, turn]
    return later, generators


def _race(size: str, add_row: Callable[..., None], report: Report) -> None:
    qubits, _ = workloads.parameters("circuit", size)
    function, (angles,) = workloads.circuit_grad(
        jnp.einsum, size, jax_cutensor.accelerate
    )
    simulator, on_host = Simulator(qubits), np.asarray(angles)
    expected = simulator.value_and_grad(on_host)
    batches = {"cuStateVec": timing.jax_batch(simulator.value_and_grad, on_host)}
    errors = {}
    for precision in ("default", "highest"):
        with jax.default_matmul_precision(precision):
            compiled = jax.jit(function).lower(angles).compile()
        batches[precision] = timing.jax_batch(compiled, angles)
        errors[precision] = agreement.compare(expected, compiled(angles))
    times = timing.milliseconds(batches)
    add_row(qubits, times["cuStateVec"], times["highest"])
    for precision, (error, is_correct) in errors.items():
        note = (
            f"{qubits} qubits at the {precision} precision take {times[precision]:.2f} "
            f"ms, and are off by {error:.0e}."
        )
        report.check(is_correct, note, is_noted=True)


def _run(cases: dict[str, str], _: Options, report: Report) -> None:
    if jax.default_backend() != "gpu":
        report.skip("cuStateVec needs an NVIDIA GPU.")
        return
    add_row = report.table(
        "qubits | cuStateVec, ms | under `accelerate` in full float32, ms"
    )
    for size in cases.values():
        _race(size, add_row, report)


SUITE = Suite(_run, {"full": {"20": "mid", "24": "gpu"}, "tiny": {"6": "tiny"}})
