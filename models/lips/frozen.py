"""Pretrained lip front ends, which are never trained."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from .avhubert import AVHubert
from .resnet import LipResNet

FROZEN_NETWORKS = {"resnet18": LipResNet, "avhubert": AVHubert}
GRAY_MEAN, GRAY_STD = 0.421, 0.165


class FrozenFrontEnd(nn.Module):
    """A pretrained network. It is built without weights, and needs them to read pixels."""

    def __init__(self, name: str, weights: str | None) -> None:
        super().__init__()
        self.name, self.weights, self.is_loaded = name, weights, False
        self.features: int = FROZEN_NETWORKS[name].features
        with torch.device("meta"):  # initializing 100 million values takes a second
            network = FROZEN_NETWORKS[name]()
        self.network = network.to_empty(device=torch.get_default_device())
        self.register_load_state_dict_pre_hook(FrozenFrontEnd._on_load_state_dict)
        self.requires_grad_(False).eval()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load `weights` strictly, by their published names."""
        self.load_state_dict({f"network.{name}": value for name, value in weights.items()})

    def fill_with_zeros(self) -> None:
        """Load zeros, for counting and timing without a weights file."""
        self.load_weights(
            {name: torch.zeros_like(v) for name, v in self.network.state_dict().items()}
        )

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that batch norm keeps its pretrained statistics."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, lips: Tensor) -> Tensor:
        """Map grayscale uint8 (batch, frame, 88, 88) to (batch, frame, feature).

        Cached features, (batch, frame, feature), are returned unchanged.
        """
        if lips.ndim == 3:
            return lips
        if not self.is_loaded:
            raise RuntimeError(f"the {self.name} front end has no weights loaded")
        return self.network((lips / 255 - GRAY_MEAN) / GRAY_STD).float()

    def _on_load_state_dict(self, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        self.is_loaded |= all(name in state for name in self.state_dict(prefix=prefix))


def list_frozen_front_ends(model: nn.Module) -> list[FrozenFrontEnd]:
    return [module for module in model.modules() if isinstance(module, FrozenFrontEnd)]


def get_frozen_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the frozen front ends' part of the state dict of `model`, which checkpoints omit."""
    weights: dict[str, Tensor] = {}
    for name, module in model.named_modules():
        if isinstance(module, FrozenFrontEnd):
            weights |= module.state_dict(prefix=f"{name}.")
    return weights


def drop_frozen_weights(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    frozen = get_frozen_weights(model)
    return {name: value for name, value in weights.items() if name not in frozen}
