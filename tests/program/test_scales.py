"""`accelerate` where results are tiny or huge, or where operators cancel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import accelerate
from tests.helpers import merged_away, random, widen
from tests.random_programs.extremes import check as check_extreme_program

pytestmark = [pytest.mark.any_jax, pytest.mark.usefixtures("free_checks")]

QUBITS = 19
EYE = np.eye(2, dtype="float32")
REST = random((2 ** (QUBITS - 1),)) / np.linalg.norm(random((2 ** (QUBITS - 1),)))
PSI = np.kron([0.6, 0.8], REST).astype("float32")
V, W = np.linalg.qr(random((2, 2)))[0]


def gate(matrix, psi, qubit):
    moved = jnp.einsum("st,atb->asb", matrix, psi.reshape(2**qubit, 2, -1))
    return moved.ravel()


def circuit(qubits, gates, psi):
    for matrix, qubit in zip(gates, qubits, strict=True):
        psi = gate(matrix, psi, qubit)
    return psi


def merged(function, *arguments):
    assert merged_away(accelerate(function), *arguments)
    return jax.jit(accelerate(function))(*arguments)


def gradients(loss, *arguments):
    """In both orders of the transformations."""
    numbers = tuple(range(len(arguments)))
    inside = jax.grad(accelerate(loss), numbers)
    outside = accelerate(jax.grad(loss, numbers))
    return [jax.jit(each)(*arguments) for each in (inside, outside)]


def assert_near(actual, expected, tolerance=1e-5):
    """Relative to the largest entry, however small that is."""
    atol = tolerance * float(np.max(abs(expected)))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def test_a_state_in_the_sector_that_a_long_chain_amplifies_least():
    psi = np.kron([0, 1], REST).astype("float32")
    gates = np.stack([np.diag([10, 1]).astype("float32")] * 60)
    assert_near(merged(functools.partial(circuit, [0] * 60), gates, psi), psi)


@pytest.mark.parametrize("size", [1e-4, 1e-5])
def test_the_small_norm_of_a_projected_state(size):
    def norm(projector, psi):
        return jnp.sqrt(jnp.vdot(gate(projector, psi, 0), gate(projector, psi, 0)))

    arguments = np.outer(W, W).astype("f"), np.kron(V + size * W, REST).astype("f")
    assert_near(jax.jit(accelerate(norm))(*arguments), size, 1e-2)
    for _, slope in gradients(norm, *arguments):
        assert_near(slope, np.kron(W, REST), 5e-2)


def probabilities(gates, psi):
    return jnp.stack([jnp.vdot(psi, gate(x, psi, 0)) for x in gates])


def test_a_small_probability_beside_a_large_one():
    projectors = np.array([[[1, -1], [-1, 1]], [[1, 1], [1, 1]]], "f") / 2
    psi = np.kron(np.array([1 + 1e-4, 1 - 1e-4]) / 2**0.5, REST).astype("f")
    small, large = merged(probabilities, projectors, psi)
    assert_near(small, 1e-8, 1e-2)
    assert_near(large, 1.0, 1e-4)


def test_a_small_probability_in_another_basis():
    def probability(gates, psi):
        return jnp.vdot(psi, circuit((0, 0, 0), gates, psi))

    hadamard = np.array([[1, 1], [1, -1]]) / 2**0.5
    gates = np.array([hadamard, np.diag([0, 1]), hadamard], "f")
    psi = np.kron(np.array([1 + 1e-3, 1 - 1e-3]) / 2**0.5, REST).astype("f")
    assert_near(jax.jit(accelerate(probability))(gates, psi), 1e-6, 2e-3)


@pytest.mark.parametrize(("state", "operator"), [(1e25, 1e-30), (1e-25, 1e30)])
def test_observables_whose_density_matrix_is_out_of_range(state, operator):
    gates = operator * np.array([EYE, np.diag([1, -1])], "f")
    expected = operator * state**2 * np.array([1, 0.6**2 - 0.8**2])
    assert_near(merged(probabilities, gates, state * PSI), expected, 1e-4)


@pytest.mark.parametrize(
    ("ups", "down", "count", "dtype"),
    [((10, 8), 0.1, 40, "f4"), ((1e100,), 1e-100, 4, "f8")],
)
def test_factors_that_cancel_between_qubits(ups, down, count, dtype):
    run = functools.partial(circuit, (0, QUBITS - 1) * count)
    gates = np.array([[up * np.eye(2), down * np.eye(2)] * count for up in ups], dtype)
    results = merged(jax.vmap(run, (0, None)), gates, PSI.astype(dtype))
    for up, result in zip(ups, results, strict=True):
        assert_near(result, (up * down) ** count * PSI)


def test_factors_that_cancel_between_passes():
    """Each pass takes all the gates of a few qubits, and so all that grow."""
    qubits = [qubit for low in range(8) for qubit in (low, QUBITS - 1 - low)]
    gates = np.array([1e30 * EYE, 1e-30 * EYE] * 8)
    assert_near(merged(functools.partial(circuit, qubits), gates, PSI), PSI)


@pytest.mark.parametrize("qubits", [(0, 1, 2, 3), range(12)], ids=["one_pass", "two"])
@pytest.mark.parametrize("sign", [1, -1])
def test_factors_that_cancel_with_the_state(qubits, sign):
    factor, start, end = 10.0 ** (sign * np.array([48 / len(qubits), -24, 24]))
    run = functools.partial(circuit, qubits)
    arguments = np.array([factor * EYE] * len(qubits), "f"), (start * PSI).astype("f")
    assert_near(merged(run, *arguments), end * PSI)

    def loss(gates, psi):
        return jnp.sum(run(gates, psi) * (PSI / np.float32(end)))

    slope = np.outer([0.6, 0.8], [0.6, 0.8]) / factor
    for by_gates, by_state in gradients(loss, *arguments):
        assert_near(by_gates[0], slope, 1e-4)
        assert_near(by_state, PSI / start)


def test_a_wide_gauge_and_its_inverse():
    gauge = np.diag([1e10, 1e-10])
    gates = np.array([gauge, np.linalg.inv(gauge)] * 8, "f")
    qubits = [qubit for qubit in (0, 1, 2, 0, 0, 0, 3, 4) for _ in range(2)]
    assert_near(merged(functools.partial(circuit, qubits), gates, PSI), PSI)


def test_powers_of_an_operator_that_is_far_from_normal():
    basis = np.array([V, W]).T @ np.diag([1, 1e-2]) @ np.array([[1, 1], [1, -1]])
    matrix = (basis @ np.diag([1, -1]) @ np.linalg.inv(basis)).astype("f")
    run, gates = functools.partial(circuit, [0] * 8), np.array([matrix] * 8)
    power = np.linalg.matrix_power(matrix.astype("f8"), 8)
    expected = (power @ PSI.reshape(2, -1)).ravel()
    plain = np.max(abs(jax.jit(run)(gates, PSI) - expected))
    assert np.max(abs(merged(run, gates, PSI) - expected)) < 8 * plain


def traced_or_constant(run, gates, *others):
    """A program's result, with its operators as arguments and as constants."""
    return [
        merged(run, gates, *others),
        jax.jit(accelerate(functools.partial(run, gates)))(*others),
    ]


def test_a_state_that_meets_only_the_least_entry_of_a_product():
    psi = np.kron([0, 1], REST).astype("f")
    gates = np.array([np.diag([1e4, 1])] * 16, "f")
    for result in traced_or_constant(functools.partial(circuit, [0] * 16), gates, psi):
        assert_near(result, psi)


def test_a_product_that_nearly_annihilates_the_state_between_two_gauges():
    def run(gates, first, last, psi):
        psi = lax.optimization_barrier(gate(first, psi, 0))
        psi = circuit([1, 1, 0, 0, 2, 2], gates, psi)
        return gate(last, lax.optimization_barrier(psi), 0)

    g, h = (
        np.array([V, W]).T @ np.diag([1, 1e-3]) @ x for x in ([V, W], [V + W, V - W])
    )
    gates = np.array([EYE, EYE, np.linalg.inv(g), h, EYE, EYE], "f")
    others = g.astype("f"), np.linalg.inv(h).astype("f"), PSI
    exact = jax.jit(run)(*map(widen, (gates, *others)))
    plain = np.max(abs(jax.jit(run)(gates, *others) - exact))
    for result in traced_or_constant(run, gates, *others):
        assert np.max(abs(result - exact)) < 8 * plain


def test_a_state_times_its_cotangent_may_be_out_of_range():
    def loss(gates, psi):
        return jnp.sum(circuit(range(6), gates, psi) * (1e-20 * PSI))

    arguments = np.array([1e5 * EYE] * 6), 1e-30 * PSI
    assert merged_away(accelerate(loss), *arguments)
    for by_gates, _ in gradients(loss, *arguments):
        assert_near(by_gates[0], 1e-25 * np.outer([0.6, 0.8], [0.6, 0.8]), 1e-4)


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize(("factor", "state"), [(1e-20, 1e30), (1e20, 1e-30)])
def test_the_factor_of_a_sum(factor, state, is_traced):
    def total(c, matrix, x, alpha):
        return c + (alpha if is_traced else factor) * (matrix @ x)

    ones = np.ones((4, 8192), "f")
    arguments = 0 * ones, factor * ones[:, :4], state * ones, np.float32(factor)
    expected = 4 * factor**2 * state * ones
    assert_near(jax.jit(accelerate(total))(*arguments), expected)
    weights = state * ones
    for slopes in gradients(lambda *a: jnp.vdot(total(*a), weights), *arguments):
        assert_near(slopes[2], expected)


@pytest.mark.parametrize("seed", [3, 4])
def test_random_programs(seed):
    assert check_extreme_program(seed) > 0
