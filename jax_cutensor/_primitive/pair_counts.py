"""Lists the pairs of the program that is being lowered, and how often each runs."""

import weakref
from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params, primitives

from jax_cutensor import _compat, _meshes
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._primitive import partition, placement
from jax_cutensor._primitive.adding import contract_add_p
from jax_cutensor._primitive.definition import contract_p, to_pair
from jax_cutensor._tuning.tuning_queue import TuningQueue, Use, totals

WHILE_TRIPS = 10  # A guess, since a `while_loop` does not say.

_queues: weakref.WeakKeyDictionary[Any, dict[Target, TuningQueue[Pair]]] = (
    weakref.WeakKeyDictionary()
)


def queue(target: Target) -> TuningQueue[Pair] | None:
    """The cached queue of the program's pairs that have the target's options."""
    if target.obstacle or (program := _compat.program_being_lowered()) is None:
        return None
    if not program.is_known and target.options.route == "auto":
        # Any pair may then be one that `compute_on` sends to the host.
        return TuningQueue((), target.hardware, "this JAX hides where it runs")
    queues = _queues.setdefault(program.jaxpr, {})
    if target not in queues:
        uses = _uses(program.jaxpr, target.options, {})
        queues[target] = placement.queue_of(uses.items(), target.hardware)
    return queues[target]


def _uses(
    jaxpr: Any, options: Options, known: dict[Any, dict[Pair, Use]]
) -> dict[Pair, Use]:
    """How a jaxpr uses each pair. `known` caches this for jaxprs that recur."""

    def within(equation: Any) -> Iterator[tuple[Pair, Use]]:
        obstacle = "it runs on the host" if _compat.is_on_the_host(equation) else None
        has_addend = equation.primitive is contract_add_p
        is_pair = has_addend or equation.primitive is contract_p
        if is_pair and equation.params["options"] == options:
            yield _shard(equation), Use(obstacle=obstacle, has_addend=has_addend)
        for inner in jaxprs_in_params(equation.params):
            for pair, use in _uses(inner, options, known).items():
                runs = use.runs * _trips(equation)
                yield pair, use._replace(runs=runs, obstacle=obstacle or use.obstacle)

    if jaxpr not in known:
        known[jaxpr] = totals(use for each in jaxpr.eqns for use in within(each))
    return known[jaxpr]


def _shard(equation: Any) -> Pair:
    """The pair that one device runs, as far as the types' shardings say."""
    avals = [x.aval for x in (*equation.invars[:2], *equation.outvars)]
    params = dict(equation.params)
    del params["options"], params["out_sharding"], params["merged"]
    params.pop("addition", None)
    pair = to_pair(*avals[:2], **params)
    specs = [aval.sharding.spec for aval in avals]
    if not (pair.is_static and any(any(spec.partitions) for spec in specs)):
        return pair
    sizes = _meshes.common_mesh(*(aval.sharding for aval in avals)).shape
    return partition.for_shardings(
        pair, partition.of_specs(pair, specs, sizes), sizes
    ).local


def _trips(equation: Any) -> int:
    if equation.primitive is primitives.while_p:
        return WHILE_TRIPS
    length = equation.params["length"] if equation.primitive is primitives.scan_p else 1
    return length if isinstance(length, int) else WHILE_TRIPS
