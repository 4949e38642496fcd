"""`BlockSparse`, and the functions that make, reshape and contract one."""
