"""Prints a case file of random pairs, to test the selection on what it has not seen."""

import argparse
import json
import random
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.programs.case import Case

_ALIKE = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_DTYPES = [
    *((name, name) for name in _ALIKE),
    ("complex64", "float32"),
    ("float64", "complex128"),
]


class Scale(NamedTuple):
    """Each range is of logarithms to base 2."""

    elements: tuple[int, int]  # Of the first operand, roughly.
    bytes: tuple[int, int]
    highest_rank: int


SCALES = {
    "large": Scale((22, 27), (25, 31), 28),
    "modest": Scale((13, 21), (17, 25), 20),
}


def _attempt(
    rng: random.Random, rank: int, dtypes: tuple[str, str], scale: Scale
) -> Case:
    """A pair whose first operand has `rank` modes. Its size is left to chance."""
    summed = rng.randint(1, max(1, min(rank - 1, rank // 2)))
    batch = rng.choice([0, 0, 1, 2]) if rank - summed > 2 else 0
    new = rng.randint(1, summed + 1)
    modes = list(string.ascii_letters[: rank + new])
    typical = 2 ** (rng.uniform(*scale.elements) / rank)

    def spread() -> float:
        return 2 ** rng.uniform(-1.2, 1.2) if rank < 16 else rng.uniform(0.8, 1.3)

    extents = {mode: max(2, round(typical * spread())) for mode in modes}
    lhs = rng.sample(modes[:rank], rank)
    rhs = modes[: summed + batch] + modes[rank:]
    rng.shuffle(rhs)
    # Either shuffled, or in the first operand's order with the new modes put anywhere.
    out = [mode for mode in lhs if mode not in modes[:summed]]
    for mode in modes[rank:]:
        out.insert(rng.randint(0, len(out)), mode)
    if rng.random() < 0.4:
        rng.shuffle(out)
    subscripts = f"{''.join(lhs)},{''.join(rhs)}->{''.join(out)}"
    shapes = tuple(tuple(extents[mode] for mode in term) for term in (lhs, rhs))
    return Case("random", "", subscripts, shapes, dtypes)


def draw(seed: int, count: int, scale: Scale = SCALES["large"]) -> list[dict[str, Any]]:
    """Pairs with ranks spread evenly on a log scale."""
    least, most = (2**exponent for exponent in scale.bytes)
    rng = random.Random(seed)
    cases = []
    for index in range(count):
        rank = round(2 * (scale.highest_rank / 2) ** (index / max(count - 1, 1)))
        dtypes = _DTYPES[index % len(_DTYPES)]
        if rank > 25:  # In a wider type, it could not fit.
            dtypes = _DTYPES[index % 3]
        case = _attempt(rng, rank, dtypes, scale)
        while not (least < case.bytes <= most and case.flops < 1e12):
            case = _attempt(rng, rank, dtypes, scale)
        name = f"{index}_rank{rank}_{'_'.join(dict.fromkeys(dtypes))}"
        entry = {"name": name, "subscripts": case.subscripts, "shapes": case.shapes}
        cases.append(entry | {"dtypes": dtypes})
    return cases


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=36)
    parser.add_argument(
        "--scale",
        choices=SCALES,
        default="large",
        help="large is 32 MiB to 2 GiB, and modest 128 KiB to 32 MiB",
    )
    arguments = parser.parse_args(argv)
    print(json.dumps(draw(arguments.seed, arguments.count, SCALES[arguments.scale])))
    return 0
