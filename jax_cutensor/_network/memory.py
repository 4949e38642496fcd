"""Tells the user, while tracing, when a schedule will not fit in memory."""

import math
import warnings

import jax

from jax_cutensor import _meshes
from jax_cutensor._network import slicing
from jax_cutensor._network.schedule import Schedule
from jax_cutensor._network.search import MOST_ELEMENTS
from jax_cutensor._units import in_bytes

_ADVICE = "Give a better order with optimize=, or set max_intermediate_bytes."


def check(planned: Schedule, itemsize: int) -> None:
    """Raises if no memory could hold a tensor, and warns if the device's cannot."""
    network = planned.network
    if not network.is_static:
        return
    extents = dict(network.extents)
    _require_addressable("The result", network.output, extents, "Check its labels.")
    sizes = {}
    for number, modes in planned.intermediates.items():
        sizes[number] = _require_addressable(
            "An intermediate", modes, planned.widths, _ADVICE
        )
    # A step holds its operands and its result at once, however XLA orders the steps.
    needed = itemsize * max(
        (
            sum(sizes.get(tensor, 0) for tensor in (step.lhs, step.rhs, number))
            for number, step in planned.numbered_steps.items()
        ),
        default=0,
    )
    if needed <= itemsize * slicing.size(network.output, extents):
        return  # No path is to blame if the result is larger still.
    name, available = _available_memory()
    if needed > available:
        warnings.warn(
            f"This contraction of {len(network.inputs)} operands may run out of "
            f"memory. Its intermediates take {in_bytes(needed)} at once, the largest "
            f"{in_bytes(itemsize * max(sizes.values()))}, and the default device "
            f"({name}) has {in_bytes(available)}. {_ADVICE}",
            RuntimeWarning,
            stacklevel=1,
        )


def _require_addressable(
    name: str, modes: str, widths: slicing.Widths, advice: str
) -> int:
    if (size := slicing.size(modes, widths)) > MOST_ELEMENTS:
        raise ValueError(
            f"{name} would have {len(modes)} axes and 2^{math.log2(size):.1f} "
            f"elements, but the limit is 2^{math.log2(MOST_ELEMENTS):.0f}. {advice}"
        )
    return size


def _available_memory() -> tuple[str, int]:
    """The default device's name, and the memory of all devices that share its work."""
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    if device.platform == "cpu":
        import psutil  # A program that runs on a GPU never needs it.

        return device.device_kind, psutil.virtual_memory().total
    sharing = _meshes.dividing_axes(jax.sharding.get_abstract_mesh()).values()
    # Some allocators state no limit.
    limit = (device.memory_stats() or {}).get("bytes_limit") or MOST_ELEMENTS
    return device.device_kind, int(limit * math.prod(sharing))
