"""What the structure of a canonical pair says about its route."""

from jax_cutensor import _dtypes
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._routes import xla
from jax_cutensor._selection import costs

# A call to cuTENSOR costs up to 30 µs more than XLA's kernel, and stops fusion.
_SMALL_MS = 0.02
# The shortest contiguous run that the GPU moves at full speed, if it is aligned.
_LONG_RUN_BYTES = 32
# A tensor whose share of the pair's bytes is below this stays in the GPU's caches.
_MINOR_SHARE = 1 / 16
_SHORTEST_TILE = 16


def is_small(pair: Pair) -> bool:
    """Whether neither cuTENSOR nor a measurement could repay its cost."""
    return costs.floor_ms(pair) < _SMALL_MS


def rules_out_xla(pair: Pair, workspace_limit: int | None) -> str | None:
    """Why XLA must not run the pair, whatever its speed."""
    if xla.may_not_compile(pair) and (
        xla.copied_bytes(pair) or not pair.is_matrix_product
    ):
        return "XLA may not finish compiling so many modes"
    if pair.is_matrix_product and xla.is_too_long_for_a_dot(pair):
        return "a side of the product is too long for XLA's dot"
    if workspace_limit is not None and xla.copied_bytes(pair) > workspace_limit:
        return "XLA's copies would exceed workspace_limit"
    return None


def fuses_in_xla(pair: Pair) -> str | None:
    """Why the pair is best fused with its neighbours, as only XLA can."""
    if is_small(pair):
        return "it is small"
    if not pair.summed_modes:
        return "nothing is summed"
    if not pair.is_matrix_product:
        return "it is a matrix-vector product"
    return None


def rules_out_cutensor(pair: Pair) -> str | None:
    """Why no plan of cuTENSOR's will beat XLA on a large matrix product."""
    batch = pair.batch_modes
    is_in_order = all(
        tensor.modes.startswith(batch) and len(tensor.modes) == len(batch) + 2
        for tensor in pair.tensors
    )
    if is_in_order and not pair.is_mixed and not _starves_cublas(pair):
        return "it is a plain matrix product"
    if any(tensor.modes[-1] in batch for tensor in _major_tensors(pair)):
        return "a batch mode is innermost"
    return None


def favours_cutensor(pair: Pair) -> str | None:
    """Why cuTENSOR's default plan can be trusted, with no measurement, to beat XLA.

    That plan can be twenty times slower than the best, so this errs towards XLA.
    """
    if _starves_cublas(pair) and streams(pair):
        return "cuTENSOR streams a product too narrow for cuBLAS"
    copying_ms = costs.memory_ms(2 * xla.copied_bytes(pair))
    if copying_ms < max(costs.arithmetic_ms(pair), costs.floor_ms(pair) / 2):
        return None
    if streams(pair):
        return "cuTENSOR streams a tensor that XLA would copy"
    # In 64 bits, cuTENSOR's slower arithmetic leaves time for scattered access.
    if pair.width == _dtypes.FLOAT64 and all(
        _run_bytes(tensor) >= 4 * _LONG_RUN_BYTES for tensor in _major_tensors(pair)
    ):
        return "XLA would spend more time copying than multiplying"
    return None


def streams(pair: Pair) -> bool:
    """Whether a small operand is applied to a large one whose order is kept."""
    small, large = sorted((pair.lhs, pair.rhs), key=lambda tensor: tensor.bytes)
    if small in _major_tensors(pair):
        return False
    kept = [mode for mode in large.modes if mode in pair.out.modes]
    if kept != [mode for mode in pair.out.modes if mode in large.modes]:
        return False

    def stride(tensor: Tensor) -> int:
        return pair.size(tensor.modes.partition(kept[-1])[2])

    # The innermost of those modes must be one long run, both to read and to write.
    run = pair.extents[kept[-1]] * large.dtype.itemsize
    is_long = run % _LONG_RUN_BYTES == 0 or run >= 4 * _LONG_RUN_BYTES
    return is_long and stride(large) == stride(pair.out)


def _starves_cublas(pair: Pair) -> bool:
    """Whether two sides are far shorter than a tile, as for a gate on the first qubit.

    XLA has narrow kernels of its own, but only for real types.
    """
    sides = sorted(map(pair.size, (*pair.free_modes, pair.summed_modes)))
    return _dtypes.is_complex(pair.product_dtype) and sides[1] < _SHORTEST_TILE


def _major_tensors(pair: Pair) -> list[Tensor]:
    return [t for t in pair.tensors if t.bytes >= _MINOR_SHARE * pair.bytes]


def _run_bytes(tensor: Tensor) -> int:
    return tensor.shape[-1] * tensor.dtype.itemsize
