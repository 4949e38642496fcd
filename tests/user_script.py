"""What `scripts/check-packages` runs and type-checks against an installed package."""

from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutensor as jc
from jax_cutensor import sparse

matrix = jnp.arange(16.0).reshape(4, 4)

with jc.options(route="auto", autotune=False):
    squares = [
        assert_type(jc.contract("ij,jk", matrix, matrix), jax.Array),
        assert_type(jc.einsum(matrix, [0, 1], matrix, [1, 2]), jax.Array),
        assert_type(jc.tensordot(matrix, matrix, 1), jax.Array),
        assert_type(jc.ncon([matrix, matrix], [[-1, 1], [1, -2]]), jax.Array),
    ]
np.testing.assert_array_equal(squares, [np.linalg.matrix_power(matrix, 2)] * 4)
assert assert_type(jc.explain("ij,jk", matrix, matrix).steps[0].flops, int) == 128

diagonal = sparse.allowed_blocks([[0, 1], [0, 1]], signs=[1, -1])
blocks = sparse.BlockSparse.from_dense(matrix, [(1, 3), (1, 3)], diagonal)
dense = assert_type(blocks.todense(), jax.Array)
square: sparse.BlockSparse = sparse.contract("ij,jk->ik", blocks, blocks)
np.testing.assert_array_equal(square.todense(), np.linalg.matrix_power(dense, 2))
print(square)
