"""The arithmetic of charges, for U(1), Z_n and their products."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jax_cutensor.sparse._blocks import matching
from jax_cutensor.sparse._blocks.structure import Integers

Charge: TypeAlias = int | tuple[int, ...]
Modulus: TypeAlias = int | tuple[int | None, ...] | None
Fermionic: TypeAlias = bool | tuple[bool, ...]

# Charges are added in 64 bits.
_LARGEST_CHARGE = 2**56


@dataclasses.dataclass(frozen=True)
class Group:
    """An abelian group. Its charges are tuples if `modulus` is one.

    Attributes:
      fermionic: whether a charge's parity counts, or which of its parts make that.
    """

    modulus: Modulus
    fermionic: Fermionic = False

    def __str__(self) -> str:
        names = ("U(1)" if n is None else f"Z_{n}" for n in self.moduli)
        marks = np.broadcast_to(self.fermionic, len(self.moduli)).tolist()
        return " x ".join(
            "fermionic " * m + x for x, m in zip(names, marks, strict=True)
        )

    @property
    def moduli(self) -> tuple[int | None, ...]:
        return self.modulus if isinstance(self.modulus, tuple) else (self.modulus,)

    def array(self, charges: Sequence[Charge]) -> Integers:
        """A row for each charge."""
        return np.array(charges, np.int64).reshape(len(charges), len(self.moduli))

    def charges(self, array: Integers) -> list[Charge]:
        """The inverse of `array`."""
        is_product = isinstance(self.modulus, tuple)
        return list(map(tuple, array.tolist())) if is_product else array[:, 0].tolist()

    def distinct(self, sums: Integers) -> tuple[Integers, Integers]:
        """The charges that some rows reduce to, in order, and the place of each."""
        moduli = np.array([n or 0 for n in self.moduli], np.int64)
        reduced = np.where(moduli, sums % np.maximum(moduli, 1), sums)
        least = reduced.min(axis=0, initial=0)
        rows, places = matching.distinct(reduced - least)
        return rows + least, places

    def parities(self, charges: Sequence[Charge]) -> Integers:
        parities: Integers = (self.array(charges) * self.fermionic).sum(axis=1) % 2
        return parities

    @property
    def neutral(self) -> Charge:
        return (0,) * len(self.modulus) if isinstance(self.modulus, tuple) else 0

    def add(self, lhs: Any, rhs: Any, sign: int = 1) -> Charge:
        """`lhs + sign * rhs`, reduced by the modulus."""
        modulus = self.modulus
        if not isinstance(modulus, tuple):
            total: int = lhs + sign * rhs
            return total % modulus if modulus else total
        parts = zip(lhs, rhs, modulus, strict=True)
        return tuple([(x + sign * y) % n if n else x + sign * y for x, y, n in parts])

    def signed(self, charge: Charge, sign: int) -> Charge:
        return self.add(self.neutral, charge, sign)

    def read(self, value: Any, name: str) -> Charge:
        """Checks a charge that the user gave. Errors call it by `name`."""
        if not isinstance(self.modulus, tuple):
            if _is_sequence(value):
                raise TypeError(
                    f"{name} must be an integer for the group {self}, but is "
                    f"{value!r}. A product group has a tuple as its modulus."
                )
            return self.signed(_integer(value, name), 1)
        if not _is_sequence(value) or len(value) != len(self.modulus):
            raise TypeError(
                f"{name} must be a tuple of {len(self.modulus)} integer(s) for the "
                f"group {self}, but is {value!r}."
            )
        return self.signed(tuple(_integer(x, f"{name}'s part") for x in value), 1)

    def read_total(self, total: Any) -> Charge:
        return self.neutral if total is None else self.read(total, "total")


def read_group(modulus: Any, charges: Iterable[Any]) -> Group:
    """The group of a modulus. With none, it has a U(1) for each part of a charge."""
    if _is_sequence(modulus):
        return Group(tuple(map(_order, modulus)))
    first: Any = next(iter(charges), 0)
    if modulus is None and _is_sequence(first):
        return Group((None,) * len(first))
    return Group(_order(modulus))


def read_fermionic(fermionic: Any, group: Group) -> Group:
    """The group with these marks. If nothing is marked, it is the plain group."""
    marks = tuple(fermionic) if _is_sequence(fermionic) else (fermionic,)
    if not all(np.ndim(mark) == 0 and mark in (0, 1) for mark in marks):
        raise TypeError(
            f"fermionic must be a bool or a tuple of them, but is {fermionic!r}."
        )
    if not any(marks) and (
        len(marks) == len(group.moduli) or not _is_sequence(fermionic)
    ):
        return group
    if len(marks) != len(group.moduli):
        raise ValueError(
            f"The group {group} has {len(group.moduli)} factor(s), but fermionic is "
            f"{fermionic!r}. Give a bool for each, to mark those whose sum is odd "
            "for an odd number of fermions: (True, False) for (N, 2 Sz), or "
            "(True, True) for the numbers of each spin."
        )
    for mark, order in zip(marks, group.moduli, strict=True):
        if mark and order and order % 2:
            raise ValueError(
                f"A charge of Z_{order} has no parity, so it cannot be fermionic."
            )
    is_product = isinstance(group.modulus, tuple)
    return Group(group.modulus, tuple(map(bool, marks)) if is_product else True)


def _order(modulus: Any) -> int | None:
    if modulus is None:
        return None
    if _integer(modulus, "modulus") < 1:
        raise ValueError(f"modulus must be positive, or None, but is {modulus}.")
    return operator.index(modulus)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or np.ndim(value) > 0


def _integer(value: Any, name: str) -> int:
    try:
        integer = operator.index(value)
    except TypeError:
        hint = " For half-integer spins, use 2 Sz." * isinstance(value, float)
        raise TypeError(f"{name} must be an integer, but is {value!r}.{hint}") from None
    if abs(integer) > _LARGEST_CHARGE:
        raise ValueError(
            f"{name} must be at most 2**56 in magnitude, but is {integer}."
        )
    return integer
