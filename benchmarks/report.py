"""Prints and stores the rows that `benchmarks.pairs` measures."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.contenders import BASELINE, OURS

Row = dict[str, Any]


def save(rows: Sequence[Row], path: Path) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def heading(names: Sequence[str]) -> str:
    cells = "".join(f" | {name[-8:]:>8} ms speed   MiB floor   error" for name in names)
    return f"{'case':38}{cells} | route"


def line(row: Row) -> str:
    cells, notes = [], []
    baseline = row["results"][BASELINE].get("ms")
    for name, result in row["results"].items():
        if "failure" in result:
            cells.append(f"{'-':>37}")
            notes.append(f"{name}: {result['failure']}")
            continue
        speed = f"{baseline / result['ms']:.2f}" if baseline else "-"
        memory = result["temporary_bytes"]
        mebibytes = "-" if memory is None else f"{memory / 2**20:.0f}"
        share = row["floor_ms"] / result["ms"]
        cells.append(
            f"{result['ms']:11.3f} {speed:>5} {mebibytes:>5} {share:5.0%} "
            f"{result['sampled_error']:7.1e}"
        )
        if not result["correct"]:
            notes.append(f"{name}: WRONG by {result['error']:.1e}")
    routes = [r.get("route", "-") for name, r in row["results"].items() if name in OURS]
    return " | ".join([f"{row['name']:38}", *cells, " ".join(routes), *notes])


def summary(rows: Sequence[Row]) -> list[str]:
    """For each suite and contender, over the cases that it and jnp got right."""
    lines = []
    for suite in dict.fromkeys(row["suite"] for row in rows):
        for name in rows[0]["results"]:
            both = [
                (row["results"][name], row["results"][BASELINE], row["floor_ms"])
                for row in rows
                if row["suite"] == suite
                and all(
                    row["results"][side].get("correct") for side in (name, BASELINE)
                )
            ]
            if not both:
                continue
            speeds = [theirs["ms"] / ours["ms"] for ours, theirs, _ in both]
            losses = sum(
                ours["ms"] > max(1.05 * theirs["ms"], theirs["ms"] + 0.01)
                for ours, theirs, _ in both
            )
            share = statistics.geometric_mean(
                floor / ours["ms"] for ours, _, floor in both
            )
            memory = sum(ours["temporary_bytes"] or 0 for ours, _, _ in both)
            lines.append(
                f"{suite}, {name}: {len(both)} cases, geometric mean "
                f"{statistics.geometric_mean(speeds):.3f}x, worst {min(speeds):.2f}x, "
                f"{losses} slower by over 5% and 10 µs, "
                f"{share:.0%} of the floor, temporaries {memory / 2**30:.2f} GiB"
            )
    return lines
