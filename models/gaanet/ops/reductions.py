"""Sums over the time axis of (batch, time, channel), and the broadcast whose gradient is one.

A plain compiled sum traverses the whole sequence once for every few channels. Summing short blocks
first keeps those traversals in the cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

_BLOCK = 32


def materialize_tensor(tensor: Tensor) -> Tensor:
    """Make the compiler compute `tensor` once, instead of inlining it into each consumer."""
    return _Materialize.apply(tensor) if is_compiling() else tensor


def gather_steps(sequence: Tensor, steps: Tensor) -> Tensor:
    """Return `sequence` at the indexes `steps`, with zeros for those out of range."""
    clamped = steps.clamp(min=0).clamp(max=sequence.shape[1] - 1)
    return sequence[:, clamped] * (clamped == steps).unsqueeze(-1)


def compute_moments(sequence: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and mean square, (batch, 1, channel).

    `weights` (time, 1) averages 1.
    """
    return _Moments.apply(sequence, weights)


def broadcast_over_time(value: Tensor, sequence: Tensor) -> Tensor:
    """Return the per-channel `value` (batch, 1, channel), broadcastable to `sequence`."""
    if is_compiling():
        return _Broadcast.apply(value.expand(sequence.shape[0], 1, -1), sequence.shape[1])
    return value


def sum_over_time(sequence: Tensor) -> Tensor:
    """Return the sum over time, (batch, 1, channel)."""
    if not is_compiling():
        return sequence.sum(1, keepdim=True)
    blocks = sequence.shape[1] // _BLOCK + 2  # never one, which would need a separate graph
    padded = gather_steps(sequence, torch.arange(blocks * _BLOCK, device=sequence.device))
    return padded.unflatten(1, (-1, _BLOCK)).sum(2).sum(1, keepdim=True)


def _apply_weights(sequence: Tensor, weights: Tensor | None) -> Tensor:
    return sequence if weights is None else sequence * weights


class _Materialize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        return tensor.as_strided(tensor.shape, tensor.stride())  # as_strided forces a buffer

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sequence: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(sequence, weights)
        length, weighted = sequence.shape[1], _apply_weights(sequence, weights)
        return sum_over_time(weighted) / length, sum_over_time(weighted * sequence) / length

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        sequence, weights = ctx.saved_tensors
        length = sequence.shape[1]
        offset, slope = (
            materialize_tensor(gradients[0] / length),
            materialize_tensor(gradients[1] * 2 / length),
        )
        return _apply_weights(offset.addcmul(sequence, slope), weights), None


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, length: int) -> Tensor:
        return materialize_tensor(value).expand(-1, length, -1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return sum_over_time(gradients[0]), None
