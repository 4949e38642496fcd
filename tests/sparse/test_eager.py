"""Calls outside `jit`, which take their blocks as data: on the CPU, and as on a GPU."""

import contextlib
import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import _shim, options, sparse
from jax_cutensor._factorise import subspace
from jax_cutensor.sparse import Leg
from jax_cutensor.sparse._algorithms import host, kernels
from jax_cutensor.sparse._blocks import buffers
from jax_cutensor.sparse._factorisations import decomposition, jacobi
from tests.helpers import assert_close, random
from tests.sparse.blocks import plans_of, problem_of, random_pair, tensors, to_numpy
from tests.sparse.symmetric import dense, of_blocks

SPIN = Leg([0, 1], [1, 1])
DTYPES = ["float32", "float64", "complex64", "complex128"]


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    if request.param == "gpu":
        yield request.getfixturevalue("gpu")
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield


@contextlib.contextmanager
def compilations():
    names = []

    def listen(event, seconds, fun_name=None, **details):
        names.extend([fun_name] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
        found = len(names)
        jax.jit(lambda: jnp.ones(3))()
        assert len(names) == found + 1
        names.pop()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def everything(n):
    """Each function, on a structure that depends on `n`. Their sizes stay alike."""
    leg = Leg([0, 1, 2], [n, 7 - n, 2])
    legs = [leg, SPIN, leg.dual()]
    x = sparse.random(jax.random.key(n), legs)
    y = sparse.symmetric(jax.device_put(dense(x)), legs)
    z = sparse.symmetric({(0, 0, 0): jax.device_put(np.ones((n, 1, n)))}, legs)
    both = sparse.contract("asb,btc->astc", x + 2 * y - z / 3, -x)
    u, s, vh, lost = sparse.svd("astc->asx,xtc", both, 5 + n, return_discarded=True)
    square = sparse.contract("asb,asc->bc", x.conj(), x)
    return (
        (u, s**0.5, 1 / s, vh, lost, x.transpose((2, 0, 1)), x.norm()),
        (sparse.contract("aa->", square), sparse.vdot(x, y), sparse.zeros(legs)),
        (sparse.eye(leg), sparse.twist(x, 0), sparse.concatenate([x, y], (0, 2))),
        sparse.unfuse(sparse.fuse(x, (0, 1)), 0),
        sparse.embed(x, [Leg([2, 1, 0], [3, 7, 7]), *legs[1:]]),
    )


def test_a_new_structure_compiles_nothing(device):
    for n in 2, 5:
        jax.block_until_ready(everything(n))
    with compilations() as names:
        for n in 3, 4:
            jax.block_until_ready(everything(n))
    assert names == []


def test_nor_does_its_gradient():
    def loss(x):
        u, _, vh = sparse.svd("asb->asx,xb", x, rank=6, absorb="both")
        return (sparse.contract("asx,xb->asb", u, vh) - 2 * x).norm()

    def gradient(n):
        leg = Leg([0, 1], [n, 9 - n])
        x = sparse.random(jax.random.key(0), [leg, SPIN, leg.dual()])
        return jax.block_until_ready(jax.grad(loss)(x))

    gradient(4)
    with compilations() as names:
        gradient(5)
    assert names == []


@pytest.mark.gpu
def test_only_a_truncation_reads_from_the_device():
    leg = Leg([0, 1], [40, 30])
    x = sparse.random(jax.random.key(0), [leg, SPIN, leg.dual()])
    with jax.transfer_guard_device_to_host("disallow"):
        both = sparse.contract("asb,btc->astc", x, x).transpose((1, 0, 2, 3))
        results = (
            sparse.svd("satc->sax,xtc", both / both.norm()),
            sparse.qr("asb->asx,xb", x),
        )
        jax.block_until_ready(results)


def test_data_have_their_own_length_and_tensors_can_be_stored(device):
    leg = Leg([0, 1], [2, 3])
    x = 2 * sparse.symmetric(np.eye(5), [leg, leg.dual()])
    assert isinstance(x.data, jax.Array)
    assert x.data is x.data is jax.tree.leaves(x)[0]
    assert x.data.tolist() == [*2 * np.eye(2).ravel(), *2 * np.eye(3).ravel()]
    for other in pickle.loads(pickle.dumps(x + x)), copy.deepcopy(x + x):
        assert_close(dense(other - x), dense(x))
    assert len(pickle.dumps(x + x)) < 2000


def test_data_keep_the_precision_and_the_device_of_their_making():
    first, second = jax.devices("cpu")[:2]
    with jax.default_device(second):
        elsewhere = sparse.contract("ab,bc->ac", sparse.eye(SPIN), sparse.eye(SPIN))
    assert elsewhere.data.device is second

    x = sparse.contract("ab,bc->ac", sparse.eye(SPIN) / 3, sparse.eye(SPIN))
    with jax.enable_x64(False), jax.default_device(second):
        assert (x.data.dtype, x.data.device) == (np.float64, jax.devices()[0])
    with pytest.raises(ValueError, match="different devices"):
        sparse.contract("ab,bc->ac", *(jax.device_put(x, d) for d in (first, second)))


def test_a_contraction_that_makes_a_nan_is_named(device):
    infinite, zero = sparse.eye(SPIN) * np.inf, 0 * sparse.eye(SPIN)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="contract"):
        sparse.contract("ab,bc->ac", infinite, zero)


def test_a_bond_can_be_found_while_a_program_is_traced():
    constant = of_blocks(np.diag([4.0, 1]), np.diag([3.0, 2]))

    def truncated(x):
        with jax.ensure_compile_time_eval():
            bond = sparse.svd("ab->ax,xb", constant, rank=2)[0].legs[1]
        return sparse.svd("ab->ax,xb", x, bond)[1].data

    assert_close(jax.jit(truncated)(constant), np.array([4.0, 3]))


@pytest.mark.parametrize("is_partitionable", [True, False])
@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_a_key_gives_the_same_tensor_under_jit(generator, is_partitionable):
    key, legs = jax.random.key(0, impl=generator), [Leg([0], [3])] * 2
    with jax.threefry_partitionable(is_partitionable):
        expected = jax.random.normal(key, (9,))
        assert_close(sparse.random(key, legs).data, expected)
        assert_close(jax.jit(lambda key: sparse.random(key, legs))(key).data, expected)


def test_a_tensor_that_a_program_captures_holds_no_tracer():
    x = 2 * sparse.eye(SPIN)
    assert jax.jit(lambda a: (a * x).norm())(0.0) == 0
    assert x.data.tolist() == [2, 2]


def test_the_padding_stays_zero(device):
    x = sparse.eye(SPIN)
    weights = sparse.svd("ab->ax,xb", x)[1]
    with jax.debug_nans(True):
        assert (x * np.inf).norm() == (x / 0).norm() == np.inf
        assert_close((weights**0).norm() ** 2, np.float64(2))


def test_a_buffer_wastes_little_once_it_is_large():
    sizes = np.geomspace(1, 2**33, 999).astype(int).tolist()
    lengths = list(map(buffers.capacity, sizes))
    assert all(
        n <= m <= max(1.5 * n, 2**24) for n, m in zip(sizes, lengths, strict=True)
    )
    assert len({n for n in lengths if n < 2**30}) < 20


def operand_result(plan, problem, operands, spoil=lambda table: table):
    prepared = plan.prepared(problem)
    arrays = (np.append(x.data, np.full(3, np.nan, x.dtype)) for x in operands)
    run = dataclasses.replace(prepared, table=spoil(prepared.table.copy()))
    return np.asarray(run(*arrays, problem.tensors[2].size + 5))


@pytest.mark.parametrize("kernel", kernels.KERNELS, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("seed", range(4))
def test_each_kernel_reads_its_table_as_an_operand(gpu, kernel, seed):
    subscripts, operands = random_pair(seed, modes="abcd")
    problem = problem_of(subscripts, operands)
    result = operand_result(plans_of(kernel, problem)[0], problem, operands)
    expected = np.einsum(subscripts, *map(dense, operands))
    assert_close(to_numpy(result[:-5], problem.terms[2].structure), expected)
    assert not result[-5:].any()


@pytest.mark.parametrize(
    "kernel", [*kernels.KERNELS, None], ids=lambda x: type(x).__name__
)
def test_a_spoilt_table_gives_an_error_or_stays_within_its_buffers(gpu, kernel):
    """Only a word that no tile reads, or that is still in range, may go unnoticed."""
    operands = tensors("ij,jk", density=1, sections=dict.fromkeys("ijk", (2, 3)))
    problem = problem_of("ij,jk->ik", operands)
    plan = plans_of(kernel, problem)[0] if kernel else host.Plan()
    rng, noticed = np.random.default_rng(0), 0

    def spoil(table):
        table[rng.choice(np.flatnonzero(table))] = rng.choice(
            [2**31 - 1, 2**20, -(2**20)]
        )
        return table

    with jax.default_device(
        None
        if kernel and _shim.local_gpu().platform == "gpu"
        else jax.devices("cpu")[0]
    ):
        for _ in range(20):
            try:
                noticed += np.isnan(
                    operand_result(plan, problem, operands, spoil)
                ).all()
            except jax.errors.JaxRuntimeError as error:
                noticed += kernel is None and "jax_cutensor" in str(error)
    assert noticed >= 18


def spectra(rng, shape, dtype):
    size = min(shape)
    left, right = (
        np.linalg.qr(random((n, size), dtype, rng.integers(99)))[0] for n in shape
    )
    eps = np.finfo(dtype).eps
    for values in (
        np.geomspace(1, eps / 100, size),
        np.resize([3, 3, 3, 1, 1, 0.5], size),
        np.arange(size) < size // 3,
        np.zeros(size),
    ):
        yield ((left * values) @ right.conj().T).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.any_jax
def test_sectors_of_any_shape_rank_and_scale(device, dtype):
    is_real_gpu = jax.default_backend() == "gpu" and not jax.default_device.value
    shapes = [(1, 1), (3, 19), (18, 10)] + [(130, 77), (300, 512)] * is_real_gpu
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    blocks = [x for shape in shapes for x in spectra(rng, shape, dtype)]
    scales = np.resize([1, info.max**0.8, info.tiny**0.6], len(blocks)).tolist()
    factors = sparse.svd(
        "ab->ax,xb", of_blocks(*map(np.multiply, blocks, scales)).astype(dtype)
    )
    u, s, vh = map(dense, factors)
    for isometry in u, vh.T:
        assert abs(isometry.conj().T @ isometry - np.eye(len(s))).max() < 30 * info.eps
    values = np.split(s, np.cumsum(factors[1].sections[0])[:-1])
    for block, scale, found in zip(blocks, scales, values, strict=True):
        expected = np.linalg.svd(block.astype(complex), compute_uv=False)
        assert abs(found / scale - expected).max() <= 30 * info.eps * expected[0]
        assert (np.diff(found) <= 0).all()
    unscaled = np.concatenate(list(map(np.divide, values, scales)))
    assert abs(u * unscaled @ vh - dense(of_blocks(*blocks))).max() < 60 * info.eps


@pytest.mark.covering
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.mostly_any_jax
def test_eager_factors_have_the_gauge_of_compiled_ones(device, dtype):
    rng = np.random.default_rng(1)
    shapes = [(6, 9), (10, 5)]
    tensor = of_blocks(*(list(spectra(rng, shape, dtype))[1] for shape in shapes))
    square = sparse.contract("ab,cb->ac", tensor, tensor.conj())
    bond = Leg([0, 1], [4, 2])

    def factors(tensor, square):
        return (
            sparse.svd("ab->ax,xb", tensor, bond, absorb=(1, -0.5)),
            sparse.eigh("ab->ax", -square, bond),
            sparse.qr("ab->ax,xb", tensor),
        )

    found = factors(tensor, square)
    with options(route="xla"):
        assert_close(found, jax.jit(factors)(tensor, square), 1e-11)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_sector_that_is_not_finite_spoils_only_itself(device, bad):
    tensor = of_blocks(np.diag([3.0, 2]), np.diag([1, bad]))
    u, s, vh = sparse.svd("ab->ax,xb", tensor)
    for x, count in (u, 4), (s, 2), (vh, 4):
        assert np.isnan(x.data).tolist() == [False] * count + [True] * count


@pytest.mark.any_jax
def test_small_and_large_sectors_take_different_solvers_in_one_call(gpu, monkeypatch):
    monkeypatch.setattr(jacobi, "_LONGEST_BOND", 3)
    tensor = of_blocks(random((3, 5)), random((7, 4)), random((2, 2)), random((5, 6)))
    u, _, vh = sparse.svd("ab->ax,xb", tensor, 9, absorb="left")
    left, values, right = np.linalg.svd(dense(tensor))
    assert_close(dense(u) @ dense(vh), left[:, :9] * values[:9] @ right[:9])


@pytest.mark.parametrize("scale", [1, 1e-9], ids=["as guessed", "more than guessed"])
@pytest.mark.any_jax
def test_a_large_sector_that_keeps_little_is_iterated(monkeypatch, scale):
    ranks, iterate = [], subspace.iterate
    monkeypatch.setattr(
        subspace, "iterate", lambda *xs: ranks.append(xs[1]) or iterate(*xs)
    )
    monkeypatch.setattr(decomposition, "_LEAST_ITERATED_ON_A_CPU", 0)
    monkeypatch.setattr(jacobi, "_LONGEST_BOND", 0)
    jax.clear_caches()
    rng = np.random.default_rng(0)
    blocks = [next(spectra(rng, (200, 200), "float64")) for _ in range(3)]
    tensor = of_blocks(blocks[0], scale * 0.9 * blocks[1], scale * 0.8 * blocks[2])
    left, values, right = np.linalg.svd(dense(tensor))

    def truncated(x, rank):
        return sparse.svd("ab->ax,xb", x, rank, absorb="left", return_discarded=True)

    eager = truncated(tensor, 21)
    assert ranks
    staged = jax.jit(truncated, static_argnums=1)(tensor, eager[0].legs[1])
    for u, _, vh, lost in eager, staged:
        assert_close(dense(u) @ dense(vh), left[:, :21] * values[:21] @ right[:21])
        assert_close(lost, (values[21:] ** 2).sum() / (values**2).sum())


def test_under_jit_the_program_does_not_grow_with_the_sectors():
    def length(count):
        shapes = [(1 + n % 7, 1 + n % 5) for n in range(count)]
        factorise = jax.jit(lambda x: sparse.svd("ab->ax,xb", x, absorb="left"))
        return factorise.lower(of_blocks(*map(random, shapes))).as_text().count("\n")

    assert length(80) == length(8)
