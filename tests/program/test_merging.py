"""The passes of `accelerate` that regroup pairs: reshapes, chains and observables."""

import functools
import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_cutensor import accelerate, contract
from tests.helpers import (
    abstract,
    assert_close,
    collectives,
    equations,
    merged_away,
    primitives,
    random,
)
from tests.random_programs.checking import check as check_random_program

pytestmark = pytest.mark.usefixtures("free_checks")

SITES, SIDE = 8, 4
PSI = random((SIDE,) * SITES, "complex128") / SIDE ** (SITES / 2)
GENERIC = random((6, SIDE, SIDE), "complex128", seed=1) / SIDE**0.5
GATES, ORTHOGONAL = np.linalg.qr(GENERIC)[0], np.linalg.qr(GENERIC.real)[0]
WIRES = string.ascii_lowercase[:SITES]


def apply(gate, psi, site, einsum=jnp.einsum):
    wire = WIRES[site]
    return einsum(f"Z{wire},{WIRES}->{WIRES.replace(wire, 'Z')}", gate, psi)


def chain(gates, psi, sites=(2, 3, 2, 3, 2, 3), between=lambda psi: psi, apply=apply):
    for gate, site in zip(gates, sites, strict=True):
        psi = between(apply(gate, psi, site))
    return psi


def by_tensordot(gate, psi, site):
    return jnp.moveaxis(jnp.tensordot(gate, psi, (1, site)), 0, site)


def by_matmul(gate, psi, site):
    x = psi.reshape(SIDE**site, SIDE, -1).transpose(1, 0, 2).reshape(SIDE, -1)
    return (
        (gate @ x).reshape(SIDE, SIDE**site, -1).transpose(1, 0, 2).reshape(psi.shape)
    )


def by_jit(gate, psi, site):
    return jax.jit(lambda g, x: apply(g * GATES[0, 0] / abs(GATES[0, 0]), x, site))(
        gate, psi
    )


def passes(function, *arguments):
    """Its pairs that read or write a whole state."""
    return [
        equation
        for equation in equations(function, *arguments, usual=True)
        if "cutensor" in equation.primitive.name
        and max(x.aval.size for x in equation.invars) >= PSI.size // 4
    ]


def agree(function, *arguments):
    actual = jax.jit(accelerate(function))(*arguments)
    expected = jax.jit(function)(*arguments)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected, 1e-13)


def test_a_matrix_product_between_reshapes_is_one_pair():
    def f(m, x):
        product = m @ x.transpose(1, 0, 2, 3).reshape(6, -1)
        return product.reshape(6, 5, 2, 7).transpose(1, 0, 2, 3)

    arguments = random((6, 6)), random((5, 6, 2, 7))
    names = [
        name for name in primitives(accelerate(f), *arguments) if name != "reshape"
    ]
    assert names == ["cutensor_contract"]
    agree(f, *arguments)


def test_a_reshape_that_cuts_across_axes_is_kept():
    def f(m, x):
        return m @ x.T.reshape(2, 3)

    arguments = random((2, 2)), random((2, 3))
    assert "transpose" in primitives(accelerate(f), *arguments)
    agree(f, *arguments)


CHAINS = {
    "einsum": chain,
    "contract": functools.partial(
        chain, apply=functools.partial(apply, einsum=contract)
    ),
    "tensordot": functools.partial(chain, apply=by_tensordot),
    "matmul": functools.partial(chain, apply=by_matmul),
    "jitted gates": functools.partial(chain, apply=by_jit),
    "conjugations": functools.partial(chain, between=jnp.conj),
    "real gates": lambda gates, psi: chain(gates.real, psi),
    "real state": lambda gates, psi: chain(gates, psi.real),
    "scan": lambda gs, psi: lax.scan(lambda x, _: (chain(gs, x), 0), psi, length=2)[0],
    "checkpoint": jax.checkpoint(chain),
    "vmap": lambda gs, psi: jax.vmap(chain, (0, None))(
        jnp.stack([gs, -gs.conj()]), psi
    ),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.mostly_any_jax
def test_a_chain_is_one_pass(name):
    gates = ORTHOGONAL + 0j if name == "real gates" else GATES
    assert len(passes(accelerate(CHAINS[name]), gates, PSI)) == 1
    agree(CHAINS[name], gates, PSI)
    agree(CHAINS[name], GENERIC, PSI)


@pytest.mark.mostly_any_jax
def test_the_gradient_of_a_merged_chain(route):
    def loss(gates, psi):
        return jnp.sum(abs(chain(gates, psi) - psi) ** 2)

    ours = jax.grad(accelerate(loss), (0, 1))
    assert len(passes(ours, GATES, PSI)) == 3
    expected = jax.jit(jax.grad(loss, (0, 1)))(GATES, PSI)
    assert_close(jax.jit(ours)(GATES, PSI), expected, 1e-12)


def test_operators_that_share_no_mode_are_reordered():
    f = functools.partial(chain, sites=[*range(SITES)] * 3)
    gates = np.concatenate([GATES] * 4)
    assert len(passes(accelerate(f), gates, PSI)) <= SITES // 2
    agree(f, gates, PSI)


def test_wide_operators_are_not_merged_into_a_costlier_one():
    def f(left, right, x):
        return jnp.einsum("cb,ab->ac", right, jnp.einsum("ca,ab->cb", left, x))

    square = abstract((512, 512))
    batched = jax.vmap(accelerate(f), (None, None, 0))
    assert not merged_away(batched, square, square, abstract((64, 512, 512)))
    batched = accelerate(jax.vmap(f, (None, None, 0)))
    assert not merged_away(batched, square, square, abstract((64, 512, 512)))


def test_building_the_operators_takes_no_dot_and_no_launch_for_each():
    def sums(layers):
        f = functools.partial(chain, sites=[*range(SITES)] * layers)
        gates = abstract((SITES * layers, SIDE, SIDE), "complex64")
        psi = abstract(PSI.shape, "complex64")
        found = equations(accelerate(f), gates, psi, usual=True)
        names = [equation.primitive.name for equation in found]
        assert "dot_general" not in names
        assert names.count("cutensor_contract") <= SITES // 2
        return names.count("reduce_sum")

    assert sums(2) < SITES


def test_merged_operators_are_not_all_held_at_once():
    def f(gates, psi):
        for layer, gate in enumerate(gates):
            psi = jnp.einsum("zst,zatb->zasb", gate, psi.reshape(256, 2**layer, 4, -1))
        return psi

    def deep(gates, psi):
        return functools.reduce(lambda x, g: f(g, x), gates, psi)

    gates, psi = abstract((12, 11, 256, 4, 4)), abstract((256, 4096))
    found = equations(accelerate(deep), gates, psi)
    stacks = [e.outvars[0].aval.size for e in found if e.primitive.name == "reduce_sum"]
    assert sum(stacks) > psi.size
    assert max(stacks) <= psi.size / 8


def test_multiplying_broad_operators_stores_no_more_than_the_state():
    matrices = np.linalg.qr(random((4, 128, 128)))[0]

    def f(x):
        return functools.reduce(lambda x, matrix: matrix @ x, matrices, x)

    arguments = [random((128, 16384))]
    found = equations(accelerate(f), *arguments)
    assert merged_away(accelerate(f), *arguments) == 3
    assert max(e.outvars[0].aval.size for e in found) == arguments[0].size
    dots = [e for e in found if e.primitive.name == "dot_general"]
    assert {e.params["precision"] for e in dots} == {(lax.Precision.HIGHEST,) * 2}
    agree(f, *arguments)


def logged(psi):
    jax.debug.callback(lambda: None)
    return psi


def donating(psi):
    jax.jit(jnp.negative, donate_argnums=0)(jnp.ones(2))
    return psi


@pytest.mark.parametrize("between", [logged, donating, lax.optimization_barrier])
def test_no_chain_crosses_a_barrier(between):
    f = functools.partial(chain, between=between)
    assert len(passes(accelerate(f), GATES, PSI)) == len(GATES)


def test_a_state_that_is_read_twice_ends_a_chain():
    def f(gates, psi):
        middle = chain(gates, psi)
        return chain(gates, middle), middle

    assert len(passes(accelerate(f), GATES, PSI)) == 2
    agree(f, GATES, PSI)


def test_pairs_of_other_precisions_or_of_16_bits_are_not_merged():
    def mixed(gates, psi):
        loose = functools.partial(jnp.einsum, precision="default")
        return apply(gates[0], apply(gates[1], psi, 2, loose), 2)

    def arguments(dtype):
        return abstract(GATES.shape, dtype), abstract((4,) * 7 + (256,), dtype)

    assert merged_away(accelerate(chain), *arguments("float32")) == 5
    assert not merged_away(accelerate(mixed), *arguments("float32"))
    assert not merged_away(accelerate(chain), *arguments("float16"))


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_the_same_entries_are_not_finite(bad):
    psi = PSI.copy()
    psi[(1,) * SITES] = bad
    ours, theirs = (np.isfinite(f(GATES, psi)) for f in (accelerate(chain), chain))
    assert np.sum(~ours) == SIDE**2
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map"])
def test_a_sharding_is_not_disturbed(kind):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    whole = np.concatenate([PSI, 2 * PSI, -PSI, PSI.conj()])
    psi = jax.device_put(whole, NamedSharding(mesh, P("x")))
    f = chain
    if kind == "shard_map":
        f = jax.shard_map(chain, in_specs=(P(), P("x")), out_specs=P("x"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(accelerate(f)).lower(GATES, psi).compile()
        result = compiled(GATES, psi)
        assert merged_away(accelerate(f), GATES, psi) == 5 * (kind == "shard_map")
    assert not collectives(compiled.as_text())
    assert result.sharding.is_equivalent_to(psi.sharding, SITES)
    assert_close(result, chain(GATES, whole), 1e-13)


@pytest.mark.parametrize(
    ("gates", "is_inside"), [(GATES, False), (GATES, True), (GENERIC, False)]
)
@pytest.mark.mostly_any_jax
def test_the_gradient_of_a_chain_and_its_observables_in_a_shard_map(gates, is_inside):
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))

    def local(gates, psi):
        return lax.psum(energy(gates, chain(gates, psi)), "x")

    mapped = jax.shard_map(in_specs=(P(), P("x")), out_specs=P(), axis_names={"x"})
    fast = mapped(accelerate(local)) if is_inside else accelerate(mapped(local))
    with jax.set_mesh(mesh):
        arguments = gates, jax.device_put(np.concatenate([PSI, -PSI]), P("x"))
        assert primitives(fast, *arguments).count("cond") == 2
        ours, theirs = (jax.jit(jax.grad(f)) for f in (fast, mapped(local)))
        assert_close(ours(*arguments), theirs(*arguments), 1e-13)


def energy(gates, psi):
    sites = (0, 1, 0, 1, 0, 1)
    terms = zip(gates, sites, strict=True)
    return sum(jnp.vdot(psi, apply(gate, psi, site)) for gate, site in terms).real


@pytest.mark.parametrize("gates", [GENERIC, GATES], ids=["any", "unitary"])
def test_observables_share_a_density_matrix(gates):
    names = primitives(accelerate(energy), GATES, PSI)
    assert names.count("cond") == 1
    assert len(passes(accelerate(energy), GATES, PSI)) <= 2
    assert names.count("cutensor_contract") <= 2 + 2 * len(GATES)
    agree(energy, gates, PSI)
    ours, theirs = (jax.jit(jax.grad(f, (0, 1))) for f in (accelerate(energy), energy))
    assert_close(ours(gates, PSI), theirs(gates, PSI), 1e-13)


def test_constant_paulis_leave_no_branch_and_no_pass_of_their_own():
    x, z = np.array([[0, 1], [1, 0]]), np.diag([1, -1])
    paulis = [np.kron(a, b).astype(complex) for a in (x, z) for b in (x, z, 1j * x @ z)]
    gradient = jax.value_and_grad(accelerate(functools.partial(energy, paulis)))
    program = jax.jit(gradient).lower(PSI).compile().as_text()
    assert " conditional(" not in program
    assert program.count(" dot(") <= 2 * 3


def test_an_operator_may_depend_on_an_observable_of_the_same_state():
    def f(gates, psi):
        return energy(gates * jnp.cos(energy(gates, psi)), psi) + energy(gates, psi)

    assert merged_away(accelerate(f), GATES, PSI)
    agree(f, GATES, PSI)


@pytest.mark.parametrize("seed", [1, 6, 10, 19])
@pytest.mark.mostly_any_jax
def test_random_programs(seed):
    assert check_random_program(seed) > 0
