import contextlib
import time
import traceback
from unittest import mock

import jax
import numpy as np

from jax_cutensor import accelerate
from jax_cutensor._program.merged.small_products import SmallProducts
from tests.helpers import assert_close, checking_for_free, merged_away, with_gradients
from tests.random_programs.drawing import Program


def check(seed):
    """Every third seed merges all it may, though its state is too small to gain."""
    with contextlib.ExitStack() as stack:
        if seed % 3 == 1:
            stack.enter_context(checking_for_free())
            stack.enter_context(
                mock.patch.object(SmallProducts, "estimate_ms", return_value=0)
            )
        return _compare(seed)


def _compare(seed):
    """Compares values and gradients with plain JAX's on the CPU.

    Another third of the seeds are also accelerated after they are differentiated.
    Returns the number of pairs that merging saved, in both passes.
    """
    program = Program(seed)
    arguments = program.arguments()
    plain = with_gradients(program.run)
    reference = jax.jit(
        with_gradients(program.run_apart),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    with jax.default_device(jax.devices("cpu")[0]):
        expected = reference(*arguments)
    jax.clear_caches()  # The inner functions would keep the reference's barriers.
    inside = jax.jit(with_gradients(accelerate(program.run)))
    for function in (inside, jax.jit(accelerate(plain)))[: 1 + (seed % 3 == 0)]:
        actual = function(*arguments)
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
        for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            is_double = np.finfo(got.dtype).bits == 64 and program.width == "float64"
            assert_close(got, wanted, 1e-10 if is_double else 5e-4)
    return merged_away(inside, *arguments)


def attempt(check, seed):
    """The pairs that merging saved, or `None` if the program failed."""
    start = time.perf_counter()
    try:
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            merged = check(seed)
    except Exception:
        hint = f"Repeat with --first {seed} --count 1"
        print(hint, traceback.format_exc(), sep="\n", flush=True)
        return None
    finally:
        jax.clear_caches()
    seconds = time.perf_counter() - start
    print(
        f"Seed {seed} agrees, with {merged} pairs fewer, in {seconds:.0f} s.",
        flush=True,
    )
    return merged
