"""A `jit` that keeps only the programs that were used last.

Some eager calls compile for each structure: `todense`, and those on a mesh, on integers
or on a route that was named. JAX keeps thousands of executables for each function, and
their memory mappings would exhaust the process. It drops them with the function, so
each program gets a function of its own, from a bounded cache.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jax_cutensor import _compat

# What is kept for each structure is kept for so many. A bond of DMRG has about a dozen.
CAPACITY = 512


# XLA would take far longer to tune these programs' sums than they ever take to run.
_UNTUNED = {"xla_gpu_autotune_level": 0}


def run(function: Callable[..., Any], *arrays: Any, **static: Hashable) -> Any:
    """Calls `function(*arrays, **static)` as one program, or traces it inline."""
    shapes = tuple([getattr(x, "shape", ()) for x in arrays])
    # Only a program that is compiled by itself can have options.
    is_traced = (
        any(isinstance(x, jax.core.Tracer) for x in arrays) or _compat.is_staging()
    )
    is_untuned = not (is_traced or static)
    # Counts, and a CPU's buffers, are NumPy's. No user's data leave a device by them.
    with jax.transfer_guard_host_to_device("allow"):
        return _jitted(function, shapes, is_untuned, **static)(*arrays)


@functools.lru_cache(maxsize=CAPACITY)
def _jitted(
    function: Callable[..., Any],
    shapes: Hashable,
    is_untuned: bool,
    /,
    **static: Hashable,
) -> Any:
    def program(*arrays: Any) -> Any:
        return function(*arrays, **static)

    program.__name__ = program.__qualname__ = function.__name__.lstrip("_")
    options = _UNTUNED if is_untuned else None
    return jax.jit(program, inline=_compat.INLINE, compiler_options=options)
