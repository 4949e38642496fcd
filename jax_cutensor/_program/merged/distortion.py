"""Measures how far operators are from unitary, which decides whether they may merge.

A merged operator is rounded in proportion to its largest singular value. A state may
meet only its least, and a later operator may magnify what is left. Its entries, or a
state between two passes, may also leave the dtype's range. Neither can happen if the
operators' *distortions* add up to at most 1.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor._program import samples
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.merged.links import Link
from jax_cutensor._program.merged.small_products import stacks
from jax_cutensor._program.modes import Modes
from jax_cutensor._program.opaque import holds

# A distortion of 1 is a condition number of 2**8, or a change of size by 2**16.
_CONDITION_BITS, _SIZE_BITS = 8, 16
# Singular values that vary by less than this between trials are taken to be constant.
_ROUNDING = 1e-5
# Broader operators are seldom unitary, and after a failed check would lose to XLA.
_MOST_CHECKED_COLUMNS = 16
# A check doubles the time of compiling, so it needs one unknown operator in so many.
_RAREST_CHECKED = 8
# This much is left for the operators that are checked, whatever the others take.
_LEAST_ROOM = 0.1


class Distortions:
    """Those of the links of one graph. One is `None` if only running it can tell."""

    def __init__(self, graph: Graph) -> None:
        self._samples = graph.analysis(samples.Samples)
        # An eager call would compile its check again each time.
        self._may_check = not graph.caller.is_eager
        self._found: dict[Any, float | None] = {}

    def stretches(
        self, chain: Sequence[Link], modes: Modes
    ) -> Iterator[Sequence[Link]]:
        """The chain in parts that may merge, from the last back."""
        unknown = len(self.unknown(chain, modes))
        is_checked = self._may_check and unknown >= max(2, len(chain) / _RAREST_CHECKED)
        end, total = len(chain), 0.0
        for place in reversed(range(len(chain))):
            own = self._of(chain[place], modes)
            own = (0 if is_checked else math.inf) if own is None else own
            if total + own > 1 and place + 1 < end:
                yield chain[place + 1 : end]
                end, total = place + 1, 0
            total += own
        yield chain[:end]

    def unknown(self, links: Sequence[Link], modes: Modes) -> list[Link]:
        return [link for link in links if self._of(link, modes) is None]

    def are_small(
        self, links: Sequence[Link], operators: Sequence[jax.Array], modes: Modes
    ) -> jax.Array:
        """Traces whether the links of a stretch may merge. It reads no state."""
        room = max(_LEAST_ROOM, 1 - sum(self._of(x, modes) or 0 for x in links))
        unknown = (
            link.matrices(operator, modes)
            for link, operator in zip(links, operators, strict=True)
            if self._of(link, modes) is None
        )
        return holds(functools.partial(_fit_into, room), *unknown)

    def _of(self, link: Link, modes: Modes) -> float | None:
        if link.node.anchor not in self._found:
            self._found[link.node.anchor] = self._measured(link, modes)
        return self._found[link.node.anchor]

    def _measured(self, link: Link, modes: Modes) -> float | None:
        state, result = link.state.atom.aval, link.result.atom.aval
        if result.size < state.size:  # It annihilates some states.
            return math.inf
        is_narrow = modes.size(link.kinds(modes)[2]) <= _MOST_CHECKED_COLUMNS
        unknown = None if is_narrow else math.inf
        needs: list[Any] = list(map(self._samples.of, link.needs))
        if not all(x and not x.is_free for x in needs):
            return unknown
        arrays = (link.array(self._samples.trial(n)) for n in samples.trials(needs))
        operators = np.array([link.matrices(x, modes) for x in arrays], complex)
        if not np.isfinite(operators).all():
            return math.inf
        values = np.linalg.svd(operators, compute_uv=False)
        found = float(_distortion(np, values.min(), values.max()))
        if np.allclose(values, values[0], _ROUNDING, 0):
            return found
        # At other angles it may be singular, so it needs a check, if that may pass.
        return unknown if found < _LEAST_ROOM else math.inf


def _distortion(xp: Any, least: Any, most: Any) -> Any:
    """From bounds on the singular values. It may be infinite."""
    with np.errstate(all="ignore"):
        bits = xp.log2(most / least) / _CONDITION_BITS + abs(xp.log2(most)) / _SIZE_BITS
    return xp.where(least > 0, bits, math.inf)


def _fit_into(room: float, *operators: jax.Array) -> jax.Array:
    total = 0
    for stack in stacks(operators):
        centres, radii = discs(stack)
        least, most = (centres - radii).min((1, 2)), (centres + radii).max((1, 2))
        total += _distortion(jnp, least, most).sum() / 2
    return jnp.asarray(total <= room)


def discs(matrices: Any) -> tuple[Any, Any]:
    """The centres and radii of Gershgorin's discs for the squared singular values."""
    centres = (abs(matrices) ** 2).sum(-2)
    overlaps = abs((matrices.conj()[..., None] * matrices[..., None, :]).sum(-3))
    return centres, overlaps.sum(-1) - centres
