"""Labels are the user's data. None may be taken for code, a path or markup."""

import enum
import functools
import re

import jax
import numpy as np
import pytest

from jax_cutensor import contract, explain, options, sparse
from jax_cutensor._algorithms.direct import algorithm as direct
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.tiled import algorithm as tiled
from tests.helpers import assert_close, forget, operands, reference

pytestmark = pytest.mark.any_jax

HOSTILE = {
    "markup": ("<script>alert(1)</script>", "&lt;", '"><img src=x>'),
    "source": ("*/\n#error", "-DX=1", '\\"; trap; //'),
    "paths": ("../../x", "/", "%s%n{0}"),
    "controls": ("\0", "\x1b[2J", "\ud800"),
    "characters": ("<", '"', "\\"),
}
SHAPES = [(5, 3), (3, 2)]
each_hostile = pytest.mark.parametrize("labels", HOSTILE.values(), ids=HOSTILE)


class Leg(str, enum.Enum):  # noqa: UP042
    """Letters that print as something else."""

    LEFT, BOND, RIGHT = "l", "b", "r"


def product(labels, a, b, function=contract):
    i, j, k = labels
    return function(a, [i, j], b, [j, k], [k, i])


def block_product(labels, a, b):
    a, b = (
        sparse.BlockSparse.from_dense(x, [(n,) for n in x.shape], [(0, 0)])
        for x in (a, b)
    )
    return product(labels, a, b, sparse.contract).todense()


@pytest.mark.usefixtures("imitation")
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (product, "xla"),
        (product, "cutensor"),
        (product, "kernel"),
        (block_product, "cutensor"),
    ],
)
def test_programs_are_those_of_plain_labels(function, name):
    arrays = operands(SHAPES)
    programs = []
    for labels in ["abc", *HOSTILE.values()]:
        with options(route=name):
            lowered = jax.jit(functools.partial(function, labels)).lower(*arrays)
        programs.append(lowered.as_text(debug_info=True))  # With the named scopes.
    assert "ab,bc->ca" in programs[0]
    assert len(set(programs)) == 1
    assert_close(lowered.compile()(*arrays), reference("ij,jk->ki", *arrays))


@each_hostile
def test_explanations_are_those_of_plain_labels(labels):
    plain, hostile = (product(x, *operands(SHAPES), explain) for x in ("abc", labels))
    assert (repr(hostile), hostile._repr_html_()) == (repr(plain), plain._repr_html_())


def test_letters_of_a_subclass_of_str():
    arrays = operands(SHAPES)
    assert_close(product(Leg, *arrays), reference("ij,jk->ki", *arrays))


def test_not_even_letters_reach_a_kernel_or_the_cache(
    imitation, nothing_modest, monkeypatch, tuning_cache
):
    variants, image = [], compiler.image
    monkeypatch.setattr(
        compiler, "image", lambda *xs: variants.append(xs[0]) or image(*xs)
    )
    monkeypatch.setattr(tiled, "_SHORTLIST", 1)
    monkeypatch.setattr(direct, "_NEAR_THE_FLOOR", float("inf"))
    for labels in ["αβγ", *HOSTILE.values()]:
        forget()
        with options(route="kernel"):
            assert product(labels, *operands(SHAPES), explain).steps[0].timings_ms
    forget()
    entries = list(tuning_cache.rglob("*.*"))
    assert len(entries) == len({*map(type, variants)}) == 2  # One for each family.
    for entry in entries:
        assert re.fullmatch(r"[0-9a-f]{64}\.json", entry.name)
        assert "\\u" not in entry.read_text()
    flags = {flag for variant in variants for flag in compiler.definitions(variant)}
    assert all(re.fullmatch(r"-D\w+=\w+", flag, re.ASCII) for flag in flags)


def test_letters_of_any_script_pass_through_the_shim(imitation):
    a, b = operands([(7, 11), (11, 2)])
    imitation.FailOnce(b"cutensorContract")
    with options(route="cutensor"):
        with pytest.raises(RuntimeError, match="λ键,键𐐀->λ𐐀 of float64"):
            contract("λ键,键𐐀->λ𐐀", a, b).block_until_ready()
        assert_close(contract("λ键,键𐐀->λ𐐀", a, b), a @ b)


@pytest.mark.parametrize("label", HOSTILE["controls"], ids=ascii)
def test_errors_quote_labels(label):
    vector, matrix = np.ones(2), np.ones((2, 3))
    for arguments in [
        (vector, [label], np.ones(3), [label]),
        (matrix, [label, label]),
        (matrix, [label]),
        (vector, [0], [label]),
        (vector, [label], [label, label]),
        (matrix, [label, 0]),
        (f"{label}.", vector),
    ]:
        with pytest.raises((ValueError, TypeError)) as failure:
            contract(*arguments)
        assert str(failure.value).isprintable()
        assert repr(label)[1:-1] in str(failure.value)
