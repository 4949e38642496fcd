"""`python -m benchmarks`, at toy sizes. Nothing here asserts a speed."""

import argparse
import contextlib
import functools
import importlib
import json
import re
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.__main__ import SUITES, TOOLS, main
from benchmarks.harness import Suite, report
from benchmarks.harness.supervisor import Limits, supervise
from benchmarks.programs import case, tensor_networks
from benchmarks.programs.workloads import PROGRAMS
from benchmarks.suites import pairs, solvers
from benchmarks.tools import draw, fit
from jax_cutensor import accelerate, contract
from tests.helpers import assert_close

TOY = {
    "name": "toy",
    "subscripts": "asbz,tsz->atb",
    "shapes": [[5, 2, 7, 3], [4, 2, 3]],
    "dtypes": ["complex64", "float32"],
}


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command, and returns what it printed. Child processes use the CPU."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")

    def run(command, *flags, status=0):
        try:
            found = main([*command.split(), *map(str, flags)])
        except SystemExit as stop:
            found = stop.code
        output = "".join(capsys.readouterr())
        assert found == status, output
        return output

    return run


def tables(output):
    """The cells of each Markdown table's rows, without its heading."""
    return [
        [[x.strip() for x in line.split("|")[1:-1]] for line in block.splitlines()[2:]]
        for block in output.split("\n\n")
        if block.startswith("|")
    ]


def write_cases(folder, *cases):
    (folder / "toys.json").write_text(json.dumps(cases))
    return folder / "toys.json"


def test_the_command_lists_the_suites_with_their_sections(run):
    listing = run("")
    manual = Path(case.__file__).parents[2] / "docs" / "performance.md"
    text = manual.read_text(encoding="utf-8").replace("`", "")
    for section, suites in SUITES.items():
        assert f"## {section}\n" in text
        assert all(re.search(f"^{x} +{section} ", listing, re.M) for x in suites)
    assert all(f"\n{name} " in listing for name in TOOLS)


def test_every_suite_has_cases_at_both_sizes(run):
    for name in (name for suites in SUITES.values() for name in suites):
        assert run(name, "--list").strip()
        assert run(name, "--list", "--size=tiny").strip()


@pytest.mark.parametrize(
    ("command", "cases"),
    [
        ("programs --only ccsd dmrg/gpu", "dmrg/gpu ccsd/mid ccsd/gpu"),
        ("circuits --only *_vqe --size tiny", "tc_vqe/tiny pl_vqe/tiny"),
        ("sums --only gate --only ragged", "gate ragged"),
    ],
)
def test_cases_are_chosen_by_name_or_pattern(run, command, cases):
    assert run(command, "--list").split() == cases.split()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("nothing", "invalid choice: 'nothing'"),
        ("sums --only gat", "no case matches 'gat'. The cases are: gate, "),
        ("circuits --size small", "invalid choice: 'small'"),
        ("pairs --cases missing.json", "cannot read the cases"),
        ("solvers --cases lu:float32:1x4x4", "expected cases like"),
        ("sweeps --sites 5", "--sites must be even"),
    ],
)
def test_bad_options_are_refused(run, command, message):
    assert message in run(command, status=2)


def run_toy_suite(measure):
    suite = Suite(lambda _, __, report: measure(report), {"full": {"toy": None}})
    return suite(argparse.ArgumentParser(), [])


def test_a_suite_prints_markdown_and_then_the_device(capsys):
    def measure(report):
        first, second = report.table("case | ms | MiB"), report.table("speed")
        report.note("A note.")
        second(1228.4)
        first("one", 0.53849, 72)
        first("two", 99.96, "")

    assert run_toy_suite(measure) == 0
    *blocks, machine = capsys.readouterr().out.split("\n\n")
    assert blocks == [
        "| case | ms | MiB |\n|---|---|---|\n| one | 0.538 | 72 |\n| two | 100 | |",
        "| speed |\n|---|\n| 1228 |",
        "- A note.",
    ]
    assert jax.devices()[0].device_kind in machine


@pytest.mark.parametrize(("value", "status"), [(1.001, 0), (1.1, 1), (np.nan, 1)])
def test_a_suite_fails_if_results_disagree(capsys, value, status):
    def measure(report):
        report.agree("energies", 1.0, 0.01)
        report.agree("energies", value, 0.01)

    assert run_toy_suite(measure) == status
    assert ("**WRONG**: the energies differ" in capsys.readouterr().out) == status


def test_a_suite_fails_if_all_its_cases_lack_a_library(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tenpy", None)
    assert "left out, as it needs tenpy" in run("sweeps --only tenpy", status=1)


def test_pairs(run, tmp_path):
    gate = {
        "name": "gate",
        "subscripts": "abcdefghij,Aa->Abcdefghij",
        "shapes": [[2] * 10, [2, 2]],
        "dtypes": ["float32", "float32"],
    }
    rows = tmp_path / "rows.jsonl"
    output = run("pairs", "--output", rows, "--cases", write_cases(tmp_path, gate, TOY))
    cases, (summary,) = tables(output)
    assert (len(cases), summary[:2]) == (2, ["toys", "1 of 2"])
    spared, tried = (row["results"] for row in report.load(rows))
    assert spared["jnp"] == {"failure": "not tried"}
    assert [result["correct"] for result in tried.values()] == [True] * 3


def test_a_pair_that_cannot_run_is_reported(run, monkeypatch):
    def unsupervised(work, jobs, limits):
        guard = types.SimpleNamespace(failures={}, attempt=contextlib.nullcontext)
        return (work(job, guard) for job in jobs)

    monkeypatch.setattr(pairs, "supervise", unsupervised)
    monkeypatch.setattr(pairs, "_floor_ms", lambda *_: 1.0)
    with jax.default_device(jax.devices("cpu")[0]):
        output = run("products --size tiny --route cutensor", status=1)
    assert "not for an NVIDIA GPU" in output


def test_the_check_notices_a_wrong_result():
    toy = case.Case("", "", TOY["subscripts"], ((5, 2, 7, 3), (4, 2, 3)), TOY["dtypes"])
    right = jnp.einsum(toy.subscripts, *toy.operands())
    assert toy.errors(right, right)[1] < toy.tolerance("highest")
    assert toy.errors(right.conj(), right.conj())[1] > 0.1
    assert toy.errors(right.at[2, 1, 3].set(99), right)[1] > 0.1


def test_the_check_notices_a_few_wrong_entries_among_many():
    outer = case.Case("", "", "i,j->ij", ((2048,), (2048,)), ("float32", "float32"))
    right = jnp.einsum(outer.subscripts, *outer.operands())
    assert outer.errors(right.at[0, :4].add(1), right)[1] > outer.tolerance("default")


def test_a_case_with_no_output_is_refused():
    with pytest.raises(ValueError, match="toy: expected subscripts like"):
        case.Case("", "toy", "ij,jk", ((2, 2), (2, 2)), ("float32", "float32"))


# In a module of its own, so that each child is spared the import of JAX.
MISBEHAVING = """
import os, time

def misbehave(job, guard):
    if job in guard.failures:
        return guard.failures[job]
    with guard.attempt(job):
        if job == "crash":
            os._exit(1)
        ballast = b"1" * (2**28 if job == "swell" else 1)
        time.sleep(0 if job == "work" else 60)
    return len(ballast)
"""


def test_the_supervisor_survives_what_a_compiler_may_do(tmp_path, monkeypatch):
    (tmp_path / "misbehaving.py").write_text(MISBEHAVING)
    monkeypatch.syspath_prepend(tmp_path)
    misbehave = importlib.import_module("misbehaving").misbehave
    jobs = ["work", "hang", "swell", "crash", "work"]
    assert list(supervise(misbehave, jobs, Limits(seconds=3, added_bytes=2**27))) == [
        1,
        "not ready after 3 s",
        "took over 0.125 GiB of host memory",
        "crashed",
        1,
    ]


@pytest.mark.parametrize(("suite", "count"), [("physics", 36), ("awkward", 10)])
def test_the_case_files_load(suite, count):
    cases = case.load(case.FOLDER / f"{suite}.json")
    assert len({entry.name for entry in cases if entry.flops > 0}) == count


def result_of(name, einsum):
    function, arguments = PROGRAMS[name](einsum, "tiny")
    return jax.jit(function)(*arguments)


@functools.cache
def plain_result_of(name):
    with jax.default_device(jax.devices("cpu")[0]):
        return result_of(name, jnp.einsum)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.usefixtures("route")
@pytest.mark.covering
def test_whole_programs_agree_with_jnp_einsum(name):
    tolerance = 1e-4 if name == "circuit" else 1e-10
    assert_close(result_of(name, contract), plain_result_of(name), tolerance)


def test_programs(run, tmp_path):
    rows = tmp_path / "rows.jsonl"
    ((cells,),) = tables(run("programs --size tiny --only dmrg --warm --output", rows))
    assert (cells[:2], len(cells)) == (["dmrg", "bond 12"], 9)
    (row,) = report.load(rows)
    assert (row["name"], row["size"], row["error"] < 1e-12) == ("dmrg", "tiny", True)
    assert {"jnp_ms", "ms", "jnp_seconds", "cold_seconds", "warm_seconds"} <= {*row}


def test_random_cases_are_seeded_and_span_the_ranks():
    cases = draw.draw(seed=1, count=8)
    assert cases == draw.draw(seed=1, count=8) != draw.draw(seed=2, count=8)
    assert [len(cases[i]["shapes"][0]) for i in (0, -1)] == [2, 28]


@pytest.mark.parametrize("what", ["lattice", "circuit", "sliced"])
def test_networks(run, what):
    output = run("networks --size tiny --only", what)
    assert ("agree to" if what == "sliced" else "own path") in output


def test_the_comparison_of_path_searches(run):
    ((cells,),) = tables(run("paths --only gates --search default opt_einsum"))
    ours, theirs = (float(cell.split(",")[0]) for cell in cells[2:4])
    assert ours < theirs


def test_the_timing_of_tracing(run):
    (rows,) = tables(run("tracing --size tiny"))
    assert [cells[1] for cells in rows] == ["36"] * 2
    assert all(float(seconds) >= 0 for cells in rows for seconds in cells[2:])


@pytest.mark.parametrize("family", fit.FAMILIES)
def test_the_fit_of_the_kernels_models(imitation, run, tmp_path, family):
    rows, flags = tmp_path / "rows.jsonl", ["--family", family, "--tilings=2"]
    imitation.SetLaunchMilliseconds(0.001)
    run("fit time", rows, write_cases(tmp_path, TOY), *flags)
    summary = run("fit fit", rows, *flags).splitlines()[-1]
    count, before, after = map(int, re.findall(r"\d+", summary))
    assert (count in (1, 2), after < before / 2) == (True, True)


def test_the_block_sparse_steps(run):
    cases, steps = tables(run("block-sparse --size tiny --only gradient"))
    assert (len(cases), len(steps)) == (1, 4)


def test_the_steps_on_a_cylinder(run):
    energies = re.findall(r"E = (\S+),", run("cylinder --size tiny --threads"))
    assert [float(x) < -3 for x in energies] == [True] * 3


def test_the_timing_of_tebd(run):
    # The suite asks for the CPU, which must not take a GPU from the other tests.
    jax.devices()
    platforms = jax.config.jax_platforms
    try:
        output = run("tebd --size tiny --only steps")
    finally:
        jax.config.update("jax_platforms", platforms)
    assert "for 0 programs. Bonds: [2, 4, 2]" in output


def test_the_factorisations_agree_with_jax_s(run):
    output = run("factorisations --size tiny --only nearly_full ctmrg")
    ((cells,),) = tables(output)
    assert [float(x) > 0 for x in cells[3:]] == [True] * 6
    assert "moves of CTMRG" in output


@pytest.mark.parametrize("name", ["tebd", "tebd_vmap", "ipeps"])
def test_tensor_networks_agree_under_accelerate(name):
    function, arguments = tensor_networks.PROGRAMS[name]("tiny")
    ours, theirs = (jax.jit(f)(*arguments) for f in (accelerate(function), function))
    assert_close(ours, theirs, 1e-7)


def test_the_solvers_matrices_have_the_values_that_are_promised():
    matrices = solvers.Case.of("svd:complex128:2x12x8").matrices()
    values = np.linalg.svd(matrices, compute_uv=False)
    assert_close(values, np.stack([np.geomspace(1, 1e-14, 8)] * 2))


def test_the_comparison_of_small_values(run):
    errors = re.findall(r"is off by (\S+)\. ", run("small-values --size tiny"))
    assert [float(x) < 1e-8 for x in errors] == [True, True]
