"""The tiling of large pairs. None of it needs a GPU, or NVRTC."""

import functools
import math
from pathlib import Path

import pytest

from benchmarks.programs import case
from jax_cutensor._algorithms.kernels.product import Product
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.tiled import banks
from jax_cutensor._algorithms.tiled.layout import Layout
from jax_cutensor._hardware import NOMINAL
from tests.helpers import H200, best_plan, canonical_pair, tilings

pytestmark = pytest.mark.any_jax

CASES = [
    each
    for path in sorted(Path(case.__file__).with_name("cases").glob("*.json"))
    for each in case.load(path)
]
GPU = NOMINAL


@pytest.mark.parametrize("each", CASES, ids=lambda each: each.name)
def test_every_candidate_fits_the_gpu_and_covers_the_pair(each):
    pair = canonical_pair(each.subscripts, each.shapes, each.dtypes)
    product = Product.of(pair)
    for plan, _ in tilings(pair, GPU):
        tiling, launch = plan.tiling, plan.launch(pair)
        shared, variant = launch.grid.shared_bytes, launch.variant
        assert shared == Layout(product, tiling).footprint().shared_bytes(tiling.stages)
        assert tiling.blocks_per_processor * (shared + 3072) <= H200.shared_bytes
        assert len(launch.geometry) == 3584  # As the kernels assert.
        assert 0 < launch.grid.blocks < 2**31

        size = product.sides(tiling.tile_of(product))
        batch, rows, columns, _ = tiling.workers
        row_lanes, column_lanes = (8, 4) if tiling.on_tensor_cores else (1, 1)
        assert batch == size.batch
        assert rows * row_lanes * variant.rows >= size.rows
        assert columns * column_lanes * variant.columns >= size.columns
        assert math.prod(tiling.workers) * row_lanes * column_lanes <= tiling.threads
        copied = variant.a_copies * variant.a_bytes * tiling.threads
        assert copied >= size.batch * size.rows * size.terms * product.itemsizes[0]


def test_a_shuffled_result_is_read_and_written_in_long_runs():
    pair = canonical_pair("abcd,eb->deca", [(72,) * 4, (24, 72)], ["float64"] * 2)
    tile = best_plan(pair).tiling.tile_of(Product.of(pair))
    assert min(tile["d"], tile["a"]) * 8 >= 64


@pytest.mark.parametrize("subscripts", ["asb,ts->atb", "asb,atb->st"])
def test_gates_on_every_qubit_share_a_few_kernels(subscripts):
    variants = set()
    for qubit in range(23):
        state = (2**qubit, 4, 2 ** (22 - qubit))
        other = (4, 4) if subscripts.endswith("atb") else state
        pair = canonical_pair(subscripts, [state, other], ["complex64"] * 2)
        variants.add(best_plan(pair).launch(pair).variant)
    assert len(variants) <= 6


def test_no_thread_adds_up_a_long_float32_sum_alone():
    pair = canonical_pair("ik,jk->ij", [(2, 2**34)] * 2, ["float32"] * 2, "highest")
    tiling = best_plan(pair).tiling
    assert 2**34 / (tiling.chunks * tiling.workers[3]) <= 2100
    with pytest.raises(RefusedError, match="within workspace_limit"):
        tilings(pair, GPU, 1000)


def test_tensor_cores_keep_to_the_precision():
    def arithmetics(precision):
        pair = canonical_pair(
            "ab,bc->ac", [(2**20, 32), (32, 32)], ["complex64"] * 2, precision
        )
        return {plan.arithmetic(pair) for plan, _ in tilings(pair, GPU)}

    assert "tf32" in arithmetics("default")
    assert arithmetics("highest") == arithmetics("TF32_TF32_F32_X3") == {"float32"}


@pytest.mark.parametrize(
    ("stride", "itemsize", "passes"),
    [(4, 4, 1), (0, 4, 1), (128, 4, 32), (132, 4, 1), (8, 8, 2), (32, 8, 8)],
)
def test_bank_conflicts_are_counted(stride, itemsize, passes):
    assert banks.passes({lane: lane * stride for lane in range(32)}, itemsize) == passes


def test_padding_parts_the_lanes_that_would_share_a_bank():
    access = [{"r": lane // 4, "k": lane % 4} for lane in range(32)]
    pad = functools.partial(banks.padded_strides, "rk", {"r": 8, "k": 32}, 4, 16)
    assert pad(0.5, access) == ({"k": 4, "r": 144}, 1152)
    assert pad(0.0, access) == ({"k": 4, "r": 128}, 1024)
