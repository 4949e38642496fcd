"""The benchmarks' machinery, at toy sizes. Nothing here asserts a speed."""

import json
import os
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import (
    case,
    cylinder,
    draw,
    evolution,
    factorisations,
    fit,
    libraries,
    networks,
    pairs,
    paths,
    programs,
    report,
    small_values,
    solvers,
    tensor_networks,
    tracing,
)
from benchmarks.supervisor import Limits, supervise
from benchmarks.workloads import PROGRAMS, SIZES
from jax_cutensor import accelerate, contract
from tests.helpers import assert_close

TOY = {
    "name": "toy",
    "subscripts": "asbz,tsz->atb",
    "shapes": [[5, 2, 7, 3], [4, 2, 3]],
    "dtypes": ["complex64", "float32"],
}


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    cases, output = tmp_path / "toys.json", tmp_path / "rows.jsonl"
    cases.write_text(json.dumps([TOY]))
    routes = ["--route", "auto", "--route", "cutensor"]
    assert pairs.main([str(cases), *routes, "--no-torch", "--output", str(output)]) == 1
    results = json.loads(output.read_text())["results"]
    assert results["auto"]["correct"]
    assert "not for an NVIDIA GPU" in results["cutensor"]["failure"]
    assert "toys, auto: 1 cases" in capsys.readouterr().out


def test_jnp_einsum_can_be_spared_high_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    gate = {
        "name": "gate",
        "subscripts": "abcdefghij,Aa->Abcdefghij",
        "shapes": [[2] * 10, [2, 2]],
        "dtypes": ["float32", "float32"],
    }
    cases, output = tmp_path / "toys.json", tmp_path / "rows.jsonl"
    cases.write_text(json.dumps([gate, TOY]))
    flags = ["--spare-jnp", "--no-torch", "--output", str(output)]
    assert pairs.main([str(cases), *flags]) == 0
    spared, tried = (row["results"]["jnp"] for row in report.load(output))
    assert spared == {"failure": "not tried"}
    assert tried["correct"]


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


def misbehave(job, guard):
    if job in guard.failures:
        return guard.failures[job]
    with guard.attempt(job):
        if job == "crash":
            os._exit(1)
        ballast = np.ones(2**28 if job == "swell" else 1, np.uint8)
        time.sleep(0 if job == "work" else 60)
    return int(ballast.sum())


def test_the_supervisor_survives_what_a_compiler_may_do():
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
    cases = case.load(Path(case.__file__).parent / "cases" / f"{suite}.json")
    assert len({entry.name for entry in cases if entry.flops > 0}) == count


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.usefixtures("route")
def test_whole_programs_agree_with_jnp_einsum(name):
    def run(einsum):
        function, arguments = PROGRAMS[name](einsum, "tiny")
        return jax.jit(function)(*arguments)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(jnp.einsum)
    assert_close(run(contract), expected, 1e-4 if name == "circuit" else 1e-10)


def test_the_command_for_programs(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    output = tmp_path / "rows.jsonl"
    flags = ["--size=tiny", "--only=dmrg", "--warm", "--output", str(output)]
    assert programs.main(flags) == 0
    row = json.loads(output.read_text())
    assert (row["name"], row["size"], row["error"] < 1e-12) == ("dmrg", "tiny", True)
    assert {"jnp_ms", "ms", "jnp_seconds", "cold_seconds", "warm_seconds"} <= {*row}
    assert re.search(r"^dmrg +tiny .* ms, .* MiB .* s$", capsys.readouterr().out, re.M)


def test_other_libraries_programs_lack_some_sizes(capsys):
    (name, *_), (size, *_) = libraries.PROGRAMS, {*SIZES} - {*libraries.SIZES}
    with pytest.raises(SystemExit):
        programs.main(["--only", name, "--size", size])
    assert "have only the sizes" in capsys.readouterr().err


def test_random_cases_are_seeded_and_span_the_ranks():
    cases = draw.draw(seed=1, count=8)
    assert cases == draw.draw(seed=1, count=8) != draw.draw(seed=2, count=8)
    assert [len(cases[i]["shapes"][0]) for i in (0, -1)] == [2, 28]


@pytest.mark.parametrize("what", ["lattice", "circuit", "sliced"])
def test_networks(what, capsys):
    assert networks.main([what, "--size=tiny", "--optimize=greedy"]) == 0
    assert ("agree to" if what == "sliced" else "own path") in capsys.readouterr().out


def test_the_comparison_of_path_searches(capsys):
    assert paths.main(["--only=gates", "--search=default", "--search=opt_einsum"]) == 0
    ours, theirs = (float(x.split()[3]) for x in capsys.readouterr().out.splitlines())
    assert ours < theirs


def test_the_timing_of_tracing(capsys):
    assert tracing.main(["--tensors=36"]) == 0
    assert capsys.readouterr().out.count("36 tensors") == 4


@pytest.mark.parametrize("family", fit.FAMILIES)
def test_the_fit_of_the_kernels_models(imitation, tmp_path, capsys, family):
    cases, rows = tmp_path / "cases.json", tmp_path / "rows.jsonl"
    cases.write_text(json.dumps([TOY]))
    imitation.SetLaunchMilliseconds(0.001)
    flags = ["--family", family, "--tilings=2"]
    assert fit.main(["time", str(rows), str(cases), *flags]) == 0
    assert fit.main(["fit", str(rows), *flags]) == 0
    summary = capsys.readouterr().out.splitlines()[-1]
    count, before, after = map(int, re.findall(r"\d+", summary))
    assert (count in (1, 2), after < before / 2) == (True, True)


def test_the_steps_on_a_cylinder(capsys):
    cylinder.main(["--length=3", "--around=2", "--bond=20"])
    energies = re.findall(r"E = (\S+),", capsys.readouterr().out)
    assert [float(x) < -3 for x in energies] == [True] * 3


def test_the_timing_of_tebd(capsys):
    evolution.main(["--sites=4", "--steps=4"])
    assert re.search(r"for 0 programs\n.*bonds \[2, 4, 2\]", capsys.readouterr().out)


def test_the_factorisations_agree_with_jax_s(quick_compiles, capsys):
    only = ["--only", "nearly_full", "--only", "ctmrg"]
    assert factorisations.main(["--size", "tiny", *only]) == 0
    assert len(re.findall(r"ms, +[\d.]+x", capsys.readouterr().out)) == 3


@pytest.mark.parametrize("name", ["tebd", "tebd_vmap", "ipeps"])
def test_tensor_networks_agree_under_accelerate(name, quick_compiles):
    function, arguments = tensor_networks.PROGRAMS[name]("tiny")
    ours, theirs = (jax.jit(f)(*arguments) for f in (accelerate(function), function))
    assert_close(ours, theirs, 1e-7)


def test_the_solvers_matrices_have_the_values_that_are_promised():
    matrices = solvers.Case.of("svd:complex128:2x12x8").matrices()
    values = np.linalg.svd(matrices, compute_uv=False)
    assert_close(values, np.stack([np.geomspace(1, 1e-14, 8)] * 2))


def test_the_comparison_of_small_values(quick_compiles, capsys):
    assert small_values.main(["--coupling=0.6", "--chi=8", "--moves=60"]) == 0
    errors = re.findall(r"magnetisation off by (\S+)", capsys.readouterr().out)
    assert [float(x) < 1e-8 for x in errors] == [True, True]
