"""The SVD from matrix products, by way of the polar decomposition A = P H.

A GPU multiplies matrices far faster than it factorises them. An odd polynomial of A,
such as a X - b X X† X, changes only its singular values. So repeating one that draws
them all to 1 gives the isometry P. The eigenvectors of H = P† A are then V, and U is P
V.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor import _cost
from jax_cutensor._algorithms.protocol import Estimate, Prospect
from jax_cutensor._algorithms.solvers import algorithm, batches, batching, cublas
from jax_cutensor._algorithms.solvers.batches import adjoint, norms, times
from jax_cutensor._algorithms.solvers.problem import Factorisation, Factors
from jax_cutensor._algorithms.target import Target

# A step multiplies the values by a factor, and maps x to (3 x - x³) / 2. A greater
# factor would send the largest values too near zero, where they would lose their
# digits.
_GREATEST_FACTOR = 1.62
# The steps allow for a least value this many times smaller than noise makes likely.
_BAD_LUCK = 30
# XLA makes one CUDA graph of so many steps. Any value that they all missed gets as many
# again, at most this often.
_STEPS_AT_ONCE, _MOST_REPEATS = 8, 8
# The small kernels around the products take this long, with one wait for the host.
_SETTING_UP_MS = 0.15


def _image(factor: float, x: float) -> float:
    return 1.5 * factor * x - 0.5 * (factor * x) ** 3


# Steps with the greatest factor multiply a small value by the first of these, and leave
# all others above the second.
_GROWTH, _TROUGH = 1.5 * _GREATEST_FACTOR, _image(_GREATEST_FACTOR, 1)


def _last_factors(eps: float) -> list[float]:
    """The factors of the steps that draw all values from the trough to 1."""
    factors, least = [], _TROUGH
    while least < 1 - eps:
        # With this factor, the two ends of the interval go to the same point.
        factors.append(math.sqrt(3 / (1 + least + least**2)))
        least = _image(factors[-1], least)
    return factors


def _rounds(rows: int, columns: int, eps: float) -> int:
    """How many times the steps of a graph must run, for noise to reach the trough."""
    least = eps / (_BAD_LUCK * columns * rows**0.5)
    return math.ceil(math.log(_TROUGH / least, _GROWTH) / _STEPS_AT_ONCE)


def _steps(x: Array, factors: list[float]) -> Array:
    for factor in factors:
        x = cublas.combination(-0.5 * factor**3, x, cublas.overlaps(x, x), 1.5 * factor)
    return x


def _drawn_to_one(x: Array, rounds: int) -> Array:
    rising = [_GREATEST_FACTOR] * _STEPS_AT_ONCE
    x = lax.fori_loop(0, rounds, lambda _, x: _steps(x, rising), x)
    return _steps(x, _last_factors(batches.epsilon(x)))


class _Attempt(NamedTuple):
    isometry: Array
    is_short: Array
    repeats: Array


def _with_full_rank(matrices: Array) -> Array:
    """A zero value would stay zero, so the matrices get noise as small as rounding."""
    (rows, columns), sizes = matrices.shape[-2:], norms(matrices)
    typical = jnp.where(sizes > 0, sizes, 1) / math.sqrt(rows * columns)
    noise = batches.noise(rows, columns, matrices.dtype)
    level = batches.NOISE_IN_EPS * batches.epsilon(matrices)
    return matrices + times(noise, level * typical)


def _polar_factor(matrices: Array) -> Array:
    """P, for matrices of full rank that are not wide."""
    (rows, columns), eps = matrices.shape[-2:], batches.epsilon(matrices)
    x = times(matrices, 1 / norms(matrices))

    def checked(x: Array, repeats: Array) -> _Attempt:
        defects = norms(cublas.overlaps(x, x) - batches.identity_for(x))
        return _Attempt(x, defects > 4 * rows * eps, repeats)

    def again(last: _Attempt) -> _Attempt:
        # A matrix's bits must not depend on how long the others of its batch take.
        x = jnp.where(last.is_short, _drawn_to_one(last.isometry, 1), last.isometry)
        return checked(x, last.repeats + 1)

    first = checked(_drawn_to_one(x, _rounds(rows, columns, eps)), jnp.int32(0))
    return lax.while_loop(
        lambda last: last.is_short.any() & (last.repeats < _MOST_REPEATS), again, first
    ).isometry


def svd(matrices: Array, way: batching.Batching) -> Factors:
    if matrices.shape[-2] < matrices.shape[-1]:
        u, s, vh = svd(adjoint(matrices), way)
        return adjoint(vh), s, adjoint(u)
    matrices, scales = batches.normalised(matrices)
    matrices = _with_full_rank(matrices)
    isometry = _polar_factor(matrices)
    square = cublas.overlaps(isometry, matrices)
    w, v = batching.eigh((square + adjoint(square)) / 2, way)
    # Rounding may leave a value that is zero a little below that.
    u = times(cublas.product(isometry, v), jnp.where(w < 0, -1, 1)[..., None, :])
    u, s, vh = batches.descending(u, abs(w), v)
    return batches.tainted(u, scales), s * scales[..., 0], batches.tainted(vh, scales)


@dataclasses.dataclass(frozen=True)
class Plan:
    eigh: batching.Batching

    def __str__(self) -> str:
        return "products"

    def arithmetic(self, problem: Factorisation) -> str:
        return problem.width.name

    def workspace(self, problem: Factorisation) -> int:
        return 2 * problem.bytes

    def emit(self, problem: Factorisation, matrices: Array, name: str) -> Factors:
        factors = svd(matrices, self.eigh)
        return factors if problem.has_vectors else factors[1:2]


class Polar(algorithm.Solver):
    name = "the SVD by products"
    route = "xla"
    plan_type = Plan

    def prospect(self, problem: Factorisation, target: Target) -> Prospect | None:
        if problem.routine != "svd":
            return None
        algorithm.require_known_gpu(target)
        algorithm.require_workspace(2 * problem.bytes, target)
        cublas.require(target)
        return Prospect()

    def estimate(self, problem: Factorisation, target: Target) -> Estimate:
        eps = batches.epsilon(problem)
        steps = _STEPS_AT_ONCE * _rounds(problem.side, problem.bond, eps)
        products = 2 * (steps + len(_last_factors(eps))) + 3
        ms = _SETTING_UP_MS + _eigh(problem, target)[1]
        ms += products * _cost.product_ms(problem, target.hardware)
        return Estimate(ms, f"products should take {ms:.2g} ms")

    def default_plan(self, problem: Factorisation, target: Target) -> Plan:
        return Plan(_eigh(problem, target)[0])


def _eigh(problem: Factorisation, target: Target) -> tuple[batching.Batching, float]:
    bond = problem.bond
    square = Factorisation("eigh", problem.count, bond, bond, problem.dtype)
    return batching.best(square, target.hardware)
