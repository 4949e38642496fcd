"""The folder in which tuning results and compiled kernels outlast a process."""

import contextlib
import logging
import os
import time
import uuid
from pathlib import Path

# A hash and a UUID. The folder may be one in which the user keeps other files too.
_DRAFTS = f"{'[0-9a-f]' * 64}.{'[0-9a-f]' * 32}.tmp"
_ABANDONED_SECONDS = 3600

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
        _sweep(path.parent)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        _logger.info("Could not write to the cache: %s", error)


def _sweep(directory: Path) -> None:
    """Removes the drafts of killed processes. A recent one may be a living one's."""
    for draft in directory.glob(_DRAFTS):
        with contextlib.suppress(OSError):  # It may be gone, or another user's.
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
