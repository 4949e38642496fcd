"""The command: shares the cases among workers, and reports."""

import argparse
import collections
import concurrent.futures
import math
import os
import sys
import tempfile
import time

from tests import differential
from tests.differential import cases, workers

_STATUSES = ("passed", "refused", "wrong", "crashed")
_MOST_REFUSED = 0.01  # Of the cases.


def _parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m tests.differential",
        description=differential.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--count", type=int, default=2000, help="how many cases to draw")
    add("--seed", type=int, default=0)
    add("--first", type=int, default=0, help="the index of the first case")
    add("--workers", type=int, default=os.cpu_count())
    add("--routes", nargs="+", choices=cases.ROUTES, default=cases.ROUTES)
    add("--require-gpu", action="store_true", help="fail if there is no GPU")
    add("--large", action="store_true", help="draw large cases without a GPU too")
    add("--patience", type=float, default=60, help="the seconds that a case may take")
    add("--seconds", type=float, default=math.inf, help="start no case after this")
    return parser.parse_args(arguments)


def _groups(case, outcome):
    transformations = ["vmap"] * (case.in_axes is not None) + ["vjp"] * case.has_vjp
    yield "all"
    yield f"route {case.route}"
    yield from (f"route {case.route}, ran {name}" for name in outcome.reached)
    yield f"transformed by {' and '.join(transformations) or 'nothing'}"
    traits = {
        "non-finite inputs": case.has_non_finite,
        "large tensors": case.is_large,
        "max_intermediate_bytes": case.max_intermediate_bytes,
    }
    yield from (f"with {trait}" for trait, has_it in traits.items() if has_it)


def _describe(case, outcome):
    return (
        f"{outcome.status.upper()}: {case}\n{outcome.detail.rstrip()}\nRerun: python "
        f"-m tests.differential --seed {case.seed} --first {case.index} --count 1"
        f"{' --large' * case.is_large}\n"
    )


def _summarise(results):
    groups = collections.defaultdict(list)
    for case, outcome, seconds in results:
        for group in _groups(case, outcome):
            groups[group].append((outcome, seconds))
    headings = (*_STATUSES, "mean s", "error/tolerance")
    print(" " * 30, *(f"{heading:>8}" for heading in headings))
    for group, members in sorted(groups.items()):
        outcomes, seconds = zip(*members, strict=True)
        counts = collections.Counter(outcome.status for outcome in outcomes)
        print(
            f"{group:30}",
            *(f"{counts[status]:8}" for status in _STATUSES),
            f"{sum(seconds) / len(seconds):8.2f}",
            f"{max(outcome.strain for outcome in outcomes):15.2f}",
        )


def _run(options):
    start = time.perf_counter()
    size = min(options.workers, options.count)
    team = [workers.Worker(options.patience) for _ in range(size)]
    has_gpu = team[0].has_gpu.result()
    if options.require_gpu and not has_gpu:
        sys.exit("There is no NVIDIA GPU, and --require-gpu was given.")
    drawn = [
        cases.draw(options.seed, index, allow_large=has_gpu or options.large)
        for index in range(options.first, options.first + options.count)
    ]
    chosen = [case for case in drawn if case.route in options.routes]
    # The slowest go first, so that the workers end together.
    waiting = iter(sorted(chosen, key=lambda case: not case.is_large))
    print(f"{len(chosen)} cases, {'on a' if has_gpu else 'with no'} GPU", flush=True)
    results = []

    def work(worker):
        for case in waiting:
            if (elapsed := time.perf_counter() - start) > options.seconds:
                break
            outcome, seconds = worker.check(case)
            results.append((case, outcome, seconds))
            if outcome.status != "passed":
                print(_describe(case, outcome), flush=True)
            if len(results) % 200 == 0:
                print(f"{len(results)} done in {elapsed + seconds:.0f} s", flush=True)
        worker.stop()

    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        list(threads.map(work, team))
    _summarise(results)
    counts = collections.Counter(outcome.status for _, outcome, _ in results)
    is_whole = 0 < counts["passed"] + counts["refused"] == len(chosen)
    is_sound = is_whole and counts["refused"] <= _MOST_REFUSED * len(chosen)
    print(
        f"{'PASSED' if is_sound else 'FAILED'}: {counts['passed']} of {len(chosen)} "
        f"cases passed, {len(chosen) - len(results)} not started, in "
        f"{time.perf_counter() - start:.0f} s"
    )
    return is_sound


def main(arguments=None):
    options = _parse(arguments)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(workers.ENVIRONMENT, JAX_CUTENSOR_CACHE_DIR=folder)
        return 0 if _run(options) else 1


if __name__ == "__main__":
    sys.exit(main())
