"""Resolves the arms of a table: what each inherits from the baseline, and its name."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...search_spaces.ablations import BASELINE, RECIPE_KEYS, Ablation
from ...search_spaces.dotted_keys import FlatConfig, format_settings
from ...search_spaces.errors import BadInput, prefix_errors
from ...search_spaces.paths import abbreviate_path
from ...search_spaces.search import Search
from ..stages.builder import StageBuilder
from ..stages.config import Configuration, is_valid_key, merge_values
from ..stages.registry import load_recipe

_SHARED_SECTIONS = ("data.", "lips.", "evaluate.")


@dataclass(frozen=True)
class ArmSpec:
    """A trained arm, before any search result is applied."""

    name: str | None  # None unless the user named it
    run_name: str
    raw_changes: FlatConfig  # as in the study file
    base: Configuration  # the study's, or a preset's with what the arm inherits
    changes: FlatConfig  # to `base`
    has_own_recipe: bool = False  # whether it starts from a preset
    table_changes: FlatConfig = field(default_factory=dict)  # for all arms of its table

    @property
    def overrides(self) -> FlatConfig:
        return self.table_changes | self.changes

    def restrict_search(self, search: Search) -> Search | None:
        """Return `search` with the keys that the arm's recipe has, or None if the arm sets all."""
        space = {
            key: distribution
            for key, distribution in search.space.items()
            if all(map(self.base.has_key, [key, *distribution.when]))
        }
        if space.keys() <= self.changes.keys():
            return None
        overrides = search.overrides
        if self.has_own_recipe:
            expanded = _expand_train_keys(self.base.recipe_name, overrides)
            overrides = {key: value for key, value in expanded.items() if self.base.has_key(key)}
        return search.model_copy(update={"space": space, "overrides": overrides})


def list_arm_specs(builder: StageBuilder, ablation: Ablation) -> list[ArmSpec]:
    """Return the baseline, followed by the trained arms of `ablation`."""
    arms = [ArmSpec(BASELINE, BASELINE, {}, builder.base, {})]
    formatter = CellFormatter(ablation)
    for name, raw_changes in ablation.list_changes():
        run_name = name or formatter.format_name(raw_changes)
        base, changes = builder.base, {k: v for k, v in raw_changes.items() if k not in RECIPE_KEYS}
        # A level that names the baseline's recipe or preset is no change.
        has_own_recipe = any(
            name or raw_changes[key] != getattr(builder.study, key)
            for key in raw_changes.keys() & RECIPE_KEYS
        )
        with prefix_errors(run_name):
            if has_own_recipe:
                base, changes = _start_from_preset(builder, raw_changes)
            changes = base.apply_overrides(changes).select_values(changes)
        arms.append(ArmSpec(name, run_name, raw_changes, base, changes, has_own_recipe))
    if any(_needs_remix(builder, arm) for arm in arms):
        # Otherwise its difference from the other rows would include the effect of remixing.
        return [replace(arm, table_changes={"data.remix": True}) for arm in arms]
    return arms


def name_arms(
    arms: list[ArmSpec], ablation: Ablation, baseline: Configuration, post_hoc_keys: Collection[str]
) -> Iterator[tuple[str, ArmSpec]]:
    """Yield each of `arms` with its row name. The baseline replaces an arm that equals it."""
    named: dict[str, tuple[FlatConfig, ArmSpec]] = {}
    formatter, current = CellFormatter(ablation), get_row_values(baseline, ablation.keys)
    for arm in arms[1:]:
        config = arm.base.apply_overrides(arm.changes)
        differing = {
            key: value
            for key, value in get_row_values(config, arm.raw_changes).items()
            if (key, value) not in current.items() or key in post_hoc_keys
        }
        name = arm.name or formatter.format_name(differing) or BASELINE
        if name in named and named[name][0] != differing:  # values that are equal to six digits
            name = f"{name} ({len(named)})"
        named.setdefault(name, (differing, arms[0] if name == BASELINE else arm))
    if BASELINE not in named:
        yield BASELINE, arms[0]
    yield from ((name, arm) for name, (_, arm) in named.items())


def get_row_values(config: Configuration, keys: Iterable[str]) -> FlatConfig:
    """Return the values of those `keys` that `config` has, which may be `recipe` and `preset`."""
    values = config.values | {"recipe": config.recipe_name, "preset": config.preset}
    return {key: values[key] for key in keys if key in values}


class CellFormatter:
    """Formats a table's settings for its cells, with paths reduced to their last components."""

    def __init__(self, ablation: Ablation) -> None:
        self._keys = ablation.keys
        self._paths = {
            item
            for _, changes in ablation.list_changes()
            for value in changes.values()
            for item in (value if isinstance(value, list) else [value])
            if _is_path(item)
        }

    def abbreviate_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.abbreviate_value(item) for item in value]
        return abbreviate_path(value, self._paths) if _is_path(value) else value

    def format_name(self, changes: FlatConfig) -> str:
        values = {key: self.abbreviate_value(value) for key, value in changes.items()}
        return format_settings(values, self._keys)


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("/", "s3://"))


def _start_from_preset(
    builder: StageBuilder, changes: FlatConfig
) -> tuple[Configuration, FlatConfig]:
    """Return the settings that an arm with its own recipe or preset inherits, and its changes."""
    study = builder.study
    recipe_name, preset = changes.get("recipe", study.recipe), changes.get("preset", study.preset)
    if not (isinstance(recipe_name, str) and isinstance(preset, str)):
        raise BadInput(f"expected names, got recipe={recipe_name!r} and preset={preset!r}")
    if "preset" not in changes and preset not in (presets := load_recipe(recipe_name).presets):
        raise BadInput(
            f"{recipe_name} has no preset {preset!r}; set the arm's preset to one of "
            f"{', '.join(presets)}"
        )
    values = builder.base.portable_values
    inherited = {key: value for key, value in values.items() if key.startswith(_SHARED_SECTIONS)}
    if changes.get("lips.weights") and inherited.get("lips.front_end") == "small":
        del inherited["lips.front_end"]  # the arm's weights select it
    # The first training of a staged baseline stands for `train`.
    first_stage = f"{builder.base.trainings[0].kind}."
    train = {
        key.removeprefix(first_stage) if key.startswith(f"{first_stage}train.") else key: value
        for key, value in study.settings.items()
        if ".train." in f".{key}"
    }
    inherited |= _expand_train_keys(recipe_name, train)
    inherited = {k: v for k, v in inherited.items() if is_valid_key(recipe_name, k)}
    own_changes = {key: value for key, value in changes.items() if key not in RECIPE_KEYS}
    own_changes = _expand_train_keys(recipe_name, own_changes)
    # The arm may set what its recipe requires, so its changes are validated with the rest.
    return Configuration.from_preset(
        recipe_name, preset, merge_values(recipe_name, inherited, own_changes)
    ), own_changes


def _expand_train_keys(recipe_name: str, values: FlatConfig) -> FlatConfig:
    """Apply each `train.KEY` to all stages of a staged recipe, except those that set their own."""
    expanded: FlatConfig = {}
    sections = load_recipe(recipe_name).settings_class.model_fields
    for key, value in values.items():
        staged_keys = [f"{s}.{key}" for s in sections if is_valid_key(recipe_name, f"{s}.{key}")]
        if key.startswith("train.") and staged_keys:
            expanded = dict.fromkeys(staged_keys, value) | expanded
        else:
            expanded[key] = value
    return expanded


def _needs_remix(builder: StageBuilder, arm: ArmSpec) -> bool:
    """Return whether the `data.training` of `arm` remixes published mixtures that others do not."""
    if not any(key.startswith("data.training.") for key in arm.changes):
        return False
    config = arm.base.apply_overrides(arm.changes)
    return bool(
        builder.base.data.remix is None
        and config.data.apply_training_overrides().should_remix
        != builder.base.data.apply_training_overrides().should_remix
        and builder.get_index(config).splits["train"].premixed
    )
