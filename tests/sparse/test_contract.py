"""`sparse.contract`, against the dense `contract`."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import _shim, contract, contractions_saveable, options, sparse
from jax_cutensor._algorithms import bench
from jax_cutensor.sparse import BlockSparse, _algorithms
from jax_cutensor.sparse._algorithms import cutensor as on_cutensor
from jax_cutensor.sparse._algorithms import grouped
from tests.helpers import (
    FLOATS,
    assert_close,
    cuda_program,
    forget,
    has_cuda_graph,
    primitives,
    random,
)
from tests.sparse.blocks import assert_alike, both, tensors

pytestmark = pytest.mark.any_jax


def with_derivatives(function):
    """Its value, a gradient, and second derivatives in forward and reverse mode."""

    def size(tree):
        return sum(jnp.sum(jnp.abs(x + 1) ** 2) for x in jax.tree.leaves(tree))

    def run(*operands):
        gradient = jax.grad(lambda xs: size(function(*xs)))
        second = jax.grad(lambda xs: size(gradient(xs)))(operands)
        return function(*operands), jax.jvp(gradient, (operands,), (operands,)), second

    return run


def calls(function, *arguments):
    program = cuda_program(function, *arguments)
    targets = _shim.SPARSE_CALL_TARGET, _shim.TABLE_CALL_TARGET
    return sum(program.count(f"@{target}") for target in targets)


def check_random_structures(seed):
    rng = np.random.default_rng(seed)
    sections = {m: rng.choice([1, 1, 2, 2, 0], rng.integers(1, 4)) for m in "abcd"}
    terms = ["", "", ""]
    for mode in sections:
        for index in rng.permutation(3)[:2]:
            terms[index] += mode
    subscripts = "{},{}->{}".format(*("".join(rng.permutation(list(t))) for t in terms))
    dtypes = rng.choice(["float64", "complex128"], 2)
    density = 0 if seed == 0 else rng.choice([0.4, 0.7, 1])
    operands = tensors(subscripts, seed, dtypes, density, sections)
    assert_alike(subscripts, with_derivatives, *operands, tolerance=1e-12)


@pytest.fixture
def without_tables(monkeypatch):
    """Leaves `auto` only the libraries, as on a machine without NVRTC."""
    others = tuple(each for each in _algorithms.FOR_PAIRS if each.route != "kernel")
    monkeypatch.setattr(_algorithms, "FOR_PAIRS", others)
    jax.clear_caches()


@pytest.mark.covering
@pytest.mark.parametrize("seed", range(12))
def test_random_structures_and_their_derivatives(sparse_route, seed):
    check_random_structures(seed)


@pytest.mark.halved
@pytest.mark.parametrize("seed", range(12))
def test_random_structures_in_sectors(without_tables, seed, monkeypatch):
    monkeypatch.setattr(on_cutensor, "_EFFICIENCY", 1e-18)
    check_random_structures(seed)


def test_large_blocks_are_joined_into_a_product_for_each_sector(no_gpu):
    # What is large depends on the card, so the choice is made for the nominal one.

    def program(extent, **settings):
        keys = sparse.allowed_blocks([(0, 1)] * 3, [1, 1, 1], modulus=2)
        blocks = dict.fromkeys(keys, np.zeros((extent, 1, extent)))
        tensor = BlockSparse.from_blocks([(extent,) * 2, (1, 1), (extent,) * 2], blocks)
        with options(autotune=False, **settings):
            return cuda_program(
                functools.partial(sparse.contract, "abi,icd"), tensor, tensor
            )

    assert program(700, route="auto").count("dot_general") == 2
    for others in [program(8), program(700, route="cutensor")]:
        assert "dot_general" not in others


@pytest.mark.parametrize(
    "subscripts",
    [
        "aij,jk->kai",
        "ij,ij->",
        "i,k->ki",
        "ij,->ji",
        ",->",
        "ij,jk,ka,a->i",
        "lij,ljk->ikl",
        "iij,jk->k",
        "aij,jk->i",
        "ii->",
        "aij->jia",
        "ij->ij",
        "iai->ai",
    ],
)
def test_expressions(sparse_route, subscripts):
    assert_alike(subscripts, lambda f: f, *tensors(subscripts, density=0.8))


def test_other_notations_and_plain_scalars():
    a, b = tensors("aij,jk")
    expected = both("aij,jk->aik")[1](a, b)
    assert_close(sparse.contract("...j,jk,", a, b, 2).todense(), 2 * expected)
    assert_close(sparse.contract(a, [0, 1, 2], b, [2, 3]).todense(), expected)


def test_the_result_has_every_block_with_a_product_and_no_other():
    lhs = BlockSparse.from_dense(
        np.ones((3, 3)), [(1, 1, 1)] * 2, [(0, 0), (0, 1), (2, 2)]
    )
    rhs = BlockSparse.from_dense(
        np.ones((3, 3)), [(1, 1, 1)] * 2, [(0, 1), (1, 1), (1, 2)]
    )
    assert list(sparse.contract("ij,jk", lhs, rhs).blocks) == [(0, 1), (0, 2)]


@pytest.mark.parametrize(
    "dtypes",
    [
        *zip(FLOATS, FLOATS, strict=True),
        *zip(FLOATS, FLOATS[::-1], strict=True),
        ("float32", "complex64"),
        ("int32", "float32"),
        ("int32", "int8"),
        ("bool", "bool"),
    ],
    ids="-".join,
)
@pytest.mark.covering
def test_dtypes(sparse_route, dtypes):
    assert_alike("ik,ka->ai", lambda f: f, *tensors("ik,ka", 1, dtypes))


@pytest.mark.covering(("axes", "sparse_route"), "count")
@pytest.mark.parametrize("axes", [(0, None), (None, 1), (1, 0)], ids=str)
@pytest.mark.parametrize("count", [0, 3])
def test_vmap_and_its_gradient(sparse_route, axes, count):
    def stack(x, axis):
        scales = np.arange(1.0, count + 1)
        return x if axis is None else np.moveaxis(np.multiply.outer(scales, x), 0, axis)

    def transform(function):
        mapped = jax.vmap(function, axes)
        return jax.value_and_grad(lambda *xs: jnp.sin(mapped(*xs)).sum(), (0, 1))

    operands = [
        jax.tree.map(functools.partial(stack, axis=axis), x)
        for x, axis in zip(tensors("ik,ka", 1), axes, strict=True)
    ]
    assert_alike("ik,ka->ai", transform, *operands)


def test_nested_vmap(sparse_route):
    pair = jax.tree.map(lambda x: random((2, 3, len(x))), tensors("ik,ka", 1))
    assert_alike("ik,ka->ai", lambda f: jax.vmap(jax.vmap(f)), *pair)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scan_over_data_at_odd_offsets(sparse_route, dtype):
    lhs, rhs = tensors("ii,ii", dtypes=[dtype] * 2, density=1, sections={"i": (1, 2)})
    stack = jax.tree.map(lambda x: random((5, len(x)), dtype), rhs)

    def transform(function):
        def step(carry, x):
            product = function(carry, x)
            return BlockSparse.from_dense(product, lhs.sections, lhs.blocks), product

        return jax.value_and_grad(lambda *xs: lax.scan(step, *xs)[1].sum(), (0, 1))

    assert_alike("ij,jk->ki", transform, lhs, stack)


@pytest.mark.parametrize(("ratio", "dots"), [(1.5, 1), (0.5, 0)])
def test_the_tuner_decides_between_matrix_products_and_cutensor(
    imitation, without_tables, monkeypatch, ratio, dots
):
    """The products are timed first, and `ratio` is cuTENSOR's time over theirs."""
    races = []
    monkeypatch.setattr(
        bench, "_race", lambda *xs: races.append(xs) or [1.0, ratio][: len(xs[2])]
    )
    x = sparse.BlockSparse.from_blocks([[2000]] * 2, {(0, 0): np.eye(2000)})
    for _ in range(2):
        forget()
        program = jax.jit(lambda x: sparse.contract("ij,jk", x, x)).lower(x).as_text()
        assert (program.count("dot_general"), len(races)) == (dots, 2)


def test_a_wide_batch_mode_runs_in_plain_jax(imitation, without_tables, caplog):
    operands = tensors("aik,ak")
    with caplog.at_level(logging.INFO, "jax_cutensor"):
        assert_alike("aik,ak->ia", lambda f: f, *operands)
    assert "section wider than 1" in caplog.text
    with options(route="cutensor"), pytest.raises(ValueError, match="wider than 1"):
        sparse.contract("aik,ak->ia", *operands)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"route": "cutensor", "workspace_limit": 10}, "workspace_limit"),
    ],
)
def test_a_route_that_is_named_does_not_fall_back(imitation, settings, message):
    with options(**settings), pytest.raises(ValueError, match=message):
        sparse.contract("ik,ka", *tensors("ik,ka", density=1))


def test_the_kernels_need_a_gpu():
    on_cpu = jax.default_device(jax.devices("cpu")[0])
    with on_cpu, options(route="kernel"), pytest.raises(ValueError, match="NVIDIA GPU"):
        sparse.contract("ik,ka", *tensors("ik,ka", density=1))


def test_cutensor_refuses_more_than_32_modes(imitation):
    tensor = BlockSparse.from_blocks([(1,)] * 33, {(0,) * 33: np.full((1,) * 33, 3.0)})
    with options(route="cutensor"), pytest.raises(ValueError, match="at most 32"):
        sparse.contract("...,...->...", tensor, tensor)


def test_a_precision_that_cutensor_lacks_is_not_narrowed():
    operands = tensors("ik,ka", dtypes=["float32"] * 2, density=1)
    with jax.default_matmul_precision("F64_F64_F64"):
        assert calls(functools.partial(sparse.contract, "ik,ka"), *operands) == 0


def test_one_call_for_each_pair():
    operands = tensors("ij,jk,ka", density=1)
    chain = functools.partial(sparse.contract, "ij,jk,ka->ia")
    assert calls(chain, *operands) == 2
    stacked = jax.tree.map(lambda x: np.stack([x, x]), operands)
    assert calls(jax.vmap(chain), *stacked) == 2
    assert calls(jax.grad(lambda xs: (chain(*xs).data ** 2).sum()), operands) == 6
    with options(route="xla"):
        assert calls(chain, *operands) == 0


@pytest.mark.parametrize("autotune", [True, False])
def test_repeatable_runs_ask_for_reproducible_results(imitation, autotune):
    before = imitation.ReproducibleRuns()
    with options(route="cutensor", autotune=autotune):
        jax.block_until_ready(sparse.contract("ik,ka", *tensors("ik,ka", density=1)))
    assert imitation.ReproducibleRuns() == before + (not autotune)


def test_plain_jax_groups_blocks_and_forms_no_dense_tensor():
    count = 2000
    blocks = {(i, i): random((8, 8), seed=i % 3) for i in range(count)}
    diagonal = BlockSparse.from_blocks([(8,) * count] * 2, blocks)
    with options(route="xla"):
        lowered = jax.jit(lambda x: sparse.contract("ij,jk", x, x)).lower(diagonal)
    assert lowered.as_text().count("dot_general") == 1
    compiled = lowered.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * diagonal.data.nbytes
    assert_close(
        compiled(diagonal).data[-64:], (blocks[1999, 1999] @ blocks[1999, 1999]).ravel()
    )


def test_plain_jax_copies_only_so_many_blocks_at_once(monkeypatch):
    monkeypatch.setattr(grouped, "_LEAST_BATCH", 0)
    operands = tensors("ij,jk", density=0.9, sections=dict.fromkeys("ijk", (2,) * 7))
    with options(route="xla"):
        assert "while" in cuda_program(both("ij,jk")[0], *operands)
        assert_alike("ij,jk", lambda f: f, *operands)


def test_the_checkpoint_policy_saves_it():
    def count(policy):
        loss = jax.checkpoint(
            lambda xs: jnp.sin(sparse.contract("ik,ka", *xs).data).sum(), policy=policy
        )
        return primitives(jax.grad(loss), tensors("ik,ka")).count(
            "cutensor_sparse_contract"
        )

    assert (count(None), count(contractions_saveable)) == (4, 3)


@pytest.mark.parametrize("name", ["xla", "cutensor"])
@pytest.mark.parametrize("is_mapped_by_hand", [True, False])
def test_a_stack_that_is_sharded(imitation, name, is_mapped_by_hand):
    lhs, rhs = tensors("ik,ka", 1)
    stack = jax.tree.map(lambda x: random((4, len(x))), lhs)

    def gradient(stack, rhs, wrap=lambda f: f):
        product = wrap(jax.vmap(functools.partial(sparse.contract, "ik,ka"), (0, None)))
        return jax.grad(lambda *xs: (product(*xs).data ** 2).sum(), (0, 1))(stack, rhs)

    expected = gradient(stack, rhs)
    if is_mapped_by_hand:
        specs = {"in_specs": (jax.P("x"), jax.P()), "out_specs": jax.P("x")}
        gradient = functools.partial(
            gradient, wrap=functools.partial(jax.shard_map, **specs)
        )
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), options(route=name):
        assert_close(
            jax.jit(gradient)(jax.device_put(stack, jax.P("x")), rhs), expected
        )


@pytest.mark.gpu
def test_beside_calls_that_cuda_graphs_capture(cutensor, tmp_path):
    def chain(x, tensor):
        for _ in range(3):
            for _ in range(8):
                x = contract("ij,jk->ki", x, np.eye(6))
            factor = BlockSparse.from_dense(x, tensor.sections, tensor.blocks)
            x = sparse.contract("ij,jk", factor, tensor).todense()
        return x

    (tensor,) = tensors("ii", density=1)
    flags = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    compiled = jax.jit(chain).lower(np.eye(6), tensor).compile(flags)
    assert has_cuda_graph(tmp_path)
    for seed in range(3):
        x = random((6, 6), seed=seed)
        expected = x @ np.linalg.matrix_power(np.asarray(tensor.todense()), 3)
        assert_close(compiled(x, tensor), expected)


@pytest.mark.covering
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("autotune", [True, False])
@pytest.mark.parametrize(
    ("subscripts", "extents"),
    [
        ("aij,jkb->kaib", (1, 2, 3) * 3),
        ("ij,jk->ki", (1,) * 60),
        ("ij,jk->ik", (700, 1500)),
        ("abij,jiba->", (9, 30)),
        ("abij,ji->ba", (9, 30)),
        ("ab,ij->aibj", (40, 3)),
        ("abcdefghj,jk->khgfedcba", (4,)),
    ],
)
def test_the_workspace_of_an_export_is_ample(
    cutensor, subscripts, extents, dtype, autotune, monkeypatch
):
    emitted, emit = [], on_cutensor.Plan.emit
    monkeypatch.setattr(
        on_cutensor.Plan,
        "emit",
        lambda *xs, **keywords: emitted.append(xs[:2]) or emit(*xs, **keywords),
    )
    sections = dict.fromkeys(subscripts, extents)
    operands = tensors(subscripts, 0, [dtype] * 2, 1, sections)
    with options(autotune=autotune):
        jax.jit(functools.partial(sparse.contract, subscripts)).lower(*operands)
    ((plan, problem),) = emitted
    bound = on_cutensor.workspace_bound(on_cutensor._terms(problem))
    assert plan.workspace_bytes < bound / 1.5
