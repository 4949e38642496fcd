"""What only a real GPU can show. These measure its memory, so run them in series."""

import concurrent.futures
import contextlib
import ctypes
import functools
import gc
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import _shim, contract, options
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Tensor
from tests.helpers import (
    FAMILIES,
    MIB,
    abstract,
    assert_close,
    best_plan,
    canonical_pair,
    compilation_cache,
    direct_plans,
    favouring,
    has_cuda_graph,
    operands,
    output_of,
    random,
    reference,
    run_python,
)
from tests.stand_in import make_plans

pytestmark = pytest.mark.gpu
each_custom_call = pytest.mark.parametrize(
    "route", ["cutensor", *FAMILIES], indirect=True
)

SMALL_POOL = {
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
}


@jax.jit
def counts_from(first, rows):
    """Whether row i of `rows` is all `first + i % 7`."""
    index = jax.lax.broadcasted_iota(np.int64, rows.shape, 0)
    return jnp.all(rows == (first + index % 7).astype(rows.dtype))


@functools.partial(jax.jit, static_argnums=0)
def counting(shape):
    return (1 + jax.lax.broadcasted_iota(np.int64, shape, 0) % 7).astype(np.float16)


@pytest.mark.parametrize(
    ("subscripts", "shape", "small"),
    [
        ("asb,ts->atb", (2**15 + 3, 2, 2**15), (2, 2)),
        ("abs,ts->abt", (2**16 + 3, 2**15, 1), (1, 1)),
        ("i,->i", (2**31 + 5,), ()),
        ("is,s->i", (2**31 + 5, 2), (2,)),
        ("is,ts->it", (2**31 + 5, 2), (2, 2)),
    ],
    ids=[
        "large result",
        "merges too far",
        "long scaling",
        "long vector",
        "long matrix",
    ],
)
def test_past_two_to_the_31(subscripts, shape, small):
    averaging = np.full(small, 1 / small[-1] if small else 1, np.float16)
    result = contract(subscripts, counting(shape), averaging)
    assert result.size > 2**31
    assert counts_from(1, result)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("asb,ts->atb", [(2048, 4, 2048), (4, 4)]),
        ("akic,kjcb->ijab", [(96, 24, 24, 96), (24, 24, 96, 96)]),
    ],
)
def test_temporary_memory_is_what_the_plan_requires(subscripts, shapes):
    with options(route="cutensor"):
        lowered = jax.jit(functools.partial(contract, subscripts)).lower(
            *(abstract(shape, "float64") for shape in shapes)
        )
    program = lowered.as_text()
    (required,) = map(int, re.findall(r"tensor<(\d+)xui8>", program))
    (offered,) = map(int, re.findall(r"workspace_limit = (\d+)", program))
    assert required <= offered + 256
    assert (
        required
        <= lowered.compile().memory_analysis().temp_size_in_bytes
        <= required + 1024
    )


def memory_in_use():
    """This process's resident memory, and the whole GPU's, in bytes."""
    jax.clear_caches()
    gc.collect()
    driver = ctypes.CDLL("libcuda.so.1")
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    status = Path("/proc/self/status").read_text()
    return np.array(
        [
            1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
            total.value - free.value,
        ]
    )


def test_memory_levels_off_over_many_shapes():
    def run(extents):
        for extent in extents:
            with options(route="cutensor"):
                result = contract(
                    "asb,ts->atb", np.ones((extent, 2, 3)), np.ones((2, 2))
                )
            np.testing.assert_array_equal(result, 2)
        # Enough plans to turn over the whole cache.
        first = 2000 * extents[0]
        make_plans(range(first, first + _shim.native.CACHE_CAPACITY))
        return memory_in_use()

    _, second, third = (run(range(start, start + 100)) for start in (2, 102, 202))
    host, device = third - second
    assert host < 16 * MIB
    assert device < 4 * MIB


@each_custom_call
def test_calls_are_captured_in_cuda_graphs(tmp_path, route):
    def chain(x):
        for _ in range(20):
            x = contract("ij,jk->ki", x, x)
        return x

    compiled = jax.jit(chain).lower(np.eye(8)).compile({"xla_dump_to": str(tmp_path)})
    assert has_cuda_graph(tmp_path)
    for _ in range(3):
        np.testing.assert_array_equal(compiled(np.eye(8)), np.eye(8))


def evict_kernels():
    """Fills the cache of kernels with images that differ only after their end."""
    vector = Tensor("a", (64,), np.dtype("float32"))
    pair = Pair(vector, vector, Tensor("", (), vector.dtype), "highest")
    gpu = _shim.local_gpu()
    plan = best_plan(pair, Hardware.of(gpu), 0)
    image, launch = plan.image(pair), plan.launch(pair)
    arrays = jax.block_until_ready([jnp.ones(64, np.float32) for _ in range(3)])
    memory = (*(array.unsafe_buffer_pointer() for array in arrays), 0, 0)
    for index in range(_shim.native.CACHE_CAPACITY):
        _shim.native.time_launch(
            gpu.local_hardware_id,
            image + b"\0%d" % index,
            launch.geometry,
            launch.grid,
            False,
            memory,
            1,
        )


@each_custom_call
def test_a_cuda_graph_outlives_the_eviction_of_its_work(tmp_path, route):
    def chain(x, step):
        for _ in range(20):
            x = contract("ij,jk", x, step)
        return x

    shift = np.roll(np.eye(9), 1, axis=1)
    lowered = jax.jit(chain).lower(shift, shift)
    compiled = lowered.compile({"xla_dump_to": str(tmp_path)})
    assert has_cuda_graph(tmp_path)

    def replay():
        for seed in range(3):
            x = random((9, 9), seed=seed)
            assert_close(compiled(x, shift), np.roll(x, 20, axis=1))

    replay()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        if route == "kernel":
            eviction = thread.submit(evict_kernels)
        else:
            extents = range(10**6, 10**6 + _shim.native.CACHE_CAPACITY)
            eviction = thread.submit(make_plans, extents)
        while not eviction.done():
            replay()
            concurrent.futures.wait([eviction], timeout=0.01)
        eviction.result()
    replay()


@pytest.mark.parametrize("name", ["cutensor", "kernel"])
def test_the_process_exits_with_work_in_flight(name):
    code = """
    import jax, jax.numpy as jnp, jax_cutensor

    @jax.jit
    def chain(x, gate):
        for _ in range(20):
            x = jax_cutensor.contract("asb,ts->atb", x, gate)
        return x

    x, gate = jnp.ones((8192, 4, 8192)), jnp.eye(4)
    x = chain(x, gate).block_until_ready()
    for _ in range(25):
        x = chain(x, gate)
    print(x.is_ready())
    """
    process = run_python(code, JAX_CUTENSOR_ROUTE=name, JAX_CUTENSOR_AUTOTUNE="0")
    assert (process.returncode, process.stdout) == (0, "False\n"), process.stderr
    assert "jax_cutensor:" not in process.stderr


# Each tensor takes a fifth of JAX's pool, so three of ballast leave room for one more.
CROWDED = """
    import jax, jax.numpy as jnp, jax_cutensor
    pool = jax.devices()[0].memory_stats()["bytes_limit"]
    shape = int(0.19 * pool) // (4 * 4 * 1024), 4, 1024
    gate = jnp.ones((4, 4))
    state, *ballast = (jnp.ones(shape) for _ in range(4))
    step = jax_cutensor.explain("asb,ts->atb", state, gate).steps[0]
    print(step.reason)
    del ballast
    result = jax_cutensor.contract("asb,ts->atb", state, gate)
    print(float(result.min()), float(result.max()))
"""


def test_tuning_without_memory_falls_back_and_stores_nothing(tuning_cache):
    reason, values = output_of(CROWDED, **SMALL_POOL).splitlines()
    assert "not measured: the GPU has no room" in reason
    assert values == "4.0 4.0"
    assert not list(tuning_cache.rglob("*.json"))


def test_a_call_without_memory_says_so_and_the_next_works():
    code = """
    import jax, jax.numpy as jnp, jax_cutensor
    pool = jax.devices()[0].memory_stats()["bytes_limit"]
    x = jnp.ones((int(pool**0.5), 2))  # Its square is four times the pool.
    try:
        jax_cutensor.contract("is,js->ij", x, x).block_until_ready()
    except (RuntimeError, ValueError) as error:
        print("RESOURCE_EXHAUSTED" in str(error))
    print(jax_cutensor.contract("is,js->ij", x[:3], x[:3]).sum())
    """
    assert output_of(code, JAX_CUTENSOR_ROUTE="cutensor", **SMALL_POOL) == "True\n18.0"


TUNED = """
    import hashlib, logging, sys, jax, numpy as np, jax_cutensor
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("jax_cutensor").setLevel(logging.INFO)
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    random = np.random.default_rng(0)
    state = random.standard_normal((2000, 4, 2000), np.float32)
    gate = random.standard_normal((4, 4), np.float32)

    def energy(gate, state):
        return (jax_cutensor.contract("asb,ts->atb", state, gate) ** 3).sum()

    lowered = jax.jit(jax.grad(energy, (0, 1))).lower(gate, state)
    events.clear()
    program = lowered.compile()
    was_cached = any("cache_hits" in name for name in events)
    results = b"".join(np.asarray(x).tobytes() for x in program(gate, state))
    print(was_cached, hashlib.sha256(results).hexdigest())
"""


def test_a_second_process_measures_nothing_and_finds_its_executable(tmp_path):
    environment = compilation_cache(tmp_path / "compiled")
    first, second = (output_of(TUNED, **environment) for _ in range(2))
    assert "Tuning" in first
    assert second == f"True {first.split()[-1]}"


@pytest.mark.parametrize(
    "environment",
    [
        {"JAX_CUTENSOR_AUTOTUNE": "0", "JAX_CUTENSOR_ROUTE": "cutensor"},
        {"XLA_FLAGS": "--xla_gpu_deterministic_ops=true"},
    ],
    ids=["autotune off", "deterministic"],
)
def test_runs_repeat_bit_for_bit(environment):
    first, second = (output_of(TUNED, **environment) for _ in range(2))
    assert "Tuning" not in first
    assert first == second


@pytest.mark.parametrize("limit", [0, 8 * MIB])
def test_workspace_limit_bounds_temporary_memory(limit):
    operands = (
        abstract((96, 24, 24, 96), "float64"),
        abstract((24, 24, 96, 96), "float64"),
    )
    with options(workspace_limit=limit):
        lowered = jax.jit(functools.partial(contract, "akic,kjcb->ijab")).lower(
            *operands
        )
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= limit + 1024


PRELUDE = """
    import jax, numpy as np, pathlib, jax_cutensor
    square = jax.jit(lambda x: jax_cutensor.contract("nij,jk->nki", x, x[0]))
    ones = np.ones((5, 3, 3), np.float32)
"""


@pytest.mark.parametrize(
    ("name", "target", "rows"), [("cutensor", "contract", "n"), ("kernel", "kernel", 5)]
)
def test_an_exported_program_runs_in_a_fresh_process(tmp_path, name, target, rows):
    path = f"pathlib.Path({str(tmp_path / 'program')!r})"
    save = f"""{PRELUDE}
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("{rows}, 3, 3"), ones.dtype)
    check = jax.export.DisabledSafetyCheck.custom_call("jax_cutensor_{target}")
    exported = jax.export.export(square, platforms=["cuda"], disabled_checks=[check])
    {path}.write_bytes(exported(shape).serialize())
    """
    output_of(save, JAX_CUTENSOR_ROUTE=name, JAX_PLATFORMS="cpu")
    load = f"""{PRELUDE}
    print(jax.export.deserialize(bytearray({path}.read_bytes())).call(ones).sum())
    """
    assert output_of(load) == "135.0"


@pytest.mark.parametrize("name", ["cutensor", "kernel"])
def test_a_persistently_cached_program_runs_in_a_fresh_process(tmp_path, name):
    code = f"""{PRELUDE}
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    print(np.asarray(square(ones)).sum(), any("cache_hits" in name for name in events))
    """
    environment = {"JAX_CUTENSOR_ROUTE": name, **compilation_cache(tmp_path)}
    assert output_of(code, **environment) == "135.0 False"
    assert output_of(code, **environment) == "135.0 True"


@pytest.mark.parametrize(
    ("subscripts", "shape"),
    [("sab,ts->tab", (2, 2**16 + 3, 2**15)), ("abs,ts->atb", (2**15 + 3, 2**15, 2))],
    ids=["a tile spans 4 GiB", "shuffled"],
)
def test_kernels_past_two_to_the_31(subscripts, shape):
    with options(route="kernel", autotune=False):
        mixing = np.eye(2) if subscripts.startswith("s") else np.full((2, 2), 0.5)
        result = contract(subscripts, counting(shape), mixing.astype(np.float16))
    assert counts_from(1, result)


def on_a_direct_kernel(subscripts, *arrays):
    shapes, dtypes = zip(*((x.shape, x.dtype) for x in arrays), strict=True)
    pair = canonical_pair(subscripts, shapes, dtypes)
    plan = direct_plans(pair, Hardware.of(_shim.local_gpu()))[0]
    return jax.jit(functools.partial(plan.emit, pair, name=subscripts))(*arrays)


def on_a_tiled_kernel(subscripts, *arrays):
    with options(route="kernel"), favouring("tiled"):
        return contract(subscripts, *arrays)


def test_a_direct_kernel_reaches_the_end_of_its_32_bit_offsets():
    state, mixing = counting((2**15 - 3, 2, 2**15)), np.full((2, 2), 0.5, np.float16)
    assert counts_from(1, on_a_direct_kernel("asb,ts->atb", state, mixing))


@pytest.mark.parametrize(
    ("einsum", "terms"),
    [(on_a_tiled_kernel, 2**30 + 7), (on_a_direct_kernel, 2**30 - 7)],
    ids=["tiled", "direct"],
)
def test_sums_of_two_to_the_30_terms_are_accurate_and_repeat(einsum, terms):
    def total(x):
        return einsum("i,i->", x, x)

    # Equal terms all round the same way, which is the worst case.
    tenths = jnp.full(terms, 0.1, np.float32)
    exact = tenths.size * float(np.float32(0.1)) ** 2
    assert float(total(tenths)) == pytest.approx(exact, rel=3e-5)
    noise = jax.random.normal(jax.random.key(0), (2**26,), np.float32)
    assert len({float(total(noise)) for _ in range(5)}) == 1
    x = np.asarray(noise, np.float64)
    assert float(total(noise)) == pytest.approx(x @ x, rel=2e-7)


@pytest.mark.parametrize("name", ["auto", "cutensor", "kernel"])
@pytest.mark.parametrize(
    "context", ["auto", "explicit", "checked", "unchecked", "pmap"]
)
def test_each_context_on_a_mesh_of_one_gpu(context, name):
    kind = getattr(jax.sharding.AxisType, "Auto" if context == "auto" else "Explicit")
    mesh = jax.make_mesh((1, 1), ("x", "y"), (kind, kind), devices=jax.devices()[:1])
    specs = jax.P("x", "y"), jax.P("y")
    arrays = operands([(1024, 5, 2, 1024), (5, 5, 2, 2)])  # Large enough for `auto`.

    def gradients(einsum):
        product = functools.partial(einsum, "awsc,wxus->auxc")
        if context == "explicit":
            product = functools.partial(product, out_sharding=jax.P("x"))
        elif context.endswith("checked"):
            product = jax.shard_map(
                lambda *xs, local=product: jax.lax.psum(local(*xs), "y"),
                in_specs=specs,
                out_specs=jax.P("x"),
                check_vma=context == "checked",
            )
        return jax.value_and_grad(lambda *xs: (product(*xs) ** 2).sum(), (0, 1))

    with options(route=name), contextlib.ExitStack() as stack:
        if context == "pmap":
            transform, arrays = jax.pmap, [x[None] for x in arrays]
        else:
            stack.enter_context(jax.set_mesh(mesh))
            transform, arrays = jax.jit, jax.device_put(tuple(arrays), specs)
        ours = transform(gradients(contract))
        assert "jax_cutensor_" in ours.lower(*arrays).as_text()
        assert_close(ours(*arrays), transform(gradients(jnp.einsum))(*arrays), 1e-11)


def test_a_layout_that_cutensor_lacks_in_bfloat16(cutensor):
    arrays = operands([(2, 8, 2, 7), (2, 8, 7, 3)], "bfloat16")
    result = contract("bdac,adce->eb", *arrays)
    assert result.dtype == "bfloat16"
    assert_close(result, reference("bdac,adce->eb", *arrays))


@pytest.mark.parametrize("name", ["kernel", "cutensor", "xla"])
def test_a_result_that_is_then_updated(name):
    arrays = operands([(64, 4, 4096), (4, 4)], "complex64")
    with options(route=name):
        result = jax.jit(lambda *xs: contract("asb,ts->atb", *xs).at[0].set(1))(*arrays)
    expected = reference("asb,ts->atb", *arrays)
    expected[0] = 1
    assert_close(result, expected)
