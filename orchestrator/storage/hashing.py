"""The hash behind stage ids, search ids and run keys."""

import hashlib
import json
from typing import Any


def hash_json(value: Any) -> str:
    """Return the SHA-256 of `value` as canonical JSON: keys are sorted, and 1.0 equals 1."""
    return hashlib.sha256(json.dumps(_to_canonical(value), sort_keys=True).encode()).hexdigest()


def _to_canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
