"""Finds a *region*: nodes that lead linearly from one state to another of its size.

A CNOT that is written with slices, a roll and a stack is one. The variables within a
region are *pieces*, and the small arrays that multiply or index them are *factors*.
"""

from typing import Any, NamedTuple

from jax.extend.core import Var

from jax_cutensor._program import movement
from jax_cutensor._program.graph import Graph
from jax_cutensor._program.linear import Dense, Widening, undivided
from jax_cutensor._program.movement import READS, UPDATES
from jax_cutensor._program.node import SMALLNESS, Node

SUMS = "add", "add_any", "sub"
NAMES = {*movement.NAMES, *SUMS, *UPDATES, *READS, "mul", "div", "neg", "select_n"}

# On a smaller state, XLA's fusions cost no more than building an operator would.
LEAST_ENTRIES = 1 << 14
_MOST_NODES = 128


class Factor(NamedTuple):
    """A small array, with the axes that it takes up in the operand that it becomes."""

    atom: Any
    axes: tuple[int, ...]


class Step(NamedTuple):
    """A node, with a piece or a factor for each of its operands."""

    node: Node
    operands: list[Any]

    @property
    def pieces(self) -> list[Any]:
        return [x for x in self.operands if isinstance(x, Var)]

    @property
    def factors(self) -> list[Factor]:
        return [x for x in self.operands if isinstance(x, Factor)]


class Region(NamedTuple):
    source: Any
    steps: list[Step]
    nodes: list[Node]  # Those of the graph, from the last back.

    @property
    def result(self) -> Any:
        return self.steps[-1].node.output


def region_into(last: Node, graph: Graph) -> Region | None:
    """The least region that ends in a node. Nothing else reads its pieces."""
    size = last.output.aval.size
    steps: dict[Node, Step] = {}
    pending: set[Any] = set()
    node: Node | None = last
    while node and len(steps) < _MOST_NODES:
        whole, parts = undivided(node, graph.producer)
        if node.barriers != last.barriers or not (step := _step(whole, last, graph)):
            break
        steps |= dict.fromkeys([node, *parts], step)
        if not all(graph.is_read_only_by(part.output, steps) for part in parts):
            break
        pending = pending.difference(node.outputs).union(step.pieces)
        if len(pending) == 1 and (source := next(iter(pending))).aval.size == size:
            return Region(
                source, [*{x.node: x for x in steps.values()}.values()][::-1], [*steps]
            )
        makers = (graph.producer(x, last) for x in pending)
        node = max(filter(None, makers), key=lambda x: x.place, default=None)
        if node and not all(
            graph.is_read_only_by(x, steps)
            and not any(x is y.atom for z in graph.readers(x) for y in steps[z].factors)
            for x in node.outputs
        ):
            break
    return None


def width_of(atom: Any) -> int:
    """The bits of a part of an entry, or 0 if no gate can have its dtype."""
    widths = {"float32": 32, "complex64": 32, "float64": 64, "complex128": 64}
    return widths.get(atom.aval.dtype.name, 0)


def _step(node: Node, last: Node, graph: Graph) -> Step | None:
    """The node as a step, if it is linear in its pieces."""
    if not (node.is_whole and node.outputs):
        return None
    width = width_of(last.output)
    if width_of(node.output) != width:
        return None
    factors = [factor_of(x, graph) for x in node.inputs]
    sizes = [factor.atom.aval.size for factor in factors]
    if isinstance(node, Dense):
        is_plain = node.can_regroup and node.params["options"] == graph.options
        places = [sizes.index(max(sizes))] if is_plain else []
    elif node.name == "mul":
        places = [sizes.index(max(sizes))]
    elif node.name in ("div", "neg", "scatter-mul", *READS) or isinstance(
        node, Widening
    ):
        places = [0]
    elif node.name in UPDATES:
        places = [0, 1 if node.name == "dynamic_update_slice" else 2]
    elif node.name in NAMES:
        places = list(range(node.name == "select_n", len(factors)))
    else:
        return None
    operands: list[Any] = list(factors)
    for place in places:
        if not _is_zero(factors[place], graph):
            operands[place] = node.inputs[place]
    step = Step(node, operands)
    is_valid = (
        step.pieces
        and all(isinstance(x, Var | Factor) for x in operands)  # No piece is a literal.
        and all(width_of(x) == width for x in step.pieces)
        and all(x.atom.aval.size * SMALLNESS <= last.sizes[-1] for x in step.factors)
    )
    return step if is_valid else None


def factor_of(atom: Any, graph: Graph) -> Factor:
    """The array before any broadcasts."""
    axes = tuple(range(atom.aval.ndim))
    while (node := graph.producer(atom)) and node.name == "broadcast_in_dim":
        if node.sizes[0] == node.sizes[-1]:
            break
        atom = node.inputs[0]
        axes = tuple(axes[n] for n in node.params["broadcast_dimensions"])
    return Factor(atom, axes)


def _is_zero(factor: Factor, graph: Graph) -> bool:
    value = graph.constant(factor.atom) if factor.atom.aval.size == 1 else None
    return value is not None and not value.any()
