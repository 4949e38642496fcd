import collections
import contextlib
import itertools
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor._algorithms import bench
from jax_cutensor._algorithms.direct import algorithm as direct
from jax_cutensor._algorithms.kernels.product import Product
from jax_cutensor._algorithms.tiled import algorithm as tiled
from jax_cutensor._algorithms.tiled import search
from jax_cutensor._hardware import NOMINAL, Hardware
from jax_cutensor._pair import Pair, Tensor
from jax_cutensor._program.rules import chains
from jax_cutensor._shim import CALL_TARGET, KERNEL_CALL_TARGET, Properties
from jax_cutensor._tuning import store

ROOT = Path(__file__).parent.parent
MIB = 1 << 20
PAIR = "cutensor_contract"  # The name of our primitive.
FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
H200 = Properties(9, 0, 132, 228 << 10, 1_980_000, 3_201_000, 6016, 60 << 20, 2)
# The capability, the SMs, the shared memory of each, the clock, the bandwidth and L2,
# and then the ratio of float64 and the slowdown of the tensor cores.
CARDS = {
    "A100": Hardware(80, 108, 164 << 10, 1.41e6, 2.04e9, 40 * MIB),
    "RTX 3090": Hardware(86, 82, 100 << 10, 1.70e6, 0.94e9, 6 * MIB, 64, 2),
    "RTX 4090": Hardware(89, 128, 100 << 10, 2.52e6, 1.01e9, 72 * MIB, 64, 2),
    "H100": Hardware(90, 132, 228 << 10, 1.98e6, 3.35e9, 50 * MIB),
    "B200": Hardware(100, 148, 228 << 10, 1.97e6, 7.67e9, 126 * MIB),
    "RTX 5090": Hardware(120, 170, 100 << 10, 2.41e6, 1.79e9, 96 * MIB, 64, 2),
}
FAMILIES = {"direct": direct.Direct, "tiled": tiled.Tiled}
CONJUGATIONS = list(itertools.product([False, True], repeat=2))

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs the shim")

# JAX's caches must tell a program that was lowered under `favouring` from the others.
_favoured = jax.make_user_context(None)


def random(shape, dtype="float64", seed=0):
    """A NumPy array, so that making it compiles nothing."""
    rng = np.random.default_rng([seed, *shape])
    dtype = jnp.dtype(dtype)
    if dtype.kind in "biu":
        return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 4, shape), dtype)
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def operands(shapes, dtypes="float64"):
    if isinstance(dtypes, str):
        dtypes = [dtypes] * len(shapes)
    return [
        random(*spec, seed)
        for seed, spec in enumerate(zip(shapes, dtypes, strict=True))
    ]


def widen(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def reference(subscripts, *arrays, conjugate=None):
    """`numpy.einsum` in 64 bits."""
    flags = conjugate or [False] * len(arrays)
    wide = [
        widen(x).conj() if flag else widen(x)
        for x, flag in zip(arrays, flags, strict=True)
    ]
    return np.einsum(subscripts, *wide)


def assert_close(actual, expected, tolerance=None):
    """Compares pytrees, relative to the largest entry of each leaf."""
    for got, wanted in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        assert np.shape(got) == np.shape(wanted)
        relative = tolerance
        if relative is None and jnp.issubdtype(got.dtype, jnp.inexact):
            relative = float(jnp.finfo(got.dtype).eps) * (
                2 if got.dtype.itemsize == 2 else 100
            )
        scale = np.max(np.abs(widen(wanted)), initial=1.0)
        np.testing.assert_allclose(
            widen(got),
            widen(wanted),
            rtol=0,
            atol=(relative or 0) * scale,
            equal_nan=False,
        )


def equations(function, *arguments, usual=False):
    """Those that `function` traces to, nested ones too.

    The `usual` ones leave out what runs only if a check of some operators fails.
    """

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            bodies = list(jax.extend.core.jaxprs_in_params(equation.params))
            for inner in bodies[usual and equation.primitive.name == "cond" :]:
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(function)(*arguments).jaxpr))


def primitives(function, *arguments):
    return [equation.primitive.name for equation in equations(function, *arguments)]


def merged_away(function, *arguments):
    """How many fewer pairs it has for the merging of chains and observables."""
    found = equations(function, *arguments)
    return sum(e.params.get("merged", 1) - 1 for e in found)


def checking_for_free():
    """Lets small states and short chains stand for those that repay a check."""
    return mock.patch.multiple(chains, _CHECK_MS=0, _FEWEST_SAVED_BY_A_CHECK=0)


def with_gradients(function):
    """Adds the arguments' cotangents. The result serves as its own."""

    def run(*arrays):
        result, pullback = jax.vjp(function, *arrays)
        return result, pullback(result)

    return run


def optimised(function):
    """`jit`, with the optimiser that conftest.py turns off, for what runs for long."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 3})


def abstract(shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def canonical_pair(subscripts, shapes, dtypes, precision="default"):
    lhs, rhs, out = subscripts.replace("->", ",").split(",")
    extents = dict(zip(lhs + rhs, (*shapes[0], *shapes[1]), strict=True))
    types = [*map(jnp.dtype, dtypes), jnp.dtype(jnp.promote_types(*dtypes))]
    tensors = (
        Tensor(modes, tuple(map(extents.get, modes)), dtype)
        for modes, dtype in zip((lhs, rhs, out), types, strict=True)
    )
    return Pair(*tensors, precision).canonical()


def tilings(pair, gpu=NOMINAL, limit=None):
    """The tiled kernels' plans with their estimates, from the least."""
    return tiled.candidates(pair, gpu, limit, search.THOROUGH)


def best_plan(pair, gpu=NOMINAL, limit=None):
    return tilings(pair, gpu, limit)[0].plan


def direct_plans(pair, gpu=NOMINAL, limit=None):
    return [plan for _, plan in direct.ranked(Product.of(pair), gpu, limit)]


@contextlib.contextmanager
def favouring(family):
    """Gives one of `FAMILIES` every pair that it serves, whatever the estimates say."""
    favourite = FAMILIES[family]
    (rival,) = {*FAMILIES.values()} - {favourite}
    prospect, before = rival.prospect, _favoured.value

    def stand_back(self, *pair_and_target):
        if favourite().prospect(*pair_and_target):
            return None
        return prospect(self, *pair_and_target)

    with mock.patch.object(rival, "prospect", stand_back):
        _favoured.set_global(family)
        try:
            yield
        finally:
            _favoured.set_global(before)


def cuda_program(function, *arguments):
    """The StableHLO for an NVIDIA GPU, whether or not there is one."""
    return (
        jax.jit(function)
        .trace(*arguments)
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )


def exporter(function, platforms, target=CALL_TARGET):
    """`jax.export.export`, with one of our custom calls allowed."""
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target)]
    return jax.export.export(
        jax.jit(function), platforms=platforms, disabled_checks=allowed
    )


def custom_calls(program):
    return [line for line in program.splitlines() if f"@{CALL_TARGET}" in line]


def kernel_calls(program):
    return [line for line in program.splitlines() if f"@{KERNEL_CALL_TARGET}" in line]


def collectives(compiled):
    """How many of each kind a compiled program has."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", compiled))


def has_cuda_graph(folder):
    """Whether the one program that XLA dumped in `folder` is captured."""
    (thunks,) = folder.glob("*thunk_sequence_after_thunk_passes.txt")
    return "kCommandBuffer" in thunks.read_text()


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def set_race(monkeypatch, ratio):
    """Makes a whole program take `ratio` times as long as the plan that it races."""
    monkeypatch.setattr(bench, "_race", lambda *_: [1.0, ratio])


def forget():
    """Leaves only what a new process would have."""
    store._remembered.clear()
    jax.clear_caches()


def compilation_cache(folder):
    """The environment in which JAX keeps every executable in `folder`."""
    return {
        "JAX_COMPILATION_CACHE_DIR": str(folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def eventually(condition):
    """JAX's threads may hold a program for a moment after its results are ready."""
    return any(condition() or time.sleep(0.05) for _ in range(100))


def run_python(code, *flags, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *flags, "-c", textwrap.dedent(code)],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )


def output_of(code, **environment):
    """What `code` prints in a fresh process, which must succeed."""
    process = run_python(code, **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
