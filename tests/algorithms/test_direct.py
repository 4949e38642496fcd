"""The direct kernels: on a GPU if there is one, and else built for the host."""

import dataclasses
import math
import random
import string

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import _dtypes, contract, explain, options
from jax_cutensor._algorithms.direct import launch
from jax_cutensor._hardware import NOMINAL
from jax_cutensor._pair import Pair, Tensor
from tests.algorithms.pairs import check, hardware
from tests.helpers import (
    FLOATS,
    assert_close,
    canonical_pair,
    direct_plans,
    operands,
    reference,
)

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.any_jax]
on_direct = pytest.mark.parametrize("route", ["direct"], indirect=True)


def plans(pair, gpu=None, limit=None):
    return direct_plans(pair, gpu or hardware(), limit)


def draw_pair(rng, is_sum):
    modes = iter(string.ascii_letters)
    extents = {}

    def draw(counts, sizes):
        names = [next(modes) for _ in range(rng.choice(counts))]
        extents.update({name: rng.choice(sizes) for name in names})
        return names

    batch, columns = draw([0, 0, 1, 2], [2, 3, 4]), draw([0, 1, 1, 2], [2, 3, 4])
    short, long = draw([0, 1, 1, 2], [2, 3, 5]), draw([1, 2, 4], [2, 4, 7, 8, 24, 1009])
    rows, terms = (short, long) if is_sum else (long, short)
    dtypes = [jnp.dtype(rng.choice(FLOATS))] * 2
    if rng.random() < 0.4:
        dtypes[1] = jnp.dtype(rng.choice(FLOATS))
    out = np.dtype(jnp.promote_types(*dtypes))
    dtypes.append(rng.choice([out] * 4 + [_dtypes.real_part(out)]))
    last = long[-1:] * (rng.random() < 0.6)  # A thread then takes several fibres.

    def tensor(modes, dtype, may_conjugate):
        modes = sorted(rng.sample(modes, len(modes)), key=last.__contains__)
        conjugate = may_conjugate and dtype.kind == "c" and rng.random() < 0.4
        return Tensor("".join(modes), tuple(map(extents.get, modes)), dtype, conjugate)

    return Pair(
        tensor(batch + rows + terms, dtypes[0], True),
        tensor(batch + columns + terms, dtypes[1], True),
        tensor(batch + rows + columns, dtypes[2], False),
        "highest",
    ).canonical()


@pytest.mark.halved
def test_random_thin_pairs(seed):
    rng, is_sum, found = random.Random(seed), bool(seed % 2), []
    while not found:
        pair = draw_pair(rng, is_sum)
        if 500 < math.prod(pair.extents.values()) < 300_000:
            found = [plan for plan in plans(pair) if plan.is_sum == is_sum]
    check(pair, rng.choice(found))


def test_more_chunks_than_threads():
    pair = canonical_pair("ak,bk->ab", [(2, 70_001), (1, 70_001)], ["float64"] * 2)
    check(pair, dataclasses.replace(plans(pair)[0], chunks=270))


def test_a_reciprocal_divides_exactly():
    rng = random.Random(0)
    for extent in [*range(2, 70), 2**30, 2**31 - 1, *rng.sample(range(2, 2**31), 200)]:
        factor, shift = launch._reciprocal(extent)
        top = (2**31 - 1) // extent * extent
        assert factor < 2**32
        for x in (extent - 1, extent, top - 1, top, 2**31 - 1):
            assert x * factor >> 32 + shift == x // extent


def test_gates_on_every_qubit_share_few_kernels():
    variants = set()
    for qubit in range(19):
        shape = (2**qubit, 4, 2 ** (18 - qubit))
        pair = canonical_pair("asb,ts->atb", [shape, (4, 4)], ["complex64"] * 2)
        variants.add(plans(pair, NOMINAL)[0].launch(pair).variant)
    assert len(variants) == 2  # The last qubits leave no two fibres side by side.


def test_tensors_beyond_32_bit_offsets_are_left_to_the_tiles():
    shapes = [(2**14, 2, 2**14), (2, 2)]
    assert plans(canonical_pair("asb,ts->atb", shapes, ["float32"] * 2), NOMINAL)
    assert not plans(canonical_pair("asb,ts->atb", shapes, ["float64"] * 2), NOMINAL)


def test_a_long_float32_sum_is_never_taken_in_series():
    pair = canonical_pair("ak,bk->ab", [(2, 2**26)] * 2, ["float32"] * 2)
    assert min(plan.chunks for plan in plans(pair, NOMINAL)) == 128
    assert not plans(pair, NOMINAL, limit=1000)


@on_direct
def test_an_infinity_stays_in_its_fibre(route):
    state, gate = np.ones((3, 2, 400), "f"), np.ones((2, 2), "f")
    state[1, 0, 7] = np.inf
    expected = np.full(state.shape, 2.0)
    expected[1, :, 7] = np.inf
    np.testing.assert_array_equal(contract("asb,ts->atb", state, gate), expected)


@on_direct
@pytest.mark.parametrize("limit", [0, 100])
def test_workspace_limit_bounds_the_partial_sums(limit, route):
    arrays = operands([(2, 200_000), (2, 200_000)])
    assert explain("ik,jk", *arrays).steps[0].workspace_bytes > 0
    with options(workspace_limit=limit):
        assert explain("ik,jk", *arrays).steps[0].workspace_bytes <= limit
        assert_close(contract("ik,jk", *arrays), reference("ik,jk", *arrays))
