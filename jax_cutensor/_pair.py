"""A *pair* is a contraction of two tensors. This describes one as a hashable value.

A *mode* is an index of the contraction, named by one character, and its *extent* is its
size. In `bij,bjk->bik`, `j` is a summed mode, `b` is a batch mode, and `i` and `k` are
free modes. Pairs that differ only in notation have the same *canonical* form.
"""

import dataclasses
import itertools
import math
from typing import Any, ClassVar, NamedTuple

from opt_einsum import get_symbol

from jax_cutensor import _dtypes
from jax_cutensor._dtypes import DType
from jax_cutensor._precision import Precision
from jax_cutensor._spelling import Spelling

LONGEST_MODE = 2**31 - 1  # The largest extent that cuTENSOR accepts.
# A tensor whose share of a pair's bytes is below this stays in the GPU's caches.
_MINOR_SHARE = 1 / 16


class Subscripts(NamedTuple):
    """The modes of a pair, a character each.

    No mode repeats within a tensor, and each is in at least two of the three.
    """

    lhs: str
    rhs: str
    out: str

    @classmethod
    def of_dot(cls, lhs_rank: int, rhs_rank: int, dimensions: Any) -> "Subscripts":
        """The subscripts of a `dot_general` with these dimension numbers.

        The summed modes are in alphabetical order, as an einsum's dot lists them so.
        """
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimensions
        order = dict.fromkeys((*lhs_summed, *range(lhs_rank)))
        names = {axis: get_symbol(place) for place, axis in enumerate(order)}
        lhs = "".join(names[axis] for axis in range(lhs_rank))
        partners = zip(
            (*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True
        )
        shared = {right: names[left] for right, left in partners}
        rhs = "".join(shared.get(i, get_symbol(lhs_rank + i)) for i in range(rhs_rank))
        batch = "".join(lhs[axis] for axis in lhs_batch)
        free = "".join(mode for mode in lhs + rhs if (mode in lhs) != (mode in rhs))
        return cls(lhs, rhs, batch + free)

    def renamed(self) -> "Subscripts":
        """The same pair, with its modes named in order of appearance."""
        modes = dict.fromkeys(self.lhs + self.rhs)
        names = {ord(mode): get_symbol(index) for index, mode in enumerate(modes)}
        return Subscripts(*(term.translate(names) for term in self))

    def __repr__(self) -> str:
        return f"{self.lhs},{self.rhs}->{self.out}"


def unused_mode(*terms: str) -> str:
    used = "".join(terms)
    return str(next(m for m in map(get_symbol, itertools.count()) if m not in used))


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A row-major array. In a program being exported, extents may be symbolic."""

    modes: str
    shape: tuple[int, ...]
    dtype: DType
    conjugate: bool = False

    @property
    def extents(self) -> dict[str, int]:
        return dict(zip(self.modes, self.shape, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_complex(self) -> bool:
        return _dtypes.is_complex(self.dtype)

    def __str__(self) -> str:
        text = f"{self.dtype.name}[{','.join(map(str, self.shape))}]"
        return f"conj({text})" if self.conjugate else text


@dataclasses.dataclass(frozen=True)
class Pair:
    """`out = lhs * rhs`, summed over the modes that `out` lacks.

    A real `out` of complex operands is the real part of that sum.

    Attributes:
      preset: a `lax.DotAlgorithmPreset` that was asked for on complex operands. Only a
        real product can use it, so `precision` is then the highest.
      spelling: the `dot_general` that the pair replaces, if that may differ from the
        one that `jnp.einsum` would make.
    """

    kind: ClassVar[str] = "dense"

    lhs: Tensor
    rhs: Tensor
    out: Tensor
    precision: Precision
    preset: str | None = None
    spelling: Spelling | None = None

    def __str__(self) -> str:
        return f"{self.subscripts} of {self.lhs} and {self.rhs} to {self.out}"

    @property
    def fingerprint(self) -> str:
        return f"{self} in {self.preset or self.precision}"

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.lhs, self.rhs, self.out

    @property
    def subscripts(self) -> Subscripts:
        return Subscripts(self.lhs.modes, self.rhs.modes, self.out.modes)

    @property
    def extents(self) -> dict[str, int]:
        return self.lhs.extents | self.rhs.extents

    @property
    def is_static(self) -> bool:
        return all(isinstance(extent, int) for extent in self.extents.values())

    @property
    def is_empty(self) -> bool:
        return 0 in self.extents.values()

    @property
    def is_mixed(self) -> bool:
        """Whether one operand is real and the other complex."""
        return self.lhs.is_complex != self.rhs.is_complex

    @property
    def rank(self) -> int:
        return max(len(tensor.modes) for tensor in self.tensors)

    @property
    def batch_modes(self) -> str:
        lhs, rhs, out = self.subscripts
        return "".join(mode for mode in out if mode in lhs and mode in rhs)

    @property
    def summed_modes(self) -> str:
        return "".join(mode for mode in self.lhs.modes if mode not in self.out.modes)

    @property
    def free_modes(self) -> tuple[str, str]:
        """For each operand, the modes that the other lacks."""
        lhs, rhs, _ = self.subscripts
        return (
            "".join(mode for mode in lhs if mode not in rhs),
            "".join(mode for mode in rhs if mode not in lhs),
        )

    @property
    def sides(self) -> list[int]:
        """The pair's rows, columns and summed terms, seen as a matrix product."""
        return [*map(self.size, (*self.free_modes, self.summed_modes))]

    @property
    def major_tensors(self) -> list[Tensor]:
        return [t for t in self.tensors if t.bytes >= _MINOR_SHARE * self.bytes]

    @property
    def has_batch_innermost(self) -> bool:
        batch = tuple(self.batch_modes)
        return any(tensor.modes.endswith(batch) for tensor in self.major_tensors)

    @property
    def is_matrix_product(self) -> bool:
        """Whether the pair becomes a matrix product after transposing."""
        return all((self.summed_modes, *self.free_modes))

    @property
    def width(self) -> DType:
        """The real type in which the operands are multiplied."""
        return _dtypes.operand_width(self.lhs.dtype, self.rhs.dtype, self.out.dtype)

    @property
    def product_dtype(self) -> DType:
        """The type of the sum, before it is cast to `out`'s."""
        width = _dtypes.common_width(self.width, self.out.dtype)
        return _dtypes.at_width(width, self.lhs.dtype, self.rhs.dtype)

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)

    @property
    def flops(self) -> int:
        per_term = 2 << (self.lhs.is_complex + self.rhs.is_complex)
        return per_term * math.prod(self.extents.values())

    def size(self, modes: str) -> int:
        extents = self.extents
        return math.prod(extents[mode] for mode in modes)

    def canonical(self) -> "Pair":
        """The same contraction of the same memory, with the fewest modes.

        Modes of extent 1 are dropped, neighbours that travel together are merged, and
        the rest are named in order of appearance.
        """
        extents = {mode: n for mode, n in self.extents.items() if n != 1}
        terms = ["".join(m for m in term if m in extents) for term in self.subscripts]

        def can_merge(outer: str, inner: str) -> bool:
            merged = extents[outer] * extents[inner]
            return (
                all(outer + inner in t for t in terms if outer in t or inner in t)
                and isinstance(merged, int)
                and merged <= LONGEST_MODE
            )

        # From the inside outwards, so that a mode has absorbed all that it can by the
        # time that its own neighbour is looked at.
        for side in (0, 1):
            for outer, inner in reversed(list(itertools.pairwise(terms[side]))):
                if can_merge(outer, inner):
                    extents[outer] *= extents.pop(inner)
                    terms = [term.replace(inner, "") for term in terms]

        names = {mode: get_symbol(index) for index, mode in enumerate(extents)}
        lhs, rhs, out = (
            dataclasses.replace(
                tensor,
                modes="".join(names[mode] for mode in term),
                shape=tuple(extents[mode] for mode in term),
            )
            for tensor, term in zip(self.tensors, terms, strict=True)
        )
        return dataclasses.replace(self, lhs=lhs, rhs=rhs, out=out, spelling=None)
