"""Sharded operands on four CPU devices, lowered by the rule for CUDA."""

import concurrent.futures
import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_cutensor import accelerate, contract, explain, options
from jax_cutensor._algorithms.protocol import Fit, Prospect
from jax_cutensor._algorithms.target import Target
from jax_cutensor._algorithms.tiled.algorithm import Tiled
from tests.helpers import (
    FAMILIES,
    abstract,
    assert_close,
    collectives,
    custom_calls,
    exporter,
    operands,
    output_of,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("imitation")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
each_axis_type = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)

PRODUCT = "ibj,bjk->kbi"
SHAPES = [(8, 4, 12), (4, 12, 16)]
# For each case: the mesh's shape, each mode's axes, and the result's spec.
CASES = {
    "replicated": ((4,), {}, P()),
    "batch": ((4,), {"b": "x"}, P(None, "x")),
    "free": ((4,), {"i": "x"}, P(None, None, "x")),
    "summed": ((4,), {"j": "x"}, P()),
    "summed-and-scattered": ((4,), {"j": "x"}, P("x")),
    "both-free": ((2, 2), {"i": "x", "k": "y"}, P("y", None, "x")),
    "batch-and-summed": ((2, 2), {"b": "y", "j": "x"}, P(None, "y")),
    "summed-twice": ((2, 2), {"j": ("y", "x")}, P()),
    "batch-twice": ((2, 2), {"b": ("y", "x")}, P(None, ("y", "x"))),
    "half-of-the-mesh": ((2, 2), {"k": "y"}, P("y")),
}


def make_mesh(*axis_types, shape=None):
    shape = shape or ((4,), (2, 2))[len(axis_types) - 1]
    types = axis_types * (len(shape) // len(axis_types))
    return jax.make_mesh(
        shape, tuple("xy")[: len(shape)], types, devices=jax.devices("cpu")
    )


def shard(mesh, arrays, specs):
    return [
        jax.device_put(x, NamedSharding(mesh, s))
        for x, s in zip(arrays, specs, strict=True)
    ]


def specs_of(subscripts, axes):
    terms = subscripts.partition("->")[0].split(",")
    return [P(*map(axes.get, term)) for term in terms]


def assert_as_jnp(make, arrays, *, route="cutensor", target="jax_cutensor_contract"):
    """Checks `make(contract)` against `make(jnp.einsum)`, and returns its program."""
    theirs = jax.jit(make(jnp.einsum)).lower(*arrays).compile()
    with options(route=route):
        ours = jax.jit(make(contract)).lower(*arrays).compile()
    results = ours(*arrays), theirs(*arrays)
    assert_close(*results)
    types = jax.tree.map(jax.typeof, results)
    assert types[0] == types[1]
    program = ours.as_text()
    assert not collectives(program) - collectives(theirs.as_text())
    assert target in program if target else "jax_cutensor_" not in program
    return program


def placed(einsum, subscripts, out_spec, **keywords):
    """`einsum`, with its result's sharding set as the current mesh allows."""
    if jax.sharding.get_abstract_mesh().are_all_axes_explicit:
        return functools.partial(einsum, subscripts, out_sharding=out_spec, **keywords)
    return lambda *arrays: lax.with_sharding_constraint(
        einsum(subscripts, *arrays, **keywords), out_spec
    )


@each_axis_type
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(axis_type, case):
    shape, axes, out_spec = CASES[case]
    mesh = make_mesh(axis_type, shape=shape)
    arrays = operands(SHAPES, ["float64", "complex128"])
    with jax.set_mesh(mesh):
        sharded = shard(mesh, arrays, specs_of(PRODUCT, axes))
        forward = assert_as_jnp(lambda f: placed(f, PRODUCT, out_spec), sharded)
        assert_as_jnp(lambda f: with_gradients(placed(f, PRODUCT, out_spec)), sharded)
    assert collectives(forward).total() == ("j" in axes)


@each_axis_type
@pytest.mark.parametrize("route", FAMILIES, indirect=True)
def test_each_device_loads_its_own_kernel(axis_type, imitation, route):
    mesh = make_mesh(axis_type)
    arrays = shard(mesh, operands(SHAPES), specs_of(PRODUCT, {"j": "x"}))
    runs = imitation.KernelsRun()
    with jax.set_mesh(mesh):
        assert_as_jnp(
            lambda f: placed(f, PRODUCT, P()),
            arrays,
            route=route,
            target="jax_cutensor_kernel",
        )
    assert imitation.KernelsRun() >= runs + 4


@each_axis_type
def test_the_route_is_chosen_for_the_shards(
    axis_type, without_direct, monkeypatch, caplog
):
    """The whole pair is large enough for cuTENSOR, and so is a half, but no quarter."""
    arrays = operands([(64, 3, 2, 16), (3, 3, 2, 2)])
    monkeypatch.setattr(Target, "is_modest", lambda _, pair: pair.bytes < 40_000)
    monkeypatch.setattr(Tiled, "prospect", lambda *_: Prospect(Fit.BAD))
    product = functools.partial(contract, "awsc,wxus->auxc")
    for shape, is_large in [((2, 2), True), ((4,), False)]:
        mesh = make_mesh(axis_type, shape=shape)
        sharded = shard(mesh, arrays, [P("x"), P()])
        with options(autotune=False), caplog.at_level(logging.INFO, "jax_cutensor"):
            compiled = jax.jit(product).lower(*sharded).compile()
            (step,) = explain("awsc,wxus->auxc", *sharded).steps
        assert ("jax_cutensor_contract" in compiled.as_text()) == is_large
        assert step.route == ("cutensor" if is_large else "xla")
        local = f"float64[{64 // shape[0]},3,2,16]"
        assert f"sharded into {local}" in step.reason
        assert local in caplog.text
        assert_close(compiled(*sharded), np.einsum("awsc,wxus->auxc", *arrays))


@pytest.mark.parametrize(
    ("axis_type", "route"), [(AUTO, "xla"), (EXPLICIT, "kernel")], ids=str
)
def test_a_modest_pair_gets_a_kernel_only_where_its_shards_are_known(axis_type, route):
    types = abstract((1024, 2, 512), "complex64"), abstract((2, 2), "complex64")
    arrays = shard(make_mesh(axis_type), map(jnp.zeros_like, types), [P("x"), P()])
    (step,) = explain("asb,ts->atb", *arrays).steps
    assert step.route == route
    assert ("too quick to gain from" in step.reason) == (route == "xla")
    lowered = jax.jit(functools.partial(contract, "asb,ts->atb")).lower(*arrays)
    assert ("custom_call" in lowered.as_text()) == (route == "kernel")


@each_axis_type
@pytest.mark.parametrize("mapped", ["x", None])
def test_vmap(axis_type, mapped):
    mesh = make_mesh(axis_type, axis_type)
    arrays = operands([(3, 4, 6), (6, 4)])
    with jax.set_mesh(mesh):
        assert_as_jnp(
            lambda f: with_gradients(
                jax.vmap(functools.partial(f, "ij,jk->ki"), (1, None))
            ),
            shard(mesh, arrays, [P(None, mapped), P(None, "y")]),
        )


@each_axis_type
@pytest.mark.parametrize("out_spec", [None, P("x")], ids=str)
def test_many_operands(axis_type, out_spec):
    mesh = make_mesh(axis_type)
    arrays = shard(mesh, operands([(8, 3, 5), (5, 6), (6, 3, 2)]), [P("x"), P(), P()])

    def make(einsum):
        if out_spec is None:
            return with_gradients(functools.partial(einsum, "aij,jk,kil->al"))
        return with_gradients(placed(einsum, "aij,jk,kil->al", out_spec))

    with jax.set_mesh(mesh):
        assert_as_jnp(make, arrays)


@each_axis_type
def test_slices(axis_type):
    mesh = make_mesh(axis_type)
    arrays = operands([(32, 2), (2, 64), (64, 3)])
    chain = functools.partial(
        contract, "ai,ij,jk->ak", optimize=False, max_intermediate_bytes=4096
    )
    with jax.set_mesh(mesh), options(route="cutensor"):
        sharded = shard(mesh, arrays, [P("x"), P(), P()])
        compiled = jax.jit(with_gradients(chain)).lower(*sharded).compile()
        results = compiled(*sharded)
    assert "while" in compiled.as_text()
    assert collectives(compiled.as_text()).keys() == {"all-reduce"}
    assert_close(results, with_gradients(lambda a, b, c: a @ b @ c)(*arrays))


def test_slices_keep_a_mode_divisible_by_its_shards():
    mesh = make_mesh(EXPLICIT)
    arrays = operands([(100, 4), (100, 4), (100, 4, 4)])
    sliced = functools.partial(
        contract, "bi,bj,bij->b", optimize=False, max_intermediate_bytes=4000
    )
    sharded = shard(mesh, arrays, [P("x")] * 3)
    compiled = jax.jit(sliced).lower(*sharded).compile()
    assert "all-gather" not in collectives(compiled.as_text())
    assert_close(compiled(*sharded), np.einsum("bi,bj,bij->b", *arrays))


@pytest.mark.parametrize("spec", [P(), P("x")], ids=str)
def test_gradient_of_slices_without_a_mesh_in_the_context(spec):
    a, b, c = operands([(16, 2), (2, 32), (32, 3)])
    sharded = shard(make_mesh(EXPLICIT), [a, b], [spec, P()])

    def loss(a, b):
        keywords = {"optimize": False, "max_intermediate_bytes": 1024}
        return contract("ai,ij,jk->ak", a, b, c, **keywords).sum()

    expected = jax.grad(lambda a, b: (a @ b @ c).sum(), (0, 1))(a, b)
    assert_close(jax.jit(jax.grad(loss, (0, 1)))(*sharded), expected)


def test_operands_made_outside_an_explicit_mesh_need_no_callback():
    a, w = operands([(8, 4), (4, 4)])
    (rows,) = shard(make_mesh(EXPLICIT), [a], [P("x")])
    chain = jax.jit(
        lambda a, w: contract("ij,jk,kl", a, w, w, optimize=[(1, 2), (0, 1)])
    )
    with options(route="cutensor"):
        program = chain.lower(rows, w).as_text()
        assert_close(chain(rows, w), a @ w @ w)
    assert len(custom_calls(program)) == program.count("custom_call") == 2


@each_axis_type
def test_accelerate(axis_type):
    def make(einsum):
        product = with_gradients(placed(jnp.einsum, PRODUCT, P()))
        return accelerate(product) if einsum is contract else product

    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        assert_as_jnp(
            make, shard(mesh, operands(SHAPES), specs_of(PRODUCT, {"j": "x"}))
        )


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("types", "manual"),
    [((AUTO, AUTO), "xy"), ((EXPLICIT, EXPLICIT), "xy"), ((EXPLICIT, EXPLICIT), "x")],
    ids=["auto", "explicit", "over-one-axis"],
)
def test_shard_map(types, manual, check_vma):
    mesh = make_mesh(*types)
    inner = {"j": "x", "i": "y" if "y" in manual else None}

    def make(einsum):
        mapped = jax.shard_map(
            lambda a, b: lax.psum(einsum(PRODUCT, a, b), "x"),
            in_specs=tuple(specs_of(PRODUCT, inner)),
            out_specs=P(None, None, inner["i"]),
            axis_names=set(manual),
            check_vma=check_vma,
        )
        return with_gradients(mapped)

    arrays = shard(mesh, operands(SHAPES), specs_of(PRODUCT, {"j": "x", "i": "y"}))
    with jax.set_mesh(mesh):
        assert "f64[4,4,6]" in assert_as_jnp(make, arrays)


def test_pmap():
    def run(einsum):
        product = with_gradients(lambda a, b: lax.psum(einsum(PRODUCT, a, b), "x"))
        mapped = jax.pmap(product, "x", in_axes=(0, None), devices=jax.devices("cpu"))
        return mapped(*operands([(4, *SHAPES[0]), SHAPES[1]]))

    with options(route="cutensor"):
        assert_close(run(contract), run(jnp.einsum))


def test_a_mesh_of_both_kinds_of_axes():
    mesh = make_mesh(EXPLICIT, AUTO)
    arrays = shard(mesh, operands(SHAPES), specs_of(PRODUCT, {"b": "x", "j": "y"}))
    with jax.set_mesh(mesh):
        program = assert_as_jnp(
            lambda f: with_gradients(functools.partial(f, PRODUCT)), arrays
        )
    assert "f64[8,2,6]" in program


@pytest.mark.parametrize("mode", "bij")
def test_an_extent_that_does_not_divide(mode):
    """The padding is made infinite, so that it shows if it reaches the sum."""
    specs = specs_of(PRODUCT, {mode: "x"})

    def make(einsum):
        def run(*arrays):
            spread = map(lax.with_sharding_constraint, arrays, specs)
            return einsum(PRODUCT, *(1 / x for x in spread))

        return run

    with jax.set_mesh(make_mesh(AUTO)):
        assert_as_jnp(make, operands([(7, 5, 9), (5, 9, 3)]))


def test_a_reshape_that_splits_a_mesh_axis():
    mesh = make_mesh(AUTO)
    arrays = shard(mesh, operands([(4, 3), (3, 5)]), [P("x"), P()])
    program = assert_as_jnp(
        lambda f: lambda a, b: f("ijk,kl->jli", a.reshape(2, 2, 3), b).sum(), arrays
    )
    assert collectives(program).keys() == {"all-reduce"}


def test_a_mesh_of_six_devices():
    code = """
        import jax, numpy as np, pytest
        from jax_cutensor import contract
        from tests import helpers, stand_in
        jax.config.update("jax_num_cpu_devices", 6)
        a, b = helpers.operands([(6, 6), (6, 5)], "float32")
        with stand_in.activate(pytest.MonkeyPatch()):
            for shape in [(2, 3), (3, 2)]:
                devices = np.reshape(jax.devices("cpu"), shape)
                with jax.set_mesh(jax.sharding.Mesh(devices, ("x", "y"))):
                    arrays = jax.device_put([a, b], [jax.P("y", "x"), jax.P("x")])
                    product = jax.jit(lambda a, b: contract("ij,jk", a, b))
                    compiled = product.lower(*arrays).compile()
                helpers.assert_close(compiled(*arrays), a @ b)
                print(dict(helpers.collectives(compiled.as_text())))
    """
    assert (
        output_of(code, JAX_CUTENSOR_ROUTE="cutensor").splitlines()
        == ["{'all-reduce': 1}"] * 2
    )


def test_compiling_outside_the_contexts_of_tracing():
    mesh = make_mesh(AUTO)
    arrays = shard(mesh, operands([(4, 8), (8, 2)]), [P(None, "x"), P("x")])
    with options(route="cutensor"):
        lowered = jax.jit(functools.partial(contract, "ij,jk")).lower(*arrays)

    def compile_without_x64():
        with jax.enable_x64(False):
            return lowered.compile()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        compiled = thread.submit(compile_without_x64).result()
    assert "jax_cutensor_contract" in compiled.as_text()
    assert_close(compiled(*arrays), np.matmul(*arrays))


@each_axis_type
def test_a_route_that_is_named_reshards(axis_type):
    mesh = make_mesh(axis_type)
    arrays = shard(mesh, operands(SHAPES), [P("x"), P(None, None, "x")])
    with jax.set_mesh(mesh):
        assert_as_jnp(lambda f: placed(f, PRODUCT, P(None, None, "x")), arrays)


def test_shardings_that_disagree_go_to_xla(caplog):
    mesh = make_mesh(EXPLICIT)
    arrays = shard(mesh, operands(SHAPES), [P("x"), P(None, None, "x")])
    with jax.set_mesh(mesh), caplog.at_level(logging.INFO, "jax_cutensor"):
        make = functools.partial(placed, subscripts=PRODUCT, out_spec=P("x"))
        assert_as_jnp(make, arrays, route="auto", target=None)
        (step,) = explain(PRODUCT, *arrays, out_sharding=P("x")).steps
    assert "its shardings disagree" in caplog.text
    assert "its shardings disagree" in step.reason


def test_auto_axes_inside_a_shard_map_go_to_xla():
    def make(einsum):
        product = functools.partial(einsum, PRODUCT)
        specs = {"in_specs": (P("x"), P()), "out_specs": P(None, None, "x")}
        return jax.shard_map(product, axis_names={"x"}, **specs)

    mesh = make_mesh(AUTO, AUTO)
    arrays = shard(mesh, operands(SHAPES), specs_of(PRODUCT, {"i": "x", "b": "y"}))
    with jax.set_mesh(mesh):
        assert_as_jnp(make, arrays, route="auto", target=None)
        with pytest.raises(ValueError, match="left to XLA inside a shard_map"):
            assert_as_jnp(make, arrays)


def test_exports():
    def export(axis_type):
        mesh = make_mesh(axis_type)
        arrays = shard(mesh, operands(SHAPES), specs_of(PRODUCT, {"b": "x"}))
        product = functools.partial(contract, PRODUCT)
        with jax.set_mesh(mesh), options(route="cutensor"):
            exported = exporter(product, ["cpu"])(*arrays)
            assert_close(exported.call(*arrays), np.einsum(PRODUCT, *arrays))

    export(EXPLICIT)
    with pytest.raises(ValueError, match="left to XLA in an export"):
        export(AUTO)


def test_one_device_pays_nothing(imitation):
    """It has no partitioner's callback, and its program serves any other device."""
    product = jax.jit(functools.partial(contract, PRODUCT))
    programs = set()
    for device in jax.devices("cpu")[:2]:
        with options(route="cutensor"), jax.default_device(device):
            programs.add(product.lower(*map(abstract, SHAPES)).as_text())
    (program,) = programs
    assert len(custom_calls(program)) == program.count("custom_call") == 1
    assert "sdy." not in program
    assert "frontend_attributes" not in program


@each_axis_type
def test_a_sharded_batch_is_not_gathered(axis_type):
    mesh = make_mesh(axis_type)
    arrays = shard(mesh, operands([(3, 4, 2, 5), (3, 4, 5, 2)]), [P(None, "x")] * 2)
    with jax.set_mesh(mesh):
        lowered = jax.jit(functools.partial(contract, "abij,abjk->abik")).lower(*arrays)
    assert "all-gather" not in lowered.compile().as_text()


@pytest.mark.parametrize(
    ("subscripts", "count"), [("ij->j", 1), ("ij,ik->jk", 2), ("ij,ik,lk->jl", 3)]
)
def test_out_sharding(subscripts, count):
    mesh = make_mesh(EXPLICIT)
    arrays = operands([(8, 8)] * count)
    with jax.set_mesh(mesh):
        result = contract(
            subscripts, *shard(mesh, arrays, [P("x")] * count), out_sharding=P("x")
        )
    assert result.sharding.spec[0] == "x"
    assert_close(result, np.einsum(subscripts, *arrays))


def test_vmap_over_an_explicit_axis():
    mesh = make_mesh(EXPLICIT)
    a, b = operands([(3, 4), (3, 2)])
    gradient = jax.grad(lambda b, a: contract("i,ij->j", a, b).sum())
    with jax.set_mesh(mesh):
        result = jax.vmap(gradient, (None, 1))(
            *shard(mesh, [b, a], [P(), P(None, "x")])
        )
    assert jax.typeof(result).sharding.spec == P("x", None, None)
    assert_close(result, np.repeat(a.T[:, :, None], 2, axis=2))


@pytest.mark.parametrize("name", ["auto", "cutensor"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_of_a_replicated_operand_in_shard_map(name, check_vma):
    @jax.shard_map(
        mesh=make_mesh(AUTO),
        in_specs=(P(), P("x")),
        out_specs=P(),
        check_vma=check_vma,
    )
    def loss(w, x):
        return lax.psum(contract("ij,j->i", x, w).sum(), "x")

    arguments = np.ones(2), np.arange(8.0).reshape(4, 2)
    with options(route=name):
        gradient = jax.jit(jax.grad(loss))
        np.testing.assert_array_equal(gradient(*arguments), [12, 16])
        assert bool(custom_calls(gradient.lower(*arguments).as_text())) == (
            name == "cutensor"
        )


def test_gradient_of_an_operand_made_outside_the_mesh():
    mesh = make_mesh(EXPLICIT)
    x, w = operands([(4, 3), (3, 2)])
    (rows,) = shard(mesh, [x], [P("x")])
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda w: contract("bi,ij->bj", rows, w).sum())(w)
    assert_close(gradient, np.repeat(x.sum(0)[:, None], 2, axis=1))


def test_reduced_and_unreduced_shardings():
    mesh = make_mesh(EXPLICIT)
    x, w = operands([(4, 3), (3, 2)])
    rows, weights = shard(mesh, [x, w], [P("x"), P(reduced={"x"})])

    @jax.jit
    def run(rows, weights):
        partial = contract("bi,bj", rows, rows, out_sharding=P(unreduced={"x"}))
        gradient = jax.grad(lambda w: contract("bi,ij->bj", rows, w).sum())(weights)
        return jax.reshard((partial, gradient), P())

    with jax.set_mesh(mesh):
        assert_close(run(rows, weights), (x.T @ x, np.repeat(x.sum(0)[:, None], 2, 1)))
        with options(route="cutensor"), pytest.raises(ValueError, match="unreduced"):
            run(rows, weights)
