"""The shim's handlers and plan cache, over the stand-in."""

import ctypes
import functools
import gc
import itertools
import threading

import jax
import numpy as np
import pytest

from jax_cutensor import _shim, contract, options
from tests.helpers import assert_close, eventually, operands, reference, run_python
from tests.stand_in import make_plans

_fresh_extent = itertools.count(101)


@pytest.fixture(autouse=True)
def _forced(imitation):
    with options(route="cutensor"):
        yield


def fresh_operands():
    """A pair for which no plan is cached."""
    return operands([(next(_fresh_extent), 3), (3, 2)])


def call_directly(a, b, workspace=2000, **changes):
    attributes = {
        "version": np.int64(1),
        "name": "by hand",
        "lhs_modes": np.int32([0, 1]),
        "rhs_modes": np.int32([1, 2]),
        "out_modes": np.int32([0, 2]),
        "conjugate_lhs": False,
        "conjugate_rhs": False,
        "compute": "64F",
        "algorithm": "default",
        "kernel_rank": np.int64(0),
        "workspace_limit": np.int64(2000),
    }
    results = [
        jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), a.dtype),
        jax.ShapeDtypeStruct((workspace,), np.uint8),
    ]
    call = jax.ffi.ffi_call(_shim.CALL_TARGET, results)
    return np.asarray(call(a, b, **attributes | changes)[0])


@pytest.mark.parametrize("initialize", [False, True])
def test_a_program_plans_once(imitation, initialize):
    imitation.InitializeFirst(initialize)
    a, b = fresh_operands()
    plans, runs = imitation.PlansMade(), imitation.ContractionsRun()
    for _ in range(3):
        assert_close(contract("ij,jk", a, b), a @ b)
    assert imitation.PlansMade() == plans + 1
    assert imitation.ContractionsRun() == runs + 3


def test_calls_that_differ_in_one_thing_share_no_plan(imitation):
    # The stand-in's values are the same at any precision, so only a count can tell.
    arrays = [x.astype("complex64") for x in fresh_operands()]
    real = [x.real for x in arrays]
    for pair, changes in [
        (arrays, {}),
        (real, {}),
        (arrays, {"compute": "TF32"}),
        (arrays, {"compute": "3XTF32"}),
        (arrays, {"conjugate_lhs": True}),
        (arrays, {"conjugate_rhs": True}),
    ]:
        plans = imitation.PlansMade()
        for _ in range(2):
            call_directly(*pair, **{"compute": "32F"} | changes)
            jax.clear_caches()  # So that it is the shim's cache that serves the second.
        assert imitation.PlansMade() == plans + 1, changes


def test_each_device_has_its_own_handle_and_plan(imitation):
    a, b = fresh_operands()
    plans = imitation.PlansMade()
    for device in jax.devices("cpu"):
        assert_close(contract("ij,jk", jax.device_put(a, device), b), a @ b)
    assert imitation.PlansMade() == plans + 4


def test_the_workspace_is_what_the_plan_requires():
    # The stand-in suggests 4096 bytes, and its plans then require 1000.
    lowered = jax.jit(functools.partial(contract, "ij,jk")).lower(*fresh_operands())
    assert "tensor<1256xui8>" in lowered.as_text()
    assert 1256 <= lowered.compile().memory_analysis().temp_size_in_bytes < 2048


def allocated_bytes():
    """What the C library has handed out. It counts leaks that the stand-in cannot."""

    class Counts(ctypes.Structure):
        _fields_ = (
            ("_", ctypes.c_size_t * 7),
            ("used", ctypes.c_size_t),
            ("__", ctypes.c_size_t * 2),
        )

    for thread in threading.enumerate():
        if thread.name == "jax_cutensor_nvrtc":  # An earlier test's, and it allocates.
            thread.join()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Counts
    return mallinfo().used


def test_ten_thousand_plans_do_not_accumulate(imitation):
    capacity = _shim.native.CACHE_CAPACITY
    make_plans(range(10_000, 10_000 + capacity))
    full, made, allocated = (
        imitation.LivePlans(),
        imitation.PlansMade(),
        allocated_bytes(),
    )
    make_plans(range(20_000, 30_000))
    assert imitation.PlansMade() == made + 10_000
    assert imitation.LivePlans() <= full
    assert imitation.LiveObjects() == 0
    assert allocated_bytes() < allocated + 10_000 * 16  # Less than any allocation each.


def test_the_least_recently_used_plan_is_evicted(imitation):
    plans = imitation.PlansMade()
    for extent in range(30_001, 32_001):
        make_plans([30_000, extent])
    assert imitation.PlansMade() == plans + 2001


def test_an_executable_keeps_its_evicted_plan_until_it_dies(imitation):
    capacity = _shim.native.CACHE_CAPACITY
    make_plans(range(50_000, 50_000 + capacity))
    jax.clear_caches()
    gc.collect()
    cached = imitation.LivePlans()  # Block-sparse plans have a cache of their own.

    a, b = fresh_operands()
    product = jax.jit(functools.partial(contract, "ij,jk"))
    product(a, b).block_until_ready()
    make_plans(range(40_000, 40_000 + capacity))
    plans = imitation.PlansMade()
    assert_close(product(a, b), a @ b)
    assert imitation.PlansMade() == plans
    assert imitation.LivePlans() == cached + 1

    del product
    jax.clear_caches()
    gc.collect()
    assert eventually(lambda: imitation.LivePlans() == cached)


@pytest.mark.parametrize("function", ["cutensorCreatePlan", "cutensorContract"])
def test_a_failure_in_planning_or_running_names_the_pair(imitation, function):
    a, b = fresh_operands()
    imitation.FailOnce(function.encode())
    with pytest.raises(RuntimeError, match=f"{function} returned CU") as failure:
        contract("xy,yz", a, b).block_until_ready()
    failure.match(rf"xy,yz->xz of float64\[{len(a)},3\]")
    assert_close(contract("xy,yz", a, b), a @ b)


@pytest.mark.parametrize(
    "changes",
    [
        {"kernel_rank": np.int64(3)},
        {"algorithm": "ttgt", "workspace": 300},
        {"algorithm": "ttgt", "workspace_limit": np.int64(0)},
        {"workspace": 0},
    ],
    ids=str,
)
def test_the_algorithm_is_only_a_hint(changes):
    a, b = fresh_operands()
    assert_close(call_directly(a, b, **changes), a @ b)


def test_a_later_format_is_refused():
    with pytest.raises((RuntimeError, ValueError), match=r"by hand: .*format 3"):
        call_directly(*fresh_operands(), version=np.int64(3))


def test_the_process_exits_with_work_in_flight():
    code = """
    import jax, jax.numpy as jnp, pytest, jax_cutensor
    from tests import stand_in
    x = jnp.eye(32)
    with stand_in.activate(pytest.MonkeyPatch()):
        # XLA runs a program in the background only if it sees arithmetic in it.
        step = lambda _, y: jax_cutensor.contract("ij,jk", y @ y, x)
        loop = jax.jit(lambda n, y: jax.lax.fori_loop(0, n, step, y))
        loop(1, x).block_until_ready()
        print(loop(30, x).is_ready())
    """
    process = run_python(code, JAX_PLATFORMS="cpu", JAX_CUTENSOR_ROUTE="cutensor")
    assert (process.returncode, process.stdout) == (0, "False\n"), process.stderr
    assert "jax_cutensor:" not in process.stderr


def test_16_bit_operands_are_widened_if_cutensor_insists(imitation):
    imitation.RefuseMixedWidths(True)
    arrays = operands([(3, 99), (99, 2)], "float16")
    result = contract("ij,jk", *arrays, preferred_element_type="float32")
    assert_close(result, reference("ij,jk", *arrays))
