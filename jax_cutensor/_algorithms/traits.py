"""What the shape of a canonical pair says about the algorithms that suit it."""

from jax_cutensor import _cost
from jax_cutensor._algorithms.target import Target
from jax_cutensor._pair import Pair

_LONGEST_TILE = 128  # The side of cuBLAS's larger tiles.

PLAIN = "it is a plain matrix product"


def why_it_fuses(pair: Pair, target: Target) -> str | None:
    """Why the pair is best fused with its neighbours, as only XLA can."""
    if not pair.is_static:
        return "its shapes are symbolic"
    if target.is_small(pair):
        return "it is small"
    if not pair.summed_modes:
        return "nothing is summed"
    if not pair.is_matrix_product:
        return "it is a matrix-vector product"
    return None


def why_no_kernel(pair: Pair, target: Target) -> str | None:
    """Why XLA should do at least as well as our kernels, or `None`."""
    # XLA runs most of these at the floor, and only a measurement finds the others.
    if _is_scattered_sum(pair) and target.can_measure(pair):
        return None
    if is_plain(pair) and not _is_narrow(pair):
        return why_it_fuses(pair, target) or PLAIN
    return why_it_fuses(pair, target)


def why_no_library(pair: Pair, target: Target) -> str | None:
    """Why we should not call NVIDIA's libraries on the pair ourselves, or `None`."""
    if objection := why_it_fuses(pair, target):
        return objection
    # Their plans are good only once they are measured, and are slow to start.
    return "it is too quick to repay tuning" if target.is_modest(pair) else None


def _is_scattered_sum(pair: Pair) -> bool:
    """Whether the pair is a matrix-vector product that needs a transpose first."""
    if pair.is_matrix_product or not pair.summed_modes:
        return False
    small, large = sorted((pair.lhs, pair.rhs), key=lambda tensor: tensor.size)
    shared = "".join(mode for mode in large.modes if mode in small.modes)
    summed = "".join(mode for mode in shared if mode not in pair.out.modes)
    in_small = "".join(mode for mode in small.modes if mode in shared)
    return shared != in_small or summed not in large.modes


def _is_narrow(pair: Pair) -> bool:
    """Whether cuBLAS gets a small tensor, and a side shorter than its larger tiles.

    XLA tunes kernels of its own for such shapes, but only in real types under 64 bits.
    """
    return (
        pair.product_dtype.itemsize >= 8
        and len(pair.major_tensors) < 3
        and min(pair.sides) < _LONGEST_TILE
    )


def is_plain(pair: Pair) -> bool:
    """Whether cuBLAS runs the pair well as a matrix product, with no copy or cast."""
    batch = pair.batch_modes
    return (
        not pair.is_mixed
        and all(
            tensor.modes.startswith(batch) and len(tensor.modes) == len(batch) + 2
            for tensor in pair.tensors
        )
        and not _cost.starves_cublas(pair)
    )
