"""The workloads that both sides run."""

import ast
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from avsweep.models.constants import FRAME_RATE, SAMPLE_RATE
from avsweep.models.gaanet.settings import GAANetSettings
from avsweep.models.tfgridnet.settings import GridSettings
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.settings import TrainSettings

from . import ROOT

GRID = GridSettings()
_RESNET_FEATURES = 512
_AUTHORS_AUDIO_VISUAL_ITERATIONS = 4


@dataclass(frozen=True)
class Workload:
    row: str  # paper, small or tfgridnet
    clips: int | None
    seconds: float | None
    device: str

    @property
    def preset(self) -> dict[str, Any]:
        """Only the recipe's constants are read, since importing it needs the media libraries."""
        recipe = ast.parse((ROOT / "trainables/recipes/gaanet/recipe.py").read_text())
        recipe.body = [line for line in recipe.body if isinstance(line, ast.Assign)]
        constants: dict[str, Any] = {}
        exec(compile(recipe, "recipe.py", "exec"), constants)
        return constants[self.row.upper()]

    @property
    def model(self) -> GAANetSettings:
        """The preset's sizes, and the defaults for all that the authors' code cannot change."""
        preset = GAANetSettings(**self.preset.get("model", {}))
        sizes = {"depth", "window", "bottleneck_channels", "audio_channels", "video_channels"}
        iterations = preset.n1 + preset.n2
        n1 = min(iterations, _AUTHORS_AUDIO_VISUAL_ITERATIONS)
        return GAANetSettings(**preset.model_dump(include=sizes), n1=n1, n2=iterations - n1)

    @property
    def lip_features(self) -> int:
        return self.preset.get("lips", {}).get("features", _RESNET_FEATURES)

    def build_train_settings(self, precision: str) -> TrainSettings:
        return TrainSettings(**self.preset["train"] | {"precision": precision})

    def make_batch(self) -> Batch:
        clips = self.clips or (1 if self.row == "paper" else self.preset["train"]["batch_size"])
        seconds = self.seconds or self.preset["data"]["segment_seconds"]
        with torch.device(self.device):
            voices = torch.randn(clips, 2, round(seconds * SAMPLE_RATE))
            lips = torch.randn(clips, 2, max(1, round(seconds * FRAME_RATE)), self.lip_features)
        return Batch(voices.sum(1), lips, voices, voices, torch.zeros_like(voices[:, 0]))

    def make_grid(self) -> Tensor:
        """(batch, frame, band, channel)"""
        frames = round((self.seconds or 2) * SAMPLE_RATE) // GRID.hop + 1
        return torch.randn(self.clips or 1, frames, GRID.bands, GRID.channels, device=self.device)
