"""Our own tiled kernels, through a custom call that carries their code."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._kernels import compiler, model, search
from jax_cutensor._kernels.launch import Launch, launch_of
from jax_cutensor._kernels.product import Product
from jax_cutensor._kernels.tiling import Tiling
from jax_cutensor._pair import Pair
from jax_cutensor._routes import RefusedError

_OLDEST_CAPABILITY = 80  # The first with asynchronous copies.
_FLOAT64_TENSOR_CORES = 90
_PRECISIONS = ("default", "high", "highest", "TF32_TF32_F32_X3")
_THREADS = (256,)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Attributes:
    architecture: what NVRTC compiles for.
    """

    route: ClassVar[str] = "kernel"

    tiling: Tiling
    architecture: str

    @classmethod
    def from_fields(cls, tiling: dict[str, Any], architecture: str) -> "Plan":
        """Undoes `dataclasses.asdict` and JSON."""
        fields: Any = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in tiling.items()
        }
        return cls(Tiling(**fields), architecture)

    def __str__(self) -> str:
        tiling = self.tiling
        traits = [
            f"tile {'x'.join(map(str, tiling.tile))}",
            f"{tiling.threads} threads",
            f"{tiling.stages} stages",
            f"{tiling.chunks} chunks",
            *["tensor cores"] * tiling.on_tensor_cores,
            *["staged"] * tiling.is_staged,
        ]
        return f"{self.route}({', '.join(traits)})"

    def launch(self, pair: Pair) -> Launch:
        return launch_of(Product.of(pair), self.tiling)

    def arithmetic(self, pair: Pair) -> str:
        if pair.width == _dtypes.FLOAT32 and self.tiling.on_tensor_cores:
            return "tf32"
        return _dtypes.common_width(pair.width, _dtypes.FLOAT32).name

    def workspace(self, pair: Pair) -> int:
        return self.launch(pair).workspace_bytes

    def image(self, pair: Pair) -> bytes:
        return compiler.image(self.launch(pair).variant, self.architecture)

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        launch = self.launch(pair)
        sizes = [*(tensor.bytes for tensor in pair.tensors), launch.workspace_bytes]
        results = [
            jax.ShapeDtypeStruct(pair.out.shape, pair.out.dtype),
            jax.ShapeDtypeStruct((launch.workspace_bytes,), np.uint8),
        ]
        out, _ = jax.ffi.ffi_call(_shim.KERNEL_CALL_TARGET, results)(
            lhs,
            rhs,
            version=np.int64(_shim.FORMAT_VERSION),
            name=name,
            sizes=np.array(sizes, np.uint64),
            image=self.image(pair),
            geometry=launch.geometry,
            swap_operands=Product.of(pair).is_swapped,
            **{name: np.uint32(n) for name, n in launch.grid._asdict().items()},
        )
        return out


class Candidate(NamedTuple):
    plan: Plan
    cycles: float  # The cost model's estimate.


def candidates(
    pair: Pair, gpu: jax.Device | None, limit: int | None
) -> list[Candidate]:
    """The ways to run the pair, from the one that should be fastest.

    Without a GPU, they are for any that the kernels support.
    """
    if not pair.is_static:
        raise RefusedError("its extents are symbolic")
    if pair.precision not in _PRECISIONS:
        raise RefusedError(f"no kernel has an equivalent of precision={pair.precision}")
    capability, limits = _hardware(gpu, limit)
    architecture = f"{'compute' if gpu is None else 'sm'}_{capability}"

    if pair.width == _dtypes.FLOAT64:
        has_tensor_cores = capability >= _FLOAT64_TENSOR_CORES
    else:  # TF32 holds any 16-bit number exactly.
        has_tensor_cores = pair.width != _dtypes.FLOAT32 or pair.precision in (
            "default",
            "high",
        )
    engines = [
        model.Engine(on_tensor_cores, threads)
        for on_tensor_cores in (False, True)[: 1 + has_tensor_cores]
        for threads in _THREADS
    ]
    found = [
        Candidate(Plan(tiling, architecture), cycles)
        for engine in engines
        for cycles, tiling in search.tilings(Product.of(pair), engine, limits)
    ]
    if not found:
        raise RefusedError(
            "no tiling fits it" + (" within workspace_limit" * (limit is not None))
        )
    return sorted(found, key=lambda candidate: candidate.cycles)


def _hardware(gpu: jax.Device | None, limit: int | None) -> tuple[int, model.Limits]:
    """The compute capability to compile for, and what a launch may use."""
    if gpu is None:  # The least shared memory of any GPU that is supported.
        capability, limits = _OLDEST_CAPABILITY, model.Limits(128, 100 << 10, limit)
    else:
        found = _shim.properties(gpu)
        capability = 10 * found.major + found.minor
        limits = model.Limits(found.processors, found.shared_bytes, limit)
    if capability < _OLDEST_CAPABILITY:
        raise RefusedError("the kernels need a GPU of compute capability 8.0 or later")
    try:
        if not compiler.knows(capability):
            raise RefusedError(f"NVRTC {compiler.version()} is older than this GPU")
    except compiler.MissingNvrtcError as error:
        raise RefusedError(str(error)) from None
    return capability, limits
