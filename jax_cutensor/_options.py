"""The settings that `options` scopes, and their defaults from the environment."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import jax

ROUTES = ("auto", "cutensor", "xla")


@dataclasses.dataclass(frozen=True)
class Options:
    route: str = "auto"

    def __post_init__(self) -> None:
        if self.route not in ROUTES:
            raise ValueError(f"route must be one of {ROUTES}, but is {self.route!r}.")


def _from_environment() -> Options:
    try:
        return Options(route=os.environ.get("JAX_CUTENSOR_ROUTE") or "auto")
    except ValueError as error:
        raise ValueError(f"JAX_CUTENSOR_ROUTE: {error}") from None


# Part of every `jit` cache key, so that a change of options retraces.
_context = jax.make_user_context(_from_environment())


def current_options() -> Options:
    current: Options = _context.value
    return current


def options(*, route: str | None = None) -> contextlib.AbstractContextManager[None]:
    """A context in which contractions are traced with other settings.

    A contraction keeps the settings that it was traced with, in its derivatives too.
    What is left out is inherited from the enclosing context. The context belongs to
    the current thread.

    Args:
      route: `"auto"` chooses for each pair of tensors. `"xla"` works everywhere.
        `"cutensor"` never falls back: where it cannot run, it raises with the reason.
    """
    given = {"route": route}
    changes = {name: value for name, value in given.items() if value is not None}
    Options(**changes)  # Fail at the call, not at the `with`.
    return _changed(changes)


@contextlib.contextmanager
def _changed(changes: dict[str, Any]) -> Iterator[None]:
    with _context(dataclasses.replace(current_options(), **changes)):
        yield
