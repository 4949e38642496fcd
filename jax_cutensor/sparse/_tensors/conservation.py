"""Takes the allowed entries of an array, and checks that they are all that it has."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutensor import _compat, _meshes
from jax_cutensor.sparse._blocks import buffers, programs
from jax_cutensor.sparse._blocks.moves import Moves
from jax_cutensor.sparse._symmetries.legs import Symmetry, allowed_structure
from jax_cutensor.sparse._tensors import layout

# An entry is taken for rounding if it is within eps to this power of the largest entry.
# That is 54 eps in float32, which covers a gate that came from `expm` or `eigh`.
_ROUNDING_POWER = 0.75


def allowed_buffer(
    array: Any, moves: Moves, symmetry: Symmetry, index_of: Callable[[int], Any]
) -> Any:
    """What the moves take from `array`.

    If it has other entries, this raises, or gives NaNs where the values are not known.

    Args:
      index_of: gives the dense index of the entry at some place in the flat array.
    """
    size, known = allowed_structure(symmetry).size, _compat.concrete_value(array)
    if moves.size == array.size:
        return layout.buffer_from(array, moves, size)
    if known is None:
        _require_room_for_nan(array, size)
        with _meshes.on_their_mesh(array):
            constant = lax.stop_gradient(_meshes.replicated(array))
            is_broken = _is_broken(constant, layout.buffer_from(constant, moves, size))
            # A product, and of the whole array, so that every derivative is NaN too.
            spoilt = array * jnp.where(is_broken, jnp.nan, 1.0)
            return layout.buffer_from(jnp.where(is_broken, spoilt, array), moves, size)

    if isinstance(known, jax.Array) and buffers.are_eager(known):
        flat = buffers.resized(known, buffers.capacity(known.size))
        buffer = layout.buffer_from(flat, moves, size)
        if not jax.device_get(programs.run(_is_broken, flat, buffer)):
            return buffer if known is array else layout.buffer_from(array, moves, size)
    _require_conserved(np.ravel(jax.device_get(known)), moves, symmetry, index_of)
    return layout.buffer_from(array, moves, size)


def _is_broken(whole: jax.Array, allowed: jax.Array) -> jax.Array:
    counts = (_is_significant(x, whole, jnp).sum() for x in (whole, allowed))
    return jnp.not_equal(*counts)


def _is_significant(array: Any, whole: Any, xp: Any) -> Any:
    """Which entries are more than rounding. `xp` is NumPy or `jax.numpy`."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array.astype(bool)
    sizes = _sizes(whole, xp)
    largest = xp.max(xp.where(xp.isfinite(sizes), sizes, 0))
    tolerance = float(jnp.finfo(array.dtype).eps) ** _ROUNDING_POWER
    return ~(_sizes(array, xp) <= tolerance * largest)  # A NaN fails every comparison.


def _sizes(array: Any, xp: Any) -> Any:
    """The larger of each entry's parts, since a complex magnitude could overflow."""
    if array.dtype.kind == "c":
        return xp.maximum(abs(array.real), abs(array.imag))
    return abs(array if array.dtype == np.float64 else array.astype(np.float32))


def _require_conserved(
    flat: np.ndarray, moves: Moves, symmetry: Symmetry, index_of: Callable[[int], Any]
) -> None:
    is_stray = _is_significant(flat, flat, np)
    is_stray[moves.indices(np)[1]] = False
    if not is_stray.any():
        return

    worst = int(np.where(is_stray, _sizes(flat, np), -1).argmax())
    entry, group = tuple(map(int, index_of(worst))), symmetry.group
    charges = (
        group.signed(
            leg.charges[np.searchsorted(np.cumsum(leg.extents), index, "right")],
            leg.sign,
        )
        for leg, index in zip(symmetry.legs, entry, strict=True)
    )
    fitting = functools.reduce(group.add, charges)
    raise ValueError(
        f"Entry {entry} of the array is {flat[worst]!s}, which breaks the symmetry. "
        f"It would fit total={fitting}, but the total charge is {symmetry.total}. "
        "Check total, and whether a leg lacks its dual(). To discard the entries "
        "outside the allowed blocks, pass project=True."
    )


def _require_room_for_nan(array: jax.Array, size: int) -> None:
    problem = "A traced array that breaks the symmetry must give NaNs, but"
    advice = "pass project=True to discard the entries outside the allowed blocks."
    if not size:
        raise ValueError(
            f"{problem} these legs and this total allow no entry at all. Check total "
            f"and the legs' signs, or {advice}"
        )
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"{problem} {array.dtype} has none. Convert it to floats, or {advice}"
        )
