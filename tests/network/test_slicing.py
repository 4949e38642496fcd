"""Networks under `max_intermediate_bytes`."""

import functools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
import pytest

from benchmarks.programs.lattices import square_lattice
from jax_cutensor import contract, explain
from tests.helpers import (
    MIB,
    abstract,
    assert_close,
    equations,
    operands,
    primitives,
    reference,
    with_gradients,
)


def random_network(seed):
    rng = random.Random(seed)
    extents = {mode: rng.choice([1, 2, 3, 4, 5, 6, 7]) for mode in "abcdefg"}
    terms = [
        "".join(rng.choices("abcdefg", k=rng.randint(0, 4)))
        for _ in range(rng.randint(2, 6))
    ]
    modes = sorted(set("".join(terms)))
    output = "".join(rng.sample(modes, rng.randint(0, min(3, len(modes)))))
    shapes = [tuple(extents[mode] for mode in term) for term in terms]
    dtypes = rng.choices(["float64", "complex128"], k=len(terms))
    return f"{','.join(terms)}->{output}", operands(shapes, dtypes), rng


@pytest.mark.halved
@pytest.mark.parametrize("seed", range(25))
@pytest.mark.any_jax
def test_random_networks_in_slices_with_their_gradients(seed, monkeypatch):
    monkeypatch.setattr("jax_cutensor._network.ordering._LARGE", 0)
    monkeypatch.setattr("jax_cutensor._network.ordering._SHORT_SIDE", seed % 3)
    subscripts, arrays, rng = random_network(seed)
    flags = [rng.random() < 0.3 for _ in arrays]
    limit = max(16, explain(subscripts, *arrays).largest_intermediate_bytes // 5)
    keywords = {"conjugate": flags, "max_intermediate_bytes": limit}
    assert explain(subscripts, *arrays, **keywords).largest_intermediate_bytes <= limit

    def plain(*arrays):
        return jnp.einsum(
            subscripts,
            *(x.conj() if f else x for x, f in zip(arrays, flags, strict=True)),
        )

    sliced = functools.partial(contract, subscripts, **keywords)
    ours, theirs = (jax.jit(with_gradients(f))(*arrays) for f in (sliced, plain))
    assert_close(ours, theirs, 1e-12)


def test_intermediates_that_hold_the_result_s_modes(route):
    subscripts = "ij,ik,il,jk,jl,kl->ij"
    ones = [np.ones((4, 4))] * 6
    assert explain(subscripts, *ones, max_intermediate_bytes=32).slices >= 16
    np.testing.assert_array_equal(
        contract(subscripts, *ones, max_intermediate_bytes=32), np.full((4, 4), 16)
    )


def test_a_long_mode_is_cut_into_few_parts():
    types = [abstract((4096, 8)), abstract((8, 4096)), abstract((4096, 4096))]
    report = explain(
        "ab,bc,ca->", *types, optimize=False, max_intermediate_bytes=32 * MIB
    )
    assert (report.slices, report.flops) == (2, report.unsliced_flops)


def test_explain_shows_the_slices_and_their_cost():
    subscripts, shapes = square_lattice(3, 4)
    types = [abstract(shape) for shape in shapes]
    whole, sliced = (
        explain(subscripts, *types, max_intermediate_bytes=n) for n in (None, 64)
    )
    assert (whole.slices, whole.unsliced_flops) == (1, whole.flops)
    assert sliced.flops > sliced.unsliced_flops == whole.flops
    assert f"{sliced.slices} slices, at {sliced.flops / whole.flops:.3g} times" in repr(
        sliced
    )


def test_the_program_does_not_grow_with_the_slices():
    def steps(extent):
        network = functools.partial(contract, "ab,bc,ca->", max_intermediate_bytes=16)
        return primitives(network, *[abstract((extent, extent))] * 3)

    assert "scan" in steps(16)
    assert len(steps(16)) == len(steps(1024))


@pytest.mark.xfail(
    jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu",
    reason="there, XLA merges what a checkpoint recomputes with the first computation",
    strict=True,
)
def test_the_gradient_keeps_to_the_order_of_the_limit():
    labels = [[0, 1], *([n, n + 1] for n in range(1, 61)), [61, 0]]
    shapes = [(8192, 32), *[(32, 32)] * 60, (32, 8192)]
    sweep = [(0, 1), *((0, n) for n in range(len(shapes) - 2, 0, -1))]
    subscripts = ",".join("".join(map(opt_einsum.get_symbol, term)) for term in labels)

    def temporaries(limit):
        def network(*arrays):
            return contract(
                subscripts, *arrays, optimize=sweep, max_intermediate_bytes=limit
            )

        gradient = jax.jit(jax.grad(network, range(len(shapes))))
        lowered = gradient.lower(*(abstract(shape) for shape in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # The smaller limit needs four slices, and the larger none.
    for limit in (MIB // 4, MIB):
        assert temporaries(limit) < 16 * limit + 3 * MIB
    assert temporaries(None) > 50 * MIB


def test_slices_under_vmap_and_in_shard_map():
    arrays = operands([(4, 6, 6)] * 3)
    network = jax.vmap(
        functools.partial(contract, "ab,bc,ca->", max_intermediate_bytes=48)
    )
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    sharded = jax.shard_map(
        network, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("x")))
    wanted = reference("zab,zbc,zca->z", *arrays)
    assert_close([network(*arrays), jax.jit(sharded)(*placed)], [wanted] * 2)


@pytest.mark.parametrize("dtype", ["float16", "int32", "bool"])
def test_slices_keep_the_type_and_add_up_widely(dtype):
    ones = [np.ones(shape, dtype) for shape in [(4096,), (4096,), (4096,)]]
    result = contract("i,i,i->", *ones, max_intermediate_bytes=ones[0].itemsize)
    assert (result.dtype, result) == (dtype, np.array(4096).astype(dtype))


@pytest.mark.parametrize("other", ["bfloat16", "float32"])
def test_a_narrow_operand_s_gradient_adds_up_widely(other):
    a, b, c = (
        jnp.ones((4096, 2), other),
        jnp.ones((2, 2), "bfloat16"),
        jnp.ones((2, 4096), other),
    )

    def trace(b):
        return contract("ab,bc,ca->", a, b, c, optimize=False, max_intermediate_bytes=8)

    np.testing.assert_array_equal(jax.grad(trace)(b).astype("f"), 4096)


def test_8_bit_slices_add_up_widely():
    ones = [jnp.ones(64, jnp.float8_e4m3fn)] * 3
    assert float(contract("i,i,i->", *ones, max_intermediate_bytes=1)) == 64


def test_a_gradient_of_a_gradient_keeps_to_the_limit_too():
    def squared(function):
        return jax.grad(lambda *arrays: jnp.sum(function(*arrays) ** 2))

    chain = functools.partial(
        contract, "ab,bc,cd->ad", optimize=False, max_intermediate_bytes=MIB
    )
    types = abstract((4096, 4)), abstract((4, 4096)), abstract((4096, 4))
    compiled = jax.jit(squared(squared(chain))).lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * MIB  # Unsliced, 64.


def test_the_result_is_cut_rather_than_added_to_many_times():
    types = abstract((2048, 4)), abstract((4, 4096)), abstract((4096, 2048))
    report = explain("ab,bc,cd->ad", *types, optimize=False, max_intermediate_bytes=MIB)
    assert report.steps[-1].result_bytes <= MIB


@pytest.mark.parametrize("limit", [8, 128])
def test_slices_of_explicitly_sharded_operands(limit):
    arrays = operands([(8, 8)] * 4)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        rows = jax.device_put(arrays[0], jax.P("x", None))
        result = contract(
            "ab,bc,cd,de->ae", rows, *arrays[1:], max_intermediate_bytes=limit
        )
    assert result.sharding.spec == jax.P("x", None)
    assert_close(result, reference("ab,bc,cd,de->ae", *arrays))


@pytest.mark.any_jax
def test_a_limit_that_cannot_be_met_names_the_least_that_can():
    subscripts, shapes = square_lattice(8, 8)
    types = [abstract(shape) for shape in shapes]
    with pytest.raises(ValueError, match="The least that can is") as failure:
        explain(subscripts, *types, max_intermediate_bytes=64)
    least = int(re.search(r"can is (\d+)", str(failure.value))[1])
    report = explain(subscripts, *types, max_intermediate_bytes=least)
    assert report.largest_intermediate_bytes == least
    with pytest.raises(ValueError, match=f"The least that can is {least}"):
        explain(subscripts, *types, max_intermediate_bytes=least - 1)


@pytest.mark.parametrize(
    ("limit", "error"), [(-1, ValueError), ("1 G", ValueError), ([1], TypeError)]
)
def test_a_limit_must_be_a_number_of_bytes(limit, error):
    with pytest.raises(error, match="max_intermediate_bytes must be a whole number"):
        contract("i,i", np.ones(2), np.ones(2), max_intermediate_bytes=limit)


@pytest.mark.parametrize(
    ("subscripts", "long", "prime", "power", "limit"),
    [
        ("awb,bstc,wxus,xyvt,dyc->auvd", "abcd", 509, 512, 8 * MIB),
        ("ij,ik,il,jk,jl,kl->", "ijkl", 1021, 1024, MIB),
    ],
)
def test_a_prime_extent_takes_as_few_slices_as_a_power_of_two(
    subscripts, long, prime, power, limit
):
    def slices(n):
        extents = dict.fromkeys("wxy", 5) | dict.fromkeys(long, n)
        terms = subscripts.partition("->")[0].split(",")
        types = [abstract([extents.get(mode, 2) for mode in term]) for term in terms]
        report = explain(subscripts, *types, max_intermediate_bytes=limit)
        assert report.largest_intermediate_bytes <= limit
        return report.slices

    assert 1 < slices(prime) <= slices(power) <= (4 if prime == 509 else 8192)


@pytest.mark.parametrize("dtype", ["complex128", "bfloat16", "int32", "bool"])
@pytest.mark.parametrize("output", ["", "ij", "lk"])
@pytest.mark.any_jax
def test_ragged_slices(dtype, output):
    subscripts = f"ij,ik,il,jk,jl,kll->{output}"
    arrays = operands([(7, 11), (7, 13), (7, 5), (11, 13), (11, 5), (13, 5, 5)], dtype)
    limit = 100 * arrays[0].itemsize
    sliced = functools.partial(contract, subscripts, max_intermediate_bytes=limit)
    assert 1 < explain(subscripts, *arrays, max_intermediate_bytes=limit).slices < 35
    whole = functools.partial(contract, subscripts)
    if dtype == "complex128":
        sliced, whole = with_gradients(sliced), with_gradients(whole)
    assert_close(sliced(*arrays), whole(*arrays), 0.1 if dtype == "bfloat16" else None)


@pytest.mark.parametrize("operand", range(3))
def test_an_infinity_stays_one_in_ragged_slices(operand):
    function = functools.partial(contract, "ab,bc,ca->", optimize=False)
    assert (
        explain("ab,bc,ca->", *[np.eye(7)] * 3, max_intermediate_bytes=128).slices == 4
    )
    for place in range(7):
        arrays = [np.ones((7, 7)) for _ in range(3)]
        arrays[operand][place, place] = np.inf
        assert function(*arrays, max_intermediate_bytes=128) == np.inf


def test_ragged_slices_on_a_mesh():
    arrays = operands([(8, 13), (13, 11), (11, 7), (7, 13)])
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        rows = jax.device_put(arrays[0], jax.P("x", None))
        result = contract(
            "ab,bc,cd,de->ae", rows, *arrays[1:], max_intermediate_bytes=8 * 16
        )
    assert_close(result, reference("ab,bc,cd,de->ae", *arrays))


# Each pair of small matrices has a product of 16 elements that no slice of z changes.
HOISTING = "ab,bc,de,ef,za,zc,zd,zf->", [(4, 4)] * 4 + [(64, 4)] * 4
HOISTING_PATH = [(0, 1), (0, 1), (0, 4), (0, 4), (0, 2), (0, 2), (0, 1)]


@pytest.mark.parametrize(("elements", "hoisted"), [(32, 2), (16, 1)])
def test_steps_that_no_slice_changes_run_once_if_there_is_room(elements, hoisted):
    subscripts, shapes = HOISTING
    arrays = operands(shapes)
    keywords = {"optimize": HOISTING_PATH, "max_intermediate_bytes": 8 * elements}
    sliced = functools.partial(contract, subscripts, **keywords)
    report = explain(subscripts, *arrays, **keywords)
    assert sum("runs once" in step.reason for step in report.steps) == hoisted
    repeated = (2 - hoisted) * (report.slices - 1) * report.steps[0].flops
    assert report.flops == report.unsliced_flops + repeated

    (loop,) = (e for e in equations(sliced, *arrays) if e.primitive.name == "scan")
    assert str(loop.params["jaxpr"]).count("cutensor_contract") == 7 - hoisted
    assert_close(
        with_gradients(sliced)(*arrays),
        with_gradients(functools.partial(jnp.einsum, subscripts))(*arrays),
    )


@pytest.mark.parametrize("limit", [0.1 * 2**30, "102.4 MiB", np.float32(1.07e8)])
def test_a_limit_as_people_write_it(limit):
    types = [abstract((2**13, 2**13))] * 3
    assert explain("ab,bc,ca->", *types, max_intermediate_bytes=limit).slices == 4


@pytest.mark.parametrize(("dtype", "tiny"), [("float16", 2.0**-24), ("float32", 2e-38)])
def test_ragged_slices_keep_the_smallest_numbers(dtype, tiny):
    arrays = [np.full((7, 7), entry, dtype) for entry in (16, 16, 16)]
    for operand in range(3):
        given = [
            *arrays[:operand],
            np.full((7, 7), tiny, dtype),
            *arrays[operand + 1 :],
        ]
        result = contract(
            "ab,bc,ca->", *given, max_intermediate_bytes=16 * arrays[0].itemsize
        )
        assert float(result) == pytest.approx(7**3 * 256 * tiny, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("output", "strip"), [("ijkl", False), ("", False), ("j", True), ("", True)]
)
@pytest.mark.mostly_any_jax
def test_ragged_slices_under_vmap_over_an_explicit_axis(output, strip):
    subscripts = f"ij,ik,il,jk,jl,kl->{output}"
    batch, other = operands([(4, 7, 7), (7, 7)], "complex128")

    def network(first):
        result = contract(
            subscripts,
            first,
            *[other] * 5,
            max_intermediate_bytes=16 * 16,
            strip_exponent=strip,
        )
        return result[0] * (10 ** result[1]).astype(complex) if strip else result

    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"):
        result = jax.vmap(network)(jax.device_put(batch, jax.P("x")))
    expected = [reference(subscripts, first, *[other] * 5) for first in batch]
    assert_close(result, np.stack(expected))
