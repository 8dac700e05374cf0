"""The peers, loaded from their checkouts and run as released unless a parameter says otherwise."""

import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from torch import nn

from avsweep.models.tfgridnet.settings import GridSettings
from avsweep.trainables.losses.snr import compute_si_snr

from .reference_loader import load_reference_network
from .workloads import GRID, Workload

GAANET_FILE = "atthis/models/GAANet.py"
ESPNET_FILE = "espnet2/enh/separator/tfgridnetv2_separator.py"


def build_gaanet_actions(
    workload: Workload, checkout: Path, compiled_bf16: bool = False
) -> dict[str, Callable[[], object]]:
    """`compiled_bf16` compiles each block once, where the whole network would unroll 16 copies."""
    sys.modules.setdefault("rich", Mock())  # it is imported, but never called
    batch, training = workload.make_batch(), workload.build_train_settings("fp32")
    network = load_reference_network(workload.model, workload.lip_features, checkout)
    optimizer = torch.optim.Adam(network.to(workload.device).parameters(), training.lr)
    lips = batch.lips[:, 0].mT.contiguous()
    if compiled_bf16:
        core = network.sm
        for block in (*core.audio_blocks, *core.video_blocks, core.InterA_T, core.InterA_B_A):
            block.compile(dynamic=False)

    def train() -> None:
        optimizer.zero_grad()
        with torch.autocast(workload.device, torch.bfloat16, compiled_bf16):
            estimate = network.train()(batch.mixture, lips)
        (-compute_si_snr(estimate, batch.reverberant[:, :1]).mean()).backward()
        nn.utils.clip_grad_norm_(network.parameters(), training.clip_norm)
        optimizer.step()

    return {"train": train, "infer": torch.no_grad()(lambda: network.eval()(batch.mixture, lips))}


def build_espnet_block(settings: GridSettings, checkout: Path) -> nn.Module:
    # The block needs just one of its file's imports, and the others need most of ESPnet's.
    unused = ["decoder.stft_decoder", "encoder.stft_encoder", "layers.complex_utils"]
    modules = {f"espnet2.enh.{name}": Mock() for name in unused}
    modules["espnet2.enh.separator.abs_separator"] = Mock(AbsSeparator=nn.Module)
    layers = runpy.run_path(str(checkout / "espnet2/torch_utils/get_layer_from_string.py"))
    modules["espnet2.torch_utils.get_layer_from_string"] = types.SimpleNamespace(**layers)
    with patch.dict(sys.modules, modules):
        kind = runpy.run_path(str(checkout / ESPNET_FILE))["GridNetV2Block"]
    sizes = settings.channels, settings.unfold_size, settings.unfold_hop, settings.bands
    return kind(*sizes, settings.hidden, settings.heads, settings.query_size)


def build_grid_block_actions(workload: Workload, checkout: Path) -> dict[str, Callable[[], object]]:
    block = build_espnet_block(GRID, checkout).to(workload.device)
    grid = workload.make_grid().movedim(-1, 1).contiguous().requires_grad_()
    return {"train": lambda: block(grid).square().mean().backward()}
