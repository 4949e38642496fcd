"""The primitives that JAX defines through hijax, most of them only under a flag."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutensor import accelerate, accelerating, explain
from tests.helpers import PAIR, abstract, assert_close, primitives, random

FLAGS = ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3")


def set_flags(value):
    for flag in FLAGS:
        if flag in jax.config.values:
            jax.config.update(flag, value)


@pytest.fixture(autouse=True)
def flags():
    set_flags(True)
    yield
    set_flags(False)


# Some versions read the flags as they decorate, so each function is made in its test.
def checkpoint():
    return jax.checkpoint(lambda x: jnp.sin(x @ x) @ x)


def custom_jvp():
    square = jax.custom_jvp(lambda x: x @ x)
    square.defjvps(lambda t, _, x: 3 * t @ x)  # Wrong, to tell if it is used.
    return square


def static_argument():
    square = jax.custom_vjp(lambda n, x: x @ x, nondiff_argnums=(0,))
    square.defvjp(lambda n, x: (x @ x, x), lambda n, x, c: (n * c @ x,))
    return lambda x: square(3, x)


def custom_vjp(**keywords):
    square = jax.custom_vjp(lambda x: x @ x)
    square.defvjp(lambda x: (x @ x, x), lambda x, c: (3 * c @ x,), **keywords)
    return square


def custom_root():
    def root(x):
        def solve(_, guess):
            return x @ x

        return lax.custom_root(lambda y: y - x @ x, x, solve, lambda g, y: x @ g(y))

    return root


def nested():
    first, second = custom_jvp(), custom_vjp(optimize_remat=True)
    body = jax.checkpoint(lambda x: second(jax.jit(first)(x)) / 9)
    return lambda x: lax.scan(lambda c, _: (body(c), None), x, length=2)[0]


MAKERS = [checkpoint, custom_jvp, custom_vjp, static_argument, custom_root, nested]


def summed(function):
    return lambda x: jnp.sum(function(x) ** 2)


def batched(function):
    return lambda x: jax.vmap(function)(x[None])[0]


def lowered_primitives(function, x):
    jaxpr = jax.jit(function).trace(x).lojax.jaxpr
    return primitives(jax.extend.core.jaxpr_as_fun(jaxpr), x)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "speed_up", [accelerate, accelerating()], ids=["whole", "calls"]
)
@pytest.mark.parametrize(
    "compose",
    [
        lambda fast, f: fast(f),
        lambda fast, f: jax.grad(fast(f)),
        lambda fast, f: fast(jax.grad(f)),
        lambda fast, f: jax.grad(fast(batched(f))),
        lambda fast, f: jax.grad(batched(fast(f))),
    ],
    ids=["value", "grad outside", "grad inside", "vmap inside", "vmap outside"],
)
@pytest.mark.covering(("make", "compose"), ("make", "speed_up"))
def test_every_dot_is_accelerated(make, speed_up, compose):
    f, x = summed(make()), jnp.asarray(random((4, 4)))
    ours, theirs = compose(speed_up, f), compose(lambda f: f, f)
    names = lowered_primitives(ours, x)
    assert PAIR in names
    assert "dot_general" not in names
    assert_close(jax.jit(ours)(x), jax.jit(theirs)(x))


@pytest.mark.parametrize("make", MAKERS[:5])
@pytest.mark.parametrize(
    "speed_up", [accelerate, accelerating()], ids=["whole", "calls"]
)
def test_eager_gradients(make, speed_up):
    f, x = summed(make()), jnp.asarray(random((4, 4)))
    assert_close(jax.grad(speed_up(f))(x), jax.grad(f)(x))


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "grad"])
def test_explain_counts_the_same_pairs(make, transform):
    def runs():
        report = explain(transform(summed(make())), abstract((64, 64)))
        return sum(group.runs for group in report.pairs)

    with_flags = runs()
    set_flags(False)
    assert with_flags == runs() > 0


@pytest.mark.parametrize("make", [checkpoint, custom_jvp, custom_vjp, custom_root])
def test_second_derivatives(make):
    def second(f):
        return jax.grad(summed(jax.grad(f)))

    f, x = summed(make()), jnp.asarray(random((4, 4)))
    assert "dot_general" not in lowered_primitives(second(accelerate(f)), x)
    assert_close(jax.jit(second(accelerate(f)))(x), jax.jit(second(f))(x))


def with_accumulators(square):
    square.defvjp_with_accums(lambda x: (x @ x, x), lambda x, c, to: to.accum(c @ x))
    return square


def with_remat_rules(square):
    square.defremat(
        lambda x: (x @ x, ()), lambda _, x: (x @ x, x), lambda x, c: (c @ x,)
    )
    return jax.checkpoint(square)


@pytest.mark.skipif(not hasattr(jax.custom_vjp, "defremat"), reason="needs JAX 0.12")
@pytest.mark.parametrize("define", [with_accumulators, with_remat_rules])
def test_other_kinds_of_rule(define):
    f, x = summed(define(jax.custom_vjp(lambda x: x @ x))), jnp.asarray(random((4, 4)))
    assert "dot_general" not in lowered_primitives(jax.grad(accelerate(f)), x)
    assert_close(jax.jit(jax.grad(accelerate(f)))(x), jax.grad(f)(x))


def test_a_chain_in_a_checkpoint_is_merged():
    f = jax.checkpoint(lambda gate, state: gate @ (gate @ (gate @ state)))
    report = explain(f, abstract((2, 2)), abstract((2, 2**28)))
    assert report.pairs[0].merged == 3


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_chain_that_is_checked_within_a_call_runs(wrap, free_checks):
    def chain(gate, state):
        for _ in range(6):
            state = gate @ state
        return jnp.sin(state).sum()

    arrays = random((2, 2)) / 2, random((2, 2**17))
    fast = accelerate(lambda *xs: wrap(chain)(*xs))
    assert "conditional" in jax.jit(fast).lower(*arrays).compile().as_text()
    assert_close(jax.jit(jax.grad(fast))(*arrays), jax.grad(chain)(*arrays), 1e-11)
