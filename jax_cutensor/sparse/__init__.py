"""Block-sparse tensors, bosonic or fermionic, for U(1), Z_n and their products.

Each axis of such a tensor is cut into *sections*, and one section of each axis makes a
*block*. A `Leg` gives each section of an axis a charge. A block is *allowed* if its
charges, each times its leg's sign, sum to the tensor's *total* charge. A `BlockSparse`
stores only those blocks, and `contract` and the factorisations work only on them.

Example:
  >>> spin = sparse.Leg(charges=[1, -1], extents=[1, 1])
  >>> sz = sparse.symmetric(jnp.diag(jnp.array([0.5, -0.5])), [spin, spin.dual()])
  >>> float(sparse.contract("ij,ji->", sz, sz))
  0.5
"""

from jax_cutensor.sparse._factorisations.functions import eigh, funm, qr, svd
from jax_cutensor.sparse._symmetries.allowed import allowed_blocks
from jax_cutensor.sparse._symmetries.legs import Leg
from jax_cutensor.sparse._tensors.contract import contract
from jax_cutensor.sparse._tensors.creation import eye, random, symmetric, zeros
from jax_cutensor.sparse._tensors.reshaping import (
    concatenate,
    embed,
    fuse,
    twist,
    unfuse,
    vdot,
)
from jax_cutensor.sparse._tensors.tensor import BlockSparse

__all__ = [
    "BlockSparse",
    "Leg",
    "allowed_blocks",
    "concatenate",
    "contract",
    "eigh",
    "embed",
    "eye",
    "funm",
    "fuse",
    "qr",
    "random",
    "svd",
    "symmetric",
    "twist",
    "unfuse",
    "vdot",
    "zeros",
]
