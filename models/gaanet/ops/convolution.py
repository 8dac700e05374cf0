"""Convolutions of (batch, time, channel), padded by half their kernel.

In that layout a sequence is a channels-last image one pixel wide or high, for which torch has
vectorized convolutions, norms and resampling.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F

from .reductions import broadcast_over_time, gather_steps, materialize_tensor, sum_over_time

_LARGE_PRODUCT = 2**23  # multiply-accumulates


def as_image(sequence: Tensor, flat_axis: int = 2) -> Tensor:
    """View `sequence` as a channels-last image whose `flat_axis` has one pixel."""
    return sequence.unsqueeze(flat_axis).permute(0, 3, 1, 2)


def as_sequence(image: Tensor, flat_axis: int = 2) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(flat_axis)


def apply_dense_conv(sequence: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve `sequence` with `weight` (output, input, kernel)."""
    (batch, length, _), center = sequence.shape, weight.shape[2] // 2
    is_large = batch * length * weight.numel() > _LARGE_PRODUCT
    if length == 1 or not (center or is_large):  # only the center tap overlaps the signal
        return F.linear(sequence, weight[..., center], bias)
    # A large product is faster as a convolution: a GPU then uses TF32, and a CPU uses oneDNN, which
    # is twice as fast as BLAS on AMD. Dilating along the singleton axis selects oneDNN.
    dilation = (2 if sequence.is_cpu else 1, 1)
    image, kernel = as_image(sequence.contiguous(), flat_axis=1), weight.contiguous().unsqueeze(2)
    return as_sequence(F.conv2d(image, kernel, bias, 1, (0, center), dilation), flat_axis=1)


def apply_depthwise_conv(
    sequence: Tensor, weight: Tensor, bias: Tensor | None, stride: int
) -> Tensor:
    """Convolve each channel of `sequence` with `weight` (channel, 1, kernel)."""
    center = weight.shape[2] // 2
    if is_compiling():
        taps = materialize_tensor(weight[:, 0].T)
        output = _ShiftedProducts.apply(sequence.float(), taps, stride)
        return materialize_tensor(
            (output if bias is None else output + broadcast_over_time(bias, output)).to(
                sequence.dtype
            )
        )
    if sequence.shape[1] == 1 or not center:  # torch would run this channel by channel
        scaled = sequence * weight[:, 0, center]
        return scaled if bias is None else scaled + bias
    # In bf16 on a CPU, the gradient of a strided convolution is about fifty times slower.
    image = as_image(sequence.to(weight.dtype) if sequence.is_cpu else sequence)
    with torch.autocast("cpu", enabled=False):
        kernel = weight.unsqueeze(3)
        return as_sequence(F.conv2d(image, kernel, bias, (stride, 1), (center, 0), 1, len(weight)))


class _ShiftedProducts(torch.autograd.Function):
    """A depthwise convolution by taps, (kernel, channel), in a form that the compiler can fuse."""

    @staticmethod
    def forward(ctx: Any, sequence: Tensor, taps: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(sequence, taps)
        ctx.stride, reach = stride, len(taps) // 2
        centres = torch.arange((sequence.shape[1] - 1) // stride + 1, device=taps.device) * stride
        return _sum_terms(
            [gather_steps(sequence, centres + (k - reach)) * tap for k, tap in enumerate(taps)]
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (sequence, taps), stride = ctx.saved_tensors, ctx.stride
        gradient, inputs = (
            materialize_tensor(gradients[0]),
            torch.arange(sequence.shape[1], device=taps.device),
        )
        outputs, phases = inputs // stride, (inputs % stride).unsqueeze(1)
        # Only the gradient is shifted, so that the input is read once. Tap k of output step t
        # meets input step (t + offset) * stride + phase.
        by_tap = []
        for offset, phase in (divmod(k - len(taps) // 2, stride) for k in range(len(taps))):
            shifted = gather_steps(gradient, outputs - offset)
            by_tap.append(shifted if stride == 1 else shifted * (phases == phase))
        tap_gradients = [sum_over_time(shifted * sequence).sum((0, 1)) for shifted in by_tap]
        sequence_gradient = _sum_terms(
            [shifted * tap for shifted, tap in zip(by_tap, taps, strict=True)]
        )
        return sequence_gradient, torch.stack(tap_gradients), None


def _sum_terms(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
