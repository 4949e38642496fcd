"""A *batch* is some sectors that one call of a solver factorises."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import jax

from jax_cutensor._dtypes import DType
from jax_cutensor._factorise.leading import Powers
from jax_cutensor.sparse._symmetries.charges import Charge
from jax_cutensor.sparse._symmetries.fusion import Spot


class Task(NamedTuple):
    """What is done to each sector. Its matrix has the `dtype`."""

    routine: Literal["svd", "qr", "eigh", "funm"]
    dtype: DType
    powers: Powers = None
    function: Callable[..., Any] | None = None


class Sector(NamedTuple):
    """`rank` is how many values to find by iteration, or 0 to find them all."""

    number: int
    charge: Charge
    height: int
    width: int
    rank: int = 0

    @property
    def size(self) -> int:
        return min(self.height, self.width)

    @property
    def found(self) -> int:
        return self.rank or self.size


class Results(NamedTuple):
    """Two flat arrays. A sector's values descend in magnitude, until they are trimmed.

    After the values that an iteration has found comes the norm of all the others.
    """

    values: jax.Array
    factors: jax.Array


class Layout(NamedTuple):
    """Where each of a batch's sectors lies in the solver's operand and in its results.

    Attributes:
      length: that of the operand.
      values: the start of each sector's.
      left, right: the factors. The bond runs across the first, and down the second.
    """

    length: int
    matrices: tuple[Spot, ...]
    values: tuple[int, ...]
    left: tuple[Spot, ...]
    right: tuple[Spot, ...]


class Batch(Protocol):
    @property
    def sectors(self) -> tuple[Sector, ...]: ...
    @property
    def layout(self) -> Layout: ...

    def solve(self, matrices: jax.Array, kept: Any) -> Results:
        """Only derivatives depend on `kept`, a count for each sector of the tensor."""

    def trimmed(self, results: Results, kept: Any, extents: Any) -> Results:
        """Zeroes what is not kept, and orders eigenvalues up to the bond's extents."""
