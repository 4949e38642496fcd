"""The choices that are made for each kind of GPU. None of this needs one."""

import dataclasses
import functools
import types

import numpy as np
import pytest

from jax_cutensor import _cost, _hardware, _shim, contract, explain, options
from jax_cutensor._algorithms import DENSE, emulation
from jax_cutensor._algorithms.direct.algorithm import Direct
from jax_cutensor._algorithms.target import Target
from jax_cutensor._algorithms.tiled.algorithm import Tiled
from jax_cutensor._hardware import Hardware
from jax_cutensor._options import Options
from jax_cutensor._tuning.chooser import Contest, choose
from jax_cutensor.sparse._algorithms import FOR_PAIRS
from jax_cutensor.sparse._algorithms.kernels import Products
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair
from jax_cutensor.sparse._blocks.structure import Structure
from tests.helpers import (
    CARDS,
    H200,
    abstract,
    assert_close,
    best_plan,
    canonical_pair,
    linux_only,
    operands,
    reference,
    tilings,
)

pytestmark = pytest.mark.any_jax

FAST_FLOAT64 = {"A100", "H100", "B200"}
each_card = pytest.mark.parametrize("card", CARDS)


@pytest.fixture
def step(no_gpu, monkeypatch, card):
    """What `explain` says that the rules would do on the card."""
    monkeypatch.setattr(_hardware, "NOMINAL", CARDS[card])

    def explained(subscripts, shapes, dtype):
        types = (abstract(shape, dtype) for shape in shapes)
        return explain(subscripts, *types, precision="default").steps[0]

    return explained


@pytest.mark.parametrize(
    ("card", "float64", "float32"),
    [
        ("A100", 19.5, 19.5),
        ("RTX 3090", 0.56, 35.6),
        ("RTX 4090", 1.29, 82.6),
        ("H100", 67, 67),
        ("B200", 37, 75),
        ("RTX 5090", 1.64, 105),
    ],
)
def test_the_rates_are_the_data_sheets(card, float64, float32):
    for dtype, teraflops in ("float64", float64), ("float32", float32):
        pair = canonical_pair("ij,jk->ik", [(8192, 8192)] * 2, [dtype] * 2, "highest")
        reached = pair.flops / CARDS[card].floor_ms(pair) / 1e9
        assert reached == pytest.approx(0.92 * teraflops, rel=0.02)


# By each card's name: its capability, SMs and clock in GHz, and its ratio of float64.
REPORTED = {
    "NVIDIA GeForce RTX 3090": (8, 6, 82, 1.695, 64),
    "NVIDIA RTX A6000": (8, 6, 84, 1.8, 64),
    "NVIDIA GeForce RTX 4090": (8, 9, 128, 2.52, 64),
    "NVIDIA L40": (8, 9, 142, 2.49, 64),
    "NVIDIA L40S": (8, 9, 142, 2.52, 64),
    "NVIDIA GeForce RTX 5090": (12, 0, 170, 2.407, 64),
    "NVIDIA H200": (9, 0, 132, 1.98, 2),
    "NVIDIA H20": (9, 0, 78, 1.98, 32),
    "NVIDIA Rubin": (10, 7, 224, 2.27, 4),
}


@pytest.fixture
def reported(monkeypatch, name):
    """The hardware that is read from the driver of the card of that name."""
    major, minor, processors, gigahertz, ratio = REPORTED[name]
    properties = H200._replace(
        major=major,
        minor=minor,
        processors=processors,
        kilohertz=round(1e6 * gigahertz),
        float64_ratio=ratio,
    )
    monkeypatch.setattr(_shim, "properties", lambda _: properties)
    return Hardware.of(types.SimpleNamespace(device_kind=name))


@pytest.mark.parametrize(
    ("name", "float64", "tf32", "bfloat16"),
    [
        ("NVIDIA GeForce RTX 3090", 0.56, 35.6, 71),
        ("NVIDIA RTX A6000", 0.6, 77.4, 154.8),
        ("NVIDIA GeForce RTX 4090", 1.29, 82.6, 165.2),
        ("NVIDIA L40", 1.41, 90.5, 181),
        ("NVIDIA L40S", 1.43, 183, 362),
        ("NVIDIA GeForce RTX 5090", 1.64, 104.8, 209.5),
        ("NVIDIA H200", 67, 494.5, 989.5),
        ("NVIDIA H20", 1, 74, 148),
        ("NVIDIA Rubin", 33, 2000, 4000),
    ],
)
def test_cards_of_one_capability_each_have_their_data_sheet_s_rates(
    reported, float64, tf32, bfloat16
):
    sheet = {"float64": float64, "float32": tf32, "bfloat16": bfloat16}
    for dtype, teraflops in sheet.items():
        pair = canonical_pair("ij,jk->ik", [(8192, 8192)] * 2, [dtype] * 2, "default")
        peak = pair.flops / reported.floor_ms(pair) / 1e9 / 0.92
        # A floor must be a bound, and yet be near enough to serve in an estimate.
        assert 0.98 < peak / teraflops < 1.25


def block_product(dtype):
    blocks = Structure(((2000,) * 3,) * 2, np.array([[0, 0], [1, 1], [2, 2]]))
    terms = tuple(Term(modes, blocks) for modes in ("ab", "bc", "ac"))
    dense = canonical_pair("ab,bc->ac", [(6000, 6000)] * 2, [dtype] * 2)
    return SparsePair(dense, terms)


@pytest.mark.parametrize("name", ["NVIDIA H200", "NVIDIA H20", "NVIDIA Rubin"])
def test_the_driver_s_ratio_decides_on_float64_tensor_cores(name, reported):
    target, problem = (
        Target(Options(), reported, knows_hardware=True),
        block_product("float32"),
    )
    arithmetic = Products().default_plan(problem, target).arithmetic(problem)
    assert arithmetic == ("float64" if name == "NVIDIA H200" else "float32")
    pair = canonical_pair("ab,bc->ac", [(99_999, 64), (64, 64)], ["float64"] * 2)
    plans = [plan for plan, _ in tilings(pair, reported)]
    assert any(plan.tiling.on_tensor_cores for plan in plans) == (name != "NVIDIA H20")


@pytest.mark.parametrize("dtype", ["float32", "complex64", "float64"])
def test_an_export_widens_no_block_product_as_its_gpu_may_be_slow_at_float64(dtype):
    problem, target = block_product(dtype), Target.unknown(Options("kernel"))
    plans = [plan for _, plan in Products().candidates(problem, target)]
    assert {plan.on_tensor_cores for plan in plans} == {dtype == "float64"}


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 3090", "NVIDIA RTX A6000"])
def test_three_products_in_bfloat16_may_beat_float32_except_on_a_geforce(
    name, reported
):
    pair = canonical_pair("ij,jk->ik", [(8192, 8192)] * 2, ["complex64"] * 2, "highest")
    pair = dataclasses.replace(pair, preset="BF16_BF16_F32_X3")
    target = Target(Options(), reported, knows_hardware=True)
    names = {each.name for each in Contest(pair, DENSE, target).tiers[0]}
    assert ("the real product with a preset" in names) == ("GeForce" not in name)


def test_the_shim_reads_the_ratio_from_the_driver(imitation):
    assert Hardware.of(_shim.local_gpu()).float64_ratio == 2


@pytest.mark.gpu
def test_the_driver_s_ratio_is_that_of_the_data_sheet():
    gpu = _shim.local_gpu()
    if not any(card in gpu.device_kind for card in FAST_FLOAT64 | {"H200"}):
        pytest.skip("needs a card whose float64 is known to be fast")
    assert Hardware.of(gpu).float64_ratio == 2


def test_a_slow_float64_card_does_fewer_terms_while_it_moves_an_element():
    assert _cost.terms_per_element(_hardware.NOMINAL) == 112  # As the manual says.
    assert _cost.terms_per_element(CARDS["RTX 5090"]) < 16


def test_an_unknown_capability_has_the_rates_of_the_one_before_it():
    rtx = CARDS["RTX 5090"]
    assert dataclasses.replace(rtx, capability=121).rates == rtx.rates


@each_card
def test_a_gate_goes_to_a_kernel_that_fits_and_a_real_matrix_product_to_xla(card, step):
    gate = "asb,ts->atb", [(4096, 4, 4096), (4, 4)]
    assert "say kernel" in step(*gate, "complex64").reason
    assert "say xla" in step("ij,jk->ik", [(4096, 4096)] * 2, "float32").reason
    pair = canonical_pair(*gate, ["complex64"] * 2)
    for plan, ms in tilings(pair, CARDS[card]):
        shared = plan.tiling.blocks_per_processor * plan.launch(pair).grid.shared_bytes
        assert shared <= CARDS[card].shared_bytes
        assert plan.architecture == f"sm_{CARDS[card].capability}"
        assert ms > 0.9 * CARDS[card].floor_ms(pair)


@each_card
def test_a_large_complex64_product_becomes_a_real_one(step):
    reason = step("ij,jk->ik", [(3888, 3888)] * 2, "complex64").reason
    assert "say cutensor: it can run as one real product" in reason


@each_card
def test_what_is_modest_depends_on_the_bandwidth(card, step, monkeypatch):
    for kernels in (Direct, Tiled):
        monkeypatch.setattr(kernels, "prospect", lambda *_: None)
    reason = step("asb,ts->atb", [(1024, 4, 1536), (4, 4)], "float32").reason
    assert ("it is too quick" in reason) == (card in ("H100", "B200"))


@each_card
def test_slow_float64_pads_no_arithmetic_and_its_estimate_knows_the_rate(card):
    pair = canonical_pair("aib,ajb->ij", [(2048, 5, 2048)] * 2, ["complex128"] * 2)
    found = tilings(pair, CARDS[card])
    if card not in FAST_FLOAT64:
        assert not any(plan.tiling.on_tensor_cores for plan, _ in found)
    assert 0.9 < found[0].ms / CARDS[card].floor_ms(pair) < 3


@each_card
def test_an_absorption_uses_float64_tensor_cores_or_leaves_the_kernels_out(card):
    shapes = [(160, 8, 8, 8, 8, 160), (2, 8, 8, 8, 8)]
    pair = canonical_pair("auUlLb,puldr->aULbpdr", shapes, ["float64"] * 2)
    target = Target(Options(), CARDS[card], knows_hardware=True)
    names = {each.name for each in Contest(pair, DENSE, target).tiers[0]}
    assert ("the kernels" in names) == (card in ("A100", "H100"))
    if card in FAST_FLOAT64:
        assert best_plan(pair, CARDS[card]).tiling.on_tensor_cores


@each_card
def test_large_blocks_become_matrix_products_on_xla_s_route(card):
    target = Target(Options("xla"), CARDS[card], knows_hardware=True)
    decision = choose(block_product("float64"), FOR_PAIRS, target)
    assert str(decision.plan) == "matrix products"


def test_an_a100_multiplies_float64_eight_rows_at_a_time():
    pair = canonical_pair("ab,bc->ac", [(99_999, 64), (64, 64)], ["float64"] * 2)
    plan = dataclasses.replace(
        best_plan(pair, CARDS["A100"]), architecture="compute_80"
    )
    assert b"mma.sync.aligned.m8n8k4" in plan.image(pair)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_a100_s_instruction_gives_the_right_product(dtype):
    shapes = [(9_999, 61), (61, 64)]
    pair, arrays = (
        canonical_pair("ab,bc->ac", shapes, [dtype] * 2),
        operands(shapes, dtype),
    )
    plan = dataclasses.replace(
        best_plan(pair, CARDS["A100"]), architecture="compute_80"
    )
    assert plan.tiling.on_tensor_cores
    assert_close(plan.emit(pair, *arrays, "A100"), reference("ab,bc", *arrays))


@linux_only
@each_card
@pytest.mark.parametrize(
    ("side", "version"), [(3600, 131000), (3600, 130100), (384, 131000)]
)
def test_where_emulation_is_measured(monkeypatch, card, side, version):
    monkeypatch.setattr(emulation, "_load", lambda: version)
    pair = canonical_pair("ij,jk->ik", [(side, side)] * 2, ["complex128"] * 2)
    target = Target(Options(), CARDS[card], object(), knows_hardware=True)
    names = {each.name for each in Contest(pair, DENSE, target).tiers[0]}
    # Where float64 is fast, it takes large matrices, and on Hopper a recent cuBLAS too.
    is_outrun = card in FAST_FLOAT64 and side == 384
    is_outrun |= card in ("A100", "H100") and version < 130700
    assert ("emulation" in names) != is_outrun


def test_nvidia_s_override_keeps_tf32_out_of_the_kernels(kernels, monkeypatch):
    shapes = [(2048, 48), (48, 48)]
    arrays = operands(shapes, "float32")
    with options(autotune=False):
        say = functools.partial(explain, "ab,bc", precision="default")
        assert say(*(abstract((2**20, 48)), arrays[1])).steps[0].arithmetic == "tf32"
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert say(*(abstract((2**20, 48)), arrays[1])).steps[0].arithmetic == "float32"
        result = contract("ab,bc", *arrays, precision="default")
    assert_close(result, reference("ab,bc", *arrays))
