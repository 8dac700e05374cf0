"""Compares the baseline separators with their released code: outputs on random weights, and speed.

    python benchmarks/baselines.py --clearervoice-checkout DIR --iianet-checkout DIR

The checkouts are github.com/modelscope/ClearerVoice-Studio, which needs librosa, torch_complex and
typeguard, and github.com/JusperLee/IIANet. Both sides run at the `paper` size in fp32 and in eager
mode, from 512 lip features. Ratios are their time over ours, from the shortest of alternating runs.
`--write-reference DIR` saves their outputs at a reduced size, for the tests.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from comparison.released_baselines import PAIR_BUILDERS, NetworkPair
from torch import Tensor

from avsweep.models.constants import FRAME_RATE, SAMPLE_RATE
from avsweep.trainables.common.allocator import configure_allocator

REDUCED_SIZES = {
    "avconvtasnet": {"bases": 12, "bottleneck_channels": 8, "hidden_channels": 10, "blocks": 4}
    | {"repeats": 2, "video_channels": 6, "video_blocks": 2},
    "avtfgridnet": {"fft_size": 32, "hop": 16, "blocks": 2, "channels": 8, "hidden": 6}
    | {"heads": 2, "query_size": 51, "video_channels": 6, "video_blocks": 2},
}


def make_inputs(clip_count: int, seconds: float, lip_features: int) -> tuple[Tensor, Tensor]:
    mixture = torch.randn(clip_count, round(seconds * SAMPLE_RATE))
    return mixture, torch.randn(clip_count, round(seconds * FRAME_RATE), lip_features)


def measure_pair(
    pair: NetworkPair, inputs: tuple[Tensor, Tensor], repeats: int
) -> dict[str, float]:
    with torch.no_grad():
        ours, theirs = (network.eval()(*inputs) for network in pair)
    figures = {"relative_error": float((ours - theirs).abs().max() / theirs.abs().max())}
    actions: dict[str, Callable[[torch.nn.Module], object]] = {
        "infer": torch.no_grad()(lambda network: network.eval()(*inputs)),
        "train": lambda network: network.train()(*inputs).square().mean().backward(),
    }
    for name, action in actions.items():
        seconds = np.empty((repeats, 2))
        for repeat, side in np.ndindex(seconds.shape):
            started = time.perf_counter()
            action(pair[side])
            torch.get_device_module(inputs[0].device).synchronize()
            seconds[repeat, side] = time.perf_counter() - started
        our_seconds, their_seconds = seconds.min(axis=0)
        figures |= {f"{name}_seconds": our_seconds, f"{name}_ratio": their_seconds / our_seconds}
    return figures


@torch.no_grad()
def write_reference(name: str, checkout: Path, directory: Path) -> None:
    pair, (mixture, lips) = (
        PAIR_BUILDERS[name](checkout, REDUCED_SIZES[name], 5),
        make_inputs(2, 0.2, 5),
    )
    arrays = {f"weights/{key}": value for key, value in pair.ours.state_dict().items()}
    arrays |= {f"sizes/{key}": np.array(value) for key, value in REDUCED_SIZES[name].items()}
    arrays |= {"mixture": mixture, "lips": lips, "estimate": pair.theirs.eval()(mixture, lips)}
    np.savez_compressed(directory / f"{name}_small.npz", **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clearervoice-checkout", type=Path, metavar="DIR")
    parser.add_argument("--iianet-checkout", type=Path, metavar="DIR")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--write-reference", type=Path, metavar="DIR")
    options = parser.parse_args()
    configure_allocator()
    for name, build_pair in PAIR_BUILDERS.items():
        torch.manual_seed(0)
        checkout = options.iianet_checkout if name == "iianet" else options.clearervoice_checkout
        if checkout and options.write_reference and name in REDUCED_SIZES:
            write_reference(name, checkout, options.write_reference)
        elif checkout and not options.write_reference:
            pair = NetworkPair(*(n.to(options.device) for n in build_pair(checkout, {}, 512)))
            mixture, lips = make_inputs(options.batch, options.seconds, 512)
            inputs = mixture.to(options.device), lips.to(options.device)
            figures = measure_pair(pair, inputs, options.repeats)
            print(f"{name}: {', '.join(f'{k} {v:.3g}' for k, v in figures.items())}", flush=True)


if __name__ == "__main__":
    main()
