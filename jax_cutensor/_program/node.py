"""One equation of a program, as a node of its graph."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import DropVar, JaxprEqn, Var, jaxprs_in_params, primitives

from jax_cutensor import _compat
from jax_cutensor._primitive.overwriting import called_jaxpr

# A tensor is small beside one that has this many times its entries.
SMALLNESS = 16


class Node:
    """An equation. Those that are linear in a tensor have subclasses, in `linear.py`.

    Attributes:
      place: its rank in the program's order.
      donations, barriers: how many equations up to it delete an array, and how many do
        that or have a side effect.
    """

    place = donations = barriers = 0

    def __init__(self, equation: JaxprEqn) -> None:
        self.equation, self.params = equation, equation.params
        self.primitive, self.name = equation.primitive, equation.primitive.name
        self.inputs: list[Any] = list(equation.invars)
        self.outputs: list[Any] = list(equation.outvars)

    @property
    def output(self) -> Any:
        return self.outputs[0]

    @property
    def types(self) -> list[Any]:
        return [x.aval for x in (*self.inputs, *self.outputs)]

    @property
    def sizes(self) -> list[int]:
        return [each.size for each in self.types]

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether its arrays have known sizes, and are not sharded."""
        return not _compat.is_compiled_apart(self.equation) and all(
            map(_is_whole, self.types)
        )

    def inlined(self, opens: Callable[["Node"], bool]) -> Iterator[JaxprEqn]:
        """Its equation, or those within it if it is a call that `opens` picks."""
        if not (body := called_jaxpr(self.equation)) or not opens(self):
            yield self.equation
            return
        inner = [*body.constvars, *(x for each in body.eqns for x in each.outvars)]
        renamed: dict[Any, Any] = {x: Var(x.aval) for x in inner}
        renamed |= zip(body.invars, self.inputs, strict=True)
        made, copies = set(inner), []
        for x, outer in zip(body.outvars, self.outputs, strict=True):
            if isinstance(x, Var) and x in made and not isinstance(outer, DropVar):
                renamed[x] = outer
                made.remove(x)
            elif hasattr(x.aval, "shape") and not isinstance(outer, DropVar):
                copies.append(
                    _same(renamed[x] if isinstance(x, Var) else x, outer, self)
                )
        if constants := getattr(self.params.get("jaxpr"), "consts", None):
            with self.equation.ctx.manager:  # A call can hold them, as a graph cannot.
                (call,) = jax.make_jaxpr(jax.jit(lambda: list(constants)))().eqns
            yield call.replace(outvars=[renamed[x] for x in body.constvars])
        for equation in body.eqns:
            yield from Node(self.adopted(equation, renamed)).inlined(opens)
        yield from copies

    def adopted(self, equation: JaxprEqn, renamed: Mapping[Var, Any]) -> JaxprEqn:
        """An equation with other variables, and this node's line and named scopes."""
        source = self.equation.source_info
        scopes = source.name_stack + equation.source_info.name_stack
        copy: JaxprEqn = equation.replace(
            invars=[renamed[x] if isinstance(x, Var) else x for x in equation.invars],
            outvars=[renamed[x] for x in equation.outvars],
            source_info=source.replace(name_stack=scopes),
        )
        return copy


def _same(old: Any, new: Var, like: Node) -> JaxprEqn:
    """A reshape that changes nothing."""
    params = {"new_sizes": old.aval.shape, "dimensions": None, "sharding": None}
    same: JaxprEqn = like.equation.replace(
        primitive=primitives.reshape_p,
        invars=[old],
        outvars=[new],
        params=params,
        effects=set(),
    )
    return same


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def donates(equation: JaxprEqn) -> bool:
    """Whether the equation may delete an array, which must then not be read later."""
    params = equation.params
    return (
        any(params.get("donated_invars", ()))
        or any(copy.name == "DONATE_INPUT" for copy in params.get("copy_semantics", ()))
        or any(donates(e) for inner in jaxprs_in_params(params) for e in inner.eqns)
    )


def _is_whole(aval: Any) -> bool:
    """An array's type does not show how an Auto axis divides it, so any such counts."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(extent, int) and extent > 0 for extent in aval.shape)
        and not any(aval.sharding.spec.partitions)
        and all(aval.sharding.mesh.shape[a] == 1 for a in aval.sharding.mesh.auto_axes)
        and not (aval.sharding.spec.reduced or aval.sharding.spec.unreduced)
        and aval.memory_space == jax.memory.Space.Device
    )
