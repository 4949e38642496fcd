"""The order of imports, and what is public."""

import ast
import graphlib
import importlib
import pkgutil

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.any_jax

# Each imports only from those after it, and from the modules beside them.
FOLDERS = [
    "_api",
    "_explain",
    "_program",
    "sparse",
    "_factorise",
    "_network",
    "_primitive",
    "_tuning",
    "_algorithms",
]

PUBLIC = {
    "jax_cutensor": [
        "accelerate",
        "accelerating",
        "contract",
        "contractions_saveable",
        "dot_general",
        "eigh",
        "einsum",
        "explain",
        "funm",
        "ncon",
        "options",
        "qr",
        "sparse",
        "svd",
        "tensordot",
        "transpose",
    ],
    "jax_cutensor.sparse": [
        "BlockSparse",
        "Leg",
        "allowed_blocks",
        "concatenate",
        "contract",
        "eigh",
        "embed",
        "eye",
        "funm",
        "fuse",
        "qr",
        "random",
        "svd",
        "symmetric",
        "twist",
        "unfuse",
        "vdot",
        "zeros",
    ],
}


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, those that it imports, even inside a function."""
    paths = {
        ".".join(path.relative_to(ROOT).parts)
        .removesuffix(".py")
        .removesuffix(".__init__"): path
        for path in (ROOT / "jax_cutensor").rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                for alias in node.names:
                    module = f"{node.module}.{alias.name}"
                    is_module = module in paths or alias.name == "_native"
                    yield module if is_module else node.module

    return {name: set(imported(path)) & paths.keys() for name, path in paths.items()}


def layer(module):
    part = f"{module}.".split(".")[1]
    if part in ("", "__main__"):
        return -1
    return FOLDERS.index(part) if part in FOLDERS else len(FOLDERS)


def test_every_folder_has_its_place(imports):
    assert {name.split(".")[1] for name in imports if name.count(".") > 1} == {*FOLDERS}


def test_imports_follow_the_way_of_a_contraction(imports):
    edges = [(module, other) for module in imports for other in imports[module]]
    assert ("jax_cutensor._tuning.store", "jax_cutensor._disk") in edges
    assert [edge for edge in edges if layer(edge[0]) > layer(edge[1])] == []


def test_the_folders_of_sparse_have_an_order_too(imports):
    order = [
        "_factorisations",
        "_tensors",
        "_symmetries",
        "_primitives",
        "_algorithms",
        "_blocks",
    ]
    places = {
        name: order.index(name.split(".")[2])
        for name in imports
        if name.startswith("jax_cutensor.sparse.")
    }
    edges = [(a, b) for a in places for b in imports[a] & places.keys()]
    assert [(a, b) for a, b in edges if places[a] > places[b]] == []


@pytest.mark.parametrize("module", ["chooser", "tuner"])
def test_the_chooser_and_the_tuner_import_no_algorithm(imports, module):
    used = {x for x in imports[f"jax_cutensor._tuning.{module}"] if "_algorithms" in x}
    shared = {"bench", "plans", "protocol", "target"}
    assert {name.rpartition(".")[2] for name in used} <= shared


def test_imports_have_no_cycle(imports):
    order = graphlib.TopologicalSorter(imports).static_order()
    assert set(order) == imports.keys()


@pytest.mark.parametrize("name", PUBLIC)
def test_nothing_else_is_public(name):
    package = importlib.import_module(name)
    modules = [module.name for module in pkgutil.iter_modules(package.__path__)]
    found = {x for x in [*dir(package), *modules] if not x.startswith("_")}
    assert sorted(found) == sorted(package.__all__) == PUBLIC[name]
