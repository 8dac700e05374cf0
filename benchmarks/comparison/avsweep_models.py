"""avsweep's separators, run as `avsweep run` runs them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from avsweep.models.compilation import compile_for_workload
from avsweep.models.gaanet.layers import Conv
from avsweep.models.gaanet.network import GAANet
from avsweep.models.tfgridnet.block import GridBlock
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.losses.snr import compute_si_snr
from avsweep.trainables.training.precision import configure_autocast
from avsweep.trainables.training.train_step import TrainStep

from .workloads import GRID, Workload

_PRODUCT = 4096, 1024, 1024


class GAANetStepTask(nn.Module):
    """The recipe's task without a lip front end, which the peer does not have either."""

    replayable = True

    def __init__(self, workload: Workload, precision: str) -> None:
        super().__init__()
        self.settings = SimpleNamespace(train=workload.build_train_settings(precision))
        self.network = GAANet(workload.model, workload.lip_features)

    def forward(self, batch: Batch) -> SimpleNamespace:
        estimate = self.network(batch.mixture, batch.lips[:, 0])
        return SimpleNamespace(loss=-compute_si_snr(estimate, batch.reverberant[:, 0]).mean())

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]


def build_gaanet_actions(workload: Workload, precision: str) -> dict[str, Callable[[], object]]:
    task, batch = GAANetStepTask(workload, precision).to(workload.device), workload.make_batch()
    train_step = TrainStep(task, DistributedContext(torch.device(workload.device)))

    def train() -> None:
        task.train()
        train_step.step(batch, lr_factor=1)

    @torch.no_grad()
    def run_inference() -> None:
        with _create_autocast(workload, precision):
            task.network.eval()(batch.mixture, batch.lips[:, 0])

    # A long training compiles the network. Short recordings get it as it is before that.
    return {"eager_infer": run_inference, "train": train, "infer": run_inference}


def build_grid_block_actions(workload: Workload, precision: str) -> dict[str, Callable[[], object]]:
    block, grid = GridBlock(GRID).to(workload.device), workload.make_grid().requires_grad_()

    autocast = configure_autocast(block, precision, grid.device)
    compile_for_workload(block, 0, grid.device, requested=True)

    def train() -> None:
        with autocast():
            output = block(grid)
        output.square().mean().backward()

    return {"train": train}


def count_forward_flops(workload: Workload) -> int:
    """Return the FLOPs of matrix products and convolutions. The backward pass has twice as many."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter, torch.no_grad():
        if workload.row == "tfgridnet":
            GridBlock(GRID)(workload.make_grid().to("meta"))
        else:
            batch = workload.make_batch().to(torch.device("meta"))
            GAANet(workload.model, workload.lip_features).eval()(batch.mixture, batch.lips[:, 0])
    return counter.get_total_flops()


def build_large_matmul(workload: Workload, precision: str) -> tuple[Callable[[], object], int]:
    """Return a matrix product that runs near the device's peak rate, and its FLOPs."""
    rows, inputs, outputs = _PRODUCT
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    layer = Conv(inputs, outputs, bias=False).to(workload.device, dtype).requires_grad_(False)
    matrix = torch.randn(1, rows, inputs, device=workload.device, dtype=dtype)
    return lambda: layer(matrix), 2 * rows * inputs * outputs


def _create_autocast(workload: Workload, precision: str) -> torch.autocast:
    return torch.autocast(workload.device, torch.bfloat16, enabled=precision == "bf16")
