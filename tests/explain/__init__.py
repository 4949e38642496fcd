"""`explain`, of a contraction and of a whole function."""
