"""Passes over a jaxpr."""
