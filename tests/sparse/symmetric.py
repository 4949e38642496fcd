"""Seeded random tensors with legs, and their dense forms, all made in NumPy."""

import collections
import itertools

import jax
import numpy as np

from jax_cutensor import sparse
from tests.helpers import random

MODULI = [None, 2, (None, None), 3, (None, 2)]


def draw_charge(rng, modulus):
    if isinstance(modulus, tuple):
        return tuple(rng.integers(0, 2, len(modulus)).tolist())
    return int(rng.integers(-1, 2))


def draw_leg(rng, modulus, largest=3):
    """Its charges are in no order and may repeat, and its first section is empty."""
    charges = [draw_charge(rng, modulus) for _ in range(5)]
    extents = [0, *rng.integers(1, largest + 1, 4)]
    return sparse.Leg(charges, extents, rng.choice([1, -1]), modulus)


def charge_of(legs, block):
    moduli = np.atleast_1d(np.array(legs[0].modulus, object))
    parts = sum(
        leg.sign * np.atleast_1d(leg.charges[i])
        for leg, i in zip(legs, block, strict=True)
    )
    own = tuple(int(x % n if n else x) for x, n in zip(parts, moduli, strict=True))
    return own if isinstance(legs[0].modulus, tuple) else own[0]


def allowed(legs, total):
    every = itertools.product(*(range(len(leg.charges)) for leg in legs))
    return [block for block in every if charge_of(legs, block) == total]


def draw_tensor(rng, legs, dtype="float64", total=None):
    """By default its total is the charge that allows the second most blocks."""
    if total is None:
        blocks = itertools.product(*(range(1, len(leg.charges)) for leg in legs))
        counts = collections.Counter(charge_of(legs, block) for block in blocks)
        total, _ = counts.most_common(2)[-1]
    made = jax.eval_shape(lambda: sparse.random(jax.random.key(0), legs, total))
    data = random(made.data.shape, dtype, rng.integers(1 << 30))
    return jax.tree.map(lambda _: jax.device_put(data), made)


def dense(tensor):
    if not isinstance(tensor, sparse.BlockSparse):
        return np.asarray(tensor)
    array, rest = np.zeros(tensor.shape, tensor.dtype), np.asarray(tensor.data)
    edges = (np.cumsum([0, *extents]).tolist() for extents in tensor.sections)
    slices = [list(map(slice, x, x[1:])) for x in edges]
    for block in tensor.coordinates:
        view = array[*map(list.__getitem__, slices, block), ...]
        view[...], rest = rest[: view.size].reshape(view.shape), rest[view.size :]
    assert not rest.size
    return array


def of_blocks(*blocks):
    """A matrix with a sector for each of these."""
    heights, widths = zip(*(block.shape for block in blocks), strict=True)
    legs = [
        sparse.Leg(range(len(blocks)), heights),
        sparse.Leg(range(len(blocks)), widths, -1),
    ]
    data = jax.device_put(np.concatenate([block.ravel() for block in blocks]))
    made = jax.eval_shape(lambda: sparse.random(jax.random.key(0), legs))
    return jax.tree.map(lambda _: data, made)
