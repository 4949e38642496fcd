"""Seeded tensors without legs, and checks of their products against dense ones."""

import functools
import itertools
import re

import jax
import numpy as np

from jax_cutensor import contract, options, sparse
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor.sparse import BlockSparse
from jax_cutensor.sparse._blocks import matching
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import SparsePair
from tests.helpers import (
    assert_close,
    random,
    widen,
)

REAL, COMPLEX = "float64", "complex128"


# Odd extents, so that blocks lie at odd offsets.
SECTIONS = {"a": (1, 3), "i": (3, 1, 2), "j": (1, 3, 0, 1), "k": (2, 3), "l": (1, 1)}


def tensors(
    subscripts, seed=0, dtypes=("float64",) * 4, density=0.6, sections=SECTIONS
):
    rng = np.random.default_rng(seed)
    terms = subscripts.partition("->")[0].split(",")
    made = []
    for index, (term, dtype) in enumerate(zip(terms, dtypes, strict=False)):
        cuts = [sections[mode] for mode in term]
        every = itertools.product(*(range(len(axis)) for axis in cuts))
        blocks = {
            key: random(
                [c[i] for c, i in zip(cuts, key, strict=True)],
                dtype,
                rng.integers(1 << 30) + index,
            )
            for key in every
            if rng.random() < density
        }
        tensor = BlockSparse.from_blocks(cuts, blocks)
        made.append(jax.tree.map(lambda x, d=dtype: np.asarray(x).astype(d), tensor))
    return made


def as_array(x):
    return x.todense() if isinstance(x, BlockSparse) else x


def both(subscripts):
    """Functions of block-sparse operands: ours, and the same through dense arrays."""

    def ours(*operands):
        return as_array(sparse.contract(subscripts, *operands))

    def through_dense(*operands):
        with options(route="xla"):
            return contract(subscripts, *map(as_array, operands))

    return ours, through_dense


def assert_alike(subscripts, transform, *operands, tolerance=None):
    ours, theirs = (jax.jit(transform(f))(*operands) for f in both(subscripts))
    types = [jax.tree.flatten(jax.tree.map(jax.typeof, x)) for x in (ours, theirs)]
    assert types[0] == types[1]
    assert_close(ours, theirs, tolerance)


def problem_of(subscripts, operands, dtype=REAL):
    *inputs, output = re.split(",|->", subscripts)
    terms = tuple(map(Term, inputs, (x._structure for x in operands)))
    terms = (*terms, matching.infer(terms, output))
    dtypes = [*(x.dtype for x in operands), np.dtype(dtype)]
    dense = [
        Tensor(t.modes, t.structure.shape, d)
        for t, d in zip(terms, dtypes, strict=True)
    ]
    return SparsePair(Pair(*dense, "highest"), terms)


def to_numpy(data, structure):
    array, data = np.zeros(structure.shape, data.dtype), np.asarray(data)
    edges = [np.cumsum([0, *extents]) for extents in structure.sections]
    for index, key in enumerate(structure.coordinates):
        place = tuple(slice(*e[i : i + 2]) for e, i in zip(edges, key, strict=True))
        block = data[slice(*structure.offsets[index : index + 2])]
        array[place] = block.reshape(structure.block_shapes[index])
    return array


def check(plan, problem, operands):
    run = jax.jit(functools.partial(plan.emit, problem, name="checked"))
    result = run(*(x.data for x in operands))
    arrays = [widen(to_numpy(x.data, x._structure)) for x in operands]
    expected = np.einsum(str(problem.dense.subscripts), *arrays, optimize=True)
    if not problem.dense.out.is_complex:
        expected = expected.real
    tolerance = 1e-13 if problem.width == REAL else 1e-5
    assert_close(to_numpy(result, problem.terms[2].structure), expected, tolerance)
    np.testing.assert_array_equal(run(*(x.data for x in operands)), result)


def random_pair(seed, dtypes=(REAL, REAL), modes="abcde"):
    """Modes of every kind in any order, with empty sections and missing blocks."""
    rng = np.random.default_rng(seed)
    sections = {m: (*rng.choice([0, 1, 2, 5], 2), rng.integers(1, 4)) for m in modes}
    terms = ["", "", ""]
    for mode in sections:
        for index in rng.permutation(3)[: rng.choice([2, 2, 2, 2, 3])]:
            terms[index] += mode
    subscripts = "{},{}->{}".format(*("".join(rng.permutation(list(t))) for t in terms))
    density = 0.9 if min(map(len, terms[:2])) < 2 else 0.5
    return subscripts, tensors(subscripts, seed, dtypes, density, sections)


def plans_of(kernel, problem):
    return list(kernel.plans(problem, Target.on([], Options()), all_tiles=True))
