"""Cuts modes into parts, so that no intermediate outgrows a limit."""

import math
from collections.abc import Iterator, Mapping, Sequence

MOST_SLICES = 2**30

# For each mode that is sliced, the number of its parts. It divides the extent.
Parts = Mapping[str, int]


class LimitTooLowError(ValueError):
    def __init__(self, least_elements: int) -> None:
        self.least_elements = least_elements


def size(modes: str, extents: Mapping[str, int], parts: Parts) -> int:
    return math.prod(extents[mode] // parts.get(mode, 1) for mode in modes)


def choose_parts(
    intermediates: Sequence[str],
    steps: Sequence[str],
    extents: Mapping[str, int],
    most_elements: int,
    suggested: Parts,
    shards: Mapping[str, int],
) -> dict[str, int]:
    """Parts that meet the limit at little extra work, and from `suggested` if it can.

    Args:
      steps: for each step, all the modes that it loops over.
      shards: what a mode's parts must stay divisible by, or devices would gather it.
    """

    def largest(parts: Parts) -> int:
        return max((size(modes, extents, parts) for modes in intermediates), default=0)

    attempts: list[tuple[Parts, Mapping[str, int]]] = [({}, {})]
    if shards or suggested:
        attempts.insert(0, ({}, shards) if shards else (suggested, {}))
    for start, grains in attempts:
        for parts in _finer_and_finer(intermediates, steps, extents, start, grains):
            if largest(parts) > most_elements:
                continue
            # Later cuts may have made earlier ones needless.
            for mode in list(parts):
                for factor in _prime_factors(parts[mode]):
                    coarser = {**parts, mode: parts[mode] // factor}
                    if largest(coarser) <= most_elements:
                        parts = coarser
            return {mode: count for mode, count in parts.items() if count > 1}
    raise LimitTooLowError(largest(parts))


def _finer_and_finer(
    intermediates: Sequence[str],
    steps: Sequence[str],
    extents: Mapping[str, int],
    start: Parts,
    grains: Mapping[str, int],
) -> Iterator[dict[str, int]]:
    """Each cut is of a mode of the largest intermediate, whatever the limit."""
    parts = dict(start)
    while math.prod(parts.values()) <= MOST_SLICES:
        yield parts
        sizes = [size(modes, extents, parts) for modes in intermediates]
        peak = max(sizes)
        factors = {
            mode: _prime_factors(width)[0]
            for mode in intermediates[sizes.index(peak)]
            if (width := size(mode, extents, parts) // grains.get(mode, 1)) > 1
        }
        if not factors:
            return
        work = [size(modes, extents, parts) for modes in steps]
        prices = {}
        for mode, factor in factors.items():
            # The steps that lack the mode are repeated for each new part.
            repeated = sum(w for w, m in zip(work, steps, strict=True) if mode not in m)
            growth = math.log1p((factor - 1) * (repeated / max(sum(work), 1)))
            relieved = sum(
                (each / peak) ** 2
                for each, modes in zip(sizes, intermediates, strict=True)
                if mode in modes
            )
            # Of cuts that repeat nothing, the smallest keeps the products broad.
            prices[mode] = growth / relieved, factor, -relieved
        mode = min(prices, key=prices.__getitem__)
        parts = {**parts, mode: parts.get(mode, 1) * factors[mode]}


def _prime_factors(number: int) -> list[int]:
    factors, divisor = [], 2
    while divisor * divisor <= number:
        while number % divisor == 0:
            factors.append(divisor)
            number //= divisor
        divisor += 1
    return [*factors, number] if number > 1 else factors
