"""A tiling's kernel, and the custom call that carries its code."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._algorithms.plans import UnavailableError
from jax_cutensor._algorithms.tiled import compiler
from jax_cutensor._algorithms.tiled.launch import Launch, launch_of
from jax_cutensor._algorithms.tiled.product import Product
from jax_cutensor._algorithms.tiled.tiling import Tiling
from jax_cutensor._pair import Pair


@dataclasses.dataclass(frozen=True)
class Plan:
    """A tiling, and the architecture for which NVRTC compiles its kernel."""

    tiling: Tiling
    architecture: str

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
        return f"kernel({', '.join(traits)})"

    def launch(self, pair: Pair) -> Launch:
        return launch_of(Product.of(pair), self.tiling)

    def arithmetic(self, pair: Pair) -> str:
        if pair.width == _dtypes.FLOAT32 and self.tiling.on_tensor_cores:
            return "tf32"
        return _dtypes.common_width(pair.width, _dtypes.FLOAT32).name

    def workspace(self, pair: Pair) -> int:
        return self.launch(pair).workspace_bytes

    def prefetch(self, pair: Pair) -> None:
        compiler.prefetch(self.launch(pair).variant, self.architecture)

    def image(self, pair: Pair) -> bytes:
        """Its compiled code. Until that is had, the plan is not known to be usable."""
        try:
            return compiler.image(self.launch(pair).variant, self.architecture)
        except RuntimeError as error:
            raise UnavailableError(str(error)) from None

    def time(self, pair: Pair, device: int, memory: Any, runs: int) -> float:
        launch, image = self.launch(pair), self.image(pair)
        is_swapped = Product.of(pair).is_swapped
        return _shim.native.time_launch(
            device, image, launch.geometry, launch.grid, is_swapped, memory, runs
        )

    def emit(self, pair: Pair, lhs: jax.Array, rhs: jax.Array, name: str) -> jax.Array:
        launch = self.launch(pair)
        sizes = [*(tensor.bytes for tensor in pair.tensors), launch.workspace_bytes]
        return _shim.call(
            _shim.KERNEL_CALL_TARGET,
            lhs,
            rhs,
            jax.ShapeDtypeStruct(pair.out.shape, pair.out.dtype),
            launch.workspace_bytes,
            name=name,
            sizes=np.array(sizes, np.uint64),
            image=self.image(pair),
            geometry=launch.geometry,
            swap_operands=Product.of(pair).is_swapped,
            **{field: np.uint32(n) for field, n in launch.grid._asdict().items()},
        )
