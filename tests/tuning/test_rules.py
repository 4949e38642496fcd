"""The route that `auto` takes when it does not measure, and has no kernels."""

import functools

import pytest

from jax_cutensor import contract, explain
from jax_cutensor._algorithms.direct import algorithm as direct
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.tiled import algorithm as tiled
from tests.helpers import abstract, cuda_program, custom_calls, raising

SHUFFLED = "abcdefghijklmnopqrst,Xk->tXrpnljhfdbsqomigeca"


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype", "route", "reason"),
    [
        ("asb,ts->atb", [(3000, 4, 3000), (4, 4)], "float32", "cutensor", "streams"),
        (
            "asbr,tusr->atbu",
            [(3000, 2, 3000, 2), (2,) * 4],
            "complex64",
            "cutensor",
            "streams",
        ),
        (
            "kdac,ikcd->ia",
            [(20, 150, 150, 150), (20, 20, 150, 150)],
            "float64",
            "cutensor",
            "copies",
        ),
        ("ts,sb->tb", [(4, 4), (4, 2**22)], "complex64", "cutensor", "too narrow"),
        ("ts,sb->tb", [(4, 4), (4, 2**23)], "float32", "xla", "plain"),
        (SHUFFLED, [(2,) * 20, (2, 2)], "float32", "cutensor", "compiling"),
        ("abs,ts->abt", [(2**16, 2**16, 2), (2, 2)], "float16", "cutensor", "too long"),
        (SHUFFLED, [(2,) * 20, (2, 2)], "complex64", "xla", "too quick"),
        ("asb,ts->atb", [(300, 4, 300), (4, 4)], "float32", "xla", "too quick"),
        ("asb,ts->atb", [(30, 4, 30), (4, 4)], "float32", "xla", "small"),
        ("ijk,kl->ijl", [(400, 400, 400), (400, 400)], "float32", "xla", "plain"),
        ("bji,bjk->bik", [(400, 400, 400)] * 2, "float32", "xla", "plain"),
        ("ij,jk->kij", [(400, 400)] * 2, "float32", "xla", "nothing is summed"),
        ("ijk,j->ki", [(400, 400, 400), (400,)], "float32", "xla", "matrix-vector"),
        (
            "ikb,kjb->ijb",
            [(4, 4, 10**7)] * 2,
            "float32",
            "xla",
            "no kernels",
        ),
        ("ikb,kjb->ijb", [(900, 900, 16)] * 2, "float64", "xla", "tensor's last axis"),
        (
            "asb,ts->bta",
            [(3000, 4, 3000), (4, 4)],
            "float32",
            "xla",
            "no kernels",
        ),
        ("akic,kjcb->ijab", [(90,) * 4] * 2, "float64", "xla", "only a measurement"),
    ],
)
def test_auto(subscripts, shapes, dtype, route, reason, no_gpu, monkeypatch):
    monkeypatch.setattr(direct, "ranked", lambda *_: [])
    monkeypatch.setattr(
        tiled, "candidates", raising(RefusedError("there are no kernels"))
    )
    operands = [abstract(shape, dtype) for shape in shapes]
    (step,) = explain(subscripts, *operands, precision="default").steps
    assert f"the rules say {route}" in step.reason
    assert reason in step.reason
    program = cuda_program(
        functools.partial(contract, subscripts, precision="default"), *operands
    )
    assert len(custom_calls(program)) == (route == "cutensor")


@pytest.mark.parametrize(
    "shapes", [[(3, 4, 5, 6), (6, 5, 7)], [(300, 400, 5, 60), (60, 5, 7)]]
)
def test_only_large_pairs_are_reshaped_for_xla(shapes, no_gpu):
    program = cuda_program(
        functools.partial(contract, "abcd,dce->abe"), *map(abstract, shapes)
    )
    assert "dot_general" in program
    assert ("reshape" in program) == (shapes[0][0] > 3)


def test_xla_sums_in_the_order_of_the_larger_operand(no_gpu):
    operands = abstract((60, 50, 7)), abstract((40_000, 50, 60))
    program = cuda_program(functools.partial(contract, "dce,acd->ae"), *operands)
    assert "contracting_dims = [1, 2] x [1, 0]" in program
