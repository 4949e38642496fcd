"""Turns each dot of one jaxpr into a pair, with its neighbours folded in.

Only views that keep their axes are folded here, so any sharding and any symbolic extent
carries over to the pair. `reshapes.py` folds the rest.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var, primitives
from jax.sharding import NamedSharding

from jax_cutensor import _compat, _dtypes, _precision
from jax_cutensor._options import Options
from jax_cutensor._pair import Subscripts
from jax_cutensor._primitive.definition import contract_p
from jax_cutensor._program import views
from jax_cutensor._program.equations import Graph, types, variables
from jax_cutensor._program.modes import Node
from jax_cutensor._spelling import Spelling


def replace_dots(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any], options: Options
) -> list[JaxprEqn]:
    """Equations with the same `outputs`, in which pairs replace the dots they can."""
    if not any(map(_is_served, equations)):
        return list(equations)
    equations = [new for old in equations for new in _with_strong_operands(old)]
    graph = Graph(equations, outputs)
    stored = _stored_variables(equations, outputs)
    unfolded: dict[Var, JaxprEqn] = {}
    absorbed: set[JaxprEqn] = set()
    replaced = []
    for equation in equations:
        if equation in absorbed:
            continue
        if not _is_served(equation):
            if views.keeps_axes(equation):
                unfolded[equation.outvars[0]] = equation
            replaced.append(equation)
            continue
        lhs, rhs, out = _nodes(equation)
        for follower in _followers(equation, graph, stored):
            out = _after(follower, out)
            absorbed.add(follower)
        lhs, rhs = _source(lhs, unfolded), _source(rhs, unfolded)
        replaced.extend(_pair_equations(equation, lhs, rhs, out, options))
    return views.without_unread(replaced, outputs)


def _is_served(equation: JaxprEqn) -> bool:
    """Whether the equation is a dot that a pair can replace exactly."""
    if equation.primitive is not primitives.dot_general_p:
        return False
    lhs, rhs, out = (t.dtype for t in types(equation))
    if (
        not all(map(_dtypes.is_supported, (lhs, rhs, out)))
        or _dtypes.at_width(out, lhs, rhs, out) != out  # It drops imaginary parts.
        or not _compat.is_plain_dot(equation)
    ):
        return False
    try:
        precision = _precision.for_types(_precision_of(equation), lhs, rhs, out)
    except ValueError:
        return False
    return precision in _precision.SERVED


def _with_strong_operands(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation, after a cast of each weakly typed operand that it promotes.

    JAX casts the cotangent of such an operand back, and so gives it a weak type. No
    pass absorbs our cast, so it still does that whatever becomes of the equation.
    """
    if not (_is_served(equation) or views.keeps_axes(equation)):
        yield equation
        return
    *operands, result = types(equation)
    atoms: list[Any] = list(equation.invars)
    for index, operand in enumerate(operands):
        is_promoted = operand.dtype != result.dtype and not result.weak_type
        if operand.weak_type and is_promoted and isinstance(atoms[index], Var):
            strong = Var(operand.update(weak_type=False))
            yield _compat.as_cast(equation.replace(outvars=[strong]), atoms[index])
            atoms[index] = strong
    yield equation if atoms == list(equation.invars) else equation.replace(invars=atoms)


def _precision_of(dot: JaxprEqn) -> _precision.Precision:
    # The dot read the configuration when it was bound, so `None` must not do so again.
    return _precision.parse(dot.params["precision"] or "default")


def _stored_variables(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any]
) -> set[Var]:
    """The variables that something other than a pair needs, perhaps through views."""
    stored = set(variables(outputs))
    for equation in reversed(equations):
        is_folded = views.keeps_axes(equation) and equation.outvars[0] not in stored
        if not (is_folded or _is_served(equation)):
            stored.update(variables(equation.invars))
    return stored


def _nodes(dot: JaxprEqn) -> tuple[Node, Node, Node]:
    atoms: list[Any] = [*dot.invars, *dot.outvars]
    dimensions = dot.params["dimension_numbers"]
    subscripts = Subscripts.of_dot(atoms[0].aval.ndim, atoms[1].aval.ndim, dimensions)
    lhs, rhs, out = map(Node, atoms, subscripts)
    return lhs, rhs, out


def _spelling_of(dot: JaxprEqn) -> Spelling:
    lhs, rhs, _ = (node.modes for node in _nodes(dot))
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    batch, summed = ("".join(lhs[axis] for axis in axes) for axes in (batch, summed))
    return Spelling(lhs, rhs, batch, summed)


def _source(operand: Node, unfolded: dict[Var, JaxprEqn]) -> Node:
    """The operand before the views that lead to it."""
    atom, modes, conjugate = operand
    while isinstance(atom, Var) and (view := unfolded.get(atom)):
        if view.primitive is primitives.transpose_p:
            origins = view.params["permutation"]
            modes = "".join(modes[origins.index(axis)] for axis in range(len(modes)))
        conjugate ^= view.primitive is primitives.conj_p
        atom = view.invars[0]
    return Node(atom, modes, conjugate)


def _followers(dot: JaxprEqn, graph: Graph, stored: set[Var]) -> Iterator[JaxprEqn]:
    """The equations after a dot that its pair should do as it writes its result.

    Those that lead only to other pairs are left to them, but for the transpose that
    ends the dot's own einsum. A derivative follows that with the one that begins the
    next, and the tensor is best stored as its author ordered it: between the two.
    """
    last = dot
    while reader := graph.sole_reader(last.outvars[0]):
        is_transpose = views.is_transpose(reader)
        is_conjugation = views.is_conjugation(reader)
        ends_einsum = (
            is_transpose
            and last is dot
            and reader.source_info.name_stack == dot.source_info.name_stack
        )
        can_fold = is_transpose or is_conjugation or views.takes_real_part(reader)
        if not (ends_einsum or (can_fold and last.outvars[0] in stored)):
            return
        yield reader
        last = reader


def _after(follower: JaxprEqn, result: Node) -> Node:
    modes = result.modes
    if follower.primitive is primitives.transpose_p:
        modes = "".join(modes[axis] for axis in follower.params["permutation"])
    conjugate = result.conjugate != (follower.primitive is primitives.conj_p)
    return Node(follower.outvars[0], modes, conjugate)


def _pair_equations(
    dot: JaxprEqn, lhs: Node, rhs: Node, out: Node, options: Options
) -> list[JaxprEqn]:
    """The pair, and a cast if its type is not that of the variable it defines."""
    left, right, wanted = lhs.atom.aval, rhs.atom.aval, out.atom.aval
    dtype = wanted.dtype
    is_weak = left.weak_type and right.weak_type
    # A product of real operands stays real, unless its gradients' types would change.
    if _dtypes.is_complex(dtype) and not is_weak:
        dtype = _dtypes.at_width(dtype, left.dtype, right.dtype)
    params: dict[str, Any] = {
        "subscripts": Subscripts(lhs.modes, rhs.modes, out.modes),
        "conjugate": tuple(
            node.conjugate != out.conjugate and _dtypes.is_complex(node.atom.aval.dtype)
            for node in (lhs, rhs)
        ),
        "dtype": dtype,
        "precision": _precision_of(dot),
        "spelling": _spelling_of(dot)._replace(conjugates_result=out.conjugate),
    }
    mesh, spec = wanted.sharding.mesh, wanted.sharding.spec
    out_sharding = NamedSharding(mesh, spec) if mesh.explicit_axes else None
    pair = dot.replace(
        primitive=contract_p,
        invars=[lhs.atom, rhs.atom],
        outvars=[out.atom],
        params={
            **params,
            "options": options,
            "out_sharding": out_sharding,
            "merged": 1,
        },
    )
    natural = wanted.update(dtype=dtype, weak_type=is_weak)
    if natural == wanted:
        return [pair]
    product = Var(natural)
    return [pair.replace(outvars=[product]), _compat.as_cast(pair, product)]
