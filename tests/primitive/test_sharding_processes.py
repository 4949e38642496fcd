"""Sharded programs in processes of their own: cached, on two hosts, and for GPUs."""

import concurrent.futures
import importlib.util
import json
import re
import socket

import pytest

from tests.helpers import collectives, compilation_cache, linux_only, output_of

pytestmark = linux_only

CACHED = """
    import functools, jax, numpy as np, pytest
    from jax_cutensor import contract
    from tests import helpers, stand_in

    jax.config.update("jax_num_cpu_devices", 4)
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    a, b = helpers.operands([(8, 4), (4, 2)], "complex64")
    arrays = jax.device_put([a, b], jax.NamedSharding(mesh, jax.P("x")))
    if {same_address}:  # As when an object is freed, or another process has its like.
        from jax._src import custom_partitioning
        custom_partitioning.id = lambda _: 1
    with stand_in.activate(pytest.MonkeyPatch()):
        for conjugate in helpers.CONJUGATIONS * 2:
            jax.clear_caches()
            result = contract("ij,jk", *arrays, conjugate=conjugate)
            expected = helpers.reference("ij,jk", a, b, conjugate=conjugate)
            helpers.assert_close(result, expected)
    print(hits.count("/jax/compilation_cache/cache_hits"))
"""


@pytest.mark.parametrize("address", ["left out of the key", "the same"])
def test_the_persistent_cache_tells_conjugations_apart(tmp_path, address):
    hits = output_of(
        CACHED.format(same_address=address == "the same"),
        JAX_PLATFORMS="cpu",
        JAX_CUTENSOR_ROUTE="cutensor",
        JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY=str(address != "the same"),
        **compilation_cache(tmp_path),
    )
    assert int(hits) == 4


PRELUDE = """
    import functools, json, jax, numpy as np, pytest
    from jax import P, lax
    from jax_cutensor import contract, explain
    from jax_cutensor._algorithms import target
    from tests import helpers, stand_in

    SUBSCRIPTS = "awsc,wxus->auxc"
    SPECS = P("x", "y"), P("y")

    def contexts(devices):
        product = functools.partial(contract, SUBSCRIPTS)
        summed = lambda *xs: lax.psum(product(*xs), "y")
        for kind, function in [
            ("Auto", product),
            ("Explicit", functools.partial(product, out_sharding=P("x"))),
            ("Auto", jax.shard_map(summed, in_specs=SPECS, out_specs=P("x"))),
        ]:
            types = (getattr(jax.sharding.AxisType, kind),) * 2
            grid = np.reshape(devices, (2, 2))
            mesh = jax.sharding.Mesh(grid, ("x", "y"), axis_types=types)
            with jax.set_mesh(mesh):
                yield jax.jit(function), [jax.NamedSharding(mesh, s) for s in SPECS]
"""

# With no pair counted as small, `auto` would measure these pairs.
ON_THE_STAND_IN = """
    jax.config.update("jax_num_cpu_devices", 2)
    if {rank} is not None:
        jax.distributed.initialize("127.0.0.1:{port}", 2, {rank})
    target.MODEST_MS = 0
    a, b = helpers.operands([(8, 6, 2, 32), (6, 3, 2, 2)], "float32")
    with stand_in.activate(pytest.MonkeyPatch()) as imitation:
        imitation.SetFastestKernelRank({fastest})
"""

TUNE = """
        from jax_cutensor import options
        with options(route="cutensor"):
            print(explain(SUBSCRIPTS, a[:4, :3], b[:3]).steps[0].timings_ms)
"""

RUN = """
        programs, expected = [], helpers.reference(SUBSCRIPTS, a, b)
        for function, shardings in contexts(jax.devices()):
            arrays = jax.device_put([a, b], shardings)
            lowered = function.lower(*arrays)
            compiled = lowered.compile()
            for shard in compiled(*arrays).addressable_shards:
                helpers.assert_close(shard.data, expected[shard.index])
            programs += [lowered.as_text(), compiled.as_text()]
    print("programs:", json.dumps(programs))
"""


def test_two_hosts_with_different_tuning_caches_lower_the_same(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def host(rank):
        def run(rank_in_job, body):
            setup = ON_THE_STAND_IN.format(
                rank=rank_in_job, port=port, fastest=rank + 1
            )
            return output_of(
                PRELUDE + setup + body,
                JAX_PLATFORMS="cpu",
                JAX_CUTENSOR_ROUTE="cutensor",
                JAX_CUTENSOR_CACHE_DIR=str(tmp_path / str(rank)),
            )

        timings = run(None, TUNE)
        programs = re.search("programs: (.*)", run(rank, RUN))[1]
        # JAX writes the address of the partitioner's callback, which XLA then drops.
        return timings, re.sub(r'backend_config = \\"\d+\\"', "", programs)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        timings, programs = zip(*pool.map(host, range(2)), strict=True)
    assert timings[0] != timings[1]
    assert all(any((tmp_path / rank).rglob("*.json")) for rank in "01")
    assert programs[0] == programs[1]
    assert all("jax_cutensor_contract" in p for p in json.loads(programs[0])[1::2])


FOR_FOUR_GPUS = """
    from jax.experimental import topologies

    h100 = '''
        platform_name: "CUDA"
        gpu_device_info {
          cuda_compute_capability { major: 9 }
          core_count: 132  fpus_per_core: 128  clock_rate_ghz: 2
          threads_per_warp: 32  threads_per_block_limit: 1024
          threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535  block_dim_limit_z: 65535
          shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
          shared_memory_per_core: 233472
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          l2_cache_size: 50000000  memory_bandwidth: 3000000000000
          device_memory_size: 80000000000
        }
    '''
    gpus = topologies.get_topology_desc(
        platform="cuda", target_config=h100, topology="1x1x4"
    )
    programs = []
    for function, shardings in contexts(gpus.devices):
        types = [
            jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)
            for shape, sharding in zip([(4096, 6, 2, 2048), (6, 3, 2, 2)], shardings)
        ]
        programs.append(function.lower(*types).compile().as_text())
    print(json.dumps(programs))
"""


@pytest.mark.skipif(
    not any(map(importlib.util.find_spec, ["jax_cuda12_plugin", "jax_cuda13_plugin"])),
    reason="needs JAX's CUDA plugin, but no GPU",
)
def test_compiled_for_four_gpus_the_call_has_local_shapes():
    environment = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    programs = json.loads(
        output_of(PRELUDE + FOR_FOUR_GPUS, XLA_FLAGS="", **environment)
    )
    assert len(programs) == 3
    for program in programs:
        (call,) = [x for x in program.splitlines() if '"jax_cutensor_contract"' in x]
        assert "f32[2048,3,2,2048]" in call
        assert collectives(program) == {"all-reduce": 1}
