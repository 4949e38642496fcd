"""`python -m jax_cutensor`: reports on the installation, and checks one contraction."""

import functools
import importlib.metadata
import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _shim, contract
from jax_cutensor._algorithms.kernels import compiler

_SUBSCRIPTS = "awsc,wxus->auxc"  # A real operator, applied to a complex state.
_TOLERANCE = 1e-5


def _describe_cutensor() -> str:
    if _shim.local_gpu() is None:
        return "not used: JAX found no NVIDIA GPU"
    try:
        return _shim.load_cutensor()
    except _shim.MissingCutensorError as error:
        return str(error)


def _describe_nvrtc() -> str:
    if _shim.local_gpu() is None:
        return "not used"
    try:
        return compiler.version()
    except compiler.MissingNvrtcError as error:
        return str(error)


def _workload(einsum: Callable[..., jax.Array]) -> Any:
    """The norm of each of a batch of contractions, and its gradients."""

    def norm(state: jax.Array, operator: jax.Array) -> jax.Array:
        result = einsum(_SUBSCRIPTS, state, operator, precision="highest")
        return jnp.sum(result.real**2 + result.imag**2)

    return jax.jit(jax.vmap(jax.value_and_grad(norm, (0, 1)), in_axes=(0, None)))


def _expected(states: Any, operator: Any) -> list[Any]:
    einsum = functools.partial(np.einsum, optimize=True)
    states, operator = states.astype(np.complex128), operator.astype(np.float64)
    result = einsum("zawsc,wxus->zauxc", states, operator)
    return [
        np.sum(np.abs(result) ** 2, axis=(1, 2, 3, 4)),
        einsum("zauxc,wxus->zawsc", 2 * result.conj(), operator),
        einsum("zauxc,zawsc->zwxus", 2 * result.conj(), states).real,
    ]


def _milliseconds(function: Any, *arguments: Any) -> float:
    def run() -> None:
        jax.block_until_ready([function(*arguments) for _ in range(5)])

    run()
    return 1e3 * statistics.median(timeit.repeat(run, number=1, repeat=5)) / 5


def main() -> int:
    device = jax.devices()[0]
    for package in ("jax-cutensor", "jax", "jaxlib"):
        print(f"{package:13} {importlib.metadata.version(package)}")
    print(f"{'cuTENSOR':13} {_describe_cutensor()}")
    print(f"{'NVRTC':13} {_describe_nvrtc()}")
    print(f"{'device':13} {device.device_kind} ({jax.device_count()} found)")

    bond = 32 if device.platform == "cpu" else 512
    random = np.random.default_rng(0)
    states = random.standard_normal((4, bond, 5, 2, 2 * bond), np.float32)
    states = states.view(np.complex64)
    operator = random.standard_normal((5, 5, 2, 2), np.float32)
    arguments = jnp.asarray(states), jnp.asarray(operator)
    print(f"\n{_SUBSCRIPTS} of complex64 and float32, under jit, vmap and grad")

    ours = _workload(contract)
    program = ours.lower(*arguments).as_text()
    calls = {
        "kernel": f"@{_shim.KERNEL_CALL_TARGET}",
        "cutensor": f"@{_shim.CALL_TARGET}",
        "xla": "stablehlo.dot_general",
    }
    counts = (f"{program.count(call)} on {route}" for route, call in calls.items())
    print(f"{'pairs':13} {', '.join(counts)}")

    results = jax.tree.leaves(ours(*arguments))
    error = np.max(
        [
            np.linalg.norm(np.ravel(result - wanted)) / np.linalg.norm(np.ravel(wanted))
            for result, wanted in zip(
                map(np.asarray, results), _expected(states, operator), strict=True
            )
        ]
    )
    print(f"{'error':13} {error:.1e}, relative to NumPy in 64 bits")
    print(f"{'contract':13} {_milliseconds(ours, *arguments):.3f} ms")
    print(
        f"{'jnp.einsum':13} {_milliseconds(_workload(jnp.einsum), *arguments):.3f} ms"
    )

    passed = error < _TOLERANCE
    print("\nOK" if passed else f"\nFAILED: the error should be under {_TOLERANCE}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
