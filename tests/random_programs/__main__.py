import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# These reach only a CPU. Its newer emitters take up to 20 times as long to compile a
# reference, and longest where an array has many axes of odd extents.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters "
    f"--xla_cpu_parallel_codegen_split_count=1 {os.environ.get('XLA_FLAGS', '')}"
)

import jax

from tests.random_programs import checking, extremes


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_programs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--extreme", action="store_true", help="draw results that are tiny or huge"
    )
    arguments = parser.parse_args()
    check = extremes.check if arguments.extreme else checking.check
    attempt = functools.partial(checking.attempt, check)
    seeds = range(arguments.first, arguments.first + arguments.count)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(arguments.jobs, context) as pool:
        outcomes, merged = zip(*pool.map(attempt, seeds), strict=True)
    passed, device = outcomes.count("agreed"), jax.devices()[0].device_kind
    print(f"{passed} of {len(seeds)} agree on {device}.")
    print(f"{outcomes.count('miscompiled')} are wrong in plain JAX too.")
    print(f"{sum(map(bool, merged))} had pairs merged.")
    return int(passed < len(seeds))


if __name__ == "__main__":
    sys.exit(main())
