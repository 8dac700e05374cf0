from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from avsweep.models.tfgridnet.block import GridBlock
from avsweep.models.tfgridnet.encoder_decoder import Encoder, Head
from avsweep.models.tfgridnet.settings import GridSettings

RECURRENCE_NAMES = {"norm": "norm", "rnn": "lstm", "linear": "projection"}
PROJECTION_NAMES = {
    "query": ("attn_conv_Q", "attn_norm_Q.act", "attn_norm_Q"),
    "key": ("attn_conv_K", "attn_norm_K.act", "attn_norm_K"),
    "value": ("attn_conv_V", "attn_norm_V.act", "attn_norm_V"),
    "output": ("attn_concat_proj.0", "attn_concat_proj.1", "attn_concat_proj.2"),
}


def from_espnet(espnet_weights):
    weights = {}
    for axis, our_axis in (("intra", "along_frequency"), ("inter", "along_time")):
        for part, our_part in RECURRENCE_NAMES.items():
            for name in (name for name in espnet_weights if name.startswith(f"{axis}_{part}.")):
                weights[f"{our_axis}.{our_part}.{name.split('.')[1]}"] = espnet_weights[name]
    for name, (convolution, activation, norm) in PROJECTION_NAMES.items():
        prefix = f"attention.{name}"
        slopes = espnet_weights[f"{activation}.weight"]
        weights[f"{prefix}.activation.weight"] = slopes
        weights[f"{prefix}.linear.weight"] = espnet_weights[f"{convolution}.weight"].flatten(1)
        weights[f"{prefix}.linear.bias"] = espnet_weights[f"{convolution}.bias"]
        for our_name, their_name in (("gain", "gamma"), ("bias", "beta")):
            by_head = espnet_weights[f"{norm}.{their_name}"].reshape(len(slopes), 1, -1, 17)
            weights[f"{prefix}.{our_name}"] = by_head.mT.flatten(2)
    return weights


def build_small_block(size, hop):
    sizes = {"channels": 8, "hidden": 6, "heads": 2, "query_size": 34}
    return GridBlock(GridSettings(fft_size=32, hop=16, unfold_size=size, unfold_hop=hop, **sizes))


@pytest.mark.parametrize(("size", "hop"), [(4, 1), (2, 2)])
def test_block_matches_espnet(size, hop):
    case = f"i{size}j{hop}/"
    with np.load(Path(__file__).with_name("tfgrid_block.npz")) as file:
        arrays = {
            name.removeprefix(case).removeprefix("weights/"): torch.from_numpy(file[name])
            for name in file
            if name.startswith(case)
        }
    block = build_small_block(size, hop)
    block.load_state_dict(from_espnet(arrays))
    output = block(arrays["input"].movedim(1, -1)).movedim(-1, 1)
    assert (output - arrays["output"]).abs().max() < 1e-4 * arrays["output"].abs().max()


@pytest.mark.parametrize(("blocks", "fft_size", "count"), [(6, 128, 8175874), (5, 512, 6985765)])
def test_parameter_counts_match_espnet(blocks, fft_size, count):
    settings = GridSettings(fft_size=fft_size, hop=fft_size // 2)
    with torch.device("meta"):
        middle = [GridBlock(settings) for _ in range(blocks)]
        network = nn.ModuleList([Encoder(settings, 2), *middle, Head(settings, 2)])
    assert sum(p.numel() for p in network.parameters()) == count


@pytest.mark.parametrize(("size", "hop"), [(4, 2), (4, 3), (8, 8)])
@pytest.mark.parametrize("frames", [1, 6])
def test_any_unfolding_keeps_the_shape(size, hop, frames):
    grid = torch.randn(2, frames, 17, 8)
    assert build_small_block(size, hop)(grid).shape == grid.shape


def test_meta_device_counts_recurrence_and_attention():
    frames, bands, padded_bands = 10, 17, 18
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_small_block(2, 2)(torch.empty(1, frames, bands, 8))
    windows = frames * padded_bands // 2 + bands * frames // 2
    recurrence = windows * (2 * 4 * 6 * (16 + 6) + 12 * 16)
    projections = frames * bands * 8 * (4 + 4 + 8 + 8)
    attention = 2 * frames * frames * bands * (2 + 4)
    assert counter.get_total_flops() == 2 * (recurrence + projections + attention)


@pytest.mark.parametrize(
    "values", [{"hop": 512}, {"unfold_hop": 5}, {"heads": 5}, {"frequency_stride": 3}]
)
def test_incompatible_sizes_are_rejected(values):
    with pytest.raises(ValueError, match=next(iter(values))):
        GridSettings(**values)
