"""Plots each program's speed against its size, from `benchmarks.programs`'s rows."""

import argparse
from pathlib import Path

from matplotlib import figure, ticker

from benchmarks import report, workloads

_COLOUR = "#1f5fa8"
_SPEEDS = [1, 1.5, 2, 3, 5, 8]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.plot_sizes", description=__doc__
    )
    parser.add_argument("rows", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()

    rows = [row for path in arguments.rows for row in report.load(path)]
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
        sizes, values = zip(*sorted(by_size.items()), strict=True)
        panel.plot(values, "o-", color=_COLOUR, markersize=4)
        panel.set(title=name, xlabel=workloads.PARAMETERS[name][0], yscale="log")
        panel.set_xticks(range(len(sizes)), labels=map(str, sizes))
        panel.axhline(1, color="grey", linewidth=0.8, zorder=0)
        panel.grid(axis="y", alpha=0.25)
    panels[0].set_ylabel("times as fast as jnp.einsum")
    panels[0].set_yticks(_SPEEDS, labels=map(str, _SPEEDS))
    panels[0].yaxis.set_minor_locator(ticker.NullLocator())
    plot.supxlabel(f"whole programs on an {rows[0]['device']}", fontsize="medium")
    plot.savefig(arguments.output, dpi=130)


if __name__ == "__main__":
    main()
