"""A custom call whose attributes disagree with its buffers touches no memory."""

import dataclasses
import struct

import jax
import numpy as np
import pytest

from jax_cutensor import _shim, contract, options, sparse
from jax_cutensor.sparse._algorithms.kernels import Sums
from tests.helpers import (
    abstract,
    assert_close,
    canonical_pair,
    direct_plans,
    operands,
    random,
    tilings,
)
from tests.sparse.blocks import plans_of, problem_of

pytestmark = pytest.mark.any_jax

# The places of some words in a tiled kernel's geometry, and in a direct kernel's.
AXIS_COUNT = 6
CHUNKS, MODE_COUNT, EXTENT, STRIDES, FIRST_INDEX, SECOND_INDEX = 1, 2, 3, 6, 75, 171


@pytest.fixture
def replay(imitation, monkeypatch):
    """Records the call that a function makes, to make it again with changes."""
    call = _shim.call

    def record(function):
        recorded = {}

        def spy(target, lhs, rhs, out, workspace_bytes, addend=None, **attributes):
            assert addend is None
            recorded.update(attributes, target=target, out=out, name="replayed")
            recorded.update(workspace_bytes=workspace_bytes)
            recorded.update(lhs=np.ones(lhs.shape), rhs=np.ones(rhs.shape))
            return call(target, lhs, rhs, out, workspace_bytes, **attributes)

        jax.clear_caches()
        with monkeypatch.context() as patch:
            patch.setattr(_shim, "call", spy)
            jax.jit(function).lower()
        return recorded

    return record


def assert_refused(imitation, recorded, changes, message):
    def runs():
        return imitation.ContractionsRun() + imitation.KernelsRun()

    before = runs()
    with pytest.raises((RuntimeError, ValueError), match=f"replayed: .*{message}"):
        _shim.call(**recorded | changes).block_until_ready()
    assert runs() == before
    _shim.call(**recorded).block_until_ready()
    assert runs() > before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lhs_modes": np.int32([0, 1, 3])}, "rank 2 was given 3 modes"),
        ({"rhs": np.ones((2, 2))}, r"mode \d+ has extents . and ."),
        ({"out": abstract((1, 2), "float64")}, r"mode \d+ has extents"),
        ({"out_modes": np.int32([8, 9])}, "mode 8 is in the result but in no operand"),
        ({"out_modes": np.int32([8, 8])}, "the same mode twice"),
        ({"lhs": np.ones((0, 3))}, "has extent 0"),
        ({"lhs": np.ones((4, 3), np.int64)}, "not of a floating-point type"),
        ({"conjugate_rhs": True}, "cannot be conjugated"),
        ({"compute": "8F"}, "unknown compute type 8F"),
        ({"algorithm": "guess"}, "unknown algorithm guess"),
        ({"kernel_rank": "first"}, "attribute kernel_rank"),
        ({"kernel_rank": np.int64(2**32)}, "kernel_rank is out of range"),
        ({"workspace_limit": np.int64(-1)}, "workspace_limit is out of range"),
    ],
)
def test_dense(imitation, replay, changes, message):
    with options(route="cutensor"):
        recorded = replay(lambda: contract("ij,jk", *operands([(4, 3), (3, 2)])))
    assert_refused(imitation, recorded, changes, message)


def test_an_extent_beyond_cutensor_s_limit(imitation):
    vector = ("float64", [2**31], [0], False)
    with pytest.raises(ValueError, match="extent 2147483648, but cuTENSOR takes"):
        _shim.native.suggested_workspace(
            0, (vector, vector, ("float64", [], [], False), "64F")
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lhs": np.ones(12)}, "do not add up to the buffers' sizes"),
        ({"rhs": np.ones(14)}, "do not add up to the buffers' sizes"),
        ({"out": abstract((1,), "float64")}, "do not add up to the buffers' sizes"),
        ({"rhs": np.ones(13, np.float32)}, "differ in width"),
        ({"rhs": np.ones(13, np.complex128)}, "do not add up to the buffers' sizes"),
        ({"workspace_bytes": 8}, "requires a workspace of 1256 bytes, but has 8"),
        ({"lhs_modes": np.int32([0])}, "a count of sections for each"),
        ({"lhs_modes": np.int32([0, 0])}, "the same mode twice"),
        ({"out_modes": np.int32([8, 9])}, "mode 8 is in the result but in no operand"),
        ({"lhs_section_counts": np.int32([2, 3])}, "too few extents"),
        ({"lhs_section_counts": np.int32([2, -1])}, "too few extents"),
        ({"lhs_section_counts": np.int32([2, 1])}, "too many extents"),
        ({"lhs_extents": np.int64([2, 3, 2, -3])}, "extent is not positive"),
        ({"lhs_extents": np.int64([3, 2, 3, 2])}, "different sections in two places"),
        ({"lhs_extents": np.int64([2**40] * 4)}, "the blocks are too large"),
        ({"out_coordinates": np.int32([0, 0, 1])}, "a block lacks coordinates"),
        ({"out_coordinates": np.int32([0, 0, 1, 2])}, "a coordinate is out of range"),
        ({"out_coordinates": np.int32([-1, 0, 1, 1])}, "a coordinate is out of range"),
        ({"out_coordinates": np.int32([1, 1, 1, 1])}, "not in order"),
    ],
)
def test_block_sparse(imitation, replay, changes, message):
    blocks = {(0, 0): random((2, 2)), (1, 1): random((3, 3))}
    x = sparse.BlockSparse.from_blocks([[2, 3], [2, 3]], blocks)
    with options(route="cutensor"):
        recorded = replay(lambda: sparse.contract("ij,jk", x, x))
    assert_refused(imitation, recorded, changes, message)


def resized(recorded, **buffers):
    """Changes buffers, and `sizes` with them, so that only the geometry can tell."""
    call = recorded | buffers
    sizes = [8 * call[role].size for role in ("lhs", "rhs", "out")]
    return {**buffers, "sizes": np.uint64([*sizes, call["workspace_bytes"]])}


def with_word(recorded, index, value):
    """Changes one of the geometry's 32-bit words."""
    words = np.frombuffer(recorded["geometry"], "<u4").copy()
    words[index] = value
    return {"geometry": words.tobytes()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"lhs": np.ones((39, 3))}, "buffers of other sizes"),
        (lambda _: {"workspace_bytes": 16}, "buffers of other sizes"),
        (lambda _: {"sizes": np.uint64([960])}, "buffers of other sizes"),
        (lambda _: {"rhs": np.ones((3, 2), np.int64)}, "not of a floating-point type"),
        (lambda c: {"swap_operands": not c["swap_operands"]}, "beyond an operand"),
        (lambda c: resized(c, lhs=np.ones((39, 3))), "beyond an operand"),
        (lambda c: resized(c, rhs=np.ones((2, 2))), "beyond an operand"),
        (lambda c: resized(c, out=abstract((39, 2), "float64")), "another size"),
        (lambda c: {"blocks": c["blocks"] + np.uint32(1)}, "another number of blocks"),
        (lambda _: {"adding_blocks": np.uint32(1)}, "does not match the partial sums"),
        (lambda c: {"geometry": c["geometry"][:-8]}, "the wrong length"),
        (lambda c: with_word(c, AXIS_COUNT, 32), "the geometry is damaged"),
        (lambda _: {"shared_bytes": np.uint32(16)}, "needs more shared memory"),
        (lambda _: {"threads": "many"}, "attribute threads"),
    ],
)
def test_tiled_kernel(imitation, without_direct, replay, change, message):
    with options(route="kernel"):
        recorded = replay(lambda: contract("ij,jk", *operands([(40, 3), (3, 2)])))
    assert_refused(imitation, recorded, change(recorded), message)


@pytest.mark.parametrize("is_staged", [False, True])
def test_stores_stay_within_the_result(imitation, replay, is_staged):
    shapes = [(40, 3), (3, 2)]
    pair = canonical_pair("ij,jk->ik", shapes, ["float64"] * 2)
    plans = (plan for plan, _ in tilings(pair))
    plan = next(plan for plan in plans if plan.tiling.is_staged == is_staged)
    recorded = replay(lambda: plan.emit(pair, *operands(shapes), ""))
    short = resized(recorded, out=abstract((39, 2), "float64"))
    short["geometry"] = struct.pack("<Q", 39 * 2) + recorded["geometry"][8:]
    assert_refused(imitation, recorded, short, "reaches beyond the result")


def test_partial_sums_need_their_workspace(imitation, replay):
    shapes = [(20_000,)] * 2
    pair = canonical_pair("a,a->", shapes, ["float64"] * 2, "highest")
    plans = (plan for plan, _ in tilings(pair))
    split = next(plan for plan in plans if plan.tiling.is_split)
    recorded = replay(lambda: split.emit(pair, *operands(shapes), ""))
    assert_close(_shim.call(**recorded), np.float64(20_000))
    short = resized(recorded, workspace_bytes=recorded["workspace_bytes"] - 8)
    assert_refused(imitation, recorded, short, "does not match the partial sums")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"swap_operands": not c["swap_operands"]}, "beyond an operand"),
        (lambda c: resized(c, lhs=np.ones(119)), "beyond an operand"),
        (lambda c: resized(c, rhs=np.ones(5)), "beyond an operand"),
        (lambda c: resized(c, out=abstract((79,), "float64")), "beyond the result"),
        (lambda c: with_word(c, EXTENT, 41), "beyond an operand"),
        (lambda c: with_word(c, EXTENT, 0), "beyond an operand"),
        (lambda c: with_word(c, STRIDES, 2**32 // 39 + 1), "beyond an operand"),
        (lambda c: with_word(c, STRIDES + 2, 24), "beyond the result"),
        (lambda c: with_word(c, FIRST_INDEX, 24), "beyond an operand"),
        (lambda c: with_word(c, SECOND_INDEX + 2, 16), "beyond the result"),
        (lambda c: with_word(c, MODE_COUNT, 13), "the geometry is damaged"),
        (lambda c: with_word(c, CHUNKS, 0), "another number of blocks"),
        (lambda _: {"blocks": np.uint32(0)}, "another number of blocks"),
        (lambda _: {"adding_blocks": np.uint32(80)}, "does not match the partial sums"),
        (lambda c: {"geometry": c["geometry"][:-4]}, "the wrong length"),
    ],
)
def test_direct_kernel(imitation, replay, change, message):
    shapes = [(40, 3), (3, 2)]
    pair = canonical_pair("ij,jk->ik", shapes, ["float64"] * 2)
    (plan,) = direct_plans(pair)
    recorded = replay(lambda: plan.emit(pair, *operands(shapes), ""))
    assert_refused(imitation, recorded, change(recorded), message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"blocks": np.uint32(5)}, "another number of blocks"),
        (lambda _: {"adding_blocks": np.uint32(0)}, "does not match the partial sums"),
        (lambda _: {"adding_blocks": np.uint32(7)}, "does not match the partial sums"),
        (
            lambda c: resized(c, workspace_bytes=c["workspace_bytes"] - 8),
            "does not match the partial sums",
        ),
    ],
)
def test_direct_sum(imitation, replay, change, message):
    shapes = [(3, 2000), (2, 2000)]
    pair = canonical_pair("ik,jk->ij", shapes, ["float64"] * 2)
    plan = dataclasses.replace(direct_plans(pair)[0], chunks=4)
    recorded = replay(lambda: plan.emit(pair, *operands(shapes), ""))
    assert_refused(imitation, recorded, change(recorded), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lhs": np.ones(12)}, "do not add up"),
        ({"rhs": np.ones(13, complex)}, "buffers of other types"),
        ({"lhs_extents": np.int32([2, 2, 3])}, "lacks extents"),
        ({"lhs_extents": np.int32([-2, -2, 3, 3])}, "empty or too large"),
        ({"lhs_extents": np.int32([2**20] * 4)}, "empty or too large"),
        ({"lhs_extents": np.int32([3, 3, 2, 2])}, "differ in their extents"),
        ({"out_modes": np.int32([7, 8])}, "in only one tensor"),
        ({"out_modes": np.int32([0, 0])}, "only one tensor|same mode twice"),
        ({"products": np.int32([0, 0])}, "lacks a block"),
        ({"products": np.int32([0, 2, 0])}, "out of range"),
        ({"products": np.int32([0, 0, -3])}, "out of range"),
        ({"order": np.int32([0, 0])}, "order lacks a block"),
        ({"order": np.int32([1])}, "order lacks a block"),
        ({"tiling": np.int32([0, 4, 0, 2, 128, 0])}, "tiling is out of range"),
        ({"workspace_bytes": 255}, "workspace is too small"),
    ],
)
def test_table_of_blocks(imitation, replay, changes, message):
    blocks = {(0, 0): np.ones((2, 2)), (1, 1): np.ones((3, 3))}
    x = sparse.BlockSparse.from_blocks([[2, 3], [2, 3]], blocks)
    problem = problem_of("ij,jk->ik", [x, x])
    plan = plans_of(Sums(), problem)[0]
    recorded = replay(lambda: plan.emit(problem, x.data, x.data, ""))
    assert_refused(imitation, recorded, changes, f"({message})")
