"""Bad input raises while tracing, and the message names the cause."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jax_cutensor import contract
from tests.helpers import abstract


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        (
            "ij,jk",
            [(2, 3), (4, 5)],
            "'j' has size 3 in operand 0, of shape (2, 3), but size 4 in operand 1",
        ),
        (
            "i,i,i",
            [(1,), (2,), (3,)],
            "'i' has size 2 in operand 1, of shape (2,), but size 3 in operand 2",
        ),
        ("...i,...i", [(2, 3), (4, 3)], "'...' (its axis -1) has size 2 in operand 0"),
        (
            "j,ii",
            [(2,), (1, 3)],
            "'i' repeats in operand 1, of shape (1, 3), with sizes 1 and 3",
        ),
        (
            "ij,jkl",
            [(2, 3), (3, 4)],
            "Operand 1 has shape (3, 4), of 2 axes, but 3 label(s)",
        ),
        ("...ij", [(2,)], "Operand 0 has shape (2,), of 1 axes, but 2 label(s)"),
        ("ij,jk", [(2, 3)], "2 input term(s), but 1 operand(s)"),
        ("i", [], "1 input term(s), but 0 operand(s)"),
        ("ij->k", [(2, 3)], "'k' is in no operand"),
        ("ij->ii", [(2, 3)], "'i' appears 2 times in the output"),
        ("ij->i->j", [(2, 3)], "stray '-'"),
        ("ij>i", [(2, 3)], "stray '>'"),
        ("ij->i,j", [(2, 3)], "stray ','"),
        ("..i", [(2, 3)], "stray '.'"),
        ("...i...", [(2, 3)], "stray '.'"),
    ],
)
def test_bad_subscripts(subscripts, shapes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(lambda *xs: contract(subscripts, *xs), *map(abstract, shapes))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"conjugate": [True]}, ValueError, "1 flag(s) for 3 operand(s)"),
        ({"conjugate": True}, TypeError, "one bool per operand"),
        ({"conjugate": [0, 1, 2]}, TypeError, "one bool per operand"),
        ({"conjugate": {True}}, TypeError, "one bool per operand"),
        ({"optimize": "quickest"}, ValueError, "optimize='quickest'"),
        ({"optimize": 3}, TypeError, "optimize must be"),
        ({"optimize": [(0, 1)]}, ValueError, "leaves 2 tensors"),
        ({"optimize": [(0, 0), (0, 1)]}, ValueError, "Step (0, 0)"),
        ({"optimize": [(0, 1), (0, 2)]}, ValueError, "among the 2 tensor(s)"),
        ({"precision": "exact"}, ValueError, "precision must be"),
        ({"preferred_element_type": "real"}, TypeError, "must be a dtype"),
        (
            {"preferred_element_type": "float64"},
            TypeError,
            "imaginary part of operand 2",
        ),
        ({"out_sharding": "x"}, TypeError, "out_sharding must be"),
        ({"out_sharding": PartitionSpec("x")}, ValueError, "needs a mesh"),
    ],
)
def test_bad_keywords(keywords, error, message):
    with pytest.raises(error, match=re.escape(message)):
        contract("i,i,i", np.ones(2), np.ones(2), np.ones(2, complex), **keywords)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("i,i", np.ones(2), [1.0, 2.0]), TypeError, "Operand 1 must be an array"),
        ((np.ones(2),), TypeError, "Expected a string of subscripts"),
        ((np.ones(2), 0), TypeError, "labels of operand 0"),
        ((np.ones(2), [0], [[0]]), TypeError, "labels of the output"),
        ((np.ones(2), [..., ...]), ValueError, "more than one Ellipsis"),
        ((np.ones((2, 2)), [0, "a"]), TypeError, "cannot be sorted"),
        ((np.ones(2), ["bond"], np.ones(3), ["bond"]), ValueError, "'bond' has size 2"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        contract(*arguments)


def test_a_64_bit_algorithm_is_not_quietly_narrowed():
    z = np.ones(2, np.complex64)
    with pytest.raises(ValueError, match="cannot be applied to complex64"):
        contract("i,i", z, z, precision="F64_F64_F64")
