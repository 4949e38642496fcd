"""A modest pair that is left to XLA becomes the very dot of plain JAX."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutensor import accelerate, contract, dot_general, tensordot
from tests.helpers import CONJUGATIONS, abstract, cuda_program, with_gradients

pytestmark = pytest.mark.usefixtures("no_gpu")

EXTENTS = {"i": 3, "j": 4, "k": 5, "l": 6, "m": 8, "b": 7, "c": 9}
PAIRS = [
    "ij,jk->ik",
    "ij,jk->ki",
    "ijl,kj->ikl",
    "imlj,ljk->imk",  # Its modes could be merged.
    "lij,jkl->ki",
    "bicj,jckb->ckbi",
    "ij,j->i",
    "ib,bk->kib",
]


class View(NamedTuple):
    """An argument or a dot's result, after any transpositions and conjugations."""

    source: Any
    axes: tuple[int, ...]
    is_conjugated: bool = False


def dots(function, *types):
    """Each result of a program for CUDA, as a tree of dots on views of the arguments.

    XLA merges transpositions and shares equal operations, so those may differ.
    """
    program = cuda_program(function, *types)
    views = {f"%arg{i}": View(i, (*range(x.ndim),)) for i, x in enumerate(types)}
    for name, operation, text, signature in re.findall(
        r"(%\w+) = stablehlo\.(\w+) (.*) : (.*)", program
    ):
        operands = [views[x] for x in re.findall(r"%\w+", text)]
        view = operands[0]
        if operation == "dot_general":
            rank = len(re.findall(r"\d+x", signature.partition("->")[2]))
            numbers = re.sub(r"%\w+, ", "", text)
            view = View((*operands, numbers, signature), (*range(rank),))
        elif operation == "transpose":
            order = re.findall(r"\d+", text.partition("dims")[2])
            view = view._replace(axes=tuple(view.axes[int(i)] for i in order))
        elif operation == "negate":  # A conjugation negates the imaginary part.
            view = view._replace(is_conjugated=not view.is_conjugated)
        elif operation == "complex":
            view = operands[1]
        else:
            assert operation in ("real", "imag"), program
        views[name] = view
    assert "dot_general" in program
    (results,) = re.findall(r"return (.*) :", program)
    return [views[name] for name in results.split(", ")]


def types_of(subscripts, dtype, in_axes=(None, None)):
    terms = subscripts.partition("->")[0].split(",")
    shapes = [[*map(EXTENTS.get, term)] for term in terms]
    for shape, axis in zip(shapes, in_axes, strict=True):
        if axis is not None:
            shape.insert(axis, 2)
    return [abstract(shape, dtype) for shape in shapes]


def plain(subscripts, conjugate=(False, False)):
    def product(*arrays):
        arrays = (x.conj() if c else x for x, c in zip(arrays, conjugate, strict=True))
        return jnp.einsum(subscripts, *arrays)

    return product


@pytest.mark.parametrize("conjugate", CONJUGATIONS, ids=str)
@pytest.mark.parametrize("subscripts", PAIRS)
def test_values_and_gradients(subscripts, conjugate):
    types = types_of(subscripts, "complex128")
    ours = functools.partial(contract, subscripts, conjugate=conjugate)
    theirs = plain(subscripts, conjugate)
    expected = dots(with_gradients(theirs), *types)
    assert dots(with_gradients(ours), *types) == expected
    assert dots(with_gradients(accelerate(theirs)), *types) == expected
    assert dots(accelerate(with_gradients(theirs)), *types) == expected


@pytest.mark.parametrize("in_axes", [(0, 0), (2, 1), (1, None), (None, 1)], ids=str)
@pytest.mark.parametrize("subscripts", PAIRS)
def test_under_vmap(subscripts, in_axes):
    types = types_of(subscripts, "float32", in_axes)

    def mapped(product):
        return dots(with_gradients(jax.vmap(product, in_axes)), *types)

    expected = mapped(plain(subscripts))
    assert mapped(functools.partial(contract, subscripts)) == expected
    assert mapped(accelerate(plain(subscripts))) == expected


def test_accelerate_keeps_a_dot_whose_neighbours_it_folds():
    def product(a, b):
        numbers = ((2, 0), (1, 2)), ((), ())
        return lax.dot_general(a.transpose(1, 2, 0).conj(), b, numbers).T.conj()

    types = types_of("ijk,lij->", "complex64")
    expected = dots(with_gradients(product), *types)
    assert dots(with_gradients(accelerate(product)), *types) == expected


@pytest.mark.parametrize(
    ("ours", "theirs", "axes"),
    [
        (tensordot, jnp.tensordot, ((2, 0), (1, 2))),
        (dot_general, lax.dot_general, (((2, 0), (1, 2)), ((), ()))),
        (dot_general, lax.dot_general, (((), ()), ((2, 0), (1, 2)))),
    ],
)
def test_functions_that_number_their_axes(ours, theirs, axes):
    def spelt(product):
        both = with_gradients(lambda a, b: product(a, b, axes))
        return dots(both, *types_of("ijk,lki->", "float32"))

    assert spelt(ours) == spelt(theirs)


def test_a_state_of_many_qubits_keeps_its_modes():
    subscripts = "abcdefghijklmnop,Xf->abcdeXghijklmnop"
    types = abstract((2,) * 16, "complex64"), abstract((2, 2), "complex64")
    ours = with_gradients(functools.partial(contract, subscripts))
    assert dots(ours, *types) == dots(with_gradients(plain(subscripts)), *types)
