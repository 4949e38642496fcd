"""Works out from a tiling the kernel to compile, and all that it is launched with."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from jax_cutensor._kernels import banks, geometry
from jax_cutensor._kernels.product import (
    BATCH,
    COLUMNS,
    ROWS,
    TERMS,
    WIDEST_ACCESS,
    Product,
    Sides,
    run_of,
    strides_of,
)
from jax_cutensor._kernels.tiling import (
    WARP,
    Lanes,
    Tiling,
    columns_stored_at_once,
    sums_per_thread,
    units_of,
)
from jax_cutensor._kernels.variant import Variant
from jax_cutensor._pair import Tensor

TERM_BYTES = 8  # An entry of the table of terms.
_PARTIALS_PER_THREAD = 8


class Grid(NamedTuple):
    blocks: int
    adding_blocks: int  # Of the second kernel, which adds partial sums, or 0.
    threads: int
    shared_bytes: int


class Launch(NamedTuple):
    variant: Variant
    geometry: bytes
    grid: Grid
    workspace_bytes: int


@functools.lru_cache(maxsize=1024)
def launch_of(product: Product, tiling: Tiling) -> Launch:
    launch = _Layout(product, tiling, may_pad=True).launch()
    if launch.grid.shared_bytes > tiling.shared_limit:
        return _Layout(product, tiling, may_pad=False).launch()
    return launch


def _aligned(size: int) -> int:
    return -(-size // WIDEST_ACCESS) * WIDEST_ACCESS


class _Layout:
    """Where each element of a tile lies, and which thread takes it."""

    def __init__(self, product: Product, tiling: Tiling, *, may_pad: bool) -> None:
        self.product, self.tiling, self.may_pad = product, tiling, may_pad
        self.tile = dict(zip(product.extents, tiling.tile, strict=True))
        self.size = product.sides(self.tile)
        self.workers = Sides(*tiling.workers)
        self.lanes = Lanes.of(product, tiling.on_tensor_cores)
        self.rows, self.columns = sums_per_thread(self.size, self.workers, self.lanes)
        self.is_sliced = self.workers.terms > 1

        a, b, out = product.tensors
        stored = product.sum_bytes if tiling.is_split else out.dtype.itemsize
        self.itemsizes = a.dtype.itemsize, b.dtype.itemsize, stored
        self.strides = list(map(strides_of, product.tensors, self.itemsizes))
        self.accesses = [
            run_of(tensor, self.tile).access_bytes(itemsize)
            for tensor, itemsize in zip(product.tensors, self.itemsizes, strict=True)
        ]
        # Narrow copies leave more freedom to pad, and this one is made only once.
        if tiling.is_resident:
            self.accesses[1] = min(self.accesses[1], max(self.itemsizes[1], 4))
        self.adjacent = 2 if tiling.on_tensor_cores else 1
        if self.is_sliced:
            self.accesses[2] = stored
        elif not tiling.is_staged:
            most = 2 if tiling.on_tensor_cores else self.columns
            at_once = columns_stored_at_once(product, self.tile, most, stored)
            self.accesses[2] = at_once * stored
            self.adjacent = max(self.adjacent, at_once)
        self.orders, self.periods = self._orders(), self._periods()

    def _orders(self) -> list[str]:
        """For each side, its modes from the one that neighbouring lanes differ in."""
        product = self.product
        a, b, out = product.tensors
        leaders = (a, a, b, a) if self.tiling.is_staged else (out, out, out, a)
        orders = [product.modes(tensor, kind) for kind, tensor in enumerate(leaders)]
        if self.tiling.is_resident:
            orders[COLUMNS] = product.modes(out, COLUMNS)
        for mode in product.ragged_terms(self.tile):  # Its overlap must come first.
            orders[TERMS] = orders[TERMS].replace(mode, "") + mode
        return orders

    def _periods(self) -> list[int]:
        """Neighbouring workers differ in the side that lies innermost in memory."""
        a, b, out = self.product.tensors
        modes = out.modes + b.modes + a.modes if self.tiling.is_staged else out.modes
        inner = [self.product.kinds[m] for m in reversed(modes) if self.tile[m] > 1]
        periods, period = [1] * 4, 1
        for kind in dict.fromkeys([*inner, BATCH, ROWS, COLUMNS, TERMS]):
            periods[kind] = period
            period *= self.workers[kind]
        return periods

    def _first_access(self, tensor: Tensor) -> banks.Access:
        """The element of `tensor` that each lane of the first warp takes first."""
        access = []
        for lane in range(WARP):
            if not self.tiling.on_tensor_cores:
                at = [
                    lane // p % w
                    for p, w in zip(self.periods, self.workers, strict=True)
                ]
                at[COLUMNS] *= self.adjacent
            elif tensor is self.product.out:
                at = [0, lane // 4, lane % 4 * 2, 0]
            else:
                at = [0, lane // 4, lane // 4, lane % 4]
            indices = {}
            for index, modes in zip(at, self.orders, strict=True):
                for mode in modes:
                    index, indices[mode] = divmod(index, self.tile[mode])
            access.append(indices)
        return access

    def _in_shared(self, role: int) -> tuple[dict[str, int], int]:
        """The strides and the size of one tensor's tile."""
        tensor, itemsize = self.product.tensors[role], self.itemsizes[role]
        grain = self.accesses[role]
        if role == 2 and self.is_sliced:
            itemsize = grain = self.product.sum_bytes
        access = self._first_access(tensor) if self.may_pad else []
        return banks.padded_strides(tensor.modes, self.tile, itemsize, grain, access)

    def _copy(self, role: int, shared: Mapping[str, int]) -> list[geometry.Digit]:
        modes = self.product.tensors[role].modes[::-1]
        digits = geometry.digits_of(modes, self.tile, shared, {}, self.strides[role])
        return geometry.in_vectors(digits, self.accesses[role] // self.itemsizes[role])

    def _axes(self) -> list[geometry.Axis]:
        """The modes across tiles, from the one that advances fastest."""
        product, tile = self.product, self.tile
        counts = product.counts(tile)
        in_a, in_b, in_out = self.strides

        def pace(mode: str) -> tuple[int, int]:
            # A sum is finished first. Then blocks that run together share an operand's
            # tile through the cache, or touch neighbouring memory.
            first = ROWS if self.tiling.is_resident else COLUMNS
            rank = {TERMS: 0, first: 1}.get(product.kinds[mode], 2)
            leaps = [s[mode] * tile[mode] for s in (in_a, in_out) if mode in s]
            return rank, min(leaps)

        ragged = product.ragged_terms(tile)
        return [
            geometry.Axis(
                a=in_a.get(mode, 0),
                b=in_b.get(mode, 0),
                out=in_out.get(mode, 0),
                last=product.extents[mode] - tile[mode],
                tiles=counts[mode],
                step=tile[mode],
                terms=self.size.terms // tile[mode] if mode in ragged else 0,
            )
            for mode in sorted((m for m in counts if counts[m] > 1), key=pace)
        ]

    def _variant(self, copies: list[list[geometry.Digit]]) -> Variant:
        product, tiling = self.product, self.tiling
        a, b, out = product.tensors
        counts = [
            -(-math.prod(digit.extent for digit in digits) // tiling.threads)
            for digits in copies
        ]
        reach = max(
            sum((self.tile[mode] - 1) * stride for mode, stride in strides.items())
            for strides in self.strides
        )
        is_uneven = self.size.terms % self.lanes.terms or product.ragged_terms(
            self.tile
        )
        return Variant(
            a_type=a.dtype.name,
            b_type=b.dtype.name,
            out_type=out.dtype.name,
            conjugate_a=a.conjugate,
            conjugate_b=b.conjugate,
            is_double=product.is_double,
            threads=tiling.threads,
            blocks_per_processor=tiling.blocks_per_processor,
            stages=tiling.stages,
            rows=self.rows,
            columns=self.columns,
            on_tensor_cores=tiling.on_tensor_cores,
            has_tail=tiling.on_tensor_cores and bool(is_uneven),
            a_bytes=self.accesses[0],
            a_copies=counts[0],
            b_bytes=self.accesses[1],
            b_copies=0 if tiling.is_resident else counts[1],
            out_bytes=self.accesses[2],
            out_copies=counts[2] if tiling.is_staged else 0,
            is_sliced=self.is_sliced,
            is_split=tiling.is_split,
            has_wide_offsets=reach >= 2**32,
        )

    def launch(self) -> Launch:
        product, tiling = self.product, self.tiling
        (in_a, a_bytes), (in_b, b_bytes) = self._in_shared(0), self._in_shared(1)
        target, out_bytes = self._in_shared(2) if tiling.is_staged else ({}, 0)
        copies = [self._copy(0, in_a), self._copy(1, in_b)]
        copies.append(self._copy(2, target) if tiling.is_staged else [])
        if not tiling.is_staged:
            target = self.strides[2]

        a_start = _aligned(TERM_BYTES * self.size.terms)
        b_start = a_start + tiling.stages * _aligned(a_bytes)
        b_stage = 0 if tiling.is_resident else _aligned(b_bytes)
        staging_start = b_start + (tiling.stages - 1) * b_stage + _aligned(b_bytes)
        # An odd number of sums, so that the slices start in different banks.
        slice_bytes = (out_bytes // product.sum_bytes | 1) * product.sum_bytes
        if self.is_sliced:
            out_bytes = slice_bytes * self.workers.terms

        tiles = product.sides(product.counts(self.tile))
        groups, units = units_of(tiles, tiling.is_resident, tiling.is_split)
        depth = 1 << ((tiling.chunks - 1) // _PARTIALS_PER_THREAD).bit_length()
        sums_per_block = max(1, tiling.threads // depth)
        packed = geometry.pack(
            out_size=product.out.size,
            schedule=geometry.Schedule(
                groups, units, tiling.chunks, 1 if tiling.is_split else tiles.terms
            ),
            sums_per_block=sums_per_block,
            shared=geometry.SharedMemory(
                a_start, _aligned(a_bytes), b_start, b_stage, staging_start, slice_bytes
            ),
            copies=copies,
            sides=[
                geometry.Side(
                    geometry.digits_of(modes, self.tile, in_a, in_b, target), *sharing
                )
                for modes, *sharing in zip(
                    self.orders, self.workers, self.periods, strict=True
                )
            ],
            workers=math.prod(self.workers),
            axes=self._axes(),
        )
        partials = product.out.size * tiling.chunks if tiling.is_split else 0
        return Launch(
            variant=self._variant(copies),
            geometry=packed,
            grid=Grid(
                blocks=groups * tiling.chunks,
                adding_blocks=-(-product.out.size // sums_per_block) if partials else 0,
                threads=tiling.threads,
                shared_bytes=staging_start + out_bytes,
            ),
            workspace_bytes=partials * product.sum_bytes,
        )
