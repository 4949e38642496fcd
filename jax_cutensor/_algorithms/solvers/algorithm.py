"""What all the solvers have in common as algorithms."""

import functools

import jax
import jax.numpy as jnp

from jax_cutensor._algorithms.bench import Bench
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.protocol import Algorithm, require_custom_calls
from jax_cutensor._algorithms.solvers import batches
from jax_cutensor._algorithms.solvers.problem import Factorisation
from jax_cutensor._algorithms.target import Target


class Solver(Algorithm[Factorisation]):
    def measure(self, problem: Factorisation, target: Target, bench: Bench) -> None:
        # A solver's time depends on the spectrum, and those of tensor networks fall.
        sample = functools.partial(_with_falling_spectrum, problem)
        bench.race(self.default_plan(problem, target), make_operands=jax.jit(sample))


def require_known_gpu(target: Target) -> None:
    """Our solvers win only on some cards, so they need to know which it is."""
    require_custom_calls(target)
    if not target.knows_hardware:
        raise RefusedError("the GPU is not known")


def require_workspace(size: int, target: Target) -> None:
    limit = target.options.workspace_limit
    if limit is not None and size > limit:
        raise RefusedError("our solver would exceed workspace_limit")


def _with_falling_spectrum(problem: Factorisation) -> list[jax.Array]:
    rows, columns, bond = problem.rows, problem.columns, problem.bond
    left, right = jnp.split(batches.noise(rows + columns, bond, problem.dtype), [rows])
    values = jnp.geomspace(1, 100 * batches.epsilon(problem), bond, dtype=problem.width)
    right = left if problem.routine == "eigh" else right
    # XLA would spend seconds on tuning a dot.
    matrix = (batches.times(left, values[None])[:, None] * right.conj()[None]).sum(-1)
    return [jnp.broadcast_to(matrix, problem.tensors[0].shape)]
