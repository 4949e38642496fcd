"""The path that `contract` and `ncon` find when none is given."""

import functools
import math
import random
import re

import jax
import numpy as np
import pytest

from benchmarks.programs import lattices
from jax_cutensor import contract, explain, ncon
from jax_cutensor._network import search
from tests.helpers import (
    abstract,
    assert_close,
    equations,
    operands,
    output_of,
    reference,
)

pytestmark = pytest.mark.any_jax

SWEEP_FLOPS, SWEEP_BYTES = 4.5e8, 64 * 64 * 5 * 2 * 4


def report(network, dtype="float32", **keywords):
    subscripts, shapes = network
    return explain(subscripts, *(abstract(s, dtype) for s in shapes), **keywords)


def cost(network, **keywords):
    """As the manual defines it, from what `explain` reports."""
    steps = report(network, **keywords).steps
    pairs = [step for step in steps if len(step.operands) == 2]
    return sum(step.flops // 2 + 112 * step.result_bytes // 4 for step in pairs)


def shuffled(network, seed):
    subscripts, shapes = network
    inputs, output = subscripts.split("->")
    terms = list(zip(inputs.split(","), shapes, strict=True))
    random.Random(seed).shuffle(terms)
    inputs, shapes = zip(*terms, strict=True)
    return f"{','.join(inputs)}->{output}", shapes


def left_to_right(count):
    return [(0, 1), *[(0, -1)] * (count - 2)]


def ncon_counts(shapes, labels, **keywords):
    """The FLOPs of its pairs, and the elements of their results."""
    pairs = [
        equation
        for equation in equations(
            lambda *tensors: ncon(tensors, labels, **keywords), *map(abstract, shapes)
        )
        if equation.primitive.name == "cutensor_contract"
    ]
    sizes = [[x.aval.size for x in (*pair.invars, *pair.outvars)] for pair in pairs]
    # With no batch label, each mode is on two of a pair's three tensors.
    flops = sum(2 * math.isqrt(math.prod(three)) for three in sizes)
    return flops, [three[2] for three in sizes]


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_an_mps_is_swept(seed):
    network = lattices.mps_expectation(40, 64)
    found = report(network if seed is None else shuffled(network, seed))
    assert found.flops <= 4 * SWEEP_FLOPS
    assert found.largest_intermediate_bytes <= 4 * SWEEP_BYTES


def test_an_mps_is_swept_through_ncon():
    subscripts, shapes = lattices.mps_expectation(40, 64)
    terms = subscripts.removesuffix("->").split(",")
    by_site = "".join(terms[row + site] for site in range(40) for row in (0, 40, 80))
    rising = {mode: label for label, mode in enumerate(dict.fromkeys(by_site), 1)}
    flops, sizes = ncon_counts(shapes, [[*map(rising.get, term)] for term in terms])
    assert flops <= 4 * SWEEP_FLOPS
    assert 4 * max(sizes) <= 4 * SWEEP_BYTES


def test_hyper_edges_do_not_mislead_it():
    subscripts = "mG,uG,GH,nH,vH,vm,un->"
    extents = {"m": 200, "n": 200, "u": 40, "v": 40, "G": 1500, "H": 1500}
    shapes = [[*map(extents.get, term)] for term in subscripts[:-2].split(",")]
    assert report((subscripts, shapes)).flops < 4.2e8


def test_a_lattice_costs_what_cuquantum_s_path_does():
    found = report(lattices.square_lattice(8, 8), "complex64")
    # That path takes 1.2e12 FLOPs, and intermediates of up to 128 MiB.
    assert found.flops < 1.3e12
    assert found.largest_intermediate_bytes <= 128 << 20


def test_a_batch_label_on_every_tensor_changes_no_step():
    subscripts, shapes = lattices.mps_expectation(12, 8)
    batched = "_" + subscripts.replace(",", ",_") + "_", [(3, *s) for s in shapes]
    assert cost(batched) < 1.2 * 3 * cost((subscripts, shapes))


@pytest.mark.parametrize("width", [1, 2])
def test_a_layer_of_gates_becomes_a_few_wide_ones(width):
    steps = report(lattices.gate_layer(24, width), "complex64").steps
    assert 3 <= sum(step.result_bytes == 8 << 24 for step in steps) <= 6


def random_network(seed):
    """It may have hyper-edges, batch labels, diagonals, scalars and separate parts."""
    rng = random.Random(seed)
    modes = "abcdefghijklmnopqrst"[: rng.randint(3, 20)]
    extents = {mode: rng.choice([1, 2, 2, 3, 4, 7, 16]) for mode in modes}
    terms = [
        "".join(rng.choices(modes, k=rng.randint(0, 4)))
        for _ in range(rng.randint(3, 16))
    ]
    used = sorted(set("".join(terms)))
    output = "".join(rng.sample(used, rng.randint(0, min(3, len(used)))))
    shapes = [tuple(map(extents.get, term)) for term in terms]
    return f"{','.join(terms)}->{output}", shapes


@pytest.mark.halved
@pytest.mark.parametrize("seed", range(60))
def test_it_is_never_worse_than_the_written_order(seed):
    network = random_network(seed)
    for written in (False, left_to_right(len(network[1]))):
        assert cost(network) <= cost(network, optimize=written)


@pytest.mark.halved
@pytest.mark.parametrize("seed", range(12))
def test_its_values(seed):
    subscripts, shapes = random_network(seed)
    arrays = operands([tuple(min(n, 2) for n in shape) for shape in shapes])
    assert_close(contract(subscripts, *arrays), reference(subscripts, *arrays), 1e-12)


@pytest.fixture
def failing_search(monkeypatch):
    """Of four tensors, it pairs those that are not neighbours."""
    monkeypatch.setattr(search, "_search", lambda *_: ((0, 3), (1, 2), (4, 5)))


@pytest.mark.usefixtures("failing_search")
def test_the_written_order_wins_where_the_search_fails():
    network = "a,ab,bc,cd->d", [(37,), (37, 41), (41, 43), (43, 47)]
    assert cost(network) == cost(network, optimize=left_to_right(4))


@pytest.mark.usefixtures("failing_search")
def test_the_order_of_ncon_s_labels_wins_where_the_search_fails():
    shapes, labels = (
        [(47, 43), (43, 41), (41, 37), (37,)],
        [[-1, 3], [3, 2], [2, 1], [1]],
    )
    assert ncon_counts(shapes, labels)[1] == [41, 43, 47]


@pytest.mark.parametrize(
    "network",
    [
        lattices.random_graph(40, 3),
        lattices.square_lattice(5, 3),
        lattices.spin_glass(20, 40, 3),
    ],
    ids=["graph", "lattice", "hyper-edges"],
)
def test_the_listing_of_the_operands_does_not_matter(network):
    assert len({cost(shuffled(network, seed)) for seed in range(3)}) == 1


def test_every_process_finds_the_same_path():
    code = """
    import random, jax, jax_cutensor
    from benchmarks.programs import lattices
    state = random.getstate()
    subscripts, shapes = lattices.random_graph(50, 7)
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    print([step.subscripts for step in jax_cutensor.explain(subscripts, *types).steps])
    assert state == random.getstate()
    """
    first, second = (
        output_of(code, PYTHONHASHSEED=seed, JAX_PLATFORMS="cpu") for seed in "12"
    )
    assert first == second


def test_the_effort_follows_what_is_at_stake(monkeypatch):
    anneal, sweeps = search.ContractionTree.simulated_anneal, []

    def counted(tree, **keywords):
        sweeps.append(keywords["tsteps"] * keywords["numiter"])
        return anneal(tree, **keywords)

    monkeypatch.setattr(search.ContractionTree, "simulated_anneal", counted)
    report(lattices.square_lattice(4, 5))
    assert sweeps == []
    report(lattices.square_lattice(4, 50))
    assert sum(sweeps) > 1000


@pytest.mark.parametrize("name", ["Auto", " auto ", None])
def test_other_spellings(name):
    network = lattices.square_lattice(3, 4)
    assert report(network, optimize=name) == report(network)


def test_a_path_that_cannot_fit_gives_one_warning():
    subscripts, shapes = lattices.mps_expectation(33, 64)
    function = functools.partial(contract, subscripts, optimize=left_to_right(99))
    message = r"largest [\d.]+ [GT]iB.*optimize=.*max_intermediate_bytes"
    with pytest.warns(RuntimeWarning, match=message) as warnings:
        jax.eval_shape(jax.grad(function), *(abstract(s, "float64") for s in shapes))
    assert len(warnings) == 1
    # Warnings are errors here, so the default path gives none.
    jax.eval_shape(functools.partial(contract, subscripts), *map(abstract, shapes))


def test_a_path_beyond_the_range_of_floats_is_explained():
    network = lattices.mps_expectation(333, 64)
    assert report(network).largest_intermediate_bytes <= 20 * SWEEP_BYTES
    found = report(shuffled(network, 0), optimize=False)
    assert found.flops > np.finfo(float).max.item()
    assert re.match(r"[\d.]+e\+\d{3,} FLOPs", repr(found).splitlines()[-1])
    assert "no memory could hold it" in {step.reason for step in found.steps}
