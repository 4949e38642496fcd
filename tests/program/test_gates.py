"""Gates that are written without dots, measurements, and the building of many gates."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import _cost, accelerate, accelerating
from tests.helpers import (
    PAIR,
    abstract,
    assert_close,
    equations,
    merged_away,
    primitives,
    random,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("free_checks")

# Four qubits, and enough other entries that merging pays.
SHAPE = 2, 2, 2, 2**8, 2, 8
QUBITS = 0, 1, 2, 4
HADAMARD = np.array([[1, 1], [1, -1]]) / 2**0.5
SIGNS = np.array([1.0, -1.0])


@pytest.fixture(autouse=True)
def _quick_launches(monkeypatch):
    """Lets each state stand for one of 16 times its size."""
    monkeypatch.setattr(_cost, "LAUNCH_MS", _cost.LAUNCH_MS / 16)


def turn(gate, psi, axis):
    return jnp.moveaxis(jnp.tensordot(gate, psi, (1, axis)), 0, axis)


def along(values, axis):
    return values.reshape(-1, *[1] * (len(SHAPE) - axis - 1))


def excitation(x, t):
    c, s = jnp.cos(t), jnp.sin(t)
    a, b = x[0, 1], x[1, 0]
    return x.at[0, 1].set(c * a - s * b).at[1, 0].set(s * a + c * b)


GATES = {
    "CNOT by a roll": lambda x, _: jnp.stack([x[:, 0], jnp.roll(x[:, 1], 1, 3)], 1),
    "CNOT by an update": lambda x, _: x.at[1].set(x[1, :, ::-1]),
    "Toffoli": lambda x, _: x.at[1, 1].set(jnp.flip(x[1, 1], 0)),
    "CZ": lambda x, _: x.at[:, 1, 1].multiply(-1),
    "an excitation": excitation,
    "a concatenation": lambda x, t: jnp.concatenate([t * x[1:], -x[:1]]),
    "a gather": lambda x, _: x[..., np.array([3, 0, 1, 2, 7, 6, 5, 4])],
    "a mask": lambda x, _: jnp.where(along(SIGNS > 0, 1), x, jnp.flip(x, 4)),
    "a Hadamard": lambda x, _: jnp.stack([x[0] + x[1], x[0] - x[1]]) / jnp.sqrt(2),
    "a Pauli rotation": lambda x, t: t * x - 1j * jnp.flip(x, (0, 4)),
    "a partial swap": lambda x, t: x + 0.3j * t * jnp.swapaxes(x, 1, 4),
    "a controlled dot": lambda x, t: x.at[1].set(turn(t * HADAMARD, x[1], 1)),
    "phases": lambda x, t: x * jnp.exp(1j * t * along(SIGNS, 1) * along(SIGNS, 4)),
    "a batch of angles": lambda x, t: jnp.stack(
        [x[1] * jnp.exp(1j * t * np.arange(8)), x[0]]
    ),
    "a dynamic update": lambda x, t: lax.dynamic_update_slice_in_dim(
        x, t * x[1:], 1, 0
    ),
}
OTHERS = {
    "a shift": lambda x, t: jnp.flip(x, 0) + t,
    "a set value": lambda x, _: x.at[0, 1].set(1),
    "a conjugated half": lambda x, _: jnp.stack([x[0], x[1].conj()]),
    "a product of halves": lambda x, _: jnp.stack([x[0], x[0] * x[1]]),
    "a traced index": lambda x, t: x.at[(t > 0).astype(int)].multiply(2),
    "an index out of bounds": lambda x, _: x.at[np.array([1, 2])].multiply(2),
    "a steep difference": lambda x, _: jnp.stack([(x[0] - x[1]) * 1e3 + x[0], x[1]]),
    "a traced difference": lambda x, t: jnp.stack([(x[0] - x[1]) / t, x[1]]),
    "a roll of the long axis": lambda x, _: jnp.roll(x, 1, 3),
}


def layer(matrix, psi, axes=QUBITS):
    for axis in axes:
        psi = turn(matrix if axis < 5 else np.linalg.qr(np.tri(8))[0], psi, axis)
    return psi


def between_dots(gate):
    """The last dots act on every axis that the gate moves, so that it may merge."""
    axes = (1, 5) if gate is GATES["a gather"] else QUBITS

    def circuit(psi, matrix, angle):
        for _ in range(3):
            psi = gate(turn(matrix, psi, 0), angle)
        return layer(matrix, psi, axes)

    return circuit


def arguments(dtype="complex128"):
    unitary = np.linalg.qr(random((2, 2), dtype, seed=1))[0]
    return random(SHAPE, dtype), unitary, np.finfo(dtype).dtype.type(0.7)


def large(function, *arrays):
    """The primitives that touch a large array, but for views that cost nothing."""
    return collections.Counter(
        each.primitive.name
        for each in equations(function, *arrays, usual=True)
        if any(x.aval.size >= 2**12 for x in each.invars)
        and each.primitive.name not in ("reshape", "jit", "cond", "remat2")
    )


def assert_same(function, *arrays, has_updates=True):
    """JAX 0.11 on a CPU miscompiles some updates, so their reference is not jitted."""
    ours, theirs = map(with_gradients, (accelerate(function), function))
    theirs = theirs if has_updates else jax.jit(theirs)
    assert_close(jax.jit(ours)(*arrays), theirs(*arrays), 1e-12)


@pytest.mark.parametrize("name", GATES)
def test_a_chain_continues_through_a_gate(name):
    circuit = between_dots(GATES[name])
    found = large(accelerate(circuit), *arguments())
    assert found.keys() <= {PAIR, "mul"}
    assert found.total() <= 2


@pytest.mark.mostly_any_jax
@pytest.mark.parametrize("name", GATES)
def test_a_merged_gate_s_values_and_gradients(name):
    assert_same(between_dots(GATES[name]), *arguments())


@pytest.mark.parametrize("name", OTHERS)
def test_a_map_that_is_no_small_operator_stays_as_written(name):
    circuit = between_dots(OTHERS[name])
    assert large(accelerate(circuit), *arguments())[PAIR] == 4
    assert_same(circuit, *arguments())


@pytest.mark.parametrize(
    "drop",
    [
        lambda x, _: jnp.where(along(SIGNS > 0, 2), x, 0),
        lambda x, _: x.at[:, :, 1].set(x[:, :, 0]),
    ],
)
def test_nans_that_the_program_drops_stay_dropped(drop):
    psi, *rest = arguments()
    psi[:, :, 1] = np.nan
    assert np.isfinite(jax.jit(accelerate(between_dots(drop)))(psi, *rest)).all()


def assert_same_entries_are_finite(function, *arrays):
    ours, theirs = jax.jit(accelerate(function))(*arrays), function(*arrays)
    is_finite = np.isfinite(theirs)
    assert is_finite.any()
    assert not is_finite.all()
    np.testing.assert_array_equal(np.isfinite(ours), is_finite)
    assert_close(ours[is_finite], theirs[is_finite], 1e-12)


def cnot(x, control, target):
    zero, one = jnp.unstack(x, axis=control)
    return jnp.stack([zero, jnp.roll(one, 1, target - (target > control))], control)


def ladder(x):
    for control, target in 2 * [*itertools.pairwise(QUBITS)]:
        x = cnot(x, control, target)
    return x


def spoilt(value=np.nan):
    psi = random(SHAPE, "complex128")
    psi[1, 0, 1, 5, 0, 3] = value
    return psi


@pytest.mark.any_jax
@pytest.mark.covering
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", GATES)
def test_a_gate_spreads_a_nan_no_further_than_as_written(name, value):
    def circuit(psi, matrix, angle):
        for _ in range(3):
            psi = GATES[name](turn(matrix, psi, 2), angle)
        return psi

    assert_same_entries_are_finite(circuit, spoilt(value), *arguments()[1:])


@pytest.mark.halved
@pytest.mark.any_jax
@pytest.mark.parametrize("seed", range(16))
def test_a_random_circuit_spreads_a_nan_no_further_than_as_written(seed):
    def circuit(psi, matrix):
        rng = np.random.default_rng(seed)
        for _ in range(10):
            a, b = rng.choice(QUBITS, 2, replace=False).tolist()
            psi = turn(matrix, psi, a) if rng.random() < 0.35 else cnot(psi, a, b)
        return psi

    assert_same_entries_are_finite(circuit, spoilt(), arguments()[1])


def rotation(t):
    return jnp.array([[jnp.cos(t), -jnp.sin(t)], [jnp.sin(t), jnp.cos(t)]])


def phase(t):
    return jnp.diag(jnp.stack([1, jnp.exp(1j * t)]))


def on_axes(gate, x, axes):
    return jnp.moveaxis(gate(jnp.moveaxis(x, axes, (0, 1))), (0, 1), axes)


# Each takes a state, two angles and two axes.
TURNS = [
    lambda x, t, axes: turn(rotation(t[0]), x, axes[0]),
    lambda x, t, axes: turn(phase(t[0]) @ rotation(t[1]), x, axes[0]),
    lambda x, t, axes: on_axes(lambda x: x.at[1].multiply(jnp.exp(1j * t[0])), x, axes),
    lambda x, t, axes: on_axes(lambda x: excitation(x, t[0]), x, axes),
    lambda x, t, axes: x * jnp.exp(1j * along(t, axes[0])),
    lambda x, t, axes: cnot(x, *axes),
    lambda x, t, axes: cnot(x, *axes),
    lambda x, t, axes: jnp.flip(x, axes[0]),
]


@pytest.mark.halved
@pytest.mark.any_jax
@pytest.mark.parametrize("seed", range(8))
def test_a_nan_angle_spreads_no_further_than_as_written(seed):
    def circuit(psi, angles):
        rng = np.random.default_rng(seed)
        psi = layer(HADAMARD, psi if seed % 2 else jnp.ones(SHAPE, complex))
        kinds = rng.choice(len(TURNS), 4)
        for t in angles:
            axes = rng.choice(QUBITS, 2, replace=False).tolist()
            psi = TURNS[rng.choice(kinds)](psi, t, axes)
        return cnot(psi, 0, 1)

    ours, theirs = jax.jit(accelerate(circuit)), circuit
    for place in np.ndindex(6, 2):
        angles = random((6, 2))
        angles[place] = np.nan
        found, expected = (f(arguments()[0], angles) for f in (ours, theirs))
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(found), is_finite)
        assert_close(*(np.where(is_finite, x, 0) for x in (found, expected)), 1e-12)


# Each builds an operator whose second row alone is spoilt by its last angle.
SPOILT_ROWS = {
    "a product": lambda t: np.array([[1, 0], [0, 1]]) * phase(t[1]),
    "an einsum": lambda t: jnp.einsum(
        "i,ij->ij", jnp.exp(1j * t), np.eye(2, dtype=int)
    ),
    "a part": lambda t: (lambda z: jnp.diag(jnp.exp(1j * jnp.stack([z.real, z.imag]))))(
        lax.complex(*t)
    ),
    "an overflow": lambda t: jnp.diag(jnp.exp(1j * (t[0] * jnp.array([1, 1e300])))),
}


@pytest.mark.any_jax
@pytest.mark.parametrize("name", SPOILT_ROWS)
def test_a_spoilt_row_of_one_operator_stays_apart_though_the_gates_merge(name):
    def circuit(angles):
        return ladder(turn(SPOILT_ROWS[name](angles), jnp.ones(SHAPE, complex), 1))

    angles = np.array([1e10, 0 if name == "an overflow" else np.nan])
    assert merged_away(accelerate(circuit), angles) == 6
    assert_same_entries_are_finite(circuit, angles)


def test_a_batch_of_rotations_needs_no_branch():
    def circuit(angles):
        psi = jnp.ones(SHAPE, complex)
        return ladder(turn(rotation(angles[0]) @ rotation(angles[1] / 2), psi, 1))

    batched, angles = jax.vmap(circuit), random((3, 2))
    assert "cond" not in primitives(accelerate(batched), angles)
    angles[1, 1] = np.nan
    assert_same_entries_are_finite(batched, angles)


@pytest.mark.any_jax
def test_gates_whose_angles_may_spoil_some_rows_still_merge():
    def circuit(angles):
        psi = layer(HADAMARD, jnp.ones(SHAPE, complex))
        for t, axes in zip(angles, itertools.combinations(QUBITS, 2), strict=True):
            psi = on_axes(functools.partial(excitation, t=t), psi, axes)
        return psi

    angles = random((6,))
    assert large(accelerate(circuit), angles)[PAIR] <= 2
    assert_same(circuit, angles)
    angles[5] = np.nan
    assert_same_entries_are_finite(circuit, angles)


def test_entries_that_a_gate_sets_to_zero_get_no_nan():
    def circuit(psi, matrix):
        x = ladder(layer(matrix, psi))
        return jnp.stack([x[0] + x[1], jnp.zeros(SHAPE[1:], x.dtype)])

    assert_same_entries_are_finite(circuit, spoilt(), arguments()[1])


def test_an_observable_spreads_no_nan_along_an_axis_that_it_keeps():
    def overlaps(phi, psi):
        moved = cnot(psi, 0, 1), cnot(psi, 2, 1), jnp.flip(psi, 1)
        return jnp.stack([jnp.einsum("abcdef,abcdef->b", phi, x) for x in moved])

    assert_same_entries_are_finite(overlaps, arguments()[0], spoilt())


@pytest.mark.parametrize("place", range(3))
def test_a_layer_of_dots_anywhere_lets_the_gates_on_a_carried_state_merge(place):
    def circuit(psi, matrix):
        steps = [ladder, ladder]
        steps.insert(place, lambda x: layer(matrix, x))

        def trip(x, _):
            return functools.reduce(lambda x, step: step(x), steps, x), None

        return lax.scan(trip, psi, length=2)[0]

    arrays = spoilt(), arguments()[1]
    assert large(accelerate(circuit), *arrays).keys() <= {PAIR, "mul", "scan"}
    assert_same_entries_are_finite(circuit, *arrays)


FIRST_STATES = {
    "an update": lambda x: jnp.zeros(SHAPE, complex).at[1, 0, 1, 5, 0, 3].set(x),
    "a NumPy array": lambda x: jnp.asarray(spoilt(x)),
    "a JAX array": lambda x: jax.ensure_compile_time_eval()(jnp.asarray)(spoilt(x)),
    "an earlier chain": lambda x: turn(HADAMARD, spoilt(x), 0),
}


@pytest.mark.parametrize("name", FIRST_STATES)
def test_gates_alone_merge_on_a_state_that_is_made_of_finite_constants(name):
    def circuit(value):
        psi = FIRST_STATES[name](value)
        return jnp.stack([psi, ladder(psi)])

    finite = functools.partial(circuit, 1.0)
    assert merged_away(accelerate(finite)) == 5
    assert_close(jax.jit(accelerate(finite))(), finite(), 1e-12)
    assert_same_entries_are_finite(functools.partial(circuit, np.nan))


def test_a_part_of_a_first_state_may_be_divided_by_zero():
    def circuit():
        half = jnp.ones(SHAPE[1:], complex)
        return ladder(jnp.stack([half / 0.0, half], 1))

    assert_same_entries_are_finite(circuit)


def test_a_traced_entry_of_a_first_state_may_be_a_nan():
    first = FIRST_STATES["an update"]
    assert_same_entries_are_finite(lambda value: ladder(first(value)), np.nan)


def test_real_data_that_are_only_moved_keep_their_infinities():
    def shuffle(x):
        for axis in 3 * QUBITS:
            x = jnp.roll(x, 1, axis)
            x = x.at[1].add(x[0] / 4) if axis == 0 else x
        return x

    x = np.where(random(SHAPE) > 1, -np.inf, 1)
    np.testing.assert_array_equal(jax.jit(accelerate(shuffle))(x), shuffle(x))


def test_gates_without_dots_are_not_rounded_to_tf32():
    def circuit(angle):
        psi = jnp.asarray(random(SHAPE, "complex64"))
        for gate in 3 * [GATES["CNOT by a roll"], excitation]:
            psi = gate(psi, angle)
        return psi

    angle = np.float32(0.7)
    with jax.default_matmul_precision("default"):
        found = equations(accelerate(circuit), angle)
        pairs = [each for each in found if each.primitive.name == PAIR]
        assert [pair.params["precision"] for pair in pairs] == ["highest"]
        assert_close(jax.jit(accelerate(circuit))(angle), circuit(angle), 2e-6)


def test_a_run_of_diagonals_on_every_qubit_is_a_few_fused_products():
    def phases(psi, angles):
        spins = [SIGNS.reshape(2, *[1] * site) for site in range(psi.ndim)]
        for site, angle in enumerate(angles):
            pair = spins[site % psi.ndim] * spins[(site + 1) % psi.ndim]
            psi = psi * jnp.exp(1j * angle * pair)
        return psi

    found = large(accelerate(phases), abstract((2,) * 22, "complex128"), np.ones(44))
    assert found.keys() == {"mul"}
    assert found["mul"] <= 3
    arrays = random((2,) * 14, "complex128"), random((14,))
    assert large(accelerate(phases), *arrays)["mul"] <= 4
    assert_same(phases, *arrays, has_updates=False)


def test_gates_on_both_sides_of_a_density_matrix_merge():
    def evolve(rho, matrix):
        for row, column in 2 * [(0, 2), (1, 4)]:
            rho = turn(matrix.conj(), turn(matrix, rho, row), column)
        return rho

    assert large(accelerate(evolve), *arguments()[:2])[PAIR] == 1
    assert_same(evolve, *arguments()[:2])


SQUARES = {
    "abs": lambda x: abs(x) ** 2,
    "parts": lambda x: x.real**2 + x.imag**2,
    "conj": lambda x: (x * x.conj()).real,
}


def marginal(p, axis):
    return p.sum([other for other in range(p.ndim) if other != axis])


@pytest.mark.parametrize("name", SQUARES)
def test_a_sum_of_pauli_terms_takes_one_pass(name):
    squared, phase = SQUARES[name], np.diag([1, -1j])

    def energy(psi):
        total = 0
        for axis in QUBITS:
            y = turn(HADAMARD, turn(phase, psi, axis), axis)
            for rotated in (psi, turn(HADAMARD, psi, axis), y):
                total += (1 + axis) * (marginal(squared(rotated), axis) @ SIGNS)
        return total + marginal(squared(psi), 0) @ np.ones(2)

    psi = random(SHAPE, "complex128")
    assert large(accelerate(energy), psi) == {PAIR: 1}
    assert_same(energy, psi)


def test_weighted_sums_of_probabilities_share_a_pass():
    def spins(psi):
        p = abs(psi) ** 2
        return jnp.stack([jnp.sum(p * along(SIGNS + 2, axis)) for axis in QUBITS])

    psi = random(SHAPE, "complex128")
    assert large(accelerate(spins), psi) == {PAIR: 1}
    assert_same(spins, psi)


@pytest.mark.parametrize("weights", [None, [0.0, 1.0], [1e-9, 1.0]])
def test_a_small_probability_keeps_its_relative_accuracy(weights):
    hadamard = HADAMARD.astype(np.float32)

    def probabilities(psi):
        each = (marginal(abs(turn(hadamard, psi, n)) ** 2, n) for n in QUBITS)
        return [p[1] if weights is None else p @ np.float32(weights) for p in each]

    psi = np.ones(SHAPE, np.complex64)
    for axis in QUBITS:
        psi *= along(np.float32([1.001, 0.999]), axis)
    with jax.default_matmul_precision("highest"):
        ours = jax.jit(accelerate(probabilities))(psi)
    np.testing.assert_allclose(ours, probabilities(psi.astype(complex)), rtol=1e-3)


def rotations(angles, psi):
    for number in range(len(angles)):
        c, s = jnp.cos(angles[number, 0] / 2), jnp.sin(angles[number, 0] / 2)
        phase = jnp.diag(jnp.array([1, 0])) + jnp.exp(1j * angles[number, 1]) * np.diag(
            [0, 1]
        )
        psi = turn(phase @ jnp.array([[c, -s], [s, c]]), psi, QUBITS[number % 4])
    return psi


def test_the_building_of_many_gates_is_batched():
    psi, angles = random(SHAPE, "complex128"), random((48, 2))
    ours = collections.Counter(
        each.primitive.name for each in equations(accelerate(rotations), angles, psi)
    )
    assert ours["cos"] == ours["sin"] == ours["exp"] == 1
    assert ours[PAIR] <= 2
    assert ours.total() < len(list(equations(rotations, angles, psi))) / 2
    assert merged_away(accelerate(rotations), angles[:16], psi)
    assert_same(rotations, angles[:16], psi, has_updates=False)


def test_pairs_with_the_constants_of_a_scan_s_body_are_batched():
    constants = [jnp.asarray(random((2, 2), seed=seed)) for seed in range(12)]

    def trip(psi, matrices):
        for number, constant in enumerate(constants):
            psi = turn(constant @ matrices[number], psi, QUBITS[number % 4])
        return psi, None

    def circuit(psi, matrices):
        return lax.scan(trip, psi, matrices)[0]

    arrays = random(SHAPE), random((2, 12, 2, 2))
    found = equations(accelerate(circuit), *arrays, usual=True)
    assert sum(each.primitive.name == PAIR for each in found) == 1
    assert_same(circuit, *arrays)


def test_batching_puts_no_nan_into_the_derivative_beside_a_constant_zero():
    def damp(rates, psi):
        every = [*rates, *[jnp.zeros(())] * 4]
        for number, rate in enumerate(every):
            psi = turn(np.eye(2) + jnp.sqrt(rate) * HADAMARD, psi, QUBITS[number % 4])
        return psi

    def slope(f):
        return jax.jit(lambda *xs: jax.jvp(f, xs, xs)[1])(
            np.full(4, 0.1), random(SHAPE)
        )

    assert_close(slope(accelerate(damp)), slope(damp), 1e-12)


@pytest.mark.parametrize("wrap", [accelerate, accelerating()])
def test_a_jvp_rule_whose_operator_is_a_tangent_can_be_transposed(wrap):
    psi = random(SHAPE)

    @jax.jit
    def chain(matrix):
        x = turn(matrix, psi, 0)
        for axis in 2 * QUBITS:
            x = turn(HADAMARD, x, axis)
        return jnp.vdot(psi, x)

    custom = jax.custom_jvp(chain)
    custom.defjvp(lambda primals, tangents: jax.jvp(chain, primals, tangents))
    matrix = random((2, 2))
    assert_close(
        jax.jit(jax.grad(wrap(custom)))(matrix), jax.grad(chain)(matrix), 1e-12
    )


def test_batched_pairs_stay_linear_in_their_vector():
    def transposed(wrap, blocks, x):
        def matvec(x):
            return sum((block @ block) @ (block @ x) for block in blocks)

        return jax.linear_transpose(wrap(matvec), x)(x)

    arrays = random((16, 3, 3)), random((3, 3))
    ours = jax.jit(transposed, static_argnums=0)(accelerate, *arrays)
    assert_close(ours, transposed(lambda f: f, *arrays), 1e-12)


def test_a_guarded_division_stays_finite():
    divisors = np.arange(8.0)
    circuit = between_dots(lambda x, t: jnp.where(divisors > 0, x / (t * divisors), x))
    assert_close(
        jax.jit(accelerate(circuit))(*arguments()), circuit(*arguments()), 1e-12
    )


def test_keys_symbolic_shapes_and_long_sums_of_numbers_pass_through():
    def noisy(key, x):
        key, x = jax.jit(lambda key, x: (jax.random.split(key)[0], jnp.sin(x)))(key, x)
        factor = 1.0
        for _ in range(1500):
            factor = lax.add(factor, 0.01)
        return (x + x) * factor

    arrays = jax.random.key(0), random((2**14,))
    assert_close(accelerate(noisy)(*arrays), noisy(*arrays), 1e-12)
    shape = jax.export.symbolic_shape("b, 4")
    exported = jax.export.export(jax.jit(accelerate(lambda x: x + 1)))
    assert (
        exported(jax.ShapeDtypeStruct(shape, "f4")).call(np.ones((3, 4), "f4")).sum()
        == 24
    )


def test_a_nan_in_an_auxiliary_result_stays_out_of_the_gradient():
    def first(matrix, angles):
        results = [matrix @ jnp.sin(angles[n]) for n in range(5)]
        return results[0].sum(), results[1:]

    matrix, angles = random((2, 2)), random((5, 2))
    angles[3] = np.nan
    ours, theirs = (
        jax.grad(lambda x, f=f: f(matrix, x), has_aux=True)(angles)[0]
        for f in (accelerate(first), first)
    )
    assert_close(ours, theirs, 1e-12)


def test_an_argument_that_is_not_differentiated_gets_no_tangent():
    def product(x, *rates):
        for rate in rates:
            x = (jnp.sqrt(1 - rate) + np.eye(2)) @ x
        return x

    slopes = (jax.jit(jax.jacfwd(f, 1)) for f in (accelerate(product), product))
    assert_close(*(f(np.ones(2), 0.1, 0.2, 0.3, 1.0) for f in slopes), 1e-12)


def test_equal_arrays_stay_apart_where_one_is_donated():
    consume = jax.jit(lambda x: x + 1, donate_argnums=0)

    def f(matrix):
        first, second = jnp.sin(matrix), jnp.sin(matrix)
        product = first @ second
        return consume(first), second @ product, consume(jnp.stack(jnp.unstack(matrix)))

    matrix = jnp.eye(2)
    assert_close(accelerate(f)(matrix), f(matrix))
    assert not matrix.is_deleted()


def test_a_call_that_vmap_cannot_take_is_not_batched():
    doubled = jax.jit(lambda x: jax.pure_callback(lambda y: 2 * y, x, x))

    def product(x):
        for number in range(4):
            x = doubled(random((2, 2), seed=number)) @ x
        return x

    assert_close(jax.jit(accelerate(product))(np.ones(2)), product(np.ones(2)), 1e-12)
