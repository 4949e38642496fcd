"""Block-sparse tensors, such as a symmetry leaves, and their contraction."""

from jax_cutensor.sparse._contract import contract
from jax_cutensor.sparse._symmetry import allowed_blocks
from jax_cutensor.sparse._tensor import BlockSparse

__all__ = ["BlockSparse", "allowed_blocks", "contract"]
