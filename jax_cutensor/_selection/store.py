"""The tuning cache: one JSON file for each decision, named by the hash of its key."""

import dataclasses
import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from jax_cutensor import _disk
from jax_cutensor._routes import cutensor, kernel, xla
from jax_cutensor._selection.decision import Decision

# Users keep these files, so later releases must go on reading every earlier format.
FORMAT_VERSION = 1

_PLANS: dict[str, Any] = {
    "cutensor": cutensor.Plan,
    "kernel": kernel.Plan.from_fields,
    "xla": xla.Plan,
}
_logger = logging.getLogger("jax_cutensor")

Key = dict[str, Any]

# So that a process decides once, whatever becomes of the folder.
_remembered: dict[Path, Decision] = {}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _path(key: Key) -> Path:
    return _disk.folder() / f"v{FORMAT_VERSION}" / f"{_digest(key)}.json"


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
        _write(path, key, decision)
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
    except Exception as error:  # Whatever a foreign file holds, it is only a miss.
        _logger.info("Ignoring %s: %r", path, error)
        return None


def _write(path: Path, key: Key, decision: Decision) -> None:
    entry = {
        "format": FORMAT_VERSION,
        "key": key,
        "route": decision.plan.route,
        **dataclasses.asdict(decision),
    }
    text = json.dumps({**entry, "checksum": _digest(entry)}, indent=1)
    _disk.write(path, text.encode())
