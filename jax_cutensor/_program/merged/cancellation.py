"""Tells whether a density matrix gives an observable as exactly as its own pairs do.

The matrix is rounded in proportion to the states' norms. An operator that makes a state
far smaller, as a projector can, leaves little but that rounding. Applied to the state,
it would have cancelled first, and left only a small sum to round.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import ValueOf
from jax_cutensor._program.merged.distortion import discs
from jax_cutensor._program.merged.links import Link
from jax_cutensor._program.merged.small_products import stacks
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.opaque import holds

# The overlaps of a column with the others may add up to this share of its own square.
_MOST_OVERLAP = 15 / 16
# An operator further from 1 than this could bring into range an observable whose
# density matrix overflows or underflows.
_MOST_SCALE = 256


def act_apart(links: Sequence[Link], modes: Modes) -> bool:
    """Whether no operator acts on what another gives, so that each is judged alone."""
    uses = collections.Counter(m for x in links for m in modes.finest(x.operator.modes))
    return all(uses[m] == 1 for link in links for m in "".join(link.kinds(modes)[1:]))


def known_matrices(
    links: Sequence[Link], graph: Graph, modes: Modes
) -> list[np.ndarray] | None:
    """Each operator as a stack of matrices, if all are constants."""
    if any(graph.constant(x) is None for link in links for x in link.needs):
        return None
    return [link.matrices(link.array(graph.constant), modes) for link in links]


def are_unitary(matrices: Sequence[np.ndarray]) -> bool:
    """Nothing can cancel in a product of these, even if they act in turn."""
    squares = (x.conj().mT @ x for x in matrices)
    return all(np.allclose(x, np.eye(x.shape[-1]), atol=1e-3) for x in squares)


def cannot_cancel(links: Sequence[Link], value_of: ValueOf, modes: Modes) -> jax.Array:
    """Whether every operator has a moderate size, and nearly orthogonal columns.

    Unitary and diagonal operators have such columns. The answer depends on no state.
    """
    matrices = (x.matrices(jnp.asarray(x.array(value_of)), modes) for x in links)
    return holds(_are_all_safe, *matrices)


def _are_all_safe(*operators: jax.Array) -> Any:
    answers = (are_safe(x.reshape(-1, *x.shape[2:])) for x in stacks(operators))
    return functools.reduce(jnp.logical_and, answers)


def are_safe(stack: Any) -> Any:
    """Gershgorin's discs bound how far a sum of the columns can cancel."""
    squares, overlaps = discs(stack)
    are_apart = overlaps <= _MOST_OVERLAP * squares
    peaks = abs(stack).max((1, 2))
    are_moderate = (peaks == 0) | ((peaks > 1 / _MOST_SCALE) & (peaks < _MOST_SCALE))
    return are_apart.all() & are_moderate.all()
