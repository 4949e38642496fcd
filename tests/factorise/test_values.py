"""The values of `svd`, `qr` and `eigh`: notation, gauge, truncation and bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import P
from jax.sharding import AxisType, NamedSharding

from jax_cutensor import accelerate, eigh, explain, funm, qr, svd
from jax_cutensor._algorithms.solvers import builtin
from jax_cutensor._factorise import budget, problems, subspace
from jax_cutensor._factorise.control import replace_if
from jax_cutensor._factorise.leading import by_iteration
from tests.helpers import abstract, assert_close, cuda_program, equations, random, widen
from tests.random_factorisations import checking, drawing
from tests.random_factorisations.drawing import with_eigenvalues, with_singular_values

SIDE, RANK = 192, 6  # Large enough to iterate.
PLACES = np.arange(1.0, SIDE + 1)
FALLING, FLAT = PLACES**-2, 1 - PLACES / SIDE / 100


def square(values, seed=0):
    return with_singular_values(values, (SIDE, SIDE), seed=seed)


def truncated(matrix):
    return svd("ab->ax,xb", matrix, RANK)


def cut(matrix):
    """The best approximation of the rank, by LAPACK."""
    u, s, vh = np.linalg.svd(matrix)
    return (u[:, :RANK] * s[:RANK]) @ vh[:RANK]


def rebuilt(matrix):
    u, s, vh = truncated(matrix)
    return (u * s) @ vh


@pytest.mark.parametrize("setting", range(4))
@pytest.mark.any_jax
def test_every_kind_of_spectrum_agrees_with_lapack_and_finite_differences(setting):
    stride = len(checking.SETTINGS)
    seeds = range(setting, stride * len(drawing.SPECTRA), stride)
    assert sum(map(checking.check, seeds)) >= 5


def test_each_factor_s_axes_come_in_the_order_written():
    tensor = random((2, 3, 4, 5), "complex128")
    u, s, vh = svd("a b c d -> c x a, d b x", tensor, rank=100)
    assert (u.shape, s.shape, vh.shape) == ((4, 8, 2), (8,), (5, 3, 8))
    assert_close(np.einsum("cxa,x,dbx->abcd", u, s, vh), tensor)
    q, r = qr("...d->x...,dx", tensor)
    assert_close(np.einsum("xabc,dx->abcd", q, r), tensor)
    assert_close(np.einsum("xabc,yabc->xy", q.conj(), q), np.eye(5))


def test_eigh_keeps_the_largest_magnitudes_of_the_hermitian_part():
    values = np.array([-5.0, -2, -1, 0.5, 2, 4])
    skew = random((6, 6), "complex128")
    matrix = with_eigenvalues(values, "complex128")
    tensor = (matrix + skew - skew.conj().T).reshape(2, 3, 2, 3).transpose(2, 1, 3, 0)
    w, v, lost = eigh("cbda->xab", tensor, rank=3, return_discarded=True)
    assert_close(w, np.array([-5, 2, 4]))  # Of -2 and 2, the positive one is kept.
    vectors = v.reshape(3, 6).T
    assert_close(matrix @ vectors, vectors * w)
    assert_close(lost, 5.25 / 50.25)


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_r_is_triangular_with_a_positive_diagonal_at_any_scale(shape):
    matrix = random(shape, "complex128")
    for scale in (1, 1e300, 1e-290):
        q, r = map(np.asarray, qr("ab->ax,xb", scale * matrix))
        assert_close(q @ (r / scale), matrix)
        assert not np.tril(r, -1).any()
        assert not np.diagonal(r).imag.any()
        assert (np.diagonal(r).real > 0).all()


def test_a_cutoff_zeroes_triplets_and_adds_to_the_discarded_weight():
    values = np.array([2, 1, 1e-3, 1e-10, 1e-11])
    matrix = with_singular_values(1e200 * values, (6, 5))
    run = jax.jit(lambda x, c: svd("ab->ax,xb", x, 4, c, return_discarded=True))
    u, s, vh, lost = run(matrix, 1e-2)
    assert_close(s / 1e200, np.array([2, 1, 0, 0]))
    assert np.any(u, axis=0).tolist() == np.any(vh, axis=1).tolist() == [1, 1, 0, 0]
    assert float(lost) == pytest.approx(1e-6 / (5 + 1e-6), rel=1e-9)
    assert float(run(matrix, 0.0)[3]) == pytest.approx(1e-22 / 5, rel=1e-3, abs=0)
    assert run(0 * matrix, 0.5)[3] == 0


@pytest.mark.parametrize("cutoff", [2.0, -0.5, np.nan])
def test_a_traced_cutoff_out_of_range_gives_nans(cutoff):
    results = cut_off(np.diag([2.0, 1]), cutoff)
    assert all(np.isnan(x).all() for x in results)


@jax.jit
def cut_off(matrix, cutoff):
    return svd("ab->ax,xb", matrix, None, cutoff, return_discarded=True)


@pytest.mark.parametrize(
    ("absorb", "powers"),
    [
        ("left", (1, 0)),
        (" Right", (0, 1)),
        ("BOTH", (0.5, 0.5)),
        ([-0.5, 2], (-0.5, 2)),
    ],
)
@pytest.mark.mostly_any_jax
def test_the_factors_absorb_powers_of_the_values_that_are_kept(absorb, powers):
    matrix = with_singular_values([300.0, 200, 100, 1, 0], (6, 5), "complex128")
    keywords = {"rank": 4, "cutoff": 0.1, "return_discarded": True}
    u, s, vh, lost = svd("ab->ax,bx", matrix, **keywords)
    left, right = (np.r_[np.array([300.0, 200, 100]) ** p, 0] for p in powers)
    found = svd("ab->ax,bx", matrix, absorb=absorb, **keywords)
    assert_close(found, (u * left, s, vh * right, lost))
    assert not found[0][:, 3].any()


def test_a_zero_stays_zero_under_a_negative_power():
    u, _, vh = svd("ab->ax,xb", np.diag([4.0, 0]), absorb=(-0.5, -0.5))
    assert_close(u @ vh, np.diag([0.25, 0]))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_funm_has_the_tensor_s_axes_and_follows_traced_values(dtype):
    matrix, skew = (random((6, 6), dtype, seed) for seed in (0, 1))
    matrix += matrix.conj().T
    tensor = (matrix + skew - skew.conj().T).reshape(2, 3, 2, 3).transpose(2, 1, 3, 0)

    def evolution(time):
        gate = funm("cbda->ab", tensor, lambda w: jnp.exp(-1j * time * w))
        return gate.transpose(3, 1, 0, 2).reshape(6, 6)

    times = np.array([0, 0.5], np.finfo(dtype).dtype)
    found = jax.jit(jax.vmap(lambda t: jax.jvp(evolution, (t,), (jnp.ones_like(t),))))(
        times
    )
    gates = np.stack([scipy.linalg.expm(-1j * t * widen(matrix)) for t in times])
    assert found[0].dtype == np.result_type(dtype, np.complex64)
    assert_close(found, (gates, -1j * matrix @ gates))


def test_funm_of_a_step_and_of_other_types():
    projector = funm("ab->a", np.array([[0, 2], [2, 0]]), lambda w: w > 0)
    assert_close(projector, np.full((2, 2), 0.5))
    assert funm("ab->a", jnp.eye(2, dtype="bfloat16"), jnp.exp).dtype == "bfloat16"
    assert funm("ab->a", np.ones((0, 0)), jnp.exp).shape == (0, 0)


@pytest.mark.parametrize(
    ("subscripts", "function", "error", "message"),
    [
        ("abcd->abx", jnp.exp, ValueError, "'x'.*only the labels of the matrix's rows"),
        ("abcd->a", jnp.exp, ValueError, "funm needs a square matrix"),
        ("abcd->ab", "exp", TypeError, "function of one number.*is a str"),
        ("abcd->ab", lambda w: jnp.stack([w, w]), ValueError, r"shape \(2,\)"),
    ],
)
def test_funm_s_bad_arguments(subscripts, function, error, message):
    with pytest.raises(error, match=message):
        funm(subscripts, np.ones((2, 2, 2, 2)), function)


@pytest.mark.parametrize("name", ["svd", "eigh"])
def test_another_solver_runs_if_jax_s_does_not_converge(name, monkeypatch):
    def giving_up(*arguments, **keywords):
        is_named = keywords.keys() & {"algorithm", "implementation"}
        return tuple(
            x if is_named else x * np.nan for x in solver(*arguments, **keywords)
        )

    solver, values = getattr(jax.lax.linalg, name), np.arange(1.0, 12)
    monkeypatch.setattr(jax.lax.linalg, name, giving_up)
    jax.clear_caches()
    matrix = with_eigenvalues(values)
    if name == "svd":
        assert_close(svd("ab->ax,xb", matrix)[1], values[::-1])
    else:
        assert_close(eigh("ab->ax", matrix)[0], values)


@pytest.mark.parametrize("shape", [(512, 32), (32, 512)])
def test_a_thin_matrix_gets_no_square_factor_on_a_gpu(shape):
    def factorise(matrix):
        return svd("ab->ax,xb", matrix)

    assert "512x512" not in cuda_program(factorise, abstract(shape))
    u, s, vh = factorise(random(shape, "complex128"))
    assert_close((u * s) @ vh, random(shape, "complex128"))


@pytest.mark.parametrize(
    ("given", "expected"), [("int32", "float64"), ("bfloat16", "bfloat16")]
)
def test_other_types_under_strict_promotion(given, expected):
    with jax.numpy_dtype_promotion("strict"):
        results = svd("ab->ax,xb", np.diag([1, 3]).astype(jnp.dtype(given)))
    assert {x.dtype.name for x in results} == {expected}
    assert results[1].tolist() == [3, 1]


def test_empty_tensors_have_empty_bonds():
    def shapes(function, *arguments):
        return [x.shape for x in function(*arguments)]

    assert shapes(svd, "ab->ax,xb", np.ones((0, 3)), 2, 0.1) == [(0, 0), (0,), (0, 3)]
    assert shapes(qr, "ab->ax,xb", np.ones((3, 0))) == [(3, 0), (0, 0)]
    assert shapes(eigh, "ab->ax", np.ones((0, 0))) == [(0,), (0, 0)]


@pytest.mark.any_jax
def test_the_gauge_does_not_depend_on_rounding():
    """The matrix has multiplets, one across the cut, and vectors with tied entries."""
    half = with_eigenvalues(np.array([5.0, 5, -4, -4, 3, 3, 3, 1]), "complex128")
    matrix = np.kron(half, np.array([[1, -1], [-1, 1]]))
    for factorise in (
        functools.partial(svd, "ab->ax,xb", rank=6),
        functools.partial(eigh, "ab->ax", rank=6),
    ):
        first = factorise(matrix)
        for seed in range(5):
            noise = 1e-15 * random(matrix.shape, "complex128", seed)
            assert_close(factorise(matrix + noise), first, 1e-9)
    vectors = np.asarray(first[1])
    pivots = vectors[np.argmax(abs(vectors) > 0.99 * abs(vectors).max(0), 0), range(6)]
    assert_close(pivots, abs(pivots))


@pytest.mark.any_jax
def test_iterating_gives_the_full_factorisation_s_gauge_and_repeats():
    matrix = square(np.ceil(PLACES / 4) ** -3)
    u, s, vh = svd("ab->ax,xb", matrix)
    assert_close(truncated(matrix), (u[:, :RANK], s[:RANK], vh[:RANK]), 1e-9)
    assert_close(truncated(matrix), truncated(matrix), 0)


@pytest.mark.any_jax
def test_a_falling_spectrum_is_iterated_and_a_flat_one_is_soon_given_up():
    @jax.jit
    def run(matrix):
        prices = budget.prices(matrix, RANK, "svd")
        spent = subspace.iterate(matrix, RANK, prices).spent
        return by_iteration(problems.SINGULAR, matrix, RANK)[1], spent

    for values in (FALLING, 0.1**PLACES, 1.0 * (PLACES < 4), 0 * PLACES):
        assert run(square(values))[0]
    for values in (FLAT, 1 + 0 * PLACES, np.where(PLACES < 4, 1, 0.5)):
        is_accurate, spent = run(square(values))
        assert not is_accurate
        assert spent < 0.15


def test_a_solver_s_drift_is_polished_away():
    values = np.repeat(0.5 ** np.arange(SIDE // 2), 2)
    matrix = square(values)
    u, s, vh = np.linalg.svd(matrix)
    drift = 1 + 1e-12 * random((SIDE,))
    u, s, vh = builtin.polished(matrix, u / drift, s * drift, vh * drift[:, None])
    v = vh.T
    assert_close((s, u.T @ u, v.T @ v), (values, np.eye(SIDE), np.eye(SIDE)), 2e-14)
    assert_close((u * s) @ v.T, matrix, 2e-14)


@pytest.mark.any_jax
def test_eigh_is_iterated_too():
    places = np.arange(1.0, 1025)
    matrix = np.diag((-1) ** places * places**-3)
    spectrum, is_accurate = jax.jit(by_iteration, static_argnums=(0, 2))(
        problems.HERMITIAN, matrix, 4
    )
    assert is_accurate
    assert_close(spectrum.values[:4], np.diag(matrix)[:4])


def test_a_batch_skips_a_branch_that_none_of_it_needs():
    calls = []

    def costly(x):
        jax.debug.callback(lambda: calls.append(1))
        return -x

    run = jax.jit(jax.vmap(jax.vmap(lambda x: replace_if(x > 5, lambda: costly(x), x))))
    assert run(np.array([[1, 2], [3, 4]])).tolist() == [[1, 2], [3, 4]]
    jax.effects_barrier()
    assert not calls
    assert run(np.array([[1, 2], [3, 7]])).tolist() == [[1, 2], [3, -7]]
    jax.effects_barrier()
    assert calls


def squared_overlap(matrix):
    return jnp.sum(rebuilt(matrix) * random((SIDE, SIDE))) ** 2


def check_squared_overlap(matrix, value, gradient):
    """Compares with LAPACK, and with its central difference along one direction."""
    direction, step = random(matrix.shape, seed=1), 1e-8
    behind, at, ahead = (
        np.sum(cut(matrix + h * direction) * random(matrix.shape)) ** 2
        for h in (-step, 0, step)
    )
    assert float(value) == pytest.approx(at, rel=1e-8)
    assert np.vdot(gradient, direction) == pytest.approx(
        (ahead - behind) / 2 / step, 1e-4
    )


@pytest.mark.any_jax
def test_each_example_of_a_batch_goes_its_own_way():
    batch = np.stack([square(FALLING), square(FLAT), square(FALLING), square(FALLING)])
    batch[2, 3, 4], batch[3, 5, 6] = np.nan, np.inf
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(squared_overlap)))(batch)
    for index in (0, 1):
        check_squared_overlap(batch[index], values[index], gradients[index])
    assert np.isnan(values[2:]).all()
    assert np.isnan(gradients[2:]).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_entry_makes_every_result_nan(bad):
    matrix = np.eye(3)
    matrix[2, 2] = bad
    results = svd("ab->ax,xb", matrix, 2, 0.1, return_discarded=True)
    for result in (
        *results,
        *qr("ab->ax,xb", matrix),
        *eigh("ab->ax", matrix),
        funm("ab->a", matrix, jnp.sign),
    ):
        assert np.isnan(result).all()


def all_three(matrix):
    """A real number that depends on each factorisation."""
    u, s, vh, lost = svd("ab->ax,xb", matrix, RANK, 1e-6, return_discarded=True)
    q, r = qr("ab->ax,xb", matrix[:, :4])
    w, v = eigh("ab->ax", matrix, RANK)
    return sum(x.real.sum() for x in (u, s, vh, lost, q, r, w, v))


def with_functions(matrix):
    left, _, right = svd("ab->ax,xb", matrix, absorb="both")
    y = funm("ab->a", matrix, jnp.exp)
    return all_three(matrix) + sum(x.real.sum() for x in (left, right, y))


def test_no_product_may_use_tf32_and_no_type_is_promoted():
    second = jax.grad(lambda x: abs(jax.grad(with_functions)(x)).sum())
    with (
        jax.default_matmul_precision("tensorfloat32"),
        jax.numpy_dtype_promotion("strict"),
    ):
        found = equations(second, abstract((SIDE, SIDE), "complex64"))
    precisions = {x.params["precision"] for x in found if "dot_gen" in x.primitive.name}
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}


def test_under_accelerate_and_explain():
    matrix = square(FALLING)
    actual = jax.jit(jax.value_and_grad(accelerate(squared_overlap)))(matrix)
    check_squared_overlap(matrix, *actual)
    report = explain(jax.grad(all_three), matrix)
    assert {"SVD", "QR", "eigh"} <= {part.kind for part in report.parts}


def mesh_of(axis_type):
    devices = jax.devices("cpu")
    return jax.make_mesh((2, 2), ("i", "j"), (axis_type,) * 2, devices=devices)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.mostly_any_jax
def test_a_sharded_operand(axis_type):
    matrix = square(FALLING)
    sharded = jax.device_put(matrix, NamedSharding(mesh_of(axis_type), P("i", "j")))
    u, s, vh = map(np.asarray, truncated(sharded))
    assert_close((u * s) @ vh, cut(matrix), 1e-12)
    assert_close(np.matmul(*qr("ab->ax,xb", sharded)), matrix)
    assert jax.eval_shape(jax.grad(with_functions), sharded).shape == matrix.shape


def test_a_batch_that_is_divided_among_devices():
    def loss(matrix):
        q, r = qr("ab->ax,xb", matrix)
        return jnp.sum((q @ r) ** 2) / 2

    batch = random((2, 4, 3))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        gradients = jax.jit(jax.vmap(jax.grad(loss)))(jax.device_put(batch, P("i")))
    assert_close(gradients, batch)


def test_each_device_of_a_shard_map_factorises_its_own_matrix():
    def mapped(function):
        specs = {"in_specs": P("i"), "out_specs": P("i")}
        return jax.jit(jax.shard_map(function, mesh=mesh_of(AxisType.Auto), **specs))

    stack = np.concatenate([square(FALLING), square(FLAT)])
    expected = np.concatenate([cut(square(FALLING)), cut(square(FLAT))])
    assert_close(mapped(rebuilt)(stack), expected, 1e-10)
    assert jax.eval_shape(mapped(jax.grad(with_functions)), stack).shape == stack.shape


@pytest.mark.parametrize(
    ("function", "subscripts", "keywords", "error", "message"),
    [
        (svd, [0, 1], {}, TypeError, "must be a string"),
        (svd, "abc", {}, ValueError, "one term before '->' and 2 after"),
        (qr, "abc->abx", {}, ValueError, "and 2 after"),
        (eigh, "abc->abx,xc", {}, ValueError, "and 1 after"),
        (svd, "ab,c->abx,xc", {}, ValueError, "one term before"),
        (svd, "ab->ax,xb", {}, ValueError, "of 3 axes, but 2 label"),
        (svd, "abc->a.x,xc", {}, ValueError, "stray '.'"),
        (svd, "aab->ax,xb", {}, ValueError, "'a' repeats"),
        (svd, "abc->abxx,xc", {}, ValueError, "'x' repeats"),
        (svd, "abc->ab,c", {}, ValueError, "one new label.*none"),
        (svd, "abc->abx,yc", {}, ValueError, r"one new label.*\['x', 'y'\]"),
        (qr, "abc->abx,c", {}, ValueError, "bond 'x'.*both factors"),
        (svd, "abc->ax,xc", {}, ValueError, "'b'.*in neither factor"),
        (svd, "abc->abx,axc", {}, ValueError, "'a'.*both factors.*vmap"),
        (eigh, "abc->ax", {}, ValueError, r"square.*\(2,\).*\(3, 6\)"),
        (svd, "abc->abx,xc", {"rank": 0}, ValueError, "at least 1, but is 0"),
        (eigh, "abc->abx", {"rank": 2.0}, TypeError, "rank must be an integer"),
        (svd, "abc->abx,xc", {"rank": True}, TypeError, "rank must be an integer"),
        (svd, "abc->abx,xc", {"cutoff": -0.1}, ValueError, "from 0 to 1"),
        (svd, "abc->abx,xc", {"cutoff": 2}, ValueError, "from 0 to 1"),
        (svd, "abc->abx,xc", {"cutoff": np.nan}, ValueError, "from 0 to 1"),
        (svd, "abc->abx,xc", {"cutoff": "0.1"}, TypeError, "cutoff must be a real"),
        (svd, "abc->abx,xc", {"cutoff": [0.1]}, TypeError, "cutoff must be a real"),
        (svd, "abc->abx,xc", {"absorb": "up"}, ValueError, "'left', 'right', 'both'"),
        (svd, "abc->abx,xc", {"absorb": 0.5}, TypeError, "or two powers"),
        (svd, "abc->abx,xc", {"absorb": (1j, 0)}, TypeError, "or two powers"),
        (svd, "abc->abx,xc", {"absorb": (np.inf, 0)}, ValueError, "must be finite"),
        (svd, "abc->abx,xc", {"return_discarded": 1}, TypeError, "must be a bool"),
    ],
)
def test_bad_arguments_raise_while_tracing(
    function, subscripts, keywords, error, message
):
    with pytest.raises(error, match=message):
        jax.eval_shape(
            lambda x: function(subscripts, x, **keywords), abstract((2, 3, 6))
        )


def test_eigh_refuses_axes_that_pair_up_wrongly():
    with pytest.raises(ValueError, match=r"rows of shape \(3, 2\).*shape \(2, 3\)"):
        eigh("abcd->bax", np.ones((2, 3, 2, 3)))


def test_a_rank_and_a_cutoff_may_be_arrays():
    rank, cutoff = jnp.array(2), jnp.array(0.5, "bfloat16")
    shapes = jax.eval_shape(lambda x: svd("ab->ax,xb", x, rank, cutoff), np.eye(3))
    assert shapes[1].shape == (2,)


def test_a_traced_rank_and_a_list_are_refused():
    with pytest.raises(TypeError, match="static argument"):
        jax.jit(lambda rank: svd("ab->ax,xb", np.eye(2), rank))(1)
    with pytest.raises(TypeError, match="is a list"):
        qr("ab->ax,xb", [[1.0]])
