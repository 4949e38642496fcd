"""Which operators merge: those that are known to be nearly unitary, or prove to be."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import accelerate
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

PSI = random((2**16,), "complex128")
ANGLES, GENERIC = random((8,)), random((8, 2, 2), "complex128")
UNITARIES = np.linalg.qr(GENERIC)[0]
X, Y, Z = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


def layer(gates, psi):
    for number, gate in enumerate(gates):
        psi = jnp.einsum("st,atb->asb", gate, psi.reshape(2 ** (number % 4), 2, -1))
    return psi.ravel()


def rotation(t, axis=X):
    return jnp.cos(t / 2) * jnp.eye(2) - 1j * jnp.sin(t / 2) * axis


def circuit_of(make):
    return lambda angles, psi: layer([make(t) for t in angles], psi)


def treatment(function, *arguments):
    fast = accelerate(function)
    if "cond" in primitives(fast, *arguments):
        return "checked"
    return "merged" if merged_away(fast, *arguments) else "left"


def passes_its_check(function, *arguments):
    closed = jax.make_jaxpr(function)(*arguments)
    (cond,) = (x for x in closed.eqns if x.primitive.name == "cond")
    upto = closed.eqns[: closed.eqns.index(cond)]
    jaxpr = closed.jaxpr.replace(eqns=upto, outvars=cond.invars[:1])
    return bool(*jax.core.eval_jaxpr(jaxpr, closed.consts, *arguments))


def assert_same(function, *arguments):
    ours, theirs = (
        jax.jit(with_gradients(f)) for f in (accelerate(function), function)
    )
    assert_close(ours(*arguments), theirs(*arguments), 1e-12)


ROTATIONS = {
    "a sum of Paulis": rotation,
    "entries": lambda t: jnp.array(
        [[jnp.cos(t), -jnp.sin(t)], [jnp.sin(t), jnp.cos(t)]]
    ),
    "a diagonal": lambda t: jnp.diag(jnp.exp(1j * t * np.array([1, -1]))),
    "an update": lambda t: jnp.eye(2, dtype=complex).at[1, 1].set(jnp.exp(1j * t)),
    "a gather": lambda t: rotation(t)[np.array([1, 0])],
    "a product": lambda t: rotation(t, Y) @ rotation(t**2, Z).conj().T,
    "any function of an angle": lambda t: rotation(jnp.arctan(t)),
    "a complex type": lambda t: rotation(t.astype(complex)),
    "an angle written twice": lambda t: (
        jnp.cos(abs(t)) * np.eye(2) + 1j * jnp.sin(abs(t)) * X
    ),
    "a constant angle": lambda t: (
        rotation(lax.stop_gradient(t)) * (-1.0) ** jnp.arange(2)
    ),
    "a checkpoint": jax.checkpoint(rotation),
    "a call": jax.jit(rotation),
    "weak damping": lambda t: rotation(t) @ np.diag([1, 0.9]),
}
UNKNOWN = {
    "a complex angle": lambda t: rotation(t * (1 + 1e-3j)),
    "imaginary time": lambda t: jnp.diag(jnp.exp(0.1 * t * np.array([1, -1]))),
    "a tiny coefficient": lambda t: np.eye(2) + 1e-15 * t * X,
    "a threshold": lambda t: jnp.where(abs(t - 9) < 1, 1e3, 1) * rotation(t),
    "a bump": lambda t: np.eye(2) + jnp.exp(-((t - 99) ** 2)) * X,
    "a slow drift": lambda t: jnp.cos(1e-13 * t) * np.eye(2),
    "a high power": lambda t: np.eye(2) + jnp.sin(t) ** 64 * X,
    "an applied function": lambda t: jnp.eye(2).at[0, 1].apply(lambda x: x + 1),
    "an exponential": lambda t: jax.scipy.linalg.expm(1j * t * X),
}
FAR = {
    "a projector": lambda _: np.ones((2, 2)) / 2,
    "strong damping": lambda t: rotation(t) @ np.diag([1, 1e-3]),
    "a large factor": lambda t: 1e3 * rotation(t),
    "a cosine alone": lambda t: jnp.diag(jnp.array([1, jnp.cos(t)])),
    "two angles": lambda t: jnp.cos(t) * np.eye(2) + jnp.sin(jnp.tanh(t)) * X,
    "a peak at zero": lambda t: (
        np.eye(2) + math.prod(jnp.cos(n * t) ** 2 for n in range(16)) * X
    ),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotations_merge_without_a_check(name):
    assert treatment(circuit_of(ROTATIONS[name]), ANGLES, PSI) == "merged"


@pytest.mark.parametrize("name", UNKNOWN)
def test_operators_that_depend_on_their_inputs_in_other_ways_are_checked(name):
    assert treatment(circuit_of(UNKNOWN[name]), ANGLES, PSI) == "checked"


@pytest.mark.parametrize("name", FAR)
def test_operators_that_can_be_far_from_unitary_are_left(name):
    assert treatment(circuit_of(FAR[name]), ANGLES, PSI) == "left"


def test_a_long_chain_of_damped_gates_merges_in_stretches():
    def circuit(psi):
        return layer([np.diag([1, 0.6]) @ x for x in 3 * [*UNITARIES]], psi)

    found = equations(accelerate(circuit), PSI)
    counts = [x.params["merged"] for x in found if x.primitive.name == PAIR]
    assert sum(counts) == 24
    assert 1 < max(counts) <= np.log(256) / -np.log(0.6)
    assert_same(circuit, PSI)


def test_one_unknown_operator_only_parts_a_chain():
    def circuit(gate, psi):
        return layer([*UNITARIES, gate, *UNITARIES], psi)

    assert treatment(circuit, GENERIC[0], PSI) == "merged"
    assert primitives(accelerate(circuit), GENERIC[0], PSI).count(PAIR) == 3
    assert_same(circuit, GENERIC[0], PSI)


def scanned(layer):
    def run(gates, psi):
        stacks = jnp.stack([gates, gates.conj(), -gates])
        return lax.scan(lambda x, gates: (layer(gates, x), None), psi, stacks)[0]

    return run


BODIES = {
    "jit": jax.jit(lambda gates, psi: jnp.tanh(layer(gates, psi))),
    "checkpoint": jax.checkpoint(layer),
    "scan": scanned(layer),
    "a checkpoint in a scan": scanned(jax.checkpoint(layer)),
    "a scan in a scan": scanned(scanned(layer)),
    "a while_loop": lambda gates, psi: lax.while_loop(
        lambda x: x[0].real < 1, functools.partial(layer, gates), psi
    ),
    "a closure": lambda gates, psi: lax.fori_loop(
        0, 2, lambda _, x: layer(gates, x), psi
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_is_told_what_each_caller_knows(name):
    def turning(angles, psi):
        return BODIES[name](jax.vmap(rotation)(angles), psi)

    def projecting(psi):
        return BODIES[name](jnp.full((8, 2, 2), 0.5 + 0j), psi)

    assert treatment(turning, ANGLES, PSI) == "merged"
    assert treatment(BODIES[name], GENERIC, PSI) == "checked"
    assert treatment(projecting, PSI) == "left"
    assert treatment(turning, ANGLES, PSI) == "merged"


def test_every_trip_of_a_scan_counts():
    def circuit(psi):
        stacks = np.stack([UNITARIES, UNITARIES, UNITARIES * [1, 0]])
        return lax.scan(lambda x, gates: (layer(gates, x), None), psi, stacks)[0]

    assert treatment(circuit, PSI) == "left"


def test_a_body_s_own_angles_are_not_its_caller_s():
    @jax.checkpoint
    def body(angles, sines, psi):
        pairs = zip(jnp.cos(angles), jnp.sin(angles), sines, strict=True)
        return layer([jnp.array([[c, -other], [s, c]]) for c, s, other in pairs], psi)

    def circuit(first, second, psi):
        return body(second, jnp.sin(first), psi)

    assert treatment(circuit, ANGLES, ANGLES, PSI) == "left"


def test_a_scan_of_symbolic_length_can_be_exported():
    def circuit(angles, steps, psi):
        gates = jax.vmap(rotation)(angles)
        return lax.scan(lambda x, _: (layer(gates, x), None), psi, steps)[0]

    steps = abstract(jax.export.symbolic_shape("n"))
    exported = jax.export.export(jax.jit(accelerate(circuit)))(ANGLES, steps, PSI)
    arguments = ANGLES, np.zeros(2, steps.dtype), PSI
    assert_close(exported.call(*arguments), circuit(*arguments), 1e-12)


def test_operators_that_a_loop_changes_are_checked():
    def circuit(psi):
        def trip(_, carry):
            return carry[0] * 1e3, layer(*carry)

        return lax.fori_loop(0, 3, trip, (UNITARIES, psi))

    assert treatment(circuit, PSI) == "checked"


@pytest.mark.parametrize(
    ("gates", "merges"),
    [
        (UNITARIES, True),
        (UNITARIES @ (np.eye(2) + 0.05 * X), True),
        (GENERIC, False),
        (UNITARIES * 10, False),
        (UNITARIES * [1, 0], False),
    ],
    ids=["unitary", "nearly", "generic", "large", "singular"],
)
@pytest.mark.mostly_any_jax
def test_both_branches_of_a_check(gates, merges):
    assert passes_its_check(accelerate(layer), gates, PSI) == merges
    assert_same(layer, gates, PSI)


@pytest.mark.parametrize("gates", [UNITARIES, GENERIC], ids=["unitary", "generic"])
@pytest.mark.mostly_any_jax
def test_a_check_under_other_transformations(gates):
    def transformed(f, gates, psi):
        def norm(gates):
            return jnp.sum(abs(f(gates, psi)) ** 4)

        curvature = jax.jvp(jax.grad(norm), (gates,), (gates.mT,))
        return curvature, jax.linear_transpose(functools.partial(f, gates), psi)(psi)

    run = jax.jit(transformed, static_argnums=0)
    assert_close(run(accelerate(layer), gates, PSI), run(layer, gates, PSI), 1e-12)


def test_a_mapped_check_holds_for_the_whole_batch_or_for_none():
    mapped = jax.vmap(accelerate(layer), (0, None))
    mixed = np.stack([UNITARIES, GENERIC])
    assert passes_its_check(mapped, np.stack([UNITARIES, -UNITARIES]), PSI)
    assert not passes_its_check(mapped, mixed, PSI)
    assert_close(
        jax.jit(mapped)(mixed, PSI), np.stack([layer(x, PSI) for x in mixed]), 1e-12
    )


def test_the_branches_of_a_check_store_no_more_states_than_one_of_them():
    gates, psi = abstract((48, 2, 2), "complex128"), abstract(PSI.shape, "complex128")
    pullback = jax.eval_shape(
        lambda *xs: jax.vjp(accelerate(layer), *xs)[1], gates, psi
    )
    states = [x for x in jax.tree.leaves(pullback) if x.size >= PSI.size]
    usual = equations(accelerate(layer), gates, psi, usual=True)
    assert len(states) == sum(x.primitive.name == PAIR for x in usual)


def test_a_second_accelerate_adds_no_check():
    twice = accelerate(jax.jit(lambda *xs: accelerate(layer)(*xs)))
    assert primitives(twice, GENERIC, PSI).count("cond") == 1


def test_an_eager_call_with_other_operators_compiles_nothing(caplog):
    jitted = BODIES["jit"]
    slope = jax.grad(accelerate(lambda x, y: layer(x, jitted(y, PSI))[0].real))
    slope(UNITARIES, jnp.asarray(UNITARIES))
    other = jnp.asarray(UNITARIES.conj())
    with jax.log_compiles():
        slope(other, other)
    assert "Compiling" not in caplog.text
