"""The autotuner and its cache, among cuTENSOR's plans. The stand-in times exactly."""

import concurrent.futures
import functools
import gc
import json
import logging
import re
import sys
import threading
import time
import types

import jax
import pytest

from jax_cutensor import _shim, contract, explain, options
from jax_cutensor._algorithms import bench, target, xla
from jax_cutensor._algorithms.cutensor import algorithm as cutensor
from jax_cutensor._algorithms.cutensor.plan import Plan
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._tuning import progress, tuner
from jax_cutensor._tuning.tuning_queue import TuningQueue, Use
from tests.helpers import (
    abstract,
    assert_close,
    canonical_pair,
    custom_calls,
    exporter,
    forget,
    operands,
    raising,
    reference,
    set_race,
)
from tests.stand_in import make_plans

SUBSCRIPTS = "asb,ts->atb"
SHAPES = [(9, 3, 16), (3, 3)]
TYPES = [abstract(shape, "float64") for shape in SHAPES]


@pytest.fixture(autouse=True)
def _tune_small_pairs(imitation, without_nvrtc, nothing_modest):
    imitation.SetFastestKernelRank(2)
    forget()
    yield
    forget()


@pytest.fixture
def race(monkeypatch):
    """Sets XLA's time, against cuTENSOR's 1 ms."""
    set_race(monkeypatch, 9.0)
    return functools.partial(set_race, monkeypatch)


def lower():
    return jax.jit(functools.partial(contract, SUBSCRIPTS)).lower(*TYPES).as_text()


def entries(folder):
    """The cache's files, by their algorithm."""
    paths = folder.rglob("*.json")
    return {json.loads(path.read_bytes())["key"]["algorithm"]: path for path in paths}


def step():
    return explain(SUBSCRIPTS, *TYPES).steps[0]


@pytest.mark.parametrize(
    "dtypes",
    [("float64", "float64"), ("complex64", "float64"), ("bfloat16", "bfloat16")],
    ids="-".join,
)
def test_a_whole_measurement_in_the_middle_of_a_trace(imitation, dtypes):
    arrays = operands(SHAPES, dtypes)
    product = functools.partial(contract, SUBSCRIPTS, conjugate=(True, False))
    assert_close(
        jax.jit(product)(*arrays),
        reference(SUBSCRIPTS, *arrays, conjugate=(True, False)),
    )
    runs = imitation.ContractionsRun()
    timings = explain(SUBSCRIPTS, *arrays, conjugate=(True, False)).steps[0].timings_ms
    assert any(name.startswith("xla") for name in timings)
    assert imitation.ContractionsRun() == runs
    assert imitation.LiveObjects() == 0


def test_measuring_64_bits_under_a_scoped_x64():
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            arrays = operands(SHAPES)
            assert_close(
                contract(SUBSCRIPTS, *arrays), reference(SUBSCRIPTS, *arrays), 1e-14
            )
            assert step().timings_ms
    finally:
        jax.config.update("jax_enable_x64", True)


def test_operands_are_filled_with_noise():
    tensor = Tensor("i", (200_003,), jax.numpy.dtype("complex64"))
    (array,) = bench._allocate(jax.devices("cpu")[0], [tensor], 1)
    assert ((abs(array.real) > 0) & (abs(array.imag) > 0) & (abs(array) < 2)).all()


@pytest.mark.parametrize("name", ["auto", "cutensor"])
def test_the_fastest_plan_is_emitted_and_refused_ones_are_skipped(race, name):
    with options(route=name):
        (call,) = custom_calls(lower())
        timings = step().timings_ms
    assert "kernel_rank = 2" in call
    assert not any("#3" in name for name in timings)
    assert ("xla" in timings) == (name == "auto")


@pytest.mark.parametrize(
    ("xla_ms", "copies", "route"),
    [
        (0.9, 0, "xla"),
        (1.01, 0, "xla"),
        (1.03, 0, "cutensor"),
        (0.99, 2**27, "cutensor"),
        (0.97, 2**27, "xla"),
    ],
)
def test_a_tie_goes_to_xla_unless_it_copies_much(
    race, monkeypatch, xla_ms, copies, route
):
    race(xla_ms)
    monkeypatch.setattr(xla, "copied_bytes", lambda pair: copies)
    assert step().route == route
    assert bool(custom_calls(lower())) == (route == "cutensor")


@pytest.mark.parametrize(
    ("dtype", "terms", "is_tuned"),
    [("float64", 128, False), ("float64", 8, True), ("float32", 128, True)],
)
def test_only_broad_float64_pairs_race_untuned_xla(monkeypatch, dtype, terms, is_tuned):
    races = []
    monkeypatch.setattr(bench, "_race", lambda *xs: races.append(xs[-1]) or [1.0, 9.0])
    monkeypatch.setattr(Plan, "time", lambda *_: 1.0)
    explain(
        SUBSCRIPTS, abstract((32, terms, 32), dtype), abstract((1024, terms), dtype)
    )
    assert races == [is_tuned]


def test_cutensor_stays_when_xla_cannot_be_raced(monkeypatch):
    error = jax.errors.JaxRuntimeError("INTERNAL: no kernel")
    monkeypatch.setattr(bench, "_race", raising(error))
    assert (step().route, step().reason) == (
        "cutensor",
        "XLA was not measured: INTERNAL: no kernel",
    )


def test_a_candidate_that_fails_to_run_is_skipped(imitation, race, monkeypatch):
    time = Plan.time

    def fail_at_rank_2(plan, *arguments):
        imitation.FailOnce(b"cutensorContract" if plan.kernel_rank == 2 else b"")
        return time(plan, *arguments)

    monkeypatch.setattr(Plan, "time", fail_at_rank_2)
    assert "kernel_rank = 0" in lower()


@pytest.mark.parametrize("flag", ["jax_disable_jit", "jax_debug_nans"])
def test_global_debugging_flags_do_not_reach_a_measurement(monkeypatch, flag):
    # On a GPU, an empty array may hold anything.
    monkeypatch.setattr(
        jax.lax, "empty", lambda s, t: jax.numpy.full(s, jax.numpy.nan).astype(t)
    )
    bench._allocator.cache_clear()
    jax.config.update(flag, True)
    try:
        assert "xla" in step().timings_ms
    finally:
        jax.config.update(flag, False)
        bench._allocator.cache_clear()


@pytest.mark.filterwarnings("ignore:NVRTC could not be loaded")
def test_one_process_of_many_does_not_fall_back_alone(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(_shim, "_load", lambda: "Run `pip install`")
    with pytest.raises(RuntimeError, match="pip install"):
        lower()


def test_xla_is_not_compiled_when_it_has_no_chance(monkeypatch):
    monkeypatch.setattr(xla.Xla, "bound_ms", lambda *_: 1.5)
    assert step().route == "cutensor"
    assert not any(name.startswith("xla") for name in step().timings_ms)


@pytest.mark.parametrize(
    ("name", "hungry_ms", "wins"),
    [
        ("auto", 0.97, False),
        ("auto", 0.94, True),
        ("cutensor", 0.85, False),
        ("cutensor", 0.75, True),
    ],
)
def test_more_workspace_must_earn_its_place(name, hungry_ms, wins):
    tensor = Tensor("i", (10**6,), jax.numpy.dtype("float64"))
    pair = Pair(tensor, tensor, tensor, "default")
    lean, hungry = Plan("64F"), Plan("64F", workspace_bytes=2**30)
    named = target.Target.unknown(Options(name))
    assert tuner._best({hungry: hungry_ms, lean: 1.0}, pair, named) == (
        hungry if wins else lean
    )


@pytest.mark.parametrize(
    ("precision", "computes"),
    [("default", {"TF32", "3XTF32", "32F"}), ("highest", {"32F"})],
)
def test_only_permitted_arithmetic_is_tried(race, precision, computes):
    timings = (
        explain(SUBSCRIPTS, *map(abstract, SHAPES), precision=precision)
        .steps[0]
        .timings_ms
    )
    assert set(re.findall(r"cutensor\((\w+)", " ".join(timings))) == computes


def test_the_time_budget(race, monkeypatch):
    monkeypatch.setattr(cutensor, "_BUDGET_SECONDS", 0)
    assert sum("#" in name for name in step().timings_ms) == 1


@pytest.mark.parametrize("autotune", [False, True])
@pytest.mark.parametrize(
    ("limit", "size"), [(0, 0), (100, 0), (700, 700), (5000, 1256)]
)
def test_workspace_limit(race, autotune, limit, size):
    with options(route="cutensor", autotune=autotune, workspace_limit=limit):
        assert f"tensor<{size}xui8>" in lower()
        assert step().workspace_bytes == size
        arrays = operands(SHAPES)
        assert_close(contract(SUBSCRIPTS, *arrays), reference(SUBSCRIPTS, *arrays))


def test_a_workspace_limit_is_not_evaded_through_xla(race):
    race(0.1)
    assert step().route == "xla"
    with options(workspace_limit=2000):
        assert step().route == "cutensor"


def test_a_second_process_measures_nothing_and_emits_the_same(imitation, race):
    first, runs = lower(), imitation.ContractionsRun()
    forget()
    imitation.SetFastestKernelRank(1)
    assert lower() == first
    assert imitation.ContractionsRun() == runs


def test_other_versions_of_cutensor_measure_again(imitation, race, monkeypatch):
    lower()
    forget()
    imitation.SetFastestKernelRank(1)
    monkeypatch.setattr(_shim, "_load", lambda: 21000)
    assert "kernel_rank = 1" in lower()


def test_a_pair_that_cutensor_cannot_plan_at_all_is_offered_again(race, monkeypatch):
    """A full GPU draws the same status from cuTENSOR as a pair that it lacks."""
    refusal = _shim.native.Refused("cutensorCreate returned NOT_SUPPORTED")
    with monkeypatch.context() as patch:
        patch.setattr(_shim.native, "required_workspace", raising(refusal))
        assert step().route == "xla"
    forget()
    assert step().route == "cutensor"


def test_a_refusal_is_cached(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cutensor.Cutensor, "default_plan", raising(RefusedError("never")))
        first = step()
    assert (first.route, "never" in first.reason) == ("xla", True)
    forget()
    assert step() == first


@pytest.mark.parametrize(
    ("where", "reason", "stored"),
    [
        ("no room", "not measured: the GPU has no room", []),
        ("the allocator", "not measured: RESOURCE_EXHAUSTED", []),
        ("cutensorCreatePlan", "not measured: cutensorCreatePlan returned", []),
        ("cutensorContract", "faster than XLA", ["XLA"]),
        ("cuStreamCreate", "not measured: cuStreamCreate returned", []),
        ("one candidate", "faster than XLA", ["XLA"]),
        ("no room for XLA", "no room for a whole program", ["cuTENSOR"]),
        ("compiling XLA's", "XLA was not measured: RESOURCE_EXHAUSTED", ["cuTENSOR"]),
        ("running XLA's", "XLA was not measured: RESOURCE_EXHAUSTED", ["cuTENSOR"]),
    ],
)
def test_a_shortage_of_memory_decides_only_for_this_process(
    imitation, race, monkeypatch, tuning_cache, where, reason, stored
):
    exhausted, time = "RESOURCE_EXHAUSTED: Out of memory\nwhile allocating", Plan.time

    def starve_rank_2(plan, *arguments):
        if plan.kernel_rank == 2:
            imitation.RunOutOfMemoryOnce(b"cutensorContract")
        return time(plan, *arguments)

    patches = {
        "no room": (bench.Bench, "free_bytes", 1000),
        "the allocator": (
            bench,
            "_allocator",
            lambda *_: raising(ValueError(exhausted)),
        ),
        "one candidate": (Plan, "time", starve_rank_2),
        "no room for XLA": (bench.Bench, "free_bytes", 10_000),
        "compiling XLA's": (
            bench,
            "_race",
            raising(jax.errors.JaxRuntimeError(exhausted)),
        ),
        "running XLA's": (bench, "_race", raising(ValueError(exhausted))),
    }
    if where == "cutensorCreatePlan":  # So that the shim holds no plan for the pair.
        make_plans(range(50_000, 50_000 + _shim.native.CACHE_CAPACITY))
    with monkeypatch.context() as patch:
        if where in patches:
            patch.setattr(*patches[where])
        else:
            imitation.RunOutOfMemoryOnce(where.encode())
        first = step()
    assert (first.route, reason in first.reason) == ("cutensor", True)
    arrays = operands(SHAPES)
    assert_close(contract(SUBSCRIPTS, *arrays), reference(SUBSCRIPTS, *arrays))
    assert step() == first
    assert list(entries(tuning_cache)) == stored

    forget()
    assert "kernel_rank = 2" in lower()
    assert step().reason == "it measured faster than XLA"
    assert entries(tuning_cache).keys() == {"cuTENSOR", "XLA"}


def test_a_failed_measurement_frees_its_arrays_at_once(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(Plan, "time", fail)
    gc.collect()
    gc.disable()
    try:
        before = len(jax.live_arrays("cpu"))
        assert "not measured" in step().reason
        assert len(jax.live_arrays("cpu")) <= before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[1, 2]",
        lambda text: '{"name": "something else"}',
        lambda text: text.replace('"kernel_rank": 2', '"kernel_rank": 0'),
        lambda text: text.replace('"format": 2', '"format": 99'),
    ],
    ids=["empty", "cut short", "a list", "foreign", "altered", "newer"],
)
def test_a_damaged_entry_costs_one_measurement(imitation, race, tuning_cache, damage):
    first = lower()
    entry = entries(tuning_cache)["cuTENSOR"]
    entry.write_text(damage(entry.read_text()))
    forget()
    runs = imitation.ContractionsRun()
    assert lower() == first
    assert imitation.ContractionsRun() > runs
    assert json.loads(entry.read_text())["plan"]["kernel_rank"] == 2


def test_a_cache_that_cannot_be_written_costs_one_measurement(
    imitation, race, tuning_cache
):
    tuning_cache.write_text("a file, where the folder should be")
    first, runs = lower(), imitation.ContractionsRun()
    jax.clear_caches()
    assert lower() == first
    assert imitation.ContractionsRun() == runs


def test_threads_measure_a_pair_once(race, caplog):
    def work(_):
        with jax.default_device(jax.devices("cpu")[0]):
            return step()

    with (
        caplog.at_level(logging.INFO, "jax_cutensor"),
        concurrent.futures.ThreadPoolExecutor(8) as pool,
    ):
        assert len(set(pool.map(work, range(8)))) == 1
    assert re.findall("Tuning abc,db->adc .* on (.*)", caplog.text) == [
        "cuTENSOR",
        "XLA",
    ]
    assert "Found cutensor(64F, default #2" in caplog.text


@pytest.mark.parametrize("fails", [False, True])
def test_cutensor_loads_in_the_background_and_a_measurement_waits(
    race, monkeypatch, fails
):
    suggest, threads = _shim.native.suggested_workspace, []

    def slow_at_first(*arguments):
        name = threading.current_thread().name
        if "warm_up" in name:
            time.sleep(0.2)
        threads.append(name)
        if fails and "warm_up" in name:
            raise _shim.native.OutOfMemory("the GPU was full for a moment")
        return suggest(*arguments)

    monkeypatch.setattr(_shim.native, "suggested_workspace", slow_at_first)
    with options(route="cutensor"):
        assert len(custom_calls(lower())) == 1
    assert ["warm_up" in name for name in threads] == [True, False]


def test_a_thread_that_cannot_start_blocks_no_later_measurement(race, monkeypatch):
    failure = RuntimeError("can't start new thread")
    with monkeypatch.context() as patch:
        patch.setattr(bench, "_loader", concurrent.futures.ThreadPoolExecutor(1))
        patch.setattr(threading.Thread, "start", raising(failure))
        bench.warm_up(list)
    assert not bench._measuring.locked()
    assert step().timings_ms


def test_no_warm_up_starts_during_a_measurement_or_another_warm_up():
    may_finish, loaded = threading.Event(), []
    with bench.one_at_a_time():
        bench.warm_up(lambda: loaded.append("during a measurement"))
    bench.warm_up(lambda: may_finish.wait(30) and loaded.append("first"))
    bench.warm_up(lambda: loaded.append("second"))
    may_finish.set()
    with bench.one_at_a_time():
        assert loaded == ["first"]


def test_a_long_wait_is_announced_once(race, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_WARNING_SECONDS", 0)
    monkeypatch.setattr(progress, "_seconds_spent", 0)
    explain(SUBSCRIPTS, *TYPES)
    explain(SUBSCRIPTS, *map(abstract, SHAPES))
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.fixture
def shown(race, monkeypatch, capsys):
    """What a function writes to the standard error, once so long has gone on tuning."""

    def run(function, *, is_terminal=True, seconds=100):
        monkeypatch.setattr(progress, "_QUIET_SECONDS", 50)
        monkeypatch.setattr(progress, "_WARNING_SECONDS", float("inf"))
        monkeypatch.setattr(progress, "_seconds_spent", seconds)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
        function()
        return capsys.readouterr().err

    return run


def left_on_the_line(text):
    """What a terminal shows after `text`, in which each return starts again."""
    parts = text.split("\r")
    return functools.reduce(lambda old, new: new + old[len(new) :], parts).strip()


def test_a_terminal_shows_the_progress_and_is_left_clean(shown):
    def both(*arrays):
        return contract(SUBSCRIPTS, *arrays[:2]), contract(SUBSCRIPTS, *arrays[2:])

    text = shown(lambda: jax.jit(both).lower(*TYPES, *map(abstract, SHAPES)))
    assert re.findall(r"timing (\w+) on pair (\d) of 2", text) == [
        (name, pair) for pair in "12" for name in ("cuTENSOR", "XLA")
    ]
    assert "\n" not in text
    assert not left_on_the_line(text)


def test_an_interruption_erases_the_progress_too(shown, monkeypatch):
    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            step()

    monkeypatch.setattr(Plan, "time", raising(KeyboardInterrupt))
    text = shown(interrupted)
    assert "timing cuTENSOR" in text
    assert not left_on_the_line(text)


@pytest.mark.parametrize(("is_terminal", "seconds"), [(False, 100), (True, 0)])
def test_a_log_or_a_short_wait_shows_no_progress(
    shown, tuning_cache, is_terminal, seconds
):
    assert not shown(lower, is_terminal=is_terminal, seconds=seconds)
    assert entries(tuning_cache)


def test_a_stream_that_can_only_write_shows_no_progress(race, monkeypatch):
    written = []
    monkeypatch.setattr(progress, "_seconds_spent", 100)
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=written.append))
    assert step().timings_ms
    assert not written


def gate(state):
    return contract(SUBSCRIPTS, state, jax.numpy.eye(3))


def scanned(length):
    return lambda x: jax.lax.scan(lambda x, _: (gate(x), None), x, length=length)


def called(count):
    """JAX keeps one jaxpr for all these calls."""
    return lambda x: functools.reduce(lambda x, f: f(x), [jax.jit(gate)] * count, x)


@pytest.mark.parametrize(
    ("repeat", "measured"),
    [
        (gate, {900}),
        (scanned(2), {900}),
        (scanned(400), {2, 900}),
        (scanned(10**6), {2}),
        (called(20), {2, 900}),
    ],
    ids=["once", "a short scan", "a long scan", "an endless scan", "many calls"],
)
def test_only_pairs_that_take_a_share_of_the_program_are_measured(
    race, monkeypatch, repeat, measured
):
    """Run once, the lesser pair takes a 450th of the time."""
    timed = set()
    monkeypatch.setattr(
        Plan, "time", lambda _, pair, *__: timed.add(pair.lhs.shape[0]) or 1.0
    )
    states = (abstract((rows, 3, 16), "float64") for rows in (2, 900))
    with options(route="cutensor"):
        program = jax.jit(lambda x, y: (repeat(x), gate(y))).lower(*states).as_text()
    assert timed == measured
    assert len(custom_calls(program)) == 2


def test_many_pairs_of_one_size_are_not_all_minor():
    nominal = target.Target.imagined(Options())
    pairs = [
        canonical_pair("a,a->", [(10**8 + extra,)] * 2, ["float32"] * 2)
        for extra in range(200)
    ]
    queue = TuningQueue([(pair, Use()) for pair in pairs], nominal.hardware)
    targets = (queue.target_for(pair, nominal) for pair in pairs)
    assert sum(each.options.autotune for each in targets) == 180


def test_explain_leaves_the_same_minor_pair_to_the_rules(imitation, race):
    chain = "asb,tu,us->atb"
    operand_types = [abstract(s, "float64") for s in [(900, 3, 16), (3, 3), (3, 3)]]
    with options(route="cutensor"):
        minor, major = explain(chain, *operand_types).steps
        assert (bool(minor.timings_ms), bool(major.timings_ms)) == (False, True)
        runs = imitation.ContractionsRun()
        jax.jit(functools.partial(contract, chain)).lower(*operand_types)
        assert imitation.ContractionsRun() == runs
        assert explain("tu,us", *operand_types[1:]).steps[0].timings_ms


@pytest.mark.parametrize(
    ("flags", "autotune", "processes", "measures"),
    [
        ("", False, 1, False),
        ("--xla_gpu_deterministic_ops", True, 1, False),
        ("--xla_dump_to=x --xla_gpu_exclude_nondeterministic_ops=true", True, 1, False),
        ("--xla_gpu_autotune_level=0", True, 1, False),
        ("", True, 2, False),
        ("--xla_gpu_deterministic_ops=false --xla_gpu_autotune_level=4", True, 1, True),
    ],
)
@pytest.mark.filterwarnings("ignore:NVRTC could not be loaded")
def test_repeatable_runs_ignore_the_cache_too(
    race, monkeypatch, flags, autotune, processes, measures
):
    assert "kernel_rank = 2" in lower()
    jax.clear_caches()
    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    with options(autotune=autotune):
        assert f"kernel_rank = {2 if measures else 0}" in lower()


def test_an_export_uses_the_rules_alone(imitation):
    plans = imitation.PlansMade()
    exported = exporter(functools.partial(contract, SUBSCRIPTS), ["cuda"])(*TYPES)
    assert "kernel_rank = 0" in exported.mlir_module()
    assert imitation.PlansMade() == plans
