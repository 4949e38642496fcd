"""Times sums of large pairs: in plain JAX, with `contract`, and under `accelerate`.

Each sum is the body of a loop, so that it can run in place. The times include a share
of one copy of the argument that starts the loop. Nothing is tuned.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_cutensor
from benchmarks.harness import Options, Report, Suite, agreement, timing

_TRIPS = 4


class Case(NamedTuple):
    """An operator on a state's middle axis. `shape` is the state's."""

    shape: tuple[int, int, int]
    dtype: str
    route: Any = "auto"
    subscripts: str = "asb,ts->atb"
    remark: str = ""


CASES = {
    "gate": Case((2048, 4, 4096), "complex64"),
    "wide_gate": Case((512, 64, 1024), "complex64"),
    "ragged": Case(
        (1801, 10, 1801), "float64", "auto", "asb,ts->bta", ", with a transposed result"
    ),
    "library": Case((512, 128, 512), "float64", "cutensor", remark=", on cuTENSOR"),
}
_TINY = {
    name: case._replace(shape=(8, case.shape[1], 8))
    for name, case in CASES.items()
    if case.route == "auto"
}


def program(einsum: Callable[..., Array], subscripts: str) -> Callable[..., Array]:
    def run(total: Array, state: Array, operators: Array) -> Array:
        def add(total: Array, operator: Array) -> tuple[Array, None]:
            return total - 0.5 * einsum(subscripts, state, operator), None

        return lax.scan(add, total, operators)[0]

    return run


@functools.partial(jax.jit, static_argnums=(0, 1))
def _arguments(shape: tuple[int, int, int], dtype: str) -> tuple[Array, ...]:
    shapes = shape, shape, (_TRIPS, shape[1], shape[1])
    waves = (jnp.sin(lax.iota("float32", a * s * b)) for a, s, b in shapes)
    return tuple(x.reshape(s).astype(dtype) for x, s in zip(waves, shapes, strict=True))


def _run(cases: dict[str, Case], _: Options, report: Report) -> None:
    jax.config.update("jax_enable_x64", True)
    add_row = report.table(
        "operator | under `accelerate`: ms | MiB | with `contract`: ms | MiB"
        " | plain JAX: ms | MiB"
    )
    for name, (shape, dtype, route, subscripts, remark) in cases.items():
        arrays = _arguments(shape, dtype)
        plain = program(jnp.einsum, subscripts)
        functions = {
            "jax": plain,
            "contract": program(jax_cutensor.contract, subscripts),
            "accelerate": jax_cutensor.accelerate(plain),
        }
        with jax_cutensor.options(route=route, autotune=False):
            programs: dict[str, Any] = {
                key: jax.jit(f).lower(*arrays).compile() for key, f in functions.items()
            }
        times = timing.milliseconds(
            {key: timing.jax_batch(f, *arrays) for key, f in programs.items()}
        )
        corners = (programs[key](*arrays)[-8:] for key in ("accelerate", "jax"))
        error, correct = agreement.compare(*corners)
        report.check(correct, f"{name} is off by {error:.1e}")
        cells: list[Any] = [f"{shape[1]} x {shape[1]}, {dtype}{remark}"]
        for key, f in reversed(programs.items()):
            cells += times[key] / _TRIPS, f.memory_analysis().temp_size_in_bytes >> 20
        add_row(*cells)


SUITE = Suite(_run, {"full": CASES, "tiny": _TINY})
