"""A scalar function of a Hermitian matrix, with derivatives that hold at multiplets.

In the eigenvectors' basis, a change of the matrix is multiplied entry by entry by the
*divided differences* (f(x) - f(y)) / (x - y), which are f'(x) where x is y.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor import _dtypes
from jax_cutensor._algorithms.solvers.batches import adjoint, epsilon, times
from jax_cutensor._factorise import linear, rule, turning
from jax_cutensor._factorise.linear import Vectors
from jax_cutensor._factorise.numerics import hermitian_part, reciprocal
from jax_cutensor._primitive.multiplying import overlaps, product

# It takes a vector of values and any parameters, and acts on each value by itself.
Function: TypeAlias = Callable[..., Array]

# The error of a function's value is taken to be up to this many eps.
_NOISE_IN_EPS = 4


class Eigenbasis(NamedTuple):
    """Eigenvalues and eigenvectors. A function counts as zero where not `is_used`."""

    values: Array
    vectors: Array
    is_used: Array


def power(values: Array, exponent: float) -> Array:
    """The powers of values that are not negative. Zero's are 0, but for the 0th."""
    if exponent == 0:
        return jnp.ones_like(values)
    return jnp.where(values == 0, 0, jnp.where(values == 0, 1, values) ** exponent)


def matrix_power(block: Array, exponent: float) -> Array:
    """The power of a matrix that is diagonal, although its changes are not."""
    values = jnp.diagonal(block).real
    identity = jnp.eye(len(block), dtype=block.dtype)
    basis = Eigenbasis(values, identity, values != 0)
    return apply(lambda x: x**exponent, block, (), basis)


def apply(
    function: Function, matrix: Array, parameters: Sequence[Array], basis: Eigenbasis
) -> Array:
    """`function` of a matrix whose `basis` is known. It may capture no tracer."""

    def value(operand: Any, basis: Eigenbasis) -> Array:
        results = _masked(function, operand[1], basis)(basis.values)
        return _rebuilt(basis.vectors, results)

    def changes(operand: Any, change: Any, basis: Eigenbasis) -> Any:
        push, pull = (
            functools.partial(_derivative, x, function) for x in (_push, _pull)
        )
        (result,) = linear.call(push, pull, (operand, basis), [change[0], *change[1]])
        return apply(function, operand[0], operand[1], basis), result

    return rule.call(value, changes, (matrix, tuple(parameters)), basis)


def _derivative(
    mode: Callable[..., Vectors], function: Function, constants: Any, vectors: Vectors
) -> Vectors:
    """A first derivative, whose own derivatives alone pay for the second order."""

    def by(model: Callable[..., Array]) -> Callable[..., Vectors]:
        def run(operands: Any, basis: Eigenbasis) -> Vectors:
            return mode(lambda x: model(function, x, basis), *operands)

        return run

    operand, basis = constants
    higher = rule.by_differentiating(by(_to_second_order))
    return rule.call(by(_to_first_order), higher, (operand, list(vectors)), basis)


def _push(model: Callable[[Any], Array], operand: Any, changes: Vectors) -> Vectors:
    change = changes[0], tuple(changes[1:])
    return [rule.by_differentiating(model)(operand, change)[1]]


def _pull(model: Callable[[Any], Array], operand: Any, cotangents: Vectors) -> Vectors:
    found = jax.tree.leaves(jax.vjp(model, operand)[1](*cotangents))
    return [None if x.dtype == jax.dtypes.float0 else x for x in found]


def _masked(
    function: Function, parameters: Sequence[Array], basis: Eigenbasis
) -> Callable[[Array], Array]:
    """The function, which never sees a value that is not used."""
    stand_in = jnp.where(basis.is_used[:1], basis.values[:1], 1)

    def masked(values: Array) -> Array:
        results = function(jnp.where(basis.is_used, values, stand_in), *parameters)
        return jnp.where(basis.is_used, results, 0)

    return masked


def _rebuilt(vectors: Array, middle: Array) -> Array:
    """`vectors @ middle @ adjoint(vectors)`, where a vector stands for a diagonal."""
    dtype = _dtypes.at_width(vectors.dtype, vectors.dtype, middle.dtype)
    vectors, middle = vectors.astype(dtype), middle.astype(dtype)
    weighted = vectors * middle if middle.ndim == 1 else product(vectors, middle)
    return product(weighted, adjoint(vectors))


class _Jet(NamedTuple):
    """Some values, with a function and its first two derivatives at each."""

    values: Array
    results: Array
    slopes: Array
    curvatures: Array

    @classmethod
    def of(cls, function: Callable[[Array], Array], values: Array) -> "_Jet":
        def with_slopes(x: Array) -> Any:
            return jax.jvp(function, (x,), (jnp.ones_like(x),))

        first, second = jax.jvp(with_slopes, (values,), (jnp.ones_like(values),))
        return cls(values, first[0], first[1], second[1])

    def local_differences(self) -> Array:
        """The divided differences from derivatives alone, to the gap's fourth power."""
        gaps = _differences(self.values)
        bends = jnp.where(gaps == 0, 0, times(_differences(self.curvatures), gaps))
        return _sums(self.slopes) / 2 - bends / 12

    def noise(self) -> Array:
        """A table of the rounding errors in the differences of the results."""
        slopes, eps = abs(self.slopes), epsilon(self.values)
        shown = _sums(abs(self.results) + abs(self.values) * slopes)
        # A function such as exp(x) - 1 has errors that its results do not show.
        bends = abs(self.curvatures)
        turns = abs(_differences(self.slopes)) + _sums(bends) * abs(
            _differences(self.values)
        )
        reach = jnp.minimum(slopes * reciprocal(bends, bends > 0), 1)
        hidden = abs(self.results).max() + _sums(slopes * reach)
        hidden = jnp.where(turns < eps**0.25 * _sums(slopes), hidden, 0)
        return _NOISE_IN_EPS * eps * (shown + hidden)

    def are_close(self) -> Array:
        """For which pairs the derivatives say all that the results' differences could.

        The function sets the scale here: exp needs absolute gaps, and log relative
        ones.
        """
        gaps, rises = _differences(self.values), _differences(self.slopes)
        misfits = jnp.maximum(
            abs(_differences(self.results) - times(self.local_differences(), gaps)),
            abs(times(rises - times(_sums(self.curvatures), gaps / 2), gaps)),
        )
        return (gaps == 0) | (misfits <= self.noise())

    def may_turn(self) -> Array:
        """Which pairs are far enough apart to divide by their gap twice."""
        bends = _sums(abs(self.curvatures)) * _differences(self.values) ** 2
        is_accurate: Array = epsilon(bends) ** 0.5 * bends > self.noise()
        return ~self.are_close() | is_accurate


def _sums(x: Array) -> Array:
    return x + x[:, None]


def _differences(x: Array) -> Array:
    return x - x[:, None]


def _departure(matrix: Array, basis: Eigenbasis) -> Array:
    """Zeros, whose change is that of the matrix in its eigenvectors' basis."""
    change = hermitian_part(matrix - lax.stop_gradient(matrix))
    return overlaps(basis.vectors, product(change, basis.vectors))


def _weighted(table: Array, matrix: Array) -> Array:
    dtype = _dtypes.at_width(matrix.dtype, matrix.dtype, table.dtype)
    return table.astype(dtype) * matrix.astype(dtype)


def _to_first_order(function: Function, operand: Any, basis: Eigenbasis) -> Array:
    matrix, parameters = operand
    jet = _Jet.of(_masked(function, lax.stop_gradient(parameters), basis), basis.values)
    is_close = jet.are_close()
    quotients = times(
        _differences(jet.results), reciprocal(_differences(jet.values), ~is_close)
    )
    table = jnp.where(is_close, jet.local_differences(), quotients)
    middle = _weighted(table, _departure(matrix, basis))
    results = _masked(function, parameters, basis)(basis.values)
    return _rebuilt(basis.vectors, middle + jnp.diag(results.astype(middle.dtype)))


def _to_second_order(function: Function, operand: Any, basis: Eigenbasis) -> Array:
    """The eigenvectors follow the matrix, except that those of close values do not mix.

    What that leaves off the diagonal enters by Taylor's series. So every order is right
    if no values are close. Otherwise the third is NaN, as the series stops before it.
    """
    matrix, parameters = operand
    fixed = _masked(function, lax.stop_gradient(parameters), basis)
    is_close = ~_Jet.of(fixed, basis.values).may_turn()
    block = jnp.diag(basis.values.astype(matrix.dtype)) + _departure(matrix, basis)
    block, (vectors,) = turning.plainly(block, (basis.vectors,), ~is_close)

    jet = _Jet.of(_masked(function, parameters, basis), jnp.diagonal(block).real)
    is_left = (
        is_close
        & ~jnp.eye(len(block), dtype=bool)
        & basis.is_used
        & basis.is_used[:, None]
    )
    rest = jnp.where(is_left, block, 0)
    bent = _weighted(jet.curvatures, rest)
    middle = _weighted(jnp.where(is_left, jet.local_differences(), 0), rest)
    middle += _weighted(_sums(jet.curvatures) / 6, product(rest, rest))
    middle += product(bent, rest.astype(bent.dtype)) / 6
    middle += rule.unknown(3, rest, is_left).astype(middle.dtype)
    return _rebuilt(vectors, middle + jnp.diag(jet.results.astype(middle.dtype)))
