"""The `load_model` function, and the checkpoint formats that it reads."""

import io
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

import torch

from ...search_spaces.dotted_keys import FlatConfig, flatten_config
from ...search_spaces.errors import BadInput, prefix_errors
from ...search_spaces.validation import validate_model
from ...trainables.pretrained.checkpoint import Weights
from ...trainables.recipes.gaanet.importer import import_checkpoint
from ..constants import DEFAULT_WORK_DIRECTORY
from ..stages.model_selection import SelectedRun
from ..storage.filesystem import S3_SCHEME
from ..storage.stage_store import IDENTITY
from ..storage.uris import open_file_system
from ..storage.work_directory import WorkDirectory
from .model import FORMAT_KEY, FORMAT_VERSION, ModelSpec, StageSpec, TrainedModel, infer_recipe_name
from .run_lookup import find_run


def load_model(
    name_or_checkpoint: str | os.PathLike[str],
    dir: str | os.PathLike[str] = DEFAULT_WORK_DIRECTORY,
    *,
    arm: str | None = None,
    seed: int | None = None,
    settings: FlatConfig | None = None,
    recipe: str | None = None,
    device: str | torch.device | None = None,
) -> TrainedModel:
    """Load a trained model from a study, a checkpoint or a saved model.

    Args:
        name_or_checkpoint: A study's name, or the path or URI of a weights file.
        dir: The work directory of the study.
        arm: `ARM` or `TABLE/ARM`. Defaults to the baseline.
        seed: Defaults to the seed that is best on validation.
        settings: Post-hoc settings to override, as in `{"fusion.alpha": 0.5}`, or the
            `model.checkout` of an `external` model.
        recipe: `MODULE:NAME`, for a checkpoint whose recipe is not in its task's module.
        device: Defaults to a GPU if there is one.

    Raises:
        BadInput: The model cannot be found, or does not match its code.
    """
    source, overrides, target_device = (
        os.fspath(name_or_checkpoint),
        flatten_config(settings or {}),
        _resolve_device(device),
    )
    if "/" in source or Path(source).is_file() or source.endswith((".pt", ".pth", ".ckpt")):
        if arm is not None or seed is not None:
            raise BadInput(f"arm and seed select among a study's models, but {source} is a file")
        label = source
        spec, weights = read_checkpoint(_to_uri(source), recipe, overrides)
    else:
        selected = find_run(source, WorkDirectory(Path(dir)), arm, seed)
        label = selected.label
        spec, weights = read_run_checkpoint(selected, recipe, overrides)
    with prefix_errors(label):
        return TrainedModel(spec, weights, label, target_device)


def _to_uri(source: str) -> str:
    if source.startswith("file:"):  # the form of MLflow's `checkpoint` tag
        source = url2pathname(urlsplit(source).path)
    return source if "://" in source else Path(source).expanduser().resolve().as_posix()


def _resolve_device(requested: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(
            0, device=requested or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise BadInput(f"cannot use the device {requested}: {error}".partition("\n")[0]) from None


class LoadedCheckpoint(NamedTuple):
    spec: ModelSpec
    weights: Weights


def read_run_checkpoint(
    run: SelectedRun, recipe: str | None, overrides: FlatConfig
) -> LoadedCheckpoint:
    spec, weights = read_checkpoint(_to_uri(run.checkpoint), recipe or run.recipe, {})
    return LoadedCheckpoint(
        spec.apply_study_settings(run.values).apply_overrides(overrides), weights
    )


def read_checkpoint(uri: str, recipe: str | None, overrides: FlatConfig) -> LoadedCheckpoint:
    """Read a saved model, a store's `best.pt` or `checkpoint.pt`, or an authors' checkpoint."""
    directory, _, name = uri.rpartition("/")
    files = open_file_system(directory or "/")
    with prefix_errors(uri):
        if (content := files.read(name)) is None:
            raise BadInput("is missing")
        saved = _load_weights_only(content)
        if FORMAT_KEY in saved:
            if saved[FORMAT_KEY] > FORMAT_VERSION:
                raise BadInput("was saved by a later avsweep; please upgrade")
            spec = validate_model(
                ModelSpec, saved["blueprint"] | ({"recipe": recipe} if recipe else {})
            )
            return LoadedCheckpoint(spec.apply_overrides(overrides), saved["state_dict"])
        if saved and (stage := files.read_json(IDENTITY)):
            chain = [
                *(_read_upstream_stage(directory, stage_id) for stage_id in stage["upstream"]),
                stage,
            ]
            stage_specs = [
                StageSpec(**{key: entry[key] for key in StageSpec.model_fields}) for entry in chain
            ]
            spec = ModelSpec(recipe=recipe or infer_recipe_name(stage_specs[-1]), chain=stage_specs)
            if not (weights := saved.get("best_weights", saved)):
                raise BadInput("is from a training that has not finished its first epoch")
            return LoadedCheckpoint(spec.apply_overrides(overrides), weights)
    if not uri.startswith(S3_SCHEME):
        return _import_released_checkpoint(Path(uri), overrides)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, prefix_errors(uri):
        Path(scratch, name).write_bytes(content)
        return _import_released_checkpoint(Path(scratch, name), overrides)


def _load_weights_only(content: bytes) -> dict[str, Any]:
    """Load `content` with `weights_only`.

    Return {} on failure; the GAANet importer reports the cause.
    """
    try:
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # the unpickler can raise any exception on damaged bytes
        return {}
    return saved if isinstance(saved, dict) else {}


def _read_upstream_stage(directory: str, stage_id: str) -> dict[str, Any]:
    store = open_file_system(directory.rsplit("/", 2)[0])
    for kind in sorted(store.list_directories("")):
        if store.exists(name := f"{kind}/{stage_id}/{IDENTITY}"):  # `_locks/ID` is a file
            return store.read_json(name)
    raise BadInput(f"depends on the stage {stage_id}, whose {IDENTITY} is not in {store.get_uri()}")


def _import_released_checkpoint(path: Path, overrides: FlatConfig) -> LoadedCheckpoint:
    hint = (
        f"An avsweep checkpoint needs the {IDENTITY} beside it. To move a model as one file, "
        "use load_model(...).save(FILE)."
    )
    training, weights = import_checkpoint(path, overrides, hint)
    settings = training.settings.model_dump(mode="json", exclude_unset=True)
    stage = StageSpec(kind=training.kind, task=training.task.get_id(), settings=settings)
    return LoadedCheckpoint(ModelSpec(recipe=infer_recipe_name(stage), chain=[stage]), weights)
