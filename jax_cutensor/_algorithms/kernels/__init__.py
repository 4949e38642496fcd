"""What our two families of kernels share: compiling, launching, and their pairs."""
