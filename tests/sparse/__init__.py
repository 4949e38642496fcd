"""Block-sparse, symmetric and fermionic tensors."""
