"""A block-sparse problem as the lists of blocks and products that our code reads."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from opt_einsum import get_symbol

from jax_cutensor.sparse._blocks import matching
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.moves import Moves, Places
from jax_cutensor.sparse._blocks.structure import Integers

ROLES = ("lhs", "rhs", "out")
# Blocks are counted by their extents, so a tensor with no mode gets this one, of extent
# 1. No other mode is named by a comma.
_FILLER = ","


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The blocks that are not empty, each as a batch of matrices.

    The rows of the result are the free modes of the first operand, its columns those of
    the second, and the summed modes are the terms.

    Attributes:
      modes: of the operands and the result, less those of extent 1, and with neighbours
        that travel together merged.
      extents: for each of the three, a row for each block.
      products: a row for each, of its block in each of the three.
      negated: for each product, whether it changes its sign.
      keys: for each block of the result, a number for its sections on the rows, and one
        for those on the columns.
      places: for each of the three, unless the blocks are row-major and end to end.
    """

    modes: tuple[str, ...]
    extents: tuple[Integers, ...]
    products: Integers
    negated: Any
    keys: tuple[Integers, Integers]
    places: tuple[Places, ...] = ()

    @functools.cached_property
    def swapped(self) -> "Table":
        """The table in which the second operand comes first."""
        modes, extents, places = (
            (*x[1::-1], *x[2:]) for x in (self.modes, self.extents, self.places)
        )
        products = self.products[:, [1, 0, 2]]
        return Table(modes, extents, products, self.negated, self.keys[::-1], places)

    def side(self, one: int, other: int) -> str:
        """The modes that only those two tensors have, in the order of the first."""
        third = self.modes[3 - one - other]
        return "".join(
            m for m in self.modes[one] if m in self.modes[other] and m not in third
        )

    @property
    def batch(self) -> str:
        lhs, rhs, out = self.modes
        return "".join(mode for mode in out if mode in lhs and mode in rhs)

    @property
    def only_copies(self) -> bool:
        """Whether it is a table of moves that sum along no axis."""
        return bool(self.places) and self.modes[1] == _FILLER

    @functools.cached_property
    def longest_side(self) -> int:
        """The most modes that any side of the matrices has."""
        return max(map(len, (self.batch, *map(self.side, (0, 0, 1), (1, 2, 2)))))

    def _sizes(self, tensor: int, modes: str) -> Integers:
        axes = [self.modes[tensor].index(mode) for mode in modes]
        sizes: Integers = self.extents[tensor][:, axes].prod(axis=1)
        return sizes

    @functools.cached_property
    def shapes(self) -> tuple[Integers, Integers, Integers]:
        """The matrices, rows and columns of each block of the result."""
        sides = self.batch, self.side(2, 0), self.side(2, 1)
        matrices, rows, columns = (self._sizes(2, modes) for modes in sides)
        return matrices, rows, columns

    @functools.cached_property
    def terms(self) -> Integers:
        """The number of summed terms in each product."""
        return self._sizes(0, self.side(0, 1))[self.products[:, 0]]

    def by_block(self, values: Any) -> Any:
        """For each block of the result, the sum of its products' `values`."""
        weights = np.broadcast_to(values, len(self.products))
        return np.bincount(self.products[:, 2], weights, len(self.extents[2]))

    def attributes(self, *, follows_result: bool) -> dict[str, Any]:
        """A custom call's attributes. The modes' numbers order each side's index.

        Args:
          follows_result: whether neighbouring rows, and columns, are to be neighbours
            in the result rather than in the operands.
        """
        lhs, rhs, out = self.modes
        free = [(2, 0), (2, 1)] if follows_result else [(0, 2), (1, 2)]
        summed = (1, 0) if lhs[-1] in out and rhs[-1] not in out else (0, 1)
        order = self.batch + "".join(itertools.starmap(self.side, [*free, summed]))
        products = self.products.astype(np.int32)
        products[:, 2] ^= -self.negated.astype(np.int32)
        found = {"products": products.ravel()}
        for role, modes, extents in zip(ROLES, self.modes, self.extents, strict=True):
            found[f"{role}_modes"] = np.array(list(map(order.index, modes)), np.int32)
            found[f"{role}_extents"] = extents.astype(np.int32).ravel()
        return found

    def words(self, order: Any = (), *, follows_result: bool) -> np.ndarray:
        """The same lists as one array, in which each follows its length."""
        named, lists = self.attributes(follows_result=follows_result), list[Any]()
        for role, places in itertools.zip_longest(ROLES, self.places):
            lists += [named[f"{role}_modes"], named[f"{role}_extents"]]
            lists += (
                [places.strides.ravel(), places.starts.astype(np.int64).view(np.int32)]
                if places
                else [(), ()]
            )
        lists += [named["products"], order]
        parts = [part for x in lists for part in ([len(x)], x)]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")


def of_pair(terms: Sequence[Term], products: Sequence[Integers]) -> Table:
    """`products` has the blocks of each product, in each of the three terms."""
    runs = _runs(terms)
    modes, extents, blocks, are_kept = [], [], [], []
    negated = np.zeros(len(products[0]), bool)
    for term, chosen in zip(terms, products, strict=True):
        shapes = term.structure.block_shapes
        is_kept = shapes.all(axis=1)
        own = "".join(mode for mode in term.modes if mode in runs)
        # A run reaches to the next, since any mode between them has the extent 1.
        firsts = list(map(term.modes.index, own))
        merged = np.multiply.reduceat(shapes, firsts, 1) if own else shapes[:, :0]
        modes.append(own)
        extents.append(merged[is_kept])
        blocks.append(np.where(is_kept, is_kept.cumsum() - 1, -1)[chosen])
        are_kept.append(is_kept)
        if term.negated:
            negated ^= term.is_negated[chosen]
    if not all(modes):
        modes = [_FILLER + own for own in modes]
        extents = [_with_filler(each) for each in extents]
    triples, out = np.stack(blocks, axis=1), terms[2]
    exists = (triples >= 0).all(axis=1)
    rows, columns = (
        matching.row_keys(out.columns("".join(m for m in out.modes if m in x.modes)))[
            are_kept[2]
        ]
        for x in terms[:2]
    )
    return Table(
        tuple(modes), tuple(extents), triples[exists], negated[exists], (rows, columns)
    )


def of_moves(moves: Moves) -> Table:
    """Each piece times ones, all of which are the second operand's only entry."""
    # The axis that runs fastest in the target comes last, so that it does in a tile.
    spacings = (moves.target.strides * (moves.shapes > 1)).max(axis=0)
    used = np.flatnonzero((moves.shapes > 1).any(axis=0)).tolist()
    used.sort(key=lambda axis: -spacings[axis])
    summed, kept = ([a for a in used if bool(spacings[a]) is x] for x in (False, True))
    _, first, targets = np.unique(moves.target.starts, True, True)
    pieces = np.arange(len(targets))
    ones = Places(0 * pieces, 0 * moves.shapes)
    tensors = (
        (used, moves.source, pieces),
        (summed, ones, pieces),
        (kept, moves.target, first),
    )
    return Table(
        tuple(_FILLER + "".join(map(get_symbol, axes)) for axes, *_ in tensors),
        tuple(_with_filler(moves.shapes[rows][:, axes]) for axes, _, rows in tensors),
        np.stack([pieces, pieces, targets], axis=1),
        moves.negated,
        (first, first),
        tuple(
            Places(x.starts[rows], _with_filler(x.strides[rows][:, axes]))
            for axes, x, rows in tensors
        ),
    )


def _with_filler(rows: Integers) -> Integers:
    return np.concatenate([np.ones((len(rows), 1), np.int64), rows], axis=1)


def _runs(terms: Sequence[Term]) -> dict[str, str]:
    """The runs of modes that are neighbours wherever one is, by their first modes."""
    runs = {
        mode: mode
        for term in terms
        for mode, extents in zip(term.modes, term.structure.sections, strict=True)
        if max(extents, default=0) > 1
    }
    lines = ["".join(mode for mode in term.modes if mode in runs) for term in terms]
    for side in (0, 1):
        for outer, inner in reversed(list(itertools.pairwise(lines[side]))):
            if all(outer + inner in t for t in lines if outer in t or inner in t):
                runs[outer] += runs.pop(inner)
                lines = [line.replace(inner, "") for line in lines]
    return runs
