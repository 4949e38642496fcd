"""Keeps XLA from fusing a pair with an update of its result, as by `.at[].set`.

XLA lets a library write its result straight into a slice of a larger array. In JAX 0.11
and 0.12 it takes the reverse for that too, and then fails to compile. A barrier hides
the update. It would hide the useful case too, so it goes only where it may be needed.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import Var, jaxprs_in_params

from jax_cutensor import _compat
from jax_cutensor._primitive.adding import contract_add_p
from jax_cutensor._primitive.definition import contract_p

_UPDATES = "scatter", "dynamic_update_slice"
# XLA may turn these into nothing.
_VIEWS = {
    *("reshape", "squeeze", "broadcast_in_dim", "stack", "transpose", "conj", "mul"),
    *("convert_element_type", "copy", "device_put", "name", "stop_gradient"),
}

_known: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()


def guarded(emit: Callable[..., jax.Array], result: Any) -> Callable[..., jax.Array]:
    """`emit`, with a barrier if the program may update its result."""
    program = _compat.program_being_lowered()
    if program is None or _kind(result) not in _updated(program.jaxpr):
        return emit
    return lambda *operands: jax.lax.optimization_barrier(emit(*operands))


def _kind(aval: Any) -> Hashable:
    """A lowering rule is not told its equation, so like results share an answer."""
    return aval.size, aval.dtype


def _updated(jaxpr: Any) -> set[Hashable]:
    """The kinds of array that it updates, of those that may come from a pair."""
    if jaxpr not in _known:
        found, others = set[Hashable](), set[Var]()
        for equation in jaxpr.eqns:
            name, first = equation.primitive.name, next(iter(equation.invars), None)
            may_be_pair = isinstance(first, Var) and first not in others
            bodies = list(jaxprs_in_params(equation.params))
            found.update(*map(_updated, bodies))
            if may_be_pair and name.startswith(_UPDATES):
                found.add(_kind(equation.outvars[0].aval))
            is_pair = equation.primitive in (contract_p, contract_add_p)
            if not (is_pair or bodies or (may_be_pair and name in _VIEWS)):
                others.update(equation.outvars)
        _known[jaxpr] = found
    return _known[jaxpr]
