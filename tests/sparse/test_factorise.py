"""`sparse.svd`, `qr` and `eigh`, against the dense functions."""

import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.extend.backend import get_backend

from jax_cutensor import eigh, qr, sparse, svd
from jax_cutensor._factorise import gauge
from jax_cutensor._factorise.problems import Spectrum
from jax_cutensor.sparse import BlockSparse, Leg
from jax_cutensor.sparse._blocks import programs
from jax_cutensor.sparse._factorisations import padded
from tests.helpers import assert_close, primitives, random
from tests.sparse.symmetric import (
    MODULI,
    allowed,
    dense,
    draw_leg,
    draw_tensor,
    of_blocks,
)


def drawn(seed, largest=2):
    rng = np.random.default_rng(seed)
    legs = [draw_leg(rng, MODULI[seed % len(MODULI)], largest) for _ in range(3)]
    return draw_tensor(rng, legs, ["float64", "complex128"][seed % 2])


def square(seed):
    """Axes 2 and 3 are the duals of axes 0 and 1. It is not Hermitian."""
    rng, modulus = np.random.default_rng(seed), MODULI[seed % len(MODULI)]
    legs = [draw_leg(rng, modulus, 1), draw_leg(rng, modulus, 2)]
    neutral = (0, 0) if isinstance(modulus, tuple) else 0
    legs += [leg.dual() for leg in legs]
    return draw_tensor(rng, legs, ["float64", "complex128"][seed % 2], neutral)


def assert_isometry(vectors):
    assert_close(
        vectors.conj().T @ vectors, np.eye(vectors.shape[1], dtype=vectors.dtype)
    )


def assert_symmetric(factor):
    assert factor.coordinates == allowed(factor.legs, factor.total)


@pytest.mark.parametrize("seed", range(10))
def test_svd_keeps_the_largest_values_over_all_sectors(seed):
    tensor = drawn(seed)
    matrix = dense(tensor).transpose(2, 0, 1).reshape(-1, tensor.shape[1])
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    rank = max(1, np.linalg.matrix_rank(matrix) - 1)
    u, s, vh, lost = sparse.svd("abc->cxa,bx", tensor, rank, return_discarded=True)
    assert_symmetric(u)
    assert_symmetric(vh)
    assert (vh.total, vh.legs[1]) == (tensor.total, u.legs[1].dual())
    assert_close(np.sort(dense(s))[::-1], values[:rank])
    assert_close(lost, (values[rank:] ** 2).sum() / (values**2).sum())
    assert_isometry(dense(vh))
    product = np.einsum("cxa,x,bx->cab", *map(dense, (u, s, vh)))
    best = left[:, :rank] * values[:rank] @ right[:rank]
    assert_close(product.reshape(best.shape), best)


@pytest.mark.parametrize(
    ("seed", "subscripts"), [(1, "abc->ax,xbc"), (2, "abc->cax,xb")]
)
def test_svd_has_the_phases_of_the_dense_one(seed, subscripts):
    tensor = drawn(seed)
    u, s, vh = map(dense, sparse.svd(subscripts, tensor))
    order = np.argsort(-s)
    expected = svd(subscripts, dense(tensor), rank=len(s))
    assert_close((u[..., order], s[order], vh[order]), expected, 1e-11)


@pytest.mark.parametrize("seed", range(10))
def test_qr(seed):
    tensor = drawn(seed)
    subscripts = ["abc->xca,xb", "abc->xa,xcb", "abc->xabc,x"][seed % 3]
    q, r = sparse.qr(subscripts, tensor)
    assert_symmetric(q)
    assert_symmetric(r)
    assert_close(np.einsum(f"{subscripts[5:]}->abc", dense(q), dense(r)), dense(tensor))
    assert_isometry(dense(q).reshape(q.shape[0], -1).T)
    rows = dense(r).reshape(r.shape[0], -1)
    for sector in np.split(rows, np.cumsum(r.sections[0])[:-1]):
        triangle = sector[:, sector.any(axis=0)]
        assert not np.tril(triangle, -1).any()
        assert_close(np.diagonal(triangle).real, abs(np.diagonal(triangle)))


@pytest.mark.parametrize("seed", range(5))
def test_eigh_keeps_the_largest_magnitudes_over_all_sectors(seed):
    tensor = square(seed)
    side = tensor.shape[0] * tensor.shape[1]
    matrix = dense(tensor).reshape(side, side)
    values, vectors = np.linalg.eigh((matrix + matrix.conj().T) / 2)
    kept = np.sort(np.argsort(-abs(values))[:5])
    w, v, lost = sparse.eigh("abcd->xab", tensor, 5, return_discarded=True)
    assert_symmetric(v)
    assert_close(np.sort(dense(w)), values[kept])
    assert_close(lost, 1 - (values[kept] ** 2).sum() / (values**2).sum())
    for section in np.split(dense(w), np.cumsum(w.sections[0])[:-1]):
        assert (np.diff(section) > 0).all()
    ours, theirs = dense(v).reshape(5, side).T, vectors[:, kept]
    assert_close(
        ours * dense(w) @ ours.conj().T, theirs * values[kept] @ theirs.conj().T
    )


def low_rank(height, width, rank, dtype):
    """Its last rows and its first column are zero, like the padding."""
    left, right = random((height, rank), dtype, 1), random((rank, width), dtype, 2)
    left[-2:], right[:, 0] = 0, 0
    return left @ right


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.any_jax
def test_padding_never_leaks_into_the_vectors_of_zero_values(dtype):
    shapes = [(9, 5, 2), (5, 9, 1), (7, 7, 0), (30, 31, 12), (31, 28, 20), (32, 32, 3)]
    tensor = of_blocks(*(low_rank(*shape, dtype) for shape in shapes))
    u, s, vh = map(dense, sparse.svd("ab->ax,xb", tensor))
    q, r = map(dense, sparse.qr("ab->ax,xb", tensor))
    hermitian = of_blocks(
        *(
            x @ x.conj().T * (-1) ** len(x)
            for x in (low_rank(*s, dtype) for s in shapes)
        )
    )
    w, v = map(dense, sparse.eigh("ab->ax", hermitian))
    for vectors in u, vh.T, q, v:
        assert_isometry(vectors)
    assert_close(u * s @ vh, dense(tensor))
    assert_close(q @ r, dense(tensor))
    assert_close(v * w @ v.conj().T, dense(hermitian))
    gradient = jax.grad(
        lambda x: sum(y.data.real.sum() for y in sparse.svd("ab->ax,xb", x)[::2])
    )
    assert np.isfinite(gradient(tensor).data).all()


def test_vectors_that_a_solver_leaves_in_the_padding_are_replaced():
    vectors = np.linalg.qr(random((8, 8)))[0]
    vectors = np.linalg.qr(np.hstack([np.eye(8, 5) @ random((5, 2)), vectors]))[0]
    spectrum = Spectrum(np.zeros(8), (vectors, vectors))
    left, right = map(np.asarray, jax.jit(gauge.confine)(spectrum, (6, 5)).sides)
    assert_isometry(left[:6, :5])
    assert_isometry(right[:5, :5])
    assert_close(left[:, :2], vectors[:, :2])


@pytest.mark.parametrize("name", ["svd", "eigh"])
@pytest.mark.any_jax
def test_the_vectors_of_zero_values_stay_orthogonal_to_the_others(name):
    """Each sector has one zero value, so its vector has a true derivative."""
    roots = [random((n, n - 1), seed=n) for n in range(2, 9)]
    tensor = of_blocks(*(x @ x.T for x in roots))
    halves = [x @ random(x.T.shape, seed=1) for x in roots]
    change = of_blocks(*(x + x.T for x in halves))

    def overlaps(x):
        if name == "eigh":
            sides = [sparse.eigh("ab->ax", x)[1]]
        else:
            sides = sparse.svd("ab->ax,bx", x)[::2]
        return [side.todense().T @ side.todense() for side in sides]

    for found in jax.jvp(overlaps, (tensor,), (change,))[1]:
        assert np.abs(found).max() < 1e-8


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_truncation_does_not_drop_a_sector_that_is_not_finite(bad):
    tensor = of_blocks(np.diag([3.0, 2]), np.diag([1, bad]))
    assert np.isnan(sparse.svd("ab->ax,xb", tensor, 2)[1].data).any()
    assert np.isnan(sparse.svd("ab->ax,xb", tensor, 1, 0.5)[1].data).all()
    assert np.isnan(sparse.eigh("ab->ax", tensor, 2)[0].data).any()


def test_sectors_of_several_common_shapes():
    tensor = of_blocks(
        random((3, 100)), random((70, 20), seed=1), random((4, 4), seed=2)
    )
    u, s, vh = map(dense, sparse.svd("ab->ax,xb", tensor))
    assert_close(u * s @ vh, dense(tensor))
    assert_close(np.sort(s)[::-1], np.linalg.svd(dense(tensor))[1][:27])


def test_the_common_shapes_are_few_and_hold_their_matrices():
    sides = np.unique(np.geomspace(1, 1000, 60).astype(int)).tolist()
    shapes = {x: padded.common_shape(*x) for x in itertools.product(sides, sides)}
    assert all(m <= big[0] and n <= big[1] for (m, n), big in shapes.items())
    assert len({tuple(sorted(x)) for x in shapes.values()}) < 25


def test_cutoff_and_a_leg_as_rank():
    tensor = of_blocks(np.diag([1.0, 8, 0.1]), np.diag([4.0, 2]), np.diag([0.5]))

    def kept(**keywords):
        u, s, _ = sparse.svd("ab->ax,xb", tensor, **keywords)
        return u.legs[1].charges, u.legs[1].extents, np.round(s.data, 9).tolist()

    assert kept(cutoff=0.1) == ((0, 1), (2, 2), [8, 1, 4, 2])
    assert kept(cutoff=0.3, rank=5) == kept(rank=2) == ((0, 1), (1, 1), [8, 4])
    assert kept(rank=99) == kept()
    wanted = Leg([2, 7, 0], [5, 1, 2])
    assert kept(rank=wanted) == ((2, 7, 0), (1, 0, 2), [0.5, 8, 1])
    assert kept(rank=wanted, cutoff=0.1) == ((2, 7, 0), (0, 0, 2), [8, 1])


def test_a_leg_with_the_bond_s_charges_negated_or_shifted_is_refused():
    a, spin = Leg([0, 1], [2, 2]), Leg([0, 1], [1, 1])
    legs = [a, spin, Leg([0, 1, 2], [2, 4, 2], -1)]
    site = sparse.random(jax.random.key(0), legs)
    both_sets = r"charges \[0, 1\], but the bond has the charges \[-1, 0\]"
    with pytest.raises(ValueError, match=both_sets + r".*Leg\(\[0, -1\], \[2, 2\]"):
        sparse.svd("asb->xsb,ax", site, rank=a)
    with pytest.raises(ValueError, match=r"charges \[5\].*only 0 of the 3"):
        sparse.svd("asb->xsb,ax", site, rank=Leg([5], [3]))
    charged = sparse.random(jax.random.key(0), legs, total=-1)
    with pytest.raises(ValueError, match=r"Leg\(\[-1, -2\], \[2, 2\]"):
        sparse.svd("asb->xsb,ax", charged, rank=a)
    fitting = Leg([0, -1], [2, 2])
    assert sparse.svd("asb->xsb,ax", site, fitting, return_discarded=True)[3] == 0


@pytest.mark.parametrize("absorb", ["left", "both", (-0.5, 1)], ids=str)
def test_absorbing_is_weighing_each_factor(absorb):
    tensor = of_blocks(random((2, 5), "complex128"), random((4, 3), "complex128"))
    u, s, vh, lost = sparse.svd("ab->ax,bx", tensor, 4, return_discarded=True)
    found = sparse.svd("ab->ax,bx", tensor, 4, absorb=absorb, return_discarded=True)
    p, q = {"left": (1, 0), "both": (0.5, 0.5)}.get(absorb, absorb)
    assert (found[0].legs, found[2].legs) == (u.legs, vh.legs)
    expected = dense(u) * dense(s) ** p, dense(s), dense(vh) * dense(s) ** q, lost
    assert_close((*map(dense, found[:3]), found[3]), expected)


@pytest.mark.parametrize("absorb", ["right", "both"])
@pytest.mark.any_jax
def test_absorbed_factors_follow_any_change_at_equal_and_zero_values(absorb):
    tensor = of_blocks(np.eye(3, 5), np.zeros((4, 2)), np.diag([1.0, 0, 0]))
    change = jax.tree.map(lambda x: random(x.shape), tensor)

    def rebuilt(x):
        u, _, vh = sparse.svd("ab->ax,xb", x, absorb=absorb)
        return sparse.contract("ax,xb->ab", u, vh)

    value, found = jax.jvp(rebuilt, (tensor,), (change,))
    assert_close(value, tensor, 1e-11)  # A derivative lifts the zeros.
    assert_close(found, change)
    assert_close(jax.jit(lambda x: jax.vjp(rebuilt, x)[1](change))(tensor), change)


@pytest.mark.parametrize("seed", range(2))
def test_funm_never_sees_the_padding(seed):
    tensor = square(seed)
    side = tensor.shape[0] * tensor.shape[1]
    matrix = dense(tensor).reshape(side, side)
    matrix = (matrix + matrix.conj().T) / 2
    found = sparse.funm("abcd->ab", tensor, lambda w: jnp.exp(1j * w) / w)
    assert found.legs == tensor.legs
    expected = scipy.linalg.expm(1j * matrix) @ np.linalg.inv(matrix)
    assert_close(dense(found).reshape(side, side), expected, 1e-10)


def test_the_factors_contract_to_the_tensor():
    tensor = drawn(3)
    u, s, vh = sparse.svd("asb->asx,xb", tensor)
    weighted = sparse.contract("asx,x->asx", u, s)
    assert weighted.legs == u.legs
    assert_close(sparse.contract("asx,xb->asb", weighted, vh), tensor)


def test_a_tensor_with_no_block():
    tensor = sparse.random(jax.random.key(0), [Leg([0], [2])] * 2, total=1)
    u, s, vh, lost = sparse.svd("ab->ax,xb", tensor, 2, return_discarded=True)
    assert (u.shape, s.shape, vh.shape, float(lost)) == ((2, 0), (0,), (0, 2), 0)
    q, r = jax.jit(lambda x: sparse.qr("ab->ax,xb", x))(tensor)
    assert (q.shape, r.shape) == ((2, 0), (0, 2))


@pytest.mark.parametrize(
    ("given", "returned"), [("int32", "float64"), ("bfloat16",) * 2]
)
def test_dtypes_and_devices(given, returned):
    device = jax.devices("cpu")[1]
    tensor = jax.device_put(of_blocks(np.array([[3], [4]]).astype(given)), device)
    q, r = sparse.qr("ab->ax,xb", tensor)
    assert (q.dtype, r.dtype, r.data.devices()) == (returned, returned, {device})
    assert float(r.data[0]) == pytest.approx(5)


@pytest.mark.parametrize("is_staged", [False, True])
def test_data_on_explicit_axes(is_staged):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    whole = of_blocks(random((2, 2)), random((4, 2)))
    tensor = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("x")))

    def rebuilt(x):
        product = sparse.contract("ax,xb,->ba", *sparse.qr("ab->ax,xb", x), 2.0)
        return product.transpose() / 2

    assert_close((jax.jit(rebuilt) if is_staged else rebuilt)(tensor), whole)


def overlap(array):
    """A real number that depends on each entry."""
    return (array * random(array.shape, array.dtype, 7)).real.sum()


def svd_loss(u, s, vh, lost):
    """It reads the vectors' phases too, but not their order."""
    return overlap(jnp.einsum("ax,x,xbc->abc", u, s**2, vh)) + overlap(u @ s) + lost


def eigh_loss(w, v, lost):
    return (
        overlap(jnp.einsum("abx,x,cdx->abcd", v, w**2, v.conj()))
        + overlap(v @ w)
        + lost
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "subscripts", "tensor", "loss"),
    [
        (sparse.svd, svd, "abc->ax,xbc", lambda: drawn(1), svd_loss),
        (sparse.eigh, eigh, "abcd->abx", lambda: square(2), eigh_loss),
    ],
    ids=["svd", "eigh"],
)
@pytest.mark.mostly_any_jax
def test_gradients_of_a_truncation(ours, theirs, subscripts, tensor, loss):
    tensor = tensor()
    count = ours(subscripts, tensor)[-2].shape[0] - 2

    def by_sectors(x, rank):
        *factors, lost = ours(subscripts, x, rank, return_discarded=True)
        return loss(*(factor.todense() for factor in factors), lost)

    def as_a_whole(x):
        return loss(*theirs(subscripts, x.todense(), count, return_discarded=True))

    expected = jax.jit(jax.value_and_grad(as_a_whole))(tensor)
    factor = ours(subscripts, tensor, count)[-1]
    bond = factor.legs[0 if ours is sparse.svd else -1]
    assert len(bond.charges) > 1
    staged = jax.jit(jax.value_and_grad(by_sectors), static_argnums=1)
    assert_close(staged(tensor, bond), expected, 1e-10)
    assert_close(jax.value_and_grad(by_sectors)(tensor, count), expected, 1e-10)


def test_the_derivatives_of_qr_under_vmap():
    blocks = random((5, 3), "complex128"), random((2, 4), "complex128", 1)
    tensor = of_blocks(*blocks)

    def ours(data):
        q, r = sparse.qr("ab->ax,xb", jax.tree.map(lambda _: data, tensor))
        return overlap(q.data) + overlap(r.data)

    def theirs(data):
        pieces = data[:15].reshape(5, 3), data[15:].reshape(2, 4)
        factors = zip(*(qr("ab->ax,xb", x) for x in pieces), strict=True)
        return sum(overlap(jnp.concatenate([x.ravel() for x in xs])) for xs in factors)

    stack = random((2, 23), "complex128")
    assert_close(
        *(jax.jit(jax.vmap(jax.grad(f)))(stack) for f in (ours, theirs)), 1e-11
    )


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("name", ["svd", "eigh"])
@pytest.mark.any_jax
def test_a_small_gap_across_the_cut_keeps_its_derivative(name, is_staged):
    """Two kept values this close would count as equal."""
    basis = np.linalg.qr(random((4, 4)))[0]
    matrix = basis * [1, 2e-11, 1e-11, 0] @ basis.T
    rank, subscripts = Leg([0], [2]), "ab->ax,xb" if name == "svd" else "ab->ax"

    def loss(vectors):
        return overlap(vectors @ vectors.T)

    def ours(x):
        factors = getattr(sparse, name)(subscripts, x, rank if is_staged else 2)
        return loss(factors[name == "eigh"].todense())

    def theirs(x):
        return loss({"svd": svd, "eigh": eigh}[name](subscripts, x, 2)[name == "eigh"])

    gradient = jax.jit(jax.grad(ours)) if is_staged else jax.grad(ours)
    expected = jax.grad(theirs)(matrix)
    assert abs(expected).max() > 1e9
    assert_close(dense(gradient(of_blocks(matrix))), expected, 1e-3)


@pytest.mark.parametrize("shape", [(9, 5), (5, 9), (40, 5)])
@pytest.mark.any_jax
def test_q_r_follows_a_change_of_a_sector_of_low_rank(shape):
    matrix = random((shape[0], 3)) @ random((3, shape[1]), seed=1)
    matrix[:, 1] = matrix[:, 0]
    change = random(shape, seed=2)

    def ours(x):
        return sparse.contract("ax,xb->ab", *sparse.qr("ab->ax,xb", x))

    def theirs(x):
        return jnp.matmul(*qr("ab->ax,xb", x))

    # The rank stays the same along this change, so both must reproduce it.
    change = change @ change.T @ matrix
    assert_close(jax.jvp(theirs, (matrix,), (change,))[1], change, 1e-10)
    found = jax.jvp(ours, (of_blocks(matrix),), (of_blocks(change),))[1]
    assert_close(dense(found), change, 1e-10)


def test_under_jit_the_sectors_of_one_common_shape_share_a_solver():
    def solvers(*blocks):
        found = primitives(lambda x: sparse.svd("ab->ax,xb", x), of_blocks(*blocks))
        return found.count("cutensor_solve")

    many = (random((n, 9 - n)) for n in range(1, 9))
    assert solvers(*many) == solvers(random((3, 3))) > 0


def test_new_structures_compile_no_factorisation():
    def factorise(n):
        tensor = of_blocks(random((n, n)), random((20 - n, 20 - n)))
        sparse.svd("ab->ax,xb", tensor, rank=n, return_discarded=True)
        sparse.eigh("ab->ax", tensor, rank=n)
        sparse.qr("ab->ax,xb", tensor)
        sparse.funm("ab->a", tensor, lambda w: jnp.exp(w / (n + 0.5)))

    def listen(event, seconds, **details):
        events.append(event)

    factorise(1)
    events = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for n in range(2, 10):
            factorise(n)
        compiled = [event for event in events if "backend_compile" in event]
        jax.jit(lambda: jnp.ones(3))()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == []
    assert any("backend_compile" in event for event in events)


def test_the_algebra_s_executables_go_with_the_bounded_cache():
    def count():
        gc.collect()
        return len(get_backend().live_executables())

    def compute(n):
        leg = Leg([0, 1], [n, 1])
        x = sparse.random(jax.random.key(0), [leg, leg.dual()], dtype=complex)
        y = BlockSparse.from_blocks(x.sections, {(0, 1): np.ones((n, 1))})
        return (-x.conj() * 2 + y / 3).astype("complex64").transpose().norm()

    compute(1)
    programs._jitted.cache_clear()
    before = count()
    for n in range(2, 5):
        compute(n)
    assert count() > before
    programs._jitted.cache_clear()
    assert count() <= before


def two_sectors():
    return of_blocks(np.eye(2), np.eye(1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse.qr("ab->ax,xb", np.eye(2)), TypeError, "must be a BlockSparse"),
        (
            lambda: sparse.qr("a->ax,x", BlockSparse.from_blocks([[1]], {})),
            ValueError,
            "no legs",
        ),
        (lambda: sparse.qr("ab->ax,yb", two_sectors()), ValueError, "one new label"),
        (lambda: sparse.svd("ab->ax,xb", two_sectors(), 0), ValueError, "at least 1"),
        (lambda: sparse.svd("ab->ax,xb", two_sectors(), 1.5), TypeError, "a Leg"),
        (
            lambda: sparse.svd("ab->ax,xb", two_sectors(), cutoff=2),
            ValueError,
            "0 to 1",
        ),
        (
            lambda: jax.jit(lambda x: sparse.svd("ab->ax,xb", x, 1))(two_sectors()),
            TypeError,
            "pass a Leg as rank",
        ),
        (
            lambda: sparse.eigh("ab->ax", two_sectors(), Leg([0], [1], modulus=2)),
            ValueError,
            r"Z_2.*U\(1\)",
        ),
        (
            lambda: sparse.eigh("ab->ax", two_sectors(), Leg([0, 0], [1, 1])),
            ValueError,
            "one section for each charge",
        ),
        (lambda: sparse.eigh("abc->ax", drawn(0)), ValueError, "gives 2 and 1"),
        (lambda: sparse.eigh("abcd->bax", square(0)), ValueError, "dual"),
        (
            lambda: sparse.eigh(
                "ab->ax",
                sparse.symmetric(np.eye(3), two_sectors().legs, 1, project=True),
            ),
            ValueError,
            "total charge 1",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
