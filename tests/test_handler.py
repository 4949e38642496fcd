"""The shim's handlers and plan cache, over the stand-in."""

import functools
import gc
import itertools

import jax
import numpy as np
import pytest

from jax_cutensor import _shim, contract, options
from tests.helpers import assert_close, operands, random, reference

_fresh_extent = itertools.count(101)


@pytest.fixture(autouse=True)
def _forced(imitation):
    with options(route="cutensor"):
        yield


def fresh_operands():
    """A pair for which no plan is cached."""
    return operands([(next(_fresh_extent), 3), (3, 2)])


def call_directly(a, b, out_shape=None, workspace=2000, **changes):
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
        jax.ShapeDtypeStruct(out_shape or (a.shape[0], b.shape[1]), a.dtype),
        jax.ShapeDtypeStruct((workspace,), np.uint8),
    ]
    call = jax.ffi.ffi_call(_shim.CALL_TARGET, results)
    return np.asarray(call(a, b, **attributes | changes)[0])


def make_plans(extents):
    for extent in extents:
        vector = ("float64", [extent], [0], False)
        dot = (vector, vector, ("float64", [], [], False), "64F")
        _shim.native.required_workspace(0, dot, ("default", 0, 0))


@pytest.mark.parametrize("initialize", [False, True])
def test_a_program_plans_once(imitation, initialize):
    imitation.InitializeFirst(initialize)
    a, b = fresh_operands()
    plans, runs = imitation.PlansMade(), imitation.ContractionsRun()
    for _ in range(3):
        assert_close(contract("ij,jk", a, b), a @ b)
    assert imitation.PlansMade() == plans + 1
    assert imitation.ContractionsRun() == runs + 3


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


def test_ten_thousand_plans_do_not_accumulate(imitation):
    capacity = _shim.native.CACHE_CAPACITY
    make_plans(range(10_000, 10_000 + capacity))
    full = imitation.LivePlans()
    make_plans(range(20_000, 30_000))
    assert imitation.LivePlans() <= full
    assert imitation.LiveObjects() == 0


def test_the_least_recently_used_plan_is_evicted(imitation):
    plans = imitation.PlansMade()
    for extent in range(30_001, 32_001):
        make_plans([30_000, extent])
    assert imitation.PlansMade() == plans + 2001


def test_an_executable_keeps_its_evicted_plan_until_it_dies(imitation):
    a, b = fresh_operands()
    product = jax.jit(functools.partial(contract, "ij,jk"))
    product(a, b).block_until_ready()
    capacity = _shim.native.CACHE_CAPACITY
    make_plans(range(40_000, 40_000 + capacity))
    plans = imitation.PlansMade()
    assert_close(product(a, b), a @ b)
    assert imitation.PlansMade() == plans
    assert imitation.LivePlans() > capacity

    del product
    jax.clear_caches()
    gc.collect()
    assert imitation.LivePlans() == capacity


@pytest.mark.parametrize(
    "function",
    [
        "cuCtxPushCurrent_v2",
        "cutensorCreateTensorDescriptor",
        "cutensorCreateContraction",
        "cutensorOperationDescriptorGetAttribute",
        "cutensorCreatePlanPreference",
        "cutensorPlanPreferenceSetAttribute",
        "cutensorEstimateWorkspaceSize",
        "cutensorCreatePlan",
        "cutensorPlanGetAttribute",
        "cutensorContract",
    ],
)
def test_a_failure_is_named_and_passes(imitation, function):
    a, b = fresh_operands()
    imitation.FailOnce(function.encode())
    with pytest.raises(RuntimeError, match=f"{function} returned CU") as failure:
        contract("xy,yz", a, b).block_until_ready()
    failure.match(rf"xy,yz->xz of float64\[{len(a)},3\]")
    assert imitation.LiveObjects() == 0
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


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": np.int64(2)}, "format 2"),
        ({"lhs_modes": np.int32([0, 1, 3])}, "rank 2 was given 3 modes"),
        ({"rhs_modes": np.int32([2, 1])}, "mode 1 has extents 3 and 2"),
        ({"out_shape": (1, 2)}, "mode 0 has extents"),
        ({"out_modes": np.int32([0, 9])}, "mode 9 is in the result but in no operand"),
        ({"conjugate_rhs": True}, "cannot be conjugated"),
        ({"compute": "8F"}, "unknown compute type 8F"),
        ({"algorithm": "guess"}, "unknown algorithm guess"),
        ({"kernel_rank": "first"}, "attribute kernel_rank"),
    ],
)
def test_bad_attributes_touch_no_memory(imitation, changes, message):
    runs = imitation.ContractionsRun()
    with pytest.raises((RuntimeError, ValueError), match=f"by hand: .*{message}"):
        call_directly(random((4, 3)), random((3, 2)), **changes)
    assert imitation.ContractionsRun() == runs


def test_16_bit_operands_are_widened_if_cutensor_insists(imitation):
    imitation.RefuseMixedWidths(True)
    arrays = operands([(3, 99), (99, 2)], "float16")
    result = contract("ij,jk", *arrays, preferred_element_type="float32")
    assert_close(result, reference("ij,jk", *arrays))
