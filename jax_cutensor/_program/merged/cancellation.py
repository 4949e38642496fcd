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
from jax_cutensor._program.merged.links import Link
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.opaque import without_derivative

# The overlaps of a column with the others may add up to this share of its own square.
_MOST_OVERLAP = 15 / 16
# An operator further from 1 than this could bring into range an observable whose
# density matrix overflows or underflows.
_MOST_SCALE = 256


def act_apart(links: Sequence[Link], modes: Modes) -> bool:
    """Whether no operator acts on what another gives, so that each is judged alone."""
    uses = collections.Counter(m for x in links for m in modes.finest(x.operator.modes))
    return all(uses[m] == 1 for link in links for m in "".join(_kinds(link, modes)[1:]))


def known_matrices(
    links: Sequence[Link], graph: Graph, modes: Modes
) -> list[np.ndarray] | None:
    """Each operator as a stack of matrices, if all are constants."""
    if any(graph.constant(x) is None for link in links for x in link.needs):
        return None
    return [_matrices(link, link.array(graph.constant), modes) for link in links]


def are_unitary(matrices: Sequence[np.ndarray]) -> bool:
    """Nothing can cancel in a product of these, even if they act in turn."""
    squares = (x.conj().mT @ x for x in matrices)
    return all(np.allclose(x, np.eye(x.shape[-1]), atol=1e-3) for x in squares)


def cannot_cancel(links: Sequence[Link], value_of: ValueOf, modes: Modes) -> jax.Array:
    """Whether every operator has a moderate size, and nearly orthogonal columns.

    Unitary and diagonal operators have such columns. The answer depends on no state.
    """
    matrices = (_matrices(x, jnp.asarray(x.array(value_of)), modes) for x in links)
    return without_derivative(_are_all_safe, *matrices)[0]


def _matrices(link: Link, operator: Any, modes: Modes) -> Any:
    tensor, kinds = modes.tensor(link.operator), _kinds(link, modes)
    order = [tensor.modes.index(mode) for mode in "".join(kinds)]
    return (
        operator.reshape(tensor.shape).transpose(order).reshape(*map(modes.size, kinds))
    )


def _kinds(link: Link, modes: Modes) -> tuple[str, str, str]:
    """The operator's batch, row and column modes."""
    own, before, after = (
        modes.finest(node.modes) for node in (link.operator, link.state, link.result)
    )
    return (
        "".join(mode for mode in own if mode in before and mode in after),
        "".join(mode for mode in own if mode not in before),
        "".join(mode for mode in own if mode not in after),
    )


def _are_all_safe(*matrices: jax.Array) -> list[jax.Array]:
    # XLA turns a stack of equal constants into a broadcast, which it does not fold.
    rows = collections.defaultdict(list)
    for x in matrices:
        rows[x.shape[1:], x.dtype].append(x.ravel())
    stacks = (
        jnp.concatenate(xs).reshape(-1, *shape) for (shape, _), xs in rows.items()
    )
    return [functools.reduce(jnp.logical_and, map(are_safe, stacks))]


def are_safe(stack: Any) -> Any:
    """Gershgorin's discs bound how far a sum of the columns can cancel."""
    overlaps = abs((stack.conj()[..., None] * stack[..., None, :]).sum(1))
    squares = (abs(stack) ** 2).sum(1)
    are_apart = overlaps.sum(2) <= (1 + _MOST_OVERLAP) * squares
    peaks = abs(stack).max((1, 2))
    are_moderate = (peaks == 0) | ((peaks > 1 / _MOST_SCALE) & (peaks < _MOST_SCALE))
    return are_apart.all() & are_moderate.all()
