"""`accelerate`, `accelerating` and their rewriting rules."""
