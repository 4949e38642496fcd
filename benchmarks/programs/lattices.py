"""Tensor networks of several kinds, as `contract`'s subscripts and operands' shapes."""

import itertools
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opt_einsum import get_symbol

Network = tuple[str, list[tuple[int, ...]]]


def _network(
    terms: Sequence[Sequence[Hashable]],
    extent: Callable[[Any], int],
    output: Sequence[Hashable] = (),
) -> Network:
    labels = dict.fromkeys(itertools.chain(*terms))
    symbols = dict(zip(labels, map(get_symbol, itertools.count()), strict=False))
    *inputs, out = ("".join(map(symbols.__getitem__, t)) for t in (*terms, output))
    return f"{','.join(inputs)}->{out}", [tuple(map(extent, term)) for term in terms]


def _bonds(side: int, dimensions: int) -> dict[tuple[int, ...], list[Hashable]]:
    """For each site of a lattice with open boundaries, its bonds to its neighbours."""
    sites = list(itertools.product(range(side), repeat=dimensions))
    return {
        site: [
            frozenset([site, (*site[:axis], site[axis] + step, *site[axis + 1 :])])
            for step in (-1, 1)
            for axis in reversed(range(dimensions))
            if 0 <= site[axis] + step < side
        ]
        for site in sites
    }


def square_lattice(side: int, bond: int) -> Network:
    return _network(list(_bonds(side, 2).values()), lambda _: bond)


def cubic_lattice(side: int, bond: int) -> Network:
    return _network(list(_bonds(side, 3).values()), lambda _: bond)


def peps_norm(side: int, bond: int) -> Network:
    """Two square lattices, joined at each site by an axis of extent 2."""
    terms = [
        [("site", site), *((layer, each) for each in bonds)]
        for layer in ("ket", "bra")
        for site, bonds in _bonds(side, 2).items()
    ]
    return _network(terms, lambda label: 2 if label[0] == "site" else bond)


def mps_expectation(sites: int, bond: int, operator_bond: int = 5) -> Network:
    """⟨ψ|H|ψ⟩ on an open chain of spins, listed as the ket, the MPO and the bra."""
    layers = {"ket": ["up"], "operator": ["down", "up"], "bra": ["down"]}
    terms = [
        [(layer, n) for n in (site, site + 1) if 0 < n < sites]
        + [(spin, site) for spin in spins]
        for layer, spins in layers.items()
        for site in range(sites)
    ]
    extents = {"ket": bond, "bra": bond, "operator": operator_bond}
    return _network(terms, lambda label: extents.get(label[0], 2))


def circuit_amplitude(side: int, tensors: int) -> Network:
    """Two-qubit gates on a square of qubits, between two product states."""
    wires = dict.fromkeys(itertools.product(range(side), repeat=2), 0)
    terms: list[list[Hashable]] = [[(site, 0)] for site in wires]
    bonds = [(s, n) for s in wires for n in ((s[0] + 1, s[1]), (s[0], s[1] + 1))]
    bonds = [bond for bond in bonds if bond[1] in wires]
    random.Random(0).shuffle(bonds)
    for bond in itertools.islice(itertools.cycle(bonds), tensors - 2 * len(wires)):
        terms.append([(site, wires[site] + later) for later in (1, 0) for site in bond])
        wires.update({site: wires[site] + 1 for site in bond})
    return _network(terms + [[wire] for wire in wires.items()], lambda _: 2)


def gate_layer(qubits: int, width: int) -> Network:
    """A state vector, and gates of that width side by side on all its qubits."""
    before, after = ([(time, q) for q in range(qubits)] for time in range(2))
    gates = [after[q : q + width] + before[q : q + width] for q in range(qubits)]
    return _network([before, *gates[::width]], lambda _: 2, after)


def random_graph(tensors: int, bond: int, seed: int = 0) -> Network:
    """Tensors of three axes, which are joined at random."""
    ends = [*range(3 * tensors // 2)] * 2
    random.Random(seed).shuffle(ends)
    return _network([ends[n : n + 3] for n in range(0, len(ends), 3)], lambda _: bond)


def spin_glass(spins: int, couplings: int, batch: int, seed: int = 0) -> Network:
    """A batch of partition functions. Each spin is a hyper-edge of its couplings."""
    rng = random.Random(seed)
    terms = [["batch", *rng.sample(range(spins), 2)] for _ in range(couplings)]
    return _network(terms, lambda label: batch if label == "batch" else 2, ["batch"])
