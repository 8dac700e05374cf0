"""Trains the authors' GAANet with avsweep's mixtures, lip encoder, loss and validation."""

import argparse
from pathlib import Path

from comparison.reference_loader import load_reference_network
from comparison.reference_models import GAANET_FILE
from torch import Tensor, nn

from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.extraction import ExtractionTask
from avsweep.trainables.recipe import Training
from avsweep.trainables.recipes.gaanet.task import GAANetTaskSettings


class _Settings(GAANetTaskSettings):
    checkout: Path


class _Network(nn.Module):
    def __init__(self, settings: _Settings, lip_features: int) -> None:
        super().__init__()
        self.released = load_reference_network(settings.model, lip_features, settings.checkout)

    def forward(self, mixture: Tensor, lips: Tensor) -> Tensor:
        return self.released(mixture, lips.mT)[:, 0]


class _Task(ExtractionTask[_Settings]):
    @staticmethod
    def network(settings: _Settings, lip_features: int) -> nn.Module:
        return _Network(settings, lip_features)


def build_reference_training(config: Configuration, checkout: Path) -> Training:
    return Training("train", _Task, _Settings(**dict(config.settings), checkout=checkout))


def parse_with_sides(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the corpus, the checkout and the side. The result's `sides` are those to run."""
    parser.add_argument("corpus", nargs="?", type=Path, help="default: the synthetic corpus")
    parser.add_argument("--gaanet-checkout", type=Path, metavar="DIR")
    parser.add_argument("--side", choices=["ours", "theirs", "both"], default="both")
    options = parser.parse_args()
    options.corpus = str(options.corpus.resolve()) if options.corpus else "synthetic"
    options.sides = ["ours", "theirs"] if options.side == "both" else [options.side]
    if "theirs" in options.sides:
        if not (options.gaanet_checkout and (options.gaanet_checkout / GAANET_FILE).is_file()):
            parser.error(f"--gaanet-checkout must be a directory that contains {GAANET_FILE}")
        options.gaanet_checkout = options.gaanet_checkout.resolve()
    return options
