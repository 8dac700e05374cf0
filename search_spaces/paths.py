"""Makes a study's paths absolute, so that they do not depend on the current directory."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .errors import BadInput, validate_utf8

TEST_SETS = "evaluate.test_sets"
CHECKOUT = "model.checkout"
PATH_KEYS = (
    "data.path",
    "data.validation",
    "data.test",
    "data.rirs",
    "data.noise",
    "data.training.rirs",
    "data.training.noise",
    CHECKOUT,
    "lips.weights",
    "start.weights",
    "evaluate.speaker_model",
    "storage",
)
_PATH_KEY_SUFFIXES = tuple(f".{key}" for key in PATH_KEYS if "." in key)
# The names of tables, arms and test sets may contain dots.
_NAMED_PATH_KEY = re.compile(
    r"evaluate\.test_sets\..+\.(path|rirs|noise)|(ablations\..+\.arms\..+\.)?estimates(\..+)?"
)
_BUILT_IN_DATA = ("synthetic", "simulated")
_HUB_NAME_OR_DIRECTORY = "evaluate.recogniser"
_SQLITE = "sqlite:///"
_DESIGN_PREFIX = re.compile(r"^(search\.(space|overrides|start)|ablations\..+?\.(grid|vary))\.")
_ARMS = re.compile(r"ablations\..+\.arms\.")
# These would resolve to a directory beside the study file, which `storage` would create.
_INVALID_PATH_PATTERNS = {
    r"^\s*$": "is empty; write null for no value",
    r"(?i)^none$": "is not a path; write null for no value",
    r"[\x00-\x1f]": "contains a control character; write a path with / instead of \\",
    r"^([A-Za-z]:[\\/]|\\\\)": "is a Windows path; expected a path on this machine",
    r"^(\$|%\w+%)|\$\{": "contains a variable, which only a shell expands; pass it as an override",
    r"(?i)^s3(:|//)|://": "is neither a directory nor an s3://BUCKET/PREFIX URI",
}

FileKeys = Mapping[str, type]
"""The type (`Path` or `str`), by dotted key, of each user-defined setting that may name a file."""


def is_path_key(key: str) -> bool:
    return (
        key in PATH_KEYS or key.endswith(_PATH_KEY_SUFFIXES) or bool(_NAMED_PATH_KEY.fullmatch(key))
    )


def is_test_set_key(key: str) -> bool:
    return key == TEST_SETS or key.startswith(f"{TEST_SETS}.")


def resolve_paths(node: Any, directory: Path, file_keys: FileKeys, key: str = "") -> Any:
    """Return `node` with path settings resolved against `directory`, also in searches and arms."""
    if isinstance(node, dict):
        return {
            name: resolve_paths(value, directory, file_keys, f"{key}.{name}".lstrip("."))
            for name, value in node.items()
        }
    if isinstance(node, list):
        return [resolve_paths(item, directory, file_keys, key) for item in node]
    if not isinstance(node, str):
        return node
    if key == "tracking" and node.startswith(_SQLITE):
        return f"{_SQLITE}{_join_path(directory, node.removeprefix(_SQLITE))}"
    if key == _HUB_NAME_OR_DIRECTORY and os.path.isdir(_join_path(directory, node)):  # noqa: PTH112
        return _make_absolute(node, directory, key)
    setting = _DESIGN_PREFIX.sub("", key.removesuffix(".choices"))
    for name, kind in file_keys.items():
        # The arm's name, which may contain dots, precedes its keys.
        if setting == name or (_ARMS.match(key) and setting.endswith(f".{name}")):
            paths = [_join_path(base, node) for base in (directory, Path.cwd())]
            existing = next(filter(os.path.exists if kind is Path else os.path.isfile, paths), None)
            if existing or kind is Path:
                return _make_absolute(str(existing or node), directory, key)
            if name == CHECKOUT:  # of a user's recipe, in which it need not be a path
                return node
    if is_path_key(key.removesuffix(".choices")) and node not in _BUILT_IN_DATA:
        return _make_absolute(node, directory, key)
    return node


def _make_absolute(path: str, directory: Path, key: str) -> str:
    if match := re.fullmatch(r"(?i:s3)://([^/].*?)/*", path):
        return f"s3://{match[1]}"
    for pattern, reason in _INVALID_PATH_PATTERNS.items():
        if re.search(pattern, path):
            raise BadInput(f"{key}: {path!r} {reason}")
    validate_utf8(absolute := os.path.realpath(_join_path(directory, path)))
    return absolute


def _join_path(directory: Path, path: str) -> Path:
    """Join `path` to `directory`, accepting backslashes as separators in a relative path."""
    path = path if path.startswith("/") else path.replace("\\", "/")
    return directory / os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)


def abbreviate_path(path: str, paths: Collection[str]) -> str:
    """Return the fewest trailing components of `path` that no other of `paths` ends in."""
    parts, others = path.split("/"), [other for other in paths if other != path]
    suffixes = ("/".join(parts[start:]) for start in reversed(range(1, len(parts))))
    return next((s for s in suffixes if not any(o.endswith(f"/{s}") for o in others)), path)
