"""The tuning cache: one JSON file for each decision, named by the hash of its key."""

import dataclasses
import hashlib
import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

from jax_cutensor._routes import cutensor, xla
from jax_cutensor._selection.decision import Decision

# Users keep these files, so later releases must go on reading every earlier format.
FORMAT_VERSION = 1

_PLANS: dict[str, Any] = {"cutensor": cutensor.Plan, "xla": xla.Plan}
_logger = logging.getLogger("jax_cutensor")

Key = dict[str, Any]

# So that a process decides once, whatever becomes of the folder.
_remembered: dict[Path, Decision] = {}


def folder() -> Path:
    if chosen := os.environ.get("JAX_CUTENSOR_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "jax_cutensor")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _path(key: Key) -> Path:
    return folder() / f"v{FORMAT_VERSION}" / f"{_digest(key)}.json"


def load(key: Key) -> Decision | None:
    path = _path(key)
    if path not in _remembered and (decision := _read(path, key)):
        _remembered[path] = decision
    return _remembered.get(path)


def save(key: Key, decision: Decision) -> Decision:
    """Stores `decision`. If another process was first, returns that one's instead."""
    path = _path(key)
    if load(key) is None:
        _remembered[path] = decision
        try:
            _write(path, key, decision)
        except OSError as error:
            _logger.info("Could not write to the tuning cache: %s", error)
    return _remembered[path]


def _read(path: Path, key: Key) -> Decision | None:
    try:
        entry = json.loads(path.read_bytes())
        checksum = entry.pop("checksum")
        if (entry["format"], entry["key"], checksum) != (
            FORMAT_VERSION,
            key,
            _digest(entry),
        ):
            raise ValueError("its format, key or checksum does not match")
        plan = _PLANS[entry["route"]](**entry["plan"])
        return Decision(plan, entry["reason"], entry["timings_ms"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        _logger.info("Ignoring %s: %r", path, error)
        return None


def _write(path: Path, key: Key, decision: Decision) -> None:
    entry = {
        "format": FORMAT_VERSION,
        "key": key,
        "route": decision.plan.route,
        **dataclasses.asdict(decision),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renaming is atomic, so that no reader sees half a file, even if we are killed.
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(json.dumps({**entry, "checksum": _digest(entry)}, indent=1))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
