"""Any subscripts, sound or not, mean what they do to `jnp.einsum` or raise clearly."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_cutensor import contract
from tests.helpers import assert_close, operands

pytestmark = pytest.mark.any_jax

NOISE = [*"ab,.-> é1_\t\n\0'{%", "...", "->", ""]
MOSTLY_NOT = st.sampled_from([False] * 7 + [True])


@st.composite
def expressions(draw, labels):
    """Terms, an output or `None`, and operands. Most of them fit together."""
    extents = {label: draw(st.sampled_from([2, 3, 1])) for label in labels}
    term = st.lists(st.sampled_from([*labels, ...]), max_size=3)
    terms = draw(st.lists(term, min_size=1, max_size=3))
    shapes = []
    for term in terms:
        shape = []
        for label in term:
            under_ellipsis = [3, 2][draw(st.integers(0, 2)) :]
            shape += under_ellipsis if label is ... else [extents[label]]
        if shape and draw(MOSTLY_NOT):
            shape[draw(st.integers(0, len(shape) - 1))] = draw(st.integers(0, 3))
        shapes.append(tuple(shape))
    used = list(dict.fromkeys(label for term in terms for label in term))
    output = draw(st.permutations(used))[draw(st.integers(0, len(used))) :]
    if draw(MOSTLY_NOT):
        output.append(draw(st.sampled_from([*labels, ...])))
    return terms, draw(st.sampled_from([output, None])), operands(shapes)


@st.composite
def strings(draw):
    terms, output, arrays = draw(expressions("abCé"))

    def spell(term):
        return "".join("..." if label is ... else label for label in term)

    text = ",".join(map(spell, terms)) + (
        "" if output is None else "->" + spell(output)
    )
    for _ in range(draw(st.sampled_from([0, 0, 1, 1, 2]))):
        at, cut = draw(st.integers(0, len(text))), draw(st.integers(0, 1))
        text = text[:at] + draw(st.sampled_from(NOISE)) + text[at + cut :]
    return [text, *arrays]


@st.composite
def lists(draw):
    alphabets = [[0, 1, 2], [30, 2, 51], [-1, 900, 7], ["up", "B", "a"], [0, "a", (1,)]]
    terms, output, arrays = draw(expressions(draw(st.sampled_from(alphabets))))
    arguments = [x for both in zip(arrays, terms, strict=True) for x in both]
    arguments += [output] * (output is not None)
    if draw(MOSTLY_NOT):
        at = draw(st.integers(0, len(arguments) - 1))
        arguments[at : at + 1] = draw(
            st.sampled_from([[], [None], [3], [[[0]]], ["a"]])
        )
    return arguments or [None]


def attempt(einsum, arguments):
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            return einsum(*arguments)
    except Exception as error:
        return error


def numbered(arguments):
    """Labels in lists may be any hashable values. Others take fewer than we do."""
    labels = {label for x in arguments if isinstance(x, list) for label in x} - {...}
    in_order = sorted(labels, key=lambda label: (type(label).__name__, label))
    numbers = {label: n for n, label in enumerate(in_order)} | {...: ...}
    return [list(map(numbers.get, x)) if isinstance(x, list) else x for x in arguments]


def compare(arguments):
    ours, theirs = attempt(contract, arguments), attempt(jnp.einsum, arguments)
    if isinstance(ours, Exception):
        assert type(ours) in (ValueError, TypeError)
        # Our own words, and not those of something that we tripped over.
        origin = traceback.extract_tb(ours.__traceback__)[-1]
        assert "jax_cutensor" in origin.filename
        assert origin.line.startswith("raise ")
        assert isinstance(theirs, Exception) or "diagonal needs equal" in str(ours)
        return
    if isinstance(theirs, Exception):
        theirs = attempt(jnp.einsum, numbered(arguments))
    if isinstance(theirs, Exception):
        theirs = np.einsum(*numbered(arguments))
    assert_close(ours, theirs)


@settings(max_examples=300)
@given(strings())
def test_strings(arguments):
    compare(arguments)


@settings(max_examples=150)
@given(lists())
def test_lists_of_labels(arguments):
    compare(arguments)
