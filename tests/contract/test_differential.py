"""A slice of the differential run, and proof that it notices faults."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jax_cutensor
from jax_cutensor import _shim, contract
from jax_cutensor._algorithms.target import MODEST_MS
from jax_cutensor._hardware import NOMINAL
from jax_cutensor._pair import Pair, Tensor
from tests.differential import cases, check, workers
from tests.differential.cases import Case
from tests.helpers import FAMILIES, ROOT

pytestmark = pytest.mark.any_jax

DRAWN = [cases.draw(0, index, allow_large=True) for index in range(1000)]
SMALL = [case for case in DRAWN if not case.is_large]
# Few pairs are thin enough for the direct kernels, so more of their cases are taken.
SLICE = SMALL[:110] + [case for case in SMALL[110:] if case.family == "direct"][:10]
PRODUCT = Case("ij,jk->ik", ((5, 4), (4, 6)), ("complex64",) * 2, (False, True), "xla")
LONG_SUM = dataclasses.replace(PRODUCT, shapes=((5, 4001), (4001, 6)))


@pytest.mark.parametrize("case", SLICE, ids=lambda case: f"{case.index}-{case.route}")
def test_a_random_case(case):
    outcome = check.check(case)
    assert outcome.status == "passed", f"{case}\n{outcome.detail}"


def test_the_slice_has_gradients_on_every_route():
    assert {case.route for case in SLICE if case.has_vjp} == {*cases.ROUTES}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_slice_reaches_each_family_of_kernels(family):
    drawn = (case for case in SLICE if case.family == family)
    assert any(family in check.check(case).reached for case in drawn)


def test_large_cases_are_large_enough_to_be_tuned():
    large = [case for case in DRAWN if case.is_large]
    assert len(large) >= 5
    for case in large:
        tensors = (
            Tensor(term, tuple(map(case.extents.get, term)), jnp.dtype(dtype))
            for term, dtype in zip(case.terms, (*case.dtypes, case.dtype), strict=True)
        )
        assert NOMINAL.floor_ms(Pair(*tensors, case.precision)) >= MODEST_MS


def drop_conjugation(subscripts, a, b, **keywords):
    return contract(subscripts, a, b, **keywords | {"conjugate": None})


def drop_conjugation_in_gradient(subscripts, a, b, **keywords):
    wrong = drop_conjugation(subscripts, a, b, **keywords)
    return wrong + jax.lax.stop_gradient(contract(subscripts, a, b, **keywords) - wrong)


def lose_a_term(subscripts, a, b, **keywords):
    return contract(subscripts, a[:, 1:], b[1:], **keywords)


def round_to_tf32(subscripts, a, b, **keywords):
    real, imaginary = (jax.lax.reduce_precision(x, 8, 10) for x in (a.real, a.imag))
    return contract(subscripts, real + 1j * imaginary, b, **keywords)


def hide_non_finite(*arguments, **keywords):
    return jnp.nan_to_num(contract(*arguments, **keywords))


def spread_non_finite(*arguments, **keywords):
    result = contract(*arguments, **keywords)
    return result + (result.sum() - result.sum())


def widen_result(*arguments, **keywords):
    return contract(*arguments, **keywords).astype("complex128")


@pytest.mark.parametrize(
    ("fault", "case", "changes"),
    [
        (drop_conjugation, LONG_SUM, {}),
        (drop_conjugation_in_gradient, PRODUCT, {"has_vjp": True}),
        (lose_a_term, PRODUCT, {"dtypes": ("bfloat16",) * 2}),
        (lose_a_term, PRODUCT, {"dtypes": ("int32",) * 2}),
        (lose_a_term, LONG_SUM, {"dtypes": ("float32",) * 2, "precision": "highest"}),
        (lose_a_term, LONG_SUM, {"dtypes": ("complex128",) * 2}),
        (round_to_tf32, PRODUCT, {"precision": "highest"}),
        (hide_non_finite, PRODUCT, {"has_non_finite": True, "optimize": ((0, 1),)}),
        (spread_non_finite, PRODUCT, {"has_non_finite": True, "optimize": ((0, 1),)}),
        (widen_result, PRODUCT, {}),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, fault, case, changes):
    monkeypatch.setattr(check, "has_gpu", lambda: True)  # For its wider tolerances.
    case = dataclasses.replace(case, **changes)
    assert check.check(case).status == "passed"
    monkeypatch.setattr(jax_cutensor, "contract", fault)
    assert check.check(case).status == "wrong"


def test_tf32_is_allowed_by_default_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax_cutensor, "contract", round_to_tf32)
    for has_gpu, status in (True, "passed"), (False, "wrong"):
        monkeypatch.setattr(check, "has_gpu", lambda has_gpu=has_gpu: has_gpu)
        assert check.check(PRODUCT).status == status


def test_only_a_named_routes_refusal_is_excused():
    case = dataclasses.replace(PRODUCT, dtypes=("float32",) * 2, route="cutensor")
    refused = dataclasses.replace(case, precision="BF16_BF16_F32_X6")
    assert check.check(refused).status == "refused"
    assert check.check(dataclasses.replace(case, precision="exact")).status == "crashed"


def test_a_worker_that_dies_fails_its_case_and_is_replaced():
    worker = workers.Worker(patience=1e-3)
    try:
        outcome, _ = worker.check(PRODUCT)
        assert outcome.status == "crashed"
        assert worker.has_gpu.result() == bool(_shim.local_gpu())
    finally:
        worker.stop()


@pytest.mark.parametrize(
    ("patience", "status", "text"),
    [("120", 0, "PASSED: 1 of 1"), ("0.001", 1, "--seed 0 --first {} --count 1")],
)
def test_the_command(patience, status, text):
    index = next(case.index for case in SMALL if case.route == "xla")
    options = ["--first", str(index), "--count", "1", "--patience", patience]
    process = subprocess.run(
        [sys.executable, "-m", "tests.differential", *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == status, process.stdout + process.stderr
    assert text.format(index) in process.stdout
