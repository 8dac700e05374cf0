"""Builds each baseline beside its released network, with equal random weights."""

import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from avsweep.models.baselines.avconvtasnet import AVConvTasNet, AVConvTasNetSettings
from avsweep.models.baselines.avtfgridnet import AVTFGridNet, AVTFGridNetSettings
from avsweep.models.baselines.layers import VideoAdapterSettings
from avsweep.models.gaanet.network import GAANet
from avsweep.models.gaanet.settings import GAANetSettings
from avsweep.models.gaanet.state_dict_adapter import convert_released_state_dict
from avsweep.trainables.recipes.external.checkout import open_checkout
from avsweep.trainables.recipes.external.network import ExternalNetwork, ExternalNetworkSettings

# Their parameter names as patterns, with ours.
_VIDEO_LAYERS = {
    "norm_0": 1,
    "conv1x1": 2,
    "norm_1": 4,
    "dsconv": 5,
    "prelu": 6,
    "norm_2": 7,
    "pw_conv": 8,
}
_VIDEO_NAMES = {r"^adapter\.0": "video.projection"} | {
    rf"^adapter\.1\.(\d+)\.{name}\.": rf"video.blocks.\1.{index}."
    for name, index in _VIDEO_LAYERS.items()
}
_BLOCK_LAYERS = ("conv1x1", "prelu1", "lnorm1", "dconv", "prelu2", "lnorm2", "sconv")
_CONVTASNET_NAMES = {
    r"^encoder\.conv1d_U": "filterbank.analysis",
    r"^decoder\.basis_signals": "filterbank.synthesis",
    r"^separator\.layer_norm": "bottleneck.0",
    r"^separator\.bottleneck_conv1x1": "bottleneck.1",
    r"^separator\.mask_conv1x1": "mask",
    r"^separator\.av_conv": "fusion.linear",
} | {
    rf"^separator\.tcn\.(\d+)\.tcn\.(\d+)\.{name}": rf"repeats.\1.\2.{index}"
    for index, name in enumerate(_BLOCK_LAYERS)
}
_GRIDNET_NAMES = {
    r"^conv\.0": "encoder.convolution",
    r"^conv\.1": "encoder.norm",
    r"^deconv": "head.deconvolution",
    r"^av_conv\.(\d+)": r"fusions.\1.linear",
    r"intra_": "along_frequency.",
    r"inter_": "along_time.",
    r"\.rnn\.": ".lstm.",
    r"(frequency|time)\.linear": r"\1.projection",
    r"attn_concat_proj\.0": "attention.output.linear",
    r"attn_concat_proj\.1": "attention.output.activation",
    r"attn_concat_proj\.2": "attention.output",
    r"attn_conv_(.)": r"attention.\1.linear",
    r"attn_norm_(.)": r"attention.\1",
    r"\.Q\.": ".query.",
    r"\.K\.": ".key.",
    r"\.V\.": ".value.",
    r"\.act\.": ".activation.",
    r"gamma$": "gain",
    r"beta$": "bias",
}


class NetworkPair(NamedTuple):
    """Each maps (batch, time) and (batch, frame, feature) to (batch, time)."""

    ours: nn.Module
    theirs: nn.Module


class _ClearerVoiceNetwork(nn.Module):
    """A released separator with the trainable part of its visual encoder."""

    def __init__(
        self,
        checkout: Path,
        name: str,
        sizes: dict[str, Any],
        video: VideoAdapterSettings,
        lip_features: int,
    ) -> None:
        super().__init__()
        width = video.video_channels
        arguments = SimpleNamespace(
            causal=0,
            network_audio=SimpleNamespace(**sizes),
            network_reference=SimpleNamespace(emb_size=width),
        )
        with open_checkout(str(checkout.resolve() / "train/target_speaker_extraction")).activate():
            self.network = pkgutil.resolve_name(name)(arguments)
            block = pkgutil.resolve_name("models.visual_frontend.resnet18:VisualConv1D")
        blocks = nn.Sequential(
            *(block(arguments, width, 2 * width) for _ in range(video.video_blocks))
        )
        self.adapter = nn.Sequential(nn.Conv1d(lip_features, width, 1, bias=False), blocks)

    def forward(self, mixture: Tensor, lips: Tensor) -> Tensor:
        with patch.object(Tensor, "cuda", lambda tensor: tensor):  # its overlap-add calls this
            return self.network(mixture, self.adapter(lips.mT))


def build_convtasnet_pair(checkout: Path, sizes: dict[str, int], lip_features: int) -> NetworkPair:
    settings = AVConvTasNetSettings(**sizes)
    letters = {"N": "bases", "L": "window", "B": "bottleneck_channels", "H": "hidden_channels"}
    letters |= {"X": "blocks", "R": "repeats"}
    their_sizes = {letter: getattr(settings, name) for letter, name in letters.items()} | {"P": 3}
    name = "models.av_convtasnet.av_convtasnet:av_convtasnet"
    theirs = _ClearerVoiceNetwork(checkout, name, their_sizes, settings, lip_features)
    return _share_weights(AVConvTasNet(settings, lip_features), theirs, _CONVTASNET_NAMES)


def build_gridnet_pair(checkout: Path, sizes: dict[str, int], lip_features: int) -> NetworkPair:
    settings = AVTFGridNetSettings(**sizes)
    names = {"n_fft": "fft_size", "stride": "hop", "n_layers": "blocks", "emb_dim": "channels"}
    names |= {"lstm_hidden_units": "hidden", "emb_ks": "unfold_size", "emb_hs": "unfold_hop"}
    names |= {"attn_n_head": "heads", "attn_qk_output_channel": "query_channels"}
    their_sizes = {theirs: getattr(settings, ours) for theirs, ours in names.items()}
    their_sizes |= {"window": "hann", "use_builtin_complex": False, "activation": "prelu"}
    their_sizes |= {"n_srcs": 1, "n_imics": 1}
    name = "models.av_tfgridnetV3.av_tfgridnetv3_separator:av_TFGridNetV3"
    theirs = _ClearerVoiceNetwork(checkout, name, their_sizes, settings, lip_features)
    pair = _share_weights(AVTFGridNet(settings, lip_features), theirs, _GRIDNET_NAMES)
    for fusion in pair.ours.fusions:  # theirs concatenates the video first
        fusion.linear.weight.data = fusion.linear.weight.roll(settings.channels, dims=1)
    return pair


def build_iianet_pair(checkout: Path, sizes: dict[str, int], lip_features: int) -> NetworkPair:
    arguments = {"vpre_channels": lip_features, "upsampling_depth": 5, "enc_kernel_size": 1}
    theirs = ExternalNetwork(
        ExternalNetworkSettings(
            checkout=str(checkout.resolve()),
            network="look2hear.models:IIANet",
            arguments=arguments | {"num_sources": 1},
        )
    )
    ours = GAANet(GAANetSettings(gga=False, amf=False, **sizes), lip_features)
    ours.load_state_dict(convert_released_state_dict(theirs.wrapped.state_dict()))
    return NetworkPair(ours, theirs)


@torch.no_grad()
def _share_weights(ours: nn.Module, theirs: nn.Module, names: dict[str, str]) -> NetworkPair:
    """Randomize the norms, biases and slopes of `theirs`, and copy its weights into `ours`."""
    shapes, weights = {key: value.shape for key, value in ours.state_dict().items()}, {}
    for key, value in theirs.state_dict().items():
        if value.is_floating_point() and (value.ndim == 1 or key.endswith(("gamma", "beta"))):
            value.add_(0.1 * torch.randn_like(value))
        key = key.removeprefix("network.")
        for pattern, replacement in (_VIDEO_NAMES | names).items():
            key = re.sub(pattern, replacement, key)
        weights[key] = value.reshape(shapes[key])
    ours.load_state_dict(weights)
    return NetworkPair(ours, theirs)


PAIR_BUILDERS: dict[str, Callable[[Path, dict[str, int], int], NetworkPair]] = {
    "avconvtasnet": build_convtasnet_pair,
    "avtfgridnet": build_gridnet_pair,
    "iianet": build_iianet_pair,
}
