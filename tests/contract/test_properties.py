"""Seeded random expressions, against NumPy."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_cutensor import contract
from jax_cutensor._pair import LONGEST_MODE, Pair, Tensor
from tests.helpers import FLOATS, operands, random, reference, widen

pytestmark = pytest.mark.any_jax


@st.composite
def einsums(draw, dtypes):
    """Subscripts, operands and conjugations, with diagonals and broadcasting."""
    extents = {mode: draw(st.sampled_from([2, 3, 4, 1])) for mode in "abcde"}
    terms = draw(st.lists(st.text("abcde", max_size=4), min_size=2, max_size=4))
    used = draw(st.permutations(sorted(set("".join(terms)))))
    output = "".join(used[draw(st.integers(0, len(used))) :])
    shapes = []
    for term in terms:
        broadcast = draw(st.sampled_from(["", "", "", "a", "b"]))
        shapes.append(tuple(1 if mode == broadcast else extents[mode] for mode in term))
    arrays = operands(shapes, [draw(st.sampled_from(dtypes)) for _ in terms])
    return f"{','.join(terms)}->{output}", arrays, [draw(st.booleans()) for _ in terms]


@given(einsums(FLOATS))
def test_values(route, case):
    subscripts, arrays, conjugate = case
    result = contract(subscripts, *arrays, conjugate=conjugate)
    expected = reference(subscripts, *arrays, conjugate=conjugate)
    assert (result.shape, result.dtype) == (expected.shape, jnp.result_type(*arrays))
    types = jnp.finfo(result.dtype)
    magnitude = reference(subscripts, *(np.abs(widen(x)) for x in arrays))
    bound = 4 * len(arrays) * (float(types.eps) * magnitude + float(types.tiny))
    assert np.all(np.abs(widen(result) - expected) <= bound)


@given(einsums(["float64", "complex128"]))
def test_cotangents_are_adjoint_to_the_contraction(route, case):
    subscripts, arrays, conjugate = case
    function = functools.partial(contract, subscripts, conjugate=conjugate)
    out = jax.eval_shape(function, *arrays)
    cotangent = random(out.shape, out.dtype, seed=7)
    gradients = jax.jit(lambda xs, c: jax.vjp(function, *xs)[1](c))(arrays, cotangent)
    for index, gradient in enumerate(gradients):
        tangent = random(gradient.shape, gradient.dtype, seed=8)
        varied = [*arrays[:index], tangent, *arrays[index + 1 :]]
        change = reference(subscripts, *varied, conjugate=conjugate)
        np.testing.assert_allclose(
            np.sum(np.asarray(gradient) * tangent).real,
            np.sum(cotangent * change).real,
            atol=1e-10,
        )


@st.composite
def pairs(draw, extents):
    groups = [
        draw(st.text(modes, max_size=3)) for modes in ("abc", "def", "ghi", "jkl")
    ]
    left, right, summed, batch = ("".join(dict.fromkeys(group)) for group in groups)
    sizes = {
        mode: draw(st.sampled_from(extents)) for mode in left + right + summed + batch
    }

    def tensor(*parts):
        modes = "".join(draw(st.permutations(parts)))
        if draw(st.booleans()):
            modes = "".join(draw(st.permutations(modes)))
        return Tensor(modes, tuple(sizes[mode] for mode in modes), np.dtype("float64"))

    return Pair(
        tensor(left, summed, batch),
        tensor(right, summed, batch),
        tensor(left, right, batch),
        "default",
    )


@given(pairs([2, 3, 1]))
def test_the_canonical_pair_computes_the_same_with_the_fewest_modes(pair):
    canonical = pair.canonical()
    a, b = operands([pair.lhs.shape, pair.rhs.shape])
    flat = np.einsum(
        str(canonical.subscripts),
        a.reshape(canonical.lhs.shape),
        b.reshape(canonical.rhs.shape),
    )
    np.testing.assert_allclose(
        flat.reshape(pair.out.shape), np.einsum(str(pair.subscripts), a, b)
    )
    assert canonical.canonical() == canonical
    assert 1 not in canonical.extents.values()
    terms = canonical.subscripts
    for x, y in itertools.permutations(canonical.extents, 2):
        assert not all(x + y in term for term in terms if x in term or y in term)


@given(pairs([2**16, 2**15, 3]))
def test_merging_never_makes_a_mode_too_long(pair):
    extents = pair.canonical().extents.values()
    assert max(extents, default=1) <= LONGEST_MODE
    assert math.prod(extents) == math.prod(pair.extents.values())
