import collections
import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.workloads import PROGRAMS
from jax_cutensor import accelerate, accelerating, contract, options
from jax_cutensor._program import rewriting
from tests.helpers import (
    PAIR,
    abstract,
    assert_close,
    cuda_program,
    custom_calls,
    equations,
    primitives,
    random,
)
from tests.program.functions import in_pallas, square_jvp, square_vjp


def array(shape, dtype="float64", seed=0):
    return jnp.asarray(random(shape, dtype, seed))


def matrices(*dtypes):
    return [array((4, 4), dtype, seed) for seed, dtype in enumerate(dtypes)]


def pairs(function, *arguments):
    return [e for e in equations(function, *arguments) if e.primitive.name == PAIR]


def check(accelerated, plain, *arguments):
    """Asserts that pairs replace every dot and change no result. Returns what runs."""
    names = primitives(accelerated, *arguments)
    assert PAIR in names
    assert "dot_general" not in names
    expected = jax.jit(plain)(*arguments)
    for actual in (accelerated(*arguments), jax.jit(accelerated)(*arguments)):
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
        assert_close(actual, expected)
    return names


FOLDED = {
    "matmul": lambda x, z: x @ z,
    "operand transposes": lambda x, z: x.T @ z.T,
    "conjugation": lambda x, z: z.conj().T @ z,
    "two conjugations": lambda x, z: z.conj().T.conj() @ z,
    "cast": lambda x, z: x.astype(z.dtype).conj().T @ z,
    "result": lambda x, z: (z @ z.conj()).T.conj(),
    "mixed result": lambda x, z: (x @ z).conj(),
    "batch": lambda x, z: jnp.einsum("ab,cb->cba", x, z),
}


@pytest.mark.covering(route=["auto"])
@pytest.mark.parametrize("name", FOLDED)
def test_neighbours_are_folded(name, route):
    f = FOLDED[name]
    assert check(accelerate(f), f, *matrices("float64", "complex128")) == [PAIR]


def test_permutations_are_not_confused_with_their_inverses():
    def f(x, y):
        dimensions = (((2,), (0,)), ((0,), (2,)))
        dot = lax.dot_general(x.transpose(1, 2, 0), y.transpose(2, 0, 1), dimensions)
        return dot.transpose(1, 2, 0).transpose(0, 2, 1)

    assert check(accelerate(f), f, array((2, 3, 4)), array((5, 3, 2))) == [PAIR]


def test_the_derivative_for_a_real_operand_is_one_pair():
    def f(x, z, cotangent):
        def linear(x):
            return jnp.einsum("abc,cbd->da", x, z)

        return jax.linear_transpose(linear, x)(cotangent)

    complexes = array((4, 3, 5), "complex128"), array((5, 2), "complex128")
    assert check(accelerate(f), f, array((2, 3, 4)), *complexes) == [PAIR]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, z: (y := z.T, y @ z),
        lambda x, z: (y := x @ z, y.T),
        lambda x, z: (y := x @ z).T + y.conj(),
        lambda x, z: ((x @ z).T.conj() @ z).T @ x,
        lambda x, z: x.astype(z.dtype) @ x.astype(z.dtype),
        lambda x, z: lax.conj(x) @ z,
        lambda x, z: x.astype("complex64") @ z,
        lambda x, z: (x @ x).astype(z.dtype),
        lambda x, z: (x @ x, jnp.float32(1), jnp.asarray(2.0)),
        lambda x, z: lax.dot_general(2.0, x, (((), ()), ((), ()))),
    ],
)
def test_what_cannot_be_folded_is_kept(f):
    check(accelerate(f), f, *matrices("float64", "complex128"))


@pytest.mark.parametrize("other", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("side", [0, 1])
def test_the_gradient_for_a_weak_operand_keeps_its_type(side, other):
    def f(x, y):
        return jnp.dot(x, y).real.sum()

    operands = [array((4, 4), other)]
    operands.insert(side, jnp.full((4, 4), 2.0))
    actual, expected = (jax.grad(g, side)(*operands) for g in (accelerate(f), f))
    assert jax.typeof(actual) == jax.typeof(expected)
    assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("preferred", [None, "float32"])
@pytest.mark.parametrize("other", ["weak", "bfloat16", "float32"])
def test_types_do_not_change(other, preferred):
    def f(x):
        y = jnp.full((4, 4), 2.0)
        x, y = (y, y) if other == "weak" else (x.astype(other), y.astype(other))
        return (
            jnp.einsum("ab,bc->ca", x, y, preferred_element_type=preferred),
            lax.dot(x, y),
        )

    check(accelerate(f), f, array((4, 4)))


NESTED = {
    "jit": jax.jit(lambda x: x @ x.T),
    "scan": lambda x: lax.scan(lambda c, _: (c @ x.T, None), x, length=2)[0],
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x.T @ x),
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(x @ x) @ x),
    "linear solve": lambda x: lax.custom_linear_solve(
        lambda v: x @ v, x[0], lambda _, b: x.T @ b, lambda _, b: x @ b
    ),
    "custom_jvp": square_jvp,
    "custom_vjp": square_vjp,
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_functions_under_grad_and_vmap(name):
    def f(x):
        return jnp.sum(NESTED[name](x) ** 2)

    x, xs = array((4, 4)), array((3, 4, 4))
    check(accelerate(f), f, x)
    check(accelerate(jax.grad(f)), jax.grad(f), x)
    check(accelerate(jax.vmap(f)), jax.vmap(f), xs)
    check(jax.vmap(accelerate(f)), jax.vmap(f), xs)
    check(jax.grad(accelerate(f)), jax.grad(f), x)


def second_derivative(f):
    return jax.grad(lambda x: jnp.sum(jax.grad(f)(x) ** 2))


def twice_in_a_scan(f):
    return lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0]


@pytest.mark.parametrize("square", [square_jvp, square_vjp], ids=["jvp", "vjp"])
@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        (lambda f: f, second_derivative),
        (lambda f: f, lambda f: lambda x: jax.vmap(jax.grad(f))(x[None])),
        (lambda f: f, lambda f: jax.grad(lambda x: jax.vmap(f)(x[None])[0])),
        (jax.jit, jax.grad),
        (twice_in_a_scan, jax.grad),
    ],
    ids=["second", "vmap of grad", "grad of vmap", "jit", "scan"],
)
def test_custom_rules_are_reached(square, inside, outside):
    def f(x):
        return jnp.sum(inside(square)(x))

    x, accelerated = array((4, 4)), outside(accelerate(f))
    names = primitives(accelerated, x)
    assert PAIR in names
    assert "dot_general" not in names
    assert_close(jax.jit(accelerated)(x), jax.jit(outside(f))(x))


def test_a_rule_that_is_optimised_for_checkpoints_is_reached():
    square = jax.custom_vjp(lambda x: x @ x)
    square.defvjp(square_vjp.fwd, square_vjp.bwd, optimize_remat=True)
    f = jax.checkpoint(lambda x: jnp.sum(square(x) ** 2))
    ours, theirs = jax.value_and_grad(accelerate(f)), jax.value_and_grad(f)
    check(ours, theirs, array((4, 4)))


def test_a_backward_rule_is_folded_with_the_options_of_its_call():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, c: ((c @ x.T).T,))

    def pull(x):
        with options(route="xla"):
            _, pullback = jax.vjp(accelerate(f), x)
        return pullback(x)

    (pair,) = equations(pull, array((4, 4)))
    assert pair.params["options"].route == "xla"


def test_an_eager_backward_rule_may_read_its_values(caplog):
    f = jax.custom_vjp(lambda x: x.sum())
    f.defvjp(lambda x: (x.sum(), x), lambda x, c: (float(c) * lax.dot(x, x),))
    x = array((11, 11))
    with jax.log_compiles():
        assert_close(jax.grad(accelerate(f))(x), np.asarray(x) @ np.asarray(x))
    assert PAIR in caplog.text


def test_while_loop():
    def f(x):
        return lax.while_loop(lambda c: c[0] @ c[0] < 99, lambda c: 2 * c @ x, x)

    check(accelerate(f), f, jnp.eye(4))


@pytest.mark.parametrize("kind", ["shard_map", "explicit", "auto"])
def test_sharded_operands(kind):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((jax.device_count(),), ("i",), (axis_type,))

    def product(x, y):
        return (x @ y.T).T

    if kind == "shard_map":
        product = jax.shard_map(product, in_specs=(P("i"), P()), out_specs=P(None, "i"))

    def f(x, y):
        return jnp.sum(product(x, y) ** 2)

    x = jax.device_put(random((8, 3)), NamedSharding(mesh, P("i")))
    y = jax.device_put(random((5, 3)), NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        check(accelerate(product), product, x, y)
        check(accelerate(jax.grad(f, (0, 1))), jax.grad(f, (0, 1)), x, y)
        check(jax.grad(accelerate(f), (0, 1)), jax.grad(f, (0, 1)), x, y)


@pytest.mark.parametrize(
    ("f", "dtype"),
    [
        (lambda x: x.T @ x, "int32"),
        (lambda x: jnp.dot(x.T, x, precision="BF16_BF16_F32"), "float32"),
        (in_pallas, "float32"),
    ],
)
def test_other_dots_are_untouched(f, dtype):
    x = array((4, 4), dtype)
    assert "dot_general" in primitives(f, x)
    assert primitives(accelerate(f), x) == primitives(f, x)


def test_an_unreduced_result_is_untouched():
    def f(x):
        return jnp.einsum("ab,ac->bc", x, x, out_sharding=P(unreduced={"i"}))

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("i",))):
        x = jax.device_put(random((8, 3)), P("i"))
        assert primitives(accelerate(f), x) == primitives(f, x)


def test_each_dot_keeps_its_precision():
    def f(x):
        with jax.default_matmul_precision(None):
            return jnp.dot(x @ x, x, precision="high")

    found = pairs(accelerate(f), array((4, 4), "float32"))
    assert [pair.params["precision"] for pair in found] == ["default", "high"]


def test_arguments_and_results_need_not_be_arrays():
    def power(tree, n, *, label, axes):
        x = tree["x"].transpose(axes.tolist())
        for _ in range(n):
            x = x @ x
        return {"x": x, "label": label, "n": n, "nothing": None}

    def call(f, x):
        return f({"x": x}, 2, label="fourth", axes=np.array([1, 0]))

    x = array((4, 4))
    actual, expected = call(accelerate(power), x), call(power, x)
    assert_close(actual.pop("x"), expected.pop("x"))
    assert actual == expected
    assert primitives(lambda x: call(accelerate(power), x)["x"], x) == [PAIR] * 2
    assert accelerate(power).__name__ == "power"
    with pytest.raises(TypeError, match="takes a function"):
        accelerate(x)


def test_options_reach_an_inner_jit():
    f, x = accelerate(jax.jit(lambda x: x @ x)), array((4, 4))
    for route in ("cutensor", "xla", "cutensor"):
        with options(route=route):
            assert len(custom_calls(cuda_program(f, x))) == (route == "cutensor")


def test_a_second_eager_call_compiles_nothing(caplog):
    inner = jax.jit(lambda x: x @ x.T)
    f, x = accelerate(lambda x: inner(x).T @ x), array((7, 7))
    for compiles in (True, False):
        caplog.clear()
        with jax.log_compiles():
            f(x)
        assert ("Compiling" in caplog.text) == compiles


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_arguments_are_not_kept_alive(wrap):
    x = array((4, 4))
    reference = weakref.ref(x)
    f = accelerate(wrap(lambda x: square_vjp(x) @ x))
    f(x).block_until_ready()
    del x
    gc.collect()
    assert reference() is None


def test_a_jitted_function_is_not_kept_alive():
    class Model:
        def __init__(self):
            self.weights, self.step = array((4, 4)), jax.jit(self._step)

        def _step(self, x):
            return square_jvp(self.weights) @ x

    model = Model()
    references = weakref.ref(model), weakref.ref(model.weights)
    accelerate(model.step)(array((4, 4))).block_until_ready()
    del model
    for _ in range(3):  # Each of JAX's weak caches lets go of the key of the next.
        gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_jitted_function_is_called_again_without_tracing(caplog):
    def product(x):
        return x @ x.T

    f, x = accelerate(jax.jit(product)), array((4, 4))
    assert check(f, product, x) == ["jit", PAIR]
    with jax.no_tracing():  # It raises unless the call takes `jit`'s fast path.
        f(x)
    with jax.log_compiles():
        accelerate(jax.jit(product))(x)
    assert "Compiling" not in caplog.text


def test_a_jitted_function_keeps_its_static_arguments_and_donation():
    class Model:
        @functools.partial(jax.jit, static_argnums=(0, 2), donate_argnames="x")
        def power(self, x, n):
            return functools.reduce(jnp.matmul, [x] * n)

    f, x = accelerate(Model().power), array((4, 4))
    expected = np.linalg.matrix_power(np.array(x), 2)
    assert primitives(lambda x: f(x, 2), x) == ["jit", PAIR]
    x = x + 0  # A buffer that NumPy has seen cannot be donated.
    assert_close(f(n=2, x=x), expected)
    assert x.is_deleted()


def test_a_jitted_function_keeps_its_shardings_and_layouts():
    mesh = jax.make_mesh((jax.device_count(),), ("i",), (AxisType.Auto,))
    rows, columns = NamedSharding(mesh, P("i")), NamedSharding(mesh, P(None, "i"))
    plain = jax.jit(
        lambda x, y: {"z": x @ y},
        in_shardings=(rows, None),
        out_shardings={"z": Format(Layout((1, 0)), columns)},
    )
    x = random((8, 8))
    ours, theirs = (f.lower(x, x).compile() for f in (accelerate(plain), plain))
    assert ours.input_formats == theirs.input_formats
    assert ours.output_formats == theirs.output_formats


def test_the_passes_see_each_jaxpr_once(monkeypatch):
    seen = []

    def optimise(equations, *rest, original=rewriting.optimise):
        seen.extend(e for e in equations if e.primitive.name == "tanh")
        return original(equations, *rest)

    monkeypatch.setattr(rewriting, "optimise", optimise)
    inner, x = jax.jit(lambda x: lax.tanh(x @ x)), array((4, 4))
    for _ in range(2):
        with accelerating():
            accelerate(lambda x: inner(x))(x)
    assert len(seen) == 1


def logarithm(x):
    return jnp.log(x @ x - 1)


@pytest.mark.parametrize(
    "f",
    [
        accelerate(logarithm),
        accelerate(jax.jit(logarithm)),
        accelerate(lambda x: jax.jit(logarithm)(x)),
        jax.jit(accelerate(logarithm)),
        jax.grad(accelerate(lambda x: logarithm(x).sum())),
        accelerating()(jax.jit(logarithm)),
    ],
)
@pytest.mark.parametrize(
    ("flag", "value"), [(jax.debug_nans, 0.0), (jax.debug_infs, 1.0)]
)
def test_debugging_flags_name_the_operation(f, flag, value):
    with flag(True), pytest.raises(FloatingPointError, match="encountered in log"):
        f(jnp.full((1, 1), value))


def test_values_are_concrete_without_jit():
    def f(x):
        return lax.fori_loop(0, 2, lambda _, y: y @ x if y[0, 0] < 3 else y, x)

    with jax.disable_jit():
        assert jax.jit(accelerate(f))(jnp.full((1, 1), 2.0)) == 4


update = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.mark.parametrize("view", [jnp.transpose, jnp.conj, jax.jit(lambda x: x)])
def test_a_view_outlives_the_donation_of_its_source(view):
    def f(a):
        old = view(a)
        return old @ update(a)

    assert_close(accelerate(f)(array((4, 4)) + 0), f(array((4, 4)) + 0))


@pytest.mark.parametrize(("view", "deleted"), [(lambda x: x, True), (jnp.conj, False)])
def test_an_argument_is_donated_only_if_the_function_donates_it(view, deleted):
    for wrap in (lambda f: f, accelerate):
        a = array((4, 4)) + 0
        wrap(lambda a: update(view(a)))(a)
        assert a.is_deleted() == deleted


@dataclasses.dataclass(slots=True)
class Box:
    value: object


def in_an_object_array(x):
    holder = np.empty(1, object)
    holder[0] = x
    return holder


@pytest.mark.parametrize(
    "hide",
    [Box, lambda x: [Box({1: Box([x])})], lambda x: lambda: x, in_an_object_array],
)
def test_a_result_that_is_no_pytree_leaks_no_tracer(hide):
    with pytest.raises(TypeError, match="not a valid JAX type"):
        accelerate(lambda x: hide(x @ x))(array((4, 4)))


def test_an_object_that_holds_no_new_array_is_returned():
    def f(x):
        y, box = accelerate(lambda box: (box.value @ x, box))(Box(x))
        return y + box.value

    check(f, lambda x: x @ x + x, array((4, 4)))


@pytest.mark.parametrize(
    ("read", "error"),
    [
        (float, jax.errors.ConcretizationTypeError),
        (bool, jax.errors.TracerBoolConversionError),
        (np.asarray, jax.errors.TracerArrayConversionError),
        (lambda x: range(x.astype(int)), jax.errors.TracerIntegerConversionError),
        (lambda x: x[x > 0], jax.errors.NonConcreteBooleanIndexError),
        (lambda x: jnp.zeros(x.astype(int)), TypeError),
        (lambda x: f"{x:.2f}", TypeError),
    ],
)
@pytest.mark.parametrize("wrap", [accelerate, lambda f: accelerate(accelerate(f))])
def test_python_control_flow_points_to_accelerating(wrap, read, error):
    def driver(x):
        return read(lax.dot(x, x))

    with pytest.raises(error) as caught:
        wrap(driver)(jnp.ones(2))
    assert caught.type is error
    assert str(caught.value).count("accelerating()") == 1
    assert "jax_cutensor/_" not in str(caught.value)
    accelerating()(driver)(jnp.ones(2))


def test_other_errors_get_no_advice():
    with pytest.raises(TypeError, match="contracting dimensions") as caught:
        accelerate(lambda x: x @ x)(jnp.ones((2, 3)))
    assert "accelerating" not in str(caught.value)


@pytest.mark.parametrize("name", PROGRAMS)
def test_whole_programs_move_no_more_than_with_contract(name):
    plain, arguments = PROGRAMS[name](jnp.einsum, "tiny")
    written, _ = PROGRAMS[name](contract, "tiny")
    ours = collections.Counter(primitives(accelerate(plain), *arguments))
    theirs = collections.Counter(primitives(written, *arguments))
    assert ours[PAIR] > 0
    assert ours["dot_general"] == 0
    for copy in ("transpose", "conj", "convert_element_type"):
        assert ours[copy] <= theirs[copy]
    assert_close(
        jax.jit(accelerate(plain))(*arguments),
        jax.jit(plain)(*arguments),
        1e-4 if name == "circuit" else 1e-10,
    )


def test_a_state_vector_keeps_its_order_in_the_gradient():
    def layouts(function, arguments):
        found = collections.Counter()
        for pair in pairs(function, *arguments):
            lhs, rhs, out = pair.params["subscripts"]
            if len(out) == 6:
                state = max(lhs, rhs, key=len)
                found[tuple(state.find(mode) for mode in out)] += 1
        return found

    plain, arguments = PROGRAMS["circuit"](jnp.einsum, "tiny")
    expected = layouts(*PROGRAMS["circuit"](contract, "tiny"))
    assert expected
    assert layouts(accelerate(plain), arguments) == expected


@pytest.mark.parametrize(("sites", "is_checked"), [(2, False), (3, True)])
def test_the_mpo_of_two_sites_does_not_get_a_check_s_branch(sites, is_checked):
    def apply(mpo, state):
        for site in range(sites):
            state = state.reshape(2048 << site, 3, 2, -1)
            state = jnp.einsum("awsc,wxus->auxc", state, mpo)
        return state

    arguments = abstract((3, 3, 2, 2), "float64"), abstract((3 << 26,), "float64")
    assert ("cond" in primitives(accelerate(apply), *arguments)) == is_checked
