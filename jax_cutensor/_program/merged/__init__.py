"""Plans and builds the small tensors that stand for merged operators."""
