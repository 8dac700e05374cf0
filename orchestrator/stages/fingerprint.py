"""Code fingerprints, and the policy for a study whose training code has changed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ...models.plugins import iter_plugins
from ...search_spaces.dotted_keys import FlatConfig, flatten_config
from ...search_spaces.errors import BadInput
from ...trainables.common.user_code import cache_user_code
from ...trainables.metrics import registry
from ...trainables.recipe import Recipe, Training
from ...trainables.task import Task
from ...trainables.training import trainer
from ..storage.hashing import hash_json
from ..storage.stage_store import StageStore
from ..storage.study_store import StudyStore
from .registry import load_recipe
from .source_hashing import (
    hash_checkout_sources,
    hash_sources,
    hash_user_sources,
    select_user_modules,
)

_ORCHESTRATOR = __name__.rsplit(".", 2)[0]
# A string, since that module imports this package.
_SCORING_MODULE = f"{_ORCHESTRATOR}.execution.scoring"


@cache_user_code
def hash_training_sources(task: type[Task[Any]]) -> dict[str, str]:
    """Hash the modules of `task` and of the trainer, by name. Metrics are excluded."""
    return hash_sources([task.__module__, trainer.__name__], skip=(f"{registry.__package__}.",))


def hash_checkout(training: Training) -> dict[str, str]:
    """Hash the files of the checkout that `training` imports its network from, if any."""
    checkout = training.task.get_checkout(training.settings)
    return hash_checkout_sources(*checkout) if checkout else {}


def compute_checkout_digest(trainings: Iterable[Training]) -> str | None:
    hashes = list(filter(None, map(hash_checkout, trainings)))
    return hash_json(hashes) if hashes else None


def list_plugin_modules(training: Training, key_suffix: str = "") -> list[str]:
    """Return the user modules of the plug-ins of `training` whose key ends in `key_suffix`."""
    plugins = iter_plugins(training.settings)
    return select_user_modules(name for key, name in plugins if key.endswith(key_suffix))


def list_model_plugin_modules(trainings: Iterable[Training]) -> list[str]:
    """Return the modules of the plug-ins that a trained model still needs."""
    return [name for training in trainings for name in list_plugin_modules(training, "front_end")]


def hash_all_sources(training: Training) -> dict[str, str]:
    plugins = hash_user_sources(list_plugin_modules(training))
    return hash_training_sources(training.task) | hash_checkout(training) | plugins


@cache_user_code
def compute_scoring_fingerprint(recipe_name: str | None, tasks: tuple[type[Task[Any]], ...]) -> str:
    """Hash the code of the models, the post-processing and the metrics.

    A change triggers rescoring without a prompt, since that is cheap and alters no model. Scoring
    without a model has no `recipe_name` and no `tasks`.
    """
    finish = type(load_recipe(recipe_name)).finish if recipe_name else Recipe.finish
    roots = [finish.__module__, *(task.__module__ for task in tasks), _SCORING_MODULE]
    return hash_json(hash_sources(roots, skip=(f"{_ORCHESTRATOR}.storage.",)))


class AcceptedFingerprint(NamedTuple):
    fingerprint: str
    added_defaults: FlatConfig  # the defaults of settings that are newer than the fingerprint


class FingerprintRegistry:
    """The code fingerprint in the ids of a study's trainings, for each stage kind and task."""

    def __init__(self, study_store: StudyStore, store: StageStore, on_change: str | None) -> None:
        self._study_store, self._store, self._on_change = study_store, store, on_change
        self._entries = study_store.read_shared_state("code", {})

    def get_accepted(self, recipe_name: str, training: Training) -> AcceptedFingerprint:
        kind_key, sources = f"{recipe_name} {training.kind}", hash_all_sources(training)
        checkout = training.task.get_checkout(training.settings) or ()
        key = " ".join(
            [kind_key, training.task.get_id(), *checkout, *list_plugin_modules(training)]
        )
        # Up to version 0.2.0, all tasks of one kind shared an entry.
        entry: Any = self._entries.get(key) or self._entries.get(kind_key)
        if entry is None or entry["sources"] != sources:
            reused = entry and self._apply_change_policy(entry, training)
            current: dict[str, Any] = {"fingerprint": hash_json(sources)}
            entry = (reused or current) | {"sources": sources}
        self._entries[key] = entry
        return AcceptedFingerprint(entry["fingerprint"], entry.get("added", {}))

    def save(self) -> None:
        self._study_store.write_shared_state("code", self._entries)

    def _apply_change_policy(
        self, entry: dict[str, Any], training: Training
    ) -> dict[str, Any] | None:
        """Return `entry` if its trainings are reused, or None if the current code applies."""
        sources = hash_all_sources(training)
        if entry["fingerprint"] == hash_json(sources):
            return None
        stored = self._store.find_training_by_fingerprint(
            training.kind, training.task.get_id(), entry["fingerprint"]
        )
        if stored is None:
            return None
        if self._on_change is None:
            changed_modules = sorted(dict(entry["sources"].items() ^ sources.items()))
            raise BadInput(
                f"the code of the {training.kind} stage has changed since this study last ran: "
                f"{', '.join(changed_modules)}\n"
                "Add `--on-code-change reuse` to keep the existing trainings, or "
                "`--on-code-change retrain` to repeat them."
            )
        if self._on_change != "reuse":
            return None
        added_defaults = _get_added_defaults(stored["settings"], training.settings)
        return entry | {"added": added_defaults | entry.get("added", {})}


def _get_added_defaults(
    stored: dict[str, Any], settings: BaseModel, prefix: str = ""
) -> FlatConfig:
    defaults: FlatConfig = {}
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if isinstance(value, BaseModel) and isinstance(stored.get(name), dict):
            defaults |= _get_added_defaults(stored[name], value, f"{prefix}{name}.")
        elif name not in stored and not field.is_required():
            default = field.get_default(call_default_factory=True)
            tree = {prefix + name: to_jsonable_python(default)}
            defaults |= flatten_config(tree, is_leaf=lambda mapping: not mapping)
    return defaults
