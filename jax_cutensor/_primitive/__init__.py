"""The primitive that contracts a pair of tensors."""

from jax_cutensor._primitive import lowering

lowering.register()
