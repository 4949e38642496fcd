"""Gives factorisations our solvers, and truncates SVDs that are read only in part.

The iteration's vectors have other phases than a full solver's. A program may factorise
one matrix twice and rely on equal results, as `jax.checkpoint` does. So the SVDs of one
shape and dtype are either all truncated alike, or all left whole.
"""

import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    jaxprs_in_params,
    primitives,
)

from jax_cutensor import _compat
from jax_cutensor._factorise import budget, matrices
from jax_cutensor._factorise.leading import Part
from jax_cutensor._options import Options
from jax_cutensor._primitive import solving
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Permutation
from jax_cutensor._program.node import Node

# A custom rule may factorise again, so an SVD within any other primitive stays whole.
_PLAIN = ("jit", "closed_call", "scan", "while", "cond", "remat2", "checkpoint")
# These act on each entry by itself, if their other operands are scalars.
_ENTRYWISE = ("conj", "convert_element_type", "copy", "div", "mul", "rsqrt", "sqrt")
# The bond's axis in `s`, `u` and `vh`.
_BOND_AXES = -1, -1, -2

_Kind = tuple[tuple[int, ...], Any]  # The shape of each matrix, and its dtype.

# `None` stands for no change: the jaxpr itself would keep its own entry alive.
_truncated: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def use_solvers(node: Node, graph: Graph) -> None:
    if (ours := solving.replaced(node.equation, graph.options)) is not node.equation:
        graph.replace(node, [ours])


def truncate_svds(program: Any) -> Any:
    """A whole program's jaxpr. It is the same object if no SVD is truncated."""
    if program not in _truncated and _has_svd(program.jaxpr):
        ranks: dict[_Kind, int] = {}
        for svd, rank in _Scope(program.jaxpr).ranks():
            ranks[_kind(svd)] = max(ranks.get(_kind(svd), 1), rank)
        cuts = {x: rank for x, rank in ranks.items() if budget.may_iterate(x[0], rank)}
        _truncated[program] = _edited(program, cuts) if cuts else None
    return _truncated.get(program) or program


class _Scope:
    """A jaxpr, and the `jit` through which its results are read, if that is known."""

    def __init__(self, jaxpr: Any, caller: "tuple[_Scope, Node] | None" = None) -> None:
        self._graph = Graph(jaxpr.eqns, jaxpr.outvars, Options())
        self._results, self._caller = jaxpr.outvars, caller

    def ranks(self, is_plain: bool = True) -> Iterator[tuple[JaxprEqn, int]]:
        """Each SVD, and how many of its leading values and vectors are read."""
        for node in self._graph:
            if _is_svd(svd := node.equation):
                results = zip(node.outputs, _BOND_AXES, strict=False)
                rank = max(self._extent(x, axis % x.aval.ndim) for x, axis in results)
                yield svd, rank if is_plain and node.is_whole else min(_kind(svd)[0])
            for inner in filter(_has_svd, jaxprs_in_params(node.params)):
                scope = _Scope(inner, (self, node) if node.name == "jit" else None)
                yield from scope.ranks(is_plain and node.name in _PLAIN)

    def _extent(self, variable: Any, axis: int) -> int:
        """How far along an axis the program reads a variable."""
        extents = [
            self._read_by(x, variable, axis) for x in self._graph.readers(variable)
        ]
        for place in (i for i, x in enumerate(self._results) if x is variable):
            if self._caller is None:
                return int(variable.aval.shape[axis])
            scope, call = self._caller
            extents.append(scope._extent(call.outputs[place], axis))
        return max(extents, default=0)

    def _read_by(self, reader: Node, variable: Any, axis: int) -> int:
        name, params = reader.name, reader.params
        others = [x for x in reader.inputs if x is not variable]
        if name == "slice":
            return int(params["limit_indices"][axis])
        if name == "dynamic_slice" and isinstance(start := others[axis], Literal):
            return max(0, int(start.val)) + int(params["slice_sizes"][axis])
        if isinstance(reader, Permutation):
            return self._extent(reader.output, reader.origins.index(axis))
        if name in _ENTRYWISE and not any(x.aval.ndim for x in others):
            return self._extent(reader.output, axis)
        return int(variable.aval.shape[axis])


def _has_svd(jaxpr: Any) -> bool:
    return any(
        _is_svd(x) or any(map(_has_svd, jaxprs_in_params(x.params))) for x in jaxpr.eqns
    )


def _is_svd(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.svd_p and solving.is_served(
        equation.primitive, equation.params, equation.invars[0].aval
    )


def _kind(svd: JaxprEqn) -> _Kind:
    aval: Any = svd.invars[0].aval
    return aval.shape[-2:], aval.dtype


def _edited(value: Any, ranks: Mapping[_Kind, int]) -> Any:
    """A parameter, with the SVDs in its jaxprs truncated."""
    if type(value) is tuple:
        return tuple(_edited(item, ranks) for item in value)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    equations = list(value.eqns)
    for place, equation in enumerate(equations):
        if _is_svd(equation) and _kind(equation) in ranks:
            equations[place] = _leading_part(equation, ranks[_kind(equation)])
        elif equation.primitive.name in _PLAIN:
            params = {name: _edited(x, ranks) for name, x in equation.params.items()}
            equations[place] = equation.replace(params=params)
    return _compat.with_equations(value, equations)


def _leading_part(svd: JaxprEqn, rank: int) -> JaxprEqn:
    """An equation whose results have ones where the program does not read them."""
    shapes = tuple(x.aval.shape for x in svd.outvars)  # type: ignore[attr-defined]
    with svd.ctx.manager:
        function = functools.partial(_padded_svd, rank=rank, shapes=shapes)
        (call,) = jax.make_jaxpr(function)(svd.invars[0].aval).eqns
    ours: JaxprEqn = call.replace(
        invars=svd.invars, outvars=svd.outvars, source_info=svd.source_info
    )
    return ours


@functools.partial(jax.jit, static_argnames=["rank", "shapes"])
def _padded_svd(
    batch: jax.Array, rank: int, shapes: Sequence[tuple[int, ...]]
) -> list[jax.Array]:
    def one(matrix: jax.Array) -> tuple[jax.Array, ...]:
        u, s, vh, _ = matrices.svd(matrix, rank, Part(replaces_jax=jnp.array(True)))
        return s, u, vh

    with jax.numpy_rank_promotion("allow"):
        found = jnp.vectorize(one, signature="(m,n)->(k),(m,k),(k,n)")(batch)
    # With zeros, an unread root or quotient would still put NaNs into a gradient.
    return [
        jnp.pad(
            x,
            [(0, n - m) for m, n in zip(x.shape, shape, strict=True)],
            constant_values=1,
        )
        for x, shape in zip(found, shapes, strict=False)
    ]
