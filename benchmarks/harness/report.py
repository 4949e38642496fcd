"""Prints a suite's results as Markdown, and stores rows for the plots."""

import importlib.util
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]


class Report:
    """Tables, then notes, then the machine's name. A child process can continue it.

    The first table is printed as it is measured, so that a run that is cut short keeps
    its rows. The rest wait for `finish`.
    """

    def __init__(self) -> None:
        self.device = ""
        self._tables: dict[str, list[str]] = {}
        self._notes: list[str] = []
        self._values: dict[str, float] = {}
        self._has_failed = self._has_skipped = False

    def table(self, heading: str) -> Callable[..., None]:
        """Takes columns as in "case | ms", and returns a function that adds a row."""
        columns, lines = heading.split(" | "), self._tables.setdefault(heading, [])

        def add_row(*cells: Any) -> None:
            assert len(cells) == len(columns), (cells, columns)
            new = [] if lines else [_line(columns), "|---" * len(columns) + "|"]
            lines.extend(new := [*new, _line(cells)])
            if heading == next(iter(self._tables)):
                print(*new, sep="\n", flush=True)

        return add_row

    def note(self, text: str) -> None:
        self._notes.append(f"- {text}")

    def check(self, is_correct: Any, finding: str, *, is_noted: bool = False) -> None:
        """A fault is always noted, and is also told at once."""
        if not is_correct:
            self._has_failed = True
            print(f"WRONG: {finding}", file=sys.stderr, flush=True)
        if is_noted or not is_correct:
            self.note(finding if is_correct else f"**WRONG**: {finding}")

    def agree(self, name: str, value: float, tolerance: float) -> None:
        """Checks a value against the first one that was given that name."""
        gap = abs(value / self._values.setdefault(name, value) - 1)
        self.check(gap < tolerance, f"the {name} differ by {gap:.0e}")

    def can_import(self, libraries: Sequence[str], case: str) -> bool:
        """If it cannot, a note says that the case is left out."""
        missing = [x for x in libraries if not importlib.util.find_spec(x)]
        if missing:
            self.skip(f"{case} is left out, as it needs {' and '.join(missing)}.")
        return not missing

    def skip(self, reason: str) -> None:
        self._has_skipped = True
        self.note(reason)

    def finish(self) -> int:
        """Prints the rest. It returns 1 for a wrong result, or if all was skipped."""
        for lines in filter(None, [*[*self._tables.values()][1:], self._notes]):
            print("", *lines, sep="\n")
        print(f"\nMeasured with {self.device}. The host is {_processor()}.")
        is_empty = self._has_skipped and not any(self._tables.values())
        return int(self._has_failed or is_empty)


def figure(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def scientific(value: float, decimals: int = 1) -> str:
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.{decimals}e}")


def _line(cells: Sequence[Any]) -> str:
    texts = [figure(x) if isinstance(x, float) else str(x) for x in cells]
    return "|" + "".join(f" {x} |" if x else " |" for x in texts)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{found[1] if found else platform.processor()}, {os.cpu_count()} cores"


def save(rows: Sequence[Row], path: Path | None) -> None:
    if path:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(*paths: Path) -> list[Row]:
    return [json.loads(x) for path in paths for x in path.read_text().splitlines()]
