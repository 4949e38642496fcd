"""Installing, finding the libraries, and saying so when they are not there."""

import ast
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import jax
import pytest
from packaging.requirements import Requirement

from jax_cutensor import __main__ as self_check
from jax_cutensor import _diagnosis, _shim, contract, options
from jax_cutensor._errors import warn_once
from tests.helpers import (
    H200,
    ROOT,
    abstract,
    cuda_program,
    forget,
    linux_only,
    output_of,
    raising,
    run_python,
)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def lower_a_large_pair(extent):
    apply = functools.partial(contract, "kdac,ikcd->ia")
    shapes = (20, extent, 150, 150), (20, 20, 150, extent)
    return cuda_program(apply, *(abstract(shape, "float64") for shape in shapes))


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
    lower = options(autotune=False)(lower_a_large_pair)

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
            signature = re.sub(r"ndarray\[.*?\]", "ndarray", signature)
            (built,) = ast.parse(f"{signature}: ...").body
            assert arity(node) == arity(built), name
            if isinstance(node.returns, ast.Name | ast.Constant):
                assert ast.unparse(node.returns) == ast.unparse(built.returns), name


def test_the_self_check(capsys):
    assert self_check.main() == 0
    report = capsys.readouterr().out
    assert jax.__version__ in report
    is_cpu = _shim.local_gpu() is None
    assert ("0 on kernel, 0 on cutensor" in report) == is_cpu
    assert report.endswith("off: cutensor, kernel\n" if is_cpu else "\nOK\n")


def test_the_self_check_runs_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        assert self_check.main() == 0


@pytest.mark.parametrize("spoilt", ["ij,jk->ik", self_check._SUBSCRIPTS])
def test_the_self_check_notices_a_wrong_result(spoilt, monkeypatch, capsys):
    def wrong(subscripts, *operands, **keywords):
        error = 0.01 * (subscripts == spoilt)
        return (1 + error) * contract(subscripts, *operands, **keywords)

    monkeypatch.setattr(self_check, "contract", wrong)
    assert self_check.main() == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.fixture
def report(imitation, monkeypatch, capsys):
    """Runs the self-check on the stand-in, up to its large contraction."""
    monkeypatch.setattr(self_check, "_check_a_contraction", lambda _: 0.0)

    def run(status=0):
        forget()
        assert self_check.main() == status
        return capsys.readouterr().out

    return run


def test_the_self_check_tries_every_route(report, imitation):
    assert re.search(r"cutensor +on.*\nkernel +on.*\nxla +on.*\n\nOK\n", report())
    imitation.FailOnce(b"cutensorContract")
    assert re.search("cutensor +BROKEN: .*cutensorContract", report(status=1))


@pytest.mark.usefixtures("without_nvrtc")
def test_the_self_check_names_a_missing_library_and_its_cure(report, monkeypatch):
    monkeypatch.setattr(_shim, "cuda_version", lambda: 12)
    text = report()
    cure = re.search("kernel +OFF: NVRTC could not be loaded.*`(.*)`", text)[1]
    assert shlex.split(cure)[:4] == [sys.executable, "-m", "pip", "install"]
    assert "nvidia-cuda-nvrtc-cu12" in cure
    assert text.endswith("OK, but these routes are off: kernel\n")


def test_the_self_check_names_a_setting_that_turns_routes_off(report, without_nvrtc):
    with options(route="xla"):
        assert re.search("cutensor +OFF: .*`unset JAX_CUTENSOR_ROUTE`", report())
    with options(route="kernel"):
        assert "=kernel names a route that is off" in report(status=1)


@linux_only
def test_an_old_cutensor_has_one_cure(monkeypatch):
    from cuda import pathfinder

    old = RuntimeError("found cuTENSOR 2.2, but need 2.9. Run `pip install either`")
    found = types.SimpleNamespace(abs_path="libcutensor.so.2")
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda _: found)
    monkeypatch.setattr(_shim, "native", types.SimpleNamespace(load=raising(old)))
    monkeypatch.setattr(_shim, "cuda_version", lambda: 12)
    message = _shim._load.__wrapped__()
    assert "found cuTENSOR 2.2" in message
    (cure,) = re.findall("`(.*?)`", message)
    assert shlex.split(cure)[-2:] == ["cutensor-cu12>=2.9,<3", "--force-reinstall"]


@pytest.mark.parametrize("autotune", [False, True])
def test_a_v100_is_left_to_xla_with_one_warning(autotune, report, monkeypatch):
    monkeypatch.setattr(_shim, "properties", lambda _: H200._replace(major=7))
    warn_once.cache_clear()
    forget()
    reason = r"capability 7\.5 or later, but this one has 7\.0"
    with options(autotune=autotune), pytest.warns(RuntimeWarning) as warnings:
        programs = [lower_a_large_pair(151), lower_a_large_pair(152)]
    (warning,) = warnings
    assert re.search(reason, str(warning.message))
    assert not any("custom_call" in program for program in programs)
    with options(route="cutensor"), pytest.raises(ValueError, match=reason):
        lower_a_large_pair(153)
    assert re.search(f"cutensor +OFF: .*{reason}\nkernel +OFF: .*8.0", report())


def add_command(folder, name, script):
    folder.mkdir(exist_ok=True, parents=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def set_gpus(tmp_path, monkeypatch):
    """Sets what nvidia-smi lists: a driver's version and a capability for each GPU."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return lambda gpus: add_command(
        tmp_path / "bin", "nvidia-smi", f"echo '{gpus}'" if gpus else "exit 9"
    )


@linux_only
@pytest.mark.parametrize(
    ("gpus", "cuda"),
    [
        ("580.65.06, 9.0", 13),
        ("575.57.08, 9.0", 12),
        ("580.65.06, 12.0\n580.65.06, 7.0", 12),
        ("", None),
    ],
)
def test_the_script_installs_one_nvrtc_and_it_suits_the_driver(
    gpus, cuda, set_gpus, tmp_path
):
    set_gpus(gpus)
    add_command(tmp_path / "bin", "pip", 'echo "$@"')
    given = subprocess.check_output(
        [ROOT / "scripts/install"],
        env={**os.environ, "VENV": str(tmp_path), "EXTRAS": ""},
        text=True,
    ).split()
    extras = re.search(r"\.\[(.*)\]", " ".join(given))[1].split(",")
    for extra in extras:
        given += PROJECT["project"]["optional-dependencies"][extra]
    wanted = "nvidia-cuda-nvrtc-cu12" if cuda == 12 else "nvidia-cuda-nvrtc==13.*"
    assert [requirement for requirement in given if "nvrtc" in requirement] == [wanted]
    assert extras == ["test", *[f"cuda{cuda}"] * bool(cuda)]
    assert _diagnosis._cuda_for_this_machine() == cuda


@linux_only
@pytest.mark.parametrize(
    ("gpus", "plugins", "settings", "cause"),
    [
        ("", [13], {}, "lacks a GPU or its driver"),
        ("580.1, 9.0", [13], {"JAX_PLATFORMS": "cpu"}, "`unset JAX_PLATFORMS`"),
        ("580.1, 9.0", [13], {"CUDA_VISIBLE_DEVICES": ""}, "`unset CUDA_VISIBLE_DEV"),
        ("580.1, 9.0", [], {}, r"not installed.*install 'jax-cutensor\[cuda13\]'"),
        ("550.1, 9.0", [13], {}, r"uninstall --yes jax-cuda13-plugin .*\[cuda12\]"),
        ("580.1, 9.0", [12, 13], {}, r"uninstall --yes jax-cuda12-plugin .*\[cuda13\]"),
        ("580.1, 9.0", [12], {}, r"did not start \(no cuDNN\)"),
    ],
)
def test_why_jax_has_no_gpu(gpus, plugins, settings, cause, set_gpus, monkeypatch):
    set_gpus(gpus)
    monkeypatch.setattr(_diagnosis, "_has_plugin", plugins.__contains__)
    monkeypatch.setattr(jax, "devices", raising(RuntimeError("no cuDNN")))
    monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", settings.get("CUDA_VISIBLE_DEVICES", "0")
    )
    platforms = {"jax_platforms": settings.get("JAX_PLATFORMS")}
    monkeypatch.setattr(type(jax.config), "values", platforms)
    assert re.search(cause, _diagnosis.why_no_gpu())


def test_the_self_check_survives_a_jax_with_no_device():
    code = "import runpy; runpy.run_module('jax_cutensor', run_name='__main__')"
    process = run_python(code, JAX_PLATFORMS="cuda", CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 1
    assert "FAILED: JAX has no device" in process.stdout


@linux_only
def test_cuda_12_takes_its_own_nvrtc_though_another_is_installed(tmp_path):
    wheel = tmp_path / "nvidia_cuda_nvrtc_cu12-12.1.dist-info"
    library = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    wheel.mkdir()
    (wheel / "METADATA").write_text("Name: nvidia-cuda-nvrtc-cu12\nVersion: 12.1\n")
    library.parent.mkdir(parents=True)
    source = (
        'extern "C" int nvrtcVersion(int* a, int* b) { *a = 12, *b = 1; return 0; }'
    )
    flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc++", "-"
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, "-o", library],
        input=source.encode(),
        check=True,
    )
    code = f"""
    import sys
    from jax_cutensor import _shim
    from jax_cutensor._algorithms.kernels import compiler
    sys.path.insert(0, {str(tmp_path)!r})
    _shim.cuda_version = lambda: 12
    print(compiler.version())
    """
    assert output_of(code) == "12.1"


@pytest.mark.parametrize(
    ("python", "available"),
    [("3.11", "0.10.2"), ("3.14", "0.10.2"), ("3.15", "0.11.1"), ("3.16", "0.12.2")],
)
def test_each_python_builds_with_a_jaxlib_that_it_can_have(python, available):
    environment = {"python_version": python, "sys_platform": "linux"}
    (jaxlib,) = (
        requirement
        for requirement in map(Requirement, PROJECT["build-system"]["requires"])
        if requirement.name == "jaxlib" and requirement.marker.evaluate(environment)
    )
    assert available in jaxlib.specifier


def test_another_plugin_s_warning_is_no_error_but_a_test_s_is(tmp_path):
    (tmp_path / "pytest_noisy.py").write_text(
        "import pytest, warnings\n"
        "def pytest_configure(): warnings.warn(pytest.PytestWarning('disabled'))\n"
    )
    (tmp_path / "test_two.py").write_text(
        "import warnings\n"
        "def test_quiet(): pass\n"
        "def test_loud(): warnings.warn('loud')\n"
    )
    arguments = ["-c", str(ROOT / "pyproject.toml"), "-p", "pytest_noisy"]
    arguments += ["--rootdir=.", "--noconftest", "test_two.py"]
    process = run_python(
        f"import pytest; pytest.main({arguments})",
        cwd=tmp_path,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTEST_ADDOPTS="",
    )
    assert "1 failed, 1 passed" in process.stdout
