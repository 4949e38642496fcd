"""The envelope of a file in the tuning cache: its format, its key and a checksum."""

import hashlib
import json
from typing import Any


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sealed(version: int, key: dict[str, Any], fields: dict[str, Any]) -> bytes:
    entry = {"format": version, "key": key, **fields}
    return json.dumps({**entry, "checksum": digest(entry)}, indent=1).encode()


def opened(version: int, key: dict[str, Any], content: bytes) -> dict[str, Any]:
    """Undoes `sealed`. It raises if the file is damaged, or is another key's."""
    entry: dict[str, Any] = json.loads(content)
    is_whole = entry.pop("checksum") == digest(entry)
    if not is_whole or (entry.pop("format"), entry.pop("key")) != (version, key):
        raise ValueError("its format, key or checksum does not match")
    return entry
