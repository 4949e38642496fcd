import concurrent.futures
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

from jax_cutensor import accelerating, options
from jax_cutensor._primitive.definition import contract_p
from jax_cutensor._program import rewriting
from tests.helpers import PAIR, assert_close, equations, primitives, random
from tests.program.functions import in_pallas, square_jvp, square_vjp

X = random((4, 4))


@pytest.fixture
def doubling(monkeypatch):
    """Makes each rewritten dot double its result, so that values show what has run."""

    def optimise(equations, *rest, original=rewriting.optimise):
        return [
            e.replace(primitive=doubled_p) if e.primitive is contract_p else e
            for e in original(equations, *rest)
        ]

    monkeypatch.setattr(rewriting, "optimise", optimise)
    monkeypatch.setattr(rewriting, "_rewritten", weakref.WeakKeyDictionary())


def doubled(*operands, **params):
    return 2 * contract_p.bind(*operands, **params)


doubled_p = jax.extend.core.Primitive("doubled")
doubled_p.def_impl(doubled)
doubled_p.def_effectful_abstract_eval(contract_p.abstract_eval)
mlir.register_lowering(doubled_p, mlir.lower_fun(doubled, multiple_results=False))


@jax.jit
def square(x):
    return x @ x


def is_accelerated(f=square):
    """Whether the one dot of `f` is rewritten, under the fixture `doubling`."""
    return {1.0: False, 2.0: True}[float(f(np.ones((1, 1)))[0, 0])]


def scan_step(x, _):
    return x @ x, None


def while_test(state):
    return state[0] < 1


def while_step(state):
    return state[0] + 1, state[1] @ state[1]


def sum_with_a_product_for_gradient():
    f = jax.custom_vjp(lambda x: x.sum())
    f.defvjp(lambda x: (x.sum(), x), lambda x, c: (float(c) * square(x),))
    return f


def product(x):
    return x @ x


def sharded(x):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(square, mesh=mesh, in_specs=P(), out_specs=P())(x)


CALLS = {
    "jit": square,
    "operator": lambda x: jnp.asarray(x) @ x,
    "lone dot": lambda x: jnp.tensordot(x, x, 1),
    "scan": lambda x: lax.scan(scan_step, x, length=1)[0],
    "cond": lambda x: lax.cond(True, product, jnp.sin, x),
    "while": lambda x: lax.while_loop(while_test, while_step, (0, x))[1],
    "checkpoint": jax.checkpoint(product),
    "vmap": lambda x: jax.vmap(square)(x[None])[0],
    "grad": jax.grad(lambda x: square(x).sum() / 2),
    "jit of grad": jax.jit(jax.grad(lambda x: square(x).sum() / 2)),
    "custom_jvp": lambda x: square_jvp(jnp.asarray(x)),
    "custom_vjp": lambda x: square_vjp(jnp.asarray(x)),
    "backward rule": jax.grad(sum_with_a_product_for_gradient()),
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", CALLS)
def test_eager_calls_are_accelerated_only_inside(name, doubling, caplog):
    for _ in range(2):
        caplog.clear()
        with jax.log_compiles():
            assert not is_accelerated(CALLS[name])
            with accelerating():
                assert is_accelerated(CALLS[name])
    if name != "shard_map":  # JAX itself compiles that on each eager call.
        assert "Compiling" not in caplog.text


def test_a_driver_with_python_control_flow():
    step = jax.jit(lambda x: jnp.tanh(x @ X.T / 4))
    gradient = jax.grad(lambda x: step(x).sum())

    def driver(x):
        while float(jnp.abs(x).max()) > 0.1:
            x = step(x)
        return gradient(jax.device_put(x)), jax.random.normal(jax.random.key(0))

    assert_close(accelerating()(driver)(X), driver(X))


def test_it_nests_is_entered_again_and_ends_at_an_exception(doubling):
    context, before = accelerating(), get_opaque_trace_state()
    for _ in range(2):
        with context:
            with context:
                assert is_accelerated()
            assert is_accelerated()
        with pytest.raises(TypeError, match="contracting"), context:
            square(np.ones((2, 3)))
        assert not is_accelerated()
        assert get_opaque_trace_state() == before


def test_it_belongs_to_its_thread(doubling):
    context = accelerating()
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        with context:
            assert not other.submit(is_accelerated).result()
            other.submit(context.__enter__).result()
        assert not is_accelerated()
        assert other.submit(is_accelerated).result()
        other.submit(context.__exit__, None, None, None).result()
        assert not other.submit(is_accelerated).result()


@pytest.mark.parametrize("inner", [square, square_jvp, square_vjp])
@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(jax.grad(f))(x[None])],
    ids=["jit", "grad", "vmap"],
)
def test_under_a_transformation(transform, inner):
    def f(x):
        return jnp.sum(inner(x) ** 2)

    accelerated = transform(accelerating()(f))
    names = primitives(accelerated, X)
    assert PAIR in names
    assert "dot_general" not in names
    with jax.checking_leaks():
        assert_close(accelerated(X), transform(f)(X))


def test_each_call_takes_the_options_in_force():
    def f(x):
        with options(route="xla"), accelerating():
            x = square(x)
            with options(route="kernel"):
                return square(x)

    pairs = [e for e in equations(f, X) if e.primitive.name == PAIR]
    assert [pair.params["options"].route for pair in pairs] == ["xla", "kernel"]


def test_a_pallas_kernel_is_untouched():
    assert primitives(accelerating()(in_pallas), X) == primitives(in_pallas, X)


def test_arguments_are_donated_and_not_kept_alive():
    step, x = jax.jit(product, donate_argnums=0), jnp.asarray(X) + 0
    reference = weakref.ref(x)
    with accelerating():
        step(x)
        assert x.is_deleted()
        del x
        gc.collect()
        assert reference() is None
