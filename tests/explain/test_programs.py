"""`explain` of a whole function."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.programs import workloads
from jax_cutensor import (
    _hardware,
    _shim,
    accelerate,
    contract,
    explain,
    options,
    sparse,
)
from jax_cutensor._addition import Addition
from jax_cutensor._algorithms.kernels.plan import KernelPlan
from jax_cutensor._algorithms.tiled import search
from jax_cutensor._cost import LAUNCH_MS
from jax_cutensor._explain import timing
from jax_cutensor._primitive.adding import contract_add
from jax_cutensor._primitive.definition import contract_p
from jax_cutensor._tuning import tuner
from tests.helpers import CARDS, H200, abstract, equations, raising

H100 = CARDS["H100"]
GATE, STATE = abstract((4, 4), "complex128"), abstract((2000, 4, 2000), "complex128")
MATRIX = abstract((4096, 4096), "float64")
MATRIX_MS = H100.memory_ms(8 * MATRIX.size)


@pytest.fixture(autouse=True)
def nominal_h100(no_gpu, monkeypatch):
    monkeypatch.setattr(_hardware, "NOMINAL", H100)


def apply(gate, state):
    return jnp.einsum("ts,asb->atb", gate, state)


def parts(report):
    return {part.kind: part for part in report.parts}


CHECK = "Operators are guessed to pass their check, as unitary ones do."


def circuit(gates, state):
    for gate, qubit in zip(gates, (4, 6, 5), strict=True):
        state = apply(gate, state.reshape(2**qubit, 4, -1))
    return jnp.sum(jnp.abs(state))


def test_a_pair_has_the_route_that_the_rules_give_it_alone():
    report = explain(apply, GATE, STATE)
    (group,) = report.pairs
    (step,) = explain("ts,asb->atb", GATE, STATE).steps
    assert f"the rules say {group.route}: {group.reason}" in step.reason
    assert (group.route, group.runs, group.merged) == ("kernel", 1, 1)
    assert 1 < group.ms / H100.memory_ms(2 * 16 * STATE.size) < 1.5
    assert (report.plain_ms, report.accelerated_ms) == (group.xla_ms, group.ms)
    assert report.speedup > 2
    assert report.caveats == ()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.device = ""


def test_a_pair_keeps_the_options_that_it_was_traced_with():
    def twice(gate, state):
        with options(route="xla"):
            return apply(gate, state), contract("ts,asb->atb", gate, state)

    def once(gate, state):
        return twice(gate, state)[1]

    assert [group.route for group in explain(twice, GATE, STATE).pairs] == [
        "xla",
        "kernel",
    ]
    assert explain(once, GATE, STATE).speedup == 1
    with options(route="xla"):
        assert "no clear gain" in explain(apply, GATE, STATE).verdict


def test_a_modest_pair_gets_a_kernel_only_in_a_loop():
    def looped(gate, state, length):
        return lax.scan(lambda x, _: (apply(gate, x), None), state, length=length)[0]

    arrays = abstract((2, 2), "float64"), abstract((64, 2, 128), "float64")
    routes = [explain(looped, *arrays, n).pairs[0].route for n in (1, 50)]
    assert routes == ["xla", "kernel"]


def test_runs_are_counted_through_control_flow():
    step = jax.checkpoint(jax.jit(lambda x: jnp.tanh(x @ x)))

    def repeated(x, length=3):
        return lax.fori_loop(0, length, lambda _, y: step(step(y)), x)

    def nested(x):
        step(x)  # Nothing reads this.
        return lax.scan(lambda y, _: (repeated(y), None), x, length=5)[0]

    def on_platform(x):
        return lax.platform_dependent(x, cpu=step, cuda=repeated, default=step)

    for fn, runs, caveat in [
        (nested, 30, None),
        (on_platform, 6, None),
        (lambda x: repeated(x, x[0, 0].astype(int)), 20, "guessed to make 10 trips"),
        (lambda x: lax.cond(x[0, 0] > 0, step, jnp.sin, x), 0.5, "equally likely"),
    ]:
        report = explain(fn, MATRIX)
        assert [group.runs for group in report.pairs] == [runs]
        assert [caveat in each for each in report.caveats] == [True] * bool(caveat)


def test_pairs_with_one_canonical_form_are_one_group():
    def fn(a, b):
        return a @ a, jnp.einsum("xyj,jk->xyk", b, a)

    (group,) = explain(fn, abstract((6, 6)), abstract((2, 3, 6))).pairs
    assert (group.subscripts, group.runs) == ("ab,bc->ac", 2)
    assert group.operands == ("float32[6,6]", "float32[6,6]")


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_the_plain_time_does_not_depend_on_merging(transform):
    arrays = [GATE] * 3, abstract((2**24,), "complex128")
    plain = explain(transform(circuit), *arrays)
    merged = explain(transform(accelerate(circuit)), *arrays)
    assert max(group.merged for group in merged.pairs) > 1
    assert "Merging turns" in repr(merged)
    assert merged.plain_ms == pytest.approx(plain.plain_ms, rel=0.3)
    assert merged.accelerated_ms <= 1.01 * plain.accelerated_ms < plain.plain_ms / 2
    assert any("inferred" in caveat for caveat in merged.caveats)
    assert not any("inferred" in caveat for caveat in plain.caveats)


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        lambda f: jax.jit(jax.value_and_grad(f, argnums=(0, 1))),
        lambda f: functools.partial(jax.grad(jax.jit(f))),
        lambda f: jax.vmap(jax.grad(f), None, axis_size=1),
    ],
    ids=["grad", "jit", "partial", "vmap"],
)
def test_a_gradient_is_explained_in_the_faster_order(transform):
    arrays = [GATE] * 3, abstract((2**24,), "complex128")
    report = explain(transform(circuit), *arrays)
    written = explain(transform(accelerate(circuit)), *arrays)
    hidden = explain(lambda *xs: transform(circuit)(*xs), *arrays)
    assert report.accelerated_ms == pytest.approx(written.accelerated_ms, rel=0.01)
    assert report.plain_ms == hidden.plain_ms
    assert report.speedup > 1.2 * hidden.speedup
    check, caveat = sorted(report.caveats)
    assert check == CHECK
    assert caveat.startswith("These times are for grad(accelerate(f)).")
    assert f"{hidden.speedup:.1f} times" in caveat
    (caveat,) = {*hidden.caveats} - {CHECK}
    assert "grad(accelerate(f)) there may merge more" in caveat


def energy(gates, state):
    states = (state.reshape(2**qubit, 4, -1) for qubit in (4, 6, 5))
    return sum(jnp.vdot(state, x) for x in map(apply, gates, states)).real


def energies(gates, state):
    return lax.scan(lambda x, _: (jnp.sin(x), energy(gates, x)), state, length=3)[1]


@pytest.mark.parametrize("fn", [energy, lambda *xs: energies(*xs).sum()])
@pytest.mark.parametrize("argnums", [None, 0, 1, (0, 1)])
def test_the_fallback_of_shared_observables_is_not_counted(fn, argnums):
    fn = accelerate(fn) if argnums is None else jax.grad(accelerate(fn), argnums)
    report = explain(fn, [GATE] * 3, abstract((2**24,), "complex128"))
    assert {group.merged for group in report.pairs} == {6}
    assert {group.runs for group in report.pairs} in ({1}, {3})
    assert not any("equally likely" in caveat for caveat in report.caveats)


def test_a_scope_of_the_user_is_not_read():
    def fn(gate, state):
        with jax.named_scope("transpose(merged_5_pairs)"):
            return apply(gate, state)

    assert explain(fn, GATE, STATE) == explain(apply, GATE, STATE)


def test_the_gain_of_a_gradient_is_near_what_an_h100_measured():
    fn, arrays = workloads.PROGRAMS["circuit"](jnp.einsum, "gpu")
    assert 17.2 / 2 < explain(fn, *arrays).speedup < 17.2 * 2


def test_the_order_is_not_mentioned_where_it_does_not_matter():
    arrays = [GATE] * 3, abstract((2**24,), "complex128")
    assert explain(circuit, *arrays).caveats == (CHECK,)
    gradient = jax.grad(lambda x: jnp.sum(x @ x))
    for fn in (gradient, lambda x: gradient(x)):
        assert explain(fn, MATRIX).caveats == ()


def test_a_primitive_with_an_addend_is_a_pair_with_a_sum():
    traced = equations(functools.partial(contract, "ts,asb->atb"), GATE, STATE)
    (params,) = (each.params for each in traced if each.primitive is contract_p)
    adding = functools.partial(contract_add, **params, addition=Addition(1, 1))
    report = explain(adding, GATE, STATE, STATE)
    (group,), (alone,) = report.pairs, explain(apply, GATE, STATE).pairs
    state_ms = H100.memory_ms(16 * STATE.size)
    assert group.ms == pytest.approx(alone.ms + state_ms)
    assert report.plain_ms == pytest.approx(alone.xla_ms + 3 * state_ms + LAUNCH_MS)
    assert "kernel, with a sum" in repr(report)
    assert "Sums fused into pairs: 1." in repr(report)


@pytest.mark.parametrize(
    ("fn", "kernels", "passes"),
    [
        (lambda x, y: jnp.where(x > 0, jnp.sin(x) * y + 1, -y), 1, 3),
        (lambda x, y: jnp.sum(jax.nn.relu(x) * y), 1, 2),
        (lambda x, y: x / jnp.linalg.norm(x), 2, 3),
        (lambda x, y: (2 * x[:1024]).reshape(-1), 1, 0.5),
        (lambda x, y: x.reshape(-1), 0, 0),
        (lambda x, y: lax.dynamic_update_slice(x + y, y[:1024], (0, 0)), 2, 3.5),
        (lambda x, y: jnp.sin(x) @ (x + y), 2, 5),
    ],
)
def test_traffic_allows_for_fusion(fn, kernels, passes):
    other = parts(explain(fn, MATRIX, MATRIX)).get("other traffic")
    assert (other.runs if other else 0) == kernels
    expected = kernels * LAUNCH_MS + passes * MATRIX_MS
    assert (other.plain_ms if other else 0) == pytest.approx(expected, rel=1e-3)


def test_a_scan_copies_its_slices():
    report = explain(lambda x: lax.scan(lambda c, row: (c, -row), 0, x)[1], MATRIX)
    assert report.plain_ms == pytest.approx(3 * (4096 * LAUNCH_MS + 2 * MATRIX_MS))


@pytest.mark.parametrize(
    ("kind", "fn", "side", "dtype", "measured_ms"),
    [
        ("SVD", jnp.linalg.svd, 768, "float64", 90),
        ("SVD", jnp.linalg.svd, 1024, "float64", 144),
        ("SVD", jnp.linalg.svd, 2304, "complex128", 650),
        ("QR", jnp.linalg.qr, 768, "float64", 3.5),
        ("eigh", jnp.linalg.eigh, 768, "float64", 8.7),
    ],
)
def test_factorisations_bound_the_gain(kind, fn, side, dtype, measured_ms):
    report = explain(lambda x: fn(x @ x), abstract((side, side), dtype))
    assert parts(report)[kind].plain_ms == pytest.approx(measured_ms, rel=0.15)
    assert f"% is {kind}" in report.verdict
    assert ("no clear gain" in report.verdict) == (kind == "eigh")


@pytest.mark.parametrize(
    ("fn", "shape", "dtype", "measured_ms"),
    [
        (jnp.linalg.svd, (64, 64), "float64", 3.0),
        (jnp.linalg.svd, (256, 256), "float64", 25),
        (jnp.linalg.svd, (64, 64, 64), "float64", 189),
        (jnp.linalg.svd, (16, 256, 256), "complex128", 833),
        (jnp.linalg.eigh, (64, 64), "float64", 0.7),
        (jnp.linalg.eigh, (256, 256), "float64", 2.0),
        (jnp.linalg.eigh, (2, 256, 256), "float64", 9.3),
        (jnp.linalg.eigh, (2, 512, 512), "float64", 26),
        (jnp.linalg.qr, (256, 256), "float64", 0.78),
        (jnp.linalg.qr, (4096, 512), "float64", 4.0),
        (jnp.linalg.qr, (16, 256, 256), "float64", 46),
    ],
)
def test_factorisations_are_near_what_a_gpu_measured(fn, shape, dtype, measured_ms):
    assert 0.5 < explain(fn, abstract(shape, dtype)).plain_ms / measured_ms < 2


@pytest.mark.parametrize(
    ("fn", "largest"),
    [(jnp.linalg.svd, 32), (jnp.linalg.qr, 128)],
)
def test_the_time_of_a_batch_jumps_only_where_jax_starts_to_loop(fn, largest):
    for side in (32, 128):
        below, above = (explain(fn, abstract((999, n, n))) for n in (side, side + 1))
        ratio = above.plain_ms / below.plain_ms
        assert ratio > 5 if side == largest else 1 <= ratio < 1.2


def test_only_small_matrices_have_a_batched_svd():
    def ratio(side):
        one, many = (explain(jnp.linalg.svd, abstract((n, side, side))) for n in (1, 9))
        return many.plain_ms / one.plain_ms

    assert ratio(16) < 1.05
    assert ratio(256) == pytest.approx(9, rel=0.05)


def test_a_solve_does_not_count_the_rules_for_its_derivatives():
    report = explain(jnp.linalg.solve, MATRIX, MATRIX)
    assert (parts(report)["LU"].runs, parts(report)["triangular solves"].runs) == (1, 2)
    assert report.pairs == ()


def test_work_that_is_not_a_dense_pair():
    blocks = sparse.BlockSparse.from_dense(np.eye(4), [(2, 2)] * 2, [(0, 0), (1, 1)])

    def fn(t, integers):
        product = sparse.contract("ij,jk->ik", t, t)
        return (
            product,
            integers @ integers,
            jnp.fft.fft(integers),
            t.data[:0] @ t.data[:0],
        )

    report = explain(fn, blocks, abstract((512, 512), "int32"))
    assert report.pairs == ()
    for kind in ("block-sparse contractions", "dots that stay as they are"):
        part = parts(report)[kind]
        assert part.runs == 1
        assert 0 < part.plain_ms == part.accelerated_ms < 1
    assert report.caveats == ("Of fft, only the operands and results are counted.",)


@pytest.mark.parametrize(
    ("name", "plain_ms", "accelerated_ms"),
    [("dmrg", 5.14, 3.97), ("vmap_mixed", 2.24, 1.30)],
)
def test_it_is_near_what_an_h100_measured(name, plain_ms, accelerated_ms):
    fn, arrays = workloads.PROGRAMS[name](contract, "mid")
    report = explain(fn, *arrays)
    assert report.plain_ms == pytest.approx(plain_ms, rel=0.3)
    assert report.accelerated_ms == pytest.approx(accelerated_ms, rel=0.3)


def test_a_long_program_has_a_short_table_and_few_choices(monkeypatch):
    monkeypatch.setattr(timing, "MOST_CHOICES", 2)
    gate = abstract((20, 20), "complex128")
    states = [abstract((100 * n, 20, 400), "complex128") for n in range(1, 14)]
    search.best_tilings.cache_clear()
    report = explain(lambda gate, xs: [apply(gate, x) for x in xs], gate, states)
    assert search.best_tilings.cache_info().misses == 2
    routes = [group.route for group in report.pairs]
    assert routes == ["kernel"] * 2 + ["undecided"] * 11
    first, *_, last = (group.xla_ms / group.ms for group in report.pairs)
    assert last == pytest.approx(first, rel=0.1)
    assert "the 2 costliest pairs" in report.caveats[0]
    text, page = repr(report), report._repr_html_()
    assert text.count("->") == page.count("-&gt;") == 10
    assert "\n3 more " in text
    assert text.endswith(report.verdict)
    assert page.endswith(f"<p>{report.bound}</p>")


def test_arguments_reach_the_function_as_for_accelerate():
    def fn(tree, count, *, precision, optimize, subject):
        assert (precision, optimize, subject) == ("mine", None, np.int64(2))
        return [tree["a"] @ x for x in tree["b"][:count]], "a name"

    tree = {"a": np.ones((3, 3)), "b": [jnp.ones(3), abstract((3,), float), None]}
    report = explain(fn, tree, 2, precision="mine", optimize=None, subject=np.int64(2))
    assert [group.runs for group in report.pairs] == [2]
    assert "cost only their launches" in report.verdict
    assert repr(explain(jnp.ravel, MATRIX)).endswith("It has nothing to compute.")


def test_it_uses_the_local_gpu_but_runs_nothing_there(monkeypatch):
    nominal = explain(apply, GATE, STATE)
    gpu = types.SimpleNamespace(
        platform="gpu", device_kind="NVIDIA H200", client=None, process_index=0
    )
    monkeypatch.setattr(_shim, "local_gpu", lambda: gpu)
    monkeypatch.setattr(_shim, "properties", lambda _: H200)
    for owner, name in [
        (tuner, "measure"),
        (KernelPlan, "image"),
        (KernelPlan, "prefetch"),
    ]:
        monkeypatch.setattr(owner, name, raising(AssertionError(name)))
    local = explain(apply, GATE, STATE)
    assert "nominal" in nominal.verdict
    assert "this machine's NVIDIA H200" in local.verdict
    assert local.plain_ms / nominal.plain_ms < 0.9


def test_sharded_programs_say_what_is_left_out():
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    rows = MATRIX.update(sharding=jax.NamedSharding(mesh, jax.P("x")))
    local = jax.shard_map(lambda x: x @ x.T, mesh=mesh, out_specs=jax.P("x"))
    report = explain(local, rows)
    assert report.pairs[0].operands == ("float64[1024,4096]",) * 2
    assert ["shard" in caveat for caveat in report.caveats] == [True, True]


def test_bad_input():
    small = abstract((8, 8))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, n"), "float32")
    with pytest.raises(ValueError, match="needs concrete shapes"):
        explain(jnp.matmul, symbolic, symbolic)
    with pytest.raises(ValueError, match="No memory could hold"):
        explain(jnp.outer, *[abstract((2**30,))] * 2)
    with pytest.raises(ValueError, match="returns no array"):
        explain(lambda x: types.SimpleNamespace(square=x @ x), MATRIX)
    with pytest.raises(TypeError, match=r"apply\(\) missing 1 required"):
        explain(apply, GATE)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        explain(lambda x: x if x[0, 0] else -x, MATRIX)
    with pytest.raises(TypeError, match=r"^explain\(\) got an unexpected keyword"):
        explain("ij,jk", MATRIX, MATRIX, bond=2)
    with (
        options(route="kernel"),
        pytest.raises(ValueError, match="route='kernel' cannot run") as caught,
    ):
        explain(lambda x: contract("ij,jk", x, x, precision="BF16_BF16_F32"), small)
    assert "The contraction was" in caught.value.__notes__[0]
