"""`Leg`, an axis that carries charges, and the symmetry that a tensor's legs state."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any

from jax_cutensor.sparse._blocks import programs
from jax_cutensor.sparse._blocks.structure import Structure
from jax_cutensor.sparse._symmetries.allowed import blocks_with_total
from jax_cutensor.sparse._symmetries.charges import (
    Charge,
    Fermionic,
    Group,
    Modulus,
    read_fermionic,
    read_group,
)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Leg:
    """An axis of a symmetric tensor, which is cut into sections of one charge each.

    A leg is immutable and hashable, so it can be a static argument of `jit`. Its five
    arguments become attributes of the same names.

    Args:
      charges: the charge of each section. A charge is an integer, or a tuple of them
        for a product group. Several sections may have the same one.
      extents: the number of states in each section, which may be 0.
      sign: 1 if the charges flow into the tensor, and -1 if they flow out.
      modulus: `None` for U(1), `n` for Z_n, or a tuple of these for a product group.
      fermionic: whether the sections of odd charge hold fermions. For a product group
        it is a tuple, which marks the factors whose sum is that charge.

    Raises:
      ValueError: if there is not one extent for each charge, an extent is negative, the
        sign is not 1 or -1, a modulus is not positive, or `fermionic` does not fit the
        group.
      TypeError: if an extent is not an integer, or a charge does not have the form that
        the group needs.

    Example:
      A spin 1/2 whose charge is 2 Sz, and a bond with the symmetry U(1) x Z_2:

      >>> sparse.Leg(charges=[1, -1], extents=[1, 1])
      Leg([1, -1], [1, 1], sign=1)
      >>> sparse.Leg([(0, 0), (1, 3)], [2, 5], modulus=(None, 2)).charges
      ((0, 0), (1, 1))
    """

    charges: tuple[Charge, ...]
    extents: tuple[int, ...]
    sign: int
    modulus: Modulus
    fermionic: Fermionic
    # The legs that were fused into it, as they are when its own sign is 1.
    _parts: tuple["Leg", ...]

    def __init__(
        self,
        charges: Iterable[Charge],
        extents: Iterable[int],
        sign: int = 1,
        modulus: Modulus = None,
        fermionic: Fermionic = False,
    ) -> None:
        if not isinstance(charges, Iterable):
            raise TypeError(f"A leg needs a charge for each section, not {charges!r}.")
        given, sizes = list(charges), _read_extents(extents)
        if len(given) != len(sizes):
            raise ValueError(
                f"A leg needs an extent for each charge, but has {len(given)} "
                f"charge(s) and {len(sizes)} extent(s)."
            )
        if sign not in (1, -1):
            raise ValueError(f"A leg's sign must be 1 or -1, but is {sign!r}.")
        group = read_fermionic(fermionic, read_group(modulus, given))
        read = (group.read(charge, "A charge") for charge in given)
        # A frozen class allows no assignment.
        vars(self).update(vars(made_leg(group, read, sizes, int(sign))))

    def dual(self) -> "Leg":
        """Reverses the direction of the leg. A contraction joins a leg to its dual.

        Returns:
          The leg with the same charges and extents, and the opposite sign.

        Example:
          >>> sparse.Leg([0, 1], [2, 3]).dual()
          Leg([0, 1], [2, 3], sign=-1)
        """
        dual = object.__new__(Leg)  # The charges need not be checked again.
        vars(dual).update(vars(self), sign=-self.sign)
        return dual

    def __repr__(self) -> str:
        modulus = "" if self.modulus is None else f", modulus={self.modulus}"
        sections = f"{list(self.charges)}, {list(self.extents)}"
        fermionic = f", fermionic={self.fermionic}" * bool(self.fermionic)
        fused = f" fused from {list(self._parts)}" * bool(self._parts)
        return f"Leg({sections}, sign={self.sign}{modulus}{fermionic}){fused}"


@dataclasses.dataclass(frozen=True)
class Symmetry:
    """One or more legs of one group, and what their signed charges sum to."""

    legs: tuple[Leg, ...]
    total: Charge

    @property
    def group(self) -> Group:
        return group_of(self.legs[0])

    def conjugate(self) -> "Symmetry":
        duals = tuple(leg.dual() for leg in self.legs)
        return Symmetry(duals, self.group.signed(self.total, -1))

    def transposed(self, axes: Iterable[int]) -> "Symmetry":
        return Symmetry(tuple(self.legs[axis] for axis in axes), self.total)


def group_of(leg: Leg) -> Group:
    return Group(leg.modulus, leg.fermionic)


def made_leg(
    group: Group,
    charges: Iterable[Charge],
    extents: Iterable[int],
    sign: int,
    parts: tuple[Leg, ...] = (),
) -> Leg:
    """A leg whose arguments need no checking."""
    leg = object.__new__(Leg)
    vars(leg).update(
        charges=tuple(charges),
        extents=tuple(extents),
        sign=sign,
        modulus=group.modulus,
        fermionic=group.fermionic,
        _parts=parts,
    )
    return leg


@functools.lru_cache(maxsize=2 * programs.CAPACITY)
def allowed_structure(symmetry: Symmetry) -> Structure:
    """The structure that holds every block that the symmetry allows."""
    charges, signs, sections = zip(
        *((x.charges, x.sign, x.extents) for x in symmetry.legs), strict=True
    )
    return Structure(
        sections, blocks_with_total(charges, signs, symmetry.group, symmetry.total)
    )


def read_symmetry(legs: Any, total: Any) -> Symmetry:
    read = tuple(legs) if isinstance(legs, Iterable) else None
    if read is None or not all(isinstance(leg, Leg) for leg in read):
        raise TypeError(
            f"legs must be a sequence of one Leg for each axis, but is {legs!r:.200}."
        )
    if not read:
        raise ValueError("legs is empty. A tensor with no axis is a plain scalar.")
    first = group_of(read[0])
    for axis, leg in enumerate(read):
        if group_of(leg) != first:
            raise ValueError(
                f"A tensor's legs must have one group, but leg 0 has {first} and leg "
                f"{axis} has {group_of(leg)}. They are {read[0]} and {leg}."
            )
    return Symmetry(read, first.read_total(total))


def _read_extents(extents: Any) -> tuple[int, ...]:
    try:
        read = tuple(map(operator.index, extents))
    except TypeError:
        raise TypeError(
            f"A leg's extents must be a sequence of integers, but are {extents!r:.200}."
        ) from None
    if min(read, default=0) < 0:
        raise ValueError(
            f"A leg has a section of extent {min(read)}. An extent counts states, so "
            "it cannot be negative."
        )
    return read
