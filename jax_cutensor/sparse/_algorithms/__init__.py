"""The algorithms for block-sparse problems. A tie goes to the one listed first."""

from typing import Any, TypeAlias

from jax_cutensor._algorithms.protocol import Algorithm
from jax_cutensor.sparse._algorithms import (
    cutensor,
    grouped,
    host,
    indexed,
    kernels,
    sectors,
)

Algorithms: TypeAlias = tuple[Algorithm[Any], ...]

# These read a table, so they need no compiling for a new structure.
BY_TABLE: Algorithms = (*kernels.KERNELS, host.OnHost())

FOR_PAIRS: Algorithms = (
    *BY_TABLE,
    sectors.Sectors(),
    cutensor.BlockSparseCutensor(),
    grouped.Grouped(),
)
FOR_MOVES: Algorithms = (*BY_TABLE, indexed.Indexed())
