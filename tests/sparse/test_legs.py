"""Legs that carry charges, and contractions and sums of tensors that have them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import contract, explain, ncon, sparse
from jax_cutensor.sparse import BlockSparse, Leg
from tests.helpers import assert_close, equations, random
from tests.sparse.symmetric import MODULI, allowed, dense, draw_leg, draw_tensor

KEY = jax.random.key(0)
BOND = Leg([-1, 0, 1], [2, 3, 2])
PARITY = Leg([0, 1], [1, 2], modulus=2)


def matrix(leg=BOND, total=None, dtype=float, seed=0):
    return sparse.random(jax.random.key(seed), [leg, leg.dual()], total, dtype)


def network(subscripts, seed):
    """A tensor for each term, such that each label that repeats joins dual legs."""
    rng, legs, tensors = np.random.default_rng(seed), {}, []
    for term in subscripts.partition("->")[0].split(","):
        own = []
        for label in term:
            leg = legs.get(label) or draw_leg(rng, MODULI[seed % len(MODULI)], 2)
            legs[label] = leg.dual()
            own.append(leg)
        tensors.append(draw_tensor(rng, own, rng.choice(["float64", "complex128"])))
    return tensors


def test_a_leg_is_a_value():
    leg = Leg(np.array([[1, 3], [0, -2]]), np.array([2, 0]), modulus=[None, 2])
    assert (leg.charges, leg.extents) == (((1, 1), (0, 0)), (2, 0))
    assert len({leg, leg.dual().dual(), eval(repr(leg))}) == 1
    assert leg.dual() == Leg(leg.charges, leg.extents, -1, (None, 2)) != leg
    assert Leg([(0, 1)], [1]).modulus == (None, None)


@pytest.mark.parametrize("seed", range(5))
def test_a_tensor_holds_every_allowed_block(seed):
    (tensor,) = network("abc", seed)
    legs, total = tensor.legs, tensor.total
    assert tensor.coordinates == allowed(legs, total) != []
    charges, signs = zip(*((leg.charges, leg.sign) for leg in legs), strict=True)
    assert sparse.allowed_blocks(charges, signs, total, MODULI[seed]) == allowed(
        legs, total
    )

    array, mask = random(tensor.shape), dense(tensor) != 0
    assert_close(dense(sparse.symmetric(array * mask, legs, total)), array * mask)
    projected = sparse.symmetric(array, legs, total, project=True)
    assert_close(dense(projected), array * mask)
    conjugate = tensor.conj()
    assert conjugate.legs == tuple(leg.dual() for leg in legs)
    assert conjugate.coordinates == allowed(conjugate.legs, conjugate.total)
    assert_close(dense(conjugate), dense(tensor).conj())


def test_two_charges_need_no_modulus_and_no_total():
    site = [(0, 0), (1, 1), (1, -1)]
    assert sparse.allowed_blocks([site] * 2, [1, -1]) == [(0, 0), (1, 1), (2, 2)]


def test_random_tensors_are_standard_normal_and_follow_their_key():
    leg = Leg([0, 1], [60, 50])
    tensor = matrix(leg, dtype="complex64")
    assert tensor.dtype == "complex64"
    assert np.var(np.asarray(tensor.data)) == pytest.approx(1, abs=0.05)
    assert np.array_equal(tensor.data, matrix(leg, dtype="complex64").data)
    assert not np.array_equal(tensor.data, matrix(leg, None, "complex64", 1).data)


@pytest.mark.parametrize(
    ("seed", "subscripts"),
    [
        (0, "abc,cd->dab"),
        (1, "abc,cbd->ad"),
        (2, "a,bc->cab"),
        (6, "ab,bc,cd->da"),
        (4, "abac->cb"),
        (3, "abc->cab"),
    ],
)
def test_contractions_and_their_gradients(seed, subscripts):
    tensors = network(subscripts, seed)
    result = sparse.contract(subscripts, *tensors)
    expected = np.einsum(subscripts, *map(dense, tensors))
    assert expected.any()
    assert_close(dense(result), expected)
    assert result.coordinates == allowed(result.legs, result.total)

    def ours(xs):
        return (sparse.contract(subscripts, *xs) * (1 + 2j)).norm()

    def theirs(xs):
        product = contract(subscripts, *(x.todense() for x in xs))
        return jnp.linalg.norm(product.ravel() * (1 + 2j))

    assert_close(*(jax.jit(jax.grad(f))(tensors) for f in (ours, theirs)))


def test_a_result_holds_allowed_blocks_that_get_no_product():
    narrow = Leg([0], [1])
    column = sparse.random(KEY, [BOND, narrow.dual()])
    product = sparse.contract("ax,bx->ab", column, column.conj())
    assert jax.tree.structure(product) == jax.tree.structure(matrix())
    assert_close(dense(product), dense(column) @ dense(column).T)


def test_weights_and_scalars_keep_the_legs():
    x = matrix(total=1)
    weights = BlockSparse.from_dense(np.arange(7.0), [BOND.extents], [(1,), (2,)])
    scaled = sparse.contract("ab,b,->ab", x, weights, 2.0)
    assert (scaled.legs, scaled.total) == (x.legs, 1)
    assert_close(dense(scaled), 2 * dense(x) * dense(weights))
    joined = sparse.contract("ab,b,bc->ac", x, weights, x)
    assert (joined.legs, joined.total) == (x.legs, 2)
    assert_close(dense(joined), dense(x) * dense(weights) @ dense(x))


@pytest.mark.parametrize("subscripts", ["ab->a", "aa->a", "ab,ba->ab"])
def test_a_contraction_that_need_not_conserve_the_charge_has_no_legs(subscripts):
    operands = [matrix()] * (subscripts.count(",") + 1)
    result = sparse.contract(subscripts, *operands)
    assert (result.legs, result.total) == (None, None)
    assert_close(dense(result), np.einsum(subscripts, *map(dense, operands)))


@pytest.mark.parametrize("has_legs", [False, True])
@pytest.mark.parametrize("subscripts", ["pul,ul->pul", "pul,pul->lpu", "pul,lu->pul"])
def test_a_product_entry_by_entry_keeps_the_legs_and_their_checks(subscripts, has_legs):
    labels, output = subscripts.split(",")[1].split("->")
    legs = {"p": BOND, "u": BOND, "l": BOND.dual()}
    x = sparse.random(KEY, legs.values(), 1)
    signs = sparse.random(KEY, map(legs.get, labels), 1)
    if not has_legs:
        signs = BlockSparse.from_blocks(signs.sections, signs.blocks)
    result = sparse.contract(subscripts, x, signs)
    assert (result.legs, result.total) == (tuple(map(legs.get, output)), 1)
    expected = np.einsum(subscripts, dense(x), dense(signs))
    assert expected.any()
    assert_close(dense(result), expected)
    with pytest.raises(ValueError, match=r"conj\(\)"):
        sparse.contract("abc,abc->", result, result)


def test_weights_on_a_summed_and_a_kept_leg_keep_the_legs():
    x = matrix(total=1)
    weights = BlockSparse.from_dense(
        random((7, 7)), x.sections, [(0, 2), (1, 0), (2, 1)]
    )
    result = sparse.contract("ab,ab,bc->ac", x, weights, x)
    assert (result.legs, result.total) == (x.legs, 2)
    assert_close(dense(result), dense(x) * dense(weights) @ dense(x))


def test_a_term_that_adds_no_block_keeps_the_legs():
    x, shift = (
        matrix(),
        BlockSparse.from_blocks([BOND.extents] * 2, {(0, 0): np.eye(2)}),
    )
    assert (x + shift).legs == (shift - x).legs == x.legs
    assert_close(dense(shift - x), dense(shift) - dense(x))


def test_an_operand_without_legs_gives_a_result_without():
    x, flip = matrix(), BlockSparse.from_blocks([BOND.extents] * 2, {(0, 2): np.eye(2)})
    product, total = sparse.contract("ab,bc", x, flip), x + flip
    assert product.legs is total.legs is None
    assert_close(dense(product), dense(x) @ dense(flip))
    assert_close(dense(total), dense(x) + dense(flip))


def test_legs_with_the_same_sections_and_other_charges_are_both_named():
    mirrored = Leg([1, 0, -1], [2, 3, 2])
    with pytest.raises(ValueError, match="'b' joins legs that do not match") as caught:
        sparse.contract("ab,bc->ac", matrix(), matrix(mirrored))
    assert f"{BOND.dual()} on axis 1 of operand 0" in str(caught.value)
    assert f"{mirrored} on axis 0 of operand 1" in str(caught.value)


def test_sums_of_tensors_that_store_different_blocks():
    sections = [(1, 2, 0), (2, 1)]
    x = BlockSparse.from_dense(random((3, 3)), sections, [(0, 0), (1, 0)])
    y = BlockSparse.from_dense(
        random((3, 3), "complex128"), sections, [(1, 0), (1, 1), (2, 1)]
    )
    assert (x + y).coordinates == [(0, 0), (1, 0), (1, 1), (2, 1)]
    assert_close(dense(x + y), dense(x) + dense(y))
    assert_close(dense(BlockSparse.from_blocks(sections, {}) - y), -dense(y))
    gradient = jax.grad(lambda x: (x - y).norm() ** 2)(x)
    assert_close(dense(gradient), 2 * (dense(x) - dense(y).real) * (dense(x) != 0))


def test_scaling_casts_and_the_norm():
    x = matrix(total=1, dtype="float32")
    for ours, expected in [
        (-x, -dense(x)),
        (2 * x / 4, dense(x) / 2),
        (np.float32(3) * x, 3 * dense(x)),
        (jnp.float32(3) * x, 3 * dense(x)),
        (x * 1j, dense(x) * np.complex64(1j)),
        (x.astype(complex), dense(x).astype(complex)),
    ]:
        assert jax.tree.structure(ours) == jax.tree.structure(x)
        assert ours.dtype == expected.dtype
        assert_close(dense(ours), expected)
    assert_close((x * 1j).norm(), np.linalg.norm(dense(x)))


@pytest.mark.parametrize("axes", [None, (1, -1, 0), (0, 1, 2)], ids=str)
def test_transposition(axes):
    (x,) = network("abc", 2)
    moved = x.transpose(axes)
    assert_close(dense(moved), dense(x).transpose(axes))
    assert moved.legs == tuple(x.legs[axis] for axis in axes or (2, 1, 0))
    assert moved.coordinates == allowed(moved.legs, x.total)
    assert moved.ndim == 3


def pairs_of(function, *arguments):
    found = equations(function, *arguments)
    return [e.params for e in found if e.primitive.name == "cutensor_sparse_contract"]


def test_optimize_and_precision_reach_the_steps():
    def steps(function, **keywords):
        found = pairs_of(functools.partial(function, **keywords), [matrix()] * 3)
        return [("".join(sorted(x["terms"][2].modes)), x["precision"]) for x in found]

    def chain(xs, **keywords):
        return sparse.contract("ab,bc,cd->ad", *xs, **keywords)

    assert steps(chain, optimize=[(1, 2), (0, 1)])[0] == ("bd", "highest")
    assert steps(chain, optimize=False, precision="default")[0] == ("ac", "default")
    numbered = functools.partial(ncon, labels=[[-1, 1], [1, 2], [2, -2]])
    first, second = (
        steps(numbered, order=x, precision="high")[0] for x in ([1, 2], [2, 1])
    )
    assert first != second
    assert first[1] == "high"


def test_ncon():
    tensors = network("abc,cbd", 1)
    result = ncon(tensors, [[-2, 1, 2], [2, 1, -1]])
    assert result.legs == (tensors[1].legs[2], tensors[0].legs[0])
    assert_close(dense(result), np.einsum("abc,cbd->da", *map(dense, tensors)))


def test_explain_counts_only_the_stored_blocks():
    x = jax.eval_shape(matrix)
    report = explain("ab,bc,cd->ad", x, x, x, optimize=[(1, 2), (0, 1)])
    assert sorted(report.steps[0].subscripts.partition("->")[2]) == ["b", "d"]
    assert report.flops == 2 * 2 * (2**3 + 3**3 + 2**3)
    assert report.largest_intermediate_bytes == 8 * 17
    assert "float64[7,7] in 3 blocks" in repr(report).replace(", ", ",")
    (trace,) = explain("aa", x).steps
    assert (trace.flops, trace.bytes) == (17, 8 * 18)
    integers = BlockSparse.from_blocks([[1]], {(0,): [1]})
    (whole,) = explain(integers, [0], 2, [], [0]).steps
    assert whole.arithmetic == "int64"


def test_lanczos_in_a_scan():
    half, start = matrix(), matrix(total=1, seed=1)
    operator = half + half.conj().transpose()

    def step(carry, _):
        earlier, vector, beta = carry
        image = sparse.contract("ab,bc->ac", operator, vector)
        alpha = sparse.contract("ab,ab->", vector.conj(), image)
        image = image - alpha * vector - beta * earlier
        return (vector, image / image.norm(), image.norm()), (alpha, image.norm())

    carry = 0 * start, start / start.norm(), np.float64(0)
    _, (alphas, betas) = lax.scan(step, carry, length=5)
    found = np.linalg.eigvalsh(np.diag(alphas) + np.diag(betas[:-1], -1))
    # The start has rows only in the last two sections.
    assert_close(found, np.linalg.eigvalsh(dense(operator)[2:, 2:]), 1e-9)


def test_optax():
    optax = pytest.importorskip("optax")
    target, start, optimiser = matrix(total=1), matrix(total=1, seed=1), optax.adam(0.1)

    def step(carry, _):
        x, state = carry
        updates, state = optimiser.update(
            jax.grad(lambda x: (x - target).norm() ** 2)(x), state
        )
        return (optax.apply_updates(x, updates), state), None

    (found, _), _ = lax.scan(step, (start, optimiser.init(start)), length=400)
    assert found.legs == target.legs
    assert_close(found, target, 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Leg([0, 1], [1]), ValueError, r"2 charge\(s\) and 1 extent"),
        (lambda: Leg(0, [1]), TypeError, "a charge for each section"),
        (lambda: Leg([0], [-1]), ValueError, "extent -1"),
        (lambda: Leg([0], [1.5]), TypeError, "extents must be"),
        (lambda: Leg([0], [1], 0), ValueError, "sign"),
        (lambda: Leg([0.5], [1]), TypeError, "For half-integer spins"),
        (lambda: Leg([(0, 0), 1], [1, 1]), TypeError, "tuple of 2"),
        (lambda: Leg([(0, 0)], [1], modulus=2), TypeError, "tuple as its modulus"),
        (lambda: Leg([(0, 0)], [1], modulus=(2, 0)), ValueError, "positive"),
        (lambda: sparse.random(KEY, BOND), TypeError, "one Leg for each axis"),
        (lambda: sparse.random(KEY, []), ValueError, "legs is empty"),
        (lambda: sparse.random(KEY, [BOND, PARITY]), ValueError, r"U\(1\).*Z_2"),
        (lambda: matrix(total=(0, 0)), TypeError, "total must be an integer"),
        (lambda: sparse.symmetric(np.ones(6), [BOND]), ValueError, r"\(6,\).*\(7,\)"),
        (lambda: sparse.contract("ab,ab", matrix(), matrix()), ValueError, "same sign"),
        (lambda: sparse.contract("ab,cd", matrix(), matrix(PARITY)), ValueError, "Z_2"),
        (lambda: matrix() + matrix(total=1), ValueError, "total charge.*0 and 1"),
        (lambda: matrix() - matrix().conj(), ValueError, "axis 0.*sign=1.*sign=-1"),
        (lambda: matrix() + sparse.random(KEY, [BOND]), ValueError, "same axes"),
        (
            lambda: matrix() + BlockSparse.from_blocks([(7,), (7,)], {}),
            ValueError,
            r"axis 0 they have \(2, 3, 2\) and \(7,\)",
        ),
        (lambda: matrix() + 1, TypeError, "unsupported operand"),
        (lambda: matrix() * matrix(), TypeError, "only by a scalar"),
        (lambda: np.ones(17) * matrix(), TypeError, r"shape \(17,\)"),
        (lambda: matrix().transpose((0, 0)), ValueError, "each of 2 axes once"),
        (lambda: matrix().transpose(1), TypeError, "sequence of integers"),
        (
            lambda: ncon([matrix()], [[1, 1]], conjugate=[True]),
            TypeError,
            "got conjugate",
        ),
        (lambda: explain("aa", matrix(), strip_exponent=True), TypeError, "only the"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
