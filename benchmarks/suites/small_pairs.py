"""Times small pairs beside jnp.einsum: one eager call, and a step of a jitted chain."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutensor
from benchmarks.harness import Options, Report, Suite, agreement, timing

_CHAIN = 50
_EINSUMS: dict[str, Any] = {"jnp": jnp.einsum, "contract": jax_cutensor.contract}
# Each result has its first operand's shape, so that it can be fed back.
_PAIRS = {
    "matrices": ("ij,jk->ik", (32, 32), (32, 32), "float32"),
    "operator": ("asb,ts->atb", (64, 4, 64), (4, 4), "float64"),
    "batch": ("zab,zbc->zca", (16, 24, 24), (16, 24, 24), "complex128"),
    "gate": ("abcdefghijkl,XYdk->abcXefghijYl", (2,) * 12, (2,) * 4, "complex64"),
}


def _chain(step: Any, x: jax.Array, operator: jax.Array) -> jax.Array:
    for _ in range(_CHAIN):
        x = step(x, operator)
    return x


def _run(cases: dict[str, Any], _: Options, report: Report) -> None:
    jax.config.update("jax_enable_x64", True)
    random = np.random.default_rng(0)
    add_row = report.table(
        "pair | an eager call, µs | `jnp.einsum`'s | a step under `jit`, µs"
        " | `jnp.einsum`'s"
    )
    for subscripts, lhs, rhs, dtype in cases.values():
        x = jnp.asarray(random.standard_normal(lhs).astype(dtype))
        operator = jnp.asarray(
            (random.standard_normal(rhs) / rhs[-1] ** 0.5).astype(dtype)
        )
        eager = {name: functools.partial(f, subscripts) for name, f in _EINSUMS.items()}
        chained = {
            name: jax.jit(functools.partial(_chain, f)) for name, f in eager.items()
        }
        cells = []
        for functions, pairs in ((eager, 1), (chained, _CHAIN)):
            error, correct = agreement.compare(
                *(f(x, operator) for f in functions.values())
            )
            report.check(correct, f"{subscripts} is off by {error:.1e}")
            ms = timing.milliseconds(
                {n: timing.jax_batch(f, x, operator) for n, f in functions.items()}
            )
            cells += [1e3 * ms[name] / pairs for name in ("contract", "jnp")]
        add_row(f"`{subscripts}`, {dtype}", *cells)


SUITE = Suite(_run, {"full": _PAIRS, "tiny": {"matrices": _PAIRS["matrices"]}})
