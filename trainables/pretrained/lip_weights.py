"""Loads the weights of frozen lip front ends, and checks that a front end matches the data."""

import re
from pathlib import Path
from typing import NamedTuple

from torch import nn

from ...models.lips.front_end import LipSettings
from ...models.lips.frozen import FrozenFrontEnd, list_frozen_front_ends
from ...search_spaces.errors import BadInput, prefix_errors
from .checkpoint import Weights, check_state_dict, read_weights, select_prefix


class Release(NamedTuple):
    title: str
    file: str
    marker_key: str  # one weight's name; the text before it in a file is the prefix of all weights
    unused_pattern: str  # matches the weights that only pretraining needs


# AV-HuBERT contains a ResNet-18, so it is matched first.
RELEASES = {
    "avhubert": Release(
        "AV-HuBERT Base",
        "base_vox_iter5.pt",
        "feature_extractor_video.resnet.frontend3D.0.weight",
        r"^(?!(feature_extractor_video|layer_norm|post_extract_proj|encoder)\.)",
    ),
    "resnet18": Release(
        "the LRW ResNet-18", "lrw_resnet18_mstcn_adamw_s3.pth.tar", "frontend3D.0.weight", "tcn"
    ),
}


def find_front_end(weights: Weights) -> tuple[str, Weights] | None:
    """Return the name and the weights of the pretrained front end within `weights`, or None."""
    for name, release in RELEASES.items():
        for key in weights:
            if key.endswith(release.marker_key):
                prefixed = select_prefix(weights, key.removesuffix(release.marker_key))
                return name, {
                    k: v for k, v in prefixed.items() if not re.search(release.unused_pattern, k)
                }
    return None


def read_pretrained_weights(front_end: FrozenFrontEnd) -> Weights:
    """Read `lips.weights`, and check it against the network of `front_end`."""
    release = RELEASES[front_end.name]
    if front_end.weights is None:
        raise BadInput(
            f"the frozen {front_end.name} front end needs the weights of {release.title}: set "
            f"lips.weights=FILE (published as {release.file})"
        )
    with prefix_errors(f"lips.weights: {front_end.weights}"):
        match = find_front_end(read_weights(Path(front_end.weights)))
        name, weights = match or (front_end.name, {})
        if name != front_end.name:
            raise BadInput(
                f"contains {RELEASES[name].title}, not {release.title}; set lips.front_end: {name}"
            )
        check_state_dict(weights, front_end.network.state_dict(), release.title)
    return weights


def fill_front_ends(model: nn.Module) -> None:
    """Load the weights of each frozen front end in `model` that has none yet."""
    for front_end in list_frozen_front_ends(model):
        if not front_end.is_loaded:
            front_end.load_weights(read_pretrained_weights(front_end))


def check_data_compatible(settings: LipSettings, lip_features: int | None) -> None:
    """Raise BadInput unless the front end reads `lip_features` features (None: pixels)."""
    if settings.front_end == "none":
        return
    reads_features = settings.front_end == "precomputed"
    if lip_features is None and reads_features:
        raise BadInput(
            "lips.front_end is precomputed, but the data's mouth files contain pixels; use .npy "
            "files of shape (frame, feature), or another front end"
        )
    if lip_features is not None and not (reads_features and settings.features == lip_features):
        cause = f"lips.front_end is {settings.front_end}, which reads pixels"
        raise BadInput(
            f"the data's mouth files contain {lip_features} precomputed features per frame, but "
            f"{f'lips.features is {settings.features}' if reads_features else cause}; "
            f"set lips: {{front_end: precomputed, features: {lip_features}}}"
        )
