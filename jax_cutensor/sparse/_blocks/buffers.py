"""A *buffer* is a flat array of a tensor's entries, which may be followed by zeros.

Outside `jit` it has one of a few lengths, so that one executable serves every structure
of about its size. Under `jit`, and on a mesh, it has no padding. On a CPU it may
be NumPy's, since a call through XLA takes longer than small blocks do.
"""

import bisect
import functools
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutensor import _compat, _meshes, _shim
from jax_cutensor.sparse._blocks import programs

# Each length costs a few compilations, so they are far apart where padding is cheap. A
# GPU compiles more slowly than a CPU, and passes over padding more quickly.
_LENGTHS_ON_A_CPU = tuple(1 << bits for bits in (11, 14, 17, 19, 21, 22, 23, 24))
_LENGTHS_ON_A_GPU = tuple(1 << bits for bits in (16, 20, 22, 23, 24))
# From here on, compiling costs less than padding would.
_LONGEST = 1 << 30


def capacity(size: int) -> int:
    """The least of the usual lengths that holds so many entries."""
    if size == 0 or size > _LONGEST:
        return size
    lengths = _LENGTHS_ON_A_CPU if jax.default_backend() == "cpu" else _LENGTHS_ON_A_GPU
    if size <= lengths[-1]:
        return lengths[bisect.bisect_left(lengths, size)]
    step = 1 << ((size - 1).bit_length() - 2)
    return -(-size // step) * step


def length_for(size: int, *arrays: Any) -> int:
    """The length of a buffer of so many entries that is computed from these arrays."""
    return capacity(size) if are_eager(*arrays) else size


def are_eager(*arrays: Any) -> bool:
    """Whether work on these arrays runs at once, and on one device."""
    return (
        all(map(_is_on_one_device, arrays))
        and jax.sharding.get_abstract_mesh().empty
        and not _compat.is_staging()
    )


def are_plain(*arrays: Any) -> bool:
    """The same, and whether JAX neither transforms nor checks it."""
    is_watched = any(map(is_traced, arrays)) or _compat.is_debugging()
    return not is_watched and are_eager(*arrays)


def is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def device_of(*arrays: Any) -> jax.Device:
    """Where eager work on these arrays runs. Those of the host's have no say."""
    placed = [x for x in arrays if isinstance(x, jax.Array)]
    if not placed:
        return _default_device(jax.default_device.value)
    committed = {x.device for x in placed if x.committed}
    if len(committed) > 1:
        raise ValueError(
            f"The operands are committed to different devices, {committed}. Bring "
            "them to one with jax.device_put."
        )
    return committed.pop() if committed else placed[0].device


@functools.cache
def _default_device(setting: Any) -> jax.Device:
    with jax.core.eval_context(), jax.default_device(setting):
        return jax.device_put(0).device


def resized(array: Any, length: int) -> Any:
    """The first so many entries of an array, padded with zeros if it has fewer.

    XLA would compile that for each length, so values that are known go round it.
    """
    if array.shape == (length,):
        return array
    if isinstance(array, np.ndarray):
        return padded(array[:length], length)
    if is_traced(array) or array.weak_type or not _is_on_one_device(array):
        return programs.run(_resized, array, length=length)
    with jax.core.eval_context():
        if device_of(array).platform == "gpu" and array.dtype.kind in "fc" and length:
            return _resized_on_a_gpu(array, length)
        return beside(padded(np.asarray(array).ravel()[:length], length), array)


def padded(entries: np.ndarray, length: int) -> np.ndarray:
    longer = np.zeros(length, entries.dtype)
    longer[: len(entries)] = entries
    return longer


def beside(entries: np.ndarray, *arrays: Any) -> Any:
    """The buffer for a result that the host has computed from these arrays."""
    device = device_of(*arrays)
    if any(getattr(x, "committed", False) for x in arrays):
        return jax.device_put(entries, device)
    if device.platform == "cpu" and device is _default_device(None):
        return entries
    with jax.default_device(device):
        return jax.device_put(entries)


def data_of(buffer: Any, size: int) -> jax.Array:
    """A known buffer's entries, whatever is being traced or configured by now."""
    with jax.core.eval_context(), jax.enable_x64(True), jax.default_device(None):
        return as_jax(resized(buffer, size))


def from_host(entries: np.ndarray) -> Any:
    """The buffer that holds these entries."""
    if not are_eager():
        return as_jax(entries)
    return beside(padded(entries, capacity(len(entries))))


def as_jax(array: Any) -> jax.Array:
    """`jnp.asarray`, which alone would compile a program for each shape from NumPy."""
    if isinstance(array, jax.Array):
        return array
    is_on_host = isinstance(array, np.ndarray) and not _compat.is_staging()
    return jnp.asarray(jax.device_put(array) if is_on_host else array)


def _is_on_one_device(array: Any) -> bool:
    if is_traced(array):
        return bool(jax.typeof(array).sharding.mesh.empty)
    sharding = getattr(array, "sharding", None)
    return sharding is None or _compat.is_for_one_device(sharding)


def _resized(array: jax.Array, length: int) -> jax.Array:
    flat = _meshes.replicated(array).ravel()
    with _meshes.on_their_mesh(flat):
        zero = jnp.zeros_like(flat, shape=())
        return lax.pad(flat, zero, [(0, length - len(flat), 0)])


def _resized_on_a_gpu(array: jax.Array, length: int) -> jax.Array:
    """Copies within the GPU, outside XLA's stream, so it waits on each side."""
    device = device_of(array.block_until_ready())
    with jax.default_device(device):
        if length > array.size:
            with jax.transfer_guard_host_to_device("allow"):  # It sends one zero.
                result = jnp.zeros(length, array.dtype).block_until_ready()
            addresses = result.unsafe_buffer_pointer(), array.unsafe_buffer_pointer()
            _shim.native.copy(device.local_hardware_id, *addresses, array.nbytes)
        else:
            # Only a view can give an array a new length without compiling. It does not
            # keep the memory alive, so it is copied at once.
            shorter = {"shape": (length,), "strides": None}
            interface = array.__cuda_array_interface__ | shorter  # type: ignore[attr-defined]
            view: Any = types.SimpleNamespace(__cuda_array_interface__=interface)
            result = jax.device_put(jnp.asarray(view), may_alias=False)
            result.block_until_ready()
    return jax.device_put(result, device) if array.committed else result
