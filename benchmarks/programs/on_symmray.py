"""As much of `sparse` as `examples/fermions.py` calls, on symmray's flat arrays in JAX.

Those are symmray's fastest for Z_2, and the only ones that it can compile quickly.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import symmray

from jax_cutensor.sparse import BlockSparse, Leg


@jax.tree_util.register_pytree_node_class
class Tensor:
    """An even tensor. Its blocks are put in order only when JAX asks for them."""

    def __init__(self, array: Any = None, data: Any = None, legs: Any = None) -> None:
        self._array, self._data = array, data
        self.legs = legs or tuple(
            Leg([0, 1], [x.charge_size] * 2, -1 if x.dual else 1, 2)
            for x in array.indices
        )

    @classmethod
    def of(cls, tensor: BlockSparse) -> "Tensor":
        legs = tuple(Leg([0, 1], x.extents, x.sign, 2) for x in tensor.legs or ())
        return cls(data=tensor.data, legs=legs)

    @property
    def array(self) -> Any:
        if self._array is not None:
            return self._array
        every = itertools.product((0, 1), repeat=len(self.legs))
        sectors = jnp.asarray([x for x in every if sum(x) % 2 == 0])
        blocks = self._data.reshape(-1, *(leg.extents[0] for leg in self.legs))
        duals = [leg.sign == -1 for leg in self.legs]
        return symmray.Z2FermionicArrayFlat(sectors, blocks, duals, dummy_modes=())

    @property
    def data(self) -> Any:
        if self._array is None:
            return self._data
        # An outer product lacks some of the allowed blocks, so they are not just
        # sorted.
        array, bits = self._array.phase_sync(), len(self.legs) - 1
        places = (array.sectors[:, :-1] << np.arange(bits)[::-1][None]).sum(1)
        blocks = jnp.zeros((2**bits, *array.blocks.shape[1:]), array.blocks.dtype)
        return blocks.at[places].set(array.blocks, unique_indices=True).ravel()

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [self.data], self.legs

    @classmethod
    def tree_unflatten(cls, legs: Any, leaves: list[Any]) -> "Tensor":
        return cls(data=leaves[0], legs=legs)

    def conj(self) -> "Tensor":
        return Tensor(self.array.conj())

    def norm(self) -> Any:
        return jnp.linalg.norm(self.array.blocks.ravel())

    def __truediv__(self, scalar: Any) -> "Tensor":
        return Tensor(self.array / scalar)


def contract(subscripts: str, *tensors: Tensor) -> Any:
    """From left to right, which is the best order for the example's contractions."""
    spare = "PQ"[: len(tensors[min(1, len(tensors) - 1)].legs) - 2]
    inputs, output = subscripts.replace("...", spare).split("->")
    operands = []
    for labels, tensor in zip(inputs.split(","), tensors, strict=True):
        kept = "".join(x for x in labels if labels.count(x) == 1)
        array = tensor.array
        operands.append(
            (kept, array if kept == labels else array.einsum(f"{labels}->{kept}"))
        )

    def product(one: Any, other: Any) -> Any:
        free = "".join(x for x in one[0] + other[0] if (x in one[0]) != (x in other[0]))
        return free, symmray.einsum(f"{one[0]},{other[0]}->{free}", one[1], other[1])

    labels, result = functools.reduce(product, operands)
    return (
        Tensor(result.transpose(tuple(map(labels.index, output)))) if output else result
    )


def fuse(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return Tensor(tensor.array.fuse(axes))


def svd(
    _: str, matrix: Tensor, rank: Any = None, cutoff: float = 0.0, absorb: Any = None
) -> tuple[Tensor, None, Tensor]:
    bond = sum(rank.extents) if rank else -1
    u, s, vh = matrix.array.svd_truncated(max_bond=bond, cutoff=0.0, absorb=None)
    if absorb:
        is_kept = s.blocks >= cutoff * s.blocks.max()
        weights = jnp.where(is_kept, jnp.where(is_kept, s.blocks, 1) ** absorb[0], 0)
        s = s.copy_with(blocks=weights)
        u, vh = u.multiply_diagonal(s, 1), vh.multiply_diagonal(s, 0)
    return Tensor(u), None, Tensor(vh)
