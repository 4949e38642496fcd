"""The derivatives of `svd`, `qr` and `eigh`, to second order and at awkward spectra."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import eigh, qr, svd
from tests.helpers import assert_close, random
from tests.random_factorisations.drawing import with_eigenvalues, with_singular_values

SHAPE, RANK = (200, 176), 6  # Large enough to iterate.
PLACES = np.arange(1.0, min(SHAPE) + 1)


def overlap(results):
    """A real number that depends on every entry, and so on the gauge."""
    return sum(jnp.sum(x * random(x.shape, x.dtype)).real for x in results)


def slope(function, matrix, direction, step):
    """By central differences of the fourth order."""

    def difference(h):
        ahead, behind = (
            function(matrix + h * direction),
            function(matrix - h * direction),
        )
        return jax.tree.map(lambda x, y: np.subtract(x, y) / (2 * h), ahead, behind)

    return jax.tree.map(
        lambda x, y: (4 * x - y) / 3, difference(step), difference(2 * step)
    )


def to_second_order(loss):
    """The loss and its gradient, and the changes of both along a direction."""
    return jax.jit(lambda x, dx: jax.jvp(jax.value_and_grad(loss), (x,), (dx,)))


def check_to_second_order(program, matrix, step=1e-5, tolerance=1e-7):
    direction = random(matrix.shape, matrix.dtype, 7) / len(matrix) ** 0.5
    (_, gradient), changes = program(matrix, direction)
    expected = slope(lambda x: program(x, direction)[0], matrix, direction, step)
    assert_close(changes, expected, tolerance)
    assert_close(np.sum(gradient * direction).real, expected[0], tolerance)


@pytest.mark.parametrize(
    ("factorise", "shape"),
    [
        (functools.partial(svd, "ab->ax,xb", rank=3, return_discarded=True), (5, 8)),
        (functools.partial(eigh, "ab->ax", rank=4, return_discarded=True), (6, 6)),
        (functools.partial(qr, "ab->ax,xb"), (7, 4)),
        (functools.partial(qr, "ab->ax,xb"), (4, 7)),
    ],
    ids=["svd", "eigh", "tall qr", "wide qr"],
)
@pytest.mark.mostly_any_jax
def test_every_entry_and_phase_to_second_order(factorise, shape):
    program = to_second_order(lambda x: overlap(factorise(x)))
    check_to_second_order(program, random(shape, "complex128"))


def test_reverse_mode_twice_and_the_third_order():
    gradient = jax.grad(lambda x: overlap(svd("ab->ax,xb", x, rank=2)))
    matrix, direction = random((5, 4)), random((5, 4), seed=1)
    curvature = jax.grad(lambda x: jnp.sum(gradient(x) * direction))
    program = jax.jit(lambda x: (gradient(x), *jax.jvp(curvature, (x,), (direction,))))
    expected = slope(lambda x: program(x)[:2], matrix, direction, 1e-4)
    assert_close(program(matrix)[1:], expected, 1e-7)


def test_the_rules_survive_two_derivatives_of_a_scan():
    """JAX's own rules would give NaN at this matrix's zero values."""
    matrix = np.diag([3.0, 2, 0, 0])[:, :3]

    def halve(matrix, _):
        q, r = qr("ab->ax,xb", matrix)
        u, s, vh = svd("ab->ax,xb", q @ r, rank=2)
        return (u * s) @ vh / 2, None

    def loss(x):
        return jnp.sum(jax.lax.scan(halve, x * matrix, length=2)[0] ** 2)

    assert float(jax.jit(jax.grad(jax.grad(loss)))(1.0)) == pytest.approx(2 * 13 / 16)


def polar_loss(factorise):
    """It depends on the kept subspaces and the values' sum, but on no basis of them."""

    def loss(matrix):
        u, s, vh = factorise(matrix)
        return overlap([u @ vh]) + s.sum()

    return loss


@functools.cache
def iterated():
    return to_second_order(polar_loss(lambda x: svd("ab->ax,xb", x, RANK)))


@pytest.mark.parametrize(
    "values",
    [PLACES**-2, np.ceil(PLACES / 3) ** -3, 1.0 * (PLACES <= RANK), 1 - PLACES / 400],
    ids=["falling", "triplets", "projector", "flat"],
)
@pytest.mark.any_jax
def test_a_large_truncation_to_second_order(values):
    matrix = with_singular_values(values, SHAPE, "complex128")
    # A step splits a multiplet, and rounding then grows as the inverse of its square.
    step = 3e-3 * (values[RANK - 1] - values[RANK])
    check_to_second_order(iterated(), matrix, step, 1e-6)


@pytest.mark.any_jax
def test_small_gaps_and_small_values_agree_with_the_full_factorisation_s_derivative():
    def theirs(matrix):
        u, s, vh = jnp.linalg.svd(matrix, full_matrices=False)
        return u[:, :RANK], s[:RANK], vh[:RANK]

    reference = jax.jit(jax.grad(polar_loss(theirs)))
    close = PLACES**-2
    close[RANK : RANK + 3] = close[RANK - 1] * (1 - 1e-6 * np.arange(1, 4))
    steep = np.maximum(10 ** (-1.5 * (PLACES - 1)), 1e-9 / PLACES)
    for values in (close, steep):
        matrix = with_singular_values(values, SHAPE, "complex128")
        (_, gradient), _ = iterated()(matrix, matrix)
        assert_close(gradient, reference(matrix), 1e-6)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    "values",
    [0 * PLACES, 1 + 0 * PLACES, 1.0 * (PLACES < 3), np.ceil(PLACES / 4) ** -3],
    ids=["zero", "isometry", "low rank", "multiplet across the cut"],
)
def test_where_no_derivative_exists_the_first_is_modest_and_the_second_nan(values):
    matrix = with_singular_values(values, SHAPE, "complex128")
    results = iterated()(matrix, random(SHAPE, "complex128") / SHAPE[0])
    *firsts, second = jax.tree.leaves(results)
    # On a CPU, JAX's `max` of a large array ignores NaNs.
    assert all(np.abs(x).max() < 1e6 for x in firsts)
    assert np.isnan(second).all()


@pytest.mark.any_jax
def test_the_projected_matrix_stands_in_for_equal_eigenvalues():
    """The manual recommends this form, since a vector of values cannot turn."""

    def loss(matrix):
        _, v = eigh("ab->ax", matrix, rank=5)
        block = v.conj().T @ matrix @ v
        return overlap([v @ block @ block @ v.conj().T])

    values = np.array([3.0, 3, 3, -2, -2, 1, 1, 0, 0])
    matrix = with_eigenvalues(values, "complex128")
    check_to_second_order(to_second_order(loss), matrix, 3e-3, 1e-6)


@pytest.mark.any_jax
def test_a_cutoff_leaves_the_derivative_of_a_low_rank_matrix_s_truncation():
    def loss(matrix):
        u, s, vh = svd("ab->ax,xb", matrix, cutoff=0.01)
        return overlap([(u * s) @ vh])

    matrix = with_singular_values(np.array([2.0, 1, 0, 0, 0]), (7, 5))
    check_to_second_order(to_second_order(loss), matrix)


@pytest.mark.any_jax
def test_a_cutoff_has_the_derivative_of_the_same_cut_by_rank():
    """Two kept values as close as those beside the cut would count as equal."""

    def loss(matrix, cutoff, rank=None):
        u = svd("ab->ax,xb", matrix, rank, cutoff)[0]
        return overlap([u @ u.conj().T])

    matrix = with_singular_values(np.array([1, 3e-11, 1e-11, 0]), (5, 4))
    expected = np.stack([jax.grad(loss)(matrix, None, rank) for rank in (2, 1)])
    assert abs(expected).max() > 1e9
    cutoffs = np.array([2e-11, 0.5])
    gradients = jax.vmap(jax.grad(loss, (0, 1)), (None, 0))(matrix, cutoffs)
    assert_close(gradients, (expected, np.zeros(2)), 1e-3)
    assert jax.grad(loss, 1)(matrix, 0.5) == 0


@pytest.mark.parametrize("shape", [(9, 5), (5, 9)])
def test_qr_of_a_matrix_of_low_rank(shape):
    @jax.jit
    def changes(matrix, direction):
        def invariants(x):
            q, r = qr("ab->ax,xb", x)
            return q @ r, q[:, :1] @ q[:, :1].conj().T, q.conj().T @ q

        return jax.jvp(invariants, (matrix,), (direction,))

    left, right = (
        random((shape[0], 3), "complex128"),
        random((3, shape[1]), "complex128"),
    )
    padded_left, padded_right = left.copy(), right.copy()
    padded_left[3:], padded_right[:, 1:3] = 0, 0
    for a, b in ((left, right), (padded_left, padded_right)):
        # A tall q spans too little for q r to follow a change that raises the rank.
        direction = random(shape, "complex128", 1)
        if shape[0] > shape[1]:
            direction = direction[:, :3] @ b + a @ direction[:3]
        _, actual = changes(a @ b, direction)
        expected = slope(lambda x: changes(x, x)[0], a @ b, direction, 1e-4)
        assert_close(actual, expected, 1e-8)
    zero = np.zeros(shape, "complex128")
    assert all(np.isfinite(x).all() for x in changes(zero, direction)[1])
