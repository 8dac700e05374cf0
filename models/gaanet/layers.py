"""Layers on sequences, (batch, time, channel)."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional as F

from ..compilation import Fusible
from .ops.convolution import apply_dense_conv, apply_depthwise_conv, as_image, as_sequence
from .ops.lazy_affine import LazyAffine, make_lazy_affine
from .ops.reductions import broadcast_over_time

if TYPE_CHECKING:
    from ..kernels.normalization import Normalized


class Conv(nn.Conv1d, Fusible):
    """Pads by half its kernel. Without `outputs` it is depthwise."""

    def __init__(
        self,
        inputs: int,
        outputs: int | None = None,
        *,
        kernel: int = 1,
        stride: int = 1,
        bias: bool = True,
    ) -> None:
        groups = inputs if outputs is None else 1
        super().__init__(inputs, outputs or inputs, kernel, stride, groups=groups, bias=bias)

    def forward(self, input: Tensor, with_bias: bool = True) -> Tensor:
        bias = self.bias if with_bias else None
        if self.groups == 1:
            return apply_dense_conv(input, self.weight, bias)
        if self.fused and self.kernel_size[0] > 1:
            from ..kernels.normalization import convolve_depthwise

            output = convolve_depthwise(input, self.weight, self.stride[0])
            return output if bias is None else output + bias.to(output.dtype)
        return apply_depthwise_conv(input, self.weight, bias, self.stride[0])


class GlobalNorm(nn.GroupNorm, Fusible):
    """Global layer norm (gLN): one mean and variance for the whole clip."""

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels, eps=1e-8)

    def forward(self, input: Tensor) -> Tensor:
        if self.fused:
            from ..kernels.affine import apply_affine
            from ..kernels.normalization import convolve_and_normalize

            return apply_affine(*convolve_and_normalize(input, self))
        if is_compiling():  # as plain arithmetic, it fuses with adjacent operations
            return make_lazy_affine(input).apply_norm(self).compute_values()
        image = as_image(input)
        if input.is_cpu and self.weight.requires_grad and torch.is_grad_enabled():
            image.requires_grad_()  # torch 2.11 crashes if only the weights need gradients
        return as_sequence(torch.group_norm(image, 1, self.weight, self.bias, self.eps))


class ConvNorm(Fusible):
    def __init__(
        self,
        inputs: int,
        outputs: int | None = None,
        *,
        kernel: int = 1,
        stride: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel=kernel, stride=stride, bias=bias)
        self.norm = GlobalNorm(outputs or inputs)

    def forward(self, sequence: Tensor, activation: nn.Module | None = None) -> Tensor:
        if not self.fused:
            output = self.norm(self.conv(sequence))
            return output if activation is None else activation(output)
        from ..kernels.affine import apply_affine

        if isinstance(activation, PReLU):
            return apply_affine(*self.run_fused(sequence), slope=activation.weight)
        output = apply_affine(*self.run_fused(sequence))
        return output if activation is None else activation(output)

    def run_fused(self, sequence: Tensor, step_weights: Tensor | None = None) -> "Normalized":
        """Run the layer with Triton, and leave the norm's scale and shift to the consumer."""
        from ..kernels.normalization import convolve_and_normalize

        conv, weight = self.conv, self.conv.weight
        if conv.groups == 1:
            sequence, weight = conv(sequence, with_bias=False), None
        return convolve_and_normalize(
            sequence, self.norm, weight, conv.bias, conv.stride[0], step_weights
        )

    def finish_lazily(self, unbiased: Tensor) -> LazyAffine:
        """Apply the bias and the norm lazily to the convolution's `unbiased` output."""
        output = make_lazy_affine(unbiased)
        return (output if self.conv.bias is None else output.add_offset(self.conv.bias)).apply_norm(
            self.norm
        )

    def apply_lazily(self, sequence: LazyAffine) -> LazyAffine:
        """Apply the layer lazily. It must be a depthwise 1x1 convolution without a bias."""
        return sequence.scale_by(self.conv.weight.flatten()).apply_norm(self.norm)


class PReLU(nn.PReLU):
    """A PReLU with one slope. torch's backward pass is not vectorized on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if is_compiling():
            slopes = broadcast_over_time(self.weight.expand(input.shape[2]), input)
            return (input.relu() - slopes * (-input).relu()).to(input.dtype)
        return torch.lerp(input.relu(), input, self.weight.to(input.dtype))


class Dropout(nn.Dropout):
    """Dropout that splits each 64-bit random number into four, since a CPU's RNG is serial."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p > 0 and input.is_cpu):
            return super().forward(input)
        words = input.new_empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape)
        keep_mask = draws >= int(self.p * 2**16) - 2**15
        return input * keep_mask.to(input.dtype).mul_(1 / (1 - self.p))


class DropPath(nn.Dropout):
    """Drops a residual branch for whole clips."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        return input * F.dropout(input.new_ones(len(input), 1, 1), self.p)
