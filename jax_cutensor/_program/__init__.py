"""How `accelerate` rewrites a traced program, or jaxpr.

A *dot* is JAX's own `dot_general`, and a *pair* is our primitive that replaces it.
"""
