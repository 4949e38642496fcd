"""Runs one case, as one program, and judges what it gives."""

import contextlib
import re
import traceback
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutensor
from jax_cutensor import _shim
from jax_cutensor._algorithms.bench import _UNTUNED
from tests import stand_in
from tests.differential import cases, reference
from tests.helpers import custom_calls, favouring, kernel_calls, widen


class Outcome(NamedTuple):
    status: str  # "passed", "refused", "wrong" or "crashed".
    detail: str = ""
    reached: tuple[str, ...] = ()  # Which of "cutensor", "direct" and "tiled" it calls.
    strain: float = 0.0  # The largest error, as a share of its tolerance.


def has_gpu():
    return _shim.local_gpu() is not None


def check(case):
    try:
        operands, cotangent = cases.arrays(case)
        outputs, reached = _run(case, operands, cotangent)
        return _judge(case, operands, cotangent, outputs)._replace(reached=reached)
    except Exception as error:
        refusal = f"route={case.route!r} cannot run this contraction"
        if isinstance(error, ValueError) and str(error).startswith(refusal):
            return Outcome("refused", str(error))
        return Outcome("crashed", traceback.format_exc(limit=-4))


def _transformed(case, function):
    """From the operands and a cotangent, to the result and the operands' cotangents."""
    if case.in_axes is not None:
        function = jax.vmap(function, case.in_axes)

    def program(operands, cotangent):
        if not case.has_vjp:
            return [function(*operands)]
        result, pull_back = jax.vjp(function, *operands)
        cotangents = pull_back(cotangent.astype(result.dtype))
        return [result, *(cotangents[index] for index in case.differentiated)]

    return jax.jit(program)


def _run(case, operands, cotangent):
    def contract(*operands):
        return jax_cutensor.contract(
            case.subscripts,
            *operands,
            optimize=case.optimize,
            precision=case.precision,
            preferred_element_type=case.preferred,
            conjugate=case.conjugate,
            max_intermediate_bytes=case.max_intermediate_bytes,
        )

    with contextlib.ExitStack() as stack:
        if case.route in ("cutensor", "kernel") and not has_gpu():
            monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
            stack.enter_context(stand_in.activate(monkeypatch))
        if case.family:
            stack.enter_context(favouring(case.family))
        stack.enter_context(jax_cutensor.options(route=case.route))
        lowered = _transformed(case, contract).lower(operands, cotangent)
        outputs = jax.device_get(lowered.compile(_UNTUNED)(operands, cotangent))
    text = lowered.as_text()
    reached = {*map(_family, kernel_calls(text))}
    return outputs, (*["cutensor"] * bool(custom_calls(text)), *sorted(reached))


def _family(call):
    """As in the shim, the length of a kernel's geometry tells."""
    geometry = re.search(r'geometry = "(.*?)"', call)[1]
    length = len(re.findall(r"\\[0-9A-F]{2}|\\?.", geometry))
    return {1068: "direct", 3584: "tiled"}[length]


def _finite_in_jnp(case, operands, cotangent):
    """Nothing overflows, so the width does not matter, and nor does conjugation."""

    def einsum(*operands):
        return jnp.einsum(case.subscripts, *operands, optimize=list(case.optimize))

    if case.has_vjp:
        cotangent = widen(cotangent if case.preferred is None else cotangent.real)
    with jax.default_device(jax.devices("cpu")[0]):
        outputs = _transformed(case, einsum)(list(map(widen, operands)), cotangent)
    return [np.isfinite(np.asarray(output)) for output in outputs]


def _judge(case, operands, cotangent, outputs):
    has_tf32 = has_gpu() or case.route == "kernel"  # The stand-in has tensor cores.
    expected = reference.expectations(case, operands, cotangent, has_tf32=has_tf32)
    finite = [True] * len(outputs)
    if case.has_non_finite:
        finite = _finite_in_jnp(case, operands, cotangent)

    strain = 0.0
    for got, wanted, is_finite in zip(outputs, expected, finite, strict=True):
        name, dtype, value, tolerance = wanted
        if (got.dtype, got.shape) != (dtype, value.shape):
            types = f"{got.dtype}{got.shape}, not {dtype}{value.shape}"
            return Outcome("wrong", f"{name} is {types}")
        if dtype.kind in "biu":
            is_wrong = got != value
        else:
            error = np.abs(np.where(np.isfinite(got), widen(got), value) - value)
            is_wrong = (np.isfinite(got) != is_finite) | (error > tolerance)
            strain = max(strain, np.max(error / (tolerance + 1e-300), initial=0))
        if is_wrong.any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            right = np.where(is_finite, value, np.nan)[at]
            margin = np.broadcast_to(tolerance, got.shape)[at]
            return Outcome(
                "wrong",
                f"{name} is wrong in {is_wrong.sum()} of {got.size} elements. At {at} "
                f"it is {got[at]}, not {right} within {margin:.3g}.",
            )
    return Outcome("passed", strain=float(strain))
