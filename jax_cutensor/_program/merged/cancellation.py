"""Tells whether a density matrix gives an observable as exactly as its own pairs do.

The matrix is rounded in proportion to the states' norms. An operator that makes a state
far smaller, as a projector can, leaves little but that rounding. Applied to the state,
it would have cancelled first, and left only a small sum to round.
"""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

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


def cannot_cancel(
    links: Sequence[Link], operators: Sequence[jax.Array], modes: Modes
) -> jax.Array:
    """Whether every operator has a moderate size, and nearly orthogonal columns.

    Unitary and diagonal operators have such columns. The answer depends on no state,
    so XLA works it out while it compiles if the operators are constants.
    """
    matrices = []
    for link, operator in zip(links, operators, strict=True):
        tensor, kinds = modes.tensor(link.operator), _kinds(link, modes)
        order = [tensor.modes.index(mode) for mode in "".join(kinds)]
        shape = list(map(modes.size, kinds))
        matrices.append(lax.reshape(lax.reshape(operator, tensor.shape), shape, order))
    return without_derivative(_are_all_safe, *matrices)[0]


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
    return [functools.reduce(jnp.logical_and, map(_are_safe, stacks))]


def _are_safe(stack: jax.Array) -> jax.Array:
    """Gershgorin's discs bound how far a sum of the columns can cancel."""
    overlaps = abs(jnp.einsum("zra,zrb->zab", stack.conj(), stack, precision="highest"))
    squares = jnp.sum(abs(stack) ** 2, axis=1)
    are_apart = jnp.sum(overlaps, axis=2) <= (1 + _MOST_OVERLAP) * squares
    peaks = jnp.max(abs(stack), axis=(1, 2))
    are_moderate = (peaks == 0) | ((peaks > 1 / _MOST_SCALE) & (peaks < _MOST_SCALE))
    return jnp.all(are_apart) & jnp.all(are_moderate)
