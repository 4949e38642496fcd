"""The ways to run a pair. Each module says what it can serve, and emits it."""

from typing import ClassVar, Protocol

import jax

from jax_cutensor._pair import Pair


class RefusedError(ValueError):
    """A route cannot serve a pair."""


class Plan(Protocol):
    """One route's way of running one canonical pair."""

    route: ClassVar[str]

    def arithmetic(self, pair: Pair) -> str:
        """The type in which products are taken, in words."""

    def workspace(self, pair: Pair) -> int:
        """The bytes that it needs beside the operands and the result."""

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        """Traces the contraction. Errors at run time will call it `name`."""
