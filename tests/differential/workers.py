"""Checks cases in other processes, so that a crash or a hang costs only one."""

import concurrent.futures
import faulthandler
import multiprocessing
import time

import jax

from tests.differential import check

# They share one GPU, and have a core each.
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Worker:
    def __init__(self, patience):
        self._patience = patience
        self._start()

    def _start(self):
        spawn = multiprocessing.get_context("spawn")
        self._process = concurrent.futures.ProcessPoolExecutor(1, spawn, _configure)
        self.has_gpu = self._process.submit(check.has_gpu)

    def check(self, case):
        """The outcome, and the seconds that it took."""
        concurrent.futures.wait([self.has_gpu])
        start = time.perf_counter()
        try:
            outcome = self._process.submit(_check, case, self._patience).result()
        except concurrent.futures.BrokenExecutor:
            outcome = check.Outcome("crashed", "The worker died, or ran out of time.")
        seconds = time.perf_counter() - start
        if outcome.status == "crashed":  # A CUDA error would fail all that follows.
            self.stop()
            self._start()
        return outcome, seconds

    def stop(self):
        self._process.shutdown()


def _configure():
    faulthandler.enable()
    jax.config.update("jax_enable_x64", True)


def _check(case, patience):
    faulthandler.dump_traceback_later(patience, exit=True)
    try:
        return check.check(case)
    finally:
        faulthandler.cancel_dump_traceback_later()
