"""Estimates the time of the factorisations and solves that JAX leaves to cuSOLVER.

They take a matrix's columns in turn, so up to a few thousand columns their time is
mostly that of launches. The figures for the SVD, eigh and QR were fitted to times on an
H100 and an H200. The others follow from the algorithms' counts of operations.

Which batches take one call, and which a loop, is as in jaxlib's
`gpu/solver_kernels_ffi.cc`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_cutensor import _dtypes
from jax_cutensor._algorithms.solvers.problem import Factorisation
from jax_cutensor._cost import LAUNCH_MS
from jax_cutensor._hardware import Hardware

_SHARE_OF_PEAK = 0.5
# A batched eigh reaches this share of the float32 rate. Jacobi's method, which takes a
# batch up to the side below, reaches the next divided by the bytes of a real number.
_BATCHED_SHARE_OF_PEAK, _JACOBI_SHARE_OF_PEAK = 0.025, 0.029
LARGEST_BATCHED_JACOBI, _LARGEST_BATCHED_Q = 32, 128
# Beside one matrix, Jacobi's method has this latency for each byte of a real number.
_JACOBI_LATENCY = 0.036
# Beside one matrix, a batched eigh has this latency up to this side, and the next
# beyond.
_QUICK_EIGH_LATENCY, _LARGEST_QUICK_EIGH, _SLOW_EIGH_LATENCY = 0.55, 128, 4
# A batched SVD takes this long for each matrix, for each byte of one of its rows.
_SVD_BYTE_MS = 1.5e-5
# One reflection of a QR takes this long for each byte of its column.
_COLUMN_BYTE_MS = 6e-8
# JAX triangularises a batch in one call if a side is at most so many times its size.
_SIDE_PER_MATRIX = 128
# An SVD with fewer columns than this needs fewer sweeps.
_COLUMNS_FOR_ALL_SWEEPS = 256

# A batched QR gives each matrix one block of threads, and an SM runs this many.
_BLOCKS_PER_PROCESSOR = 4
# The time in which such a block applies a reflection to one real entry.
_TRIANGLE_ENTRY_MS, _Q_ENTRY_MS = 7e-6, 2e-6


class Solver(NamedTuple):
    """What a solver costs for each column of a matrix, along its shorter side.

    Attributes:
      launches: its latency, in launches of a kernel.
      passes: how often it moves the whole matrix.
      flops: its operations for each real entry.
      call_ms: what a call takes whatever its size.
    """

    name: str
    launches: float
    passes: float
    flops: float
    call_ms: float = LAUNCH_MS


class _Batch(NamedTuple):
    """The matrices that a solver passes over."""

    matrices: int
    rows: int
    columns: int
    dtype: _dtypes.DType

    @property
    def entries(self) -> int:
        return self.matrices * self.rows * self.columns


_HALF_A_QR = Solver("QR", 1.05, 0.015, 1.35, 0.03)
_EIG = Solver("eig", 300, 20, 25)

# By the names of their primitives.
SOLVERS = {
    "svd": Solver("SVD", 68, 6, 22, 0.15),
    "eigh": Solver("eigh", 5.6, 0.33, 5, 0.1),
    **dict.fromkeys(
        ("qr", "geqrf", "geqp3", "householder_product", "ormqr"), _HALF_A_QR
    ),
    **dict.fromkeys(("eig", "schur"), _EIG),
    "hessenberg": Solver("Hessenberg", 3, 0.7, 3.3),
    "tridiagonal": Solver("tridiagonalisation", 3, 0.33, 1.3),
    "lu": Solver("LU", 1.5, 0.01, 0.67),
    "cholesky": Solver("Cholesky", 0.3, 0.01, 0.33),
    "triangular_solve": Solver("triangular solves", 0.1, 0.01, 1),
}


def of_primitive(name: str, operands: Sequence[Any], hardware: Hardware) -> float:
    """The time of one of `SOLVERS`, given the types of its operands."""
    # A solve passes over its right-hand sides, and the others over their one matrix.
    swept = operands[name == "triangular_solve"]
    *leading, rows, columns = swept.shape
    batch = _Batch(math.prod(leading), rows, columns, swept.dtype)
    return _whole_ms(name, batch, min(operands[0].shape[-2:]), hardware)


def of_factorisation(problem: Factorisation, hardware: Hardware) -> float:
    batch = _Batch(problem.count, problem.rows, problem.columns, problem.dtype)
    return _whole_ms(problem.routine, batch, problem.bond, hardware)


def _whole_ms(name: str, batch: _Batch, steps: int, hardware: Hardware) -> float:
    if name != "qr":
        return _ms(name, batch, steps, hardware)
    return _ms("geqrf", batch, steps, hardware) + _ms(
        "householder_product", batch._replace(columns=steps), steps, hardware
    )


def _ms(name: str, batch: _Batch, steps: int, hardware: Hardware) -> float:
    """The time of one primitive, which takes `steps` columns in turn."""
    solver, side = SOLVERS[name], max(batch.rows, batch.columns)
    launches = solver.launches
    if name == "svd":
        launches *= math.sqrt(min(1, steps / _COLUMNS_FOR_ALL_SWEEPS))
    elif name == "eigh" and side <= LARGEST_BATCHED_JACOBI:
        launches *= 2
    latency_ms = solver.call_ms + steps * launches * LAUNCH_MS
    if solver is _HALF_A_QR:
        latency_ms += steps * batch.rows * batch.dtype.itemsize * _COLUMN_BYTE_MS

    is_double = _dtypes.real_part(batch.dtype) == _dtypes.FLOAT64
    rate = hardware.rates.float64_tensor if is_double else hardware.rates.float32
    flops = steps * solver.flops * batch.entries
    flops *= 4 if _dtypes.is_complex(batch.dtype) else 1
    moved = steps * solver.passes * batch.entries * batch.dtype.itemsize
    work_ms = LAUNCH_MS + max(
        hardware.memory_ms(moved), hardware.operations_ms(flops, _SHARE_OF_PEAK * rate)
    )
    looped_ms = batch.matrices * latency_ms + work_ms
    if batch.matrices <= 1:
        return looped_ms

    match name:
        case "lu" | "cholesky" | "triangular_solve":
            return latency_ms + work_ms
        case "svd" if side <= LARGEST_BATCHED_JACOBI:
            row_bytes = side * batch.dtype.itemsize
            return latency_ms / 2 + batch.matrices * row_bytes * _SVD_BYTE_MS
        case "eigh":
            share, latency = _BATCHED_SHARE_OF_PEAK, _QUICK_EIGH_LATENCY
            if side <= LARGEST_BATCHED_JACOBI:
                size = 8 if is_double else 4
                share, latency = _JACOBI_SHARE_OF_PEAK / size, _JACOBI_LATENCY * size
            elif side > _LARGEST_QUICK_EIGH:
                latency = _SLOW_EIGH_LATENCY
            batched_ms = hardware.operations_ms(flops, share * hardware.rates.float32)
            return latency * latency_ms + max(work_ms, batched_ms)
        case "geqrf" if side // batch.matrices <= _SIDE_PER_MATRIX:
            return _block_for_each_ms(batch, steps, _TRIANGLE_ENTRY_MS, hardware)
        case "householder_product" | "ormqr" if side <= _LARGEST_BATCHED_Q:
            return _block_for_each_ms(batch, steps, _Q_ENTRY_MS, hardware)
    return looped_ms


def _block_for_each_ms(
    batch: _Batch, steps: int, entry_ms: float, hardware: Hardware
) -> float:
    """The time of one kernel, in which a block applies a matrix's reflections."""
    entries = sum((batch.rows - i) * (batch.columns - i) for i in range(steps))
    entries *= 2 if _dtypes.is_complex(batch.dtype) else 1
    waves = max(1, batch.matrices / (_BLOCKS_PER_PROCESSOR * hardware.processors))
    return _HALF_A_QR.call_ms + waves * entries * entry_ms
