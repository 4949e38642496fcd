"""The primitive under JAX's transformations, lowering, sharding and export."""
