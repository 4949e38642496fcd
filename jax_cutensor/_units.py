"""Writes counts of any size for people to read."""

import decimal
import sys

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def rounded(number: int, divisor: int = 1, digits: int = 3) -> str:
    """A bad path's counts can be too large for a float."""
    if number > sys.float_info.max:
        return f"{decimal.Decimal(number) / divisor:.{digits}g}"
    return f"{number / divisor:.{digits}g}"


def in_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_BYTE_UNITS) - 1)
    return f"{rounded(count, 1024**power, digits=4)} {_BYTE_UNITS[power]}"
