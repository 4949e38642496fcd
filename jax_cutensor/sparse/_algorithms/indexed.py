"""Moves in plain JAX, which works out an index for each entry."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _compat
from jax_cutensor._algorithms.protocol import Algorithm, Estimate, Fit, Prospect
from jax_cutensor._algorithms.target import Target
from jax_cutensor.sparse._blocks.moves import Moves
from jax_cutensor.sparse._blocks.problems import Move


@dataclasses.dataclass(frozen=True)
class Plan:
    """A plan with no choices, since everything follows from the problem."""

    def __str__(self) -> str:
        return "plain JAX"

    def arithmetic(self, problem: Move) -> str:
        return problem.dtype.name

    def workspace(self, problem: Move) -> int:
        return problem.bytes

    def emit(self, problem: Move, source: jax.Array, *_: Any, name: str) -> jax.Array:
        return moved(source, problem.moves, problem.lengths[1])


class Indexed(Algorithm[Move]):
    name = "plain JAX"
    route = "xla"
    plan_type = Plan
    is_baseline = True

    def prospect(self, problem: Move, target: Target) -> Prospect:
        return Prospect(Fit.LAST_RESORT, "plain JAX compiles for each structure")

    def estimate(self, problem: Move, target: Target) -> Estimate:
        return Estimate(math.inf, "plain JAX works out an index for each entry")

    def default_plan(self, problem: Move, target: Target) -> Plan:
        return Plan()


def moved(source: jax.Array, moves: Moves, length: int) -> jax.Array:
    zeros, source = _compat.vary_alike(jnp.zeros(length, source.dtype), source)
    if not moves.size:
        return zeros
    require_indexable(max(len(source), length, moves.size))
    piece, origins, places = moves.indices(jnp)
    entries = source[origins]
    if moves.negated.any():
        entries = jnp.where(jnp.asarray(moves.negated)[piece], -entries, entries)
    if entries.dtype == bool:
        return zeros.at[places].max(entries)
    if not jnp.iscomplexobj(entries):
        return zeros.at[places].add(entries)
    # XLA scatters complex128 one entry at a time, so the two parts are summed apart.
    parts = (zeros.real.at[places].add(x) for x in (entries.real, entries.imag))
    return jax.lax.complex(*parts)


def require_indexable(size: int) -> None:
    if size > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(
            f"Indexing {size} elements needs jax_enable_x64, as 32-bit indices would "
            "overflow. Call jax.config.update('jax_enable_x64', True) first."
        )
