"""Finds the blocks that meet in a contraction, in time that grows with their number."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_cutensor.sparse._blocks.structure import Integers, Structure

_LARGEST_KEY = 2**62


@dataclasses.dataclass(frozen=True)
class Term:
    """A structure, with a mode for each axis.

    Attributes:
      negated: a byte for each block that says whether it changes its sign, or none.
    """

    modes: str
    structure: Structure
    negated: bytes = dataclasses.field(default=b"", repr=False)

    def with_signs(self, negated: Any) -> "Term":
        return Term(self.modes, self.structure, negated.tobytes() * bool(negated.any()))

    @property
    def is_negated(self) -> Any:
        return np.frombuffer(self.negated or bytes(len(self.structure)), bool)

    def columns(self, modes: str) -> Integers:
        return self.structure.coordinates[:, [self.modes.index(m) for m in modes]]


def infer(operands: tuple[Term, ...], modes: str) -> Term:
    """The result of one or two operands, with every block that gets a product."""
    _, targets = _meet(operands, modes)
    sections = {
        mode: extents
        for term in operands
        for mode, extents in zip(term.modes, term.structure.sections, strict=True)
    }
    return Term(
        modes, Structure(tuple(sections[m] for m in modes), distinct(targets)[0])
    )


def products(operands: Sequence[Term], result: Term) -> list[Integers]:
    """For each product that `result` keeps, its block in each operand and in that."""
    terms = [*operands, result]
    # Any two of a pair's three tensors have all its modes. In a gradient, the operands
    # can meet far more often than the result has use for, so the fewest go first.
    last = len(operands)
    if last == 2:
        last = min(range(3), key=lambda i: _meetings(*terms[:i], *terms[i + 1 :]))
    third = terms.pop(last)
    blocks, targets = _meet(terms, third.modes)
    kept, places = join(targets, third.structure.coordinates)
    found = [each[kept] for each in blocks]
    found.insert(last, places)
    return found


def distinct(rows: Integers) -> tuple[Integers, Integers]:
    """The rows in order and without repeats, and the place of each among those."""
    _, first, places = np.unique(row_keys(rows), True, True)
    return rows[first], places


def row_keys(rows: Integers) -> Integers:
    """A number for each row, which sorts as the rows do."""
    bases = (rows.max(axis=0, initial=0) + 1).tolist()
    if math.prod(bases) <= _LARGEST_KEY:
        weights = [math.prod(bases[axis + 1 :]) for axis in range(len(bases))]
        return rows @ np.array(weights, np.int64)
    keys, bound = np.zeros(len(rows), np.int64), 1
    for column, base in zip(rows.T, bases, strict=True):
        if base > len(rows):
            column, base = np.unique(column, return_inverse=True)[1], len(rows)
        if bound * base > _LARGEST_KEY:
            keys, bound = np.unique(keys, return_inverse=True)[1], len(rows)
        keys, bound = keys * base + column, bound * base
    return keys


def _meet(operands: Sequence[Term], modes: str) -> tuple[list[Integers], Integers]:
    """The blocks of each product, and its coordinates on `modes`."""
    if len(operands) == 1:  # A mode may repeat, which keeps the diagonal's blocks.
        (term,) = operands
        is_diagonal = term.columns(term.modes) == term.structure.coordinates
        blocks = [np.flatnonzero(is_diagonal.all(axis=1))]
    else:
        blocks = list(join(*_shared_columns(*operands)))
    targets = np.empty((len(blocks[0]), len(modes)), np.int64)
    for term, chosen in zip(operands, blocks, strict=True):
        own = "".join(mode for mode in modes if mode in term.modes)
        targets[:, [modes.index(mode) for mode in own]] = term.columns(own)[chosen]
    return blocks, targets


def _meetings(lhs: Term, rhs: Term) -> int:
    _, _, counts = _runs(*_shared_columns(lhs, rhs))
    return int(counts.sum())


def _shared_columns(lhs: Term, rhs: Term) -> tuple[Integers, Integers]:
    shared = "".join(mode for mode in lhs.modes if mode in rhs.modes)
    return lhs.columns(shared), rhs.columns(shared)


def join(left: Integers, right: Integers) -> tuple[Integers, Integers]:
    """The places of all pairs of equal rows."""
    order, starts, counts = _runs(left, right)
    shifts = np.repeat(starts - (counts.cumsum() - counts), counts)
    return np.repeat(np.arange(len(left)), counts), order[
        np.arange(len(shifts)) + shifts
    ]


def _runs(left: Integers, right: Integers) -> tuple[Integers, Integers, Integers]:
    """An order that sorts `right`, and the run in it that equals each row of `left`."""
    both = row_keys(np.concatenate([left, right]))
    keys, others = both[: len(left)], both[len(left) :]
    order = np.argsort(others, kind="stable")
    starts = np.searchsorted(others[order], keys, "left")
    return order, starts, np.searchsorted(others[order], keys, "right") - starts
