"""Converts between nested settings and dotted keys such as `train.lr`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from .errors import BadInput
from .formatting import format_value

FlatConfig = dict[str, Any]
"""Settings by dotted key."""


def flatten_config(
    tree: Mapping[str, Any], is_leaf: Callable[[Any], bool] | None = None
) -> FlatConfig:
    """Return `tree` by dotted key. A mapping for which `is_leaf` is true is kept as a value."""
    values: FlatConfig = {}
    for key, value in _iter_leaves(tree, "", is_leaf):
        if key in values:
            raise BadInput(f"{key} is set twice")
        values[key] = value
    return values


def nest_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested form of `values`, whose keys are dotted."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[leaf] = value
    return tree


def nest_top_level(tree: Mapping[str, Any], sections: Collection[str]) -> dict[str, Any]:
    """Move each key `section.rest` to `tree[section][rest]`, for the given `sections`."""
    nested = dict(tree)
    for key in tree:
        section, dot, rest = key.partition(".")
        if dot and section in sections:
            existing = nested.get(section) or {}
            if not isinstance(existing, dict) or rest in existing:
                raise BadInput(f"{key} is set twice")
            nested[section] = existing | {rest: nested.pop(key)}
    return nested


def format_settings(values: Mapping[str, Any], other_keys: Collection[str] = ()) -> str:
    """Format `values` as in `gga=off n1=2`, with suffixes unique among `other_keys`."""
    keys = {*values, *other_keys}
    return " ".join(
        f"{get_unique_suffix(key, keys)}={format_value(value)}" for key, value in values.items()
    )


def _iter_leaves(
    tree: Mapping[str, Any], prefix: str, is_leaf: Callable[[Any], bool] | None
) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and not (is_leaf and is_leaf(value)):
            yield from _iter_leaves(value, f"{prefix}{key}.", is_leaf)
        else:
            yield f"{prefix}{key}", value


def get_unique_suffix(key: str, keys: Collection[str]) -> str:
    """Return the shortest suffix of the dotted `key` that no other of `keys` shares."""
    parts = key.split(".")
    for start in reversed(range(len(parts))):
        suffix = ".".join(parts[start:])
        if not any(other != key and f".{other}".endswith(f".{suffix}") for other in keys):
            return suffix
    return key
