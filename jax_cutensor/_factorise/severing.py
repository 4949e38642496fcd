"""Makes the vectors' second derivatives NaN along changes that sever equal values.

The first stage leaves out what couples a kept vector to a discarded one of equal value,
and an SVD cannot follow a change that raises its rank. The other vectors need no such
term in their first derivatives, but they do in their second. As in `guards.py`, zeros
are added to the first, whose own derivatives look at the changes.

The matrix is among the constants of each map here. JAX then differentiates the map, and
does not apply it to a path's curvature, which seems to sever even if the path does not.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cutensor._algorithms.solvers.batches import epsilon, times
from jax_cutensor._factorise import linear, rule
from jax_cutensor._factorise.numerics import higher_tolerance
from jax_cutensor._factorise.problems import Eigenproblem, Spectrum
from jax_cutensor._factorise.quotients import Cut


class Setting(NamedTuple):
    """All that was found, how it is cut, and whether the guard is needed."""

    spectrum: Spectrum
    cut: Cut
    is_needed: Array


def guarded(
    problem: Eigenproblem, matrix: Array, setting: Setting, changes: linear.Vectors
) -> list[Any]:
    """The sides' changes. `changes` are the matrix's, and then theirs."""

    def forward(constants: Any, changes: Any) -> linear.Vectors:
        (matrix, setting), (change, *moved) = constants, changes
        zero = 0 if change is None else _of_change(problem, matrix, setting, change)
        return [None if x is None else x + zero for x in moved]

    def backward(constants: Any, cotangents: Any) -> linear.Vectors:
        matrix, setting = constants
        if not (reads := [x.any() for x in cotangents if x is not None]):
            return [None, *cotangents]
        setting = setting._replace(is_needed=setting.is_needed & jnp.stack(reads).any())
        return [_of_gradient(problem, matrix, setting), *cotangents]

    return linear.call(forward, backward, (matrix, setting), changes)


def _severs(problem: Eigenproblem, setting: Setting, change: Array) -> Array:
    spectrum, cut, is_needed = setting
    values, sides = spectrum.first(len(cut.is_kept))
    pushed = problem.apply(change, problem.join(sides))
    components = problem.components(spectrum, pushed)
    is_followed = jnp.pad(cut.on_one_side, ((0, len(components) - len(values)), (0, 0)))
    # Even a term that is followed has a relative error of eps over its gap.
    least = epsilon(values) / higher_tolerance(values) * abs(values).max()
    is_equal = abs(problem.eigenvalues(spectrum)[:, None] - values) <= least
    # Beyond the vectors that were found, only zeros can equal a kept value.
    beyond = times(pushed - problem.combine(spectrum, components), abs(values) <= least)
    lost = jnp.concatenate([times(components, is_equal & ~is_followed), beyond])
    largest = abs(times(lost, cut.is_kept)).max()
    # A change that cancels, as a normalised matrix's scale does, is wholly noise.
    noise = jnp.maximum(higher_tolerance(change) * abs(change).max(), least)
    return is_needed & (largest > noise)


def _of_change(
    problem: Eigenproblem, matrix: Array, setting: Setting, first: Array
) -> Array:
    """A zero, whose derivative is NaN if its own change or the first one severs."""

    def forward(constants: Any, changes: Any) -> linear.Vectors:
        (_, setting, is_severed), (change,) = constants, changes
        if change is None:
            return [None]
        is_severed |= _severs(problem, setting, change)
        return [rule.unknown(0, change[0, 0], is_severed)]

    def backward(constants: Any, cotangents: Any) -> linear.Vectors:
        (matrix, _, is_severed), (cotangent,) = constants, cotangents
        if cotangent is None:
            return [None]
        zero = rule.unknown(0, cotangent, is_severed & (cotangent != 0))
        return [jnp.broadcast_to(zero, matrix.shape)]

    def changes(matrix: Array, change: Array, setting: Setting, first: Array) -> Any:
        constants = matrix, setting, _severs(problem, setting, first)
        (found,) = linear.call(forward, backward, constants, [change])
        return _of_change(problem, matrix, setting, first), found

    return rule.call(
        lambda x, *_: jnp.zeros_like(x[0, 0]), changes, matrix, setting, first
    )


def _of_gradient(problem: Eigenproblem, matrix: Array, setting: Setting) -> Array:
    """Zeros like the matrix, whose derivative is NaN along a change that severs."""

    def either_way(constants: Any, vectors: Any) -> linear.Vectors:
        # In a second reverse pass, the gradient's cotangent is the matrix's change.
        (_, setting), (change,) = constants, vectors
        if change is None:
            return [None]
        return [rule.unknown(0, change, _severs(problem, setting, change))]

    def changes(matrix: Array, change: Array, setting: Setting) -> Any:
        (found,) = linear.call(either_way, either_way, (matrix, setting), [change])
        return _of_gradient(problem, matrix, setting), found

    return rule.call(lambda x, _: jnp.zeros_like(x), changes, matrix, setting)
