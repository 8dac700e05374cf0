"""The authors' GAANet network, loaded from their checkout."""

import importlib
import sys
from pathlib import Path

from torch import nn

from avsweep.models.constants import SAMPLE_RATE
from avsweep.models.gaanet.settings import GAANetSettings


def load_reference_network(sizes: GAANetSettings, lip_features: int, checkout: Path) -> nn.Module:
    """Maps (batch, time) and (batch, feature, frame) to (batch, 1, time)."""
    sys.path.insert(0, str(checkout))
    return importlib.import_module("atthis.models").GAANet(
        out_channels=sizes.bottleneck_channels,
        in_channels=sizes.audio_channels,
        vpre_channels=lip_features,
        vin_channels=sizes.video_channels,
        vout_channels=sizes.video_channels,
        num_blocks=sizes.n1 + sizes.n2,
        upsampling_depth=sizes.levels,
        enc_kernel_size=sizes.window * 1000 // SAMPLE_RATE,
        num_sources=1,
    )
