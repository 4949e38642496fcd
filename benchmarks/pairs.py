"""Checks and times the pairs in case files, beside jnp.einsum and torch.einsum."""

import argparse
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks import case as cases
from benchmarks import contenders, report, timing
from benchmarks.supervisor import Guard, Limits, supervise
from jax_cutensor._errors import first_line


def _floor_ms(case: cases.Case, precision: str, scratch: Path) -> float:
    def once(name: str, measure: Callable[[], float]) -> float:
        """Kept in a file, so that every case has the same ceilings after a restart."""
        if not (scratch / name).exists():
            (scratch / name).write_text(str(measure()))
        return float((scratch / name).read_text())

    real = jnp.finfo(case.dtype).dtype.name
    bytes_per_ms = once("bandwidth", timing.bytes_per_ms)
    flops_per_ms = once(real, lambda: timing.flops_per_ms(real, precision))
    return max(case.bytes / bytes_per_ms, case.flops / flops_per_ms)


def _measure(
    names: Sequence[str],
    precision: str,
    spare_jnp: bool,
    scratch: Path,
    case: cases.Case,
    guard: Guard,
) -> report.Row:
    jax.config.update("jax_enable_x64", True)
    floor = _floor_ms(case, precision, scratch)
    operands = case.operands()
    failures, ready = dict(guard.failures), {}
    if spare_jnp and case.may_hang_xla:
        failures[contenders.BASELINE] = "not tried"
    for name in names:
        if name in failures:
            continue
        try:
            with guard.attempt(name):
                ready[name] = contenders.prepare(name, case, operands, precision)
        except (RuntimeError, ValueError, TypeError, BufferError) as error:
            failures[name] = first_line(error)[:120]

    times = timing.milliseconds({name: entry.batch for name, entry in ready.items()})
    results: report.Row = {name: {"failure": failures.get(name)} for name in names}
    for name, entry in ready.items():
        sampled_error, error_size = case.errors(
            entry.result, ready.get(contenders.BASELINE, entry).result
        )
        results[name] = {
            "ms": times[name],
            "temporary_bytes": entry.temporary_bytes,
            "compile_seconds": entry.compile_seconds,
            "route": entry.route,
            "error": error_size,
            "sampled_error": sampled_error,
            "correct": error_size < case.tolerance(precision),
        }
    return {
        "suite": case.suite,
        "name": case.name,
        "device": jax.devices()[0].device_kind,
        "precision": precision,
        "floor_ms": floor,
        "results": results,
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.pairs", description=__doc__
    )
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        type=Path,
        help="JSON lists of {name, subscripts, shapes, dtypes}",
    )
    add(
        "--route",
        action="append",
        choices=contenders.OURS,
        help="repeatable; default auto",
    )
    add("--precision", default="default", choices=["default", "highest"])
    add("--only", default="", metavar="REGEX", help="run the cases whose name matches")
    add("--no-torch", action="store_true", help="leave torch.einsum out")
    add(
        "--spare-jnp",
        action="store_true",
        help="leave jnp.einsum out of real cases with an operand of rank 10 or more",
    )
    add(
        "--compile-seconds", type=float, default=60, help="time allowed for one compile"
    )
    add(
        "--compile-gib",
        type=float,
        default=12,
        help="host memory allowed for one compile",
    )
    add("--output", type=Path, help="also write each row to this file, as JSON lines")
    arguments = parser.parse_args(argv)

    try:
        chosen = [
            c
            for path in arguments.files
            for c in cases.load(path)
            if re.search(arguments.only, c.name)
        ]
    except (OSError, ValueError, KeyError, TypeError, re.error) as error:
        parser.error(f"cannot read the cases: {error!r}")
    if not chosen:
        parser.error("no case matches")
    ours = arguments.route or ["auto"]
    names = [contenders.BASELINE, *ours]
    if contenders.has_torch() and not arguments.no_torch:
        names.append("torch")
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")

    limits = Limits(arguments.compile_seconds, int(arguments.compile_gib * 2**30))
    rows = []
    print(report.heading(names))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("JAX_CUTENSOR_CACHE_DIR", scratch)  # Tune afresh.
        work = functools.partial(
            _measure, names, arguments.precision, arguments.spare_jnp, Path(scratch)
        )
        for row in supervise(work, chosen, limits):
            rows.append(row)
            print(report.line(row), flush=True)
            if arguments.output:
                report.save(rows, arguments.output)
    print(
        f"\n{rows[0]['device']}, precision={arguments.precision}",
        *report.summary(rows),
        sep="\n",
    )
    return int(
        not all(row["results"][name].get("correct") for row in rows for name in ours)
    )


if __name__ == "__main__":
    sys.exit(main())
