"""The limits on rank, operands and slices lie above real use, and refuse clearly."""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
import pytest

from jax_cutensor import contract, explain, options
from jax_cutensor._network import parsing
from jax_cutensor._network.paths import MOST_FOR_OPTIMAL
from jax_cutensor._network.schedule import schedule
from jax_cutensor._network.search import MOST_ELEMENTS
from jax_cutensor._network.slicing import MOST_SLICES
from tests.helpers import (
    abstract,
    assert_close,
    custom_calls,
    kernel_calls,
    operands,
)

pytestmark = pytest.mark.any_jax


def ring(count):
    """The trace of a product of matrices."""
    modes = [opt_einsum.get_symbol(index) for index in (*range(count), 0)]
    return ",".join(map("".join, itertools.pairwise(modes))) + "->"


def reverse_after_a_gate(state, gate):
    """No two modes of the state can be merged."""
    qubits = range(state.ndim)
    output = ["new" if qubit == 3 else qubit for qubit in reversed(qubits)]
    return contract(state, qubits, gate, ["new", 3], output)


def qubits(count):
    return abstract((2,) * count, "complex64"), abstract((2, 2), "complex64")


def test_axes_of_extent_one_are_unlimited(route):
    a, b = operands([(3,), (3, 4)])

    def product(a, b):
        return contract(a.reshape(*[1] * 199, 3), range(200), b, [199, 200]).ravel()

    assert_close(jax.jit(product)(a, b), a @ b)


@pytest.mark.parametrize(
    ("route", "calls"), [("cutensor", custom_calls), ("kernel", kernel_calls)]
)
def test_forty_qubits_are_lowered(imitation, route, calls):
    with options(route=route, autotune=False):
        lowered = jax.jit(reverse_after_a_gate).lower(*qubits(40))
    assert len(calls(lowered.as_text())) == 1


def test_the_kernels_refuse_more_tiles_than_they_can_count(kernels):
    with options(autotune=False), pytest.raises(ValueError, match="no tiling fits it"):
        jax.jit(reverse_after_a_gate).lower(*qubits(50))


def test_the_largest_result():
    def outer(*vectors, **keywords):
        labelled = (x for i, v in enumerate(vectors) for x in (v, [i]))
        return contract(*labelled, **keywords)

    vectors = [abstract((2,), "complex128")] * 58
    in_turn = functools.partial(outer, optimize=False)
    assert jax.jit(in_turn).lower(*vectors).out_info.size == MOST_ELEMENTS
    with pytest.raises(ValueError, match=r"result would have 59 axes and 2\^59.0 el"):
        outer(*[np.ones(2)] * 59)


def test_too_large_an_intermediate_is_refused_but_can_be_explained_and_sliced():
    # Each vector of the first half meets its partner only after all the others.
    subscripts = ",".join("abcdef" * 2) + "->"
    vectors = [abstract((1024,))] * 12
    path = [(0, 1), *((0, -1) for _ in range(10))]
    function = functools.partial(contract, subscripts, optimize=path)
    with pytest.raises(ValueError, match=r"intermediate .* 2\^60.0 .* optimize="):
        jax.eval_shape(function, *vectors)
    report = explain(subscripts, *vectors, optimize=path)
    assert report.largest_intermediate_bytes == 4 << 60
    sliced = functools.partial(function, max_intermediate_bytes=4 << 40)
    with pytest.warns(RuntimeWarning, match="may run out of memory"):
        assert jax.eval_shape(sliced, *vectors).shape == ()


def test_more_operands_than_python_can_recurse():
    count = sys.getrecursionlimit() + 200
    angle = np.pi / count
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    assert_close(contract(ring(count), *[jnp.asarray(turn)] * count), -2.0, 1e-10)


def test_ten_thousand_operands_are_scheduled():
    """Some of their labels are whitespace to Unicode."""
    subscripts = ring(10_000)
    assert any(map(str.isspace, subscripts))
    expression, _ = parsing.split_arguments(subscripts)
    network = parsing.to_network(expression, ((2, 2),) * 10_000)
    assert len(schedule(network, "auto").steps) == 9_999


@pytest.mark.parametrize("optimize", [True, "optimal", opt_einsum.paths.optimal])
def test_an_exhaustive_search_that_would_not_end_is_refused(optimize):
    count = MOST_FOR_OPTIMAL + 1
    with pytest.raises(ValueError, match=f"but there are {count}. Use optimize='auto'"):
        contract(ring(count), *[np.eye(2)] * count, optimize=optimize)


def test_a_search_that_recurses_too_deeply_is_refused():
    def bottomless(*arguments):
        return bottomless(*arguments)

    with pytest.raises(ValueError, match="recursed too deeply on 3 operands"):
        contract(ring(3), *[np.eye(2)] * 3, optimize=bottomless)


def test_the_most_slices():
    def sliced(einsum, extent):
        vectors = [abstract((extent,))] * 3
        return einsum("i,i,i->", *vectors, max_intermediate_bytes=4)

    assert sliced(explain, MOST_SLICES).slices == MOST_SLICES
    with pytest.raises(ValueError, match=f"cannot be met in {MOST_SLICES} slices"):
        sliced(contract, 2 * MOST_SLICES)
