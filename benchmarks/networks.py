"""Times whole networks beside jnp.einsum and cuQuantum, or checks their slicing."""

import argparse
import concurrent.futures
import functools
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import agreement, lattices, paths, timing
from jax_cutensor import contract, explain

_NETWORKS = {
    "gpu": {
        "lattice": lattices.square_lattice(8, 8),
        "circuit": lattices.circuit_amplitude(5, 200),
    },
    "tiny": {
        "lattice": lattices.square_lattice(3, 4),
        "circuit": lattices.circuit_amplitude(2, 14),
    },
}
_LIMITS = {"gpu": 64 << 20, "tiny": 256}


def _operands(shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Scaled so that the mean square of the result is 1."""
    random = np.random.default_rng(0)
    return [
        jnp.asarray(
            random.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]
            * np.float32(0.5**0.5 * np.prod(shape) ** -0.25)
        )
        for shape in shapes
    ]


def _compile_all(
    functions: dict[str, Any], operands: list[jax.Array]
) -> dict[str, Any]:
    # Lowering measures on the GPU, so it must be over before any compile starts.
    lowered = [jax.jit(function).lower(*operands) for function in functions.values()]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return dict(
            zip(functions, pool.map(lambda x: x.compile(), lowered), strict=True)
        )


def _cuquantum(
    subscripts: str, operands: list[jax.Array]
) -> tuple[timing.Batch, complex]:
    """Its own path, tuned, and in TF32 like the others."""
    import cupy
    from cuquantum import ComputeType, tensornet

    network = tensornet.Network(
        subscripts,
        *(cupy.asarray(np.asarray(x)) for x in operands),
        options={"compute_type": ComputeType.COMPUTE_TF32, "blocking": "auto"},
    )
    network.contract_path()
    network.autotune(iterations=3)

    def run(calls: int) -> None:
        for _ in range(calls):
            network.contract()
        cupy.cuda.runtime.deviceSynchronize()

    return run, complex(network.contract())


def _race(name: str, network: lattices.Network, optimize: str) -> bool:
    subscripts, shapes = network
    operands = _operands(shapes)
    _, _, seconds = paths.timed_search(network, "auto")
    print(f"{name:8} the default search took {seconds:.1f} s")
    path, *_ = paths.timed_search(network, optimize)
    programs = _compile_all(
        {
            "contract": functools.partial(contract, subscripts),
            "contract, rival path": functools.partial(
                contract, subscripts, optimize=path
            ),
            "jnp.einsum, rival path": functools.partial(
                jnp.einsum, subscripts, optimize=path
            ),
            "jnp.einsum, own path": functools.partial(jnp.einsum, subscripts),
        },
        operands,
    )
    batches = {key: timing.jax_batch(f, *operands) for key, f in programs.items()}
    values = {key: complex(f(*operands)) for key, f in programs.items()}
    if jax.default_backend() == "gpu" and importlib.util.find_spec("cuquantum"):
        try:
            batches["cuQuantum"], values["cuQuantum"] = _cuquantum(subscripts, operands)
        except Exception as error:  # Its errors have no common base.
            print(f"{name}: cuQuantum failed: {error!r:.200}")
    for key, ms in timing.milliseconds(batches).items():
        print(f"{name:8} {key:22} {ms:9.3f} ms   {values[key]:.4g}", flush=True)
    # Every step rounds to TF32, and the terms cancel.
    return bool(np.allclose([*values.values()], values["contract"], atol=0, rtol=0.05))


def _sliced_gradient(network: lattices.Network, limit: int) -> bool:
    subscripts, shapes = network
    operands = _operands(shapes)

    def value(limit: int | None, *arrays: jax.Array) -> jax.Array:
        keywords: Any = {"precision": "highest", "max_intermediate_bytes": limit}
        return jnp.real(contract(subscripts, *arrays, **keywords))

    programs = _compile_all(
        {
            key: jax.value_and_grad(functools.partial(value, bound), range(len(shapes)))
            for key, bound in (("whole", None), ("sliced", limit))
        },
        operands,
    )
    error = agreement.largest_error(*(f(*operands) for f in programs.values()))
    report = explain(
        subscripts,
        *operands,
        precision="highest",
        max_intermediate_bytes=limit,
    )
    print(f"{report.slices} slices, up to {report.largest_intermediate_bytes} bytes")
    for key, program in programs.items():
        mebibytes = program.memory_analysis().temp_size_in_bytes >> 20
        print(f"{key:7} {mebibytes} MiB of temporaries")
    print(f"value and gradients agree to {error:.1e}")
    return error < 1e-3


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.networks", description=__doc__
    )
    parser.add_argument("what", choices=["lattice", "circuit", "sliced"])
    parser.add_argument("--optimize", default="cuquantum", help="the rival path")
    parser.add_argument("--size", default="gpu", choices=["gpu", "tiny"])
    arguments = parser.parse_args(argv)
    networks = _NETWORKS[arguments.size]
    print(f"{jax.devices()[0].device_kind}, optimize={arguments.optimize!r}")
    if arguments.what == "sliced":
        limit = _LIMITS[arguments.size]
        return int(not _sliced_gradient(networks["lattice"], limit))
    return int(not _race(arguments.what, networks[arguments.what], arguments.optimize))


if __name__ == "__main__":
    sys.exit(main())
