"""Our own kernels, which contract two tensors a tile at a time."""
