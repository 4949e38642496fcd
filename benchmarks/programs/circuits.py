"""Circuits with their gradients. Most are on libraries that know nothing of us.

Each returns a function and its arguments at one of the `SIZES`, and applies `wrap`
before taking the gradient. They set global flags, so run each in a process of its own.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs.workloads import Program, Wrap, unchanged

SIZES = ("tiny", "mid", "gpu")
_QUBITS = {"tiny": 6, "mid": 20, "gpu": 23}


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape))


def import_tensorcircuit(dtype: str) -> Any:
    jax.config.update("jax_enable_x64", dtype == "complex128")
    import tensorcircuit

    tensorcircuit.set_backend("jax")
    tensorcircuit.set_dtype(dtype)
    return tensorcircuit


def import_pennylane() -> Any:
    jax.config.update("jax_enable_x64", True)
    # PennyLane 0.45 calls this function, which JAX 0.11 no longer has.
    vars(jax.core).setdefault(
        "is_concrete", lambda x: not isinstance(x, jax.core.Tracer)
    )
    with warnings.catch_warnings(action="ignore"):
        import pennylane

    return pennylane


def tensorcircuit_vqe(size: str, wrap: Wrap = unchanged) -> Program:
    """The transverse-field Ising energy of a layered circuit, and its gradient."""
    qubits, layers = {"tiny": (4, 1), "mid": (20, 3), "gpu": (25, 2)}[size]
    tensorcircuit = import_tensorcircuit("complex64")
    sites, bonds = range(qubits), [(site, site + 1) for site in range(qubits - 1)]

    def energy(angles: jax.Array) -> Any:
        circuit = tensorcircuit.Circuit(qubits)
        for site in sites:
            circuit.h(site)
        for layer in range(layers):
            for bond in bonds:
                circuit.rzz(*bond, theta=angles[2 * layer, bond[0]])
            for site in sites:
                circuit.rx(site, theta=angles[2 * layer + 1, site])
        coupling = sum(circuit.expectation_ps(z=list(bond)) for bond in bonds)
        field = sum(circuit.expectation_ps(x=[site]) for site in sites)
        return jnp.real(coupling - field)

    return jax.value_and_grad(wrap(energy)), (normal(2 * layers, qubits),)


def tensorcircuit_mps(size: str, wrap: Wrap = unchanged) -> Program:
    """A correlation after a circuit on a truncated MPS, and its gradient."""
    qubits, layers, bond = {"tiny": (4, 2, 2), "mid": (20, 4, 16), "gpu": (40, 5, 32)}[
        size
    ]
    tensorcircuit = import_tensorcircuit("complex128")

    swap = np.eye(4)[[0, 2, 1, 3]]

    def correlation(angles: jax.Array) -> Any:
        circuit = tensorcircuit.MPSCircuit(qubits, split={"max_singular_values": bond})
        for layer in range(layers):
            for site in range(qubits):
                circuit.ry(site, theta=angles[2 * layer, site])
            for site in range(qubits - 1)[:: (-1) ** layer]:
                angle = angles[2 * layer + 1, site]
                circuit.exp1(site, site + 1, theta=angle, unitary=swap)
        return jnp.real(circuit.expectation_ps(z=[qubits // 2 - 1, qubits // 2]))

    return jax.value_and_grad(wrap(correlation)), (normal(2 * layers, qubits),)


def _qnode(pennylane: Any, circuit: Callable[..., Any], qubits: int) -> Any:
    device = pennylane.device("default.qubit", wires=qubits)
    return pennylane.QNode(circuit, device, interface="jax", diff_method="backprop")


def _pennylane_circuit(qubits: int) -> Any:
    """Entangling layers on `default.qubit`, after an embedding of any features."""
    pennylane = import_pennylane()

    def circuit(weights: jax.Array, features: jax.Array | None = None) -> Any:
        if features is not None:
            pennylane.AngleEmbedding(features, wires=range(qubits))
        pennylane.StronglyEntanglingLayers(weights, wires=range(qubits))
        return pennylane.expval(pennylane.Z(0) @ pennylane.Z(qubits // 2))

    return _qnode(pennylane, circuit, qubits)


def pennylane_vqe(size: str, wrap: Wrap = unchanged) -> Program:
    """A correlation after one entangling layer, and its gradient, in complex128."""
    qubits = {"tiny": 4, "mid": 20, "gpu": 23}[size]
    circuit = _pennylane_circuit(qubits)
    return jax.value_and_grad(wrap(circuit)), (normal(1, qubits, 3),)


def pennylane_classifier(size: str, wrap: Wrap = unchanged) -> Program:
    """A classifier's loss over a batch of samples, and its gradient, in complex128."""
    sizes = {"tiny": (3, 1, 3), "mid": (12, 2, 256), "gpu": (14, 2, 512)}
    qubits, layers, samples = sizes[size]
    circuit = _pennylane_circuit(qubits)

    def loss(weights: jax.Array, features: jax.Array) -> jax.Array:
        return jnp.mean((circuit(weights, features) - 1) ** 2)

    arguments = normal(layers, qubits, 3), normal(samples, qubits)
    return jax.value_and_grad(wrap(loss)), arguments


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


def given_gates(size: str, wrap: Wrap = unchanged, *, are_unitary: bool) -> Program:
    """Two layers of two-qubit gates that are arguments, and so must be checked."""
    qubits = _QUBITS[size]
    jax.config.update("jax_enable_x64", False)
    sites = 2 * [*range(0, qubits - 1, 2), *range(1, qubits - 1, 2)]
    real, imaginary = np.asarray(normal(2, len(sites), 4, 4)) / 8**0.5
    generic = real + 1j * imaginary

    def probability(gates: jax.Array) -> Any:
        psi = jnp.full(2**qubits, 2 ** (-qubits / 2), jnp.complex64)
        for site, gate in zip(sites, gates, strict=True):
            psi = jnp.einsum("st,atb->asb", gate, psi.reshape(2**site, 4, -1))
        return jnp.sum(abs(psi.reshape(2, -1)[0]) ** 2)

    gates = np.linalg.qr(generic)[0] if are_unitary else generic
    return jax.value_and_grad(wrap(probability)), (jnp.asarray(gates),)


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
    "tc_vqe": tensorcircuit_vqe,
    "tc_mps": tensorcircuit_mps,
    "pl_vqe": pennylane_vqe,
    "pl_classifier": pennylane_classifier,
    "qaoa": qaoa,
    "given_unitary": functools.partial(given_gates, are_unitary=True),
    "given_generic": functools.partial(given_gates, are_unitary=False),
    "pl_chemistry": chemistry,
    "tc_scan": scanned_layers,
    "tc_noisy": noisy,
}
