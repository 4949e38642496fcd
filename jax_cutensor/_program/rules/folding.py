"""Turns each dot into a pair, and folds into each pair the views beside it.

A dot absorbs only views that keep their axes, so any sharding and any symbolic extent
carries over to the pair. A whole pair can then absorb those beyond a reshape too.
"""

import contextlib
from collections.abc import Iterator, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cutensor import _compat, _dtypes, _precision
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair, Subscripts
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import (
    Conjugation,
    Dense,
    Permutation,
    RealPart,
    Reshape,
    ValueOf,
    View,
    Widening,
    is_promoted,
    pair_equation,
)
from jax_cutensor._program.modes import MisalignedError, Modes, Named
from jax_cutensor._program.node import Node, variables
from jax_cutensor._spelling import Spelling

_KEEPS_AXES = Permutation, Conjugation, Widening


def replace_dot(dot: Node, graph: Graph) -> None:
    if not _is_served(dot):
        return
    stored = graph.analysis(_read_by_other_than_dots)
    dimensions = (summed, _), (batch, _) = dot.params["dimension_numbers"]
    subscripts = Subscripts.of_dot(dot.types[0].ndim, dot.types[1].ndim, dimensions)
    *operands, out = map(Named, [*dot.inputs, dot.output], subscripts)
    for follower in _followers(dot, graph, stored):
        axes = follower.origins if isinstance(follower, Permutation) else None
        modes = out.modes if axes is None else "".join(out.modes[n] for n in axes)
        conjugate = out.conjugate != isinstance(follower, Conjugation)
        out = Named(follower.output, modes, conjugate)
    casts: list[JaxprEqn] = []
    for side, x in enumerate(operands):
        if is_promoted(x.atom, dot.output):
            # No rule absorbs this cast, so the cotangent is cast back as the dot's is.
            operands[side] = x._replace(atom=Var(x.atom.aval.update(weak_type=False)))
            strong = dot.equation.replace(outvars=[operands[side].atom])
            casts.append(_compat.as_cast(strong, x.atom))
    lhs, rhs = (_source(x, dot, graph) for x in operands)
    batch, summed = ("".join(subscripts.lhs[n] for n in xs) for xs in (batch, summed))
    spelling = Spelling(*subscripts[:2], batch, summed, conjugates_result=out.conjugate)
    graph.replace(dot, casts + _pair(dot, lhs, rhs, out, spelling, graph.options))


def read_through_views(pair: Dense, graph: Graph) -> None:
    """Lets a pair read its operands from before the views that would copy them."""
    if not pair.can_relabel:
        return
    modes = Modes()
    result = modes.of(pair.output)
    operands = modes.operands(pair, result)
    sources = list(operands)
    for side, operand in enumerate(operands):
        views = list(modes.views_before(operand, graph, pair))
        if not all(isinstance(view, Reshape) for view, _ in views):
            sources[side] = views[-1][1]
    if any(new is not old for new, old in zip(sources, operands, strict=True)):
        _relabel(pair, graph, modes, operands, sources, result)


def write_through_views(pair: Dense, graph: Graph) -> None:
    """Lets a pair write its result in the order of the transposes that follow."""
    views: list[View] = []
    last: Node = pair
    while pair.can_relabel and (view := graph.sole_reader(last.output, pair)):
        if not (
            isinstance(view, Reshape | Permutation | Conjugation) and view.is_whole
        ):
            break
        views.append(last := view)
    while views:
        modes = Modes()
        result = product = modes.of(views[-1].output)
        with contextlib.suppress(MisalignedError):
            if not isinstance(views[-1], Reshape):
                for view in reversed(views):
                    product = modes.before(view, product)
                xs = modes.operands(pair, product)
                _relabel(pair, graph, modes, xs, xs, result, product)
                return
        views.pop()


def _is_served(dot: Node) -> bool:
    """Whether the node is a dot that a pair can replace exactly."""
    if dot.primitive is not primitives.dot_general_p:
        return False
    lhs, rhs, out = (t.dtype for t in dot.types)
    if (
        not all(map(_dtypes.is_supported, (lhs, rhs, out)))
        or _dtypes.at_width(out, lhs, rhs, out) != out  # It drops imaginary parts.
        or not _compat.is_plain_dot(dot.equation)
    ):
        return False
    try:
        precision = _precision.for_types(_precision_of(dot), lhs, rhs, out)
    except ValueError:
        return False
    return precision in _precision.SERVED


def _precision_of(dot: Node) -> _precision.Precision:
    # The dot read the configuration when it was bound, so `None` must not do so again.
    return _precision.parse(dot.params["precision"] or "default")


def _read_by_other_than_dots(graph: Graph) -> set[Var]:
    """The variables that something other than a dot needs, perhaps through views."""
    stored = set(graph.outputs)
    for node in reversed(graph):
        is_folded = isinstance(node, _KEEPS_AXES) and node.output not in stored
        if not (is_folded or _is_served(node)):
            stored.update(variables(node.inputs))
    return stored


def _followers(dot: Node, graph: Graph, stored: set[Var]) -> Iterator[Node]:
    """The nodes after a dot that its pair should do as it writes its result.

    Those that lead only to other pairs are left to them, but for the transpose that
    ends the dot's own einsum. A derivative follows that with the one that begins the
    next, and the tensor is best stored as its author ordered it: between the two.
    """
    last, scopes = dot, dot.equation.source_info.name_stack
    while reader := graph.sole_reader(last.output, dot):
        ends_einsum = (
            isinstance(reader, Permutation)
            and last is dot
            and reader.equation.source_info.name_stack == scopes
        )
        can_fold = isinstance(reader, Permutation | Conjugation | RealPart)
        if not (ends_einsum or (can_fold and last.output in stored)):
            return
        yield (last := reader)


def _source(operand: Named, dot: Node, graph: Graph) -> Named:
    """The operand before the views that lead to it."""
    atom, modes, conjugate = operand
    while isinstance(view := graph.producer(atom, dot), _KEEPS_AXES):
        if isinstance(view, Permutation):
            modes = "".join(modes[view.origins.index(n)] for n in range(len(modes)))
        atom, conjugate = view.inputs[0], conjugate != isinstance(view, Conjugation)
    return Named(atom, modes, conjugate)


def _pair(
    dot: Node, lhs: Named, rhs: Named, out: Named, spelling: Spelling, options: Options
) -> list[JaxprEqn]:
    """The pair, and a cast if its type is not that of the variable it defines."""
    left, right, wanted = lhs.atom.aval, rhs.atom.aval, out.atom.aval
    dtype = wanted.dtype
    is_weak = left.weak_type and right.weak_type
    # A product of real operands stays real, unless its gradients' types would change.
    if _dtypes.is_complex(dtype) and not is_weak:
        dtype = _dtypes.at_width(dtype, left.dtype, right.dtype)
    pair = pair_equation(
        dot,
        [lhs.atom, rhs.atom, out.atom],
        Subscripts(lhs.modes, rhs.modes, out.modes),
        options,
        conjugate=tuple(
            x.conjugate != out.conjugate and _dtypes.is_complex(x.atom.aval.dtype)
            for x in (lhs, rhs)
        ),
        dtype=dtype,
        precision=_precision_of(dot),
        spelling=spelling,
    )
    natural = wanted.update(dtype=dtype, weak_type=is_weak)
    if natural == wanted:
        return [pair]
    product = Var(natural)
    return [pair.replace(outvars=[product]), _compat.as_cast(pair, product)]


def _relabel(
    pair: Dense,
    graph: Graph,
    modes: Modes,
    operands: Sequence[Named],
    sources: Sequence[Named],
    result: Named,
    product: Named | None = None,
) -> None:
    """Makes it the pair from `sources` to `result`, still spelt as its dot was."""
    names: dict[str, str] = {}
    for old, x in zip(pair.params["subscripts"][:2], operands, strict=True):
        names |= zip(old, modes.per_axis(x.modes, x.atom.aval.shape), strict=True)
    spelling = pair.params["spelling"].translated(str.maketrans(names))
    if product and product.conjugate:
        spelling = spelling._replace(conjugates_result=not spelling.conjugates_result)
    left, right, out = map(modes.tensor, (*sources, result))
    folded = Pair(left, right, out, pair.pair.precision, spelling=spelling)

    atoms = [x.atom for x in sources]

    def run(value_of: ValueOf) -> list[jax.Array]:
        product = pair.contract(folded, value_of(atoms[0]), value_of(atoms[1]))
        return [lax.reshape(product, result.atom.aval.shape)]

    graph.replace(pair, graph.traced(pair, run, atoms, [result.atom]))
