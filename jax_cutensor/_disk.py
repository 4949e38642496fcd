"""The folder in which tuning results and compiled kernels outlast a process."""

import logging
import os
import uuid
from pathlib import Path

_logger = logging.getLogger("jax_cutensor")


def folder() -> Path:
    if chosen := os.environ.get("JAX_CUTENSOR_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "jax_cutensor")


def write(path: Path, content: bytes) -> None:
    """Failing to is no error, as the content can be made again."""
    # Renaming is atomic, so that no reader sees half a file, even if we are killed.
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        _logger.info("Could not write to the cache: %s", error)
