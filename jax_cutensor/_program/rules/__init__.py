"""The rules that optimise one jaxpr, in order. Each family has a file."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jax_cutensor._options import Options
from jax_cutensor._primitive import solving
from jax_cutensor._primitive.adding import contract_add_p
from jax_cutensor._program.constants import Caller
from jax_cutensor._program.graph import Graph, Rule
from jax_cutensor._program.linear import Dense, Reshape, Sum
from jax_cutensor._program.node import Node
from jax_cutensor._program.rules import (
    batching,
    calls,
    chains,
    factorisations,
    fences,
    folding,
    observables,
    scatters,
    sums,
    tidying,
)

DOTS = Rule(primitives.dot_general_p, folding.replace_dot)
_BATCHING = [
    Rule(Node, tidying.share_equal_nodes),
    Rule(Node, batching.batch_like_nodes),
    Rule(lax.stack_p, tidying.restack),
]
RULES = [
    *(Rule(routine, factorisations.use_solvers) for routine in solving.ROUTINES),
    Rule(primitives.scatter_p, scatters.scatter_at_once),
    DOTS,
    Rule(Dense, folding.read_through_views),
    Rule(Dense, folding.write_through_views),
    Rule(primitives.jit_p, calls.inline),
    # Observables come first, because they take their operators out of the chains.
    Rule(Node, observables.share_densities, is_linear=False),
    Rule(Node, chains.merge_chain, runs_backwards=True, is_linear=False),
    Rule(Node, calls.restore),
    # Batched pairs leave a view of each result, which the second round batches.
    *2 * _BATCHING,
    Rule(Reshape, tidying.join_reshapes),
    Rule(Reshape, tidying.skip_reshape),
    Rule(Node, tidying.share_equal_nodes),
    Rule(Sum, sums.fuse_sum),
    Rule(contract_add_p, sums.overwrite_addend),
    Rule(primitives.reshape_p, fences.fence_scrambling),
]


def optimise(
    equations: Sequence[JaxprEqn],
    outputs: Sequence[Any],
    options: Options,
    constants: Mapping[Any, Any],
    caller: Caller,
    has_tangents: bool,
) -> list[JaxprEqn]:
    """Equations with the same `outputs`. Those that do not change are not copied."""
    rules = (rule for rule in RULES if rule.is_linear or not has_tangents)
    graph = Graph(equations, outputs, options, constants, caller).apply(rules)
    return [node.equation for node in graph]
