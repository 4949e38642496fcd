"""Charges and legs, and what they say about blocks, sectors and signs."""
