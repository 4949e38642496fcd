"""Every public name has a whole docstring, and its examples print what they show."""

import dataclasses
import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import pytest

import jax_cutensor
from jax_cutensor import sparse
from jax_cutensor._explain.contraction_report import Explanation, Step
from jax_cutensor._explain.program_report import PairGroup, Part, ProgramExplanation

# No input makes these raise, so they have no errors to document.
NEVER_RAISE = {"contractions_saveable", "sparse.Leg.dual", "sparse.BlockSparse.conj"}


def members(owner, prefix=""):
    """The public names in a module or a class, and those in each of them."""
    for name in owner.__all__ if inspect.ismodule(owner) else vars(owner):
        member = None if name.startswith("_") else getattr(owner, name)
        if member is not None:
            yield prefix + name, member
        if inspect.ismodule(member) or inspect.isclass(member):
            yield from members(member, f"{prefix}{name}.")


PUBLIC = {"jax_cutensor": jax_cutensor, **dict(members(jax_cutensor))}
CALLABLE = [name for name, member in PUBLIC.items() if callable(member)]


def section(member, title):
    """The indented text under a heading, or nothing if there is no such heading."""
    found = re.search(
        rf"^{title}:\n((?:  .*\n|\n)+)", f"{inspect.getdoc(member)}\n", re.M
    )
    return found[1] if found else ""


def entries(member, title):
    return re.findall(r"^  (\S.*?): \S", section(member, title), re.M)


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(p.kind, "") + p.name for p in parameters if p.name != "self"]


def test_methods_and_properties_count_as_public():
    kinds = {"svd", "sparse.svd", "sparse.Leg.dual", "sparse.BlockSparse.from_dense"}
    assert kinds <= {*CALLABLE}
    assert "sparse.BlockSparse.legs" in PUBLIC


@pytest.mark.parametrize("name", CALLABLE)
def test_the_arguments_results_and_errors_are_documented(name):
    member = PUBLIC[name]
    if member is not sparse.BlockSparse:  # Users make one only through functions.
        assert entries(member, "Args") == arguments(member)
    assert inspect.isclass(member) or section(member, "Returns")
    errors = [eval(error) for error in entries(member, "Raises")]
    assert all(issubclass(error, Exception) for error in errors)
    assert bool(errors) == (name not in NEVER_RAISE)


@pytest.mark.parametrize(
    "report", [Explanation, Step, ProgramExplanation, PairGroup, Part]
)
def test_each_field_of_a_report_is_documented(report):
    fields = [field.name for field in dataclasses.fields(report)]
    assert entries(report, "Attributes") == fields
    assert all(member.__doc__ for _, member in members(report))


@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples(name, x64):
    names = {"jax": jax, "jnp": jnp}
    names |= {public: PUBLIC[public] for public in jax_cutensor.__all__}
    text = section(PUBLIC[name], "Example")
    test = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    assert any(example.want for example in test.examples)
    # A reader has JAX's default precision, which the other tests raise.
    with jax.enable_x64(x64), jax.default_matmul_precision("default"):
        assert doctest.DocTestRunner(verbose=False).run(test).failed == 0
