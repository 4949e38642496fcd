"""The default path of a small network, against every order of contraction."""

import itertools
import math
import random

import pytest

from jax_cutensor import explain
from tests.helpers import abstract

pytestmark = pytest.mark.any_jax

TERMS_PER_ELEMENT = 112  # As the manual defines a path's cost.


def default_cost(terms, output, extents):
    types = [abstract(tuple(map(extents.get, term)), "float32") for term in terms]
    steps = explain(f"{','.join(terms)}->{output}", *types).steps
    return sum(
        step.flops // 2 + TERMS_PER_ELEMENT * step.result_bytes // 4
        for step in steps
        if len(step.operands) == 2
    )


def least_cost(terms, output, extents):
    """Tries every pair of tensors as the next step."""

    def size(labels):
        return math.prod(map(extents.get, labels))

    def needed(labels, others):
        return set(labels) & set(output).union(*others)

    def costs(tensors):
        for i, j in itertools.combinations(range(len(tensors)), 2):
            others = [x for k, x in enumerate(tensors) if k not in (i, j)]
            both = tensors[i] | tensors[j]
            product = needed(both, others)
            rest = min(costs([*others, product]), default=0)
            yield size(both) + TERMS_PER_ELEMENT * size(product) + rest

    return min(
        costs([needed(x, terms[:i] + terms[i + 1 :]) for i, x in enumerate(terms)])
    )


def small_network(rng):
    """It may have labels on every tensor, equal tensors, scalars and separate parts."""
    labels = "abcdef"[: rng.randint(2, 6)]
    everywhere = rng.choice(["", "", "y", "yz"])
    terms = [
        "".join(rng.choices(labels, k=rng.randint(0, 3))) + everywhere
        for _ in range(rng.choice([3, 3, 4, 4, 5, 5, 6]))
    ]
    used = sorted(set("".join(terms)))
    output = "".join(rng.sample(used, min(len(used), rng.randint(0, 2))))
    return terms, output, {label: rng.choice([1, 2, 5, 16, 128]) for label in used}


def test_labels_on_every_operand():
    network = ["dca", "cd", "dac"], "", {"a": 512, "c": 16, "d": 512}
    assert default_cost(*network) == least_cost(*network)


@pytest.mark.parametrize("seed", range(4))
def test_no_order_is_cheaper(seed):
    rng = random.Random(seed)
    for _ in range(25):
        network = small_network(rng)
        assert default_cost(*network) == least_cost(*network), network
