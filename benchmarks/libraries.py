"""Programs on other people's libraries, which know nothing of us.

Each returns a function and its arguments, at the size "tiny", "mid" or "gpu", and
applies `wrap` before taking the gradient. The libraries set global flags, so run each
program in a process of its own.
"""

import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Program, Wrap, unchanged

SIZES = ("tiny", "mid", "gpu")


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


def _pennylane_circuit(qubits: int) -> Any:
    """Entangling layers on `default.qubit`, after an embedding of any features."""
    pennylane = import_pennylane()

    def circuit(weights: jax.Array, features: jax.Array | None = None) -> Any:
        if features is not None:
            pennylane.AngleEmbedding(features, wires=range(qubits))
        pennylane.StronglyEntanglingLayers(weights, wires=range(qubits))
        return pennylane.expval(pennylane.Z(0) @ pennylane.Z(qubits // 2))

    device = pennylane.device("default.qubit", wires=qubits)
    return pennylane.QNode(circuit, device, interface="jax", diff_method="backprop")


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


def _import_varipeps() -> Any:
    """Without its compiled SVD, which is for CPUs only and fits one version of JAX."""
    sys.modules["varipeps.utils.extensions._svd_only_u_vt"] = mock.MagicMock()
    with mock.patch("jax.ffi.register_ffi_target"):
        import varipeps
    svd = varipeps.utils.svd
    svd.svd_only_u = lambda matrix, use_qr: tuple(svd.svd_wrapper(matrix, use_qr))[:2]
    svd.svd_only_vt = lambda matrix, use_qr: tuple(svd.svd_wrapper(matrix, use_qr))[1:]
    return varipeps


def varipeps_move(size: str, wrap: Wrap = unchanged) -> Program:
    """One CTMRG move from a random environment, with three SVDs, and its gradient."""
    sizes = {"tiny": (2, 6, float), "mid": (4, 64, float), "gpu": (5, 50, complex)}
    D, chi, dtype = sizes[size]
    jax.config.update("jax_enable_x64", True)
    varipeps, random = _import_varipeps(), np.random.default_rng(0)

    def tensor(*shape: int) -> jax.Array:
        real, imaginary = random.standard_normal((2, *shape))
        x = real + 1j * imaginary if dtype is complex else real
        return jnp.asarray(x / abs(x).max() + 0.05)

    cell = varipeps.peps.PEPS_Unit_Cell.random([[0]], 2, D, chi, dtype, chi, seed=1)
    site = dataclasses.replace(
        cell.get_unique_tensors()[0],
        **{f"C{corner}": tensor(chi, chi) for corner in (1, 2, 3, 4)},
        T1=tensor(chi, D, D, chi),
        T2=tensor(D, D, chi, chi),
        T3=tensor(chi, chi, D, D),
        T4=tensor(chi, D, D, chi),
    )

    def loss(tensors: list[jax.Array], cell: Any) -> Any:
        moved, _ = varipeps.ctmrg.absorption.do_left_absorption(
            tensors, cell, varipeps.varipeps_config, varipeps.varipeps_global_state
        )
        (new,) = moved.get_unique_tensors()
        return sum(jnp.sum(abs(x) ** 4) for x in (new.C1, new.T4, new.C4))

    arguments = [site.tensor], cell.replace_unique_tensors([site])
    return jax.value_and_grad(wrap(loss)), arguments


PROGRAMS: dict[str, Callable[..., Program]] = {
    "tc_vqe": tensorcircuit_vqe,
    "tc_mps": tensorcircuit_mps,
    "pl_vqe": pennylane_vqe,
    "pl_classifier": pennylane_classifier,
    "varipeps_move": varipeps_move,
}
