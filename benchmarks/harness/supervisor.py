"""Runs work in a child process, which is replaced if it hangs, swells or crashes.

XLA's compiler takes unbounded time and memory on some pairs of high rank.
"""

import contextlib
import dataclasses
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil


@dataclasses.dataclass(frozen=True)
class Limits:
    seconds: float
    added_bytes: int


@dataclasses.dataclass(frozen=True)
class Guard:
    """Marks the parts of a job that may fail to end.

    Attributes:
      failures: the parts that ended an earlier child on this job, each with the reason.
    """

    failures: dict[str, str]
    connection: Connection

    @contextlib.contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        self.connection.send(("attempt", part))
        try:
            yield
        finally:
            self.connection.send(("attempt", None))


Work = Callable[[Any, Guard], Any]


def _serve(work: Work, jobs: Sequence[Any], guard: Guard) -> None:
    for job in jobs:
        guard.connection.send(("result", work(job, guard)))
        guard.failures.clear()


def supervise(work: Work, jobs: Sequence[Any], limits: Limits) -> Iterator[Any]:
    """Yields `work(job, guard)` for each job. A failed attempt restarts its job."""
    context = multiprocessing.get_context("spawn")
    done = 0
    failures: dict[str, str] = {}
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(
            target=_serve, args=(work, jobs[done:], Guard(failures, sender))
        )
        child.start()
        sender.close()
        try:
            for result in _watch(psutil.Process(child.pid), receiver, limits, failures):
                done += 1
                yield result
                if done == len(jobs):
                    break
        finally:
            child.kill()
            child.join()
            receiver.close()


def _watch(
    child: psutil.Process,
    receiver: Connection,
    limits: Limits,
    failures: dict[str, str],
) -> Iterator[Any]:
    """Yields results until an attempt fails, which it adds to `failures`."""
    part, deadline, most_memory = None, 0.0, 0
    while True:
        if receiver.poll(0.1):
            try:
                kind, value = receiver.recv()
            except EOFError:
                if part is None:
                    raise RuntimeError("The benchmark's child process died.") from None
                failures[part] = "crashed"
                return
            if kind == "result":
                failures.clear()
                yield value
            else:
                part, deadline = value, time.monotonic() + limits.seconds
                most_memory = child.memory_info().rss + limits.added_bytes
        elif part is not None and time.monotonic() > deadline:
            failures[part] = f"not ready after {limits.seconds:g} s"
            return
        elif part is not None and child.memory_info().rss > most_memory:
            failures[part] = (
                f"took over {limits.added_bytes / 2**30:g} GiB of host memory"
            )
            return
