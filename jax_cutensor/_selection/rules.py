"""What the structure of a canonical pair says about its route."""

from jax_cutensor import _dtypes
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._routes import xla
from jax_cutensor._selection import costs
from jax_cutensor._selection.decision import Contest, Decision

# A call to cuTENSOR costs up to 30 µs more than XLA's kernel, and stops fusion.
_SMALL_MS = 0.02
# The shortest contiguous run that the GPU moves at full speed, if it is aligned.
_LONG_RUN_BYTES = 32
# A tensor whose share of the pair's bytes is below this stays in the GPU's caches.
_MINOR_SHARE = 1 / 16
_SHORTEST_TILE, _LONGEST_TILE = 16, 128  # Sides of the tiles of cuBLAS.


def is_small(pair: Pair) -> bool:
    """Whether neither a custom call nor a measurement could repay its cost."""
    return costs.floor_ms(pair) < _SMALL_MS


def screen(pair: Pair, options: Options) -> Decision | Contest:
    """The routes that have a chance. Often XLA alone does, which settles it."""
    if options.route != "auto":
        is_kernel = options.route == "kernel"
        return Contest(is_kernel, not is_kernel, f"route={options.route!r}")
    if not pair.is_static:
        return Decision(xla.Plan(fuse=True), "its extents are symbolic")

    suits_kernels = not is_small(pair) and _is_memory_bound(pair)
    if reason := _rules_out_xla(pair, options.workspace_limit):
        return Contest(suits_kernels, cutensor=True, without_xla=reason)
    if reason := _fuses_in_xla(pair):
        return Decision(xla.Plan(fuse=True), reason)
    if _is_plain(pair) and not _starves_cublas(pair):
        if suits_kernels and _is_narrow(pair):
            return Contest(kernel=True, cutensor=False)
        return Decision(xla.Plan(), "it is a plain matrix product")
    if _has_batch_innermost(pair):  # No plan of cuTENSOR's beats XLA then.
        if suits_kernels:
            return Contest(kernel=True, cutensor=False)
        return Decision(xla.Plan(), "a batch mode is innermost")
    return Contest(suits_kernels, cutensor=True)


def _rules_out_xla(pair: Pair, workspace_limit: int | None) -> str | None:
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


def _fuses_in_xla(pair: Pair) -> str | None:
    """Why the pair is best fused with its neighbours, as only XLA can."""
    if is_small(pair):
        return "it is small"
    if not pair.summed_modes:
        return "nothing is summed"
    if not pair.is_matrix_product:
        return "it is a matrix-vector product"
    return None


def favours_kernel(pair: Pair, nominal_ms: float) -> str | None:
    """Why a kernel that should take this long can be trusted, with no measurement.

    The estimate can be a third too low, but XLA is seldom that near its own bound.
    """
    if nominal_ms < costs.xla_floor_ms(pair):
        return "a kernel should take less than XLA's copies would allow"
    if _starves_cublas(pair) and is_near_the_floor(pair, nominal_ms):
        return "a kernel streams a product too narrow for cuBLAS"
    if _has_batch_innermost(pair) and is_near_the_floor(pair, nominal_ms):
        return "a kernel needs no copies to move a batch mode outwards"
    return None


def is_near_the_floor(pair: Pair, nominal_ms: float) -> bool:
    """Whether a kernel's estimate is as good as cuTENSOR's default plan ever gets."""
    return nominal_ms < 2 * costs.floor_ms(pair)


def favours_cutensor(pair: Pair) -> str | None:
    """Why cuTENSOR's default plan can be trusted, with no measurement, to beat XLA.

    That plan can be twenty times slower than the best, so this errs towards XLA.
    """
    if _starves_cublas(pair) and _streams(pair):
        return "cuTENSOR streams a product too narrow for cuBLAS"
    copying_ms = costs.memory_ms(2 * xla.copied_bytes(pair))
    if copying_ms < max(costs.arithmetic_ms(pair), costs.floor_ms(pair) / 2):
        return None
    if _streams(pair):
        return "cuTENSOR streams a tensor that XLA would copy"
    # In 64 bits, cuTENSOR's slower arithmetic leaves time for scattered access.
    if pair.width == _dtypes.FLOAT64 and all(
        _run_bytes(tensor) >= 4 * _LONG_RUN_BYTES for tensor in _major_tensors(pair)
    ):
        return "XLA would spend more time copying than multiplying"
    return None


def _streams(pair: Pair) -> bool:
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


def _is_memory_bound(pair: Pair) -> bool:
    """Roughly so. Where arithmetic is the limit, NVIDIA's own kernels do better."""
    return costs.arithmetic_ms(pair) < 2 * costs.memory_ms(pair.bytes)


def _has_batch_innermost(pair: Pair) -> bool:
    return any(tensor.modes[-1] in pair.batch_modes for tensor in _major_tensors(pair))


def _is_plain(pair: Pair) -> bool:
    """Whether it is a matrix product that needs no transposition and no cast."""
    batch = pair.batch_modes
    return not pair.is_mixed and all(
        tensor.modes.startswith(batch) and len(tensor.modes) == len(batch) + 2
        for tensor in pair.tensors
    )


def _is_narrow(pair: Pair) -> bool:
    """Whether cuBLAS gets a small tensor, and a side shorter than its larger tiles.

    XLA tunes kernels of its own for such shapes, but only in real types under 64 bits.
    """
    is_left_to_cublas = pair.product_dtype.itemsize >= 8
    shortest = min(map(pair.size, (*pair.free_modes, pair.summed_modes)))
    has_small_tensor = len(_major_tensors(pair)) < 3
    return is_left_to_cublas and has_small_tensor and shortest < _LONGEST_TILE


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
