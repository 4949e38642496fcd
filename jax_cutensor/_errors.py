"""Quotes other libraries' errors, and warns."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def first_line(error: BaseException | str) -> str:
    """Theirs go on with search paths, buffer tables or stack traces."""
    return str(error).partition("\n")[0]
