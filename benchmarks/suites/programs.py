"""Times whole programs with us and without, and their first calls.

The baseline is a program in plain JAX. A *way* is how it is given to us: rewritten with
`contract`, or unchanged under `accelerate` before its gradient is taken.
"""

import functools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_cutensor
from benchmarks.harness import Options, Report, Suite, agreement, processes, timing
from benchmarks.harness.processes import FirstCall
from benchmarks.harness.report import Row, save
from benchmarks.programs import circuits, tensor_networks, workloads

# These are written only in plain JAX.
_PLAIN = circuits.PROGRAMS | tensor_networks.PROGRAMS
_LIBRARIES = {"tc": ["tensorcircuit"], "pl": ["pennylane"], "varipeps": ["varipeps"]}
_WAYS: dict[str, tuple[workloads.Einsum, workloads.Wrap]] = {
    "plain": (jnp.einsum, workloads.unchanged),
    "contract": (jax_cutensor.contract, workloads.unchanged),
    "accelerate": (jnp.einsum, jax_cutensor.accelerate),
}

_SIZE_LABELS = {
    "dmrg": "bond {}",
    "ctmrg": "χ = {}, D = {}",
    "circuit": "{} qubits",
    "ccsd": "{} virtual orbitals",
    "vmap_mixed": "{} states",
}
_CIRCUITS = {
    "circuit/mid": "einsums under `scan`, 20 qubits",
    "circuit/gpu": "einsums under `scan`, 24 qubits",
    "qaoa/mid": "QAOA with broadcast phases, 20 qubits",
    "given_unitary/mid": "unitary gates as arguments, 20 qubits",
    "given_unitary/gpu": "unitary gates as arguments, 23 qubits",
    "given_generic/mid": "generic gates as arguments, 20 qubits",
    "given_generic/gpu": "generic gates as arguments, 23 qubits",
    "tc_vqe/mid": "tensorcircuit, a VQE on 20 qubits",
    "tc_vqe/gpu": "tensorcircuit, a VQE on 25 qubits",
    "tc_scan/mid": "tensorcircuit, layers under `scan`, 20 qubits",
    "tc_noisy/mid": "tensorcircuit, a noisy `DMCircuit` on 10 qubits",
    "pl_vqe/mid": "PennyLane, a VQE on 20 qubits",
    "pl_vqe/gpu": "PennyLane, a VQE on 23 qubits",
    "pl_classifier/mid": "PennyLane, a classifier of 256 samples on 12 qubits",
    "pl_chemistry/mid": "PennyLane, excitations and 38 Pauli terms, 20 qubits",
}
_SOLVERS = {
    "tebd/gpu": "TEBD, a bond of 256 at a time",
    "tebd_vmap/gpu": "TEBD, with `vmap` over bonds of 128",
    "ipeps/gpu": "the gradient of an iPEPS, through CTMRG with `eigh`",
    "varipeps_move/mid": "variPEPS 1.5, a CTMRG move at D = 4 and χ = 64",
    "tc_mps/mid": "the gradient of tensorcircuit's `MPSCircuit`, 20 qubits, bond 16",
}


class Job(NamedTuple):
    name: str
    size: str
    way: str

    @property
    def baseline(self) -> "Job":
        return self._replace(way="plain")


def _flat_program(job: Job) -> tuple[Callable[..., Any], list[Any]]:
    """It takes and returns plain arrays, so that any process can run it."""
    einsum, before_grad = _WAYS[job.way]
    if job.name in _PLAIN:
        function, arguments = _PLAIN[job.name](job.size, before_grad)
    else:
        jax.config.update("jax_enable_x64", True)
        build = workloads.PROGRAMS[job.name]
        function, arguments = build(einsum, job.size, before_grad)
    leaves, tree = jax.tree.flatten(arguments)
    return lambda *xs: jax.tree.leaves(function(*jax.tree.unflatten(tree, xs))), leaves


def _first_call(job: Job, caches: Path) -> FirstCall:
    os.environ["JAX_CUTENSOR_CACHE_DIR"] = str(caches.joinpath(*job))
    return processes.first_call(*_flat_program(job))


def _compare(job: Job, theirs: FirstCall, ours: FirstCall) -> Row:
    processes.load_libraries()
    _, arguments = _flat_program(job.baseline)
    with jax.enable_x64(True):
        programs = {"jnp": theirs.load(), "ours": ours.load()}
        times = timing.milliseconds(
            {side: timing.jax_batch(f, *arguments) for side, f in programs.items()}
        )
        expected, result = (f(*arguments) for f in programs.values())
    error, correct = agreement.compare(expected, result)
    # TF32 may have spoilt the baseline instead, and a CPU has none.
    if not (correct or agreement.is_double(result)):
        with jax.default_device(jax.devices("cpu")[0]):
            function, arguments = _flat_program(job.baseline)
            error, correct = agreement.compare(jax.jit(function)(*arguments), result)
    return job._asdict() | {
        "device": jax.devices()[0].device_kind,
        "jnp_ms": times["jnp"],
        "ms": times["ours"],
        "jnp_bytes": theirs.temporary_bytes,
        "bytes": ours.temporary_bytes,
        "jnp_seconds": theirs.seconds,
        "cold_seconds": ours.seconds,
        "error": error,
        "correct": correct,
    }


def _first_calls(
    jobs: Sequence[Job], caches: Path, at_once: int
) -> dict[Job, FirstCall]:
    """Each is in a fresh process, as XLA and cuTENSOR keep what they have tuned."""
    with processes.pool(at_once, tasks_each=1) as pool:
        calls = pool.map(_first_call, jobs, [caches] * len(jobs))
        return dict(zip(jobs, calls, strict=True))


def _measure(jobs: Sequence[Job], options: Options) -> Iterator[Row]:
    baselines = dict.fromkeys(job.baseline for job in jobs)
    with tempfile.TemporaryDirectory() as folder:
        calls = _first_calls([*baselines, *jobs], Path(folder), options.jobs)
        warm = _first_calls(jobs if options.warm else [], Path(folder), options.jobs)
    with processes.pool(1, tasks_each=None) as timer:
        for job in jobs:
            row = timer.submit(_compare, job, calls[job.baseline], calls[job]).result()
            yield row | ({"warm_seconds": warm[job].seconds} if warm else {})


def _run(
    theirs: str,
    labels: dict[str, str] | None,
    cases: dict[str, Job],
    options: Options,
    report: Report,
) -> None:
    """A program without `labels` is named in one column, and its size in another."""
    add_row = report.table(
        f"{'program' if labels else 'program | size'} | ms | {theirs} | speed"
        f" | temporaries, MiB | {theirs} | first call, s | {theirs}"
    )
    jobs = [
        job
        for name, job in cases.items()
        if report.can_import(_LIBRARIES.get(name.split("_")[0], []), name)
    ]
    rows, speeds = [], dict[str, list[float]]()
    for row in _measure(jobs, options):
        rows.append(row)
        save(rows, options.output)
        program, size, speed = row["name"], row["size"], row["jnp_ms"] / row["ms"]
        speeds.setdefault(size, []).append(speed)
        name = f"{program}/{size}"
        if labels:
            title = [labels.get(name, name)]
        else:
            parameters = workloads.parameters(program, size)
            title = [program, _SIZE_LABELS[program].format(*parameters)]
        add_row(
            *(*title, row["ms"], row["jnp_ms"], speed),
            *(row["bytes"] >> 20, row["jnp_bytes"] >> 20),
            *(f"{row[side]:.1f}" for side in ("cold_seconds", "jnp_seconds")),
        )
        note = f"{name} differs from plain JAX by {row['error']:.0e}."
        if options.warm:
            note += f" Once tuned, its first call takes {row['warm_seconds']:.1f} s."
        report.check(row["correct"], note, is_noted=True)
    for size, each in speeds.items():
        mean = statistics.geometric_mean(each)
        report.note(f"The mean speed at `{size}` is {mean:.2f}.")


def _suite(way: str, names: Iterable[str], labels: dict[str, str] | None) -> Suite:
    """Each name is a program's and a size's. `--size` gives all of them another."""
    full = {name: Job._make([*name.split("/"), way]) for name in names}
    cases = {"full": full}
    for size in circuits.SIZES if labels else workloads.SIZES:
        cases[size] = {f"{x.name}/{size}": x._replace(size=size) for x in full.values()}
    theirs = "`jnp.einsum`'s" if way == "contract" else "plain JAX's"
    options: dict[str, Any] = {
        "--jobs": processes.JOBS_OPTION,
        "--warm": {"action": "store_true", "help": "repeat first calls, once tuned"},
        "--output": {"type": Path, "help": "also write the rows as JSON lines"},
    }
    return Suite(functools.partial(_run, theirs, labels), cases, options)


def _at(sizes: str, programs: Iterable[str] = workloads.PROGRAMS) -> list[str]:
    return [f"{program}/{size}" for program in programs for size in sizes.split()]


CONTRACT = _suite("contract", _at("mid gpu"), None)
SIZES = _suite("contract", _at("tiny small modest big"), None)
ACCELERATE = _suite(
    "accelerate", _at("mid gpu", ["dmrg", "ctmrg", "ccsd", "vmap_mixed"]), None
)
CIRCUITS = _suite("accelerate", _CIRCUITS, _CIRCUITS)
SOLVERS = _suite("accelerate", _SOLVERS, _SOLVERS)
