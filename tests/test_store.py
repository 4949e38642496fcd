"""The tuning cache's files."""

import concurrent.futures
import json
import shutil
from pathlib import Path

from jax_cutensor._routes import cutensor, xla
from jax_cutensor._selection import store
from jax_cutensor._selection.decision import Decision
from tests.helpers import output_of


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_CUTENSOR_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert store.folder() == tmp_path / ".cache" / "jax_cutensor"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.folder() == tmp_path / "jax_cutensor"


def test_format_1_still_opens(tuning_cache):
    shutil.copytree(Path(__file__).parent / "stored" / "tuning", tuning_cache)
    entries = [json.loads(path.read_text()) for path in tuning_cache.glob("v1/*.json")]
    plans = {type(store.load(entry["key"]).plan) for entry in entries}
    assert plans == {cutensor.Plan, xla.Plan}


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
