"""What the structure of a canonical pair says about its route."""

from jax_cutensor._pair import Pair
from jax_cutensor._routes import xla

# Below both of these, a pair takes about as long as a kernel launch.
_SMALL_BYTES = 4 << 20
_SMALL_FLOPS = 1 << 27


def reason_for_xla(pair: Pair) -> str | None:
    """Why XLA should run the pair, or `None` if cuTENSOR should."""
    if not pair.is_static:
        return "its extents are symbolic"
    if pair.bytes < _SMALL_BYTES and pair.flops < _SMALL_FLOPS:
        return "it is small, and XLA can fuse it"
    if pair.summed_modes and xla.is_too_long_for_a_dot(pair):
        return None
    if not pair.summed_modes:
        return "nothing is summed, and XLA can fuse it"
    if not all(pair.free_modes):
        return "it is a matrix-vector product"
    if _is_matrix_product(pair):
        return "it is a plain matrix product"
    if any(tensor.modes[-1] in pair.batch_modes for tensor in pair.tensors):
        return "a batch mode is innermost"
    return None


def _is_matrix_product(pair: Pair) -> bool:
    """Whether a BLAS can run the pair where it lies, with no cast."""
    batch = pair.batch_modes
    return pair.lhs.is_complex == pair.rhs.is_complex and all(
        tensor.modes.startswith(batch) and len(tensor.modes) == len(batch) + 2
        for tensor in pair.tensors
    )
