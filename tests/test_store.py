"""The tuning cache's files."""

import concurrent.futures
import shutil
import types
from pathlib import Path

import pytest

from jax_cutensor import _disk, _shim, explain
from jax_cutensor._routes import kernel, xla
from jax_cutensor._selection import store, tuning
from jax_cutensor._selection.decision import Decision
from tests.helpers import H200, abstract, output_of


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_CUTENSOR_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert _disk.folder() == tmp_path / ".cache" / "jax_cutensor"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert _disk.folder() == tmp_path / "jax_cutensor"


@pytest.fixture
def stored(tuning_cache, monkeypatch):
    """A cache that was written on an H200, and a GPU that passes for that one."""
    shutil.copytree(Path(__file__).parent / "stored" / "tuning", tuning_cache)
    client = types.SimpleNamespace(platform_version="cuda 13000")
    gpu = types.SimpleNamespace(
        device_kind="NVIDIA H200", platform="gpu", client=client
    )
    monkeypatch.setattr(_shim, "local_gpu", lambda: gpu)
    monkeypatch.setattr(_shim, "properties", lambda gpu: H200)
    monkeypatch.setattr(_shim, "_load", lambda: 20900)
    monkeypatch.setattr(tuning, "_jaxlib_version", lambda: "0.11.2")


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


def test_a_tiling_in_format_1_keeps_its_meaning(stored, monkeypatch):
    plans = []
    monkeypatch.setattr(kernel.Plan, "image", lambda *both: plans.append(both))
    operands = abstract((4, 2, 2**20, 2, 8)), abstract((2,) * 4)
    (step,) = explain("abcde,fgbd->afcge", *operands, precision="default").steps
    assert (step.route, len(step.timings_ms) >= 5) == ("kernel", True)
    ((plan, pair),) = plans
    assert plan.launch(pair).grid == (16384, 0, 128, 49248)


def test_the_first_decision_stands():
    first, second = (Decision(xla.Plan(), reason) for reason in ("first", "second"))
    assert store.save({"pair": 1}, first) == first
    store._remembered.clear()
    assert store.save({"pair": 1}, second) == first


def test_readers_never_see_half_of_another_process_s_file(tuning_cache):
    code = """
    from jax_cutensor._routes import xla
    from jax_cutensor._selection import store
    from jax_cutensor._selection.decision import Decision
    key, decision = {"pair": 1}, Decision(xla.Plan(), "long" * 10_000)
    whole = 0
    for _ in range(500):
        store._write(store._path(key), key, decision)
        whole += store._read(store._path(key), key) == decision
    print(whole)
    """
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(output_of, [code] * 3)) == ["500"] * 3
    assert len(list(tuning_cache.rglob("*.*"))) == 1
