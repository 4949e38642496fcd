"""The functions that make tensors from blocks, give them other legs, or join them."""

import jax
import numpy as np
import pytest

from jax_cutensor import sparse
from jax_cutensor.sparse import BlockSparse, Leg
from tests.helpers import assert_close, random
from tests.sparse.symmetric import MODULI, dense, draw_leg, draw_tensor

pytestmark = pytest.mark.any_jax

LEG = Leg([0, 1], [2, 1])
ONE = np.eye(3)


def drawn(seed, ndim=3):
    rng = np.random.default_rng(seed)
    legs = [draw_leg(rng, MODULI[seed % len(MODULI)], 2) for _ in range(ndim)]
    return draw_tensor(rng, legs, ["float64", "complex128"][seed % 2])


def states(leg):
    """The charge of each."""
    return [q for q, n in zip(leg.charges, leg.extents, strict=True) for _ in range(n)]


@pytest.mark.parametrize("seed", range(10))
def test_fusing_is_a_reshape_sorted_by_charge(seed):
    x = drawn(seed, 4)
    fused = sparse.fuse(x, (2, -1, 0))
    leg, parts = fused.legs[1], [x.legs[axis] for axis in (2, 3, 0)]
    sums = sum(
        np.expand_dims(
            np.reshape(states(part), (-1, np.size(x.total))), tuple({0, 1, 2} - {n})
        )
        * part.sign
        * leg.sign
        for n, part in enumerate(parts)
    ).reshape(-1, np.size(x.total))
    moduli = np.atleast_1d(np.array(leg.modulus, object))
    keys = [
        tuple(q % n if n else q for q, n in zip(row, moduli, strict=True))
        for row in sums
    ]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    expected = dense(x).transpose(1, 2, 3, 0).reshape(x.shape[1], -1)[:, order]
    np.testing.assert_array_equal(dense(fused), expected)
    assert list(leg.charges) == sorted(set(leg.charges))
    assert leg.sign == parts[0].sign
    assert_close(sparse.unfuse(fused, -1), x.transpose((1, 2, 3, 0)))


def test_a_fused_leg_survives_factorising_conjugating_and_fusing_again():
    x = drawn(0, 4)
    u, _, vh = sparse.svd("fcd->fx,xcd", sparse.fuse(x, (0, 1)), absorb="left")
    assert_close(sparse.contract("abx,xcd->abcd", sparse.unfuse(u, 0), vh), x)
    twice = sparse.fuse(sparse.fuse(x, (1, 2)), (0, 1)).conj()
    assert_close(sparse.unfuse(sparse.unfuse(twice, 0), 1), x.conj())


@pytest.mark.parametrize("seed", range(10))
def test_embedding_keeps_the_order_of_each_charge_s_states(seed):
    x, rng = drawn(seed), np.random.default_rng(seed)
    legs, places = [], []
    for old in x.legs:
        charges = [*states(old), *old.charges[:2]]
        charges = [charges[n] for n in rng.permutation(len(charges))]
        legs.append(
            Leg(charges, rng.integers(1, 3, len(charges)), old.sign, old.modulus)
        )
        free, own = states(legs[-1]), []
        for charge in states(old):
            own.append(free.index(charge))
            free[own[-1]] = None
        places.append(own)
    wider = sparse.embed(x, legs)
    expected = np.zeros(wider.shape, x.dtype)
    expected[np.ix_(*places)] = dense(x)
    np.testing.assert_array_equal(dense(wider), expected)
    assert_close(sparse.embed(wider, x.legs), x)


def test_a_cutoff_beside_a_leg_holds_the_bond_of_a_scan_still():
    small, bond = Leg([0, 1], [1, 1]), Leg([0, 1], [3, 2])
    start = sparse.symmetric(np.diag([1.0, 0.5]), [small, small.dual()])

    def squared(x, _):
        x = sparse.contract("ab,bc->ac", x, x)
        u, s, vh = sparse.svd("ab->ax,xb", x, bond, 0.01, absorb="left")
        return sparse.contract("ax,xb->ab", u, vh), s.data

    def run(x):
        last, values = jax.lax.scan(
            squared, sparse.embed(x, [bond, bond.dual()]), length=3
        )
        return sparse.contract("aa->", last), values

    (trace, values), slope = jax.value_and_grad(run, has_aux=True)(start)
    assert_close(values[:, [0, 3]], np.array([[1, 1 / 4], [1, 1 / 16], [1, 0]]))
    assert not values[:, [1, 2, 4]].any()
    assert_close((trace, slope.data), (np.float64(1), np.array([8.0, 0])))


@pytest.mark.parametrize("seed", range(5))
def test_concatenating(seed):
    x, rng = drawn(seed), np.random.default_rng(99)
    a, b, c = x.legs
    other = Leg(c.charges[::-1], range(5), c.sign, c.modulus)
    y = draw_tensor(rng, [a, b, other], total=x.total)
    expected = np.concatenate([dense(x), dense(y), dense(x)], 2)
    np.testing.assert_array_equal(dense(sparse.concatenate((x, y, x), -1)), expected)
    both = dense(sparse.concatenate([x, y], (2, 0)))
    expected = np.zeros_like(both)
    expected[: x.shape[0], :, : x.shape[2]] = dense(x)
    expected[x.shape[0] :, :, x.shape[2] :] = dense(y)
    np.testing.assert_array_equal(both, expected)


def test_they_are_linear_under_every_transformation():
    x = drawn(1)
    legs = [Leg(leg.charges, [3] * 5, leg.sign, leg.modulus) for leg in x.legs]

    def length(x):
        both = sparse.concatenate([x, sparse.twist(x, 0)], 1)
        return (
            sparse.fuse(both, (2, 0)).norm() ** 2
            + sparse.vdot(*[sparse.embed(x, legs)] * 2).real
        )

    stack = jax.tree.map(lambda data: np.stack([data, 2 * data]), x)
    for transform in jax.jit, lambda f: f:
        assert_close(
            transform(jax.vmap(jax.grad(length)))(stack).data, 6 * stack.data.conj()
        )


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_blocks_as_input(place):
    legs, block = [LEG, LEG.dual()], random((2, 2))
    x = sparse.symmetric({(0, 0): place(block), (1, 0): place(np.zeros((1, 2)))}, legs)
    assert (x.legs, x.coordinates) == (tuple(legs), [(0, 0), (1, 1)])
    np.testing.assert_array_equal(dense(x), np.pad(block, (0, 1)))
    stray = {(0, 0): place(block), (1, 0): place([[0.0, 5]])}
    with pytest.raises(ValueError, match=r"Entry \(2, 1\).*total=1"):
        sparse.symmetric(stray, legs)
    assert_close(sparse.symmetric(stray, legs, project=True), x)
    assert np.isnan(jax.jit(lambda b: sparse.symmetric(b, legs))(stray).data[:4]).all()
    assert_close(sparse.symmetric({}, legs), sparse.zeros(legs))


def test_zeros_and_the_identity():
    leg = Leg([1, 0, 1, 2], [2, 1, 3, 0], -1)
    assert_close(dense(sparse.eye(leg, complex)), np.eye(6, dtype=complex))
    assert_close(
        dense(jax.jit(lambda: sparse.eye(leg, "int32"))()), np.eye(6, dtype="int32")
    )
    zeros = sparse.zeros([leg, leg], -2, "float32")
    assert (zeros.total, zeros.dtype, zeros.data.tolist()) == (-2, "float32", [0] * 25)


def test_the_inner_product():
    x = drawn(1)
    y = jax.tree.map(lambda data: random(data.shape, "complex128"), x)
    assert_close(sparse.vdot(x, y), np.vdot(dense(x), dense(y)))


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f])
def test_powers_of_weights_leave_zeros_alone(transform):
    weights = BlockSparse.from_blocks([(3, 1)], {(0,): [4.0, 0, 0.25]})
    found = transform(lambda s: [s**2, s**0.5, s**-0.5, s**0, 2 / s])(weights)
    expected = [16, 0, 1 / 16], [2, 0, 0.5], [0.5, 0, 2], [1, 1, 1], [0.5, 0, 8]
    assert_close([x.data for x in found], list(np.array(expected)))
    slope = transform(jax.grad(lambda s: (s**-1 + s**1).data.sum()))(weights)
    assert_close(slope.data, np.array([15 / 16, 1, -15]))


def operator():
    return sparse.symmetric(ONE, [LEG, LEG.dual()])


def fused_from(*extents):
    legs = [Leg([0], [n]) for n in extents]
    return sparse.fuse(sparse.zeros(legs), (0, 1))


SMALL = Leg([0, 1], [1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: sparse.embed(operator(), [SMALL, LEG.dual()]),
            ValueError,
            "lose data. On axis 0.*2 state.*charge 0",
        ),
        (
            lambda: jax.jit(lambda x: sparse.embed(x, [SMALL, LEG.dual()]))(
                0 * operator()
            ),
            ValueError,
            "lose data",
        ),
        (
            lambda: sparse.embed(operator(), [LEG, LEG]),
            ValueError,
            "sign and group.*axis 1",
        ),
        (lambda: sparse.embed(operator(), [LEG]), ValueError, "each of 2 axes"),
        (lambda: sparse.embed(ONE, [LEG, LEG]), TypeError, "needs a BlockSparse"),
        (lambda: sparse.fuse(operator(), ()), ValueError, "at least one axis"),
        (lambda: sparse.fuse(operator(), (0, -2)), ValueError, "once each"),
        (lambda: sparse.twist(operator(), 2), ValueError, "some of 2 axes"),
        (lambda: sparse.fuse(operator(), "ab"), TypeError, "integers"),
        (lambda: sparse.unfuse(operator(), 0), ValueError, "a leg that fuse made"),
        (
            lambda: sparse.contract("a,a", fused_from(2, 3).conj(), fused_from(3, 2)),
            ValueError,
            "fused from different legs",
        ),
        (lambda: sparse.concatenate([], 0), ValueError, "at least one tensor"),
        (
            lambda: sparse.concatenate([operator(), sparse.eye(SMALL)], 0),
            ValueError,
            "the same leg on axis 1",
        ),
        (
            lambda: sparse.concatenate([operator(), operator().conj()], (0, 1)),
            ValueError,
            "the same sign",
        ),
        (
            lambda: sparse.concatenate(
                [operator(), sparse.zeros(operator().legs, 1)], 0
            ),
            ValueError,
            "total charge",
        ),
        (
            lambda: sparse.vdot(operator(), operator().conj()),
            ValueError,
            "vdot must have the same legs",
        ),
        (lambda: sparse.vdot(operator(), ONE), TypeError, "two BlockSparse"),
        (lambda: operator() ** 2, TypeError, "sparse.funm"),
        (lambda: 1 / operator(), TypeError, "Only weights"),
        (lambda: sparse.eye([LEG]), TypeError, "needs a Leg"),
        (
            lambda: sparse.symmetric({(0, 0): ONE}, [LEG, LEG]),
            ValueError,
            r"Block \(0, 0\) has shape",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_embed_refuses_legs_whose_states_would_not_line_up():
    def fused(*extents):
        return sparse.fuse(sparse.zeros([Leg([0, 1], extents)] * 3), axes=(0, 1))

    with pytest.raises(ValueError, match="Embed first, then fuse"):
        sparse.embed(fused(1, 2), fused(2, 2).legs)
    with pytest.raises(ValueError, match="sign and group"):
        sparse.embed(fused(1, 2), [Leg([(0, 0)], [9])] * 2)


def test_bool_entries_can_be_moved():
    leg, entries = Leg([0, 1], [1, 2]), np.eye(3, k=1) * [0, 0, 1] > 0
    x = sparse.symmetric(entries, [leg, leg.dual()])
    assert np.array_equal(x.transpose().todense(), entries.T)
    assert not sparse.contract("aa->", x)
