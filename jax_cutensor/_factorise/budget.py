"""Says when iterating on a subspace is cheaper than the full factorisation.

Every cost is a share of the time of the full factorisation.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor import _cost
from jax_cutensor._algorithms.solvers.problem import Factorisation, Routine
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import current_options
from jax_cutensor._primitive import solving

# The subspace holds the wanted vectors and as many again, but at least this many more.
_LEAST_SPARE_VECTORS = 16
# A matrix is factorised in full if its shorter side is below either of these.
_LEAST_SIDE = 128
_LEAST_SIDE_IN_WIDTHS = 3

# The first rounds say little about the rate of convergence, so this many may be run
# without asking, or as many as cost this much.
_TRIAL_ROUNDS, _TRIAL = 2, 0.025
# Until this much is spent, giving up is cheap. The forecast must then be a clear gain.
_CHEAP_TO_LOSE = 0.1
_CLEAR_GAIN = 0.45
# Afterwards any gain will do. That also bounds the number of rounds.
_ANY_GAIN = 0.85
# A spectrum that falls well takes about this many rounds and steps.
_USUAL_ROUNDS, _USUAL_STEPS = 4, 7


# On a CPU, in units of what the full SVD takes for each column of its matrix, a round
# takes this much, and this much for each vector. A step takes the last for each vector.
_CPU_ROUND, _CPU_ROUND_PER_VECTOR, _CPU_STEP_PER_VECTOR = 2.0, 1 / 6, 1 / 7
_CPU_SPEEDS = {"svd": 1.0, "eigh": 2.5}
# On a GPU, a round takes this long for its many small kernels.
_ROUND_MS = 0.1
# The first forecasts are too gloomy by about this factor, which matters where the full
# factorisation is quick.
_GPU_OPTIMISM = 0.65


def width(shape: tuple[int, ...], rank: int) -> int:
    """The number of vectors that are followed in order to find `rank` of them."""
    return min(rank + max(rank, _LEAST_SPARE_VECTORS), *shape)


def may_iterate(shape: tuple[int, ...], rank: int) -> bool:
    """Whether the iteration is compiled at all."""
    return min(shape) >= max(_LEAST_SIDE, _LEAST_SIDE_IN_WIDTHS * width(shape, rank))


class Prices(NamedTuple):
    """The costs of the iteration's parts.

    A round orthogonalises the subspace. A step multiplies it by the matrix and by its
    adjoint. The ending factorises the matrix within the subspace.
    """

    round: Array
    step: Array
    ending: Array

    def of(self, rounds: Array | float, steps: Array | float) -> Array:
        return rounds * self.round + steps * self.step

    def are_worth_a_try(self) -> Array:
        return self.ending + self.of(_USUAL_ROUNDS, _USUAL_STEPS) <= _CLEAR_GAIN


def prices(matrix: Array, rank: int, routine: Routine) -> Prices:
    """The costs of iterating on this matrix."""
    vectors = width(matrix.shape, rank)
    whole = Factorisation(routine, 1, len(matrix), matrix.shape[1], matrix.dtype)

    def as_arrays(costs: tuple[float, ...]) -> Prices:
        return Prices(*(jnp.asarray(x, matrix.real.dtype) for x in costs))

    chosen: Prices = lax.platform_dependent(
        cpu=lambda: as_arrays(_on_a_cpu(whole, vectors)),
        default=lambda: as_arrays(_on_a_gpu(whole, vectors)),
    )
    return chosen


def _on_a_cpu(whole: Factorisation, vectors: int) -> tuple[float, ...]:
    a_round = _CPU_ROUND + vectors * _CPU_ROUND_PER_VECTOR
    costs = a_round, vectors * _CPU_STEP_PER_VECTOR, 0
    return tuple(_CPU_SPEEDS[whole.routine] * x / whole.bond for x in costs)


def _on_a_gpu(whole: Factorisation, vectors: int) -> tuple[float, ...]:
    found = Target.on(jax.devices(), current_options())
    target = dataclasses.replace(found, gpu=None, knows_hardware=True)
    basis = dataclasses.replace(whole, routine="qr", columns=vectors)
    within = dataclasses.replace(whole, rows=vectors, columns=vectors)
    qr_ms, within_ms, whole_ms = (
        solving.estimate_ms(x, target) for x in (basis, within, whole)
    )
    step_ms = _cost.TRIP_MS + 2 * _cost.product_ms(whole, target.hardware, vectors)
    costs = _ROUND_MS + qr_ms, step_ms, qr_ms + within_ms
    return tuple(_GPU_OPTIMISM * ms / whole_ms for ms in costs)


def allows(rounds: Array, spent: Array, remaining: Array) -> Array:
    """Whether to go on, given the forecast of what remains. A NaN forecast says no."""
    limit = jnp.where(spent < _CHEAP_TO_LOSE, _CLEAR_GAIN, _ANY_GAIN)
    return (rounds < _TRIAL_ROUNDS) | (spent < _TRIAL) | (spent + remaining <= limit)
