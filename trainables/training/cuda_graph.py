"""Replays a task's forward and backward passes from a CUDA graph.

A step has thousands of small kernels, and a GPU runs them faster than Python can launch them. A
graph repeats the kernels and none of the Python code, so the first capture is checked: the task
must not wait for the GPU or change state on the host, and its gradients must equal eager ones.
"""

import functools
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ...models.torch_compat import end_pool_allocation, scale_tensors
from ..common.scalars import Scalars, log_scalar, record_scalars
from ..data.batch import Batch
from .activation_memory import preserve_rng_and_buffers
from .capturable_istft import use_capturable_istft
from .gradient_check import TOLERANCE, compute_gradients, compute_relative_error
from .host_state import HostState
from .precision import Autocast


class NotReplayableError(Exception):
    """A CUDA graph cannot replace the task's Python code. The message gives the reason."""


class _CapturedGraph(NamedTuple):
    """A graph and its static tensors. A replay reads `batch` and `weights`, and writes the rest."""

    graph: torch.cuda.CUDAGraph
    batch: Batch
    weights: Sequence[Tensor]
    loss: Tensor
    gradients: Sequence[Tensor]
    scalars: Scalars


class CudaGraphRunner(nn.Module):
    """Computes a task's loss, by graph replay for captured shapes and eagerly for others."""

    def __init__(self, task: nn.Module, autocast: Autocast) -> None:
        super().__init__()
        self.task, self._autocast = task, autocast
        self._captures: dict[tuple[torch.Size, ...], _CapturedGraph] = {}
        self._is_checked = False

    def forward(self, batch: Batch) -> Tensor:
        if capture := self._captures.get(_get_shapes(batch)):
            return _ReplayFunction.apply(capture, batch, *capture.weights)
        with self._autocast():
            return self.task(batch).loss

    def capture_graphs(self, micro_batches: Sequence[Batch]) -> None:
        """Capture a graph for each shape in `micro_batches`, unless those are captured already.

        Raises:
            NotReplayableError: The task failed the check. `forward` then runs it eagerly.
        """
        distinct: dict[tuple[torch.Size, ...], Batch] = {}
        for batch in micro_batches:  # the check compares gradients on the first of a shape
            distinct.setdefault(_get_shapes(batch), batch)
        if distinct.keys() == self._captures.keys():
            return
        self.release_graphs()
        first, expected = micro_batches[0], None
        if not self._is_checked:
            _pin_recurrent_weights(self.task)
            weights = list(self._get_trainable_weights().values())
            expected = compute_gradients(self.task, first, self._autocast, weights)
        try:
            with use_capturable_istft():
                self._run_warmup(list(distinct.values()))
                pool = torch.cuda.graph_pool_handle()  # micro-batches run in turn, so they share it
                captures = {shapes: self._capture_batch(b, pool) for shapes, b in distinct.items()}
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise NotReplayableError(_describe_error(error)) from None
        if expected is not None:
            self._check_gradients(captures[_get_shapes(first)], expected)
        self._captures, self._is_checked = captures, True

    def release_graphs(self) -> None:
        self._captures = {}

    def _run_warmup(self, batches: Sequence[Batch]) -> None:
        """Compile kernels and fill caches, which a capture cannot do."""
        device = batches[0].mixture.device
        stream, current_stream = _get_capture_stream(device), torch.cuda.current_stream()
        stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(stream), preserve_rng_and_buffers(self.task, device):
                if not self._is_checked:
                    self._check_host_code(batches[0])
                for batch in batches[0 if self._is_checked else 1 :]:
                    self._compute_gradients(batch)
        finally:
            current_stream.wait_stream(stream)

    def _check_host_code(self, batch: Batch) -> None:
        before = HostState(self.task)
        with _forbid_synchronization():
            self._compute_gradients(batch)
        if name := before.find_change(HostState(self.task)):
            raise NotReplayableError(f"its forward pass changes {name}")

    def _capture_batch(self, batch: Batch, pool: Any) -> _CapturedGraph:
        graph, inputs = torch.cuda.CUDAGraph(), Batch(*map(torch.clone, batch))
        with _capture_graph(graph, pool, batch.mixture.device), record_scalars() as scalars:
            return _CapturedGraph(graph, inputs, *self._compute_gradients(inputs), scalars)

    def _check_gradients(self, capture: _CapturedGraph, expected: Sequence[Tensor]) -> None:
        with preserve_rng_and_buffers(self.task, capture.loss.device):
            capture.graph.replay()
        replayed = dict(zip(capture.weights, capture.gradients, strict=True))
        weights = self._get_trainable_weights()
        for (name, weight), gradient in zip(weights.items(), expected, strict=True):
            if weight not in replayed and gradient.any():
                raise NotReplayableError(f"{name} is read other than as an attribute of its module")
        actual = [replayed.get(weight, torch.zeros_like(weight)) for weight in weights.values()]
        if (error := compute_relative_error(actual, expected)) > TOLERANCE:
            raise NotReplayableError(
                f"replayed gradients differ from eager ones by {error:.1%}; "
                f"the limit is {TOLERANCE:.1%}"
            )

    def _get_trainable_weights(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.task.named_parameters() if p.requires_grad}

    def _compute_gradients(self, batch: Batch) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Return the weights that the loss depends on, the loss, and its gradients."""
        weights = self._get_trainable_weights()
        # DDP ties the weights' gradients to the default stream, which a capture must not touch.
        aliases = {name: nn.Parameter(weight.detach()) for name, weight in weights.items()}
        with self._autocast():
            loss = functional_call(self.task, dict(aliases), (batch,)).loss
        for name, weight in weights.items():
            if aliases[name].data_ptr() != weight.data_ptr():
                raise NotReplayableError(f"its forward pass replaces the data of {name}")
        raw_gradients = torch.autograd.grad(loss, list(aliases.values()), allow_unused=True)
        used = [
            pair
            for pair in zip(weights.values(), raw_gradients, strict=True)
            if pair[1] is not None
        ]
        # With the weights' strides, autograd adopts the gradients without copying them.
        gradients = [
            gradient if gradient.stride() == w.stride() else torch.empty_like(w).copy_(gradient)
            for w, gradient in used
        ]
        return [weight for weight, _ in used], loss.detach(), gradients


class _ReplayFunction(torch.autograd.Function):
    """Exposes a replay to autograd. Its backward pass must precede the next replay."""

    @staticmethod
    def forward(ctx: Any, capture: _CapturedGraph, batch: Batch, *weights: Tensor) -> Tensor:
        for captured, tensor in zip(capture.batch, batch, strict=True):
            captured.copy_(tensor)
        capture.graph.replay()
        for name, value in capture.scalars:
            log_scalar(name, value)
        ctx.gradients = capture.gradients
        return capture.loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *scale_tensors(ctx.gradients, gradients[0])


def _pin_recurrent_weights(task: nn.Module) -> None:
    """Flatten RNN weights once. A later call would move them to memory that no graph reads."""
    for module in task.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
            module.flatten_parameters = lambda: None


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    stream = _get_capture_stream(device)
    try:
        # Other threads keep pinning batches and monitoring collectives. The outer context restores
        # the current stream, which `torch.cuda.graph` does not do after an invalid capture.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            yield
    except RuntimeError:
        # An invalid capture also leaves the allocator and the random generator in capture mode.
        with suppress(RuntimeError):
            end_pool_allocation(stream.device_index, pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local"):
            torch.zeros(1, device=device)
        raise


def _describe_error(error: RuntimeError) -> str:
    """Return the first line of the original error, and the innermost frame outside torch."""
    cause = error.__context__ or error
    frames = traceback.extract_tb(cause.__traceback__)
    frame = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0] + "/")][
        -1
    ]
    return f"{frame.filename}:{frame.lineno}: {str(cause).strip().splitlines()[0]}"


def _get_shapes(batch: Batch) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in batch)


@functools.cache  # cuBLAS keeps a workspace for each stream that it has used
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
