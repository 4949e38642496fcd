"""The QR from Cholesky factors: if X† X = R† R, then X R⁻¹ is an isometry.

Rounding in X† X hides the values of X below √eps. So while X is far from an isometry, a
small shift of the diagonal keeps that matrix positive. Each pass then divides the
condition number by about 1 / √eps, and a last one without the shift ends the work.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor import _cost
from jax_cutensor._algorithms.protocol import Estimate, Prospect
from jax_cutensor._algorithms.solvers import algorithm, batches, cublas
from jax_cutensor._algorithms.solvers.batches import norms, times
from jax_cutensor._algorithms.solvers.problem import Factorisation, Factors
from jax_cutensor._algorithms.target import Target

# The shift begins as so many eps times the norm of X† X, and grows if that is too
# little.
_SHIFT_IN_EPS, _SHIFT_GROWTH = 2, 16
# Within this distance of the identity, X† X is so well conditioned that one pass will
# do.
_NEAR_IDENTITY = 0.8
_MOST_PASSES = 24

# A pass waits this long for its launches and the host, and this long for each column.
_PASS_MS, _COLUMN_MS = 0.06, 0.00055
# Its arithmetic takes as long as this many products.
_PRODUCTS_IN_A_PASS = 3.5
# A numerically singular matrix takes about so many, by the bytes of its real type.
_PASSES = {4: 5, 8: 3.3}


class _State(NamedTuple):
    x: Array
    gram: Array
    shift: Array
    passes: Array

    @property
    def is_far(self) -> Array:
        return norms(self.gram - batches.identity_for(self.gram)) > _NEAR_IDENTITY


def _divided(x: Array, lower: Array) -> Array:
    """X R⁻¹, where R is the adjoint of `lower`."""
    return lax.linalg.triangular_solve(
        lower, x, lower=True, transpose_a=True, conjugate_a=True
    )


def _shifted_pass(last: _State) -> _State:
    identity = batches.identity_for(last.gram)
    shifted = last.gram + times(identity, last.shift * norms(last.gram))
    lower = lax.linalg.cholesky(shifted, symmetrize_input=False)
    has_failed = jnp.isnan(lower[..., :1, :1])
    # A matrix's bits must not depend on how long the others of its batch take.
    x = _divided(last.x, jnp.where(last.is_far & ~has_failed, lower, identity))
    shift = jnp.where(has_failed, _SHIFT_GROWTH * last.shift, last.shift)
    return _State(x, cublas.overlaps(x, x), shift, last.passes + 1)


def _with_full_rank(x: Array) -> Array:
    """Unit columns that span what those of `x` do, and more if those are dependent."""
    x, used = batches.with_noisy_columns(x)
    x = jnp.where(
        jnp.arange(x.shape[-1]) < used,
        x,
        jnp.eye(x.shape[-2], x.shape[-1], dtype=x.dtype),
    )
    return times(x, 1 / norms(x, -2))


def qr(matrices: Array) -> Factors:
    matrices, scales = batches.normalised(matrices, -2)
    x = _with_full_rank(matrices[..., : min(matrices.shape[-2:])])
    shift = jnp.full_like(norms(x), _SHIFT_IN_EPS * batches.epsilon(x))
    last = lax.while_loop(
        lambda last: last.is_far.any() & (last.passes < _MOST_PASSES),
        _shifted_pass,
        _State(x, cublas.overlaps(x, x), shift, jnp.int32(0)),
    )
    q = _divided(last.x, lax.linalg.cholesky(last.gram, symmetrize_input=False))
    r = jnp.triu(cublas.overlaps(q, matrices))
    is_diagonal = jnp.eye(r.shape[-2], r.shape[-1], dtype=bool)
    r = jnp.where(is_diagonal, abs(r).astype(r.dtype), r)
    return batches.tainted(q, scales), times(r, scales)


@dataclasses.dataclass(frozen=True)
class Plan:
    def __str__(self) -> str:
        return "Cholesky"

    def arithmetic(self, problem: Factorisation) -> str:
        return problem.width.name

    def workspace(self, problem: Factorisation) -> int:
        return 2 * problem.bytes

    def emit(self, problem: Factorisation, matrices: Array, name: str) -> Factors:
        return qr(matrices)


class Cholesky(algorithm.Solver):
    name = "the QR by Cholesky factors"
    route = "xla"
    plan_type = Plan

    def prospect(self, problem: Factorisation, target: Target) -> Prospect | None:
        if problem.routine != "qr":
            return None
        algorithm.require_known_gpu(target)
        algorithm.require_workspace(Plan().workspace(problem), target)
        cublas.require(target)
        return Prospect()

    def estimate(self, problem: Factorisation, target: Target) -> Estimate:
        """It is for a numerically singular matrix, which takes the most passes."""
        leading = dataclasses.replace(problem, columns=problem.bond)
        # cuSOLVER is slower at a batch, and at complex numbers.
        slowness = (1 + (problem.count > 1)) * (1.5 if problem.dtype.kind == "c" else 1)
        ms = _PASS_MS + slowness * _COLUMN_MS * problem.bond
        ms += _PRODUCTS_IN_A_PASS * _cost.product_ms(leading, target.hardware)
        ms *= _PASSES[problem.width.itemsize]
        return Estimate(ms, f"Cholesky factors should take {ms:.2g} ms")

    def default_plan(self, problem: Factorisation, target: Target) -> Plan:
        return Plan()
