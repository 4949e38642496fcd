import contextlib
import time
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import accelerate
from jax_cutensor._program.merged.small_products import SmallProducts
from tests.helpers import assert_close, checking_for_free, merged_away, with_gradients
from tests.random_programs.drawing import Program


class MiscompiledError(Exception):
    """Plain JAX gets the program wrong too, with nothing of this package in it."""


def check(seed):
    """Every third seed merges all it may, though its state is too small to gain."""
    with contextlib.ExitStack() as stack:
        if seed % 3 == 1:
            stack.enter_context(checking_for_free())
            free = mock.patch.object(SmallProducts, "estimate_ms", return_value=0)
            stack.enter_context(free)
        return _compare(seed)


def _compare(seed):
    """Compares values and gradients with plain JAX's on the CPU.

    Another third of the seeds are also accelerated after they are differentiated.
    Returns the number of pairs that merging saved, in both passes.
    """
    program, plain = Program(seed), Program(seed, jnp.einsum)
    arguments, cpu = program.arguments(), jax.devices("cpu")[0]
    reference = jax.jit(
        with_gradients(plain.run_apart),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    with jax.default_device(cpu):
        expected = reference(*arguments)
    jax.clear_caches()  # The inner functions would keep the reference's barriers.
    inside = jax.jit(with_gradients(accelerate(program.run)))
    outside = jax.jit(accelerate(with_gradients(program.run)))
    for function in (inside, outside)[: 1 + (seed % 3 == 0)]:
        actual = function(*arguments)
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
        if not _difference(actual, expected, program):
            continue
        # XLA miscompiles a few of these programs, so the last word is uncompiled.
        with jax.default_device(cpu), jax.disable_jit():
            expected = with_gradients(plain.run)(*map(jnp.asarray, arguments))
        if error := _difference(actual, expected, program):
            theirs = jax.jit(with_gradients(plain.run))(*arguments)
            raise MiscompiledError if _difference(theirs, expected, program) else error
    return merged_away(inside, *arguments)


def _difference(actual, expected, program):
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        is_double = np.finfo(got.dtype).bits == 64 and program.width == "float64"
        try:
            assert_close(got, wanted, 1e-10 if is_double else 5e-4)
        except AssertionError as error:
            return error
    return None


def attempt(check, seed):
    """Its outcome, and the pairs that merging saved."""
    start = time.perf_counter()
    try:
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            merged = check(seed)
    except MiscompiledError:
        print(f"Seed {seed} is wrong, as it is in plain JAX.", flush=True)
        return "miscompiled", 0
    except Exception:
        hint = f"Repeat with --first {seed} --count 1"
        print(hint, traceback.format_exc(), sep="\n", flush=True)
        return "failed", 0
    finally:
        jax.clear_caches()
    seconds = time.perf_counter() - start
    print(
        f"Seed {seed} agrees, with {merged} pairs fewer, in {seconds:.0f} s.",
        flush=True,
    )
    return "agreed", merged
