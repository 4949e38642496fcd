"""The problems of one program: which come next, and which are worth measuring."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Generic

from jax_cutensor._algorithms.protocol import P
from jax_cutensor._algorithms.target import Target
from jax_cutensor._hardware import Hardware

# Measuring takes about a second, and gains about a tenth of a problem's time.
_LEAST_SHARE = 0.01
_LOOKAHEAD = 48  # This many later problems are prepared while one is chosen for.


class Agenda(Generic[P]):
    """It is built from the program's calls, in order, each with its loops' trips.

    A problem that is not on it is taken to be a program by itself.
    """

    def __init__(self, calls: Iterable[tuple[P, int]], hardware: Hardware) -> None:
        trips: dict[P, list[int]] = collections.defaultdict(list)
        for problem, count in calls:
            if problem.is_static:
                trips[problem].append(count)
        self._ms = {p: sum(trips[p]) * hardware.floor_ms(p) for p in trips}
        self._in_loops = {p for p in trips if sum(trips[p]) >= 2 * len(trips[p])}
        self._least_ms = _LEAST_SHARE * sum(self._ms.values())
        self._problems = list(self._ms)
        self._places = {problem: place for place, problem in enumerate(self._problems)}
        self._prepared = 0

    def target_for(self, problem: P, target: Target) -> Target:
        """It leaves to the rules a problem that takes little of the program's time."""
        target = dataclasses.replace(target, is_in_loop=problem in self._in_loops)
        is_minor = self._ms.get(problem, self._least_ms) < self._least_ms
        return target.by_rules() if is_minor else target

    def take_upcoming(self, problem: P) -> list[P]:
        """This problem and some after it, less those that were taken before."""
        if (place := self._places.get(problem)) is None:
            return []
        start, self._prepared = max(place, self._prepared), place + _LOOKAHEAD
        return self._problems[start : self._prepared]

    def position(self, problem: P) -> str:
        if (place := self._places.get(problem)) is None:
            return "1 of 1"
        return f"{place + 1} of {len(self._problems)}"
