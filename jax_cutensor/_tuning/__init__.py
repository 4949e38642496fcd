"""Chooses among algorithms, by their own estimates or by measuring them."""
