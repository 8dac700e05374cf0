"""Gradient accumulation and the optimizer step on one worker."""

import math
import warnings
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...models.compilation import (
    EagerFallbackWarning,
    compile_for_workload,
    disable_compilation,
    is_compiled,
    set_activation_checkpointing,
    uses_activation_checkpointing,
)
from ..common.distributed import DistributedContext
from ..common.scalars import record_scalars
from ..data.batch import Batch
from .activation_memory import get_activation_budget, select_micro_batch_size, split_batch
from .cuda_graph import CudaGraphRunner, NotReplayableError
from .gradient_check import find_compiled_mismatch
from .optimizer import build_optimizer
from .precision import configure_autocast

if TYPE_CHECKING:  # tasks import the media libraries, which a benchmark host may lack
    from ..task import Task

_ASSUMED_STEPS_PER_EPOCH = 100  # if `steps_per_epoch` is None
_MIN_STEPS_TO_CAPTURE = 10  # in an epoch
_CHECKED_CLIPS = 2


class TrainStep:
    """Runs the optimizer steps of a task. The first batch determines how they are executed.

    Attributes:
        micro_batch_size: The clips in one forward pass; 0 before the first step.
        uses_cuda_graph: Whether steps are replayed from a CUDA graph.
        scalars: The name, value and weight of each scalar in the last step, if it was logged.
    """

    def __init__(self, task: "Task[Any]", dist_context: DistributedContext) -> None:
        self._settings, self._dist_context, self._task = task.settings.train, dist_context, task
        self._autocast = configure_autocast(task, self._settings.precision, dist_context.device)
        self._graph_runner = self._loss = CudaGraphRunner(task, self._autocast)
        self._no_sync = nullcontext
        if dist_context.is_distributed:
            self._loss = DistributedDataParallel(self._graph_runner, find_unused_parameters=True)
            self._no_sync = self._loss.no_sync
        self.micro_batch_size, self.uses_cuda_graph = 0, False
        self.scalars: list[tuple[str, Tensor | float, float]] = []
        self._is_logged = False
        self.optimizer = build_optimizer(task.parameter_groups(), self._settings)
        self._base_lrs = [group["lr"] for group in self.optimizer.param_groups]
        self.scaler = torch.GradScaler(
            dist_context.device.type, enabled=self._settings.precision == "fp16"
        )

    def step(self, batch: Batch, lr_factor: float, is_logged: bool = False) -> Tensor:
        """Take one step on this rank's `batch`, and return the loss as a device tensor."""
        self._is_logged = is_logged
        if not self.micro_batch_size:
            self._configure_execution(batch)
        while (loss := self._try_backward(batch)) is None:
            self.release_graphs()
            torch.cuda.empty_cache()
        self.scaler.unscale_(self.optimizer)
        if is_logged:
            gradients = [p.grad for p in self._task.parameters() if p.grad is not None]
            self.scalars.append(("grad_norm", nn.utils.get_total_norm(gradients, foreach=True), 1))
        for group, base_lr in zip(self.optimizer.param_groups, self._base_lrs, strict=True):
            group["lr"] = base_lr * lr_factor
            if self._settings.clip_norm is not None:
                nn.utils.clip_grad_norm_(group["params"], self._settings.clip_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def release_graphs(self) -> None:
        """Release the CUDA graphs. Call this before other work on the device.

        A graph holds a step's memory, and reads cached tables that other work may evict.
        """
        self._graph_runner.release_graphs()

    def _try_backward(self, batch: Batch) -> Tensor | None:
        """Compute the gradients and return the loss.

        Out of memory, reduce usage and return None.
        """
        self.optimizer.zero_grad()
        self.scalars = []
        clip_count, is_collective = len(batch.mixture), False
        *leading, last = split_batch(batch, self.micro_batch_size)
        try:
            if self.uses_cuda_graph:
                self._capture_graphs([*leading, last])
            is_collective = self._dist_context.is_distributed  # one rank cannot repeat a collective
            with self._no_sync():  # gradients are all-reduced once, after the last micro-batch
                losses = [
                    self._accumulate_gradients(micro_batch, clip_count) for micro_batch in leading
                ]
            return torch.stack([*losses, self._accumulate_gradients(last, clip_count)]).sum()
        except torch.OutOfMemoryError:
            if is_collective or not self._reduce_memory():
                raise
            return None

    def _reduce_memory(self) -> bool:
        if self.micro_batch_size > 1:
            self.micro_batch_size = math.ceil(self.micro_batch_size / 2)
            return True
        if self._settings.recompute is False or uses_activation_checkpointing(self._task):
            return False
        set_activation_checkpointing(self._task, True)
        self.uses_cuda_graph = False
        return uses_activation_checkpointing(self._task)

    def _configure_execution(self, batch: Batch) -> None:
        settings = self._settings
        steps = settings.steps_per_epoch or _ASSUMED_STEPS_PER_EPOCH
        samples = settings.epochs * steps * settings.batch_size * batch.mixture.shape[1]
        compile_for_workload(self._task, samples, self._dist_context.device, settings.compile)
        if not is_compiled(self._task):
            self._fit_memory(batch)
        elif mismatch := self._prepare_compiled(batch):
            disable_compilation(self._task)
            self._fit_memory(batch)
            _warn_of_fallback(f"the model is not compiled: {mismatch}")
        is_worthwhile = (
            steps >= _MIN_STEPS_TO_CAPTURE if settings.compile is None else settings.compile
        )
        self.uses_cuda_graph = is_worthwhile and self._can_replay()

    def _prepare_compiled(self, batch: Batch) -> str | None:
        """Return why the compiled task must not be used, or None."""
        try:
            self._fit_memory(batch)
            clips = split_batch(batch, min(_CHECKED_CLIPS, self.micro_batch_size))[0]
            return find_compiled_mismatch(self._task, clips, self._autocast)
        except Exception as error:  # an error of the model itself recurs in eager code
            return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"

    def _fit_memory(self, batch: Batch) -> None:
        budget = get_activation_budget(self._dist_context)
        with self._autocast():
            self.micro_batch_size = select_micro_batch_size(
                self._task, batch, self._settings, budget
            )

    def _can_replay(self) -> bool:
        """Return whether to capture.

        Loss scaling and checkpointing need the host between the passes.
        """
        has_host_logic = self.scaler.is_enabled() or uses_activation_checkpointing(self._task)
        return (
            self._dist_context.device.type == "cuda"
            and self._task.replayable
            and not has_host_logic
        )

    def _capture_graphs(self, micro_batches: list[Batch]) -> None:
        try:
            self._graph_runner.capture_graphs(micro_batches)
        except NotReplayableError as error:
            self.uses_cuda_graph = False
            _warn_of_fallback(f"steps are not replayed from a CUDA graph: {error}")

    def _accumulate_gradients(self, micro_batch: Batch, clip_count: int) -> Tensor:
        weight = len(micro_batch.mixture) / clip_count
        with record_scalars() if self._is_logged else nullcontext([]) as scalars:
            loss = self._loss(micro_batch) * weight
        self.scalars += [(name, value, weight) for name, value in scalars]
        self.scaler.scale(loss).backward()
        return loss.detach()


def _warn_of_fallback(reason: str) -> None:
    warnings.warn(f"training runs slower, because {reason}", EagerFallbackWarning, stacklevel=1)
