"""Times how long `accelerate` takes to rewrite circuits. It needs no GPU."""

import argparse
import functools
import sys
import time
import timeit
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_cutensor import accelerate


def circuit(qubits: int, gates: Sequence[jax.Array], psi: jax.Array) -> jax.Array:
    """Layers of gates on neighbouring qubits, written out."""
    for number, gate in enumerate(gates):
        site = 2 * number % (qubits - 1)
        psi = jnp.einsum("st,atb->asb", gate, psi.reshape(2**site, 4, -1))
    return jnp.vdot(psi, psi).real


def _seconds(qubits: int, count: int) -> list[float]:
    """The time to trace the circuit, plain and accelerated."""
    gates = [jax.ShapeDtypeStruct((4, 4), "complex64")] * count
    psi = jax.ShapeDtypeStruct((2**qubits,), "complex64")

    def trace(is_accelerated: bool) -> None:
        function = functools.partial(circuit, qubits)
        jax.make_jaxpr(accelerate(function) if is_accelerated else function)(gates, psi)

    runs = (functools.partial(trace, each) for each in (False, True))
    return [
        min(timeit.repeat(x, timer=time.process_time, repeat=3, number=1)) for x in runs
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.rewriting", None, __doc__)
    parser.add_argument("--gates", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--qubits", type=int, nargs="+", default=[16, 20, 26])
    arguments = parser.parse_args(argv)
    for qubits in arguments.qubits:
        for count in arguments.gates:
            plain, ours = _seconds(qubits, count)
            print(
                f"{qubits} qubits {count:6} gates  {plain:.3f} s, then {ours:.3f}"
                f"  {1e3 * (ours - plain) / count:.2f} ms more a gate"
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
