"""Benchmarks. `python -m benchmarks` lists them, and docs/performance.md uses them."""
