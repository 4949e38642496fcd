"""What kept candidates from being timed."""

import contextlib
import logging
from collections.abc import Iterator

from jax_cutensor import _shim
from jax_cutensor._routes import RefusedError

_logger = logging.getLogger("jax_cutensor")


def is_shortage(error: Exception) -> bool:
    """Whether memory ran out. JAX says so in a `RuntimeError` or a `ValueError`."""
    is_ours = isinstance(error, MemoryError | _shim.native.OutOfMemory)
    return is_ours or "RESOURCE_EXHAUSTED" in str(error)


class Setbacks:
    """Keeps only messages: an exception's frames would keep the GPU's memory alive.

    Attributes:
      lacked_memory: whether a measurement with more memory might end otherwise.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.lacked_memory = False

    def note(self, candidate: object, error: Exception) -> None:
        _logger.debug("Skipping %s: %s", candidate, str(error))
        self.messages.append(str(error))
        self.lacked_memory |= is_shortage(error)

    @contextlib.contextmanager
    def skipping(self, candidate: object) -> Iterator[None]:
        """The user did not ask for this candidate, so its failure is not theirs."""
        try:
            yield
        except Exception as error:
            if not (
                isinstance(error, RefusedError | RuntimeError) or is_shortage(error)
            ):
                raise
            self.note(candidate, error)
