"""Resampling of sequences, (batch, time, channel).

Eager code uses torch's kernels. Compiled code uses table lookups in both passes, which fuse with
adjacent operations. The compiler's own gradients would be atomic scatters, which are slow and not
deterministic.
"""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F

from .convolution import as_image, as_sequence
from .reductions import materialize_tensor

if TYPE_CHECKING:
    from ...kernels.resampling import BandMatrix

# Narrower ranges are summed without a loop, which is faster but needs a separate graph.
_MIN_LOOP_WIDTH = 3
# The gradient of CUDA's channels-last pooling keeps a value for each output in shared memory.
_MAX_CUDA_POOL_LENGTH = 4096


def resample_nearest(sequence: Tensor, length: int) -> Tensor:
    """Resample `sequence` to `length` by nearest neighbor.

    A single step is returned, to broadcast.
    """
    if sequence.shape[1] in (1, length):
        return sequence
    return as_sequence(F.interpolate(as_image(sequence), size=(length, 1)))


def pool_average(sequence: Tensor, length: int) -> Tensor:
    """Downsample `sequence` to `length` by adaptive average pooling."""
    if sequence.shape[1] == length:
        return sequence
    if sequence.is_cuda and length > _MAX_CUDA_POOL_LENGTH:
        return F.adaptive_avg_pool1d(sequence.mT.contiguous(), length).mT
    return as_sequence(F.adaptive_avg_pool2d(as_image(sequence), (length, 1)))


class UpsamplePlan(NamedTuple):
    """The lookup tables of `resample_nearest` from one length to another."""

    sources: Tensor  # (new step,): the old step that each copies
    copies: Tensor  # (old step, 2): the start and end of the new steps that copy each
    max_copies: int

    def apply_to(self, sequence: Tensor) -> Tensor:
        if is_compiling():
            return _Upsampling.apply(sequence, *self)
        return resample_nearest(sequence, len(self.sources))

    def compute_weights(self) -> Tensor:
        """Return (old step, 1): how often each step is copied, relative to the average."""
        return self.copies.diff() * self.copies.shape[0] / self.sources.shape[0]


class LazyUpsample(NamedTuple):
    """A short sequence with the plan that upsamples it."""

    short: Tensor
    plan: UpsamplePlan


class PoolPlan(NamedTuple):
    """The lookup tables of `pool_average` from one length to a shorter one."""

    windows: Tensor  # (new step, 2): the start and end of the old steps that each averages
    max_width: int
    owners: Tensor  # (old step, 2): the first and last of the at most two windows with each

    def apply_to(self, sequence: Tensor) -> Tensor:
        if is_compiling():
            # Not inside the Function: torch 2.11 drops its gradient if it ends in a no-op cast.
            return _Pooling.apply(sequence, *self).to(sequence.dtype)
        return pool_average(sequence, len(self.windows))


def upsample_lazily(sequence: Tensor, length: int, *, doubles: bool = False) -> LazyUpsample:
    """Pair `sequence` with its plan. Set `doubles` if `length` is always about twice its length."""
    sources, copies, max_copies = _plan_upsample(sequence.shape[1], length, sequence.device)
    max_copies = max(max_copies, 2 if doubles else _MIN_LOOP_WIDTH)
    # New views, since a call in which two plans are the same object would need a separate graph.
    return LazyUpsample(sequence, UpsamplePlan(sources.detach(), copies.detach(), max_copies))


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)  # the cached tables may next be used in training
def _plan_upsample(old: int, new: int, device: torch.device) -> UpsamplePlan:
    steps = torch.arange(old, device="cpu")
    # Torch finds the nearest step in fp32, and on long clips that differs from exact division.
    sources = F.interpolate(steps.float()[None, None], size=new)[0, 0].long()
    copies = torch.searchsorted(sources, torch.stack([steps, steps + 1], 1))
    return UpsamplePlan(sources.to(device), copies.to(device), _get_max_width(copies))


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def plan_pool(old: int, new: int, device: torch.device) -> PoolPlan:
    windows, owners = _compute_overlaps(new, old), _compute_overlaps(old, new)
    owners[:, 1] -= 1
    return PoolPlan(
        windows.to(device), max(_MIN_LOOP_WIDTH, _get_max_width(windows)), owners.to(device)
    )


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def get_upsample_matrix(old: int, new: int, device: torch.device) -> "BandMatrix":
    """Return `resample_nearest` from length `old` to `new` as a matrix for Triton's operators."""
    from ...kernels.resampling import BandMatrix

    sources, copies, _ = _plan_upsample(old, new, device)
    return BandMatrix(torch.stack([sources, sources + 1], 1), copies)


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def get_copy_weights(old: int, new: int, device: torch.device) -> Tensor:
    """Return (old,): how often `resample_nearest` copies each step, relative to the average."""
    return _plan_upsample(old, new, device).compute_weights().flatten()


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def get_pool_matrix(old: int, new: int, device: torch.device) -> "BandMatrix":
    """Return `pool_average` from length `old` to `new` as a matrix for Triton's operators."""
    from ...kernels.resampling import BandMatrix

    windows, owners = _compute_overlaps(new, old).to(device), _compute_overlaps(old, new).to(device)
    return BandMatrix(windows, owners, 1 / windows.diff().flatten())


def _compute_overlaps(length: int, other: int) -> Tensor:
    """Return (length, 2): the range of steps at the `other` length that each step overlaps."""
    edges = torch.arange(length + 1, device="cpu") * other
    return torch.stack([edges[:-1] // length, -(-edges[1:] // length)], 1)


def _get_max_width(ranges: Tensor) -> int:
    return int(ranges.diff().max())


def _sum_ranges(sequence: Tensor, ranges: Tensor, max_width: int) -> Tensor:
    steps = ranges[:, :1] + torch.arange(max_width, device=ranges.device)
    rows = sequence[:, steps.clamp(max=sequence.shape[1] - 1)] * (steps < ranges[:, 1:])[..., None]
    return (
        materialize_tensor(rows[:, :, 0] + rows[:, :, 1])
        if max_width < _MIN_LOOP_WIDTH
        else rows.sum(2)
    )


class _Upsampling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sequence: Tensor, sources: Tensor, copies: Tensor, max_copies: int
    ) -> Tensor:
        ctx.save_for_backward(copies)
        ctx.max_copies = max_copies
        return materialize_tensor(sequence)[:, sources]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_ranges(gradients[0], ctx.saved_tensors[0], ctx.max_copies), None, None, None


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sequence: Tensor, windows: Tensor, max_width: int, owners: Tensor
    ) -> Tensor:
        ctx.save_for_backward(windows, owners)
        return _sum_ranges(sequence, windows, max_width) / windows.diff()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        windows, owners = ctx.saved_tensors
        shares, (first, last) = materialize_tensor(gradients[0] / windows.diff()), owners.unbind(1)
        return shares[:, first] + shares[:, last] * (last > first)[:, None], None, None, None
