"""A dense reference for fermionic networks, with signs from Jordan-Wigner matrices.

Each axis of each operand is a mode of its own. An odd state creates a fermion in it,
and a summed label removes those of its bra and its ket.
"""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import scipy.sparse


@functools.cache
def creators(count):
    string, raising = scipy.sparse.diags([1.0, -1]), np.eye(2, k=-1)
    rows = (
        [*[string] * n, raising, scipy.sparse.eye(2 ** (count - n - 1))]
        for n in range(count)
    )
    # Importing quimb would replace the products of a `csr_matrix` with its own.
    products = (functools.reduce(scipy.sparse.kron, row) for row in rows)
    return list(map(scipy.sparse.csr_array, products))


def parities(leg):
    """Those of each of its states."""
    marked = np.reshape(leg.charges, (len(leg.charges), -1)) * leg.fermionic
    return np.repeat(marked.sum(1) % 2, leg.extents)


def signs(inputs, output, legs):
    """The labels, and the sign of each term of the sum over all their states."""
    axes, legs = "".join(inputs), [leg for own in legs for leg in own]
    labels, create = sorted(set(axes)), creators(len(axes))
    modes = np.random.default_rng(0).permutation(len(axes))

    def state(places):
        vector = np.eye(1, 2 ** len(axes))[0]
        for place in reversed(places):
            vector = create[modes[place]] @ vector
        return vector

    table = np.zeros((2,) * len(labels))
    for bits in itertools.product((0, 1), repeat=len(labels)):
        odd = list(itertools.compress(labels, bits))
        vector = state([n for n, label in enumerate(axes) if label in odd])
        for label in set(odd) - set(output):
            ends = [n for n, other in enumerate(axes) if other == label]
            bra, ket = sorted(ends, key=lambda n: legs[n].sign)
            vector = create[modes[ket]].T @ (create[modes[bra]].T @ vector)
        table[bits] = state([axes.index(x) for x in output if x in odd]) @ vector
    places = (parities(legs[axes.index(label)]) for label in labels)
    return "".join(labels), table[np.ix_(*places)]


def contract(subscripts, legs, arrays):
    *inputs, output = subscripts.replace("->", ",").split(",")
    labels, table = signs(inputs, output, legs)
    return jnp.einsum(f"{','.join(inputs)},{labels}->{output}", *arrays, table)
