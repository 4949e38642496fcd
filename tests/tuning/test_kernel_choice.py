"""The kernels as candidates. On the stand-in, cuTENSOR's best plan takes 1 ms."""

import functools
import logging
import types

import jax
import pytest
from jax.experimental import compute_on

from jax_cutensor import _compat, _shim, contract, explain, options
from jax_cutensor._algorithms import bench
from jax_cutensor._algorithms.cutensor.algorithm import Cutensor
from jax_cutensor._algorithms.direct import algorithm as direct
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.protocol import Estimate
from jax_cutensor._algorithms.tiled import algorithm as tiled
from jax_cutensor._algorithms.tiled.plan import Plan
from jax_cutensor._hardware import Hardware
from tests.helpers import (
    abstract,
    assert_close,
    forget,
    kernel_calls,
    operands,
    raising,
    reference,
    set_race,
)

SUBSCRIPTS = "asb,ts->atb"
SHAPES = [(40, 3, 16), (3, 3)]
TYPES = [abstract(shape, "float64") for shape in SHAPES]
BATCHED = functools.partial(contract, "ikb,kjb->ijb")
BATCHES = [abstract((4, 4, 10**7))] * 2


@pytest.fixture
def measuring(imitation, nothing_modest, monkeypatch):
    """Small pairs stand for large ones, on which any kernel takes 0.5 ms."""
    monkeypatch.setattr(tiled, "_HOPELESS", float("inf"))
    monkeypatch.setattr(tiled, "_SHORTLIST", 2)
    monkeypatch.setattr(direct, "_NEAR_THE_FLOOR", float("inf"))
    set_race(monkeypatch, 9.0)
    imitation.SetLaunchMilliseconds(0.5)
    forget()
    yield imitation
    forget()


@pytest.fixture
def tuning(measuring, without_direct):
    return measuring


def step():
    return explain(SUBSCRIPTS, *TYPES).steps[0]


def timed(step):
    return {name.split("(")[0] for name in step.timings_ms}


def lower():
    return jax.jit(functools.partial(contract, SUBSCRIPTS)).lower(*TYPES).as_text()


@pytest.mark.parametrize(("ms", "route"), [(0.5, "kernel"), (1.5, "cutensor")])
def test_the_faster_route_runs(tuning, ms, route):
    tuning.SetLaunchMilliseconds(ms)
    assert step().route == route
    assert {"kernel", "cutensor"} <= timed(step())
    assert bool(kernel_calls(lower())) == (route == "kernel")
    arrays = operands(SHAPES)
    assert_close(contract(SUBSCRIPTS, *arrays), reference(SUBSCRIPTS, *arrays))


def test_a_kernel_must_beat_xla_too(tuning, monkeypatch):
    set_race(monkeypatch, 0.9)
    assert (step().route, step().timings_ms["xla"]) == ("xla", 0.45)


def test_cutensor_is_not_timed_against_a_kernel_at_the_floor(tuning, monkeypatch):
    monkeypatch.setattr(Hardware, "memory_ms", lambda *_: 0.45)
    plans = tuning.PlansMade()
    assert step().route == "kernel"
    assert tuning.PlansMade() == plans


def test_a_hopeless_kernel_is_not_timed(tuning, monkeypatch):
    monkeypatch.setattr(tiled, "_HOPELESS", 0)
    runs = tuning.KernelsRun()
    assert step().route == "cutensor"
    assert tuning.KernelsRun() == runs


def test_forced_kernels_are_tuned_alone_and_need_no_cutensor(tuning, monkeypatch):
    monkeypatch.setattr(_shim, "_load", lambda: "cuTENSOR could not be loaded")
    with options(route="kernel"):
        assert timed(step()) == {"kernel"}
        assert "kernel 0.5" in repr(explain(SUBSCRIPTS, *TYPES))


def test_a_kernel_that_fails_is_skipped(tuning):
    tuning.FailOnce(b"cuLaunchKernel")
    assert step().route == "kernel"


def test_a_second_process_measures_nothing_and_emits_the_same(tuning):
    first, runs = lower(), tuning.KernelsRun()
    forget()
    assert lower() == first
    assert tuning.KernelsRun() == runs


def test_a_choice_made_without_nvrtc_does_not_outlast_its_absence(tuning, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_load", lambda: "missing")
        assert step().route == "cutensor"
    forget()
    assert step().route == "kernel"


def test_a_chosen_kernel_that_can_no_longer_be_compiled(tuning, monkeypatch, request):
    assert step().route == "kernel"
    request.getfixturevalue("without_nvrtc")
    monkeypatch.setattr(compiler, "image", lambda *_: compiler.version())
    assert step().route == "cutensor"
    with options(route="kernel"), pytest.raises(ValueError, match="pip install"):
        step()


@pytest.mark.parametrize("autotune", [False, True])
def test_kernels_that_do_not_compile_fail_only_their_own_route(
    tuning, monkeypatch, autotune
):
    error = RuntimeError("NVRTC_ERROR_BUILTIN_OPERATION_FAILURE")
    monkeypatch.setattr(compiler, "image", raising(error))
    monkeypatch.setattr(tiled.Tiled, "estimate", lambda *_: Estimate(0, "favoured"))
    batch_innermost = "ikb,kjb->ijb", *[abstract((4, 4, 64))] * 2
    with options(autotune=autotune):
        (only,) = explain(*batch_innermost).steps
        assert (only.route, "NVRTC_ERROR" in only.reason) == ("xla", True)
        assert step().route == "cutensor"
        with options(route="kernel"), pytest.raises(ValueError, match="NVRTC_ERROR"):
            step()


def test_a_kernel_stays_when_cutensor_fails(tuning):
    tuning.FailOnce(b"cutensorContract")
    assert step().route == "kernel"


def test_an_export_holds_no_kernel(imitation):
    exported = jax.export.export(jax.jit(BATCHED), platforms=["cuda"])(*BATCHES)
    assert not kernel_calls(exported.mlir_module())


@pytest.mark.parametrize("route", ["auto", "kernel"])
def test_a_job_of_several_processes_gets_the_rules_kernel_for_its_gpu(
    imitation, monkeypatch, route
):
    architectures, image = set(), compiler.image
    monkeypatch.setattr(
        compiler, "image", lambda *xs: architectures.add(xs[1]) or image(*xs)
    )
    with options(route=route, autotune=False):
        alone = jax.jit(BATCHED).lower(*BATCHES).as_text()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    runs = imitation.KernelsRun()
    with options(route=route):
        assert jax.jit(BATCHED).lower(*BATCHES).as_text() == alone
    assert kernel_calls(alone)
    assert (architectures, imitation.KernelsRun()) == ({"sm_90"}, runs)


def test_one_process_of_many_that_lacks_nvrtc_says_so(
    imitation, without_nvrtc, monkeypatch
):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    jax.clear_caches()
    with pytest.warns(RuntimeWarning, match="needs the same installation"):
        assert not kernel_calls(jax.jit(BATCHED).lower(*BATCHES).as_text())


def test_the_kernels_compete_without_cutensor(tuning, monkeypatch):
    monkeypatch.setattr(_shim, "_load", lambda: "cuTENSOR is away")
    with pytest.warns(RuntimeWarning, match="cuTENSOR is away"):
        assert step().route == "kernel"
    assert "xla" in step().timings_ms


@pytest.mark.parametrize("failure", ["NVRTC", "a launch", "the race"])
def test_a_passing_failure_is_measured_again_by_the_next_process(
    tuning, monkeypatch, failure
):
    set_race(monkeypatch, 0.9 if failure == "the race" else 9.0)
    error = raising(RuntimeError("not today"))
    with monkeypatch.context() as patch:
        if failure == "a launch":
            tuning.FailOnce(b"cuLaunchKernel")
        else:
            patch.setattr(
                *(compiler, "image") if failure == "NVRTC" else (bench, "_race"), error
            )
        first = step()
    assert step() == first
    forget()
    plans = tuning.PlansMade()
    assert step().timings_ms.keys() > first.timings_ms.keys()
    assert step().route == ("xla" if failure == "the race" else "kernel")
    assert tuning.PlansMade() == plans


def test_a_new_revision_alone_is_measured(tuning, monkeypatch):
    tuning.SetLaunchMilliseconds(1.5)
    assert step().route == "cutensor"
    forget()
    tuning.SetLaunchMilliseconds(0.5)
    assert step().route == "cutensor"
    monkeypatch.setattr(tiled.Tiled, "revision", lambda *_: 99)
    monkeypatch.setattr(bench, "_race", raising(AssertionError))
    monkeypatch.setattr(Cutensor, "measure", raising(AssertionError))
    assert step().route == "kernel"


@pytest.mark.parametrize("how", ["jit", "eager", "explain"])
def test_it_tunes_on_the_device_of_the_operands(tuning, monkeypatch, how):
    asked, properties, timed, time = set(), _shim.properties, set(), Plan.time
    monkeypatch.setattr(_shim, "properties", lambda d: asked.add(d) or properties(d))
    monkeypatch.setattr(Plan, "time", lambda *xs: timed.add(xs[2]) or time(*xs))
    device = jax.devices("cpu")[2]
    product = functools.partial(explain if how == "explain" else contract, SUBSCRIPTS)
    (jax.jit(product) if how == "jit" else product)(
        *jax.device_put(operands(SHAPES), device)
    )
    assert (asked, timed) == ({device}, {device.local_hardware_id})


def test_a_program_on_several_models_of_gpu_gets_no_kernel(imitation, monkeypatch):
    cpu = jax.devices("cpu")[0]
    other = types.SimpleNamespace(client=cpu.client, process_index=0, device_kind="RTX")
    program = _compat.Program(jax.make_jaxpr(BATCHED)(*BATCHES).jaxpr, [cpu, other])
    monkeypatch.setattr(_compat, "program_being_lowered", lambda: program)
    jax.clear_caches()
    assert not kernel_calls(jax.jit(BATCHED).lower(*BATCHES).as_text())
    with options(route="kernel"), pytest.raises(ValueError, match="one model of GPU"):
        jax.jit(BATCHED).lower(*BATCHES)
    jax.clear_caches()


def test_later_pairs_are_compiled_while_the_first_is_tuned(tuning, monkeypatch, caplog):
    def log(variant, architecture):
        logging.getLogger("jax_cutensor").info("Starting %s", variant.a_type)

    def both(state, gate):
        first = contract(SUBSCRIPTS, state, gate)
        return first, contract(SUBSCRIPTS, state.astype("f"), gate.astype("f"))

    monkeypatch.setattr(compiler, "prefetch", log)
    with caplog.at_level(logging.INFO, "jax_cutensor"):
        jax.jit(both).lower(*TYPES)
    assert caplog.text.index("Starting float32") < caplog.text.index("Found")


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype", "route", "reason"),
    [
        ("asb,ts->atb", [(3000, 4, 3000), (4, 4)], "float32", "kernel", "copies"),
        ("asb,atb->st", [(3000, 4, 3000)] * 2, "float64", "kernel", "copies"),
        ("ikb,kjb->ijb", [(4, 4, 10**7)] * 2, "float32", "kernel", "batch mode"),
        ("ts,sb->tb", [(4, 4), (4, 2**22)], "complex64", "kernel", "too narrow"),
        ("is,ts->it", [(2**31 + 5, 2), (2, 2)], "float16", "kernel", "too long"),
        ("ts,sb->tb", [(4, 4), (4, 2**23)], "float32", "xla", "plain"),
        ("as,ts->at", [(10**6, 40), (40, 40)], "float64", "xla", "only a measurement"),
        ("akic,kjcb->ijab", [(90,) * 4] * 2, "float64", "xla", "only a measurement"),
    ],
)
def test_the_rules(h200, monkeypatch, subscripts, shapes, dtype, route, reason):
    with options(autotune=False):
        (step,) = explain(subscripts, *(abstract(s, dtype) for s in shapes)).steps
    assert step.route == route
    assert reason in step.reason

    monkeypatch.setattr(_shim, "local_gpu", lambda: None)
    (imagined,) = explain(subscripts, *(abstract(s, dtype) for s in shapes)).steps
    assert imagined.reason.endswith(f"the rules say {route}: {step.reason}")


def test_without_xla_cutensor_competes_even_where_it_fits_poorly(tuning):
    tuning.SetLaunchMilliseconds(1.5)
    with options(workspace_limit=0):
        (step,) = explain("kilb,ljkb->ijb", *[abstract((2, 3, 2, 16))] * 2).steps
    assert (step.route, "workspace_limit" in step.reason) == ("cutensor", True)


@pytest.mark.parametrize(("ms", "is_direct"), [(0.4, True), (0.6, False)])
def test_the_faster_family_of_kernels_runs(measuring, monkeypatch, ms, is_direct):
    emitted, emit = [], direct.Plan.emit
    monkeypatch.setattr(direct.Plan, "time", lambda *_: ms)
    monkeypatch.setattr(
        direct.Plan, "emit", lambda *xs, **kw: emitted.append(1) or emit(*xs, **kw)
    )
    assert {"direct", "kernel", "cutensor"} <= timed(step())
    first, runs = lower(), measuring.KernelsRun()
    assert (len(kernel_calls(first)), bool(emitted)) == (1, is_direct)
    forget()
    monkeypatch.setattr(direct.Plan, "time", raising(AssertionError))
    assert (lower(), measuring.KernelsRun()) == (first, runs)


def test_nothing_is_timed_against_a_direct_kernel_at_the_floor(measuring, monkeypatch):
    monkeypatch.setattr(Hardware, "memory_ms", lambda *_: 0.5)
    assert (step().route, timed(step())) == ("kernel", {"direct"})


@pytest.mark.parametrize(
    ("subscripts", "shapes", "is_measured"),
    [
        ("abc,cba->", [(8, 6, 16), (16, 6, 8)], True),
        ("aib,ab->i", [(32, 3, 16), (32, 16)], True),
        ("iab,ab->i", [(3, 32, 16), (32, 16)], False),
        ("aib,i->ab", [(32, 3, 16), (3,)], False),
        ("abc,abc->", [(8, 6, 16)] * 2, False),
    ],
)
def test_a_matrix_vector_product_is_measured_only_if_its_sum_is_scattered(
    measuring, subscripts, shapes, is_measured
):
    arrays = operands(shapes)
    (step,) = explain(subscripts, *arrays).steps
    assert step.route == ("kernel" if is_measured else "xla")
    assert ("xla" in step.timings_ms) == is_measured
    assert_close(contract(subscripts, *arrays), reference(subscripts, *arrays))
    with options(autotune=False):
        (ruled,) = explain(subscripts, *arrays).steps
    assert (ruled.route, "matrix-vector" in ruled.reason) == ("xla", True)


@pytest.mark.parametrize(("side", "route"), [(512, "kernel"), (16, "xla")])
def test_a_modest_gate_gets_a_kernel_unmeasured_and_a_small_one_xla(
    h200, tuning_cache, side, route
):
    types = abstract((side, 2, side), "complex64"), abstract((2, 2), "complex64")
    before = h200.KernelsRun(), h200.PlansMade()
    (step,) = explain(SUBSCRIPTS, *types).steps
    program = jax.jit(functools.partial(contract, SUBSCRIPTS)).lower(*types).as_text()
    assert (step.route, step.timings_ms) == (route, {})
    assert ("it is small" in step.reason) == (route == "xla")
    assert len(kernel_calls(program)) == (route == "kernel")
    assert (h200.KernelsRun(), h200.PlansMade()) == before
    assert not list(tuning_cache.rglob("*.json"))


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(("trips", "calls"), [(1, 0), (10, 1)])
def test_a_slight_gain_repays_a_custom_call_only_in_a_loop(h200, trips, calls, devices):

    def evolve(state, gate):
        def step(x, _):
            return contract(SUBSCRIPTS, x, gate), None

        return jax.lax.scan(step, state, length=trips)[0]

    explicit = (jax.sharding.AxisType.Explicit,)
    cpus = jax.devices("cpu")[:devices]
    with jax.set_mesh(jax.make_mesh((devices,), ("x",), explicit, devices=cpus)):
        state = jax.ShapeDtypeStruct((devices * 128, 2, 256), "f", sharding=jax.P("x"))
        program = jax.jit(evolve).lower(state, abstract((2, 2))).as_text()
    assert len(kernel_calls(program)) == calls


def test_a_pair_that_is_computed_on_the_host_gets_no_kernel(h200):
    gate = functools.partial(contract, SUBSCRIPTS)
    try:
        on_the_host = compute_on.compute_on("device_host")(jax.jit(gate))
    except TypeError:  # Later versions of JAX take the function first.
        on_the_host = compute_on.compute_on(
            gate, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device
        )
    arrays = abstract((512, 2, 512), "complex64"), abstract((2, 2), "complex64")
    assert not kernel_calls(jax.jit(on_the_host).lower(*arrays).as_text())
    assert kernel_calls(jax.jit(gate).lower(*arrays).as_text())
