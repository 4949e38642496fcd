"""Fermionic legs, against Jordan-Wigner matrices."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from jax_cutensor import ncon, options, sparse
from jax_cutensor.sparse import Leg
from jax_cutensor.sparse._algorithms import kernels
from jax_cutensor.sparse._blocks.problems import SparsePair
from tests.helpers import assert_close, random
from tests.sparse import jordan_wigner
from tests.sparse.blocks import as_array, plans_of, problem_of
from tests.sparse.symmetric import dense, draw_tensor

pytestmark = pytest.mark.any_jax

MODE = Leg([0, 1], [1, 1], fermionic=True)
# The charges of a leg, the modulus, and which parts are fermionic.
GROUPS = [
    ([0, 1], 2, True),
    ([1, 0, -1], None, True),
    ([(0, 0), (1, 1), (1, 0)], (None, 2), (True, False)),
    ([(0, 0), (0, 1), (1, 0), (1, 1)], (2, 2), (True, True)),
]


def draw_leg(rng, group):
    charges, modulus, fermionic = GROUPS[group % len(GROUPS)]
    extents = 1 + (np.arange(len(charges)) == rng.integers(len(charges)))
    return Leg(charges, extents, rng.choice([1, -1]), modulus, fermionic)


def drawn(seed, ndim, is_odd=None):
    rng = np.random.default_rng(seed)
    legs = [draw_leg(rng, seed) for _ in range(ndim)]
    return with_legs(rng, legs, seed % 3 == 0 if is_odd is None else is_odd)


def with_legs(rng, legs, is_odd):
    parities = jordan_wigner.parities(legs[0])
    total = np.repeat(np.arange(len(legs[0].charges)), legs[0].extents)[
        np.argmax(parities == is_odd)
    ]
    return draw_tensor(
        rng, legs, rng.choice(["float64", "complex128"]), legs[0].charges[total]
    )


def network(seed):
    """Tensors on a loop, with more bonds, traces and open legs. Some are odd."""
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 5)
    bonds = [(n, (n + 1) % count) for n in range(count)]
    bonds += [rng.integers(count, size=rng.integers(1, 3)) for _ in range(6 - count)]
    axes, output = [[] for _ in range(count)], []
    for label, ends in zip("abcdef", bonds, strict=True):
        leg = draw_leg(rng, seed)
        for end, own in zip(ends, (leg, leg.dual()), strict=False):
            axes[end].insert(rng.integers(len(axes[end]) + 1), (label, own))
        output += [label] * (len(ends) == 1)
    inputs = ",".join("".join(label for label, _ in own) for own in axes)
    # Half the tensors are odd. Most draws of their totals leave nothing.
    for _ in range(50):
        tensors = [
            with_legs(rng, [x for _, x in own], rng.random() < 0.5) for own in axes
        ]
        subscripts = f"{inputs}->{''.join(rng.permutation(output))}"
        if np.einsum(subscripts, *(abs(dense(x)) for x in tensors)).any():
            return subscripts, tensors
    raise AssertionError("every draw vanished")


def every_path(count):
    steps = (itertools.combinations(range(n), 2) for n in range(count, 1, -1))
    return [list(path) or "auto" for path in itertools.product(*steps)]


def reference(subscripts, *tensors):
    legs = [x.legs for x in tensors]
    return jordan_wigner.contract(subscripts, legs, [x.todense() for x in tensors])


def with_gradient(function):
    def loss(*tensors):
        result = as_array(function(*tensors))
        return (result * random(result.shape, "complex128")).real.sum(), result

    return lambda *xs: jax.grad(loss, range(len(xs)), has_aux=True)(*xs)


@pytest.mark.halved
@pytest.mark.parametrize("seed", range(24))
def test_random_networks_in_every_order(seed):
    subscripts, tensors = network(seed)
    expected = jax.jit(with_gradient(functools.partial(reference, subscripts)))(
        *tensors
    )
    assert abs(expected[1]).max() > 1e-6
    for path in every_path(len(tensors)):
        ours = functools.partial(sparse.contract, subscripts, optimize=path)
        assert_close(with_gradient(ours)(*tensors), expected)


@pytest.mark.parametrize("route", ["kernel", "cutensor", "xla"])
@pytest.mark.parametrize("seed", [0, 2])
def test_every_route_under_jit_and_vmap_to_second_order(gpu, route, seed):
    rng = np.random.default_rng(seed)
    a, b, c, d = (draw_leg(rng, 0) for _ in range(4))
    lhs = with_legs(rng, [a, b, c], True)
    rhs = with_legs(rng, [b.dual(), d, a.dual()], bool(seed))
    stack = jax.tree.map(lambda x: np.stack([x, x**2]), lhs)

    def derivatives(contract):
        def loss(stack, rhs):
            product = jax.vmap(lambda x: as_array(contract("abc,bda->dc", x, rhs)))
            return jnp.sin(product(stack).real + 1).sum()

        return jax.jit(lambda *xs: jax.jvp(jax.grad(loss, (0, 1)), xs, xs))(stack, rhs)

    with options(route=route):
        found = derivatives(sparse.contract)
    assert_close(found, derivatives(reference))


@pytest.mark.parametrize("kernel", kernels.KERNELS, ids=lambda x: type(x).__name__)
@pytest.mark.usefixtures("kernels")
def test_each_kernel_negates_some_products_of_one_sum(kernel):
    leg = Leg([0, 1, 0, 1], [3, 19, 2, 5], modulus=2)
    x = draw_tensor(np.random.default_rng(0), [leg, leg.dual()], total=0)
    plain = problem_of("ij,jk->ik", [x, x])
    is_negated = np.arange(8) % 3 == 1
    signed = SparsePair(
        plain.dense, (plain.terms[0].with_signs(is_negated), *plain.terms[1:])
    )
    sizes = np.diff(x._structure.offsets)
    flipped = jax.tree.map(lambda y: y * np.repeat(1 - 2 * is_negated, sizes), x)
    plan = plans_of(kernel, signed)[0]
    for data in (
        plan.emit(signed, x.data, x.data, ""),
        plan.prepared(signed)(x.data, x.data, x.data.size),
    ):
        assert_close(
            dense(jax.tree.map(lambda _, y=data: y, x)), dense(flipped) @ dense(x)
        )


def test_a_sign_costs_no_operation(imitation):
    def program(fermionic):
        leg = Leg([0, 1], [2, 3], modulus=2, fermionic=fermionic)
        x = sparse.random(jax.random.key(0), [leg, leg, leg.dual()])
        product = jax.jit(lambda x: sparse.contract("abc,cdb->da", x, x))
        return product.lower(x).as_text()

    fermions, bosons = program(True), program(False)
    assert fermions.count("stablehlo.") == bosons.count("stablehlo.")
    assert "version = 3" in fermions
    assert "version = 1" in bosons


@pytest.mark.parametrize("seed", range(8))
def test_transposing_and_the_adjoint(seed):
    x = drawn(seed, 4)
    assert_close(dense(x.transpose((2, 0, 3, 1))), reference("abcd->cadb", x))
    assert_close(dense(x.conj()).T, np.conj(reference("abcd->dcba", x)))
    assert_close(x.conj().conj(), x)
    bras = [axis for axis, leg in enumerate(x.legs) if leg.sign == -1]
    square = sparse.contract("abcd,abcd->", x.conj(), sparse.twist(x, bras))
    assert_close(square.real, x.norm() ** 2)
    assert_close(sparse.vdot(x, x), square)


def test_ncon_and_weights():
    x = drawn(4, 3, is_odd=True)
    assert_close(
        dense(ncon([x, x.conj()], [[1, -2, 2], [1, -1, 2]])),
        reference("abc,adc->db", x, x.conj()),
    )
    u, s, vh = sparse.svd("abc->xca,bx", x)
    for path in every_path(3):
        assert_close(sparse.contract("bx,x,xca->abc", vh, s, u, optimize=path), x)


@pytest.mark.parametrize(
    ("seed", "is_staged"), [*((n, False) for n in range(12)), (0, True), (1, True)]
)
def test_the_factors_contract_to_the_tensor(seed, is_staged):
    x, factors = drawn(seed, 4), ["cxa,dbx", "bdx,xac", "xd,abxc"][seed % 3]

    def rebuilt(x):
        u, _, vh = sparse.svd(f"abcd->{factors}", x, absorb="both")
        pairs = (u, vh), sparse.qr(f"abcd->{factors}", x)
        return [sparse.contract(f"{factors}->abcd", *pair) for pair in pairs]

    assert_close((jax.jit(rebuilt) if is_staged else rebuilt)(x), [x, x])


@pytest.mark.parametrize("seed", range(8))
def test_eigh_and_funm_are_those_of_the_map_that_contract_applies(seed):
    rng = np.random.default_rng(seed)
    a, b = draw_leg(rng, seed), draw_leg(rng, seed)
    bras = [axis for axis, leg in enumerate([a, b]) if leg.sign == -1]
    x = draw_tensor(rng, [a, b, b.dual(), a.dual()], "complex128", sparse.eye(a).total)
    x += x.conj().transpose((3, 2, 1, 0))
    x = sparse.twist(x, bras).transpose((0, 1, 3, 2))

    w, v = sparse.eigh("abcd->axb", x)
    applied = sparse.contract("abcd,cxd->axb", x, v)
    assert_close(applied, sparse.contract("axb,x->axb", v, w))
    inverse = sparse.twist(v, [2 * axis for axis in bras]).conj()
    assert_close(sparse.contract("axb,x,cxd->abcd", v, w, inverse), x)
    square = sparse.contract("abcd,cdef->abef", x, x)
    assert_close(sparse.funm("abcd->ab", x, jnp.square), square)
    assert_close(sparse.funm("abcd->cd", x, jnp.square), square)


@pytest.mark.parametrize("leg", [MODE, MODE.dual()])
def test_the_eigenvalues_of_the_identity(leg):
    assert_close(sparse.eigh("ab->ax", sparse.eye(leg))[0].data, np.ones(2))


def test_a_gate_evolves_distant_modes_as_their_operators_do():
    create = sparse.symmetric(np.eye(2, k=-1), [MODE, MODE.dual()], total=1)
    hop = sparse.contract("ac,db->abcd", create, create.conj())
    gate = sparse.funm(
        "abcd->ab",
        hop + hop.conj().transpose((2, 3, 0, 1)),
        lambda w: jnp.exp(0.7j * w),
    )
    state = draw_tensor(np.random.default_rng(0), [MODE] * 4, total=2)
    first, _, _, last = (x.toarray() for x in jordan_wigner.creators(4))
    expected = (
        scipy.linalg.expm(0.7j * (last @ first.T + first @ last.T))
        @ dense(state).ravel()
    )
    assert_close(
        dense(sparse.contract("DAda,abcd->AbcD", gate, state)).ravel(), expected
    )


def test_free_fermions_on_two_by_three_sites():
    create = sparse.symmetric(np.eye(2, k=-1), [MODE, MODE.dual()], total=1)
    hop = sparse.contract("ac,db->abcd", create, create.conj())
    hop = -(hop + hop.conj().transpose((2, 3, 0, 1)))

    def hamiltonian(state):
        return sum(
            sparse.contract(
                f"XY{i}{j},abcdef->{'abcdef'.replace(i, 'X').replace(j, 'Y')}",
                hop,
                state,
            )
            for i, j in ["ab", "bc", "de", "ef", "ad", "be", "cf"]
        )

    state = sparse.random(jax.random.key(0), [MODE] * 6, total=3)
    for _ in range(150):
        state = 2 * state - hamiltonian(state)
        state /= state.norm()
    assert float(sparse.vdot(state, hamiltonian(state))) == pytest.approx(
        -3.828427, abs=1e-6
    )


@pytest.mark.halved
@pytest.mark.parametrize("seed", range(12))
def test_tensors_that_are_fused_alike_contract_as_before(seed):
    rng, x = np.random.default_rng(seed), drawn(seed, 4)
    a, _, c, d = (leg.dual() for leg in x.legs)
    y = with_legs(rng, [c, draw_leg(rng, seed), a, d], seed % 2)
    fused = sparse.fuse(x, (3, 0, 2)), sparse.fuse(y, (3, 2, 0))
    assert_close(
        sparse.contract("bf,ef->eb", *fused), sparse.contract("abcd,cead->eb", x, y)
    )
    assert_close(sparse.unfuse(fused[0], 1), x.transpose((1, 3, 0, 2)))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_identity_leaves_a_tensor_as_it_is(sign):
    leg = Leg([1, 0, 1], [1, 2, 2], sign, fermionic=True)
    x = draw_tensor(np.random.default_rng(0), [MODE, leg, leg.dual()], total=1)
    assert_close(sparse.contract("db,abc->adc", sparse.eye(leg), x), x)
    assert_close(sparse.contract("abc,cd->abd", x, sparse.eye(leg)), x)


BOSON = Leg([0, 1], [1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: sparse.contract("ab,bc", sparse.eye(MODE), sparse.eye(BOSON)),
            ValueError,
            r"sign=-1, fermionic=True\) on axis 1 of operand 0, and Leg\(.*sign=1\) on",
        ),
        (
            lambda: sparse.contract("ab,cd", sparse.eye(MODE), sparse.eye(BOSON)),
            ValueError,
            r"fermionic U\(1\)",
        ),
        (lambda: sparse.zeros([MODE, BOSON]), ValueError, r"fermionic=True\) and Leg"),
        (lambda: sparse.eye(MODE) + sparse.eye(BOSON), ValueError, "same legs"),
        (
            lambda: sparse.contract("ab->a", sparse.eye(MODE)),
            ValueError,
            "'b'.*no definite sign",
        ),
        (
            lambda: sparse.contract("aa->a", sparse.eye(MODE)),
            ValueError,
            "no definite sign",
        ),
        (lambda: Leg([(0, 1)], [1], fermionic=True), ValueError, "a bool for each"),
        (lambda: Leg([0], [1], modulus=3, fermionic=True), ValueError, "no parity"),
        (lambda: Leg([0], [1], fermionic="yes"), TypeError, "must be a bool"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
