"""The rule that has a pair add its product to another tensor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutensor import accelerate, contract, contractions_saveable, options
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._program.rules import sums
from tests.helpers import (
    PAIR,
    abstract,
    assert_close,
    cuda_program,
    custom_calls,
    equations,
    kernel_calls,
    operands,
)

on_cutensor = pytest.mark.usefixtures("cutensor")
ADDING = f"{PAIR}_add"
STATE, GATE = (5, 4, 16), (4, 4)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(sums, "_LEAST_BYTES", 0)


def apply(x, gate):
    return jnp.einsum("asb,ts->atb", x, gate)


def additions(function, *arrays):
    found = equations(accelerate(function), *arrays)
    return [e.params["addition"] for e in found if e.primitive.name == ADDING]


def calls(program):
    return custom_calls(program) + kernel_calls(program)


def in_place(function, *arrays, **keywords):
    """For each call that adds, whether XLA is told that it overwrites its addend."""
    program = jax.jit(accelerate(function), **keywords).lower(*arrays).as_text()
    return ["operand_index = 2" in c for c in calls(program) if "alpha_real" in c]


def program_arrays(dtype="complex64", gate_dtype=None):
    """An addend, a state, a gate and a scalar."""
    dtypes = [dtype, dtype, gate_dtype or dtype, dtype]
    return operands([STATE, STATE, GATE, ()], dtypes)


@pytest.mark.usefixtures("any_size")
def test_a_chain_of_sums_is_one_call_for_each_pair(route):
    def chain(c, x, gate, s):
        total = c - 0.5j * apply(x, gate) + apply(x, s * gate.T)
        return apply(x, gate * gate) / 4 - total

    arrays = program_arrays()
    assert additions(chain, *arrays) == [
        (-0.5j, 1, "if writable"),
        (1, 1, "always"),
        (0.25, -1, "always"),
    ]
    assert_close(jax.jit(accelerate(chain))(*arrays), chain(*arrays))
    if route != "auto":
        assert in_place(chain, *arrays) == [False, True, True]


FUSED = {
    "sum": (lambda c, x, g, s: c + apply(x, g), [(1, 1)]),
    "reversed": (lambda c, x, g, s: apply(x, g) - c, [(1, -1)]),
    "negated": (lambda c, x, g, s: -apply(x, g) + 2.0 * c, [(-1, 2)]),
    "constants": (lambda c, x, g, s: c - 3 * (apply(x, g) / 2), [(-1.5, 1)]),
    "real_gate": (lambda c, x, g, s: c + 2 * apply(x, g.real), [(2, 1)]),
    "reshaped": (lambda c, x, g, s: c.ravel() + 2 * apply(x, g).ravel(), [(2, 1)]),
    "two_products": (lambda c, x, g, s: apply(c, g) - apply(x, g), [(-1, 1)]),
    "its_own_operand": (lambda c, x, g, s: x + apply(x, g), [(1, 1)]),
    # XLA makes one array of these two, which is then both the addend and an operand.
    "repeated_pair": (
        lambda c, x, g, s: (
            apply(x, g) + (apply(x, g).reshape(-1, 4) @ g).reshape(STATE)
        ),
        [(1, 1)],
    ),
    "read_by_a_pair": (lambda c, x, g, s: apply(c + apply(x, g), g), [(1, 1)]),
    "cotangents": (
        lambda c, x, g, s: jax.vjp(lambda y: (apply(y, g), apply(y, g.T)), x)[1](
            (c, x)
        ),
        [(1, 1)],
    ),
}


@on_cutensor
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("name", FUSED)
def test_what_is_fused(name):
    function, factors = FUSED[name]
    arrays = program_arrays("complex128")
    assert [each[:2] for each in additions(function, *arrays)] == factors
    lowered = jax.jit(accelerate(function)).lower(*arrays)
    assert "alpha_real" in lowered.as_text()
    assert_close(lowered.compile()(*arrays), function(*arrays))


def across_an_effect(c, x, g, s):
    product = apply(x, g)
    jax.debug.callback(lambda: None)
    return c + product


def across_a_donation(c, x, g, s):
    product = apply(x, g)
    return jax.jit(jnp.sin, donate_argnums=0)(x), c + product


def holding_a_larger_operand(c, x, g, s):
    product = jnp.einsum("asb,ts->atb", jnp.tile(x, (1, 2, 1)), jnp.tile(g, (1, 2)))
    return product + lax.optimization_barrier(c)


LEFT_ALONE = {
    "elementwise_addend": lambda c, x, g, s: jnp.sin(c) + apply(x, g),
    "scaled_addend": lambda c, x, g, s: s * c + apply(x, g),
    "transposed_addend": lambda c, x, g, s: c.reshape(16, 4, 5).T + apply(x, g),
    "broadcast": lambda c, x, g, s: c[:1] + apply(x, g),
    "elementwise_reader": lambda c, x, g, s: (c + apply(x, g)) * c,
    "product_is_needed": lambda c, x, g, s: (p := apply(x, g), c + p),
    "multiple_is_needed": lambda c, x, g, s: (p := 2 * apply(x, g), c + p),
    "wider_addend": lambda c, x, g, s: c + apply(x.astype("f"), g.astype("f")),
    "zero": lambda c, x, g, s: c + 0 * apply(x, g),
    "traced_factor": lambda c, x, g, s: c - s * apply(x, g),
    "traced_divisor": lambda c, x, g, s: c + apply(x, g) / s,
    "effect": across_an_effect,
    "donation": across_a_donation,
    "larger_operand": holding_a_larger_operand,
}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_left_to_xla(name):
    assert additions(LEFT_ALONE[name], *program_arrays("float64")) == []


def test_only_a_large_product_is_added_by_its_pair():
    def found(rows):
        state = abstract((rows, 4, 16))
        return additions(lambda c, x, g: c + apply(x, g), state, state, abstract(GATE))

    assert not found(300)
    assert found(400)


@on_cutensor
@pytest.mark.usefixtures("any_size")
def test_an_addend_is_overwritten_only_where_that_needs_no_copy():
    def plain(c, x, g):
        return c + apply(x, g)

    def looped(step):
        return lambda c, x, g: lax.scan(lambda y, _: (step(y, c, g), None), x, length=2)

    def until(c, x, g):
        return lax.while_loop(lambda y: y[0, 0, 0] < 1, lambda y: plain(y, x, g), c)

    def residual(c, x, g):
        y = apply(x, g)
        return y + apply(apply(y, g), g)

    arrays = program_arrays("float64")[:3]
    for function, keywords, expected in [
        (plain, {}, False),
        (plain, {"donate_argnums": 0}, True),
        (plain, {"donate_argnums": 1}, False),
        (jax.jit(plain), {"donate_argnums": 0}, True),
        (lambda c, x, g: jax.jit(plain)(apply(c, g), x, g), {}, True),
        (lambda c, x, g: (y := apply(c, g), plain(y, x, g)), {}, False),
        (lambda c, x, g: plain(y := apply(c, g), y, g), {}, False),
        (residual, {}, True),
        (looped(plain), {}, True),
        (looped(lambda y, c, g: plain(c, y, g)), {}, False),
        (until, {}, True),
    ]:
        assert in_place(function, *arrays, **keywords) == [expected]


@pytest.mark.usefixtures("any_size")
def test_a_plan_that_cannot_add_leaves_the_program_as_it_was():
    def text(function):
        arrays = map(abstract, (STATE, STATE, GATE))
        lines = cuda_program(function, *arrays).splitlines()
        return lines[1:]

    def function(c, x, g):
        return c - apply(x, g)

    assert additions(function, *program_arrays("float32")[:3])
    assert text(accelerate(function)) == text(function)


@on_cutensor
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("alpha", [2.0, 2j])
@pytest.mark.parametrize("rows", [2, 8])
def test_a_real_view_adds_or_leaves_it_to_xla(alpha, rows):
    def function(c, x, g):
        return c + alpha * contract("asb,ts->atb", x, g, conjugate=(True, False))

    shapes = [(5, rows, 16), STATE, (rows, 4)]
    arrays = operands(shapes, ["complex128", "complex128", "float64"])
    assert len(in_place(function, *arrays)) == (alpha == 2 and rows == 8)
    assert_close(jax.jit(accelerate(function))(*arrays), function(*arrays))


def conjugated(c, x, g):
    first = (0.5 - 2j) * jnp.einsum("asb,ts->atb", x.conj(), g) - 3 * c
    return first + 2j * jnp.einsum("ts,asb->atb", g.conj(), c)


def loss(function):
    return lambda *arrays: jnp.sum(jnp.cos(function(*arrays)).real)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("route", ["auto", "cutensor"], indirect=True)
@pytest.mark.parametrize("gate_dtype", ["complex128", "float64"])
@pytest.mark.mostly_any_jax
def test_derivatives(route, gate_dtype):
    arrays = [x / 8 for x in program_arrays("complex128", gate_dtype)[:3]]

    def derivatives(function):
        gradient = jax.grad(loss(function), (0, 1, 2))
        partial = [jax.grad(loss(function), i)(*arrays) for i in range(3)]
        return partial, jax.jvp(gradient, arrays, arrays)

    assert len(additions(conjugated, *arrays)) == 2
    ours = jax.jit(lambda: derivatives(accelerate(conjugated)))()
    assert_close(ours, jax.jit(lambda: derivatives(conjugated))(), 1e-12)


@pytest.mark.usefixtures("any_size")
def test_a_factor_costs_a_derivative_no_pass_over_memory():
    function = accelerate(lambda c, x, g: c + 2 * apply(x, g))
    arrays = program_arrays("float64")[:3]
    found = equations(lambda *a: jax.vjp(function, *a)[1](a[0]), *arrays)
    scaled = [e.outvars[0].aval.shape for e in found if e.primitive.name == "mul"]
    assert scaled == [GATE, GATE]


@on_cutensor
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    "axes", [(0, 1, None), (0, None, None), (None, 0, 2), (2, 0, 0)]
)
def test_vmap(axes):
    def function(c, x, g):
        return c - 2 * apply(x, g)

    arrays = [
        x if axis is None else np.stack([x, x * x], axis)
        for x, axis in zip(program_arrays("float64"), axes, strict=False)
    ]
    mapped = jax.vmap(accelerate(function), axes)
    assert len(in_place(mapped, *arrays)) == (axes == (0, 1, None))
    assert_close(mapped(*arrays), jax.vmap(function, axes)(*arrays))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(("policy", "count"), [(None, 2), (contractions_saveable, 1)])
def test_checkpoint(policy, count):
    def function(c, x, g):
        return c + apply(x, g)

    arrays = program_arrays("float64")[:3]
    gradient = jax.grad(jax.checkpoint(loss(accelerate(function)), policy=policy), 2)
    found = equations(gradient, *arrays)
    assert sum(e.primitive.name == ADDING for e in found) == count
    assert_close(gradient(*arrays), jax.grad(loss(function), 2)(*arrays))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("kind", ["Manual", "Explicit", "Auto"])
def test_sharded_sums(kind):
    def function(c, x, g, s):
        return c.reshape(len(c), -1) + 2 * contract("asb,ts->atb", x, s * g).reshape(
            len(c), -1
        )

    arrays = operands([(4, 4, 64), (4, 4, 64), GATE, ()])
    expected = function(*arrays), jax.grad(loss(function), (1, 2, 3))(*arrays)
    axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Explicit"))
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    specs = (jax.P("x"), jax.P("x"), jax.P(), jax.P())
    if kind == "Manual":
        function = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=specs[0]
        )
    with jax.set_mesh(mesh):
        arrays = list(map(jax.device_put, arrays, specs))
        assert len(additions(function, *arrays)) == (kind == "Manual")
        ours = accelerate(function)
        found = jax.jit(lambda *a: (ours(*a), jax.grad(loss(ours), (1, 2, 3))(*a)))
        assert_close(found(*arrays), expected)


@pytest.mark.usefixtures("any_size")
def test_a_sum_that_is_sharded_only_after_it_is_fused():
    def function(c, x, g):
        return c + apply(x, g)

    arrays = operands([(4, 4, 8), (4, 4, 8), GATE])
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    traced = jax.make_jaxpr(accelerate(function))(*arrays)
    assert ADDING in str(traced)
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    run = jax.jit(jax.extend.core.jaxpr_as_fun(traced), out_shardings=sharding)
    assert_close(run(*arrays), function(*arrays))


@pytest.mark.usefixtures("any_size", "imitation")
def test_the_variant_that_adds_is_compiled_ahead(monkeypatch):
    fetched = []
    monkeypatch.setattr(compiler, "prefetch", lambda v, _: fetched.append(v.adds))
    arrays = program_arrays()[:3]
    with options(route="kernel"):
        jax.jit(accelerate(lambda c, x, g: c * apply(x, g))).lower(*arrays)
        assert fetched == [False]
        jax.jit(accelerate(lambda c, x, g: c + apply(x, g))).lower(*arrays)
    assert fetched == [False, False, True]
