"""What all the solvers have in common as algorithms."""

import functools
from typing import Any

import jax
import numpy as np

from jax_cutensor._algorithms.bench import Bench
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.protocol import Algorithm, require_custom_calls
from jax_cutensor._algorithms.solvers import batches
from jax_cutensor._algorithms.solvers.problem import Factorisation
from jax_cutensor._algorithms.target import Target


class Solver(Algorithm[Factorisation]):
    def measure(self, problem: Factorisation, target: Target, bench: Bench) -> None:
        # A solver's time depends on the spectrum, and those of tensor networks fall.
        sample = functools.partial(_with_falling_spectrum, problem, target.gpu)
        bench.race(
            self.default_plan(problem, target),
            make_operands=sample,
            expected_ms=self.estimate(problem, target).ms,
        )


def require_known_gpu(target: Target) -> None:
    """Our solvers win only on some cards, so they need to know which it is."""
    require_custom_calls(target)
    if not target.knows_hardware:
        raise RefusedError("the GPU is not known")


def require_workspace(size: int, target: Target) -> None:
    limit = target.options.workspace_limit
    if limit is not None and size > limit:
        raise RefusedError("our solver would exceed workspace_limit")


def _with_falling_spectrum(problem: Factorisation, gpu: Any) -> list[jax.Array]:
    """Fourier transforms mix a diagonal on the host, so that nothing is compiled."""
    import scipy.fft  # It is slow to import, and only tuning needs it.

    rows, columns, bond = problem.rows, problem.columns, problem.bond
    values = np.geomspace(1, 100 * batches.epsilon(problem), bond)
    matrix = np.zeros((rows, columns), problem.dtype)
    np.fill_diagonal(matrix, np.random.default_rng(0).permutation(values))
    transform = scipy.fft.fft if problem.dtype.kind == "c" else scipy.fft.dct
    for _ in range(2):
        matrix = transform(matrix, norm="ortho", workers=-1).conj().T
    return [jax.device_put(np.broadcast_to(matrix, problem.tensors[0].shape), gpu)]
