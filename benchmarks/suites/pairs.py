"""Checks and times large pairs beside `jnp.einsum`, in a supervised child process."""

import collections
import dataclasses
import functools
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

import jax_cutensor
from benchmarks.harness import Options, Report, Suite, overridden, timing
from benchmarks.harness.report import Row, save, scientific
from benchmarks.harness.supervisor import Guard, Limits, supervise
from benchmarks.programs.case import FOLDER, Case, load, parse
from benchmarks.tools import draw
from jax_cutensor._errors import first_line

_ROUTES = {"kernel": "kernel", "emulated": "emulated", "contract": "cutensor"}


class Setting(NamedTuple):
    route: str = "auto"
    precision: str = "default"
    ours: tuple[str, ...] = ("tuned", "untuned")

    def changes(self) -> dict[str, str]:
        both = {"route": self.route, "precision": self.precision}
        return {key: x for key, x in both.items() if x != self._field_defaults[key]}


Job = tuple[Setting, Case]


def _prepare(name: str, case: Case, operands: list[Any], setting: Setting) -> Any:
    """A contender's compiled program, its result, and the route that it takes."""
    options: Any = {"route": setting.route, "autotune": name == "tuned"}
    einsum: Any = jnp.einsum if name == "jnp" else jax_cutensor.contract
    function = functools.partial(einsum, case.subscripts, precision=setting.precision)
    with jax_cutensor.options(**options):
        lowered = jax.jit(function).lower(*operands)
        compiled = lowered.compile()
    result, text = compiled(*operands).block_until_ready(), lowered.as_text()
    routes = (x for call, x in _ROUTES.items() if f"@jax_cutensor_{call}" in text)
    return compiled, result, next(routes, "xla")


def _floor_ms(case: Case, precision: str, scratch: Path) -> float:
    def once(name: str, measure: Callable[[], float]) -> float:
        """Kept in a file, so that every case has the same ceilings after a restart."""
        if not (scratch / name).exists():
            (scratch / name).write_text(str(measure()))
        return float((scratch / name).read_text())

    real = jnp.finfo(case.dtype).dtype.name
    bytes_per_ms = once("bandwidth", timing.bytes_per_ms)
    flops_per_ms = once(real, lambda: timing.flops_per_ms(real, precision))
    return max(case.bytes / bytes_per_ms, case.flops / flops_per_ms)


def _measure(setting: Setting, scratch: Path, case: Case, guard: Guard) -> Row:
    names, precision = ["jnp", *setting.ours], setting.precision
    jax.config.update("jax_enable_x64", True)
    floor = _floor_ms(case, precision, scratch)
    operands = case.operands()
    failures, ready = dict(guard.failures), {}
    if case.may_hang_xla:
        failures["jnp"] = "not tried"
    for name in names:
        if name in failures:
            continue
        try:
            with guard.attempt(name):
                ready[name] = _prepare(name, case, operands, setting)
        except (RuntimeError, ValueError, TypeError, BufferError) as error:
            failures[name] = first_line(error)[:120]

    times = timing.milliseconds(
        {name: timing.jax_batch(f, *operands) for name, (f, _, _) in ready.items()}
    )
    results: Row = {name: {"failure": failures.get(name)} for name in names}
    for name, (compiled, result, route) in ready.items():
        peer = ready["jnp"][1] if "jnp" in ready else result
        sampled_error, error_size = case.errors(result, peer)
        results[name] = {
            "ms": times[name],
            "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
            "route": route,
            "error": error_size,
            "sampled_error": sampled_error,
            "correct": error_size < case.tolerance(precision),
        }
    return {
        "suite": case.suite,
        "name": case.name,
        "title": case.title,
        "device": jax.devices()[0].device_kind,
        "changes": setting.changes(),
        "floor_ms": floor,
        "results": results,
    }


def _rows(jobs: dict[str, Job], options: Options, report: Report) -> Iterator[Row]:
    """Each setting has a child of its own, which tunes and finds the floor afresh."""
    limits = Limits(options.compile_seconds, int(options.compile_gib * 2**30))
    rows = []
    for setting, group in itertools.groupby(jobs, lambda name: jobs[name][0]):
        cases = {name: jobs[name][1] for name in group}
        with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ):
            os.environ.setdefault("JAX_CUTENSOR_CACHE_DIR", scratch)
            work = functools.partial(_measure, setting, Path(scratch))
            measured = supervise(work, [*cases.values()], limits)
            for name, row in zip(cases, measured, strict=True):
                for side, result in row["results"].items():
                    fault = result.get("failure") or f"off by {result.get('error')}"
                    if side != "jnp":
                        report.check(result.get("correct"), f"{name}, {side}: {fault}")
                    elif not result.get("correct"):
                        report.note(f"{name}, `jnp.einsum`: {fault}")
                rows.append(row)
                save(rows, options.output)
                yield row


def _run_pairs(jobs: dict[str, Job], options: Options, report: Report) -> None:
    add_case = report.table("case | ms | speed | of the floor")
    add_suite = report.table(
        "suite | cases | mean | worst | with `autotune=False`: mean | worst"
        " | temporaries, GiB | `jnp.einsum`'s"
    )
    suites: dict[str, list[Row]] = {}
    for name, row in zip(jobs, _rows(jobs, options, report), strict=True):
        changes = (f'`{key}="{x}"`' for key, x in row["changes"].items())
        suites.setdefault(", ".join([row["suite"], *changes]), []).append(row)
        ours, theirs = row["results"]["tuned"], row["results"]["jnp"]
        if ms := ours.get("ms"):
            speed = theirs["ms"] / ms if "ms" in theirs else ""
            share = f"{row['floor_ms'] / ms:.0%}"
            add_case(f"`{name}`, on {ours['route']}", ms, speed, share)

    for title, rows in suites.items():
        if not (right := _both_right(rows, "tuned")):
            continue
        count = f"{len(right)}" + f" of {len(rows)}" * (len(right) < len(rows))
        speeds = _speeds(title, rows, "tuned", report)
        speeds += _speeds(f"{title}, without tuning", rows, "untuned", report)
        memory = (
            sum(row["results"][side]["temporary_bytes"] for row in right) / 2**30
            for side in ("tuned", "jnp")
        )
        add_suite(title, count, *speeds, *(f"{x:.1f}" for x in memory))


def _both_right(rows: Sequence[Row], side: str) -> list[Row]:
    def is_right(row: Row, name: str) -> bool:
        return bool(row["results"].get(name, {}).get("correct"))

    return [row for row in rows if is_right(row, side) and is_right(row, "jnp")]


def _speeds(title: str, rows: list[Row], side: str, report: Report) -> list[str]:
    """The mean and the worst, over the cases that both sides got right."""
    if not (rows := _both_right(rows, side)):
        return ["", ""]
    times = [(row["results"][side]["ms"], row["results"]["jnp"]["ms"]) for row in rows]
    losses = sum(ours > max(1.05 * theirs, theirs + 0.01) for ours, theirs in times)
    shares = [row["floor_ms"] / row["results"][side]["ms"] for row in rows]
    routes = collections.Counter(row["results"][side]["route"] for row in rows)
    report.note(
        f"{title}: {statistics.geometric_mean(shares):.0%} of the floor, and at worst "
        f"{min(shares):.0%}; {losses} slower by over 5% and 10 µs; "
        + ", ".join(f"{count} on {route}" for route, count in routes.most_common())
    )
    speeds = [theirs / ours for ours, theirs in times]
    return [f"{x:.2f}" for x in (statistics.geometric_mean(speeds), min(speeds))]


def _run_products(jobs: dict[str, Job], options: Options, report: Report) -> None:
    add_row = report.table(
        "product | ms | speed | error | `jnp.einsum`'s"
        " | temporaries, MiB | `jnp.einsum`'s"
    )
    for row in _rows(jobs, options, report):
        ours, theirs = both = row["results"]["tuned"], row["results"]["jnp"]
        if "ms" in ours and "ms" in theirs:
            add_row(
                row["title"],
                *(ours["ms"], theirs["ms"] / ours["ms"]),
                *(scientific(x["sampled_error"]) for x in both),
                *(f"{x['temporary_bytes'] / 2**20:.0f}" for x in both),
            )
            report.note(f"{row['name']} runs on {ours['route']}.")


def _jobs(sets: list[tuple[Setting, list[Case]]], options: Options) -> dict[str, Job]:
    """At the size tiny, each set has only its first case, with short axes."""
    jobs: dict[str, Job] = {}
    for setting, cases in sets:
        setting = overridden(setting, options)
        if options.size == "tiny":
            cases = [_shrunk(case) for case in cases[:1]]
        for case in cases:
            prefix = "-".join([case.suite, *setting.changes().values()])
            jobs.setdefault(f"{prefix}/{case.name}", (setting, case))
    return jobs


def _shrunk(case: Case) -> Case:
    shapes = tuple(tuple(min(x, 8) for x in shape) for shape in case.shapes)
    return dataclasses.replace(case, shapes=shapes, title=f"{shapes}")


def _pairs(options: Options) -> dict[str, Job]:
    if options.cases:
        try:
            return _jobs([(Setting(), load(path)) for path in options.cases], options)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"cannot read the cases: {error!r}") from None
    physics = load(FOLDER / "physics.json")
    sets = [
        (Setting(), physics),
        (Setting(), load(FOLDER / "awkward.json")),
        (Setting(), parse("random", draw.draw(seed=1, count=32))),
        (Setting(precision="highest", ours=("tuned",)), physics),
        (Setting(route="cutensor"), physics),
    ]
    # A CPU has no cuTENSOR.
    return _jobs(sets[:-1] if options.size == "tiny" else sets, options)


def _products(options: Options) -> dict[str, Job]:
    return _jobs([(Setting(ours=("tuned",)), load(FOLDER / "products.json"))], options)


_OPTIONS: dict[str, dict[str, Any]] = {
    "--route": {"choices": ["auto", "cutensor", "kernel", "xla"]},
    "--precision": {"choices": ["default", "highest"]},
    "--compile-seconds": {"type": float, "default": 60, "help": "for one compile"},
    "--compile-gib": {"type": float, "default": 12, "help": "of host memory, likewise"},
    "--output": {"type": Path, "help": "also write the rows as JSON lines"},
}
_FORMAT = "JSON lists of {name, subscripts, shapes, dtypes}, to run instead"
_FILES = {"nargs": "+", "type": Path, "help": _FORMAT}
PAIRS = Suite(_run_pairs, _pairs, _OPTIONS | {"--cases": _FILES})
PRODUCTS = Suite(_run_products, _products, _OPTIONS)
