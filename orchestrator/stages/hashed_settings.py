"""Selects the settings that are hashed into a stage id, with files replaced by digests."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import BadInput
from ...search_spaces.paths import CHECKOUT, FileKeys, is_path_key
from ...search_spaces.validation import iter_section_classes
from ...trainables.common.files import hash_directory, hash_file
from ...trainables.settings import TrainSettings

_AVSWEEP_PACKAGE = __name__.partition(".")[0]


@functools.cache
def is_execution_only(key: str) -> bool:
    return any(_has_key_suffix(key, f"train.{name}") for name in TrainSettings.EXECUTION_ONLY)


def select_hashed_settings(
    settings: Mapping[str, Any], added_defaults: FlatConfig, file_keys: FileKeys, prefix: str = ""
) -> dict[str, Any]:
    """Return the part of `settings` that is hashed, with files replaced by their digests.

    Execution-only settings are omitted. So are those at their value in `added_defaults`, which the
    accepted code did not have.
    """
    selected = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if _is_checkout(key, file_keys):
            continue
        if is_execution_only(key) or any(
            _has_key_suffix(key, k) and value == added_defaults[k] for k in added_defaults
        ):
            continue
        if isinstance(value, Mapping) and value:
            if section := select_hashed_settings(value, added_defaults, file_keys, f"{key}."):
                selected[name] = section
        else:
            selected[name] = replace_files_by_digests(key, value, file_keys)
    return selected


def _is_checkout(key: str, file_keys: FileKeys) -> bool:
    """Return whether `key` is the checkout of `external`, which its code fingerprint identifies."""
    return key == CHECKOUT and key not in file_keys


def _has_key_suffix(key: str, suffix: str) -> bool:
    return key == suffix or key.endswith(f".{suffix}")


def select_hashed_training_settings(
    settings: BaseModel, added_defaults: FlatConfig
) -> dict[str, Any]:
    """Apply `select_hashed_settings` to the settings of a training."""
    return select_hashed_settings(
        settings.model_dump(mode="json"), added_defaults, get_file_keys(type(settings))
    )


@functools.cache
def get_file_keys(settings_class: type[BaseModel]) -> FileKeys:
    """Map the dotted key of each `Path` or `str` field that a user declared to that type."""
    return dict(_iter_file_keys(settings_class, ""))


def is_file_value(key: str, value: Any, file_keys: FileKeys) -> bool:
    """Return whether `value` names a file. A user's `str` setting does only if the file exists."""
    if not (value and isinstance(value, str)):
        return False
    is_own_checkout = key == CHECKOUT and key in file_keys
    if file_keys.get(key) is Path or (is_path_key(key) and not is_own_checkout):
        return True
    return key in file_keys and os.path.isfile(value)  # noqa: PTH113 (it takes any text)


def replace_files_by_digests(key: str, value: Any, file_keys: FileKeys) -> Any:
    if isinstance(value, list) and key in file_keys:
        return [replace_files_by_digests(key, item, file_keys) for item in value]
    if not is_file_value(key, value, file_keys):
        return value
    path = Path(str(value))
    try:
        return hash_directory(path) if key in file_keys and path.is_dir() else hash_file(path)
    except OSError as error:
        raise BadInput(f"{key}: cannot read {path}: {error.strerror}") from None


def iter_files(values: Mapping[str, Any], file_keys: FileKeys) -> Iterator[tuple[str, str]]:
    """Yield the key and the path of each file or directory that dotted `values` name."""
    for key, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if is_file_value(key, item, file_keys):
                yield key, item


def _iter_file_keys(model: type[BaseModel], prefix: str) -> Iterator[tuple[str, type]]:
    for name, field in model.model_fields.items():
        for section in iter_section_classes(field.annotation):
            yield from _iter_file_keys(section, f"{prefix}{name}.")
        owner = next(
            base
            for base in reversed(model.__mro__)
            if name in _get_fields(base) and _get_fields(base)[name].annotation == field.annotation
        )
        if owner.__module__.partition(".")[0] != _AVSWEEP_PACKAGE:
            types = set(_iter_types(field.annotation))
            if any(issubclass(kind, PurePath) for kind in types):
                yield prefix + name, Path
            elif str in types:
                yield prefix + name, str


def _get_fields(base: type) -> Mapping[str, Any]:
    return base.model_fields if issubclass(base, BaseModel) else {}


def _iter_types(annotation: Any) -> Iterator[type]:
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _iter_types(argument)
    if isinstance(annotation, type):
        yield annotation
