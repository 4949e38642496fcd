"""Draws the manual's two plots, from the rows that a suite's `--output` writes."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib import figure, ticker

from benchmarks.harness import report
from benchmarks.programs import workloads

_COLOUR = "#1f5fa8"
_SPEEDS = [1, 1.5, 2, 3, 5, 8]
_SERIES = {
    "tuned": ("tuned", "o", _COLOUR),
    "untuned": ("autotune=False", "x", "#d9730d"),
}


def _read(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[list[report.Row], Path]:
    parser.add_argument("rows", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args(argv)
    return report.load(*arguments.rows), arguments.output


def speed(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Each pair's speed against `jnp.einsum`, at the default route and precision."""
    rows, output = _read(parser, argv)
    suites: dict[str, list[dict[str, float]]] = {}
    for row in rows:
        ms = {
            name: result["ms"]
            for name, result in row["results"].items()
            if result.get("correct")
        }
        if "jnp" in ms and "tuned" in ms and not row["changes"]:
            speeds = {name: ms["jnp"] / ms[name] for name in _SERIES if name in ms}
            suites.setdefault(row["suite"], []).append(speeds)
    if not suites:
        parser.error("no row is a correct run at the default route and precision")

    plot = figure.Figure(figsize=(11, 3.6), layout="constrained")
    widths = [len(cases) + 12 for cases in suites.values()]
    (panels,) = plot.subplots(
        1, len(suites), sharey=True, squeeze=False, width_ratios=widths
    )
    for panel, (suite, cases) in zip(panels, suites.items(), strict=True):
        cases.sort(key=lambda speeds: speeds["tuned"])
        for name, (label, marker, colour) in _SERIES.items():
            values = [speeds.get(name, float("nan")) for speeds in cases]
            panel.plot(values, marker, color=colour, markersize=4, label=label)
        mean = statistics.geometric_mean(speeds["tuned"] for speeds in cases)
        panel.set(title=f"{suite}\nmean {mean:.2f}", xticks=[], yscale="log")
        panel.axhline(1, color="grey", linewidth=0.8, zorder=0)
    panels[0].set_ylabel("times as fast as jnp.einsum")
    panels[0].set_yticks([1, 2, 5, 10, 20], labels=["1", "2", "5", "10", "20"])
    panels[0].yaxis.set_minor_formatter(ticker.NullFormatter())
    panels[0].legend(frameon=False)
    plot.supxlabel(f"cases, sorted, on an {rows[0]['device']}", fontsize="medium")
    plot.savefig(output, dpi=130)
    return 0


def sizes(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Each program's speed against its size."""
    rows, output = _read(parser, argv)
    speeds: dict[str, dict[int, float]] = {}
    for row in rows:
        if row["name"] in workloads.PROGRAMS and row["correct"]:
            size, *_ = workloads.parameters(row["name"], row["size"])
            speeds.setdefault(row["name"], {})[size] = row["jnp_ms"] / row["ms"]
    if not speeds:
        parser.error("no row is a correct run of one of the five programs")

    plot = figure.Figure(figsize=(11, 3.2), layout="constrained")
    (panels,) = plot.subplots(1, len(speeds), sharey=True, squeeze=False)
    for panel, (name, by_size) in zip(panels, speeds.items(), strict=True):
        ticks, values = zip(*sorted(by_size.items()), strict=True)
        panel.plot(values, "o-", color=_COLOUR, markersize=4)
        panel.set(title=name, xlabel=workloads.PARAMETERS[name][0], yscale="log")
        panel.set_xticks(range(len(ticks)), labels=map(str, ticks))
        panel.axhline(1, color="grey", linewidth=0.8, zorder=0)
        panel.grid(axis="y", alpha=0.25)
    panels[0].set_ylabel("times as fast as jnp.einsum")
    panels[0].set_yticks(_SPEEDS, labels=map(str, _SPEEDS))
    panels[0].yaxis.set_minor_locator(ticker.NullLocator())
    plot.supxlabel(f"whole programs on an {rows[0]['device']}", fontsize="medium")
    plot.savefig(output, dpi=130)
    return 0
