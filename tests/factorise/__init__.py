"""`svd`, `qr`, `eigh` and `funm`, with their derivatives and solvers."""
