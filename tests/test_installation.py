"""Finding the shim and cuTENSOR, and saying so when they are not there."""

import ast
import functools
import os
import shutil
import sys
import types
from pathlib import Path

import jax
import pytest

from jax_cutensor import __main__ as self_check
from jax_cutensor import _shim, contract, options
from tests.helpers import (
    H200,
    abstract,
    cuda_program,
    linux_only,
    output_of,
    run_python,
)


@pytest.fixture
def _gpu_without_cutensor(monkeypatch):
    from cuda import pathfinder

    def fail(name):
        raise pathfinder.DynamicLibNotFoundError(f"no lib{name}.so.2")

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", fail)
    monkeypatch.setattr(_shim, "_load", functools.cache(_shim._load.__wrapped__))
    monkeypatch.setattr(_shim, "local_gpu", lambda: jax.devices("cpu")[0])
    monkeypatch.setattr(_shim, "properties", lambda _: H200)


@linux_only
@pytest.mark.usefixtures("_gpu_without_cutensor", "without_nvrtc")
def test_without_cutensor_auto_warns_once_and_cutensor_raises():
    def lower(extent):
        apply = functools.partial(contract, "kdac,ikcd->ia")
        shapes = (20, extent, 150, 150), (20, 20, 150, extent)
        with options(autotune=False):
            return cuda_program(apply, *(abstract(s, "float64") for s in shapes))

    with pytest.warns(RuntimeWarning, match="pip install 'cutensor-cu13") as warnings:
        programs = [lower(151), lower(152)]
    assert len(warnings) == 1
    assert all("dot_general" in program for program in programs)
    with options(route="cutensor"), pytest.raises(RuntimeError, match="pip install"):
        lower(153)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "imports",
    [
        "jax, jax_cutensor",
        "jax_cutensor, jax",
        "jax; jax.devices(); import jax_cutensor",
    ],
)
def test_cutensor_is_found_without_a_library_path(imports):
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    driver_only = ":".join(f for f in folders if Path(f, "libcuda.so.1").exists())
    code = f"""
    import {imports}
    print(jax_cutensor.contract("i,i", jax.numpy.ones(3), jax.numpy.ones(3)))
    """
    assert (
        output_of(code, LD_LIBRARY_PATH=driver_only, JAX_CUTENSOR_ROUTE="cutensor")
        == "3.0"
    )


def import_a_copy(folder, prelude=""):
    """Imports the Python sources from `folder`, without the installation's hooks."""
    ignore = shutil.ignore_patterns("*.so")
    shutil.copytree(Path(_shim.__file__).parent, folder / "jax_cutensor", ignore=ignore)
    code = f"{prelude}\nimport jax_cutensor; print(jax_cutensor.contract(',', 2., 3.))"
    return run_python(code, "-S", cwd=folder, PYTHONPATH=os.pathsep.join(sys.path[1:]))


@linux_only
def test_a_source_folder_that_shadows_the_installation(tmp_path):
    (tmp_path / "CMakeLists.txt").touch()
    assert "shadows any installed copy" in import_a_copy(tmp_path).stderr


@linux_only
def test_a_missing_shim_is_not_hidden(tmp_path):
    assert "shim failed to import (No module" in import_a_copy(tmp_path).stderr


def test_no_shim_is_needed_where_there_is_no_cuda(tmp_path):
    prelude = (
        "import os; os.environ['JAX_PLATFORMS'] = 'cpu'; "
        "import sys, jax; jax.devices(); sys.platform = 'darwin'"
    )
    assert import_a_copy(tmp_path, prelude).stdout == "6.0\n"


def test_a_shim_newer_than_xla_is_refused():
    with pytest.raises(ImportError, match=r"built for version \(0, 999\)"):
        _shim.register(types.SimpleNamespace(FFI_API_VERSION=(0, 999)), "cpu")


@linux_only
def test_the_stub_describes_the_shim():
    # stubtest cannot read nanobind's signatures.
    def arity(function):
        return len(function.args.posonlyargs), [x.arg for x in function.args.args]

    stub = ast.parse(Path(_shim.__file__).with_name("_native.pyi").read_bytes())
    declared = {
        node.target.id if isinstance(node, ast.AnnAssign) else node.name: node
        for node in stub.body
        if not isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert {name for name in declared if not name.startswith("_")} == {
        name for name in dir(_shim.native) if not name.startswith("_")
    }
    for name, node in declared.items():
        if isinstance(node, ast.FunctionDef):
            ((signature, *_),) = getattr(_shim.native, name).__nb_signature__
            (built,) = ast.parse(f"{signature}: ...").body
            assert arity(node) == arity(built), name
            if isinstance(node.returns, ast.Name | ast.Constant):
                assert ast.unparse(node.returns) == ast.unparse(built.returns), name


def test_the_self_check(capsys):
    assert self_check.main() == 0
    report = capsys.readouterr().out
    assert jax.__version__ in report
    assert ("0 on kernel, 0 on cutensor" in report) == (_shim.local_gpu() is None)


def test_the_self_check_notices_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(
        self_check, "contract", lambda *a, **k: 1.01 * contract(*a, **k)
    )
    assert self_check.main() == 1
    assert "FAILED" in capsys.readouterr().out
