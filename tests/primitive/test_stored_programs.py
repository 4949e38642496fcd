"""Programs that outlast their process. test_gpu.py has fresh processes on a GPU."""

import textwrap

import pytest

from jax_cutensor import _shim
from tests import programs
from tests.helpers import ROOT, compilation_cache, output_of

STORED = ROOT / "tests/stored/programs"
KERNELS = ["v1/kernel", "v1/block_kernel", "v2/kernel_sum", "v3/fermion_kernel"]


@pytest.mark.usefixtures("cutensor")
@pytest.mark.parametrize(
    "name", ["v1/dense", "v1/symbolic", "v1/block_sparse", "v2/dense_sum"]
)
def test_a_stored_program_still_runs(name):
    programs.run(STORED / name)


@pytest.mark.parametrize("name", KERNELS)
def test_a_stored_kernel_still_opens(name):
    assert ".entry contract(" in programs.read(STORED / name).mlir_module()


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_a_stored_kernel_still_runs(name):
    if _shim.cuda_version() < 13:
        pytest.skip("its PTX is of CUDA 13")
    programs.run(STORED / name)


def on_a_fresh_stand_in(code, **environment):
    prelude = """
    import jax, pathlib, pytest, jax_cutensor
    from tests import programs, stand_in
    activation = stand_in.activate(pytest.MonkeyPatch())
    imitation = activation.__enter__()
    """
    return output_of(
        textwrap.dedent(prelude) + textwrap.dedent(code),
        JAX_PLATFORMS="cpu",
        JAX_ENABLE_X64="1",
        **environment,
    ).split()


@pytest.mark.usefixtures("imitation")
def test_exports_run_in_a_fresh_process(tmp_path):
    for name in programs.PROGRAMS:
        (tmp_path / name).write_bytes(programs.export(name, ["cpu"]))
    code = f"""
    for name in programs.PROGRAMS:
        programs.run(pathlib.Path({str(tmp_path)!r}, name))
    print(imitation.ContractionsRun() > 0, imitation.KernelsRun() > 0)
    """
    assert on_a_fresh_stand_in(code) == ["True", "True"]


@pytest.mark.usefixtures("imitation")
def test_persistently_cached_executables_run_in_a_fresh_process(tmp_path):
    # The stand-in's kernels are only paths, so they would show nothing here.
    code = """
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    for name in ("dense", "block_sparse"):
        program = programs.PROGRAMS[name]
        with jax_cutensor.options(route=program.route):
            lowered = jax.jit(program.function).lower(*program.types)
        events.clear()
        compiled = lowered.compile()
        assert program.target in compiled.as_text()
        print(any("cache_hits" in event for event in events))
        program.check(compiled)
    """
    environment = compilation_cache(tmp_path / "compiled")
    assert on_a_fresh_stand_in(code, **environment) == ["False", "False"]
    assert on_a_fresh_stand_in(code, **environment) == ["True", "True"]
