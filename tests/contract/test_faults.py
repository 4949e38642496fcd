"""Inputs that broke similar libraries.

Those that need a GPU are in tests/test_gpu.py, leaks, workspaces and the plan cache's
key in tests/native, `shard_map` in tests/primitive, and loading in tests/project.
`scripts/check-packages` runs one wheel on the oldest and the newest JAX.
"""

import concurrent.futures
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import contract, explain, options
from tests.helpers import (
    CONJUGATIONS,
    assert_close,
    collectives,
    operands,
    random,
    reference,
    widen,
)

pytestmark = [pytest.mark.usefixtures("route"), pytest.mark.any_jax]


def relative_error(actual, expected):
    return np.linalg.norm(widen(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("real", "expected"), [("float32", "complex64"), ("float64", "complex128")]
)
def test_real_with_complex(real, expected, order):
    arrays = operands([(10, 10), (10, 5)], [real, "complex64"][::order])
    result = contract("ij,jk->ik", *arrays)
    assert result.dtype == expected
    assert_close(result, reference("ij,jk->ik", *arrays))


def test_a_float16_sum_does_not_stall():
    ones = np.ones(4096, np.float16)
    result = contract("i,i->", ones, ones)
    np.testing.assert_array_equal(result, np.float16(4096), strict=True)


def test_a_cached_plan_never_serves_another_problem():
    for dtype in ("float32", "float64", "float16", "complex64"):
        a, b = (
            np.arange(16, dtype=dtype).reshape(2, 2, 2, 2),
            np.arange(4, dtype=dtype).reshape(2, 2),
        )
        for precision in ("default", "highest"):
            first = contract("ijkl,ik->jl", a, b, precision=precision)
            second = contract("ijkl,jl->ik", a, b, precision=precision)
            np.testing.assert_array_equal(first, [[48, 54], [72, 78]])
            np.testing.assert_array_equal(second, [[24, 36], [72, 84]])
    for conjugate in CONJUGATIONS:
        arrays = a * (1 + 2j), b * (3 - 1j)
        result = contract("ijkl,ik->jl", *arrays, conjugate=conjugate)
        assert_close(result, reference("ijkl,ik->jl", *arrays, conjugate=conjugate))


def test_empty_tensors():
    result = contract("ij,jk->ik", np.ones((2, 0)), np.ones((0, 3)))
    np.testing.assert_array_equal(result, np.zeros((2, 3)), strict=True)
    mapped = jax.vmap(lambda x: contract("ij,jk->ik", x, np.ones((3, 4))))
    assert mapped(np.ones((0, 2, 3))).shape == (0, 2, 4)


def test_modes_of_extent_one():
    result = contract("abc,ade->bcde", np.ones((2, 1, 1)), np.ones((2, 1, 1)))
    np.testing.assert_array_equal(result, np.full((1, 1, 1, 1), 2.0), strict=True)


def test_slices_at_odd_offsets():
    stack, matrix = operands([(5, 3, 3), (3, 3)], "float32")

    @jax.jit
    def products(stack, matrix):
        _, scanned = lax.scan(lambda m, x: (m, contract("ij,jk", x, m)), matrix, stack)
        return scanned, jnp.stack(
            [contract("ij,jk", stack[i], matrix) for i in range(5)]
        )

    assert_close(products(stack, matrix), [widen(stack) @ matrix] * 2)


def test_eight_threads_with_cold_caches(route):
    device = jax.config.jax_default_device
    barrier = threading.Barrier(8)
    cases = [operands([(n, 3, 13), (13, 2, n + 1)]) for n in range(17, 25)]

    def work(start):
        with options(route=route), jax.default_device(device):
            barrier.wait(timeout=60)
            rotated = cases[start // 2 :] + cases[: start // 2]
            return [(contract("aib,bjc->caji", *case), case) for case in rotated * 3]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for results in pool.map(work, range(8)):
            for result, case in results:
                assert_close(result, reference("aib,bjc->caji", *case))


@pytest.mark.parametrize("by_keyword", [True, False])
def test_no_tf32_at_highest_precision(by_keyword):
    a, b, cotangent = operands([(64, 2, 64), (64, 64), (64, 2, 64)], "float32")

    def product(a, b):
        return contract(
            "isj,jk->ksi", a, b, precision="highest" if by_keyword else None
        )

    with jax.default_matmul_precision("default" if by_keyword else "highest"):
        result, pullback = jax.vjp(product, a, b)
    with jax.default_matmul_precision("default"):
        for_a, for_b = pullback(cotangent)
    assert relative_error(result, reference("isj,jk->ksi", a, b)) < 1e-6
    assert relative_error(for_a, reference("ksi,jk->isj", cotangent, b)) < 1e-6
    assert relative_error(for_b, reference("ksi,isj->jk", cotangent, a)) < 1e-6


def test_size_one_broadcasting():
    a, b = operands([(2, 1, 3, 3), (2, 4, 3)])
    result, pullback = jax.vjp(lambda a, b: contract("...ij,...j", a, b), a, b)
    assert_close(result, reference("...ij,...j", a, b))
    for_a, for_b = pullback(np.ones((2, 4, 3)))
    assert_close(for_a, np.broadcast_to(b.sum(1)[:, None, None], a.shape))
    assert_close(for_b, np.broadcast_to(a.sum(2), b.shape))


def test_gradient_of_a_diagonal():
    gradient = jax.grad(lambda x: contract("ijj,k->ik", x, np.ones(4)).sum())
    np.testing.assert_array_equal(gradient(np.ones((2, 3, 3))), [4 * np.eye(3)] * 2)


@pytest.mark.parametrize(("x", "expected"), [(1 + 1j, 2 + 3j), (1.0, 2.0)])
def test_complex_gradients(x, expected):
    _, pullback = jax.vjp(
        lambda x: contract("i,i->", x, np.array([2 + 3j])), np.array([x])
    )
    np.testing.assert_array_equal(pullback(1 + 0j)[0], [expected], strict=True)


def test_integers_do_not_pass_through_floats():
    result = contract("i,i->", np.int32([16777217]), np.int32([1]))
    assert (result.dtype, int(result)) == ("int32", 16777217)


@pytest.mark.covering(route=["auto"])
@pytest.mark.parametrize("limit", [None, 32])
@pytest.mark.parametrize(
    "optimize", ["auto", [(0, 1, 2), (0, 1, 2, 3)], [tuple(range(6))]], ids=str
)
def test_intermediates_that_blow_up(optimize, limit):
    arguments = "ij,ik,il,jk,jl,kl->ij", *[np.ones((4, 4))] * 6
    keywords = {"optimize": optimize, "max_intermediate_bytes": limit}
    np.testing.assert_array_equal(contract(*arguments, **keywords), np.full((4, 4), 16))
    largest = explain(*arguments, **keywords).largest_intermediate_bytes
    assert (largest <= 32) == (limit is not None)


@pytest.mark.usefixtures("imitation")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_is_not_gathered(kind):
    types = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.make_mesh((4,), ("x",), types, devices=jax.devices("cpu"))
    a, b = operands([(8, 2, 5), (8, 5, 3)])
    with jax.set_mesh(mesh):
        shards = jax.device_put((a, b), jax.P("x"))
        product = jax.jit(functools.partial(contract, "bij,bjk->bik"))
        compiled = product.lower(*shards).compile()
    assert not collectives(compiled.as_text())
    assert_close(compiled(*shards), a @ b)


def test_a_chain_of_products_replays_on_new_inputs():
    # XLA captures such a chain as a CUDA graph, here with a cold plan cache.
    @jax.jit
    def chain(x, matrices):
        for matrix in matrices:
            x = contract("ij,jk->ik", x, matrix)
        return x

    for seed in range(3):
        x, *matrices = (random((n, n + 1), seed=seed) for n in range(31, 52))
        assert_close(chain(x, matrices), np.linalg.multi_dot([x, *matrices]), 1e-12)
