"""Circuits of the kinds that tutorials teach, each with its value and gradient.

They have the sizes of `libraries.py`, and set global flags as those programs do.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.libraries import import_pennylane, import_tensorcircuit, normal
from benchmarks.workloads import Program, Wrap, unchanged

_QUBITS = {"tiny": 6, "mid": 20, "gpu": 23}


def _edges(qubits: int) -> list[tuple[int, ...]]:
    """A ring with chords, so that each qubit has three neighbours."""
    chords = np.random.default_rng(0).permutation(qubits)[: qubits // 2 * 2]
    ring = itertools.pairwise([*range(qubits), 0])
    return [*ring, *map(tuple, chords.reshape(-1, 2).tolist())]


def qaoa(size: str, wrap: Wrap = unchanged) -> Program:
    """Two rounds of QAOA for a cut, in plain JAX. Its phases are broadcast products."""
    qubits, edges = _QUBITS[size], _edges(_QUBITS[size])
    jax.config.update("jax_enable_x64", False)
    spins = [
        np.array([1, -1], np.float32).reshape(2, *[1] * (qubits - site - 1))
        for site in range(qubits)
    ]

    def cut(angles: jax.Array) -> Any:
        psi = jnp.full((2,) * qubits, 2 ** (-qubits / 2), jnp.complex64)
        for gamma, beta in angles:
            for i, j in edges:
                psi = psi * jnp.exp(-1j * gamma * (spins[i] * spins[j]))
            mixer = jnp.cos(beta) * np.eye(2) - 1j * jnp.sin(beta) * np.eye(2)[::-1]
            for site in range(qubits):
                psi = jnp.moveaxis(jnp.tensordot(mixer, psi, (1, site)), 0, site)
        probabilities = abs(psi) ** 2
        return sum(jnp.sum(probabilities * (spins[i] * spins[j])) for i, j in edges)

    return jax.value_and_grad(wrap(cut)), (0.3 * normal(2, 2),)


def _qnode(pennylane: Any, circuit: Callable[..., Any], qubits: int) -> Any:
    device = pennylane.device("default.qubit", wires=qubits)
    return pennylane.QNode(circuit, device, interface="jax", diff_method="backprop")


def chemistry(size: str, wrap: Wrap = unchanged) -> Program:
    """Excitations of a Hartree-Fock state on PennyLane, and a sum of Pauli strings."""
    qubits, qml = _QUBITS[size], import_pennylane()
    singles = [(site, site + 2) for site in range(qubits - 2)]
    doubles = [range(site, site + 4) for site in range(0, qubits - 3, 2)]
    terms = [qml.Z(site) for site in range(qubits)]
    for i, j in singles[::2]:
        terms += [pauli(i) @ qml.Z(i + 1) @ pauli(j) for pauli in (qml.X, qml.Y)]
    hamiltonian = qml.Hamiltonian(np.cos(np.arange(len(terms))), terms)

    def energy(angles: jax.Array) -> Any:
        qml.BasisState(np.arange(qubits) % 4 < 2, wires=range(qubits))
        for number, wires in enumerate([*doubles, *singles]):
            gate = qml.SingleExcitation if len(wires) == 2 else qml.DoubleExcitation
            gate(angles[number], wires=wires)
        return qml.expval(hamiltonian)

    angles = normal(len(singles) + len(doubles))
    return jax.value_and_grad(wrap(_qnode(qml, energy, qubits))), (angles,)


def scanned_layers(size: str, wrap: Wrap = unchanged) -> Program:
    """Layers of rotations and CNOTs on tensorcircuit, under `scan`."""
    qubits, tensorcircuit = _QUBITS[size], import_tensorcircuit("complex64")

    def layer(psi: jax.Array, angles: jax.Array) -> tuple[Any, None]:
        circuit = tensorcircuit.Circuit(qubits, inputs=psi)
        for site in range(qubits):
            circuit.ry(site, theta=angles[0, site])
            circuit.rz(site, theta=angles[1, site])
        for site in range(qubits - 1):
            circuit.cnot(site, site + 1)
        return circuit.state(), None

    def magnetisation(angles: jax.Array) -> Any:
        psi, _ = jax.lax.scan(layer, tensorcircuit.Circuit(qubits).state(), angles)
        circuit = tensorcircuit.Circuit(qubits, inputs=psi)
        return sum(circuit.expectation_ps(z=[site]) for site in range(qubits)).real

    return jax.value_and_grad(wrap(magnetisation)), (0.2 * normal(4, 2, qubits),)


def noisy(size: str, wrap: Wrap = unchanged) -> Program:
    """A correlation after layers with depolarising noise, on a density matrix."""
    qubits, tensorcircuit = _QUBITS[size] // 2, import_tensorcircuit("complex64")

    def correlation(angles: jax.Array) -> Any:
        circuit = tensorcircuit.DMCircuit(qubits)
        for site in range(qubits):
            circuit.h(site)
        for layer in range(2):
            for site in range(qubits - 1):
                circuit.rzz(site, site + 1, theta=angles[2 * layer, site])
                circuit.depolarizing(site, px=0.01, py=0.01, pz=0.01)
            for site in range(qubits):
                circuit.rx(site, theta=angles[2 * layer + 1, site])
        return jnp.real(circuit.expectation_ps(z=[0, 1]))

    return jax.value_and_grad(wrap(correlation)), (normal(4, qubits),)


PROGRAMS: dict[str, Callable[..., Program]] = {
    "qaoa": qaoa,
    "pl_chemistry": chemistry,
    "tc_scan": scanned_layers,
    "tc_noisy": noisy,
}
