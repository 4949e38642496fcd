"""Times JAX's SVD, QR and eigh with `accelerate` and without, on falling spectra.

A case is written as `svd:float64:64x64x64`, which is a batch of 64 matrices of 64².
"""

import argparse
import functools
import itertools
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax.experimental import serialize_executable

import jax_cutensor
from benchmarks import programs, timing

HEADLINE = [
    *("svd:float64:1x1024x1024", "svd:complex128:1x512x512", "svd:float64:64x64x64"),
    *("qr:float64:16x256x256", "qr:complex128:1x4096x512"),
]
SIDES = [
    f"{routine}:{dtype}:1x{side}x{side}"
    for routine in ("svd", "qr", "eigh")
    for dtype in ("float32", "complex128")
    for side in (4, 16, 64, 256, 1024, 4096)
]

_ROUTINES: dict[str, Callable[..., Any]] = {
    "svd": functools.partial(jnp.linalg.svd, full_matrices=False),
    "qr": jnp.linalg.qr,
    "eigh": jnp.linalg.eigh,
}
_SECONDS_EACH = 0.06


class Case(NamedTuple):
    routine: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, text: str) -> "Case":
        routine, dtype, shape = text.split(":")
        count, rows, columns = map(int, shape.split("x"))
        batch = (count,) * (count > 1)
        return cls(routine, np.dtype(dtype).name, (*batch, rows, columns))

    def __str__(self) -> str:
        return f"{self.routine:4} {self.dtype:10} {'x'.join(map(str, self.shape)):14}"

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


def _first_call(case: Case, is_accelerated: bool) -> programs.FirstCall:
    """It is made on identities, which are quick to factorise."""
    jax.config.update("jax_enable_x64", True)
    function = _ROUTINES[case.routine]
    function = jax_cutensor.accelerate(function) if is_accelerated else function
    *_, rows, columns = case.shape
    identities = np.broadcast_to(np.eye(rows, columns, dtype=case.dtype), case.shape)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_CUTENSOR_CACHE_DIR"] = cache
        return programs.first_call(
            lambda x: tuple(function(x)), [jax.device_put(identities)]
        )


def measured(
    case: Case, call: programs.FirstCall, matrices: Any
) -> tuple[float, float]:
    """The time in ms, and the error of the residual along one vector, in eps."""
    program = serialize_executable.deserialize_and_load(
        *call.executable, execution_devices=jax.devices()[:1]
    )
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


def _line(case: Case, calls: Sequence[programs.FirstCall]) -> str:
    jax.config.update("jax_enable_x64", True)
    programs.load_libraries()
    matrices = case.matrices()
    (theirs, their_error), (ours, error) = (measured(case, x, matrices) for x in calls)
    sizes = (f"{call.temporary_bytes / matrices.nbytes:4.1f}" for call in calls)
    return (
        f"{case} | {theirs:8.3f} {ours:8.3f} ms, {theirs / ours:6.2f}x"
        f" | {their_error:4.0f} {error:3.0f} eps | {' '.join(sizes)} matrices"
        f" | {calls[0].seconds:.1f} {calls[1].seconds:.1f} s"
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.solvers", None, __doc__)
    parser.add_argument("cases", nargs="*", type=Case.of)
    parser.add_argument("--jobs", type=int, default=1, help="first calls at once")
    arguments = parser.parse_args(argv)
    cases = arguments.cases or [*map(Case.of, HEADLINE + SIDES)]
    with programs.processes(arguments.jobs, tasks_each=1) as pool:
        sides = [
            pool.map(_first_call, cases, itertools.repeat(x)) for x in (False, True)
        ]
        calls = list(zip(*sides, strict=True))
    print("Without us, then with: times, errors, temporaries, and first calls.")
    with programs.processes(1, tasks_each=None) as timer:
        for line in timer.map(_line, cases, calls):
            print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
