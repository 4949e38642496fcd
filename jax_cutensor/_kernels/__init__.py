"""Fits the kernels in `cuda/kernels/` to a pair: tiles it, and compiles for it."""
