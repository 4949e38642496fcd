"""Times `svd` beside `jnp.linalg.svd` cut to the same rank, alone and within CTMRG.

Nothing is tuned. An error of values is relative to the largest, and a gradient's is its
difference from JAX's, relative to the largest entry.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_cutensor
from benchmarks.harness import Options, Report, Suite, agreement, timing
from benchmarks.programs import truncating_ctmrg
from benchmarks.programs.truncating_ctmrg import Library

# Each side is called nine times, or until it has taken this long.
_SECONDS_EACH = 1.0
_LARGEST_VALUE_ERROR = 1e-11
# Where values are close, both sides' vectors have errors of eps over the gap.
_LARGEST_DISAGREEMENT = 1e-6

SPECTRA: dict[str, Callable[[Any], Any]] = {
    "1/i²": lambda i: i**-2.0,
    "linear, from 1 to 0": lambda i: 1 - (i - 1) / len(i),
    "from 1 to 0.5": lambda i: 1 - 0.5 * (i - 1) / len(i),
    "from 1 to 0.99": lambda i: 1 - 0.01 * (i - 1) / len(i),
}


class Matrices(NamedTuple):
    """Square matrices of one shape, which therefore share their compiled programs."""

    dtype: str
    side: int
    rank: int
    spectra: tuple[str, ...]


class Ctmrg(NamedTuple):
    bond: int
    chi: int
    moves: int = 2
    moves_before: int = 8


CASES: dict[str, dict[str, Matrices | Ctmrg]] = {
    "full": {
        "real": Matrices("float64", 1024, 64, tuple(SPECTRA)),
        "complex": Matrices("complex128", 2304, 64, ("1/i²", "from 1 to 0.99")),
        "nearly_full": Matrices("float64", 1024, 1000, ("1/i²",)),
        "ctmrg": Ctmrg(6, 72),
    },
    "tiny": {
        "real": Matrices("float64", 160, 8, tuple(SPECTRA)),
        "complex": Matrices("complex128", 160, 8, ("1/i²", "from 1 to 0.99")),
        "nearly_full": Matrices("float64", 32, 30, ("1/i²",)),
        "ctmrg": Ctmrg(2, 6),
    },
}


def _cut_svd(matrix: Array, rank: int) -> tuple[Array, Array, Array]:
    u, s, vh = jnp.linalg.svd(matrix, full_matrices=False)
    return u[:, :rank], s[:rank], vh[:rank]


_THEIRS = Library(jnp.einsum, _cut_svd)
_OURS = Library(jax_cutensor.contract, functools.partial(jax_cutensor.svd, "ab->ax,xb"))


def _compile(functions: Sequence[Callable[..., Any]], *arguments: Any) -> list[Any]:
    with jax_cutensor.options(autotune=False):
        return timing.compile_all(functions, *arguments)


def _time(program: Any, arguments: Sequence[Any]) -> tuple[float, Any]:
    """The median ms and the result. `timing` would call a slow solver too often."""
    result = jax.block_until_ready(program(*arguments))
    seconds: list[float] = []
    while len(seconds) < 9 and sum(seconds) < _SECONDS_EACH:
        start = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds), result


def _race(programs: Sequence[Any], *arguments: Any) -> tuple[list[float], Any, Any]:
    """Our ms, theirs and the speed, and then their result and ours."""
    (their_ms, theirs), (our_ms, ours) = (_time(f, arguments) for f in programs)
    return [our_ms, their_ms, their_ms / our_ms], theirs, ours


def _matrices(case: Matrices, add_row: Callable[..., None], report: Report) -> None:
    def factors(library: Library, matrix: Array, _: Array) -> Any:
        return library.svd(matrix, case.rank)

    def loss(library: Library, matrix: Array, weights: Array) -> Array:
        u, s, vh = library.svd(matrix, case.rank)
        return jnp.sum((u * s).conj() * (weights @ vh.conj().T)).real

    rng = np.random.default_rng(0)
    real, imaginary = rng.standard_normal((2, 3, case.side, case.side))
    noise = real + 1j * imaginary if case.dtype == "complex128" else real
    left, right = (jnp.linalg.qr(x)[0] for x in noise[:2])
    weights = jnp.asarray(noise[2])
    values = [functools.partial(factors, x) for x in (_THEIRS, _OURS)]
    gradients = [
        jax.value_and_grad(functools.partial(loss, x)) for x in (_THEIRS, _OURS)
    ]
    programs = _compile([*values, *gradients], weights, weights)

    for name in case.spectra:
        exact = SPECTRA[name](np.arange(1, case.side + 1))
        matrix = (left * exact) @ right
        cells = f"{case.dtype}, {case.side}²", case.rank, name
        times, *results = _race(programs[:2], matrix, weights)
        errors = [agreement.largest_error(exact[: case.rank], s) for _, s, _ in results]
        residuals = [_residual(matrix, *result) for result in results]
        gradient_times, theirs, ours = _race(programs[2:], matrix, weights)
        add_row(*cells, *times, *gradient_times)
        error = agreement.largest_error(theirs, ours)
        note = (
            f"{', '.join(map(str, cells))}: values are off by {errors[1]:.0e} (JAX's "
            f"{errors[0]:.0e}), residuals {residuals[1]:.0e} ({residuals[0]:.0e}), "
            f"and the gradients differ by {error:.0e}."
        )
        are_right = all(x < _LARGEST_VALUE_ERROR for x in (errors[1], residuals[1]))
        report.check(are_right and error < _LARGEST_DISAGREEMENT, note, is_noted=True)


@jax.jit
def _residual(matrix: Array, u: Array, s: Array, vh: Array) -> Array:
    norms: Array = jnp.linalg.norm(matrix @ vh.conj().T - u * s, axis=0)
    return norms.max() / s[0]


def _ctmrg(case: Ctmrg, report: Report) -> None:
    site, environment = truncating_ctmrg.start(case.bond, case.chi)
    converge, *programs = _compile(
        [
            functools.partial(truncating_ctmrg.converge, _OURS, case.moves_before),
            *(truncating_ctmrg.gradient(x, case.moves) for x in (_THEIRS, _OURS)),
        ],
        site,
        environment,
    )
    times, theirs, ours = _race(programs, site, converge(site, environment))
    error = agreement.largest_error(theirs, ours)
    note = (
        f"The gradient through {case.moves} moves of CTMRG, at D = {case.bond} and χ = "
        f"{case.chi}, takes {times[0]:.1f} ms against plain JAX's {times[1]:.1f}. They "
        f"differ by {error:.0e}."
    )
    report.check(error < _LARGEST_DISAGREEMENT, note, is_noted=True)


def _run(cases: dict[str, Matrices | Ctmrg], _: Options, report: Report) -> None:
    jax.config.update("jax_enable_x64", True)
    add_row = report.table(
        "matrix | rank | spectrum | value: ms | plain JAX's | speed"
        " | with gradient: ms | plain JAX's | speed"
    )
    for case in cases.values():
        if isinstance(case, Ctmrg):
            _ctmrg(case, report)
        else:
            _matrices(case, add_row, report)


SUITE = Suite(_run, CASES)
