"""Training steps and forward passes, beside the peers' code. A row yields figures by case."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from comparison import ROOT, avsweep_models, reference_models
from comparison.reference_loader import load_reference_network
from comparison.workloads import Workload
from torch import Tensor, nn

from avsweep.models.compilation import compile_for_workload
from avsweep.models.constants import FRAME_RATE, LIP_PIXELS, SAMPLE_RATE
from avsweep.models.gaanet.network import GAANet
from avsweep.models.tfgridnet.block import GridBlock
from avsweep.orchestrator.stages.config import Configuration
from avsweep.search_spaces.loader import load_study
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.recipe import Training, build_chain
from avsweep.trainables.training.activation_memory import measure_saved_bytes, split_batch
from avsweep.trainables.training.train_step import TrainStep

from .timing import Action, measure_action, measure_bandwidth

Cases = Iterator[tuple[str, dict[str, Any]]]

# An activation that the backward pass needs is written and read, and so is its gradient.
_PASSES_PER_SAVED_BYTE = 4
_PEER_CFAVSS_MICRO_BATCH = 4  # 8 clips of ESPnet's blocks exceed 80 GB


def measure_gaanet_step(options: argparse.Namespace) -> Cases:
    """GAANet `paper` on 3 clips of 2 s, from lip features."""
    workload, device = _get_workload(options, "paper", 3), options.device
    yield (
        "theirs",
        measure_action(
            reference_models.build_gaanet_actions(workload, options.gaanet_checkout)["train"],
            device,
        ),
    )
    bandwidth = measure_bandwidth(device)
    for precision in ("fp32", "bf16"):
        step = avsweep_models.build_gaanet_actions(workload, precision)["train"]
        result = measure_action(step, device, options.profile)
        del step
        task = avsweep_models.GAANetStepTask(workload, precision).to(device)
        compile_for_workload(task, 0, torch.device(device), requested=device == "cuda")
        with torch.autocast(device, torch.bfloat16, precision == "bf16"):
            traffic = _PASSES_PER_SAVED_BYTE * measure_saved_bytes(task, workload.make_batch())
        yield f"ours {precision}", result | {"floor_ms": 1000 * traffic / bandwidth}
    if device == "cuda":
        step = reference_models.build_gaanet_actions(
            workload, options.gaanet_checkout, compiled_bf16=True
        )["train"]
        yield "theirs compiled bf16", measure_action(step, device, options.profile)


def measure_gaanet_inference(options: argparse.Namespace) -> Cases:
    """Forward passes in fp32, at each preset's training batch and at a validation batch."""
    for preset, clip_counts in (("paper", (3, 64)), ("small", (8, 200))):
        for clip_count in clip_counts:
            workload = _get_workload(options, preset, clip_count)
            peer = load_reference_network(
                workload.model, workload.lip_features, options.gaanet_checkout
            )
            network, batch = GAANet(workload.model, workload.lip_features), workload.make_batch()
            compile_for_workload(
                network, 0, batch.mixture.device, requested=options.device == "cuda"
            )
            lips = batch.lips[:, 0].contiguous()
            for side, model, features in (("theirs", peer, lips.mT), ("ours", network, lips)):
                model.to(options.device).eval()
                action = torch.no_grad()(partial(model, batch.mixture, features.contiguous()))
                result = measure_action(action, options.device, options.profile and side == "ours")
                yield f"{side} {preset} x{clip_count}", result


def measure_cfavss_steps(options: argparse.Namespace) -> Cases:
    """Each `paper` stage on 8 clips of 4 s. The peer is our task with ESPnet's blocks in it."""
    preset = "paper" if options.device == "cuda" else "tiny"
    for index, stage in enumerate(("coarse", "refine")):
        for side, precision in (("theirs", "fp32"), ("ours", "fp32"), ("ours", "bf16")):
            overrides = {"data.path": "synthetic", f"{stage}.train.precision": precision}
            config = Configuration.from_preset("cfavss", preset, overrides)
            task, batch = _build_task(config.trainings[: index + 1], config, options.device)
            if side == "theirs":
                _use_espnet_blocks(task, options)
                action = _create_plain_step(task, batch, _PEER_CFAVSS_MICRO_BATCH)
            else:
                action = partial(
                    TrainStep(task, DistributedContext(batch.mixture.device)).step, batch, 1
                )
            result = measure_action(action, options.device, options.profile and precision == "bf16")
            del action
            yield f"{side} {stage} {precision}", result


def measure_example_step(options: argparse.Namespace) -> Cases:
    """The separator of examples/stft_mask.py with its study's settings, from mouth pixels."""
    sys.path.append(str(ROOT / "examples"))
    study = load_study(ROOT / "examples" / "stft-mask.yaml", [])
    config = Configuration.from_preset(study.recipe, study.preset, study.settings)
    task, batch = _build_task(config.trainings, config, options.device)
    step = _create_plain_step(task, batch, len(batch.mixture))
    yield "theirs", measure_action(step, options.device)
    step = partial(TrainStep(task, DistributedContext(batch.mixture.device)).step, batch, 1)
    yield "ours", measure_action(step, options.device, options.profile)


def _get_workload(options: argparse.Namespace, preset: str, clip_count: int) -> Workload:
    if options.device == "cpu":
        return Workload("small", 1, 0.2, "cpu")
    return Workload(preset, clip_count, None, "cuda")


def _build_task(trainings: list[Training], config: Configuration, device: str) -> tuple[Any, Batch]:
    *earlier, (_, task_class, settings) = trainings
    torch.manual_seed(0)
    model = task_class.build_model(settings, build_chain(earlier) if earlier else None)
    shape, seconds = (settings.train.batch_size, 2), config.data.segment_seconds
    voices = torch.randn(*shape, round(seconds * SAMPLE_RATE))
    lips = torch.randint(256, (*shape, round(seconds * FRAME_RATE), LIP_PIXELS, LIP_PIXELS))
    batch = Batch(voices.sum(1), lips.byte(), voices, voices, torch.zeros_like(voices[:, 0]))
    return task_class(settings, model).to(device), batch.to(torch.device(device))


def _create_plain_step(task: Any, batch: Batch, micro_batch_size: int) -> Action:
    optimizer = torch.optim.Adam(task.parameter_groups(), task.settings.train.lr)
    micro_batches = split_batch(batch, micro_batch_size)

    def run_step() -> None:
        optimizer.zero_grad()
        for micro_batch in micro_batches:
            (task(micro_batch).loss / len(micro_batches)).backward()
        for group in optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], task.settings.train.clip_norm)
        optimizer.step()

    return run_step


class _ChannelsFirst(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, grid: Tensor) -> Tensor:
        return self.block(grid.movedim(-1, 1)).movedim(1, -1)


def _use_espnet_blocks(task: nn.Module, options: argparse.Namespace) -> None:
    for stage in list(task.modules()):
        for index, block in enumerate(getattr(stage, "blocks", [])):
            assert isinstance(block, GridBlock)
            peer = reference_models.build_espnet_block(stage.settings, options.espnet_checkout)
            peer.requires_grad_(next(block.parameters()).requires_grad)
            stage.blocks[index] = _ChannelsFirst(peer.to(options.device))
