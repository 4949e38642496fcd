"""What a suite is, and the options that all of them take."""

import argparse
import concurrent.futures
import fnmatch
import functools
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.harness.report import Report

Options = argparse.Namespace


class Suite(NamedTuple):
    """Named cases, and a function that measures those that the user chose.

    Attributes:
      cases: the cases at each size, or a function that makes them from the options.
      options: `add_argument`'s keywords for each option of the suite's own.
      is_isolated: whether each case needs a process, and the GPU, to itself.
    """

    run: Callable[[dict[str, Any], Options, Report], None]
    cases: Mapping[str, Mapping[str, Any]] | Callable[[Options], Mapping[str, Any]]
    options: Mapping[str, Mapping[str, Any]] = {}
    is_isolated: bool = False

    def __call__(self, parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
        parser.add_argument(
            "--size",
            choices=["full", "tiny"] if callable(self.cases) else self.cases,
            default="full",
            help="full is the manual's, and tiny is a quick check on a CPU",
        )
        parser.add_argument(
            "--only",
            nargs="+",
            action="extend",
            metavar="CASE",
            help="names, their parts before a slash, or patterns such as 'tc_*'",
        )
        parser.add_argument("--list", action="store_true", help="name the cases")
        for flag, keywords in self.options.items():
            parser.add_argument(flag, **keywords)
        options = parser.parse_args(argv)
        try:
            cases = self._chosen(options)
        except ValueError as error:
            parser.error(str(error))
        if options.list:
            print(*cases, sep="\n")
            return 0
        if not self.is_isolated or len(cases) == 1:
            return self._measure(cases, options, Report()).finish()
        report, context = Report(), multiprocessing.get_context("spawn")
        for name, case in cases.items():
            with concurrent.futures.ProcessPoolExecutor(1, context) as child:
                work = child.submit(self._measure, {name: case}, options, report)
                report = work.result()
        return report.finish()

    def _measure(
        self, cases: dict[str, Any], options: Options, report: Report
    ) -> Report:
        import jax  # At the top, it would slow the start of every supervised child.

        self.run(cases, options, report)
        # This comes last, as starting a backend would take a GPU from child processes.
        report.device = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
        return report

    def _chosen(self, options: Options) -> dict[str, Any]:
        source = self.cases
        cases = source(options) if callable(source) else source[options.size]
        chosen, matching = set(), functools.partial(fnmatch.filter, cases)
        for pattern in options.only or ["*"]:
            found = {*matching(pattern), *matching(f"{pattern}/*")}
            if not found:
                names = ", ".join(cases)
                raise ValueError(f"no case matches {pattern!r}. The cases are: {names}")
            chosen.update(found)
        return {name: case for name, case in cases.items() if name in chosen}


def overridden(case: Any, options: Options) -> Any:
    """A named tuple, with the fields replaced that the user gave as options."""
    given = {name: getattr(options, name, None) for name in case._fields}
    return case._replace(**{k: x for k, x in given.items() if x is not None})
