"""Closed tensor networks, as `contract`'s subscripts and the operands' shapes."""

import itertools
import random

from opt_einsum import get_symbol

Network = tuple[str, list[tuple[int, ...]]]


def _closed(terms: list[list[object]], extent: int) -> Network:
    labels = dict.fromkeys(itertools.chain(*terms))
    symbols = dict(zip(labels, map(get_symbol, itertools.count()), strict=False))
    inputs = ("".join(symbols[label] for label in term) for term in terms)
    return ",".join(inputs) + "->", [(extent,) * len(term) for term in terms]


def square_lattice(side: int, bond: int) -> Network:
    """With open boundaries."""
    sites = list(itertools.product(range(side), repeat=2))
    terms: list[list[object]] = []
    for i, j in sites:
        neighbours = (i, j - 1), (i - 1, j), (i, j + 1), (i + 1, j)
        terms.append([frozenset([(i, j), n]) for n in neighbours if n in sites])
    return _closed(terms, bond)


def circuit_amplitude(side: int, tensors: int) -> Network:
    """Two-qubit gates on a square of qubits, between two product states."""
    wires = dict.fromkeys(itertools.product(range(side), repeat=2), 0)
    terms: list[list[object]] = [[(site, 0)] for site in wires]
    bonds = [(s, n) for s in wires for n in ((s[0] + 1, s[1]), (s[0], s[1] + 1))]
    bonds = [bond for bond in bonds if bond[1] in wires]
    random.Random(0).shuffle(bonds)
    for bond in itertools.islice(itertools.cycle(bonds), tensors - 2 * len(wires)):
        terms.append([(site, wires[site] + later) for later in (1, 0) for site in bond])
        wires.update({site: wires[site] + 1 for site in bond})
    return _closed(terms + [[wire] for wire in wires.items()], 2)
