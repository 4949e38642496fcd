"""The kernels against NumPy: on a GPU if there is one, and else built for the host."""

import concurrent.futures
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import _shim, contract, explain, options
from jax_cutensor._algorithms.kernels.product import Product
from jax_cutensor._algorithms.tiled import algorithm as tiled
from jax_cutensor._algorithms.tiled import fitting, launch, search
from tests.algorithms.pairs import by_hand, check, draw_pair, hardware, pair_of, plan_of
from tests.helpers import (
    FAMILIES,
    FLOATS,
    assert_close,
    best_plan,
    kernel_calls,
    operands,
    reference,
)

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.any_jax]
each_family = pytest.mark.parametrize("route", FAMILIES, indirect=True)


@pytest.mark.halved
def test_random_pairs_under_random_tilings(seed):
    rng = random.Random(seed)
    pair = draw_pair(rng)
    drafts = search.drafts(
        Product.of(pair),
        fitting.Limits(hardware(), None),
        on_tensor_cores=rng.random() < 0.6
        and tiled.may_use_tensor_cores(pair, hardware()),
        beam=search.THOROUGH.beam,
    )
    # Mostly not the best, whose tile would often hold all of so small a pair.
    chosen = drafts[int(len(drafts) * 0.8 * rng.random() ** 2)]
    _, tiling = rng.choice(list(chosen.exactly()))
    is_alone = tiling.stages > 1 and rng.random() < 0.3
    check(pair, plan_of(tiling, chunks=1 if is_alone else tiling.chunks))


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_block_that_takes_hundreds_of_tiles(stages):
    pair = pair_of("ab,cb->ca", {"a": 601, "b": 3, "c": 2}, "float32")
    check(pair, by_hand((4, 3, 2), (1, 4, 2, 1), is_resident=True, stages=stages))


@pytest.mark.parametrize("on_tensor_cores", [False, True])
def test_overlapping_tiles_count_each_term_once(on_tensor_cores):
    pair = pair_of("abc,bdc->ad", {"a": 5, "b": 3, "c": 101, "d": 3}, "float32")
    plan = by_hand(
        (5, 3, 14, 3),
        (1, 1, 1, 3),
        on_tensor_cores=on_tensor_cores,
        is_split=True,
        is_staged=True,
        chunks=3,
    )
    run = jax.jit(functools.partial(plan.emit, pair, name="pair"))
    a, b = np.ones(pair.lhs.shape, "f"), np.ones(pair.rhs.shape, "f")
    np.testing.assert_array_equal(run(a, b), 303)

    # The last term pads a tensor core's product, and term 90 lies in two tiles.
    a[1, 2, 100] = a[2, 0, 90] = np.inf
    np.testing.assert_array_equal(run(a, b).T, [[303, np.inf, np.inf, 303, 303]] * 3)


def test_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(launch, "_NARROW_REACH", 0)
    pair = pair_of("abc,db->cda", {"a": 9, "b": 5, "c": 77, "d": 3}, "float64")
    plan = best_plan(pair, hardware())
    assert plan.launch(pair).variant.has_wide_offsets
    check(pair, plan)


@each_family
@pytest.mark.parametrize("rhs", FLOATS)
@pytest.mark.parametrize("lhs", FLOATS)
@pytest.mark.covering(("lhs", "rhs"), ("lhs", "route"), ("rhs", "route"))
def test_every_pair_of_dtypes_is_read_as_it_is(lhs, rhs, route):
    arrays = operands([(5, 3, 8), (2, 3)], [lhs, rhs])
    product = functools.partial(contract, "asb,ts->atb", conjugate=(True, True))
    lowered = jax.jit(product).lower(*arrays)
    assert len(kernel_calls(lowered.as_text())) == 1
    assert "convert" not in lowered.as_text()
    assert_close(
        lowered.compile()(*arrays),
        reference("asb,ts->atb", *arrays, conjugate=(True, True)),
    )


@each_family
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_terms_are_summed_in_float32(dtype, route):
    ones = np.ones(4099, jnp.dtype(dtype))
    assert contract("i,i->", ones, ones, preferred_element_type="float32") == 4099
    assert contract("i,i->", ones[:4096], ones[:4096]) == 4096


@each_family
def test_derivatives_under_vmap(route):
    def gradients(einsum):
        def loss(state, gate):
            return jnp.sum(abs(einsum("asb,ts->atb", state, gate)) ** 2)

        return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), (3, 0)))

    arrays = operands([(6, 2, 7, 3), (3, 2, 2)], ["complex128", "float64"])
    assert len(kernel_calls(gradients(contract).lower(*arrays).as_text())) == 3
    assert_close(gradients(contract)(*arrays), gradients(jnp.einsum)(*arrays))


def test_inside_shard_map():
    mesh = jax.make_mesh((1,), ("x",), devices=[_shim.local_gpu()])
    local = functools.partial(contract, "asb,ts->atb")
    product = jax.shard_map(
        local, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
    )
    state, gate = operands([(5, 3, 8), (2, 3)])
    arrays = jax.device_put(state, jax.NamedSharding(mesh, jax.P("x"))), gate
    assert kernel_calls(jax.jit(product).lower(*arrays).as_text())
    assert_close(jax.jit(product)(*arrays), reference("asb,ts->atb", state, gate))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_tiling_that_was_chosen_for_a_far_larger_pair(dtype):
    def pair(rows):
        return pair_of("ak,kn->an", {"a": rows, "k": 299, "n": 271}, dtype)

    tiling = best_plan(pair(2**20)).tiling
    check(
        pair(max(300, tiling.tile[0] + 1)),
        plan_of(tiling, chunks=1, stages=max(2, tiling.stages)),
    )


@each_family
def test_scalars(route):
    assert contract(",->", np.float32(3), np.float32(4)) == 12


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("limit", [0, 100])
def test_workspace_limit_bounds_the_partial_sums(limit, dtype, without_direct):
    arrays = operands([(3, 40_000), (3, 40_000)], dtype)
    assert explain("ik,jk", *arrays).steps[0].workspace_bytes > 0
    with options(workspace_limit=limit):
        assert explain("ik,jk", *arrays).steps[0].workspace_bytes <= limit
        assert_close(contract("ik,jk", *arrays), reference("ik,jk", *arrays))


def test_threads_share_a_kernel():
    arrays = [operands([(50 + n, 4, 8), (4, 4)]) for n in range(8)]
    device = _shim.local_gpu()

    def work(pair):
        with jax.default_device(device), options(route="kernel"):
            return [contract("asb,ts->atb", *pair) for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for pair, results in zip(arrays, pool.map(work, arrays), strict=True):
            assert_close(results, [reference("asb,ts->atb", *pair)] * 3)


def test_buffers_of_other_sizes_are_refused():
    pair = pair_of("ab,bc->ac", {"a": 40, "b": 3, "c": 2}, "float32")
    plan = best_plan(pair, hardware())
    with pytest.raises((RuntimeError, ValueError), match="buffers of other sizes"):
        plan.emit(
            pair, jnp.ones((39, 3), "f"), jnp.ones((3, 2), "f"), ""
        ).block_until_ready()


@pytest.mark.parametrize(
    "function", ["cuModuleGetFunction", "cuFuncSetAttribute", "cuLaunchKernel"]
)
def test_a_failure_of_the_driver_is_named_and_passes(imitation, function):
    jax.clear_caches()
    a, b = operands([(7, 3), (3, 2)])
    imitation.FailOnce(function.encode())
    with pytest.raises(RuntimeError, match=f"xy,yz->xz of .*: {function} returned"):
        contract("xy,yz", a, b).block_until_ready()
    assert_close(contract("xy,yz", a, b), a @ b)
