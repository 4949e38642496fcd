"""Times each whole program as `accelerate` rewrites it, beside it with `contract`."""

import argparse
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import jax_cutensor
from benchmarks import agreement, timing
from benchmarks.workloads import PROGRAMS, SIZES


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accelerated", description=__doc__
    )
    parser.add_argument("--only", action="append", choices=PROGRAMS, help="repeatable")
    parser.add_argument("--size", default="gpu", choices=SIZES)
    arguments = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", True)

    print(
        f"{jax.devices()[0].device_kind}. Each pair is contract's, then accelerate's."
    )
    all_correct = True
    for name in arguments.only or PROGRAMS:
        written, arrays = PROGRAMS[name](jax_cutensor.contract, arguments.size)
        plain, _ = PROGRAMS[name](jnp.einsum, arguments.size)
        programs = {
            key: jax.jit(function).lower(*arrays).compile()
            for key, function in (
                ("contract", written),
                ("accelerate", jax_cutensor.accelerate(plain)),
            )
        }
        ours, rewritten = timing.milliseconds(
            {key: timing.jax_batch(f, *arrays) for key, f in programs.items()}
        ).values()
        error, correct = agreement.compare(*(f(*arrays) for f in programs.values()))
        all_correct &= correct
        print(
            f"{name:11} | {ours:6.2f} {rewritten:6.2f} ms, {rewritten / ours:.2f} times"
            + ("" if correct else f" | WRONG by {error:.1e}"),
            flush=True,
        )
    return int(not all_correct)


if __name__ == "__main__":
    sys.exit(main())
