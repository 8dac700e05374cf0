"""Builds a model from a checkpoint of the authors' GAANet or IIANet, outside any study."""

from pathlib import Path
from typing import Any

from torch import nn

from ....models.lips.front_end import PrecomputedFeatures
from ....models.lips.resnet import LipResNet
from ....search_spaces.dotted_keys import FlatConfig, nest_config
from ....search_spaces.errors import BadInput, prefix_errors
from ....search_spaces.validation import validate_model
from ...pretrained.checkpoint import Weights
from ...pretrained.lip_weights import fill_front_ends
from ...recipe import Training
from .checkpoint import GAANetCheckpoint, load_checkpoint_into
from .task import GAANetTask, GAANetTaskSettings


def import_checkpoint(path: Path, overrides: FlatConfig, hint: str) -> tuple[Training, Weights]:
    """Return the training that describes an authors' checkpoint, and its weights.

    `overrides` may set `lips.weights` and `model.*`. `hint` ends the error for any other file.
    """
    try:
        if not GAANetCheckpoint.from_file(path).is_released:
            raise BadInput("does not contain its settings")
    except BadInput as error:
        raise BadInput(f"{path}: {error}.\n{hint}") from None
    for key in overrides:
        if key != "lips.weights" and not key.startswith("model."):
            raise BadInput(f"the authors' checkpoint accepts lips.weights and model.*, got {key}")
    lip_weights, model = overrides.get("lips.weights"), nest_config(overrides).get("model", {})
    try:
        extractor: Any = load_released(path, lip_weights and Path(lip_weights), **model)
    except BadInput as error:
        hint = "With the authors' checkpoint, --set accepts lips.weights=FILE and model.KEY=VALUE."
        raise BadInput(f"{error}\n{hint}") from None
    front_end = extractor.front_end
    name = "precomputed" if isinstance(front_end, PrecomputedFeatures) else front_end.name
    lips = {"front_end": name, "features": front_end.features}
    sections = {"model": extractor.network.settings.model_dump(), "lips": lips}
    return Training(
        "train", GAANetTask, validate_model(GAANetTaskSettings, sections)
    ), extractor.state_dict()


def load_released(path: Path, lip_weights: Path | None = None, **model: Any) -> nn.Module:
    """Load an authors' checkpoint as an extractor in evaluation mode, with sizes inferred from it.

    Args:
        path: The checkpoint.
        lip_weights: The LRW ResNet-18, which only their Lightning checkpoints include.
        **model: Settings that cannot be inferred. `n1` and `n2` default to the paper's, and `amf`
            to `gga`.
    """
    with prefix_errors(path):
        saved = GAANetCheckpoint.from_file(path)
        if not saved.is_released:
            raise BadInput(
                "is an avsweep checkpoint, and needs the settings that it was trained with"
            )
        lips: dict[str, Any] = {"front_end": "resnet18"}
        if saved.lip_features != LipResNet.features:
            lips = {"front_end": "precomputed", "features": saved.lip_features}
        elif lip_weights:
            lips["weights"] = str(lip_weights)
        elif saved.front_end is None:
            raise BadInput(
                "contains no lip front end; set lips.weights to the LRW ResNet-18's weights"
            )
        sizes = saved.infer_settings()
        network = sizes | {"amf": sizes["gga"]} | model
        settings = validate_model(GAANetTaskSettings, {"model": network, "lips": lips})
        extractor = GAANetTask.build_model(settings, None)
        load_checkpoint_into(path, extractor, settings.model, settings.lips)
    fill_front_ends(extractor)
    return extractor.eval().requires_grad_(False)
