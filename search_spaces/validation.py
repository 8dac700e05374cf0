"""Validates settings with pydantic, and formats its errors as messages."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .dotted_keys import nest_top_level
from .errors import BadInput
from .typo_hints import get_typo_hint


class SchemaModel(BaseModel):
    """Base class of the study schema's sections. It accepts dotted keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _nest_dotted_keys(cls, value: Any) -> Any:
        return nest_top_level(value, cls.model_fields) if isinstance(value, dict) else value


def validate_model[ModelT: BaseModel](model: type[ModelT], tree: Mapping[str, Any]) -> ModelT:
    """Return `tree` as an instance of `model`, or raise BadInput with a line for each error."""
    try:
        validated = model.model_validate(tree)
    except ValidationError as error:
        messages = dict.fromkeys(_format_error(model, details) for details in error.errors())
        raise BadInput("\n".join(messages)) from None
    if key := next(_find_true_as_number(tree, validated, ""), None):
        raise BadInput(f"{key}: expected a number, got true")
    return validated


def format_unknown_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Return an error message for the unknown `name` that suggests the closest valid one."""
    names = list(valid_names)
    completions = [valid for valid in names if valid.startswith(f"{name.lower()}_")]
    nearest = difflib.get_close_matches(name.lower(), completions or names, n=1, cutoff=0)
    suggestion = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {name!r}{get_typo_hint(name)}{suggestion}"


def iter_keys(model: type[BaseModel]) -> Iterator[str]:
    """Yield the dotted key of each setting and section of `model`."""
    for name, field in model.model_fields.items():
        yield name
        for section in iter_section_classes(field.annotation):
            yield from (f"{name}.{key}" for key in iter_keys(section))


def iter_mapping_keys(model: type[BaseModel]) -> Iterator[str]:
    """Yield the dotted key of each setting of `model` that is a `dict`."""
    for name, field in model.model_fields.items():
        if get_origin(field.annotation) is dict:
            yield name
        for section in iter_section_classes(field.annotation):
            yield from (f"{name}.{key}" for key in iter_mapping_keys(section))


def iter_section_classes(annotation: Any) -> Iterator[type[BaseModel]]:
    if get_args(annotation):
        for argument in get_args(annotation):
            yield from iter_section_classes(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def _get_field_names(model: type[BaseModel], location: Sequence[Any]) -> list[str]:
    """Return the field names of the section at `location`, skipping parts such as table names."""
    for part in location:
        if field := model.model_fields.get(part):
            model = next(iter_section_classes(field.annotation), model)
    return list(model.model_fields)


def _find_true_as_number(raw: Any, parsed: Any, key: str) -> Iterator[str]:
    """Yield each key whose `raw` value is True and was parsed as the number 1."""
    if raw is True and type(parsed) in (int, float):
        yield key.lstrip(".")
    elif isinstance(raw, Mapping) and isinstance(parsed, BaseModel | dict):
        fields = parsed if isinstance(parsed, dict) else vars(parsed)
        for name, value in raw.items():
            yield from _find_true_as_number(value, fields.get(name), f"{key}.{name}")
    elif isinstance(raw, list) and isinstance(parsed, list | tuple):
        for value, item in zip(raw, parsed, strict=False):
            yield from _find_true_as_number(value, item, key)


def _format_error(model: type[BaseModel], error_details: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in error_details["loc"] if part != "[key]")
    input_text = f"{error_details['input']!r:.200}{get_typo_hint(error_details['input'])}"
    if error_details["type"] == "extra_forbidden":
        section = key.rpartition(".")[0]
        names = _get_field_names(model, error_details["loc"][:-1])
        return format_unknown_name(
            "setting", key, (f"{section}.{name}".lstrip(".") for name in names)
        )
    if error_details["type"] == "missing":
        return f"{key} is missing"
    if error_details["type"] in ("model_type", "dict_type"):
        return f"{key}: expected a mapping such as {{key: value}}, got {input_text}"
    if error_details["type"] == "value_error":
        message = f"{error_details['ctx']['error']}{get_typo_hint(error_details['input'])}"
        return ": ".join(filter(None, [key, message]))
    if error_details["type"] == "too_long":
        return f"{key}: {error_details['msg'].replace(' after validation', '')}"
    return f"{key}: {error_details['msg']}, got {input_text}"
