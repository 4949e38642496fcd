"""The route that `auto` takes."""

import functools

import pytest

from jax_cutensor import contract
from tests.helpers import abstract, cuda_program, custom_calls


@pytest.mark.parametrize(
    ("subscripts", "shapes", "uses_cutensor"),
    [
        ("asb,ts->atb", [(2000, 4, 2000), (4, 4)], True),
        ("asb,ts->atb", [(20, 4, 20), (4, 4)], False),
        ("ijk,kl->ijl", [(200, 200, 200), (200, 200)], False),
        ("bji,bjk->bik", [(200, 200, 200)] * 2, False),
        ("ij,jk->kij", [(300, 300)] * 2, False),
        ("ijk,j->ki", [(300, 300, 300), (300,)], False),
        ("ikb,kjb->ijb", [(4, 4, 10**6)] * 2, False),
    ],
    ids=[
        "operator",
        "small",
        "matrices",
        "batched",
        "no sum",
        "vector",
        "batch innermost",
    ],
)
def test_auto(subscripts, shapes, uses_cutensor):
    program = cuda_program(
        functools.partial(contract, subscripts), *map(abstract, shapes)
    )
    assert len(custom_calls(program)) == uses_cutensor
    assert ("dot_general" in program) != uses_cutensor
