"""The signs that fermions give to blocks.

A tensor is a sum of entries times basis vectors, in the order of its axes. A leg of
sign 1 has kets, and one of sign -1 bras. Exchanging two odd vectors gives -1, and a bra
that is followed by its own ket gives 1. Every sign here follows from those two rules.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.structure import Integers
from jax_cutensor.sparse._symmetries.legs import Leg, Symmetry, group_of


def parities(legs: Sequence[Leg], coordinates: Integers) -> Integers:
    """For each block and each axis, 1 if its section is odd."""
    odd = np.zeros_like(coordinates)
    for axis, leg in enumerate(legs):
        if leg.fermionic:
            odd[:, axis] = group_of(leg).parities(leg.charges)[coordinates[:, axis]]
    return odd


def reordering(odd: Integers, order: Sequence[int]) -> Any:
    """Which blocks change their sign, when their axes are put in this order."""
    if not odd.any():
        return np.zeros(len(odd), bool)
    axes, moved = np.array(order, np.int64), odd[:, list(order)]
    crossings = np.triu(axes[:, None] > axes).astype(np.int64)
    return (moved @ crossings * moved).sum(axis=1) % 2 == 1


def twisting(odd: Integers, axes: Sequence[int]) -> Any:
    """Which blocks are odd in an odd number of these axes."""
    return odd[:, list(axes)].sum(axis=1) % 2 == 1


class Vectors(NamedTuple):
    """The basis vectors of one tensor of a contraction: their modes and legs, in order.

    A weight has none, and a mode has none once its bra has met its ket.
    """

    modes: str = ""
    legs: tuple[Leg, ...] = ()
    is_odd: bool = False

    @classmethod
    def of(cls, modes: str, symmetry: Symmetry | None) -> "Vectors":
        if symmetry is None or not symmetry.group.fermionic:
            return cls()
        return cls(
            modes, symmetry.legs, bool(symmetry.group.parities([symmetry.total])[0])
        )

    def parities(self, term: Term) -> Integers:
        return parities(self.legs, term.columns(self.modes))

    def kept_in(self, modes: str) -> tuple["Vectors", list[int]]:
        """Those that meet no other, in the order of `modes`, and their places."""
        places = [self.modes.index(m) for m in modes if self.modes.count(m) == 1]
        own = "".join(self.modes[place] for place in places)
        return Vectors(
            own, tuple(self.legs[place] for place in places), self.is_odd
        ), places


def traced(term: Term, vectors: Vectors, modes: str) -> tuple[Term, Vectors]:
    """A term with the signs of taking its traces and ordering the rest as `modes`."""
    if not vectors.modes:
        return term, vectors
    kept, order = vectors.kept_in(modes)
    twins = [place for place in range(len(vectors.modes)) if place not in order]
    twins.sort(key=lambda place: (vectors.modes[place], vectors.legs[place].sign))
    return term.with_signs(reordering(vectors.parities(term), order + twins)), kept


def paired(
    terms: tuple[Term, Term, Term], left: Vectors, right: Vectors, is_negated: bool
) -> tuple[tuple[Term, Term, Term], Vectors]:
    """A pair's terms with their signs, and its result's vectors.

    The left operand's joined vectors go to its end, and the right one's to its start in
    the opposite order, so that each meets its own. The others then take their order.
    """
    lhs, rhs, out = terms
    if not (left.modes or right.modes):
        return terms, Vectors()
    joined = [mode for mode in left.modes if mode in right.modes]
    ends, starts = ([x.modes.index(mode) for mode in joined] for x in (left, right))
    rows = [place for place in range(len(left.modes)) if place not in ends]
    columns = [place for place in range(len(right.modes)) if place not in starts]
    odd, kets = (
        left.parities(lhs),
        [place for place in ends if left.legs[place].sign == 1],
    )
    free = [
        (x.modes[n], x.legs[n])
        for x, ns in ((left, rows), (right, columns))
        for n in ns
    ]
    both = Vectors(
        "".join(m for m, _ in free),
        tuple(leg for _, leg in free),
        left.is_odd != right.is_odd,
    )
    kept, order = both.kept_in(out.modes)
    return (
        lhs.with_signs(reordering(odd, rows + ends) ^ twisting(odd, kets) ^ is_negated),
        rhs.with_signs(reordering(right.parities(rhs), starts[::-1] + columns)),
        out.with_signs(reordering(both.parities(out), order)),
    ), kept
