"""Each call that the shim makes to a library or to the driver fails in turn."""

import functools
import gc
import itertools
import re

import jax
import pytest

from jax_cutensor import _shim, contract, options, sparse
from jax_cutensor._algorithms import bench, emulation
from jax_cutensor._algorithms.cutensor import plan as cutensor
from jax_cutensor._algorithms.solvers import cublas
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor.sparse._algorithms.launches import OperatorPlan
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair
from jax_cutensor.sparse._blocks.structure import of_blocks
from tests.helpers import ROOT, assert_close, best_plan, direct_plans, operands

pytestmark = pytest.mark.any_jax

# They return no status, or only put one into words.
INFALLIBLE = {
    "cutensorGetVersion",
    "cutensorGetErrorString",
    "cuGetErrorName",
    "cublasLtGetVersion",
    "cublasLtGetStatusName",
}
# Only destructors make these, and they warn.
RELEASES = re.compile("Destroy|Unload|MemFree|PopCurrent")
# And these are made by destructors too.
EITHER = {"cuStreamSynchronize", "cuCtxPushCurrent_v2"}

A, B = operands([(7, 3), (3, 2)])
PAIR = Pair(
    Tensor("ab", A.shape, A.dtype),
    Tensor("bc", B.shape, B.dtype),
    Tensor("ac", (7, 2), A.dtype),
    "highest",
)
BLOCKS = SparsePair(
    PAIR,
    tuple(
        Term(t.modes, of_blocks(tuple((n,) for n in t.shape), [(0, 0)]))
        for t in PAIR.tensors
    ),
)
TABLE = OperatorPlan("sm_90", is_swapped=False, rows=1, blocks_per_processor=1)
VECTOR = [[0], [1], [1], [0]]  # Block-sparse, with one mode and one block.

# On a device that is new to the shim, nothing is cached: not even the handle.
new_device = itertools.count(1000).__next__


def functions_that_the_shim_names():
    sources = (ROOT / "cuda").glob("*.[ch]*")
    code = re.sub(
        "//.*|cuTENSOR|cuBLASLt", "", "".join(path.read_text() for path in sources)
    )
    names = re.findall(r"\bcu(?:tensor|blasLt)?[A-Z]\w+", code)
    return {name for name in names if not name.endswith("_t")}


def on_cutensor(a, b):
    with options(route="cutensor"):
        return contract("xy,yz", a, b)


def on_kernels(a, b):
    with options(route="kernel"):
        return contract("xy,yz", a, b)


def on_blocks(a, b):
    a, b = (
        sparse.BlockSparse.from_blocks([[n] for n in x.shape], {(0, 0): x})
        for x in (a, b)
    )
    with options(route="cutensor", autotune=False):  # Which makes it reproducible.
        return sparse.contract("xy,yz", a, b).todense()


def on_a_table(a, b):
    return TABLE.emit(BLOCKS, a.ravel(), b.ravel(), "xy,yz->xz").reshape(7, 2)


def emulated(a, b):
    return emulation.Plan(4096).emit(PAIR, a, b, "xy,yz->xz")


def in_a_batch(a, b):
    return cublas.product(jax.numpy.stack([a, a]), jax.numpy.stack([b, b]))[1]


def handler(imitation, product):
    compiled = jax.jit(product).lower(A, B).compile()

    def run(device):
        imitation.SetDeviceOffset(device)
        assert_close(compiled(A, B), A @ B)

    return run


@pytest.fixture
def tuner(imitation):
    """What the tuner asks of the shim, as functions of the device."""
    arrays = bench._allocate(jax.devices("cpu")[0], PAIR.tensors, 2)
    memory = (*(array.unsafe_buffer_pointer() for array in arrays), 0, 0)
    dense = cutensor.Plan("64F", kernel_rank=1)
    kernel = best_plan(PAIR, limit=0)
    # This one also fills the caches, so it must be quick to run on the host.
    direct = direct_plans(PAIR, limit=0)[0]
    native = _shim.native
    yield [
        lambda device: dense.time(PAIR, device, memory, 1),
        lambda device: direct.time(PAIR, device, memory, 1),
        lambda device: native.sparse_workspace(
            device,
            [VECTOR, [[0, 1], [1, 1], [1, 1], [0, 0]], [[1], *VECTOR[1:]]],
            "float64",
            True,
        ),
        lambda device: native.suggested_workspace(device, dense.contraction(PAIR)),
        lambda device: native.fill(device, memory[2], 32, bytes(8)),
        lambda device: emulation.Plan(0).time(PAIR, device, memory, 1),
        lambda device: kernel.time(PAIR, device, memory, 1),
        lambda device: kernel.time(PAIR, device, memory, 2),  # This makes a graph.
        lambda device: TABLE.time(BLOCKS, device, memory, 1),
        native.properties,
    ]
    del arrays  # Until now, their addresses were in use.


def fail_each_call(imitation, capfd, run):
    """Returns the names of the functions that `run` calls."""
    names = set()
    for calls in itertools.count():
        device, error = new_device(), ""
        imitation.FailAfter(calls)
        try:
            run(device)
        except (RuntimeError, ValueError) as failure:
            error = str(failure)
        name = (imitation.FailedFunction() or b"").decode()
        imitation.FailOnce(b"")
        if not name:
            assert not error
            break
        names.add(name)

        warning = capfd.readouterr().err
        if RELEASES.search(name) or (name in EITHER and not error):
            assert not error
            assert f"jax_cutensor: {name} returned CU" in warning
        else:
            assert f"{name} returned CU" in error
        assert (imitation.LiveObjects(), imitation.PushedContexts()) == (0, 0), name
        run(device)
    return names


def test_each_failure_is_named_leaks_nothing_and_passes(imitation, tuner, capfd):
    def turn_over_the_caches():
        """Afterwards, they alone own what they hold, so each miss destroys a value."""
        jax.clear_caches()
        gc.collect()
        for _, fill in itertools.product(range(_shim.native.CACHE_CAPACITY), tuner[:3]):
            fill(new_device())
        return (
            imitation.LivePlans(),
            imitation.LiveModules(),
            imitation.LiveAllocations(),
            imitation.LiveCublasDescriptors(),
        )

    before = turn_over_the_caches()
    sweep = functools.partial(fail_each_call, imitation, capfd)
    failed = set().union(*map(sweep, tuner))
    for product, last_call in [
        (on_cutensor, "cutensorContract"),
        (on_kernels, "cuLaunchKernel"),
        (on_a_table, "cuLaunchKernel"),
        (on_blocks, "cutensorBlockSparseContract"),
        (emulated, "cublasLtMatmul"),
        (in_a_batch, "cublasLtMatmul"),
    ]:
        names = sweep(handler(imitation, product))
        assert last_call in names
        failed |= names
    assert turn_over_the_caches() == before
    # A new call fails this until the stand-in can fail it, and a case above makes it.
    assert failed == functions_that_the_shim_names() - INFALLIBLE


@pytest.mark.parametrize(
    ("product", "function", "status"),
    [
        (on_cutensor, "cutensorCreate", "CUTENSOR_STATUS_ALLOC_FAILED"),
        (on_kernels, "cuModuleLoadData", "CUDA_ERROR_OUT_OF_MEMORY"),
        (on_blocks, "cutensorBlockSparseContract", "CUTENSOR_STATUS_ALLOC_FAILED"),
        (emulated, "cublasLtMatmul", "CUBLAS_STATUS_ALLOC_FAILED"),
    ],
)
def test_a_call_that_runs_out_of_memory_says_so(imitation, product, function, status):
    run, device = handler(imitation, product), new_device()
    imitation.RunOutOfMemoryOnce(function.encode())
    message = (
        f"RESOURCE_EXHAUSTED.*xy,yz->xz.*{function} returned {status}.*MEM_FRACTION"
    )
    with pytest.raises((RuntimeError, ValueError), match=message):
        run(device)
    run(device)
