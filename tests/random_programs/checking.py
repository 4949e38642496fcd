import time
import traceback

import jax
import numpy as np

from jax_cutensor import accelerate
from tests.helpers import assert_close, merged_away, with_gradients
from tests.random_programs.drawing import Program


def check(seed):
    """Compares values and gradients with plain JAX's on the CPU.

    Every third seed is also accelerated after it is differentiated. Returns the number
    of pairs that merging saved.
    """
    program = Program(seed)
    arguments = program.arguments()
    plain = with_gradients(program.run)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(with_gradients(program.run_apart))(*arguments)
    jax.clear_caches()  # The inner functions would keep the reference's barriers.
    inside = with_gradients(accelerate(program.run))
    for function in (inside, accelerate(plain))[: 1 + (seed % 3 == 0)]:
        actual = jax.jit(function)(*arguments)
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
        for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            is_double = np.finfo(got.dtype).bits == 64 and program.width == "float64"
            assert_close(got, wanted, 1e-10 if is_double else 5e-4)
    return merged_away(accelerate(program.run), *arguments)


def attempt(check, seed):
    """The pairs that merging saved, or `None` if the program failed."""
    start = time.perf_counter()
    try:
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            merged = check(seed)
    except Exception:
        print(f"Repeat with --first {seed} --count 1", traceback.format_exc(), sep="\n")
        return None
    finally:
        jax.clear_caches()
    seconds = time.perf_counter() - start
    print(f"Seed {seed} agrees, with {merged} pairs fewer, in {seconds:.0f} s.")
    return merged
