"""The shim, over the stand-in for NVIDIA's libraries."""
