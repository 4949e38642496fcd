"""The two primitives, for a pair of tensors and for moving one tensor's entries."""
