"""Block-sparse work, as the chooser and the tuner see it."""

import abc
import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

from jax_cutensor import _dtypes
from jax_cutensor._dtypes import DType
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._precision import Precision
from jax_cutensor.sparse._blocks import matching, tables
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.moves import Moves
from jax_cutensor.sparse._blocks.structure import Integers


class BlockProblem(abc.ABC):
    """Products of blocks in two flat buffers, which a table can list."""

    kind: ClassVar[str] = "block-sparse"
    is_static: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The flat buffers."""

    @property
    @abc.abstractmethod
    def table(self) -> tables.Table: ...

    @property
    @abc.abstractmethod
    def longest_reach(self) -> int:
        """The most entries from the start of a block to its end."""

    @property
    @abc.abstractmethod
    def is_empty(self) -> bool: ...

    @property
    @abc.abstractmethod
    def flops(self) -> int: ...

    @property
    @abc.abstractmethod
    def precision(self) -> Precision: ...

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @functools.cached_property
    def width(self) -> DType:
        return _dtypes.real_part(self.product_dtype)

    @functools.cached_property
    def product_dtype(self) -> DType:
        return max((x.dtype for x in self.tensors[:2]), key=_dtypes.is_complex)

    @functools.cached_property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)


@dataclasses.dataclass(frozen=True)
class SparsePair(BlockProblem):
    """The pair as if it were dense, and the blocks of its three tensors."""

    dense: Pair
    terms: tuple[Term, Term, Term]

    @classmethod
    def of(
        cls, terms: Sequence[Term], dtypes: Iterable[DType], precision: Precision
    ) -> "SparsePair":
        """The pair whose operands and result have these terms and these dtypes."""
        lhs, rhs, out = (
            Tensor(term.modes, term.structure.shape, dtype)
            for term, dtype in zip(terms, dtypes, strict=True)
        )
        return cls(Pair(lhs, rhs, out, precision), (terms[0], terms[1], terms[2]))

    def __str__(self) -> str:
        return f"{self.kind} {self.dense}"

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for structure in (term.structure for term in self.terms):
            digest.update(repr((structure.sections, len(structure))).encode())
            digest.update(structure.coordinates.tobytes())
        return f"{self.kind} {self.dense.fingerprint} with blocks {digest.hexdigest()}"

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        lhs, rhs, out = (
            Tensor("i", (term.structure.size,), tensor.dtype)
            for term, tensor in zip(self.terms, self.dense.tensors, strict=True)
        )
        return lhs, rhs, out

    @property
    def is_empty(self) -> bool:
        return not all(term.structure.size for term in self.terms)

    @property
    def precision(self) -> Precision:
        return self.dense.precision

    @functools.cached_property
    def table(self) -> tables.Table:
        return tables.of_pair(self.terms, self.products)

    @functools.cached_property
    def longest_reach(self) -> int:
        return max(int(x.structure.block_shapes.prod(axis=1).max()) for x in self.terms)

    @functools.cached_property
    def products(self) -> list[Integers]:
        """For each product that the result keeps, its block in each of the tensors."""
        return matching.products(self.terms[:2], self.terms[2])

    @functools.cached_property
    def flops(self) -> int:
        """The operations of only those products that the result keeps."""
        (lhs, rhs, _), dense = self.terms, self.dense
        left, right, _ = self.products
        free = [rhs.modes.index(mode) for mode in dense.free_modes[1]]
        sizes = lhs.structure.block_shapes.prod(axis=1, dtype=float)[left]
        terms = sizes @ rhs.structure.block_shapes[right][:, free].prod(axis=1)
        return dense.flops // math.prod(dense.extents.values()) * int(terms)


@dataclasses.dataclass(frozen=True)
class Move(BlockProblem):
    """Some moves, between buffers of these lengths. The second operand is a 1."""

    moves: Moves
    dtype: DType
    lengths: tuple[int, int]

    def __str__(self) -> str:
        return f"moving {self.moves} of {self.dtype}"

    @property
    def fingerprint(self) -> str:
        words = self.table.words(follows_result=True)
        return f"{self} {hashlib.sha256(words.data).hexdigest()}"

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        source, target = (Tensor("i", (n,), self.dtype) for n in self.lengths)
        return source, Tensor("i", (1,), _dtypes.real_part(self.dtype)), target

    @functools.cached_property
    def table(self) -> tables.Table:
        return tables.of_moves(self.moves)

    @functools.cached_property
    def longest_reach(self) -> int:
        moves = self.moves
        reaches = map(moves.reaches, (moves.source, moves.target))
        return max(int(x.max()) for x in (moves.shapes.prod(axis=1), *reaches))

    @property
    def is_empty(self) -> bool:
        return not self.moves.size

    @property
    def flops(self) -> int:
        return 2 * self.moves.size

    @property
    def precision(self) -> Precision:
        return "highest"
