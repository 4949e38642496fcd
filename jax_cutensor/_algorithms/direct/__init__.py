"""Our kernels for thin pairs, which go from memory to registers with no tile."""
