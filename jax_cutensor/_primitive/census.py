"""Lists the pairs of the program that is being lowered, and how often each runs."""

import weakref
from typing import Any, TypeAlias

from jax.extend.core import jaxprs_in_params, primitives

from jax_cutensor import _compat
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._primitive import placement
from jax_cutensor._primitive.definition import contract_p, to_pair
from jax_cutensor._tuning.agenda import Agenda

_WHILE_TRIPS = 10  # A guess, since a `while_loop` does not say.

_Calls: TypeAlias = list[tuple[Pair, int]]

_agendas: weakref.WeakKeyDictionary[Any, dict[Target, Agenda[Pair]]] = (
    weakref.WeakKeyDictionary()
)


def agenda(target: Target) -> Agenda[Pair] | None:
    """That of the pairs with the target's options. All of them get the same one."""
    if target.obstacle or (program := _compat.program_being_lowered()) is None:
        return None
    agendas = _agendas.setdefault(program.jaxpr, {})
    if target not in agendas:
        calls = _calls(program.jaxpr, target.options, {})
        agendas[target] = placement.agenda_of(calls, target.hardware)
    return agendas[target]


def _calls(jaxpr: Any, options: Options, known: dict[Any, _Calls]) -> _Calls:
    """`known` holds the jaxprs that were read, as one may be called many times."""
    if jaxpr in known:
        return known[jaxpr]
    calls = known[jaxpr] = []
    for equation in jaxpr.eqns:
        params = dict(equation.params)
        if equation.primitive is contract_p and params.pop("options") == options:
            del params["out_sharding"]
            calls.append((to_pair(*(x.aval for x in equation.invars), **params), 1))
        for inner in jaxprs_in_params(params):
            within, trips = _calls(inner, options, known), _trips(equation)
            calls += [(pair, count * trips) for pair, count in within]
    return calls


def _trips(equation: Any) -> int:
    if equation.primitive is primitives.while_p:
        return _WHILE_TRIPS
    length = equation.params["length"] if equation.primitive is primitives.scan_p else 1
    return length if isinstance(length, int) else _WHILE_TRIPS
