"""cuTENSOR's block-sparse contraction, through a custom call to the shim."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._algorithms import xla
from jax_cutensor._algorithms.cutensor import plan as cutensor
from jax_cutensor._algorithms.cutensor.library import OnCutensor
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.protocol import Estimate, Prospect, require_custom_calls
from jax_cutensor._algorithms.target import Target
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import unused_mode
from jax_cutensor.sparse._algorithms import signs
from jax_cutensor.sparse._blocks import matching, tables
from jax_cutensor.sparse._blocks.matching import Term
from jax_cutensor.sparse._blocks.problems import BlockProblem, SparsePair
from jax_cutensor.sparse._blocks.structure import Structure

_HIGHEST_RANK = 32  # cuTENSOR's limit.
_EFFICIENCY = 0.94  # Its kernel reaches this share of the plain multipliers' floor.
_CALL_MS, _PRODUCT_MS = 0.1, 3e-5  # Its call waits for the stream, and lists products.
_TILE = (64, 64, 16)  # A product costs about as much as if padded to multiples of this.
# `route="auto"` reserves at most this much workspace, plus four times the tensors.
_AMPLE_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Plan:
    is_reproducible: bool
    workspace_bytes: int

    def __str__(self) -> str:
        return "cutensor(block-sparse)"

    def arithmetic(self, problem: SparsePair) -> str:
        return problem.width.name

    def workspace(self, problem: SparsePair) -> int:
        return self.workspace_bytes

    @signs.applied_apart
    def emit(
        self, problem: SparsePair, lhs: jax.Array, rhs: jax.Array, name: str
    ) -> jax.Array:
        product = _shim.call(
            _shim.SPARSE_CALL_TARGET,
            lhs,
            rhs,
            jax.ShapeDtypeStruct(problem.tensors[2].shape, problem.dense.product_dtype),
            self.workspace_bytes,
            name=name,
            reproducible=self.is_reproducible,
            **{
                f"{role}_{field}": array
                for role, term in zip(tables.ROLES, _terms(problem), strict=True)
                for field, array in _describe(term).items()
            },
        )
        return xla.cast_result(problem.dense, product)


class BlockSparseCutensor(OnCutensor[SparsePair]):
    name = "cuTENSOR's block-sparse kernel"
    plan_type = Plan

    def prospect(self, problem: SparsePair, target: Target) -> Prospect:
        require_custom_calls(target)
        # The block-sparse call always uses the most accurate compute type, so this is
        # called only to refuse a precision.
        cutensor.compute_types(problem.dense)
        _terms(problem)
        return Prospect(is_in_doubt=False)

    def estimate(self, problem: SparsePair, target: Target) -> Estimate:
        table = problem.table
        matrices, rows, columns = (x[table.products[:, 2]] for x in table.shapes)
        sides = np.stack([rows, columns, table.terms], axis=1).astype(float)
        padded = matrices @ (np.ceil(sides / _TILE) * _TILE).prod(axis=1)
        waste = padded / max(1.0, matrices @ sides.prod(axis=1))
        ms = waste * expected_ms(problem, target.hardware)
        ms += _CALL_MS + _PRODUCT_MS * len(sides)
        return Estimate(ms, "cuTENSOR reads the blocks without copying them")

    def default_plan(self, problem: SparsePair, target: Target) -> Plan:
        self.load(target)
        pair, terms, options = problem.dense, _terms(problem), target.options
        if (gpu := target.own_gpu) is None:
            workspace = workspace_bound(terms)
            if options.route == "auto" and workspace > _AMPLE_BYTES + 4 * problem.bytes:
                raise RefusedError(
                    f"without a GPU to plan on, cuTENSOR must reserve {workspace} bytes"
                )
        else:
            dtype = pair.width if pair.is_mixed else pair.product_dtype
            tensors: Any = [[x.tolist() for x in _describe(t).values()] for t in terms]
            with cutensor.refusals():
                workspace = _shim.native.sparse_workspace(
                    gpu.local_hardware_id, tensors, dtype.name, options.is_repeatable
                )
        if options.workspace_limit is not None and workspace > options.workspace_limit:
            raise RefusedError(
                f"it needs {workspace} bytes of workspace, more than workspace_limit"
            )
        return Plan(options.is_repeatable, workspace)


def expected_ms(problem: BlockProblem, hardware: Hardware) -> float:
    """The kernel's time. It uses no tensor cores, and half the peak in float32."""
    rate = hardware.rates.float32 / 2
    if problem.width == _dtypes.FLOAT64:
        rate = hardware.rates.float64
    return hardware.operations_ms(problem.flops, _EFFICIENCY * rate)


@functools.lru_cache(maxsize=16)
def _terms(problem: SparsePair) -> Sequence[Term]:
    """The blocks as cuTENSOR gets them. This raises if it cannot take them."""
    pair, terms = problem.dense, problem.terms
    lhs, rhs, out = map(_without_empty_blocks, terms)
    for mode in pair.batch_modes:
        lhs, rhs = _without_batch_mode(mode, lhs, rhs)
    if pair.is_mixed:  # As for dense pairs, complex tensors are read as real ones.
        lhs, rhs, out = _with_free_mode(lhs, rhs, out, 2, on_lhs=pair.lhs.is_complex)
    # cuTENSOR takes no scalars.
    if not lhs.modes or not out.modes:
        lhs, rhs, out = _with_free_mode(lhs, rhs, out, 1, on_lhs=True)
    if not rhs.modes:
        lhs, rhs, out = _with_free_mode(lhs, rhs, out, 1, on_lhs=False)
    terms = lhs, rhs, out
    if (rank := max(len(term.modes) for term in terms)) > _HIGHEST_RANK:
        raise RefusedError(
            f"it needs {rank} axes, and cuTENSOR takes at most {_HIGHEST_RANK}"
        )
    return terms


def workspace_bound(terms: Sequence[Term]) -> int:
    """Ample for what cuTENSOR keeps: a record for each product, and for each block a
    table of its rows and of its columns."""
    lhs, rhs, out = terms
    records = len(matching.products([lhs, rhs], out)[0])
    entries = 0
    for term, other in ((lhs, out), (rhs, out), (out, lhs)):
        is_row = np.array([mode in other.modes for mode in term.modes])
        shapes = term.structure.block_shapes
        entries += int((shapes[:, is_row].prod(1) + shapes[:, ~is_row].prod(1)).sum())
        records += len(term.structure)
    return (8 << 20) + 4096 * records + 32 * entries


def _describe(term: Term) -> dict[str, Any]:
    sections = term.structure.sections
    return {
        "modes": cutensor.labels(term.modes),
        "section_counts": np.array(list(map(len, sections)), np.int32),
        "extents": np.array([n for axis in sections for n in axis], np.int64),
        "coordinates": term.structure.coordinates.astype(np.int32).ravel(),
    }


def _without_empty_blocks(term: Term) -> Term:
    """cuTENSOR refuses a section of extent 0, even one that no block is in."""
    structure = term.structure
    sections = tuple(tuple(max(n, 1) for n in axis) for axis in structure.sections)
    kept = structure.coordinates[structure.block_shapes.all(axis=1)]
    return Term(term.modes, Structure(sections, kept))


def _without_batch_mode(mode: str, lhs: Term, rhs: Term) -> tuple[Term, Term]:
    """cuTENSOR has no batch modes. One in sections of 1, as `vmap` makes, is the same
    as a free mode and a summed one whose blocks lie on their diagonal."""
    extents = lhs.structure.sections[lhs.modes.index(mode)]
    if max(extents) > 1:
        raise RefusedError(
            f"mode {mode!r} is in both operands and the result, with a section wider "
            "than 1"
        )
    twin = unused_mode(lhs.modes, rhs.modes)
    diagonal = lhs.structure.with_axis(extents, lhs.columns(mode)[:, 0])
    return Term(lhs.modes + twin, diagonal), Term(
        rhs.modes.replace(mode, twin), rhs.structure
    )


def _with_free_mode(
    lhs: Term, rhs: Term, out: Term, extent: int, *, on_lhs: bool
) -> tuple[Term, Term, Term]:
    mode = unused_mode(lhs.modes, rhs.modes)

    def extended(term: Term) -> Term:
        return Term(term.modes + mode, term.structure.with_axis((extent,)))

    return (
        (extended(lhs), rhs, extended(out))
        if on_lhs
        else (lhs, extended(rhs), extended(out))
    )
