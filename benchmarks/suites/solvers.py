"""Times JAX's SVD, QR and eigh with `accelerate` and without, on falling spectra.

A case is written as `svd:float64:64x64x64`, which is a batch of 64 matrices of 64².
"""

import functools
import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

import jax_cutensor
from benchmarks.harness import Options, Report, Suite, processes, timing
from benchmarks.harness.report import figure

_HEADLINE = [
    *("svd:float64:1x1024x1024", "svd:complex128:1x512x512", "svd:float64:64x64x64"),
    *("qr:float64:16x256x256", "qr:complex128:1x4096x512"),
]
_SIDES = (4, 16, 64, 256, 1024, 4096)
_SQUARES = [
    f"{routine}:{dtype}:1x{side}x{side}"
    for routine in ("svd", "qr", "eigh")
    for dtype in ("float32", "complex128")
    for side in _SIDES
    if (routine, dtype, side) != ("svd", "complex128", 4096)
]
_TINY = ["qr:float64:2x12x8", "svd:float32:1x4x4"]

_TITLES = {"svd": "SVD", "qr": "QR", "eigh": "`eigh`"}
_ROUTINES: dict[str, Callable[..., Any]] = {
    "svd": functools.partial(jnp.linalg.svd, full_matrices=False),
    "qr": jnp.linalg.qr,
    "eigh": jnp.linalg.eigh,
}
_SECONDS_EACH = 0.06
# A residual is wrong if it exceeds both this many eps and ten times JAX's.
_LARGEST_ERROR = 1000


class Case(NamedTuple):
    routine: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, text: str) -> "Case":
        routine, dtype, shape = text.split(":")
        count, rows, columns = map(int, shape.split("x"))
        if routine not in _ROUTINES:
            raise ValueError(routine)
        batch = (count,) * (count > 1)
        return cls(routine, np.dtype(dtype).name, (*batch, rows, columns))

    @property
    def kind(self) -> str:
        return f"{_TITLES[self.routine]}, {self.dtype}"

    def __str__(self) -> str:
        *batch, rows, columns = self.shape
        sides = f"{rows}²" if rows == columns else f"{rows} x {columns}"
        return f"{self.kind}, {' of '.join([*map(str, batch), sides])}"

    def matrices(self) -> Any:
        """Their values fall from 1 to 1e-14. Fourier transforms mix the vectors."""
        *batch, rows, columns = self.shape
        rng, bond = np.random.default_rng(0), min(rows, columns)
        x = np.eye(rows, columns) * np.resize(np.geomspace(1, 1e-14, bond), columns)
        is_complex = np.dtype(self.dtype).kind == "c"
        transform = scipy.fft.fft if is_complex else scipy.fft.dct
        for _ in range(2):
            signs = [rng.choice([-1, 1], (*batch, n, 1)) for n in (rows, columns)]
            for each in signs[:1] * 2 if self.routine == "eigh" else signs:
                x = transform(each * x, axis=-2, norm="ortho", workers=-1).conj().mT
        return np.ascontiguousarray(x, self.dtype)


def _first_call(case: Case, is_accelerated: bool) -> processes.FirstCall:
    """It is made on identities, which are quick to factorise."""
    jax.config.update("jax_enable_x64", True)
    function = _ROUTINES[case.routine]
    function = jax_cutensor.accelerate(function) if is_accelerated else function
    *_, rows, columns = case.shape
    identities = np.broadcast_to(np.eye(rows, columns, dtype=case.dtype), case.shape)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_CUTENSOR_CACHE_DIR"] = cache
        return processes.first_call(
            lambda x: tuple(function(x)), [jax.device_put(identities)]
        )


def measured(
    case: Case, call: processes.FirstCall, matrices: Any
) -> tuple[float, float]:
    """The time in ms, and the error of the residual along one vector, in eps."""
    program = call.load()
    batch = timing.jax_batch(program, jax.device_put(matrices))
    times: list[float] = []
    factors = jax.device_get(program(matrices))
    calls, deadline = 1, time.perf_counter() + _SECONDS_EACH
    while not times or time.perf_counter() < deadline:
        times.append(timing.seconds_per_call(batch, calls))
        calls = math.ceil(_SECONDS_EACH / 8 / times[-1])
    if case.routine == "eigh":
        factors = factors[1], factors[0], factors[1].conj().mT
    probe = image = np.random.default_rng(0).standard_normal((case.shape[-1], 1))
    for x in reversed(factors):
        image = x @ image if x.ndim == matrices.ndim else x[..., None] * image
    error = np.linalg.norm(image - matrices @ probe, axis=-2).max()
    scale = np.finfo(case.dtype).eps * np.linalg.norm(matrices @ probe, axis=-2).max()
    return 1e3 * statistics.median(times), float(error / scale)


def _both(case: Case, calls: Sequence[processes.FirstCall]) -> list[tuple[float, ...]]:
    """For JAX and for us: the ms, the error, the temporaries and the first call."""
    jax.config.update("jax_enable_x64", True)
    processes.load_libraries()
    matrices = case.matrices()
    return [
        (*measured(case, x, matrices), x.temporary_bytes / matrices.nbytes, x.seconds)
        for x in calls
    ]


def _run(cases: dict[str, Case], options: Options, report: Report) -> None:
    with processes.pool(options.jobs, tasks_each=1) as pool:
        sides = [
            pool.map(_first_call, cases.values(), itertools.repeat(x))
            for x in (False, True)
        ]
        calls = list(zip(*sides, strict=True))
    add_case = report.table("case | ms | plain JAX's | speed")
    add_squares = report.table(" | ".join(["side", *(f"{x:,}" for x in _SIDES)]))
    add_details = report.table(
        "case | ms | plain JAX's | error, eps | plain JAX's | temporaries, matrices"
        " | plain JAX's | first call, s | plain JAX's"
    )
    squares: dict[str, dict[int, float]] = {}
    with processes.pool(1, tasks_each=None) as timer:
        results = timer.map(_both, cases.values(), calls)
        for (name, case), (theirs, ours) in zip(cases.items(), results, strict=True):
            (ms, error, *_), (their_ms, their_error, *_) = ours, theirs
            if name in _SQUARES:
                squares.setdefault(case.kind, {})[case.shape[-1]] = their_ms / ms
            else:
                add_case(case, ms, their_ms, their_ms / ms)
            add_details(case, *itertools.chain(*zip(ours, theirs, strict=True)))
            is_correct = error < max(_LARGEST_ERROR, 10 * their_error)
            report.check(is_correct, f"{name} is off by {figure(error)} eps")
    for kind, speeds in squares.items():
        add_squares(kind, *(speeds.get(side, "not measured") for side in _SIDES))


def _cases(options: Options) -> dict[str, Case]:
    names = options.cases or (_TINY if options.size == "tiny" else _HEADLINE + _SQUARES)
    try:
        return {name: Case.of(name) for name in names}
    except (ValueError, TypeError):
        raise ValueError(f"expected cases like {_HEADLINE[2]}, not {names}") from None


_CASES = {"nargs": "+", "help": "others to run instead, such as svd:float64:8x64x32"}
SUITE = Suite(_run, _cases, {"--jobs": processes.JOBS_OPTION, "--cases": _CASES})
