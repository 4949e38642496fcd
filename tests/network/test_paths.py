"""The order of a network's steps, and of its intermediates' modes."""

import sys

import cotengra
import jax
import opt_einsum
import pytest

from benchmarks.programs.lattices import square_lattice
from jax_cutensor import contract, explain
from jax_cutensor._network import cuquantum, parsing, schedule
from tests.helpers import abstract, assert_close, operands, output_of

pytestmark = pytest.mark.any_jax

LATTICE, SHAPES = square_lattice(3, 4)


def expected(subscripts, *arrays):
    return opt_einsum.contract(subscripts, *arrays)


@pytest.fixture
def with_cuquantum():
    pytest.importorskip("cuquantum")


def test_a_path_is_found_once_for_each_expression_and_shapes():
    class Counting(opt_einsum.paths.PathOptimizer):
        calls, __hash__ = 0, None

        def __call__(self, *arguments):
            self.calls += 1
            return opt_einsum.paths.greedy(*arguments)

    optimizer, arrays = Counting(), operands(SHAPES)
    for _ in range(3):
        assert_close(
            contract(LATTICE, *arrays, optimize=optimizer), expected(LATTICE, *arrays)
        )
    explain(LATTICE, *arrays, optimize=optimizer, max_intermediate_bytes=256)
    assert optimizer.calls == 1
    contract("ab,bc,cd", *operands([(2, 2)] * 3), optimize=optimizer)
    assert optimizer.calls == 2


@pytest.mark.parametrize("name", ["GreedyOptimizer", "AutoOptimizer", "HyperOptimizer"])
def test_cotengra_s_optimisers(name):
    quick = {
        "max_repeats": 2,
        "methods": ["greedy"],
        "optlib": "random",
        "parallel": False,
    }
    optimizer = getattr(cotengra, name)(**quick if name == "HyperOptimizer" else {})
    arrays = operands(SHAPES)
    assert_close(
        contract(LATTICE, *arrays, optimize=optimizer), expected(LATTICE, *arrays)
    )


def lattice_tree():
    """Its labels are not the lattice's own."""
    inputs = [[ord(mode) for mode in term] for term in LATTICE[:-2].split(",")]
    return cotengra.array_contract_tree(inputs, (), shapes=SHAPES, optimize="greedy")


@pytest.mark.parametrize("limit", [None, 1 << 20, 32])
def test_a_tree_keeps_its_path_and_its_slices(limit):
    tree, arrays = lattice_tree(), operands(SHAPES)
    assert explain(LATTICE, *arrays, optimize=tree).flops == 2 * tree.total_flops()
    tree.slice_(target_slices=16, seed=0)
    keywords = {"optimize": tree, "max_intermediate_bytes": limit}
    report = explain(LATTICE, *arrays, **keywords)
    if limit == 32:
        assert report.slices % tree.nslices == 0
        assert report.largest_intermediate_bytes <= limit
    else:
        assert report.slices == tree.nslices
    result = contract(LATTICE, *arrays, **keywords)
    assert_close(result, expected(LATTICE, *arrays), 1e-12)


def test_a_tree_may_slice_an_output_label_of_one_pair():
    arrays = operands([(3, 4), (4, 5)])
    tree = cotengra.einsum_tree("ij,jk->ik", (3, 4), (4, 5)).remove_ind("k")
    assert explain("xy,yz->xz", *arrays, optimize=tree).slices == 5
    assert_close(contract("xy,yz->xz", *arrays, optimize=tree), arrays[0] @ arrays[1])


def test_an_optimiser_s_slices_are_kept():
    optimizer = cotengra.HyperOptimizer(
        methods=["greedy"],
        max_repeats=2,
        optlib="random",
        parallel=False,
        slicing_reconf_opts={"target_size": 16},
    )
    arrays = operands(SHAPES)
    report = explain(LATTICE, *arrays, optimize=optimizer)
    assert report.slices == optimizer.tree.nslices > 1
    assert report.largest_intermediate_bytes <= 16 * 8
    assert_close(
        contract(LATTICE, *arrays, optimize=optimizer), expected(LATTICE, *arrays)
    )


def test_a_tree_that_does_not_fit_is_refused():
    tree = cotengra.einsum_tree("ab,bc,cd->ad", *[(2, 2)] * 3)
    matrices = operands([(2, 2)] * 3)
    with pytest.raises(ValueError, match=r"has 3 tensor\(s\), but there are 2"):
        contract("ab,bc", *matrices[:2], optimize=tree)
    with pytest.raises(ValueError, match="on tensor 1, which do not match"):
        contract("ab,cd,bc", *matrices, optimize=tree)
    with pytest.raises(ValueError, match="fixes index 'b' at 1"):
        contract("ab,bc,cd", *matrices, optimize=tree.remove_ind("b", project=1))


def test_a_tree_gives_only_its_path_where_extents_are_symbolic():
    tree = cotengra.einsum_tree("ab,bc,cd->ad", *[(2, 2)] * 3).remove_ind("b")
    (n,) = jax.export.symbolic_shape("n")
    cube = jax.eval_shape(
        lambda x: contract("ab,bc,cd", x, x, x, optimize=tree), abstract((n, n))
    )
    assert cube.shape == (n, n)


@pytest.mark.usefixtures("with_cuquantum")
@pytest.mark.parametrize("limit", [None, 8, 200])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        (LATTICE[:-2] + "->", [tuple(2 for _ in s) for s in SHAPES]),
        ("ab,,bcc,d,ex->ade", [(3, 4), (), (4, 2, 2), (5,), (2, 3)]),
        ("ab,ab,ab,bc->ac", [(4, 6)] * 3 + [(6, 3)]),
        (",,->", [()] * 3),
        ("ab,bc,cd", [(2, 0), (0, 3), (3, 4)]),
    ],
    ids=["lattice", "odd terms", "shared modes", "scalars", "empty"],
)
def test_cuquantum_s_paths(subscripts, shapes, limit):
    arrays = operands(shapes)
    result = contract(
        subscripts, *arrays, optimize="cuquantum", max_intermediate_bytes=limit
    )
    assert_close(result, expected(subscripts, *arrays))


@pytest.mark.usefixtures("with_cuquantum")
def test_cuquantum_beats_a_greedy_path_and_repeats_in_another_process():
    code = """
    import jax, jax_cutensor
    from benchmarks.programs.lattices import square_lattice
    subscripts, shapes = square_lattice(8, 8)
    types = [jax.ShapeDtypeStruct(shape, "complex64") for shape in shapes]
    for name in ("cuquantum", "greedy"):
        report = jax_cutensor.explain(subscripts, *types, optimize=name)
        print(report.flops, *(step.subscripts for step in report.steps))
    """
    first, second = (
        output_of(code, PYTHONHASHSEED=seed, JAX_PLATFORMS="cpu").splitlines()
        for seed in "12"
    )
    assert first[0] == second[0]
    assert 10 * int(first[0].split()[0]) < int(first[1].split()[0])


@pytest.mark.usefixtures("with_cuquantum")
def test_cuquantum_s_slices_are_used(monkeypatch):
    subscripts, shapes = square_lattice(6, 6)
    search, found = cuquantum.search, []
    monkeypatch.setattr(
        cuquantum, "search", lambda *a: found.append(search(*a)) or found[0]
    )
    network = parsing.to_network(parsing.split_arguments(subscripts)[0], tuple(shapes))
    parts = schedule.schedule(network, "cuquantum", 6**5).parts
    ((_, suggested),) = found
    assert parts
    assert parts.keys() <= suggested.keys()


def test_without_cuquantum_the_error_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuquantum.bindings.cutensornet", None)
    with pytest.raises(ImportError, match="pip install cuquantum-python-cu1"):
        contract("ab,bc,cd", *operands([(7, 7)] * 3), optimize="cuquantum")


@pytest.mark.parametrize(
    ("subscripts", "extents", "intermediate"),
    [
        ("asb,ts,ut->aub", {"a": 999, "b": 999}, "atb"),
        ("asbc,ts,dtc->abd", {"a": 99, "b": 99, "c": 99, "d": 99}, "abtc"),
        ("akb,kc,cad->bd", dict.fromkeys("abcdk", 128), "cab"),
        ("akb,kc,bcd->ad", dict.fromkeys("abcdk", 128), "abc"),
    ],
    ids=["in place", "for a matrix product", "one side first", "the other first"],
)
def test_a_large_intermediate_suits_the_next_step(subscripts, extents, intermediate):
    terms = subscripts.partition("->")[0].split(",")
    types = [abstract([extents.get(mode, 4) for mode in term]) for term in terms]
    first, _ = explain(subscripts, *types, optimize=[(0, 1), (0, 1)]).steps
    assert first.subscripts.endswith(f"->{intermediate}")
