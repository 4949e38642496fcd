"""The tuning cache's files."""

import json
import shutil
import types
from unittest import mock

import jax
import pytest

from jax_cutensor import _disk, _shim, explain
from jax_cutensor._algorithms import DENSE, emulation, xla
from jax_cutensor._algorithms.cutensor.algorithm import Cutensor
from jax_cutensor._algorithms.cutensor.plan import Plan as CutensorPlan
from jax_cutensor._algorithms.plans import UnavailableError
from jax_cutensor._algorithms.tiled.plan import Plan
from jax_cutensor._tuning import entries
from tests.helpers import H200, ROOT, abstract, forget, raising

pytestmark = pytest.mark.any_jax


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_CUTENSOR_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert _disk.folder() == tmp_path / ".cache" / "jax_cutensor"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert _disk.folder() == tmp_path / "jax_cutensor"
    monkeypatch.setenv("JAX_CUTENSOR_CACHE_DIR", " ")
    for ignored in ("~/c", "c", ""):
        monkeypatch.setenv("XDG_CACHE_HOME", ignored)
        assert _disk.folder() == tmp_path / ".cache" / "jax_cutensor"
    monkeypatch.setenv("JAX_CUTENSOR_CACHE_DIR", " ~/c ")
    assert _disk.folder() == tmp_path / "c"
    assert not any(tmp_path.iterdir())


@pytest.fixture
def stored(tuning_cache, monkeypatch):
    """A cache in each format for an H200, and a GPU that passes for that card."""
    shutil.copytree(ROOT / "tests/stored/tuning", tuning_cache)
    client = types.SimpleNamespace(platform_version="cuda 13000")
    gpu = types.SimpleNamespace(
        device_kind="NVIDIA H200", platform="gpu", client=client, memory_stats=dict
    )
    monkeypatch.setattr(_shim, "local_gpu", lambda: gpu)
    monkeypatch.setattr(_shim, "properties", lambda gpu: H200)
    monkeypatch.setattr(_shim, "_load", lambda: 20900)
    monkeypatch.setattr(xla, "jaxlib_version", lambda: "0.11.2")
    monkeypatch.setattr(emulation, "_load", lambda: 130100)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "route"),
    [
        ("awstc,wxus->auxtc", [(3072, 5, 2, 2, 3072), (5, 5, 2, 2)], "cutensor"),
        ("ijcd,acbd->ijab", [(30, 30, 120, 120), (120,) * 4], "xla"),
    ],
)
@pytest.mark.usefixtures("without_nvrtc")
def test_format_1_still_opens(stored, subscripts, shapes, route):
    operands = [abstract(shape, "float64") for shape in shapes]
    (step,) = explain(subscripts, *operands, precision="default").steps
    assert (step.route, len(step.timings_ms) >= 10) == (route, True)


def test_a_tiling_in_format_1_keeps_its_meaning(stored, without_direct, monkeypatch):
    plans = []
    monkeypatch.setattr(Plan, "image", lambda *both: plans.append(both))
    operands = abstract((4, 2, 2**20, 2, 8)), abstract((2,) * 4)
    (step,) = explain("abcde,fgbd->afcge", *operands, precision="default").steps
    assert (step.route, len(step.timings_ms) >= 5) == ("kernel", True)
    ((plan, pair),) = plans
    assert plan.launch(pair).grid == (16384, 0, 128, 49248)


@pytest.mark.parametrize(("ms", "route"), [(5.0, "cutensor"), (7.5, "xla")])
def test_a_pair_in_format_1_costs_only_the_measurement_of_what_is_new(
    stored, monkeypatch, ms, route
):
    """That file has XLA ahead of cuTENSOR's 7.6 ms, by 4%."""
    measured = []

    def measure(algorithm, pair, target, bench):
        measured.append(algorithm.name)
        bench.times[emulation.Plan(0)] = ms

    monkeypatch.setattr(emulation, "_least_ms", lambda *_: 0.0)
    anywhere = mock.MagicMock(value=None)  # Our GPU is no device that JAX would take.
    monkeypatch.setattr(jax, "default_device", anywhere)
    for algorithm in DENSE:
        monkeypatch.setattr(type(algorithm), "measure", measure)
    operands = abstract((30, 30, 120, 120), "float64"), abstract((120,) * 4, "float64")
    for _ in range(2):
        (step,) = explain("ijcd,acbd->ijab", *operands, precision="default").steps
        assert (step.route, measured) == (route, ["emulation"])
        forget()


def test_a_loser_of_format_1_is_measured_once_the_winner_cannot_run(
    stored, without_direct, monkeypatch
):
    (path,) = (_disk.folder() / "v1").glob("83a8*")
    key = json.loads(path.read_bytes())["key"]
    fields = entries.opened(1, key, path.read_bytes())
    fields["timings_ms"]["cutensor(TF32, default #0, 0 MiB)"] = 0.3
    path.write_bytes(entries.sealed(1, key, fields))

    def measure(algorithm, pair, target, bench):
        bench.times[CutensorPlan("TF32", kernel_rank=1)] = 0.3

    monkeypatch.setattr(jax, "default_device", mock.MagicMock(value=None))
    monkeypatch.setattr(Cutensor, "measure", measure)
    monkeypatch.setattr(Plan, "image", raising(UnavailableError("NVRTC is gone")))
    operands = abstract((4, 2, 2**20, 2, 8)), abstract((2,) * 4)
    (step,) = explain("abcde,fgbd->afcge", *operands, precision="default").steps
    assert (step.route, step.reason) == (
        "cutensor",
        "it measured faster than XLA can be",
    )
    assert list(step.timings_ms) == ["cutensor(TF32, default #1, 0 MiB)"]


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype", "route", "times"),
    [
        ("asb,ts->atb", [(4096, 4, 8192), (4, 4)], "float32", "kernel", [0.28, 0.283]),
        ("abcd,cebf->afed", [(64,) * 4] * 2, "complex64", "xla", [2.638, 5.673, 6.922]),
    ],
)
def test_format_2_still_opens(
    stored, monkeypatch, subscripts, shapes, dtype, route, times
):
    """These files were written without a GPU, so their times are only estimates."""
    for algorithm in DENSE:
        monkeypatch.setattr(type(algorithm), "measure", raising(AssertionError()))
    operands = [abstract(shape, dtype) for shape in shapes]
    (step,) = explain(subscripts, *operands, precision="default").steps
    assert (step.route, sorted(step.timings_ms.values())) == (route, times)
