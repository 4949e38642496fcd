"""Turns each dot of one jaxpr into a pair, with its neighbours folded in.

A *view* is a transpose, a conjugation or a real-to-complex cast: an equation that a
pair can do without, by reading its operand differently. Equations are edited, never
traced again, so the context that typed them, such as a `shard_map`'s, is not needed.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var, primitives
from jax.sharding import NamedSharding

from jax_cutensor import _compat, _dtypes, _precision
from jax_cutensor._options import Options
from jax_cutensor._pair import Subscripts
from jax_cutensor._primitive.definition import contract_p
from jax_cutensor._spelling import Spelling


class _Term(NamedTuple):
    """An operand or the result of a pair, as a variable or literal of the jaxpr."""

    atom: Any
    modes: str
    conjugate: bool = False


def replace_dots(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any], options: Options
) -> list[JaxprEqn]:
    """Equations with the same `outputs`, in which pairs replace the dots they can."""
    if not any(map(_is_served, equations)):
        return list(equations)
    sole_readers = _sole_readers(equations, outputs)
    stored = _stored_variables(equations, outputs)
    views: dict[Var, JaxprEqn] = {}
    absorbed: set[JaxprEqn] = set()
    replaced = []
    for equation in equations:
        if equation in absorbed:
            continue
        if not _is_served(equation):
            if _is_view(equation):
                views[equation.outvars[0]] = equation
            replaced.append(equation)
            continue
        lhs, rhs, out = _terms(equation)
        for follower in _followers(equation, sole_readers, stored):
            out = _after(follower, out)
            absorbed.add(follower)
        lhs, rhs = _source(lhs, views), _source(rhs, views)
        replaced.extend(_pair_equations(equation, lhs, rhs, out, options))
    return _without_unread_views(replaced, outputs)


def _is_served(equation: JaxprEqn) -> bool:
    """Whether it is a dot that means the same as a pair."""
    if equation.primitive is not primitives.dot_general_p:
        return False
    types: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    lhs, rhs, out = (t.dtype for t in types)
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


def _precision_of(dot: JaxprEqn) -> _precision.Precision:
    # The dot read the configuration when it was bound, so `None` must not do so again.
    return _precision.parse(dot.params["precision"] or "default")


def _is_view(equation: JaxprEqn) -> bool:
    if equation.primitive is primitives.transpose_p:
        return True
    if equation.primitive is primitives.conj_p:
        return _dtypes.is_complex(equation.params["input_dtype"])
    return _is_cast(equation) and _holds_as_real_part(
        equation.outvars[0], equation.invars[0]
    )


def _takes_real_part(equation: JaxprEqn) -> bool:
    """Whether it is the cast that ends the derivative for a real operand."""
    return _is_cast(equation) and _holds_as_real_part(
        equation.invars[0], equation.outvars[0]
    )


def _is_cast(equation: JaxprEqn) -> bool:
    """Whether it converts a type, and does not also reshard."""
    if equation.primitive is not primitives.convert_element_type_p:
        return False
    types: list[Any] = [equation.invars[0].aval, equation.outvars[0].aval]
    return bool(types[0].sharding.spec == types[1].sharding.spec)


def _holds_as_real_part(whole: Any, part: Any) -> bool:
    wide, real = whole.aval.dtype, part.aval.dtype
    return _dtypes.is_complex(wide) and _dtypes.real_part(wide) == real


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _sole_readers(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any]
) -> dict[Var, JaxprEqn]:
    """For each variable that is read once and is not an output, what reads it."""
    reads = [
        (x, equation) for equation in equations for x in _variables(equation.invars)
    ]
    counts = collections.Counter([x for x, _ in reads] + _variables(outputs))
    return {x: equation for x, equation in reads if counts[x] == 1}


def _stored_variables(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any]
) -> set[Var]:
    """The variables that something other than a pair needs, perhaps through views."""
    stored = set(_variables(outputs))
    for equation in reversed(equations):
        is_folded = _is_view(equation) and equation.outvars[0] not in stored
        if not (is_folded or _is_served(equation)):
            stored.update(_variables(equation.invars))
    return stored


def _terms(dot: JaxprEqn) -> tuple[_Term, _Term, _Term]:
    atoms: list[Any] = [*dot.invars, *dot.outvars]
    dimensions = dot.params["dimension_numbers"]
    subscripts = Subscripts.of_dot(atoms[0].aval.ndim, atoms[1].aval.ndim, dimensions)
    lhs, rhs, out = map(_Term, atoms, subscripts)
    return lhs, rhs, out


def _spelling_of(dot: JaxprEqn) -> Spelling:
    lhs, rhs, _ = (term.modes for term in _terms(dot))
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    batch, summed = ("".join(lhs[axis] for axis in axes) for axes in (batch, summed))
    return Spelling(lhs, rhs, batch, summed)


def _source(operand: _Term, views: dict[Var, JaxprEqn]) -> _Term:
    """The operand before the views that lead to it."""
    atom, modes, conjugate = operand
    while isinstance(atom, Var) and (view := views.get(atom)):
        if view.primitive is primitives.transpose_p:
            origins = view.params["permutation"]
            modes = "".join(modes[origins.index(axis)] for axis in range(len(modes)))
        conjugate ^= view.primitive is primitives.conj_p
        atom = view.invars[0]
    return _Term(atom, modes, conjugate)


def _followers(
    dot: JaxprEqn, sole_readers: dict[Var, JaxprEqn], stored: set[Var]
) -> Iterator[JaxprEqn]:
    """The equations after a dot that its pair should do as it writes its result.

    Those that lead only to other pairs are left to them, but for the transpose that
    ends the dot's own einsum. A derivative follows that with the one that begins the
    next, and the tensor is best stored as its author ordered it: between the two.
    """
    last = dot
    while reader := sole_readers.get(last.outvars[0]):
        is_transpose = reader.primitive is primitives.transpose_p
        is_conjugation = reader.primitive is primitives.conj_p and _is_view(reader)
        ends_einsum = (
            is_transpose
            and last is dot
            and reader.source_info.name_stack == dot.source_info.name_stack
        )
        can_fold = is_transpose or is_conjugation or _takes_real_part(reader)
        if not (ends_einsum or (can_fold and last.outvars[0] in stored)):
            return
        yield reader
        last = reader


def _after(follower: JaxprEqn, result: _Term) -> _Term:
    modes = result.modes
    if follower.primitive is primitives.transpose_p:
        modes = "".join(modes[axis] for axis in follower.params["permutation"])
    conjugate = result.conjugate != (follower.primitive is primitives.conj_p)
    return _Term(follower.outvars[0], modes, conjugate)


def _pair_equations(
    dot: JaxprEqn, lhs: _Term, rhs: _Term, out: _Term, options: Options
) -> list[JaxprEqn]:
    """The pair, and a cast if its type is not that of the variable it defines."""
    left, right, wanted = lhs.atom.aval, rhs.atom.aval, out.atom.aval
    dtype = wanted.dtype
    if _dtypes.is_complex(dtype):  # A product of real operands stays real.
        dtype = _dtypes.at_width(dtype, left.dtype, right.dtype)
    params: dict[str, Any] = {
        "subscripts": Subscripts(lhs.modes, rhs.modes, out.modes),
        "conjugate": tuple(
            term.conjugate != out.conjugate and _dtypes.is_complex(term.atom.aval.dtype)
            for term in (lhs, rhs)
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
        params={**params, "options": options, "out_sharding": out_sharding},
    )
    natural = wanted.update(dtype=dtype, weak_type=left.weak_type and right.weak_type)
    if natural == wanted:
        return [pair]
    product = Var(natural)
    return [pair.replace(outvars=[product]), _compat.as_cast(pair, product)]


def _without_unread_views(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any]
) -> list[JaxprEqn]:
    """Outside `jit`, nothing else would stop them from running."""
    read = set(_variables(outputs))
    kept = []
    for equation in reversed(equations):
        if not _is_view(equation) or equation.outvars[0] in read:
            read.update(_variables(equation.invars))
            kept.append(equation)
    return kept[::-1]
