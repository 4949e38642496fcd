"""The tuning cache and the kernel cache, on a disk where things go wrong."""

import concurrent.futures
import hashlib
import os
import signal
import types
from unittest import mock

import pytest

from jax_cutensor import _disk
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.target import Target
from jax_cutensor._algorithms.tiled.variant import Variant
from jax_cutensor._hardware import NOMINAL
from jax_cutensor._options import Options
from jax_cutensor._tuning import store
from jax_cutensor._tuning.records import Record
from tests.helpers import canonical_pair, linux_only, output_of, run_python

pytestmark = [linux_only, pytest.mark.any_jax]


def tuned(key, text):
    """What a new process gets for `key`, if it would itself come up with `text`."""
    client = types.SimpleNamespace(platform_version="cuda")
    gpu = types.SimpleNamespace(device_kind=key, client=client)
    pair = canonical_pair("i,i->", [(2,), (2,)], ["float32"] * 2)
    with mock.patch.object(store, "_remembered", {}):
        slot = store.Slot(xla.Xla(), pair, Target(Options(), NOMINAL, gpu))
        return slot.save(Record(xla.Plan(), 1.0, remark=text), lasting=True).remark


def compiled(key, text):
    variant = Variant(*[key] * len(Variant._fields))
    with mock.patch.object(compiler, "_compile", return_value=text.encode()):
        return compiler._image.__wrapped__(variant, "sm_90").decode()


@pytest.fixture(params=[tuned, compiled], ids=["tuning", "kernels"])
def cached(request):
    return request.param


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def in_a_child(cached):
    return f"""
    import os, resource, signal
    from tests.tuning.test_disk import {cached.__name__} as cached
    assert cached(1, "whole") == "whole"
    """


def test_a_process_killed_while_writing(cached, tuning_cache):
    # The operating system kills a process at the moment that a file passes this limit.
    code = f"""{in_a_child(cached)}
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    cached(2, "half" * 500)
    """
    assert run_python(code, "-B").returncode == -signal.SIGXFSZ
    (draft,) = tuning_cache.rglob("*.tmp")
    assert (draft.stat().st_size, len(files(tuning_cache))) == (1000, 2)
    assert cached(1, "new") == "whole"
    assert [cached(2, "new"), cached(2, "newer")] == ["new", "new"]
    assert draft.exists()  # For all that we know, its writer lives.

    draft.with_name("the user's.notes.tmp").touch()
    before = files(tuning_cache)
    for path in before:
        os.utime(path, (0, 0))
    cached(3, "much later")
    assert before - files(tuning_cache) == {draft}


def test_a_disk_that_fills_up_while_writing(cached, tuning_cache):
    code = f"""{in_a_child(cached)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    print(len(cached(2, "half" * 500)))
    """
    assert output_of(code) == "2000"
    assert len(files(tuning_cache)) == 1


def test_a_read_only_cache_is_read(cached, tuning_cache):
    code = f"""{in_a_child(cached)}
    os.chdir({str(tuning_cache)!r})
    os.environ["JAX_CUTENSOR_CACHE_DIR"] = "."
    for folder, _, names in os.walk("."):
        for name in [*names, "."]:
            os.chmod(os.path.join(folder, name), 0o555)
    if os.geteuid() == 0:  # Permissions do not bind root.
        os.seteuid(65534)
    print(cached(1, "new"), cached(2, "new"), cached(2, "newer"))
    """
    assert output_of(code) == "whole new newer"


DAMAGE = {
    "empty": lambda content, other: b"",
    "cut short": lambda content, other: content[:-2],
    "zeros": lambda content, other: bytes(len(content)),
    "altered": lambda content, other: content.replace(b"first", b"worst"),
    "another entry": lambda content, other: other,
    "not text": lambda content, other: bytes(range(255, 0, -1)),
    "other JSON": lambda content, other: b"null",
    "deep JSON": lambda content, other: b"[" * 100_000,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_file_is_replaced(cached, tuning_cache, damage):
    cached(1, "first")
    (path,) = files(tuning_cache)
    cached(2, "other")
    (other,) = files(tuning_cache) - {path}
    path.write_bytes(DAMAGE[damage](path.read_bytes(), other.read_bytes()))
    assert [cached(1, "new"), cached(1, "newer")] == ["new", "new"]


def test_a_folder_in_place_of_a_file(cached, tuning_cache):
    cached(1, "first")
    (path,) = files(tuning_cache)
    path.unlink()
    path.mkdir()
    assert cached(1, "new") == "new"
    assert not files(tuning_cache)


def test_the_first_record_stands(cached):
    assert [cached(1, "first"), cached(1, "second")] == ["first", "first"]


def test_readers_never_see_half_of_another_process_s_file(tuning_cache):
    code = """
    from jax_cutensor import _disk
    shelf, content = _disk.Shelf("shelf", 256), b"long" * 10_000
    path, whole = shelf.path("0" * 64), 0
    for _ in range(500):
        shelf.write(path, content)
        whole += shelf.read(path) == content
    print(whole)
    """
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(output_of, [code] * 3)) == ["500"] * 3
    assert len(files(tuning_cache)) == 1


def test_a_shelf_keeps_to_its_bound_and_drops_what_was_used_longest_ago(tuning_cache):
    shelf = _disk.Shelf("shelf", most_files=768)
    favourite, unused = shelf.path("ab" * 32), shelf.path("ab" + "0" * 62)
    for path in (favourite, unused):
        shelf.write(path, b"first")
        os.utime(path, (0, 0))
    (notes := favourite.with_name("notes")).touch()
    for number in range(3000):
        assert shelf.read(favourite) == b"first"
        os.utime(favourite, (2**32, 2**32))  # The clock is too coarse to order these.
        shelf.write(shelf.path(hashlib.sha256(bytes(number)).hexdigest()), b"")
    assert 700 < len(files(tuning_cache) - {notes}) <= 768
    assert (notes.exists(), unused.exists()) == (True, False)


def test_reading_a_file_counts_as_using_it():
    shelf = _disk.Shelf("shelf", most_files=512)
    old, older, new = (shelf.path(f"ab{digit * 62}") for digit in "012")
    for age, path in enumerate((older, old)):
        shelf.write(path, b"content")
        os.utime(path, (age, age))
    shelf.read(older)
    shelf.write(new, b"content")
    assert (old.exists(), older.exists()) == (False, True)
