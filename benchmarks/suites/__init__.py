"""Each suite prints tables of docs/performance.md. `__main__.py` lists them."""
