"""A jaxpr as a graph, which is read once, edited by rules, and written back once."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.sharding import AxisType

from jax_cutensor._algorithms.target import Target
from jax_cutensor._hardware import Hardware
from jax_cutensor._options import Options
from jax_cutensor._program import hijax, linear, opaque
from jax_cutensor._program.constants import (
    MOST_ENTRIES,
    UNKNOWN_CALLER,
    Caller,
    Constant,
    computed,
    constants_of,
    is_small,
    on_the_host,
)
from jax_cutensor._program.node import Node, donates, variables

T = TypeVar("T")


class Rule(NamedTuple):
    """`edit(node, graph)` is called for each node of a kind, or of a primitive.

    Attributes:
      is_linear: whether its result is still written as linear in each operand. One that
        stacks or measures operands is not, and JAX could not transpose it.
    """

    pattern: type[Node] | Primitive
    edit: Callable[[Any, "Graph"], None]
    runs_backwards: bool = False
    is_linear: bool = True

    def matches(self, node: Node) -> bool:
        if isinstance(self.pattern, Primitive):
            return node.primitive is self.pattern
        return isinstance(node, self.pattern)


class Graph:
    """The nodes of one jaxpr, in order, and which defines or reads each variable.

    Attributes:
      constants: the jaxpr's constants that are not traced. A value is `None` if only
        the jaxpr's caller has it.
      has_donation: whether any node deletes an array. Equal arrays then stay apart.
    """

    def __init__(
        self,
        equations: Iterable[JaxprEqn],
        outputs: Sequence[Any],
        options: Options,
        constants: Mapping[Var, Any] | None = None,
        caller: Caller = UNKNOWN_CALLER,
    ) -> None:
        self.constants, self.caller = dict(constants or {}), caller
        self._values: dict[Var, np.ndarray | None] = {}
        self._holders: dict[Constant, Var] = {}
        self.outputs, self.options = set(variables(outputs)), options
        self._nodes: dict[Node, None] = {}
        self._producers: dict[Var, Node] = {}
        self._readers: dict[Var, dict[Node, None]] = collections.defaultdict(dict)
        self._analyses: dict[Any, Any] = {}
        self._is_edited = False
        donations = barriers = 0
        for place, equation in enumerate(equations):
            deletes = donates(equation)
            donations += deletes
            barriers += deletes or bool(equation.effects)
            self._add(equation, place, donations, barriers)
        self.has_donation = donations > 0

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes)

    def __reversed__(self) -> Iterator[Node]:
        return reversed(self._nodes)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    @functools.cached_property
    def hardware(self) -> Hardware:
        return Target.on(jax.devices(), self.options).hardware

    def flattened(self, opens: Callable[[Node], bool]) -> "Graph":
        """A copy in which the calls that `opens` picks are inlined."""
        equations = (equation for node in self for equation in node.inlined(opens))
        return Graph(equations, list(self.outputs), self.options)

    def evaluate(self, atom: Any, values: dict[Var, Any], **changes: Any) -> Any:
        """Traces a variable from earlier ones, with `changes` to any pairs."""
        if not isinstance(atom, Var):
            return jnp.asarray(
                atom.val, None if atom.aval.weak_type else atom.aval.dtype
            )
        if atom not in values:
            node = self._producers[atom]
            params = (
                node.params | changes if isinstance(node, linear.Dense) else node.params
            )
            operands = [self.evaluate(x, values, **changes) for x in node.inputs]
            results = jax.tree.leaves(node.primitive.bind(*operands, **params))
            values |= zip(node.outputs, results, strict=True)
        return values[atom]

    def constant(self, atom: Any) -> np.ndarray | None:
        """The value of a small array, if it is known before the program runs."""
        if not isinstance(atom, Var):
            return np.asarray(atom.val, atom.aval.dtype)
        pending: list[Any] = [atom]
        while pending:
            if (x := pending.pop()) in self._values:
                continue
            node = self.producer(x)
            if x in self.constants and x.aval.size <= MOST_ENTRIES:
                self._values[x] = on_the_host(self.constants[x], x.aval)
            elif not (node and is_small(node)):
                self._values[x] = None
            elif missing := [
                y for y in variables(node.inputs) if y not in self._values
            ]:
                pending += [x, *missing]
            else:
                values = self._computed(node) or [None] * len(node.outputs)
                self._values |= zip(node.outputs, values, strict=True)
        return self._values[atom]

    def _computed(self, node: Node) -> Sequence[np.ndarray | None]:
        values: list[Any] = list(map(self.constant, node.inputs))
        if isinstance(function := node.params.get("function"), Constant):
            return [function.array]
        if any(value is None for value in values):
            return ()
        if node.name != "jit":
            return computed(node, *values)
        body, given = node.params["jaxpr"].jaxpr, constants_of(node.params["jaxpr"])
        given |= zip(body.invars, values, strict=True)
        inner = Graph(body.eqns, body.outvars, self.options, given)
        return list(map(inner.constant, body.outvars))

    def traced(
        self,
        like: Node,
        function: Callable[[Callable[[Any], Any]], Sequence[jax.Array]],
        inputs: Iterable[Any],
        outputs: Sequence[Var],
    ) -> list[JaxprEqn]:
        """The equations with which `function` defines `outputs`, in a node's place.

        It is given a function from each of `inputs` to its array.
        """
        inputs = list(dict.fromkeys(variables(inputs)))

        def with_own_results(*arrays: jax.Array) -> list[jax.Array]:
            values = dict(zip(inputs, arrays, strict=True))
            results, taken = [], set(map(id, arrays))
            for result in function(functools.partial(self.evaluate, values=values)):
                is_own = isinstance(result, jax.core.Tracer) and id(result) not in taken
                results.append(result if is_own else jnp.asarray(result).copy())
                taken.add(id(result))
            return results

        with like.equation.ctx.manager:
            closed = _jaxpr_of(with_own_results, [x.aval for x in inputs])
        jaxpr = closed.jaxpr
        renamed = {x: Var(x.aval) for equation in jaxpr.eqns for x in equation.outvars}
        holders = [self._holder(np.asarray(x), like) for x in closed.consts]
        ends: list[Any] = [*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars]
        renamed |= zip(ends, [*holders, *inputs, *outputs], strict=True)
        return [like.adopted(equation, renamed) for equation in jaxpr.eqns]

    def _holder(self, array: np.ndarray, like: Node) -> Var:
        """The variable of a new constant, which equal ones share."""
        constant = Constant.of(array)
        if not self.producer(self._holders.get(constant)):
            with like.equation.ctx.manager:
                (made,) = jax.make_jaxpr(lambda: opaque.constant(constant))().eqns
            node = self._add(made, like.place, like.donations, like.barriers)
            self._holders[constant] = node.output
        return self._holders[constant]

    def producer(self, atom: Any, near: Node | None = None) -> Node | None:
        """What defines a variable, unless a barrier parts that from `near`."""
        node = self._producers.get(atom) if isinstance(atom, Var) else None
        return node if node and (near is None or _may_meet(node, near)) else None

    def is_read_only_by(self, atom: Any, nodes: Collection[Node]) -> bool:
        """Whether a variable need not exist once these nodes are gone."""
        is_inner = isinstance(atom, Var) and atom not in self.outputs
        return is_inner and all(reader in nodes for reader in self._readers[atom])

    def readers(self, variable: Var) -> list[Node]:
        return list(self._readers[variable])

    def sole_reader(self, variable: Var, near: Node) -> Node | None:
        """What reads the variable, if it is read once and is not an output."""
        if len(self._readers[variable]) != 1 or variable in self.outputs:
            return None
        (node,) = self._readers[variable]
        is_once = sum(x is variable for x in node.inputs) == 1
        return node if is_once and _may_meet(node, near) else None

    def analysis(self, analyse: Callable[["Graph"], T]) -> T:
        """A fact about the whole graph, which is worked out once for each rule."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        result: T = self._analyses[analyse]
        return result

    def apply(self, rules: Iterable[Rule]) -> "Graph":
        """Shows each rule in turn the nodes that it matches."""
        for rule in rules:
            nodes = list(filter(rule.matches, self))
            for node in reversed(nodes) if rule.runs_backwards else nodes:
                if node in self:
                    rule.edit(node, self)
            self._analyses.clear()
            if self._is_edited:
                self._sort()
        return self

    def replace(
        self, node: Node, equations: Iterable[JaxprEqn], *others: Node
    ) -> list[Node]:
        """Puts equations in a node's place, and returns their nodes.

        They also displace `others`, and any node that defines one of their variables.
        What is then unread is dropped, since outside `jit` nothing else would drop it.
        """
        equations, self._is_edited = list(equations), True
        rivals = (self._producers.get(x) for each in equations for x in each.outvars)
        gone = [*dict.fromkeys([node, *others, *filter(None, rivals)])]
        for each in gone:
            self._remove(each)
        new = [
            self._add(x, node.place, node.donations, node.barriers) for x in equations
        ]
        while gone:
            for source in map(self.producer, gone.pop().inputs):
                if source and self._is_idle(source):
                    self._remove(source)
                    gone.append(source)
        return new

    def rewire(self, node: Node, others: Mapping[Var, Var]) -> None:
        """Makes a node read other variables, which have the same values."""
        inputs = [others.get(x, x) if isinstance(x, Var) else x for x in node.inputs]
        self.replace(node, [node.equation.replace(invars=inputs)])

    def _add(self, equation: JaxprEqn, *position: int) -> Node:
        node = linear.read(equation, self.producer)
        node.place, node.donations, node.barriers = position
        self._nodes[node] = None
        self._producers |= dict.fromkeys(node.outputs, node)
        for variable in variables(node.inputs):
            self._readers[variable][node] = None
        return node

    def _remove(self, node: Node) -> None:
        del self._nodes[node]
        for variable in node.outputs:
            del self._producers[variable]
        for variable in variables(node.inputs):
            self._readers[variable].pop(node, None)

    def _is_idle(self, node: Node) -> bool:
        is_read = any(self._readers[x] or x in self.outputs for x in node.outputs)
        return not (is_read or node.equation.effects or donates(node.equation))

    def _sort(self) -> None:
        """Orders the nodes by place, and moves up any that are needed before that."""
        pending = sorted(self, key=lambda node: node.place)[::-1]
        placed: dict[Node, None] = {}
        while pending:
            sources = map(self.producer, pending[-1].inputs)
            if missing := [each for each in sources if each and each not in placed]:
                pending += reversed(missing)
            elif (node := pending.pop()) not in placed:
                node.place, placed[node] = len(placed), None
        self._nodes, self._is_edited = placed, False


def _jaxpr_of(function: Callable[..., Any], types: Sequence[Any]) -> Any:
    """JAX follows the mesh axes that an array varies over only in a `shard_map`.

    The one that gave these types is no longer active, so another stands in for it.
    """
    found: list[Any] = []

    def trace() -> None:
        # The jaxprs around it are marked as holding no high-level primitive.
        found.append(hijax.expanded(jax.make_jaxpr(function)(*types)))

    if not any(each.manual_axis_type.varying for each in types):
        trace()
        return found[0]
    mesh = jax.sharding.get_abstract_mesh()
    outer = mesh.update_axis_types(dict.fromkeys(mesh.manual_axes, AxisType.Explicit))
    with jax.sharding.use_abstract_mesh(outer):
        axes = {*mesh.manual_axes}
        jax.eval_shape(
            jax.shard_map(trace, in_specs=(), out_specs=None, axis_names=axes)
        )
    return found[0]


def _may_meet(first: Node, second: Node) -> bool:
    """No work moves past a donation, and only a view moves past a side effect."""
    has_view = isinstance(first, linear.View) or isinstance(second, linear.View)
    return first.donations == second.donations and (
        first.barriers == second.barriers or has_view
    )
