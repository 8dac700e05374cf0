"""A trained model, and the serialized description from which it is rebuilt."""

import functools
import hashlib
import os
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ...models.lips.front_end import PrecomputedFeatures
from ...models.settings import Settings
from ...search_spaces.dotted_keys import FlatConfig, flatten_config, format_settings, nest_config
from ...search_spaces.errors import BadInput, prefix_errors
from ...search_spaces.paths import CHECKOUT, is_path_key
from ...search_spaces.validation import format_unknown_name, validate_model
from ...trainables.common.files import write_atomically
from ...trainables.inference.separator import Separator
from ...trainables.pretrained.checkpoint import Weights, check_state_dict
from ...trainables.recipe import Recipe, Training, build_chain
from ...trainables.recipes.external.recipe import ExternalTask
from ...trainables.task import Task, TaskSettings
from ..stages.registry import get_built_in_tasks, load_recipe
from ..storage.download_cache import download_remote_paths
from ..storage.hashing import hash_json

FORMAT_KEY, FORMAT_VERSION = "avsweep_model", 1


class StageSpec(Settings):
    """One training, as in its `stage.json`. The field names are stored in saved models."""

    kind: str
    task: str
    settings: dict[str, Any]


class ModelSpec(Settings):
    """A recipe and its chain of trainings. The field names are stored in saved models."""

    recipe: str
    chain: list[StageSpec]
    values: FlatConfig = {}  # the recipe's settings where known, for post-processing

    def build_trainings(self) -> list[Training]:
        recipe = load_recipe(self.recipe)
        return [_build_training(self._add_checkout(stage), recipe) for stage in self.chain]

    def _add_checkout(self, stage: StageSpec) -> StageSpec:
        """Restore the checkout of an `external` stage, whose stored settings have no paths."""
        if stage.task != ExternalTask.get_id():
            return stage
        if not self.values.get(CHECKOUT):
            raise BadInput(f"needs the code of its network; set {CHECKOUT}=DIRECTORY")
        model = stage.settings["model"] | {"checkout": download_remote_paths(self.values)[CHECKOUT]}
        return stage.model_copy(update={"settings": stage.settings | {"model": model}})

    def build_settings(self) -> Settings:
        last = self.build_trainings()[-1].settings
        schema = load_recipe(self.recipe).settings_class
        stored = flatten_config(last.model_dump(mode="json")) if type(last) is schema else {}
        return validate_model(schema, nest_config(stored | self.values))

    def apply_study_settings(self, study: FlatConfig) -> ModelSpec:
        """Return a copy with the settings of `study`.

        Paths become base names, since models are shared. A checkout is needed to run the model.
        """
        sections = load_recipe(self.recipe).settings_class.model_fields
        values = {
            key: Path(value).name if value and is_path_key(key) and key != CHECKOUT else value
            for key, value in study.items()
            if key.partition(".")[0] in sections
        }
        return self.model_copy(update={"values": values})

    def apply_overrides(self, overrides: FlatConfig) -> ModelSpec:
        """Return a copy with `overrides`: post-hoc settings, and the location of a checkout."""
        post_hoc = dict(overrides)
        if self.chain[-1].task == ExternalTask.get_id() and (
            checkout := post_hoc.pop(CHECKOUT, None)
        ):
            values = self.values | {CHECKOUT: str(Path(checkout).expanduser().resolve())}
            return self.model_copy(update={"values": values}).apply_overrides(post_hoc)
        if not post_hoc:
            return self
        if unknown_keys := sorted(post_hoc.keys() - self.get_post_hoc_values().keys()):
            raise BadInput(
                format_unknown_name("post-hoc setting", unknown_keys[0], self.get_post_hoc_values())
            )
        updated = self.model_copy(update={"values": self.values | post_hoc})
        if missing_trainings := load_recipe(self.recipe).trainings(updated.build_settings())[
            len(self.chain) :
        ]:
            raise BadInput(
                f"{format_settings(post_hoc)} requires a {missing_trainings[0].kind} stage, which "
                "this model lacks"
            )
        return updated

    def get_post_hoc_values(self) -> FlatConfig:
        sections = set(load_recipe(self.recipe).post_hoc)
        return flatten_config(self.build_settings().model_dump(mode="json", include=sections))


def infer_recipe_name(stage: StageSpec) -> str:
    """Return the recipe of `stage`: a built-in one, or the one in its task's module."""
    if stage.task in get_built_in_tasks():
        return get_built_in_tasks()[stage.task][0]
    module = _import_task(stage).__module__
    candidates = [
        candidate
        for candidate in _list_subclasses(module, Recipe)
        if candidate.__module__ == module
    ]
    candidates = [
        candidate
        for candidate in candidates
        if stage.task.startswith(f"{module}.{candidate.__name__}.")
    ] or candidates
    if len(candidates) != 1:
        raise BadInput(f"cannot infer the recipe of {stage.task}; set it with --recipe MODULE:NAME")
    return f"{module}:{candidates[0].__qualname__}"


def _import_task(stage: StageSpec) -> type[Task[Any]]:
    try:
        task = pkgutil.resolve_name(stage.task)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInput(
            f"cannot import {stage.task}, which trained it: {error}. Run in the directory of your "
            "code, or add that directory to PYTHONPATH."
        ) from None
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise BadInput(f"{stage.task} is not a subclass of Task")
    return task


def _build_training(stage: StageSpec, recipe: Recipe[Any]) -> Training:
    """Rebuild the training of `stage`.

    Its settings class is the recipe's, or in the task's module.
    """
    if stage.task in get_built_in_tasks():
        default = get_built_in_tasks()[stage.task][1]
        return Training(
            stage.kind, default.task, validate_model(type(default.settings), stage.settings)
        )
    task = _import_task(stage)
    module_classes = sorted(
        _list_subclasses(task.__module__, TaskSettings), key=lambda c: len(c.model_fields)
    )
    candidates = [recipe.settings_class] if issubclass(recipe.settings_class, TaskSettings) else []
    for schema in candidates + module_classes:
        with suppress(BadInput):
            return Training(stage.kind, task, validate_model(schema, stage.settings))
    with prefix_errors(f"its settings do not match the current {stage.task}"):
        return Training(
            stage.kind,
            task,
            validate_model([TaskSettings, *module_classes, *candidates][-1], stage.settings),
        )


def _list_subclasses[T](module: str, base: type[T]) -> list[type[T]]:
    members = vars(sys.modules[module]).values()
    return [member for member in members if isinstance(member, type) and base in member.__mro__]


class TrainedModel(Separator):
    """The result of `load_model`. Call `separate` to run it on arrays.

    Attributes:
        network: The torch module.
        settings: The recipe's settings.
    """

    def __init__(self, spec: ModelSpec, weights: Weights, label: str, device: torch.device) -> None:
        self._spec, self._label = spec, label
        self.settings, trainings = spec.build_settings(), spec.build_trainings()
        recipe, network = load_recipe(spec.recipe), build_chain(trainings)
        check_state_dict(weights, network.state_dict(), "the model that its settings describe")
        network.load_state_dict(weights)
        widths = (m.features for m in network.modules() if isinstance(m, PrecomputedFeatures))
        postprocessor = functools.partial(recipe.finish, settings=self.settings)
        speakers = trainings[-1].task.speakers_per_pass
        super().__init__(network, postprocessor, speakers, next(widths, None), device)

    def __str__(self) -> str:
        return ", ".join(
            filter(None, [self._label, format_settings(self._spec.get_post_hoc_values())])
        )

    @functools.cached_property
    def digest(self) -> str:
        weights = hashlib.sha256()
        for tensor in self.network.state_dict().values():
            weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return hash_json([self._spec.model_dump(mode="json"), weights.hexdigest()])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the model to the single file `path`, which loads without a work directory."""
        saved = {
            FORMAT_KEY: FORMAT_VERSION,
            "blueprint": self._spec.model_dump(mode="json"),
            "state_dict": {name: value.cpu() for name, value in self.network.state_dict().items()},
        }
        try:
            with write_atomically(Path(path).expanduser()) as file:
                torch.save(saved, file)
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror}") from None
