"""The nodes that are linear in a tensor, and which equations they are.

Rules ask for these kinds, and not for JAX's primitives. `modes.py` names their modes.
"""

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import NamedSharding
from opt_einsum import get_symbol

from jax_cutensor import _cost, _dtypes, _precision
from jax_cutensor._hardware import Hardware
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair, Subscripts
from jax_cutensor._primitive.adding import contract_add_p
from jax_cutensor._primitive.definition import contract_p, contract_pair, to_pair
from jax_cutensor._primitive.overwriting import shares_memory
from jax_cutensor._program.node import Node
from jax_cutensor._spelling import Spelling

# It gives the array of a variable or a literal.
ValueOf: TypeAlias = Callable[[Any], Any]
_Producer: TypeAlias = Callable[[Any], Node | None]


class View(Node):
    """A node that a pair can absorb, by reading its operand differently."""


class Reshape(View):
    """It changes only the shape, as adding an axis of size 1 does too."""


class Conjugation(View):
    """It conjugates a complex tensor."""


class Widening(View):
    """It casts a real tensor to the complex type of the same precision."""


class Permutation(View):
    """It moves entries, by reordering the axes."""

    @property
    def origins(self) -> tuple[int, ...]:
        """For each axis of the result, the axis of the operand."""
        return tuple(self.params["permutation"])


class RealPart(Node):
    """The reverse of a widening, which ends the derivative for a real operand."""


class Diagonal(Node):
    """It multiplies `operand` by a constant, perhaps through some earlier `steps`."""

    def __init__(
        self, equation: JaxprEqn, operand: Any, factor: complex, *steps: Node
    ) -> None:
        super().__init__(equation)
        self.operand, self.factor, self.steps = operand, factor, steps


class Sum(Node):
    """It adds or subtracts two tensors of its own type."""

    @property
    def terms(self) -> list[tuple[Any, int]]:
        """Each operand, with its sign."""
        return list(zip(self.inputs, (1, -1 if self.name == "sub" else 1), strict=True))


class Dense(Node):
    """A pair, which may also add its product to a third operand.

    Attributes:
      anchor: the node of the graph that gives its result. That is itself, unless the
        pair is only a reading of other nodes.
      is_implied: whether it is such a reading. It then has full precision.
    """

    def __init__(self, equation: JaxprEqn, anchor: Node | None = None) -> None:
        super().__init__(equation)
        self._anchor, self.is_implied = anchor, anchor is not None

    @property
    def anchor(self) -> Node:
        return self._anchor or self

    def written_ms(self, hardware: Hardware) -> float:
        """Its time as the program has it."""
        return _cost.pair_ms(self.pair, hardware)

    @functools.cached_property
    def pair(self) -> Pair:
        names = ("subscripts", "conjugate", "dtype", "precision")
        return to_pair(*self.types[:2], **{name: self.params[name] for name in names})

    @property
    def settings(self) -> tuple[Any, ...]:
        """What all the pairs that are merged must share."""
        width = _dtypes.real_part(self.params["dtype"])
        return width, self.params["options"], self.params["precision"]

    @property
    def adds(self) -> bool:
        return self.primitive is contract_add_p

    @property
    def can_relabel(self) -> bool:
        """Whether it may be given other modes."""
        return not self.adds and self.is_whole and not self.output.aval.weak_type

    @functools.cached_property
    def can_regroup(self) -> bool:
        """Whether it only multiplies, and so is associative.

        One that narrows its result, or takes its real part, does more. In 16 bits, a
        product of operators would too easily overflow.
        """
        if not self.can_relabel:
            return False
        lhs, rhs, out = (each.dtype for each in self.types)
        natural = _dtypes.at_width(_dtypes.common_width(lhs, rhs, out), lhs, rhs)
        is_served = self.pair.precision in _precision.SERVED
        return is_served and out == natural and out not in _dtypes.HALVES

    def contract(
        self, pair: Pair, lhs: jax.Array, rhs: jax.Array, **changes: Any
    ) -> jax.Array:
        """Traces another pair, with this one's other parameters but for `changes`."""
        given = self.params["out_sharding"]
        # A long chain's modes would otherwise reach messages as unprintable characters.
        modes = dict.fromkeys(pair.lhs.modes + pair.rhs.modes)
        names = {ord(mode): get_symbol(place) for place, mode in enumerate(modes)}
        own: dict[str, Any] = {
            "subscripts": pair.subscripts.renamed(),
            "conjugate": tuple(t.conjugate and t.is_complex for t in pair.tensors[:2]),
            "dtype": pair.out.dtype,
            "out_sharding": given and NamedSharding(given.mesh, jax.P()),
            "spelling": pair.spelling and pair.spelling.translated(names),
        }
        lhs, rhs = lax.reshape(lhs, pair.lhs.shape), lax.reshape(rhs, pair.rhs.shape)
        return contract_pair(lhs, rhs, **self.params | own | changes)


def pair_equation(
    like: Node,
    atoms: Sequence[Any],
    subscripts: Subscripts,
    options: Options,
    **changes: Any,
) -> JaxprEqn:
    """A pair of two operands and a result, at full precision but for `changes`."""
    result = atoms[2].aval
    mesh, spec = result.sharding.mesh, result.sharding.spec
    params = {
        "subscripts": subscripts,
        "conjugate": (False, False),
        "dtype": result.dtype,
        "precision": "highest",
        "spelling": changes.get("spelling") or Spelling.of_einsum(*subscripts),
        "options": options,
        "out_sharding": NamedSharding(mesh, spec) if mesh.explicit_axes else None,
        "merged": 1,
    }
    pair: JaxprEqn = like.equation.replace(
        primitive=contract_p,
        invars=[*atoms[:2]],
        outvars=[atoms[2]],
        params=params | changes,
    )
    return pair


def read(equation: JaxprEqn, producer: _Producer) -> Node:
    """The node for an equation, given those that come before it."""
    node = Node(equation)
    if node.primitive in (contract_p, contract_add_p):
        return Dense(equation)
    match node.name, node.types:
        case "transpose", _:
            return Permutation(equation)
        case "conj", _ if _dtypes.is_complex(node.params["input_dtype"]):
            return Conjugation(equation)
        case "reshape" | "squeeze", _ if shares_memory(equation):
            return Reshape(equation)
        case "broadcast_in_dim", [old, *_, new]:
            axes = list(node.params["broadcast_dimensions"])
            if math.prod(old.shape) == math.prod(new.shape) and axes == sorted(axes):
                return Reshape(equation)
        case "convert_element_type", [old, new] if _is_real_part(old, new):
            return (
                node if is_promoted(node.inputs[0], node.output) else Widening(equation)
            )
        case "convert_element_type", [old, new] if _is_real_part(new, old):
            return RealPart(equation)
        case "add" | "add_any" | "sub", [lhs, rhs, out] if lhs == rhs == out:
            return Sum(equation)
        case "neg", _:
            return Diagonal(equation, node.inputs[0], -1.0)
        case "mul" | "div", _:
            return _scaling(node, producer) or node
        case "complex", _:
            whole, steps = undivided(node, producer)
            if steps and (scaling := _scaling(whole, producer)):
                return Diagonal(equation, scaling.operand, scaling.factor, *steps)
    return node


def is_promoted(operand: Any, result: Any) -> bool:
    """Whether a weakly typed variable leads to another dtype, and a strong one.

    JAX then casts its cotangent back, and so gives that a weak type too.
    """
    old, new = operand.aval, result.aval
    is_weak = isinstance(operand, Var) and old.weak_type
    return bool(is_weak and old.dtype != new.dtype and not new.weak_type)


def _is_real_part(part: Any, whole: Any) -> bool:
    return bool(
        _dtypes.is_complex(whole.dtype)
        and _dtypes.real_part(whole.dtype) == part.dtype
        and part.sharding.spec == whole.sharding.spec
    )


def _scaling(node: Node, producer: _Producer) -> Diagonal | None:
    divides = node.name == "div"
    for array, given in [node.inputs] if divides else [node.inputs, node.inputs[::-1]]:
        factor = _before_it_varies(given, producer)
        is_number = isinstance(factor, Literal) and not given.aval.shape
        value = complex(factor.val) if is_number else 0
        if value and cmath.isfinite(value) and array.aval == node.output.aval:
            return Diagonal(node.equation, array, 1 / value if divides else value)
    return None


def _before_it_varies(atom: Any, producer: _Producer) -> Any:
    """Inside a `shard_map`, a constant is cast to the type of what it multiplies."""
    cast = producer(atom)
    if cast and cast.name == "convert_element_type":
        # Newer JAX converts its dtype afterwards, which may drop an imaginary part.
        cast = (
            None
            if _dtypes.is_complex(cast.types[0].dtype)
            else producer(cast.inputs[0])
        )
    return cast.inputs[0] if cast and cast.name == "pvary" else atom


def undivided(joining: Node, producer: _Producer) -> tuple[Node, list[Node]]:
    """Newer JAX scales a complex array by a real one a part at a time.

    For the node that joins the parts, this gives one that scales the whole, and the
    nodes before it. Any other node is returned as it is.
    """
    match [producer(x) for x in joining.inputs] if joining.name == "complex" else None:
        case [Node(name="mul" | "div") as x, Node() as y] if x.name == y.name:
            for side in range(1 + (x.name == "mul")):
                match producer(x.inputs[side]), producer(y.inputs[side]):
                    case Node(name="real") as re, Node(name="imag") as im:
                        first, second = x.inputs[1 - side], y.inputs[1 - side]
                        if re.inputs == im.inputs and _are_same(
                            first, second, producer
                        ):
                            inputs = [re.inputs[0], first]
                            whole = x.equation.replace(
                                invars=inputs, outvars=joining.outputs
                            )
                            return Node(whole), [x, y, re, im]
    return joining, []


def _are_same(first: Any, second: Any, producer: _Producer) -> bool:
    x, y = (_before_it_varies(atom, producer) for atom in (first, second))
    are_numbers = all(not isinstance(z, Var) and not z.aval.shape for z in (x, y))
    return bool(x.val == y.val) if are_numbers else x is y
