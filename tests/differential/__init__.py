"""Seeded random contractions, against NumPy in 64 bits.

    python -m tests.differential --count 2000 --seed 0 --workers 16

Without a GPU, the routes "cutensor" and "kernel" run on the stand-in.
"""
