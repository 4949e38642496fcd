"""What we read of JAX's private state, and what a user gets if that state moves.

Warnings are errors here, so the tests that move nothing fail on a JAX that has.
"""

import collections
import contextlib
import functools
import gc
import inspect
import logging
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import pjit
from jax._src.interpreters import pxla
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Jaxpr, Primitive, find_top_trace
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_cutensor import _compat, accelerate, contract, explain, options
from jax_cutensor._errors import warn_once
from tests.helpers import (
    abstract,
    assert_close,
    custom_calls,
    kernel_calls,
    operands,
    primitives,
    random,
)

LOWERING = "lower_sharding_computation"


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    yield
    warn_once.cache_clear()
    jax.clear_caches()


@contextlib.contextmanager
def one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (warning,) = caught
    assert f"internals of JAX {jax.__version__}" in str(warning.message)


def spying():
    """An identity, and what each lowering of it finds the program to be."""
    spy, seen = Primitive("spy"), []
    spy.def_abstract_eval(lambda x: x)
    mlir.register_lowering(
        spy, lambda _, x: seen.append(_compat.program_being_lowered()) or [x]
    )
    return spy.bind, seen


def test_a_lowering_rule_finds_the_whole_program_its_device_and_its_donations():
    spy, seen = spying()
    device, constant = jax.devices("cpu")[2], random((64,))

    def program(unused, kept, donated):
        return jax.jit(spy)(jnp.sin(kept)) + donated * constant

    x = jax.device_put(random((64,)), device)
    jax.jit(program, donate_argnums=2).lower(x, x, x)
    (found,) = seen
    names = [equation.primitive.name for equation in found.jaxpr.eqns]
    assert names == ["sin", "jit", "mul", "add"]
    assert found[1:] == ((device,), (False, True), True)


def test_a_lowering_rule_finds_a_mesh_s_devices_and_none_for_an_abstract_mesh():
    spy, seen = spying()
    devices, axes = tuple(jax.devices("cpu")[::-1]), (AxisType.Auto,)
    concrete = jax.sharding.Mesh(np.array(devices), ("i",), axis_types=axes)
    for mesh in (concrete, AbstractMesh((2,), ("i",), axes)):
        x = jax.ShapeDtypeStruct((8,), "float32", sharding=NamedSharding(mesh, P("i")))
        jax.jit(spy).trace(x).lower(lowering_platforms=("cpu",))
    assert [found.devices for found in seen] == [devices, ()]


def test_a_callback_of_custom_partitioning_has_no_program_and_gives_no_warning():
    spy, seen = spying()
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("i",))
    rows = NamedSharding(mesh, P("i"))
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(
        partition=lambda mesh, *_: (mesh, spy, rows, (rows,)), sharding_rule="i -> i"
    )
    jax.jit(identity).lower(jax.device_put(random((8,)), rows)).compile()
    assert seen == [None]


def edit_the_lowering(monkeypatch, **names):
    """Renames JAX's function, or variables of it, in the code that JAX runs."""
    function = inspect.unwrap(getattr(pxla, LOWERING))
    code = function.__code__
    edited = code.replace(
        co_name=names.get(code.co_name, code.co_name),
        co_varnames=tuple(names.get(name, name) for name in code.co_varnames),
    )
    assert edited != code
    monkeypatch.setattr(function, "__code__", edited)


def remove_the_lowering(monkeypatch):
    edit_the_lowering(monkeypatch, **{LOWERING: "moved"})
    monkeypatch.setattr(pjit, "pxla", types.SimpleNamespace(**vars(pxla)))
    monkeypatch.delattr(pxla, LOWERING)


LOWERING_MOVES = {
    name: functools.partial(edit_the_lowering, **{name: "moved"})
    for name in (LOWERING, "jaxpr", "device_assignment", "donated_invars")
} | {"removed": remove_the_lowering}


def residual(c, x, gate):
    return c + jnp.einsum("asb,ts->atb", x, gate)


SHAPES = [(64, 4, 64), (64, 4, 64), (4, 4)]


@pytest.mark.usefixtures("cutensor")
@pytest.mark.parametrize("move", LOWERING_MOVES)
def test_if_the_lowering_moves_a_named_route_runs_and_overwrites_nothing(
    monkeypatch, move
):
    def run():
        jax.clear_caches()
        program = jax.jit(accelerate(residual), donate_argnums=0).lower(*arrays)
        assert_close(program.compile()(*map(jnp.array, arrays)), residual(*arrays))
        (call,) = custom_calls(program.as_text())
        return "operand_index = 2" in call

    arrays = operands(SHAPES)
    assert run()
    LOWERING_MOVES[move](monkeypatch)
    with one_warning():
        assert [run(), run()] == [False, False]


@pytest.mark.usefixtures("imitation")
def test_if_the_lowering_moves_xla_gets_the_pairs_as_any_may_be_for_the_host(
    monkeypatch,
):
    def has_custom_call():
        jax.clear_caches()
        with options(autotune=False):
            product = jax.jit(functools.partial(contract, "asb,ts->atb"))
            text = product.lower(abstract((2048, 4, 2048)), abstract((4, 4))).as_text()
        return bool(custom_calls(text) + kernel_calls(text))

    assert has_custom_call()
    remove_the_lowering(monkeypatch)
    with one_warning():
        assert not has_custom_call()


def power(x, n):
    return functools.reduce(jnp.matmul, [x] * n)


def test_every_argument_of_jit_is_read_back():
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
    keywords = {
        "in_shardings": (sharding,),
        "out_shardings": sharding,
        "static_argnums": (1,),
        "static_argnames": ("n",),
        "donate_argnums": (0,),
        "donate_argnames": ("x",),
        "keep_unused": True,
        "device": None,
        "backend": None,
        "inline": _compat.INLINE,
        "compiler_options": {"xla_embed_ir_in_executable": True},
    }
    assert ["fun", *keywords] == list(inspect.signature(jax.jit).parameters)
    found = _compat.as_jitted(jax.jit(power, **keywords))
    assert found == (power, inspect.signature(power), keywords)


def without_a_field(jitted, monkeypatch):
    fields = jitted._jit_info._asdict()
    del fields["keep_unused"]
    jitted._jit_info = types.SimpleNamespace(**fields)


JIT_MOVES = {
    "_jit_info": lambda jitted, _: delattr(jitted, "_jit_info"),
    "_fun": lambda jitted, _: delattr(jitted, "_fun"),
    "a field": without_a_field,
    "a new keyword": lambda _, monkeypatch: monkeypatch.setattr(
        _compat, "_JIT_KEYWORDS", {*_compat._JIT_KEYWORDS, "new"}
    ),
}


@pytest.mark.parametrize("move", JIT_MOVES)
def test_if_jit_s_arguments_move_the_function_is_still_accelerated(monkeypatch, move):
    jitted = jax.jit(power, static_argnums=1, donate_argnums=0)
    JIT_MOVES[move](jitted, monkeypatch)
    values = random((4, 4))
    x = jnp.array(values) + 0
    with one_warning():
        assert_close(accelerate(jitted)(x, 3), values @ values @ values)
        names = primitives(lambda x: accelerate(jitted)(x, 3), values)
        explain(lambda x: jitted(x, 3), values)
    assert x.is_deleted()
    assert ["contract" in name for name in names] == [False, True, True]


class Holder:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value


def in_a_cycle(x):
    holder = Holder(x)
    holder.itself = holder
    return holder


HIDING_PLACES = {
    "attribute": Holder,
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "method": lambda x: Holder(x).get,
    "partial": lambda x: functools.partial(print, x),
    "default": lambda x: lambda y=x: y,
    "keyword default": lambda x: lambda *, y=x: y,
    "generator": lambda x: Holder(y for y in [x]),
    "deque": lambda x: Holder(collections.deque([x])),
    "jitted closure": lambda x: jax.jit(lambda: x),
    "cycle": in_a_cycle,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_an_array_that_is_hidden_in_a_result_is_found(place):
    with pytest.raises(TypeError, match="not a valid JAX type"):
        accelerate(lambda x: HIDING_PLACES[place](x @ x))(jnp.eye(2))


def test_the_search_for_hidden_arrays_stays_out_of_jax_s_records(monkeypatch):
    """Through those it would reach every tracer, and much of the process."""
    visited, referents = [], gc.get_referents
    monkeypatch.setattr(
        gc, "get_referents", lambda x: visited.append(x) or referents(x)
    )
    square, logger = jax.jit(lambda x: x @ x), logging.Logger("apart")

    def function(x, outer):
        y = square(x + outer)
        held = [square, jax.make_jaxpr(square)(y), jax.typeof(y), outer, logger, jnp]
        return y, Holder([*held, find_top_trace(()), Holder, inspect.currentframe()])

    x = jnp.eye(2)
    assert_close(jax.jit(lambda z: accelerate(function)(x, z)[0])(x), 4 * x)
    assert 0 < len(visited) < 2000
    records = (jax.core.Trace, Jaxpr, types.FrameType)
    assert not any(isinstance(value, records) for value in visited)


def hide_the_trace(monkeypatch):
    """Makes `Tracer._trace` missing for this package, though JAX still finds it."""
    slot = jax.core.Tracer._trace

    def read(tracer):
        if sys._getframe(1).f_globals["__name__"].startswith("jax_cutensor"):
            raise AttributeError("_trace")
        return slot.__get__(tracer)

    monkeypatch.setattr(jax.core.Tracer, "_trace", property(read, slot.__set__))


def with_a_holder(x):
    y, holder = accelerate(lambda holder: (holder.value @ x, holder))(Holder(x))
    return y + holder.value


def test_if_a_tracer_s_trace_moves_a_hidden_array_is_left_for_jax_to_refuse(
    monkeypatch,
):
    x = jnp.array(random((4, 4)))
    hide_the_trace(monkeypatch)
    with one_warning():
        assert_close(jax.jit(with_a_holder)(x), x @ x + x)
        holder = accelerate(lambda x: Holder(x @ x))(x)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        holder.value + 1


def test_if_grad_s_closure_moves_explain_warns(monkeypatch):
    def grad(f):
        return lambda x: jax.vjp(f, x)[1](1.0)[0]

    gradient, x = grad(lambda x: (x @ x).sum()), random((4, 4))
    expected = str(explain(gradient, x))
    monkeypatch.setattr(jax, "grad", grad)
    with one_warning():
        assert str(explain(gradient, x)) == expected


@pytest.mark.usefixtures("cutensor")
def test_several_moves_give_one_warning(monkeypatch, caplog):
    x, jitted = jnp.array(random((4, 4))), jax.jit(with_a_holder)
    remove_the_lowering(monkeypatch)
    hide_the_trace(monkeypatch)
    del jitted._jit_info
    with one_warning(), caplog.at_level(logging.INFO, "jax_cutensor"):
        assert_close(accelerate(jitted)(x), x @ x + x)
    assert all(name in caplog.text for name in (LOWERING, "_trace", "_jit_info"))
