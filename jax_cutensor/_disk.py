"""The folder in which tuning results and compiled kernels outlast a process."""

import contextlib
import dataclasses
import logging
import os
import time
import uuid
from pathlib import Path

import platformdirs.unix

# The folder may be one in which the user keeps other files too, so ours match these.
_HASH = "[0-9a-f]" * 64
_DRAFTS = f"{_HASH}.{'[0-9a-f]' * 32}.tmp"

_ABANDONED_SECONDS = 3600
_BINS = 256  # A file goes in the bin that the first two digits of its hash name.

_logger = logging.getLogger("jax_cutensor")


def folder() -> Path:
    if chosen := os.environ.get("JAX_CUTENSOR_CACHE_DIR", "").strip():
        return Path(os.path.expanduser(chosen))
    # The manual promises the XDG folder on every system.
    return platformdirs.unix.Unix("jax_cutensor").user_cache_path


@dataclasses.dataclass(frozen=True)
class Shelf:
    """A subfolder of files that are named by hashes, and bounded in number.

    Each bin keeps its share of `most_files`, and drops what was used longest ago. So a
    write looks at a few dozen files, however full the shelf is.
    """

    name: str
    most_files: int
    suffix: str = ""

    def path(self, digest: str) -> Path:
        return folder() / self.name / digest[:2] / f"{digest}{self.suffix}"

    def read(self, path: Path) -> bytes:
        """The file's content, or nothing if it cannot be read."""
        content = b""
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            os.utime(path)
        return content

    def write(self, path: Path, content: bytes) -> None:
        """A failed write is ignored, because the content can be made again."""
        # Renaming is atomic, so that no reader sees half a file, even if we are killed.
        draft = path.parents[1] / f"{path.stem}.{uuid.uuid4().hex}.tmp"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._tidy(path)
            try:
                draft.write_bytes(content)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            _logger.info("Could not write to the cache: %s", error)

    def _tidy(self, new: Path) -> None:
        """Makes room for a file, and removes the drafts of killed processes."""
        others = _by_age(set(new.parent.glob(_HASH + self.suffix)) - {new})
        doomed = [path for _, path in others[self.most_files // _BINS - 1 :]]
        drafts = _by_age(set(new.parents[1].glob(_DRAFTS)))
        doomed += [path for age, path in drafts if age > _ABANDONED_SECONDS]
        for path in doomed:
            with contextlib.suppress(OSError):  # It may be gone, or another user's.
                path.unlink()


def _by_age(paths: set[Path]) -> list[tuple[float, Path]]:
    """The files that still exist, newest first, each with the seconds since its use."""
    now, ages = time.time(), []
    for path in paths:
        with contextlib.suppress(OSError):
            ages.append((now - path.stat().st_mtime, path))
    return sorted(ages)
