"""Rebuilds a factorisation in stages, each of which has a derivative that exists.

The matrix has been factorised already, so no stage changes a number. The stages say
only how the numbers change, and JAX chains their rules to any order.

1. The kept subspaces follow the matrix, and their bases turn no more than they must.
   The values are then a matrix, the *block* `adjoint(u) @ matrix @ v`, which is
   diagonal here but not nearby. Only the gaps across the cut appear in this derivative.
2. For an SVD, `u` and `v` turn against each other, so that the block stays Hermitian.
3. Each side absorbs its power of the block, which is a function of a matrix.
4. The sides turn together, so that the block stays diagonal. Only this divides by the
   gaps among the kept values, and it is a unitary on the bond, which most losses
   ignore.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._algorithms.solvers.batches import adjoint, epsilon, times
from jax_cutensor._factorise import functions, response, rule, severing, turning
from jax_cutensor._factorise.numerics import hermitian_part
from jax_cutensor._factorise.problems import Eigenproblem
from jax_cutensor._factorise.quotients import Cut, Purpose
from jax_cutensor._factorise.response import Known
from jax_cutensor._primitive.multiplying import overlaps, product

_Sides = tuple[Array, ...]

# Under a derivative, a zero is absorbed as this many eps times the largest value.
_LIFT_IN_EPS = 0.25
# The vector of a zero may leave an isometry's span, by a force as small as the lift.
# Any unitary on the bond would drown that in rounding, so the lift is then eps to this
# power.
_LEAVING_LIFT_POWER = 0.75


def factors(
    problem: Eigenproblem,
    matrix: Array,
    known: Known,
    cut: Cut,
    powers: Sequence[float] | None,
    lengths: Sequence[Array],
) -> tuple[Array, _Sides, _Sides, Array]:
    """The values, the vectors, the vectors with their powers, and the kept span.

    Args:
      lengths: the true length of each side's vectors, if the matrix is padded.
    """
    values, sides = known.spectrum.values[: len(cut.is_kept)], lengths or matrix.shape
    lifts, is_singular = _lifts(values, cut, powers, sides)
    is_one_sided = powers is not None and sorted(powers) == [0, 1]
    follows_any_change = is_one_sided & cut.is_whole & ~is_singular
    block, vectors = _follow(problem, matrix, known, cut, ~follows_any_change)
    span, block = vectors[0], block + jnp.diag(lifts.astype(block.dtype))
    if len(vectors) == 2 and len(block) < min(matrix.shape):
        # A cut through the zeros has a derivative only along changes that keep them.
        may_turn = cut.on_one_side & ~cut.are_zeros
        block, vectors = turning.plainly(block, vectors, may_turn)
    elif len(vectors) == 2:
        if lengths or max(matrix.shape) > len(block):
            # A padded matrix may truly be square, with nothing beyond the span.
            thin = cut._replace(is_whole=cut.is_whole & (sides[0] != sides[1]))
            block, vectors = turning.leave_span(matrix, block, vectors, thin)
        purpose = Purpose.FACTORS if is_one_sided else Purpose.SINGULAR_VECTORS
        block, vectors = turning.oppositely(block, vectors, cut, purpose)
    if not powers:
        purpose = Purpose.SINGULAR_VECTORS if vectors[1:] else Purpose.EIGENVECTORS
        block, vectors = turning.together(block, vectors, cut, purpose)
        return jnp.diagonal(block).real, vectors, vectors, span

    # A side that absorbs the whole block also takes what the last stage left of its
    # skew part, so that nothing need be divided by a zero value.
    blocks = (block, adjoint(block)) if is_one_sided else [hermitian_part(block)] * 2
    raised = functools.cache(lambda p: functions.matrix_power(blocks[0], p))
    absorbed = [
        x if p == 0 else product(x, own if p == 1 else raised(p))
        for x, own, p in zip(vectors, blocks, powers, strict=True)
    ]
    absorbed[0] *= 1 + rule.unknown(2, block[0, 0], is_singular)
    block, turned = turning.together(block, (*vectors, *absorbed), cut, Purpose.FACTORS)
    return jnp.diagonal(block).real - lifts, turned[:2], turned[2:], span


def _lifts(
    values: Array, cut: Cut, powers: Sequence[float] | None, lengths: Sequence[Any]
) -> tuple[Array, Array]:
    """What is added to zeros before they are absorbed, and whether that hides a pole.

    The factors multiply to the matrix if their powers sum to 1. But a product of
    columns of zeros could not follow a change that raises the rank. A rate of one over
    the lift can, though its own derivative would be only rounding error.
    """
    if not powers or min(powers) < 0 or not math.isclose(sum(powers), 1):
        return jnp.zeros_like(values), jnp.array(False)
    eps, is_lifted = epsilon(values), cut.is_zero & cut.is_kept & cut.is_whole
    is_leaving = (
        min(powers) == 0 and lengths[powers.index(0)] > lengths[powers.index(1)]
    )
    least = (
        jnp.where(is_leaving, eps**_LEAVING_LIFT_POWER, _LIFT_IN_EPS * eps) * values[0]
    )
    least = jnp.where(least > 0, least, jnp.finfo(values.dtype).tiny ** 0.5)
    has_pole = jnp.logical_or(min(powers) > 0, lengths[0] != lengths[1])
    return times(jnp.maximum(least - values, 0), is_lifted), has_pole & is_lifted.any()


def _follow(
    problem: Eigenproblem, matrix: Array, known: Known, cut: Cut, is_guarded: Array
) -> tuple[Array, _Sides]:
    """The first stage, which gives the block and the vectors.

    Args:
      is_guarded: whether `severing.py` looks at the changes.
    """

    def function(matrix: Array, known: Known, cut: Cut, _: Array) -> Any:
        values, sides = known.spectrum.first(len(cut.is_kept))
        return jnp.diag(values.astype(matrix.dtype)), sides

    def changes(
        matrix: Array, change: Array, known: Known, cut: Cut, is_guarded: Array
    ) -> Any:
        block, sides = results = _follow(problem, matrix, known, cut, is_guarded)
        pushed, moved = _perturb(problem, matrix, change, block, sides, known, cut)
        setting = severing.Setting(known.spectrum, cut, is_guarded)
        return results, (
            pushed,
            severing.guarded(problem, matrix, setting, [change, *moved]),
        )

    found: tuple[Array, _Sides] = rule.call(
        function, changes, matrix, known, cut, is_guarded
    )
    return found


def _perturb(
    problem: Eigenproblem,
    matrix: Array,
    change: Array,
    block: Array,
    sides: _Sides,
    known: Known,
    cut: Cut,
) -> tuple[Array, _Sides]:
    """First-order perturbation theory for a subspace.

    The equation mentions only the matrix, the block and its vectors. JAX gets the
    higher orders by differentiating it, so the other vectors in `known` need no
    derivatives.
    """
    together, sizes = cut.on_one_side, abs(known.spectrum.values[: len(block)])
    unit = jnp.where(cut.is_zero, jnp.where(sizes[0] > 0, sizes[0], 1), sizes)

    def by_side(function: Any, x: Array, *others: Sequence[Array]) -> Array:
        return problem.join(tuple(map(function, problem.split(matrix, x), *others)))

    def inside(x: Array) -> Array:
        return by_side(
            lambda x, v: product(v, times(overlaps(v, x), together)), x, sides
        )

    def equation(x: Array) -> Array:
        # Acting as a constant within the subspace makes the equation invertible. One
        # as large as the column's value adds no rounding error to the rest of it.
        idle = inside(x)
        image = by_side(product, x - idle, (block, adjoint(block)))
        image -= problem.apply(matrix, x - idle)
        return image - inside(image) + times(idle, unit)

    def solve(_: Any, sources: Array) -> Array:
        solution = response.solve(problem, matrix, known, together, sources)
        return solution + times(inside(sources), 1 / unit)

    def solve_transposed(_: Any, sources: Array) -> Array:
        return solve(None, sources.conj()).conj()

    pushed = problem.apply(change, problem.join(sides))
    sources = pushed - inside(pushed)
    turn = lax.custom_linear_solve(equation, sources, solve, solve_transposed)
    block_change = overlaps(sides[0], problem.split(matrix, pushed)[0])
    return times(block_change, together), problem.split(matrix, turn)
