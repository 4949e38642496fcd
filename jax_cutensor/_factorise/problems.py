"""The SVD and eigh, each as the eigenproblem of a Hermitian operator.

For the SVD of A, that operator is [[0, A], [A†, 0]]. Each triplet (u, s, v) gives it
the eigenvalues ±s, with the eigenvectors (u, ±v) / √2. So one iteration and one
derivative serve both factorisations.
"""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cutensor._algorithms.solvers.batches import adjoint, times
from jax_cutensor._algorithms.solvers.problem import Routine
from jax_cutensor._factorise import solvers
from jax_cutensor._factorise.numerics import resolution
from jax_cutensor._primitive.multiplying import overlaps, product

_ROOT_HALF = 0.5**0.5


class Spectrum(NamedTuple):
    """Values of descending magnitude, with their vectors as columns.

    Attributes:
      sides: the left and the right singular vectors, or only the eigenvectors.
    """

    values: Array
    sides: tuple[Array, ...]

    def first(self, count: int) -> "Spectrum":
        return Spectrum(self.values[:count], tuple(x[:, :count] for x in self.sides))

    def padded(self, count: int) -> "Spectrum":
        zeros = (0, count - len(self.values))
        sides = tuple(jnp.pad(x, ((0, 0), zeros)) for x in self.sides)
        return Spectrum(jnp.pad(self.values, zeros), sides)


class Eigenproblem(abc.ABC):
    """What differs between the two factorisations."""

    routine: Routine

    @abc.abstractmethod
    def full(self, matrix: Array) -> Spectrum:
        """The whole spectrum, from the fastest solver."""

    @abc.abstractmethod
    def within(self, basis: Array, image: Array) -> Spectrum:
        """The best that the span of `basis` offers, given `adjoint(matrix) @ basis`."""

    @abc.abstractmethod
    def apply(self, matrix: Array, vectors: Array) -> Array:
        """The Hermitian operator, applied to each column."""

    @abc.abstractmethod
    def join(self, sides: tuple[Array, ...]) -> Array:
        """The operator's eigenvectors that have the spectrum's own values."""

    @abc.abstractmethod
    def split(self, matrix: Array, vectors: Array) -> tuple[Array, ...]:
        """The inverse of `join`."""

    @abc.abstractmethod
    def eigenvalues(self, spectrum: Spectrum) -> Array:
        """All of the operator's eigenvalues that `spectrum` reveals."""

    @abc.abstractmethod
    def components(self, spectrum: Spectrum, vectors: Array) -> Array:
        """The components of `vectors` along the eigenvectors of those eigenvalues."""

    @abc.abstractmethod
    def combine(self, spectrum: Spectrum, components: Array) -> Array:
        """The vectors that have these components."""


class _Singular(Eigenproblem):
    routine = "svd"

    def full(self, matrix: Array) -> Spectrum:
        u, s, vh = solvers.svd(matrix)
        return Spectrum(s, (u, adjoint(vh)))

    def within(self, basis: Array, image: Array) -> Spectrum:
        right_basis, triangle = solvers.qr(image)
        values, (right, left) = self.full(triangle)
        return Spectrum(
            values, tuple(map(product, (basis, right_basis), (left, right)))
        )

    def apply(self, matrix: Array, vectors: Array) -> Array:
        left, right = jnp.split(vectors, [len(matrix)])
        return jnp.concatenate([product(matrix, right), overlaps(matrix, left)])

    def join(self, sides: tuple[Array, ...]) -> Array:
        return _ROOT_HALF * jnp.concatenate(sides)

    def split(self, matrix: Array, vectors: Array) -> tuple[Array, ...]:
        return tuple(jnp.split(vectors / _ROOT_HALF, [len(matrix)]))

    def eigenvalues(self, spectrum: Spectrum) -> Array:
        return jnp.concatenate([spectrum.values, -spectrum.values])

    def components(self, spectrum: Spectrum, vectors: Array) -> Array:
        parts = jnp.split(vectors, [len(spectrum.sides[0])])
        left, right = map(overlaps, spectrum.sides, parts)
        return self.join((left + right, left - right))

    def combine(self, spectrum: Spectrum, components: Array) -> Array:
        (u, v), (even, odd) = spectrum.sides, jnp.split(components, 2)
        return self.join((product(u, even + odd), product(v, even - odd)))


class _Hermitian(Eigenproblem):
    routine = "eigh"

    def full(self, matrix: Array) -> Spectrum:
        values, vectors = solvers.eigh(matrix)
        # Of two opposite values the positive one leads, whatever the rounding.
        sizes = abs(values)
        merits = sizes + times(resolution(values, sizes.max()), values > 0)
        order = jnp.lexsort((-sizes, -merits))
        return Spectrum(values[order], (vectors[:, order],))

    def within(self, basis: Array, image: Array) -> Spectrum:
        values, (vectors,) = self.full(overlaps(basis, image))
        return Spectrum(values, (product(basis, vectors),))

    def apply(self, matrix: Array, vectors: Array) -> Array:
        return product(matrix, vectors)

    def join(self, sides: tuple[Array, ...]) -> Array:
        return sides[0]

    def split(self, matrix: Array, vectors: Array) -> tuple[Array, ...]:
        return (vectors,)

    def eigenvalues(self, spectrum: Spectrum) -> Array:
        return spectrum.values

    def components(self, spectrum: Spectrum, vectors: Array) -> Array:
        return overlaps(spectrum.sides[0], vectors)

    def combine(self, spectrum: Spectrum, components: Array) -> Array:
        return product(spectrum.sides[0], components)


SINGULAR: Eigenproblem = _Singular()
HERMITIAN: Eigenproblem = _Hermitian()
