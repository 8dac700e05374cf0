"""Reads a GAANet or IIANet checkpoint, and loads it into a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ....models.gaanet.settings import GAANetSettings
from ....models.gaanet.state_dict_adapter import convert_released_state_dict
from ....models.lips.front_end import LipSettings, PrecomputedFeatures
from ....models.lips.frozen import FROZEN_NETWORKS, FrozenFrontEnd
from ....models.plugins import is_import_path
from ....models.settings import Settings
from ....search_spaces.errors import BadInput
from ...extraction import Extractor
from ...pretrained.checkpoint import Weights, check_state_dict, read_weights, select_prefix
from ...pretrained.lip_weights import find_front_end

_AUDIO_KEYS = ("audio_in.1.weight", "audio.pyramid.project.conv.weight")
_VISUAL_KEYS = (
    "video_in.weight",
    "video.pyramid.project.conv.weight",
    "video.to_cues.0.conv.weight",
    "fusion.to_audio.project.conv.weight",
)

# A model with a single iteration of a kind is built without these modules.
_ITERATION_PREFIXES = ("video.merge.", "video.reenter.", "audio.reenter.")


@dataclass(frozen=True)
class GAANetCheckpoint:
    """The weights in a checkpoint of avsweep's or of the authors' GAANet or IIANet."""

    is_released: bool  # saved by the authors' code
    network: Weights  # with avsweep's parameter names
    front_end: str | None  # None: the file has none
    front_end_weights: Weights  # of a frozen one's network, or of the small one

    @classmethod
    def from_file(cls, path: Path) -> "GAANetCheckpoint":
        weights = read_weights(path)
        network_weights, small = (
            select_prefix(weights, "network."),
            select_prefix(weights, "front_end."),
        )
        network = network_weights or convert_released_state_dict(
            select_prefix(weights, "audio_model.") or weights
        )
        if not _has_convolutions(network, _AUDIO_KEYS):
            raise BadInput("is not a checkpoint of GAANet or IIANet")
        if not _has_convolutions(network, _VISUAL_KEYS):
            raise BadInput("lacks its visual weights, so its model could not read lips")
        front_end = find_front_end(weights) or ("small" if small else None, small)
        return cls(not network_weights, network, *front_end)

    @property
    def lip_features(self) -> int:
        return self.network["video_in.weight"].shape[1]

    def infer_settings(self) -> dict[str, Any]:
        """Return the `model` settings that the weights' names and shapes determine."""
        network = self.network
        bottleneck, bases, _ = network["audio_in.1.weight"].shape
        levels = len({name.partition(".")[0] for name in select_prefix(network, "audio.selects.")})
        is_paper_variant = bool(select_prefix(network, "audio.pyramid.steps.0.0."))
        token = "fusion.audio_token." if is_paper_variant else "fusion.to_audio_token."
        return {
            "variant": "paper" if is_paper_variant else "released",
            "depth": levels if is_paper_variant else levels - 1,
            "gga": bool(select_prefix(network, token)),
            "bottleneck_channels": bottleneck,
            "audio_channels": len(network["audio.pyramid.project.conv.weight"]),
            "video_channels": len(network["video_in.weight"]),
            "window": 2 * (bases - 1),
            "filterbank": "learned" if select_prefix(network, "filterbank.") else "stft",
        }


def _has_convolutions(weights: Weights, convolutions: tuple[str, ...]) -> bool:
    return all(name in weights and weights[name].ndim == 3 for name in convolutions)


def load_checkpoint_into(
    path: Path, model: Extractor, network: GAANetSettings, lips: LipSettings
) -> None:
    """Load `path` into `model`, or raise BadInput with the settings to change.

    A frozen front end is loaded from the checkpoint only if `lips.weights` is unset.
    """
    saved = GAANetCheckpoint.from_file(path)
    if changes := _list_model_changes(saved, network) + _list_lip_changes(saved, lips):
        raise BadInput(f"the settings do not match this checkpoint; set {', '.join(changes)}")
    built = model.network.state_dict()
    unused = tuple(part for part in _ITERATION_PREFIXES if not select_prefix(built, part))
    weights = {name: value for name, value in saved.network.items() if not name.startswith(unused)}
    _load_strictly(model.network, weights, "GAANet")
    front_end = model.front_end
    if not isinstance(front_end, FrozenFrontEnd | PrecomputedFeatures):
        _load_strictly(front_end, saved.front_end_weights, f"the {lips.front_end} lip front end")
    elif isinstance(front_end, FrozenFrontEnd) and saved.front_end and lips.weights is None:
        check_state_dict(
            saved.front_end_weights,
            front_end.network.state_dict(),
            f"the {lips.front_end} front end",
        )
        front_end.load_weights(saved.front_end_weights)


def _load_strictly(module: nn.Module, weights: Weights, description: str) -> None:
    check_state_dict(weights, module.state_dict(), description)
    module.load_state_dict(weights)


def _list_model_changes(saved: GAANetCheckpoint, settings: GAANetSettings) -> list[str]:
    expected = saved.infer_settings()
    if not saved.is_released and not select_prefix(saved.network, "video.merge."):
        expected |= (
            {"n1": 1} if select_prefix(saved.network, "audio.reenter.") else {"n1": 1, "n2": 0}
        )
    changes = _list_differences("model", settings, expected)
    # IIANet's weights also load into a model with amf, which would silently separate badly.
    if saved.is_released and not expected["gga"] and "amf" not in settings.model_fields_set:
        changes.append("model.amf: false (as in IIANet; true if it was trained so)")
    return changes


def _list_lip_changes(saved: GAANetCheckpoint, settings: LipSettings) -> list[str]:
    if settings.front_end == "none" or is_import_path(settings.front_end):
        return []  # loading compares their weights
    features = saved.lip_features
    as_features = {"front_end": "precomputed", "features": features}
    frozen = next(
        (name for name, kind in FROZEN_NETWORKS.items() if kind.features == features), None
    )
    if saved.front_end == "small":
        convolutions = (f"convolutions.{index}.bias" for index in (0, 2))
        widths = tuple(len(saved.front_end_weights.get(name, ())) for name in convolutions)
        expected = {"front_end": "small", "features": features, "widths": widths}
    elif settings.front_end == "precomputed" or frozen is None:
        expected = as_features
    else:
        expected = {"front_end": frozen}
    return _list_differences("lips", settings, expected)


def _list_differences(section: str, settings: Settings, expected: dict[str, Any]) -> list[str]:
    return [
        f"{section}.{key}: {list(value) if isinstance(value, tuple) else str(value).lower()}"
        for key, value in expected.items()
        if getattr(settings, key) != value
    ]
