"""What a new structure costs, and the CPU's product that makes it cheap."""

import functools
import gc
import itertools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_cutensor import _shim, options, sparse
from jax_cutensor._tuning import tuner
from jax_cutensor.sparse import BlockSparse
from jax_cutensor.sparse._algorithms import host
from jax_cutensor.sparse._blocks import programs
from jax_cutensor.sparse._blocks.structure import of_blocks
from tests.helpers import assert_close, exporter
from tests.sparse.blocks import COMPLEX, REAL, check, problem_of, random_pair, tensors
from tests.sparse.symmetric import dense

with_the_shim = pytest.mark.skipif(sys.platform != "linux", reason="it needs the shim")


@pytest.fixture
def cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def site(extents):
    """A U(1) tensor of 13 blocks, if it is given 7 extents."""
    sections = [extents, (1, 1), extents]
    charges = range(len(extents))
    keys = sparse.allowed_blocks([charges, (0, 1), charges], [1, 1, -1])
    structure = of_blocks(tuple(map(tuple, sections)), keys)
    return BlockSparse(jax.device_put(np.ones(structure.size)), structure)


@pytest.mark.halved
@with_the_shim
@pytest.mark.parametrize("seed", range(40))
def test_random_structures_on_the_cpu(cpu, seed):
    rng = np.random.default_rng(seed)
    kinds = [REAL, COMPLEX] if seed % 4 else ["float32", "complex64"]
    *dtypes, out = rng.choice(kinds, 3)
    subscripts, operands = random_pair(seed, dtypes)
    check(host.Plan(), problem_of(subscripts, operands, out), operands)


@with_the_shim
@pytest.mark.parametrize("dtype", [REAL, COMPLEX])
def test_blocks_that_outgrow_the_cpu_s_tiles(cpu, dtype):
    sections = {"i": (67, 2), "l": (3,), "j": (131, 5), "k": (99, 1)}
    operands = tensors("ijl,kj", 0, [dtype] * 2, 1, sections)
    check(host.Plan(), problem_of("ijl,kj->lki", operands, dtype), operands)


@with_the_shim
def test_a_cpu_s_program_does_not_grow_with_the_shapes_of_block(cpu):
    def operations(x):
        square = functools.partial(sparse.contract, "asb,btc->astc")
        return jax.jit(square).lower(x, x).as_text().count("stablehlo.")

    assert operations(site(range(1, 30))) == operations(site((2, 2)))


def test_a_cpu_without_the_shim_and_an_export_use_plain_jax(cpu, monkeypatch):
    x = site((1, 2))

    def square(data):
        y = jax.tree.map(lambda _: data, x)
        return sparse.contract("asb,btc->astc", y, y).data

    expected = square(x.data)
    exported = jax.export.export(jax.jit(square), platforms=["cpu"])(x.data)
    assert_close(exported.call(x.data), expected)
    monkeypatch.setattr(_shim, "IS_BUILT", False)
    lowered = jax.jit(functools.partial(square)).lower(x.data)
    assert _shim.HOST_CALL_TARGET not in lowered.as_text()
    assert_close(lowered.compile()(x.data), expected)


def test_a_new_structure_is_not_tuned(imitation, monkeypatch):
    monkeypatch.setattr(tuner, "measure", lambda *_: pytest.fail("it was tuned"))
    x = site(range(300, 307))
    lowered = jax.jit(lambda x: sparse.contract("asb,btc->astc", x, x)).lower(x)
    assert _shim.TABLE_CALL_TARGET in lowered.as_text()


@with_the_shim
def test_programs_and_mappings_level_off(monkeypatch):
    """`todense` compiles for each structure."""
    smaller = functools.lru_cache(maxsize=8)(programs._jitted.__wrapped__)
    monkeypatch.setattr(programs, "_jitted", smaller)
    sizes = itertools.count(2)

    def after(count):
        for size in itertools.islice(sizes, count):
            x = site((size, 1, 2))
            sparse.contract("asb,btc->astc", x, x).todense().block_until_ready()
        gc.collect()
        executables = len(x.data.device.client.live_executables())
        return executables, Path("/proc/self/maps").read_text().count("\n")

    (count, mappings), (later_count, later_mappings) = after(10), after(30)
    assert later_count <= count
    assert later_mappings < mappings + 30


@pytest.mark.parametrize(
    ("dtype", "route"), [(COMPLEX, "auto"), (REAL, "xla"), ("int32", "auto")]
)
@pytest.mark.parametrize("axes", [(2, 0, 1), (0, 2, 1)])
def test_transposing(dtype, route, axes):
    (x,) = tensors("aij", 1, [dtype])
    with options(route=route):
        np.testing.assert_array_equal(
            dense(x.transpose(axes)), dense(x).transpose(axes)
        )


def test_an_export_of_many_small_blocks_needs_memory_of_their_order():
    x = site((2, 3, 2, 3, 2, 3, 2))

    def square(data):
        y = jax.tree.map(lambda _: data, x)
        return sparse.contract("asb,btc->astc", y, y).data

    stack = jax.ShapeDtypeStruct((2000, *x.data.shape), x.dtype)
    exported = exporter(jax.vmap(square), ["cpu", "cuda"], _shim.SPARSE_CALL_TARGET)
    program = exported(stack)
    assert _shim.SPARSE_CALL_TARGET not in program.mlir_module()
    memory = jax.jit(program.call).lower(stack).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * memory.argument_size_in_bytes


@pytest.mark.parametrize("route", ["auto", "xla"])
def test_one_structure_serves_with_x64_and_then_without(route):
    leg = sparse.Leg([0, 1], [2, 1])
    matrix = np.array([[2, 1, 0], [0, 3, 0], [0, 0, 4]], "float32")

    def program(matrix):
        x = sparse.symmetric(matrix, [leg, leg.dual()])
        q, r = sparse.qr("ij->ik,kj", sparse.contract("ij,jk->ik", x, x))
        return sparse.contract("ik,kj->ij", q, r).transpose().todense()

    for x64 in True, False:
        with jax.enable_x64(x64), options(route=route):
            assert_close(program(matrix), (matrix @ matrix).T)
