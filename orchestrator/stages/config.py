"""A complete, validated set of a recipe's settings."""

import difflib
import pkgutil
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pydantic import create_model

from ...models.plugins import iter_plugins
from ...models.settings import Settings
from ...search_spaces.dotted_keys import FlatConfig, flatten_config, nest_config
from ...search_spaces.errors import BadInput
from ...search_spaces.paths import TEST_SETS, is_test_set_key
from ...search_spaces.study import StudySchema
from ...search_spaces.validation import (
    format_unknown_name,
    iter_keys,
    iter_mapping_keys,
    validate_model,
)
from ...trainables.common.user_code import cache_user_code, report_user_errors
from ...trainables.data.settings import DataSettings, SceneSettings, TestSetSettings
from ...trainables.evaluation.settings import EvaluateSettings
from ...trainables.metrics.registry import METRICS
from ...trainables.pretrained.start_weights import StartSettings
from ...trainables.recipe import Training
from ..storage.download_cache import download_remote_paths
from .hashed_settings import get_file_keys
from .registry import load_recipe


class Configuration:
    """The settings of one model. Overrides apply to `raw_values`, not to the resolved `values`.

    `values` keeps S3 URIs. The typed settings contain the paths of this node's copies.
    """

    def __init__(self, recipe_name: str, raw_values: FlatConfig, preset: str | None = None) -> None:
        self.recipe_name, self.raw_values, self.preset = recipe_name, raw_values, preset
        self.recipe = load_recipe(recipe_name)
        self.file_keys = get_file_keys(self.recipe.settings_class)
        _validate_keys(recipe_name, raw_values)
        validated = validate_model(
            _build_schema(recipe_name), {"data": {}, **nest_config(raw_values)}
        )
        self.values = flatten_config(validated.model_dump(mode="json"))
        for key in self._list_inherited_keys():
            self.values[key] = self.values[key.replace(".training.", ".")]
        if (local_values := download_remote_paths(raw_values)) != raw_values:
            validated = validate_model(
                _build_schema(recipe_name), {"data": {}, **nest_config(local_values)}
            )
        sections = dict(validated)
        self.data: DataSettings = sections.pop("data")
        self.evaluate: EvaluateSettings = sections.pop("evaluate")
        self.settings = self.recipe.settings_class.model_construct(**sections)
        self.trainings = [
            _inherit_start(training, sections["start"])
            for training in self.recipe.trainings(self.settings)
        ]
        for training in self.trainings:
            for key, name in iter_plugins(training.settings):
                _import_plugin(key, name)
            monitor = training.settings.train.monitor
            if monitor != "loss" and monitor not in METRICS:
                raise BadInput(format_unknown_name("monitor", monitor, ["loss", *METRICS]))

    @classmethod
    def from_preset(cls, recipe_name: str, preset: str, raw_values: FlatConfig) -> Configuration:
        presets = load_recipe(recipe_name).presets
        if preset not in presets:
            raise BadInput(format_unknown_name("preset", preset, presets))
        _validate_keys(recipe_name, raw_values, list(iter_keys(StudySchema)))
        return cls(
            recipe_name,
            merge_values(recipe_name, flatten_config(presets[preset]), raw_values),
            preset,
        )

    def apply_overrides(self, overrides: FlatConfig) -> Configuration:
        if not overrides:
            return self
        raw_values = merge_values(self.recipe_name, self.raw_values, overrides)
        return Configuration(self.recipe_name, raw_values, self.preset)

    @property
    def portable_values(self) -> FlatConfig:
        """`values` as input for another configuration, in which `data.training` follows `data`."""
        inherited = self._list_inherited_keys()
        return {key: value for key, value in self.values.items() if key not in inherited}

    def get_test_data(self, name: str, test_set: FlatConfig) -> DataSettings:
        """Return `data` with the settings of the test set `name`."""
        if not test_set:
            return self.data
        prefix = f"{TEST_SETS}.{name}."
        local_values = download_remote_paths({prefix + k: v for k, v in test_set.items()})
        settings = {key.removeprefix(prefix): value for key, value in local_values.items()}
        return self.data.apply_test_set(validate_model(TestSetSettings, settings))

    def has_key(self, key: str) -> bool:
        return is_valid_key(self.recipe_name, key)

    def check_has_effect(self, keys: Collection[str]) -> None:
        """Raise BadInput if an arm or a search sets `keys` to no effect."""
        if "loss.kind" in keys and any(key.startswith("loss.terms.") for key in self.values):
            raise BadInput("loss.terms replaces loss.kind; also set `loss.terms: null`")

    def is_post_hoc(self, key: str) -> bool:
        return key.partition(".")[0] in self.recipe.post_hoc

    def select_values(self, keys: Iterable[str]) -> FlatConfig:
        """Return the resolved values of `keys`, in which `off` has become False."""
        try:
            return {
                key: None if _is_mapping(self.recipe_name, key) else self.values[key]
                for key in keys
            }
        except KeyError as error:
            raise BadInput(f"{error.args[0]} is a section; expected a setting in it") from None

    def _list_inherited_keys(self) -> list[str]:
        keys = (f"data.training.{name}" for name in SceneSettings.model_fields)
        return [key for key in keys if key not in self.raw_values]


def merge_values(recipe_name: str, values: FlatConfig, overrides: FlatConfig) -> FlatConfig:
    """Return `values` with `overrides`, in which null removes a mapping's earlier entries."""
    mappings = [key for key in overrides if _is_mapping(recipe_name, key)]
    if key := next((key for key in mappings if overrides[key] is not None), None):
        raise BadInput(f"{key}: expected a mapping of names to values, or null; set {key}.NAME")
    prefixes = tuple(f"{key}." for key in mappings)
    kept = {key: value for key, value in values.items() if not key.startswith(prefixes)}
    return kept | {key: value for key, value in overrides.items() if key not in mappings}


def _is_mapping(recipe_name: str, key: str) -> bool:
    return f"{key}." in _get_mapping_prefixes(recipe_name)


def _inherit_start(training: Training, start: object) -> Training:
    """Give the study's `start` section to a training that has none of its own."""
    is_set = isinstance(start, StartSettings) and start != StartSettings()
    if not (is_set and training.settings.start == StartSettings()):
        return training
    return training._replace(settings=training.settings.model_copy(update={"start": start}))


@cache_user_code
def _import_plugin(key: str, name: str) -> None:
    with report_user_errors(f"{key}: cannot import {name}"):
        pkgutil.resolve_name(name)


def _validate_keys(
    recipe_name: str, keys: Iterable[str], top_level_keys: Sequence[str] = ()
) -> None:
    """Raise BadInput for an unknown key. `top_level_keys` are offered as corrections too."""
    valid_keys = _get_valid_keys(recipe_name)
    for key in keys:
        if is_valid_key(recipe_name, key):
            continue
        section, dot, rest = key.partition(".")
        if section in StudySchema.model_fields or is_test_set_key(key):
            raise BadInput(f"{key} applies to the whole study; an arm or a search cannot set it")
        if section in valid_keys:
            raise BadInput(format_unknown_name("setting", key, [*valid_keys, TEST_SETS]))
        # The keys below these prefixes are user-defined.
        prefixes = ("ablations.", "search.space.", "search.overrides.")
        corrected = (name + dot + rest for name in top_level_keys)
        free_form = [candidate for candidate in corrected if candidate.startswith(prefixes)]
        free_form = [c for c in free_form if difflib.get_close_matches(section, [c.split(".")[0]])]
        raise BadInput(
            format_unknown_name("setting", key, [*valid_keys, *top_level_keys, *free_form])
        )


def is_valid_key(recipe_name: str, key: str) -> bool:
    return key in _get_valid_keys(recipe_name) or is_free_form_key(recipe_name, key)


def is_free_form_key(recipe_name: str, key: str) -> bool:
    """Return whether `key` is below a setting of type `dict`, such as `model.arguments`."""
    return key.startswith(_get_mapping_prefixes(recipe_name))


@cache_user_code
def _get_mapping_prefixes(recipe_name: str) -> tuple[str, ...]:
    return tuple(f"{key}." for key in iter_mapping_keys(_build_schema(recipe_name)))


@cache_user_code
def _build_schema(recipe_name: str) -> type[Settings]:
    base = load_recipe(recipe_name).settings_class
    start: Any = {} if "start" in base.model_fields else {"start": (StartSettings, StartSettings())}
    return create_model(
        "StudySettings",
        __base__=base,
        data=(DataSettings, ...),
        evaluate=(EvaluateSettings, EvaluateSettings()),
        **start,
    )


@cache_user_code
def _get_valid_keys(recipe_name: str) -> frozenset[str]:
    return frozenset(iter_keys(_build_schema(recipe_name)))
