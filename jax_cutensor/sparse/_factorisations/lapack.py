"""Factorises sectors on a CPU by calling LAPACK, with nothing to compile or to pad.

It serves values that are known, and need no derivative. The gauge is that of
`_factorise/gauge.py`.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jax_cutensor import _dtypes
from jax_cutensor._factorise import gauge
from jax_cutensor._factorise.matrices import over_values
from jax_cutensor._factorise.numerics import resolution
from jax_cutensor.sparse._blocks import buffers
from jax_cutensor.sparse._factorisations.batches import Layout, Results, Sector, Task
from jax_cutensor.sparse._symmetries.fusion import Spot


@dataclasses.dataclass(frozen=True)
class Lapack:
    task: Task
    sectors: tuple[Sector, ...]

    @functools.cached_property
    def layout(self) -> Layout:
        """Row-major matrices with no padding, and each left factor before its right."""
        matrices, values, left, right = [], [], [], []
        start = value = factor = 0
        for _, charge, height, width, _ in self.sectors:
            size = min(height, width)
            matrices.append(Spot(charge, start, width, 1))
            values.append(value)
            left.append(Spot(charge, factor, size, 1))
            right.append(Spot(charge, factor + height * size, width, 1))
            start, value = start + height * width, value + size
            factor += (height + width) * size
        length = buffers.capacity(start)
        return Layout(length, tuple(matrices), tuple(values), tuple(left), tuple(right))

    def solve(self, matrices: jax.Array, kept: Any) -> Results:
        entries, found = np.asarray(matrices), []
        for sector, spot in zip(self.sectors, self.layout.matrices, strict=True):
            matrix = entries[spot.start :][: sector.height * sector.width]
            found.append(_factorised(matrix.reshape(sector.height, -1), self.task))
        values = np.concatenate([x[0] for x in found])
        if self.task.function:
            images = np.split(_images(values, self.task), self.layout.values[1:])
            pairs = zip(found, images, strict=True)
            found = [(w, (v * image) @ vh, vh) for (w, v, vh), image in pairs]
        factors = np.concatenate([y.ravel() for x in found for y in x[1:]])
        return _as_buffers(values, factors, matrices)

    def trimmed(self, results: Results, kept: Any, extents: Any) -> Results:
        if self.task.routine != "eigh":
            return results
        values, factors = map(np.array, results)
        for sector, start, spot in zip(
            self.sectors, self.layout.values, self.layout.left, strict=True
        ):
            own = values[start:][: kept[sector.number]]
            vectors = factors[spot.start :][: sector.size**2].reshape(sector.size, -1)
            # Sorting by value would let rounding reorder the vectors of a multiplet.
            order = np.r_[np.flatnonzero(own < 0), np.flatnonzero(~(own < 0))[::-1]]
            own[:], vectors[:, : len(own)] = own[order], vectors[:, order]
        return _as_buffers(values, factors, results.factors)


def _as_buffers(values: np.ndarray, factors: np.ndarray, like: Any) -> Results:
    arrays = (buffers.padded(x, buffers.capacity(len(x))) for x in (values, factors))
    return Results(*(buffers.beside(x, like) for x in arrays))


def is_served(task: Task) -> bool:
    """A function that has captured a tracer needs its derivative."""
    return not task.function or buffers.are_plain(
        *over_values(task.function, 1, task.dtype)[1]
    )


def _images(values: np.ndarray, task: Task) -> np.ndarray:
    """The function of each value. The padding repeats those, to be in its domain."""
    assert task.function
    filled = np.resize(values, buffers.capacity(len(values)))
    function, captured = over_values(task.function, len(filled), task.dtype)
    return np.asarray(function(jax.device_put(filled), *captured))[: len(values)]


def _factorised(matrix: np.ndarray, task: Task) -> tuple[np.ndarray, ...]:
    """The values, and the two factors."""
    size = min(matrix.shape)
    if not np.isfinite(matrix).all():
        spoilt = np.full_like(matrix, np.nan)
        return spoilt.real[0, :size], spoilt[:, :size], spoilt[:size]
    if task.routine == "qr":
        q, r = np.linalg.qr(matrix)
        signs = np.where(r.diagonal().real < 0, -1, 1).astype(matrix.dtype)
        return r.diagonal().real, q * signs, signs[:, None] * r
    if task.routine != "svd":
        values, left = np.linalg.eigh(matrix / 2 + matrix.conj().T / 2)
        # Of two opposite values the positive one leads, whatever the rounding.
        sizes = abs(values)
        merits = sizes + resolution(values, sizes.max()) * (values > 0)
        order = np.lexsort((-sizes, -merits))
        values, left = values[order], left[:, order]
        right = left.conj().T.copy()
    else:
        left, values, right = _svd(matrix)

    if task.function:
        return values, left, right
    _fix_multiplets(values, left, right)
    sizes = abs(left)
    rows = (sizes >= gauge.NEARLY_LARGEST * sizes.max(axis=0)).argmax(axis=0)
    phases = np.sign(left[rows, np.arange(size)])
    p, q = (_power(values, x) for x in task.powers or (0, 0))
    return values, left * (p * phases.conj()), (q * phases)[:, None] * right


def _svd(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        return np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:  # The QR iteration converges where that may not.
        import scipy.linalg

        return scipy.linalg.svd(matrix, False, lapack_driver="gesvd")  # type: ignore[no-any-return]


def _fix_multiplets(values: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    limits = resolution(values, abs(values[0]))
    is_close = abs(values[:-1] - values[1:]) <= limits[:-1]
    if not is_close.any():
        return
    heights = np.sqrt(np.arange(len(left)) + np.pi).astype(
        _dtypes.real_part(left.dtype)
    )
    for members in np.split(np.arange(len(values)), np.flatnonzero(~is_close) + 1):
        first, last = members[[0, -1]]
        is_loose = (
            abs(values[first] - values[last]) > limits[first]
            or abs(values[last]) <= limits[last]
        )
        if 1 < len(members) <= gauge.LARGEST_MULTIPLET and not is_loose:
            vectors = left[:, members]
            rotation = np.linalg.eigh(vectors.conj().T * heights @ vectors)[1]
            left[:, members] = vectors @ rotation
            right[members] = rotation.conj().T @ right[members]


def _power(values: np.ndarray, exponent: float) -> Any:
    if exponent in (0, 1):
        return values if exponent else 1
    with np.errstate(over="ignore"):
        return np.power(values, exponent, where=values != 0, out=np.zeros_like(values))
