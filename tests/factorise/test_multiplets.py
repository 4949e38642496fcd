"""Derivatives where values are close, equal or zero: each is right, or it is NaN."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special

from jax_cutensor import eigh, funm, qr, sparse, svd
from tests.helpers import assert_close, optimised, random, widen
from tests.random_factorisations.drawing import (
    isometry,
    with_eigenvalues,
    with_singular_values,
)

DTYPES = ["float32", "float64", "complex64", "complex128"]
SHAPES = [(12, 12), (17, 12), (12, 17)]


def error(actual, expected):
    return np.linalg.norm(widen(actual) - expected) / np.linalg.norm(expected)


def rebuilt(matrix, rank=None, absorb=None):
    u, s, vh = svd("ab->ax,xb", matrix, rank, absorb=absorb)
    return u @ vh if absorb else (u * s) @ vh


def polar(matrix, rank=None):
    u, _, vh = svd("ab->ax,xb", matrix, rank)
    return u @ vh


def in_both_modes(function):
    """Each map here is its own adjoint, so one closed form serves both modes."""

    def run(matrix, change):
        (pulled,) = jax.vjp(function, matrix)[1](change.conj())
        return jax.jvp(function, (matrix,), (change,))[1], pulled.conj()

    return jax.jit(run)


def closed_form(u, s, v, rank, power, change):
    """The change of the truncation `(u * s**power) @ vh`, for a power of 0 or 1."""
    is_kept = np.arange(len(s)) < rank
    f, are_kept = is_kept * s**power, np.outer(is_kept, is_kept)
    with np.errstate(divide="ignore", invalid="ignore"):
        by_gaps = np.subtract.outer(f, f) / np.subtract.outer(s, s)
        by_sums, by_values = np.add.outer(f, f) / np.add.outer(s, s), f / s
    by_gaps[are_kept] = power
    if power:
        by_sums[are_kept], by_values[is_kept] = 1, 1
    for table in by_gaps, by_sums:
        table[np.outer(~is_kept, ~is_kept)] = 0
    by_values[~is_kept] = 0
    uh, vh = u.conj().T, v.conj().T
    p = uh @ change @ v
    inside = (by_gaps * (p + p.conj().T) + by_sums * (p - p.conj().T)) / 2
    left, right = change @ v - u @ p, uh @ change - p @ vh
    return u @ inside @ vh + (left * by_values) @ vh + (u * by_values) @ right


def spectra(eps, rank):
    """Names, and 12 values of which the first `rank` lie well above any others."""
    rng, places = np.random.default_rng(rank), np.arange(12)
    below = np.where(places < rank, 1, 0.1)
    for gap in [0, *np.geomspace(eps, 0.3, 20)]:
        clusters = 1 / (1 + places // 3 / 4) * (1 - gap * rng.uniform(0, 1, 12) / 3)
        yield "clustered", gap, below * np.sort(clusters)[::-1]
    for least in np.geomspace(eps**2 if rank == 12 else eps**0.25, 0.1, 8):
        yield "graded", least, below * least ** (places / 11)
    for count in range(1, 12, 3) if rank == 12 else [rank]:
        yield "rank-deficient", count, (places < count) / (1 + places)


@pytest.mark.covering("dtype", "shape", "rank", "absorb")
@pytest.mark.parametrize(
    ("dtype", "shape", "rank", "absorb"),
    [
        (dtype, shape, [12, 8][(i + j) % 2], ["left", "both", "right"][(i + 2 * j) % 3])
        for (i, dtype), (j, shape) in itertools.product(
            *map(enumerate, (DTYPES, SHAPES))
        )
    ],
    ids=str,
)
@pytest.mark.any_jax
def test_svd_at_every_scale_of_gap(dtype, shape, rank, absorb):
    eps = np.finfo(dtype).eps
    absorbed = in_both_modes(lambda x: rebuilt(x, rank, absorb))
    joined = in_both_modes(lambda x: rebuilt(x, rank))
    unweighted = in_both_modes(lambda x: polar(x, rank))
    for seed, case in enumerate(spectra(eps, rank)):
        kind, parameter, s = case
        u, v = (isometry(n, 12, dtype, 2 * seed + i) for i, n in enumerate(shape))
        matrix, change = (
            ((u * s) @ v.conj().T).astype(dtype),
            random(shape, dtype, seed),
        )
        expected = closed_form(u, s, v, rank, 1, widen(change))
        rounding = 200 * eps / (s[rank - 1] if rank < 12 else 1)
        rounding += eps**0.8 * (kind == "clustered")  # The gauge mixes equal values.

        forward, reverse = absorbed(matrix, change)
        assert error(reverse, expected) < rounding, case
        assert error(forward, expected) < rounding + 4 * eps**0.5, case

        forward, reverse = joined(matrix, change)
        tolerance = rounding + 3 * max(eps ** (1 / 3), 2e-4 * (rank < 12))
        if kind != "clustered" or parameter > 1000 * eps ** (2 / 3):
            assert max(error(x, expected) for x in (forward, reverse)) < tolerance, case
        else:
            assert np.isnan(reverse).all() or error(reverse, expected) < tolerance, case

        if s[rank - 1] > 0.01:
            expected = closed_form(u, s, v, rank, 0, widen(change))
            forward, reverse = unweighted(matrix, change)
            assert error(forward, expected) < 4 * eps ** (1 / 3), case
            assert error(reverse, expected) < rounding / s[rank - 1], case


def exponential_s_changes(matrix, change):
    """The first and the second derivative, from the exponential of a block matrix."""
    blocks = np.kron(np.eye(3), widen(matrix)) + np.kron(np.eye(3, k=1), widen(change))
    _, first, second = np.split(scipy.linalg.expm(blocks)[: len(matrix)], 3, axis=1)
    return first, 2 * second


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.any_jax
def test_funm_and_eigh_at_every_scale_of_gap(dtype):
    def by_eigh(matrix):
        w, v = eigh("ab->ax", matrix)
        return (v * jnp.exp(w)) @ v.conj().T

    eps, exponential = np.finfo(dtype).eps, lambda x: funm("ab->a", x, jnp.exp)
    first, joined = in_both_modes(exponential), in_both_modes(by_eigh)
    second = jax.jit(lambda x, dx: jax.jvp(lambda x: first(x, dx), (x,), (dx,))[1])
    for seed, case in enumerate(spectra(eps, 12)):
        matrix = with_eigenvalues(case[2] * np.repeat([1, -1], 6), dtype, seed)
        change = random((12, 12), dtype, seed)
        change += change.conj().T
        slope, curvature = exponential_s_changes(matrix, change)
        assert max(error(x, slope) for x in first(matrix, change)) < 20 * eps**0.8, case
        assert (
            max(error(x, curvature) for x in second(matrix, change)) < 20 * eps**0.5
        ), case
        reverse = joined(matrix, change)[1]
        assert np.isnan(reverse).all() or error(reverse, slope) < 3 * eps ** (1 / 3), (
            case
        )


def as_one_sector(matrix):
    legs = sparse.Leg([0], matrix.shape[:1]), sparse.Leg([0], matrix.shape[1:], -1)
    return sparse.symmetric(matrix, legs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.any_jax
def test_nearly_equal_values_leave_a_basis_free_loss_exact(dtype):
    def of_sectors(matrix):
        u, _, vh = sparse.svd("ab->ax,xb", as_one_sector(matrix))
        return u.todense() @ vh.todense()

    def projector(matrix):
        v = eigh("ab->ax", matrix)[1]
        return v @ v.T

    gap = 25 * np.finfo(dtype).eps * (1 if dtype == "float32" else 50)
    near = np.eye(32) + 4 * gap * random((32, 32))
    chained = with_eigenvalues(
        np.r_[1, 1 - gap, 1 - 9 * gap, 1 - np.arange(1, 30) / 99]
    )
    weights = random((32, 32), dtype, 1)
    programs = [in_both_modes(f) for f in (polar, of_sectors, projector)]
    for matrix in near, chained:
        u, s, vh = np.linalg.svd(matrix)
        expected = closed_form(u, s, vh.T, 32, 0, weights)
        *polars, zeros = (f(matrix.astype(dtype), weights)[1] for f in programs)
        assert_close((*polars, zeros), (expected, expected, 0 * expected), 10 * gap)


@pytest.mark.any_jax
def test_a_loss_that_reads_one_of_two_close_vectors_keeps_its_large_gradient():
    def loss(matrix):
        return (svd("ab->ax,xb", matrix)[0][:, 1] @ np.arange(4.0)) ** 2

    gradient = jax.jit(jax.grad(loss))
    for s in [1, 0.5, 0.5 - 1e-12, 0.1], [1, 2e-12, 1e-12, 0]:
        # A diagonal matrix holds these values exactly, and its vectors are known.
        expected = np.zeros((4, 4))
        for j in 0, 2, 3:
            rate = 2 * j / ((s[1] - s[j]) * (s[1] + s[j]))
            expected[j, 1], expected[1, j] = s[1] * rate, s[j] * rate
        assert error(gradient(np.diag(s)), expected) < 1e-9


@pytest.mark.parametrize("absorb", ["both", "left", "right", None])
@pytest.mark.mostly_any_jax
def test_equal_values_and_product_states(absorb):
    def slopes(loss):
        modes = [jax.grad, jax.jacfwd] if absorb else [jax.grad]
        return jax.jit(lambda *xs: [mode(loss)(*xs) for mode in modes])

    def coherence(t):
        state = jnp.diag(jnp.stack([jnp.cos(t), -1j * jnp.sin(t)]))
        p = rebuilt(state, None, absorb)
        return 2 * (p[0, 0].conj() * p[1, 1]).imag

    def check(found, expected):
        for x in found:
            if absorb or not np.isnan(x).all():
                assert_close(x, expected, 1e-12)

    check(slopes(coherence)(0.0), np.float64(-2))
    program = slopes(lambda x, weights: jnp.sum(rebuilt(x, None, absorb) * weights))
    # One weight off the diagonal is the hardest for a reverse pass to notice.
    for weights in random((5, 3)), np.outer(np.eye(5)[2], np.eye(3)[1]):
        check(program(with_singular_values([2.0, 2, 1], (5, 3)), weights), weights)
        for diagonal in [1.0, 0, 0], [0.0, 0, 0]:
            check(program(np.eye(5, 3) * diagonal, weights), weights)


@pytest.mark.any_jax
def test_small_values_that_a_solver_finds_exactly():
    weights = np.array([[1.0, 0, 0], [0, 0, 1], [0, 0, 0]])
    for found in in_both_modes(rebuilt)(np.diag([1, 1e-20, 1e-21]), weights)[1:]:
        assert_close(found, weights)


@pytest.mark.any_jax
def test_a_unitary_on_the_bond_leaves_the_gradient_at_a_zero_alone():
    def loss(matrix):
        u, _, vh = svd("ab->ax,xb", matrix, absorb="right")
        return jnp.sum((u @ turn) @ (turn.T @ vh) * weights)

    turn, weights = isometry(2, 2, "float64", 0), random((3, 2))
    assert error(jax.jit(jax.grad(loss))(np.eye(3, 2) * [1, 0]), weights) < 1e-3


@pytest.mark.parametrize("absorb", ["left", "both"])
@pytest.mark.any_jax
def test_a_second_derivative_at_a_small_value_is_right_and_at_a_zero_is_nan(absorb):
    def loss(t, matrix):
        return jnp.sum((rebuilt(matrix + t * change, None, absorb) - 1) ** 2) / 2

    change, second = random((3, 2)), jax.jit(jax.hessian(loss))
    found = second(0.0, with_singular_values([1, 1e-9], (3, 2)))
    assert found == pytest.approx(np.sum(change**2), 1e-4)
    assert np.isnan(second(0.0, np.eye(3, 2) * [1, 0]))


MODES = {"forward": jax.jacfwd, "reverse": jax.grad}


@pytest.mark.parametrize(
    ("outer", "inner", "dtype", "absorb"),
    [
        ("forward", "reverse", "float32", "both"),
        ("forward", "reverse", "float64", None),
        ("reverse", "reverse", "float64", "left"),
        ("forward", "forward", "float64", "both"),
        ("reverse", "forward", "float32", "left"),
    ],
)
@pytest.mark.any_jax
def test_a_second_derivative_at_any_gap_is_right_or_nan(outer, inner, dtype, absorb):
    def loss(t, matrix, change):
        return jnp.sum((rebuilt(matrix + t * change, None, absorb) - 1) ** 2) / 2

    second, eps = jax.jit(MODES[outer](MODES[inner](loss))), float(np.finfo(dtype).eps)
    for seed, gap in enumerate(np.geomspace(eps, 0.3, 60)):
        change = random((3, 3), dtype, seed)
        for values in [2, 1 + gap, 1], [1, 2 * gap, gap]:
            matrix = with_singular_values(values, (3, 3), dtype)
            found = second(np.zeros((), dtype), matrix, change)
            if gap > eps ** (1 / 4) or not np.isnan(found):
                assert found == pytest.approx(np.sum(change**2), 8 * eps**0.25), values


@pytest.mark.covering
@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("inner", MODES)
@pytest.mark.any_jax
def test_close_values_spare_the_second_derivatives_that_do_not_cancel(outer, inner):
    def loss(t, column):
        w, v = eigh("ab->ax", np.diag([1, 1 + gap, 3]) + t * (1 - np.eye(3)))
        return v[0, column] ** 2 + w[column]

    gap, second = 2.0**-24, jax.jit(MODES[outer](MODES[inner](loss)))
    # The expected values are those of perturbation theory.
    assert second(0.0, 2) == pytest.approx(0.5 + 1 + 2 / (2 - gap))
    if inner == "reverse":
        assert second(gap, 1) == pytest.approx(-14 / 5**2.5 / gap**2, 1e-5)


@pytest.mark.any_jax
def test_a_mixed_derivative_that_moves_and_turns_a_close_pair_is_right_or_nan():
    def loss(shift, turn, gap):
        matrix = np.diag([1, -1, 0]) * shift + (1 - np.eye(3)) * turn
        matrix += jnp.diag(jnp.array([1, 1 + gap, 3]))
        v = basis.T @ eigh("ab->ax", basis @ matrix @ basis.T)[1][:, :2]
        return (v @ v.T)[0, 2]

    basis = isometry(3, 3, "float64", 0)
    mixed = jax.jit(jax.jacfwd(jax.jacfwd(loss), 1))
    for gap in np.geomspace(1e-10, 0.1, 30):
        found = mixed(0.0, 0.0, gap)
        if gap > 1e-4 or not np.isnan(found):
            assert found == pytest.approx(-0.25, 1e-3), gap


@pytest.mark.covering
@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("inner", MODES)
@pytest.mark.any_jax
def test_a_second_derivative_beside_a_cut_through_equal_values(outer, inner):
    def loss(t, matrix, change, routine=lambda x: svd("ab->ax,xb", x, 3)):
        return routine(matrix + t * change)[0][0, 0] ** 2

    second, any_change = jax.jit(MODES[outer](MODES[inner](loss))), random((6, 5))
    for rest in [0, 0, 0], [0.2, 0.2, 0.1], [0.2 + 1e-13, 0.2, 0.1]:
        matrix = with_singular_values([1, 0.5, *rest], (6, 5))
        assert np.isnan(second(0.0, matrix, any_change))
    # These changes keep the rank, or cross a gap that is wide enough.
    for rest, change in ([0, 0, 0], None), ([0.2 + 1e-7, 0.2, 0.1], any_change):
        matrix = with_singular_values([1, 0.5, *rest], (6, 5))
        change = random((6, 6)) @ matrix if change is None else change
        nearby = [loss(t, matrix, change, np.linalg.svd) for t in (-1e-4, 0, 1e-4)]
        expected = np.diff(nearby, 2)[0] / 1e-8
        assert second(0.0, matrix, change) == pytest.approx(expected, 1e-4)


@pytest.mark.any_jax
def test_absorbing_zeros_follows_a_second_change_only_if_the_loss_ignores_the_basis():
    def losses(t):
        u, _, vh = svd("ab->ax,xb", matrix + t * change, absorb="right")
        return jnp.stack([jnp.sum((u @ vh) ** 2) / 2, u[0, 0] ** 2])

    matrix, change = with_singular_values([1, 0.5, 0, 0], (4, 4)), random((4, 4))
    of_product, of_vector = jax.jit(jax.hessian(losses))(0.0)
    assert of_product == pytest.approx(np.sum(change**2))
    assert np.isnan(of_vector)


@pytest.mark.any_jax
def test_a_scale_that_cancels_and_a_curved_path_do_not_raise_the_rank():
    def derivatives(truncate):
        def loss(scale, t):
            moved = scale * (np.eye(4) + t * left) @ matrix @ (np.eye(4) + t * right)
            return truncate(moved / jnp.linalg.norm(moved))[0, 0] ** 2

        return jax.jit(jax.jacfwd(jax.jacfwd(jax.grad(loss, 1), (0, 1)), 1))(1.3, 0.0)

    matrix = with_singular_values([1, 0.5, 0, 0], (4, 4))
    left, right = random((2, 4, 4))
    found = derivatives(functools.partial(rebuilt, rank=3, absorb="right"))
    assert_close(found, derivatives(lambda x: x), 1e-9)


@pytest.mark.any_jax
def test_a_second_derivative_of_a_thin_svd_of_low_rank_is_right_or_nan():
    def losses(t, routine=lambda x: svd("ab->ax,xb", x)):
        u, s, vh = routine(matrix + t * random((6, 6)) @ matrix)
        return jnp.stack([u[0, 0] ** 2, ((u * s) @ vh)[0, 0] ** 2])

    matrix = with_singular_values([1, 0.5, 0.2, 0], (6, 4))
    thin = functools.partial(np.linalg.svd, full_matrices=False)
    expected = np.diff([losses(t, thin) for t in (-1e-4, 0, 1e-4)], 2, 0)[0] / 1e-8
    of_vector, of_product = jax.jit(jax.hessian(losses))(0.0)
    assert of_vector == pytest.approx(expected[0], 1e-4)
    assert np.isnan(of_product) or of_product == pytest.approx(expected[1], 1e-4)


@pytest.mark.any_jax
def test_square_sectors_follow_a_second_change_that_raises_their_rank():
    def loss(t):
        tensor = sparse.symmetric(matrix + t * change, (leg, leg.dual()))
        u, _, vh = sparse.svd("ab->ax,xb", tensor, absorb="right")
        return jnp.sum((u.todense() @ vh.todense() - 1) ** 2) / 2

    leg, blocks = sparse.Leg([0, 1], [4, 3]), [random((n, n)) for n in (4, 3)]
    change = scipy.linalg.block_diag(*blocks)
    matrix = scipy.linalg.block_diag(*(np.outer(x[0], x[1]) for x in blocks))
    assert jax.jit(jax.hessian(loss))(0.0) == pytest.approx(np.sum(change**2))


@pytest.mark.any_jax
def test_a_third_derivative_near_a_multiplet_is_right_or_nan():
    def loss(t, matrix):
        return jnp.sum(rebuilt(matrix + t * change, None, "left") ** 3) / 6

    change = random((3, 3))
    third = jax.jit(jax.jacfwd(jax.jacfwd(jax.grad(loss))))
    for gap in np.geomspace(1e-16, 0.3, 30):
        found = third(0.0, with_singular_values([2, 1 + gap, 1], (3, 3)))
        if gap > 1e-3 or not np.isnan(found):
            assert found == pytest.approx(np.sum(change**3), abs=1e-2), gap


@pytest.mark.any_jax
def test_funm_does_not_depend_on_the_unit_of_energy():
    def coherence(t, unit):
        matrix = unit * (np.diag([1, -1]) + t * np.array([[0, 1], [1, 0]]))
        return funm("ab->a", matrix, lambda w: jnp.tanh(2 * w / unit))[0, 1]

    slope = jax.jit(jax.grad(coherence))
    for unit in 1e-30, 1.0, 1e30:
        assert slope(0.0, unit) == pytest.approx(np.tanh(2))


def test_a_loss_of_the_values_alone_stays_finite():
    def loss(matrix):
        s = svd("ab->ax,xb", matrix)[1]
        return s[0] + s.sum()

    assert np.isfinite(jax.grad(loss)(np.diag([1.0, 1, 0, 0]))).all()


@pytest.mark.any_jax
def test_the_second_derivative_of_a_function_of_equal_values():
    def matrix(t):
        return 2 * jnp.eye(2) + t * jnp.array([[0.0, 1], [1, 0]])

    def by_funm(t):
        return jnp.trace(funm("ab->a", matrix(t), jnp.log))

    def by_values(t):
        return jnp.log(eigh("ab->ax", matrix(t))[0]).sum()

    for outer, inner in itertools.product([jax.grad, jax.jacfwd], repeat=2):
        assert jax.jit(outer(inner(by_funm)))(0.0) == pytest.approx(-0.5)
    for outer in jax.jacfwd, jax.grad:
        assert np.isnan(jax.jit(outer(jax.grad(by_values)))(0.0))
    assert jax.hessian(lambda t: eigh("ab->ax", matrix(t))[0].sum())(0.0) == 0


@pytest.mark.any_jax
def test_funm_s_third_derivative_is_right_or_nan():
    def loss(t, diagonal):
        matrix = jnp.diag(diagonal) + t * jnp.array([[1.0, 1], [1, 0]])
        return jnp.trace(funm("ab->a", matrix, lambda w: w**3))

    third = jax.jit(jax.grad(jax.grad(jax.grad(loss))))
    assert third(0.0, np.array([1.0, 2])) == pytest.approx(24)
    assert np.isnan(third(0.0, np.array([1.0, 1])))


@pytest.mark.any_jax
def test_the_slope_of_a_symmetric_gate_at_a_multiplet():
    spin, raising = sparse.Leg([1, -1], [1, 1]), np.array([[0.0, 1], [0, 0]])
    flips = (np.kron(raising, raising.T) + np.kron(raising.T, raising)) / 2
    legs = [spin, spin, spin.dual(), spin.dual()]
    aligned, hopping = (
        sparse.symmetric(x.reshape(2, 2, 2, 2), legs)
        for x in (np.diag([1.0, -1, -1, 1]) / 4, flips)
    )

    def entry(coupling):
        gate = sparse.funm("abcd->ab", aligned + coupling * hopping, jnp.exp)
        return gate.todense()[0, 1, 1, 0]

    for mode in jax.grad(entry), jax.jit(jax.jacfwd(entry)):
        assert mode(0.0) == pytest.approx(np.exp(-0.25) / 2)


@pytest.mark.parametrize("absorb", ["left", "both", (-0.5, -0.5)], ids=str)
@pytest.mark.any_jax
def test_absorbed_factors_to_second_order_at_multiplets(absorb):
    """A whole SVD's factors multiply to the matrix, or to its inverse's adjoint."""
    matrix = with_singular_values([2.0, 2, 1, 1, 1], (5, 5), "complex128")
    weights, change = (random((5, 5), "complex128", seed) for seed in (1, 2))

    def curvature(function):
        gradient = jax.grad(lambda x: abs(jnp.sum(function(x) * weights)) ** 2)
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (change,)))(matrix)

    exact = (
        (lambda x: x)
        if isinstance(absorb, str)
        else lambda x: jnp.linalg.inv(x).conj().T
    )
    assert_close(curvature(lambda x: rebuilt(x, None, absorb)), curvature(exact), 1e-11)


def ising(coupling, chi, moves=100):
    """ln Z and the magnetisation, from padded bonds, with `diag(s)` as the corner."""
    even, odd = jnp.sqrt(jnp.cosh(coupling)), jnp.sqrt(jnp.sinh(coupling))
    half = jnp.array([[even, odd], [even, -odd]])
    by_spin = jnp.einsum("su,sl,sd,sr->suldr", half, half, half, half)
    site = by_spin.sum(0)

    def move(tensors, _):
        corner, edge = tensors
        grown = jnp.einsum("xy,xla,yub,uldr->adbr", corner, edge, edge, site)
        u, s, _ = svd("adbr->adx,xbr", grown, chi)
        edge = jnp.einsum("aux,alb,uldr,bdy->xry", u, edge, site, u)
        return (jnp.diag(s / s[0]), edge / jnp.linalg.norm(edge)), None

    corner = jnp.zeros((chi, chi)).at[0, 0].set(1)
    edge = jnp.zeros((chi, 2, chi)).at[0, :, 0].set(half[0])
    corner, edge = jax.lax.scan(move, (corner, edge), length=moves)[0]
    side = jnp.einsum("ax,xsy,yb->asb", corner, edge, corner)
    up, down = jnp.einsum("alb,auc,bde,cre,suldr->s", side, edge, edge, side, by_spin)
    ratio = (up + down) * jnp.sum(corner**4) / jnp.sum(side**2) ** 2
    return jnp.stack([jnp.log(ratio), (up - down) / (up + down)])


def onsager_s_energy(k):
    tanh = np.tanh(2 * k)
    integral = scipy.special.ellipk((2 * tanh / np.cosh(2 * k)) ** 2)
    return (1 + 2 / np.pi * (2 * tanh**2 - 1) * integral) / tanh


@pytest.mark.any_jax
def test_ctmrg_with_a_vector_of_values_has_onsager_s_and_yang_s_slopes():
    function = functools.partial(ising, chi=24)
    program = optimised(lambda k: (jax.jacfwd(function)(k), jax.jacrev(function)(k)))
    for k in 0.2, 0.3, 0.55, 0.7, 1.0:
        sinh, tanh = np.sinh(2 * k), np.tanh(2 * k)
        response = (1 - sinh**-4) ** (-7 / 8) * sinh**-4 / tanh if sinh > 1 else 0
        assert_close(program(k), (np.array([onsager_s_energy(k), response]),) * 2, 1e-9)


@pytest.mark.any_jax
def test_ctmrg_from_padded_bonds_has_onsager_s_specific_heat():
    second = jax.jit(jax.grad(jax.grad(lambda k: ising(k, 16, 60)[0])))
    for k in 0.2, 0.3, 0.55, 1.0:
        expected = (onsager_s_energy(k + 1e-5) - onsager_s_energy(k - 1e-5)) / 2e-5
        assert second(k) == pytest.approx(expected, 1e-6)


def test_a_pullback_can_be_transposed_again():
    """JAX's iterative solvers do so, in the gradient of a fixed point."""
    matrix, change = with_singular_values([2.0, 2, 1], (4, 3)), random((4, 3))
    pullback = jax.vjp(lambda x: rebuilt(x, None, "both"), matrix)[1]
    assert_close(jax.jit(jax.linear_transpose(pullback, matrix))((change,)), change)


@pytest.mark.parametrize("size", [1e-35, 1e36])
@pytest.mark.any_jax
def test_gradients_at_the_ends_of_the_range(size):
    def loss(matrix):
        return jnp.sum(
            (rebuilt(matrix) + jnp.matmul(*qr("ab->ax,xb", matrix))) * weights
        )

    weights = random((4, 4), "float32", 1)
    matrix = with_singular_values(size * np.array([4, 3, 2, 1]), (4, 4), "float32")
    assert error(jax.grad(loss)(matrix), 2 * weights) < 1e-4


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 6), "float64"), ((7, 5), "complex128")]
)
def test_qr_s_gradient_along_changes_that_raise_the_rank(shape, dtype):
    def loss(matrix, weights, read):
        q, r = qr("ab->ax,xb", matrix)
        return jnp.sum(q @ jnp.where(read, r, 0) * weights).real

    gradients = jax.jit(jax.vmap(jax.grad(loss), (0, None, None)))
    weights, bond = random(shape, dtype), min(shape)
    everywhere = np.ones((bond, shape[1]), bool)
    # Values of exactly zero would leave pivots that depend on the solver.
    spectra = [np.where(np.arange(bond) < rank, 1, 1e-14) for rank in (1, 2, 3)]
    low = [with_singular_values(values, shape, dtype) for values in spectra]
    for read in everywhere, np.triu(everywhere):
        for found in gradients(np.stack(low), weights, read):
            assert_close(found, weights, 1e-10)
    # These weights give `q @ r` a triangular cotangent too, where the pivots are zero.
    padded = np.zeros((3, *shape), dtype)
    padded[:, 0, 0], weights = 1, np.triu(weights)
    assert_close(gradients(padded, weights, everywhere)[0], weights)


@pytest.mark.any_jax
def test_qr_magnifies_no_rounding_error_of_a_loss_that_ignores_such_changes():
    def loss(matrix):
        q, r = qr("ab->ax,xb", matrix)
        return jnp.sum(q @ turn @ (turn.T @ r) * weights) + jnp.sum(q**2)

    matrix = with_singular_values([1, 1, 1e-15, 1e-15], (7, 4))
    turn, weights = isometry(4, 4, "float64", 0), matrix @ random((4, 4))
    assert_close(jax.jit(jax.grad(loss))(matrix), weights, 1e-10)


@pytest.mark.any_jax
def test_qr_s_second_derivative_along_a_path_that_keeps_the_rank():
    def loss(t, rebuild):
        matrix = (left + t * left[::-1]) @ (right + t * right[:, ::-1])
        return jnp.sum(jnp.sin(rebuild(matrix) + weights))

    left, right, weights = random((7, 2)), random((2, 4)), random((7, 4))
    for outer in jax.jacfwd, jax.grad:
        second = jax.jit(outer(jax.grad(loss)), static_argnums=1)
        found = second(0.0, lambda x: jnp.matmul(*qr("ab->ax,xb", x)))
        assert found == pytest.approx(float(second(0.0, lambda x: x)), 1e-10)


def test_qr_s_second_derivative_is_nan_only_past_a_misplaced_dependent_column():
    def loss(t, matrix):
        return jnp.sum(jnp.matmul(*qr("ab->ax,xb", t * matrix)) ** 2) / 2

    second, ordered = jax.jit(jax.hessian(loss)), np.diag([1.0, 2, 0])
    assert second(1.0, ordered) == pytest.approx(5)
    assert np.isnan(second(1.0, ordered[:, ::-1]))


@pytest.mark.any_jax
def test_qr_of_a_singular_matrix_with_no_small_pivot():
    matrix, weights = np.eye(80) - np.triu(np.ones((80, 80)), 1), random((80, 80))
    matrix = isometry(80, 80, "float64", 0) @ matrix
    for found in in_both_modes(lambda x: jnp.matmul(*qr("ab->ax,xb", x)))(
        matrix, weights
    ):
        assert error(found, weights) < 1e-3
