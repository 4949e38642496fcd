"""A pair of tensors to benchmark: its operands, its cost, and a check of its result."""

import dataclasses
import functools
import json
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FOLDER = Path(__file__).with_name("cases")

# Operands repeat a pool of random numbers, so that the host knows any entry of a huge
# tensor without holding it. The period is a prime, so no stride falls in step with it.
_PERIOD = 4_194_301
_MOST_SAMPLES = 64
_MOST_SAMPLED_TERMS = 1 << 21


@functools.cache
def _pool(dtype: str, side: int) -> Any:
    random = np.random.default_rng(side)
    values: Any = random.standard_normal(_PERIOD)
    if jnp.dtype(dtype).kind == "c":
        values = values + 1j * random.standard_normal(_PERIOD)
    return values.astype(jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnums=1)
def _fill(
    pools: list[jax.Array], shapes: tuple[tuple[int, ...], ...]
) -> list[jax.Array]:
    flat = [jnp.resize(p, (math.prod(s),)) for p, s in zip(pools, shapes, strict=True)]
    flat = jax.lax.optimization_barrier(flat)  # Keeps high ranks out of the fusion.
    return [x.reshape(shape) for x, shape in zip(flat, shapes, strict=True)]


@jax.jit
def _inspect(result: jax.Array, peer: jax.Array, at: jax.Array) -> Any:
    dtype = jnp.promote_types(result.dtype, jnp.float32)
    result, peer = result.ravel().astype(dtype), peer.ravel().astype(dtype)
    # The 2-norm alone would pass a wrong tile among millions of right entries.
    errors = [
        jnp.linalg.norm(result - peer, order) / jnp.linalg.norm(peer, order)
        for order in (2, jnp.inf)
    ]
    return result[at], errors


@dataclasses.dataclass(frozen=True)
class Case:
    """`subscripts` has an output, and no ellipsis, diagonal or broadcasting."""

    suite: str
    name: str
    subscripts: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    title: str = ""

    def __post_init__(self) -> None:
        *inputs, _ = terms = self.terms
        ranks = [len(shape) for shape in self.shapes]
        if len(terms) != 3 or [len(set(term)) for term in inputs] != ranks:
            raise ValueError(
                f"{self.name}: expected subscripts like 'ij,jk->ik' that label each "
                f"axis once, but got {self.subscripts!r} for {self.shapes}"
            )

    @property
    def terms(self) -> list[str]:
        return self.subscripts.replace("->", ",").split(",")

    @property
    def extents(self) -> dict[str, int]:
        lhs, rhs, _ = self.terms
        return dict(zip(lhs + rhs, self.shapes[0] + self.shapes[1], strict=True))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(jnp.promote_types(*self.dtypes))

    @property
    def flops(self) -> int:
        complex_operands = sum(jnp.dtype(dtype).kind == "c" for dtype in self.dtypes)
        return (2 << complex_operands) * self._size("".join(self.extents))

    @property
    def bytes(self) -> int:
        dtypes = zip(self.terms, (*self.dtypes, self.dtype.name), strict=True)
        return sum(
            self._size(term) * jnp.dtype(dtype).itemsize for term, dtype in dtypes
        )

    @property
    def may_hang_xla(self) -> bool:
        return self.dtype.kind != "c" and max(map(len, self.shapes)) >= 10

    def operands(self) -> list[jax.Array]:
        pools = [_pool(dtype, side) for side, dtype in enumerate(self.dtypes)]
        filled: list[jax.Array] = _fill(pools, self.shapes)
        return filled

    def tolerance(self, precision: str) -> float:
        real = jnp.finfo(self.dtype)
        if real.bits == 16:
            return 2 * float(real.eps)
        if real.bits == 32 and precision != "highest":
            return 3e-3  # TF32 keeps ten bits.
        return float(real.eps) * (10 + math.sqrt(self._size(self._summed)))

    def errors(self, result: jax.Array, peer: jax.Array) -> tuple[float, float]:
        """The relative error on NumPy's sample, and the worst of that and `peer`'s."""
        at, expected = self._sample
        sampled, overall = jax.device_get(_inspect(result, peer, at))
        from_numpy = np.linalg.norm(sampled - expected) / np.linalg.norm(expected)
        return float(from_numpy), float(np.max([*overall, from_numpy]))

    @property
    def _summed(self) -> str:
        return "".join(mode for mode in self.extents if mode not in self.terms[2])

    def _size(self, modes: str) -> int:
        return math.prod(self.extents[mode] for mode in modes)

    @functools.cached_property
    def _sample(self) -> tuple[Any, Any]:
        """Some flat positions in the result, and their values in extended precision."""
        out, extents = self.terms[2], self.extents
        count = np.clip(
            _MOST_SAMPLED_TERMS // self._size(self._summed), 2, _MOST_SAMPLES
        )
        at = np.random.default_rng(0).integers(self._size(out), size=count)
        at[-1] = self._size(out) - 1
        products: Any = 1
        for side, term in enumerate(self.terms[:2]):
            strides = {mode: self._size(term[i + 1 :]) for i, mode in enumerate(term)}
            offsets = np.zeros_like(at)
            for i, mode in enumerate(out):
                index = at // self._size(out[i + 1 :]) % extents[mode]
                offsets += index * strides.get(mode, 0)
            for mode in self._summed:
                steps = np.arange(extents[mode]) * strides.get(mode, 0)
                offsets = np.add.outer(steps, offsets)
            values = _pool(self.dtypes[side], side)[offsets % _PERIOD]
            products = products * values.astype(
                np.clongdouble if values.dtype.kind == "c" else np.longdouble
            )
        return at, products.reshape(-1, count).sum(axis=0)


def load(path: Path) -> list[Case]:
    return parse(path.stem, json.loads(path.read_text()))


def parse(suite: str, entries: list[dict[str, Any]]) -> list[Case]:
    return [
        Case(
            suite=suite,
            name=entry["name"],
            subscripts=entry["subscripts"],
            shapes=tuple(map(tuple, entry["shapes"])),
            dtypes=tuple(entry["dtypes"]),
            title=entry.get("title", ""),
        )
        for entry in entries
    ]
