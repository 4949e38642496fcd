"""The block-sparse kernels against NumPy: on the GPU, or else built for the host."""

import dataclasses
import functools
import gc

import jax
import numpy as np
import pytest

from benchmarks.programs import hubbard
from jax_cutensor import _shim, options, sparse
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.protocol import Prospect
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._tuning import chooser
from jax_cutensor.sparse import BlockSparse, _algorithms
from jax_cutensor.sparse._algorithms import kernels as block_kernels
from jax_cutensor.sparse._algorithms.launches import OperatorPlan, ProductPlan, SumPlan
from jax_cutensor.sparse._blocks.problems import SparsePair
from tests.helpers import CARDS, assert_close, eventually, forget, has_cuda_graph
from tests.sparse.blocks import (
    COMPLEX,
    REAL,
    assert_alike,
    check,
    plans_of,
    problem_of,
    random_pair,
    tensors,
    to_numpy,
)

pytestmark = pytest.mark.any_jax

OPERATORS, SUMS, PRODUCTS = block_kernels.KERNELS
each_kernel = pytest.mark.parametrize(
    "kernel", block_kernels.KERNELS, ids=["operators", "sums", "products"]
)


def on(card):
    return Target(Options(), CARDS[card], knows_hardware=True)


@each_kernel
@pytest.mark.parametrize("seed", range(6))
def test_random_structures(kernels, kernel, seed):
    subscripts, operands = random_pair(seed, modes="abcd")
    problem = problem_of(subscripts, operands)
    check(plans_of(kernel, problem)[0], problem, operands)


@each_kernel
@pytest.mark.parametrize(
    "dtypes",
    [
        (COMPLEX, COMPLEX, COMPLEX),
        (REAL, COMPLEX, COMPLEX),
        (COMPLEX, COMPLEX, REAL),
        ("float32", "complex64", "complex64"),
    ],
    ids="-".join,
)
def test_types(kernels, kernel, dtypes):
    sections = {"i": (3, 18), "j": (21, 2), "k": (9, 1), "l": (2,)}
    operands = tensors("jli,klj", 1, dtypes, 1, sections)
    problem = problem_of("jli,klj->ki", operands, dtypes[2])
    check(plans_of(kernel, problem)[0], problem, operands)


@pytest.mark.parametrize(
    ("kernel", "subscripts", "sections", "dtype"),
    [
        (PRODUCTS, "ij,jk->ik", {"i": (131, 9), "j": (67, 3), "k": (129,)}, REAL),
        (PRODUCTS, "ji,kj->ki", {"i": (70,), "j": (53, 16), "k": (65, 7)}, COMPLEX),
        (OPERATORS, "ijl,kj->ikl", {"i": (37, 1), "j": (2, 5), "k": (6,)}, REAL),
        (OPERATORS, "kj,ijl->ikl", {"i": (37,), "j": (4, 1), "k": (3, 4)}, COMPLEX),
        (SUMS, "ijl,ikl->jk", {"i": (301, 2), "j": (5,), "k": (1, 4)}, REAL),
    ],
    ids=["products", "complex_products", "operators", "complex_operators", "sums"],
)
def test_every_tile_on_blocks_that_outgrow_it(
    kernels, kernel, subscripts, sections, dtype
):
    operands = tensors(subscripts, 0, [dtype] * 2, 1, sections | {"l": (31,)})
    problem = problem_of(subscripts, operands, dtype)
    for plan in plans_of(kernel, problem):
        check(plan, problem, operands)


@pytest.mark.parametrize("dtype", ["float32", COMPLEX])
def test_the_product_of_a_card_without_float64_tensor_cores(kernels, dtype):
    sections = {"i": (70, 3), "j": (35, 2), "k": (9, 20)}
    operands = tensors("ij,jk", 0, [dtype] * 2, 1, sections)
    problem = problem_of("ij,jk->ik", operands, dtype)
    plan = dataclasses.replace(plans_of(PRODUCTS, problem)[0], on_tensor_cores=False)
    check(plan, problem, operands)


@each_kernel
def test_an_infinity_spoils_only_its_own_sums(kernels, kernel):
    lhs, rhs = tensors("ij,jk", 0, density=1, sections=dict.fromkeys("ijk", (3, 2)))
    lhs.data[8] = rhs.data[0] = np.inf
    problem = problem_of("ij,jk->ik", [lhs, rhs])
    result = plans_of(kernel, problem)[0].emit(problem, lhs.data, rhs.data, "infinite")
    is_spoilt = ~np.isfinite(to_numpy(result, problem.terms[2].structure))
    np.testing.assert_array_equal(is_spoilt, np.logical_or.outer(*np.eye(5)[[2, 0]]))


def test_gradients_of_mixed_operands_and_of_unused_blocks(kernels):
    def gradient(function):
        return jax.grad(lambda *xs: (abs(function(*xs) + 1) ** 2).sum(), (0, 1))

    assert_alike("aij,jk->kai", gradient, *tensors("aij,jk", 3, [REAL, COMPLEX], 0.4))


def test_a_table_is_freed_with_its_program(imitation):
    def live():
        jax.clear_caches(), gc.collect()
        return imitation.LiveAllocations()

    before = live()
    with options(route="kernel"):
        product = jax.jit(functools.partial(sparse.contract, "ik,ka"))
        jax.block_until_ready(product(*tensors("ik,ka", density=1)))
    assert imitation.LiveAllocations() == before + 1
    assert eventually(lambda: live() == before)


def test_the_tuner_times_a_kernel_and_restores_its_plan(imitation, monkeypatch):
    monkeypatch.setattr(Target, "is_modest", lambda *_: False)
    problem = problem_of("ik,ka->ia", tensors("ik,ka", density=1))
    algorithms = (OPERATORS, SUMS, PRODUCTS, _algorithms.FOR_PAIRS[-1])
    monkeypatch.setattr(block_kernels, "_NEAR", np.inf)
    monkeypatch.setattr(block_kernels.BlockKernel, "prospect", lambda *_: Prospect())
    monkeypatch.setattr(block_kernels, "_SHORTLIST", 0)
    target = Target.on([], Options("kernel"))
    first = chooser.choose(problem, algorithms, target)
    forget()
    runs = imitation.KernelsRun()
    assert len(first.timings_ms) == 3
    assert chooser.choose(problem, algorithms, target) == first
    assert imitation.KernelsRun() == runs


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_estimates_give_each_kind_of_pair_its_kernel(card):
    left, mpo, _, state = hubbard.tensors(hubbard.Case(600))
    first = problem_of("awb,bstc->awstc", [left, state])
    structure = first.terms[2].structure
    middle = BlockSparse(np.zeros(0), structure)
    second = problem_of("awstc,wxus->auxtc", [middle, mpo])
    turned = [second.terms[i] for i in (2, 0, 1)]
    dense = Pair(*(second.dense.tensors[i] for i in (2, 0, 1)), "highest")
    assert [
        type(chooser.choose(problem, _algorithms.FOR_PAIRS, on(card)).plan)
        for problem in (first, second, SparsePair(dense, tuple(turned)))
    ] == [ProductPlan, OperatorPlan, SumPlan]


@each_kernel
@pytest.mark.parametrize("architecture", ["sm_90", "compute_80"])
def test_nvrtc_compiles_it(kernel, architecture):
    problem = problem_of("ik,ka->ia", tensors("ik,ka", density=1))
    plan = next(kernel.plans(problem, on("H100"), all_tiles=False))
    image = compiler.image(plan.variant(problem), architecture)
    assert b"contract" in image
    assert (b"mma.sync" in image) == (kernel is PRODUCTS and architecture != "sm_90")


@pytest.mark.gpu
def test_cuda_graphs_capture_the_kernels(kernels, tmp_path):
    def power(x):
        for _ in range(3):
            x = sparse.contract("ij,jk", x, x)
        return x

    flags = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    inputs = [tensors("ii", seed, density=1)[0] for seed in range(3)]
    compiled = jax.jit(power).lower(inputs[0]).compile(flags)
    assert has_cuda_graph(tmp_path)
    assert _shim.TABLE_CALL_TARGET in compiled.as_text()
    for x in inputs:
        expected = np.linalg.matrix_power(np.asarray(x.todense()), 8)
        assert_close(compiled(x).todense(), expected, 1e-12)
