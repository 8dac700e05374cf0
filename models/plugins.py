"""Settings that name a built-in choice, or a user's code by its import path."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import AfterValidator, BaseModel

_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")


def is_import_path(name: str) -> bool:
    return bool(_IMPORT_PATH.fullmatch(name))


def allow_plugin_or(*built_in: str) -> AfterValidator:
    """Return the validator of a string that is one of `built_in`, or `module:Name`."""

    def validate_name(name: str) -> str:
        if name not in built_in and not is_import_path(name):
            raise ValueError(f"expected {', '.join(built_in)} or module:Name, got {name!r:.200}")
        return name

    return AfterValidator(validate_name)


def check_arguments_are_read(settings: BaseModel, name_field: str, arguments_field: str) -> None:
    """Raise ValueError if `settings` has arguments for a built-in choice, which takes none."""
    name = getattr(settings, name_field)
    if getattr(settings, arguments_field) and not is_import_path(name):
        raise ValueError(
            f"{name_field}: {name} takes no arguments; set `{arguments_field}: null` in this "
            "section"
        )


def iter_plugins(settings: BaseModel, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the import path of each plug-in in `settings`.

    A section lists the fields that may name one, in its value or its keys, in `PLUGIN_FIELDS`.
    """
    for field, value in settings:
        if isinstance(value, BaseModel):
            yield from iter_plugins(value, f"{prefix}{field}.")
        elif field in getattr(settings, "PLUGIN_FIELDS", ()):
            names: Any = [value] if isinstance(value, str) else value
            yield from ((prefix + field, name) for name in names if is_import_path(name))
