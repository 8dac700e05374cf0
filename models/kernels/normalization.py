# pyright: reportArgumentType=false, reportAttributeAccessIssue=false
# pyright: reportGeneralTypeIssues=false, reportOperatorIssue=false
"""Depthwise convolution and global layer norm (gLN) of (batch, time, channel), fused.

The convolution accumulates the moments of its output. The norm is returned as a scale and a shift
for each clip and channel, which the consumer applies while it reads.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .tiles import (
    TILE_STEPS,
    create_accumulator,
    get_channels,
    get_step_range,
    load_tile,
    load_vector,
    plan_tiling,
    store_partial_sum,
    store_tile,
)

_REDUCTION_BLOCK = tl.constexpr(512)
_NORM_ROWS = tl.constexpr(3)  # gradients of gamma, beta and bias, which precede those of the taps


class Normalized(NamedTuple):
    """The sequence `raw * affine[:, :1] + affine[:, 1:]`, not yet computed."""

    raw: Tensor  # (batch, time, channel)
    affine: Tensor  # (batch, 2, channel), fp32


def convolve_and_normalize(
    sequence: Tensor,
    norm: nn.GroupNorm,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    stride: int = 1,
    step_weights: Tensor | None = None,
) -> Normalized:
    """Compute `norm(depthwise_convolution(sequence) + bias)`.

    Args:
        sequence: (batch, time, channel).
        norm: A group norm with one group.
        weight: (channel, 1, kernel), padded by half the kernel. None skips the convolution.
        bias: (channel,).
        stride: Of the convolution.
        step_weights: (output time,), with a mean of 1: each step's weight in the moments.
    """
    inputs = sequence.contiguous(), weight, stride, bias, norm.weight, norm.bias, norm.eps
    return Normalized(*_ConvolutionAndNorm.apply(*inputs, step_weights))


def convolve_depthwise(sequence: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Compute the convolution of `convolve_and_normalize` alone, without a bias."""
    return _ConvolutionAndNorm.apply(sequence.contiguous(), weight, stride, *[None] * 5)[0]


class _ConvolutionAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sequence: Tensor,
        weight: Tensor | None,
        stride: int,
        bias: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        epsilon: float | None,
        step_weights: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        batch_size, input_length, channel_count = sequence.shape
        length, raw = (input_length - 1) // stride + 1, sequence
        if weight is not None:
            raw = sequence.new_empty(batch_size, length, channel_count)
        tiling = plan_tiling(raw)
        block_count = tiling.channel_blocks * tiling.time_blocks
        moments = sequence.new_empty(batch_size, block_count, 2, dtype=torch.float32)
        ctx.kernel_size, ctx.stride = 0 if weight is None else weight.shape[2], stride
        _convolve_kernel[tiling.grid](
            *(sequence, weight, bias, step_weights, raw, moments),
            *(input_length, length, tiling.steps_per_program, channel_count),
            *(ctx.kernel_size, stride),
        )
        statistics = affine = None
        if gamma is not None:
            statistics = moments.new_empty(batch_size, 2)
            affine = moments.new_empty(batch_size, 2, channel_count)
            _finish_norm_kernel[(batch_size,)](
                *(moments, bias, gamma, beta, statistics, affine),
                *(epsilon, block_count, length, channel_count),
            )
        ctx.save_for_backward(sequence, weight, bias, gamma, step_weights, raw, statistics)
        return raw, affine

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        sequence, weight, bias, gamma, step_weights, raw, statistics = ctx.saved_tensors
        raw_gradient, affine_gradient = gradients
        affine_stride = 0
        if gamma is not None:
            if affine_gradient.stride()[1:] != (sequence.shape[2], 1):
                affine_gradient = affine_gradient.contiguous()
            affine_stride = affine_gradient.stride(0)
        tiling, gradient = plan_tiling(sequence), torch.empty_like(sequence)
        shape = tiling.batch_size * tiling.time_blocks, _NORM_ROWS.value + ctx.kernel_size
        sums = sequence.new_empty(*shape, sequence.shape[2], dtype=torch.float32)
        _convolve_backward_kernel[tiling.grid](
            *(sequence, weight, bias, gamma, step_weights, raw, statistics),
            *(raw_gradient.contiguous(), affine_gradient, gradient, sums, affine_stride),
            *(sequence.shape[1], raw.shape[1], tiling.steps_per_program, sequence.shape[2]),
            *(ctx.kernel_size, ctx.stride),
        )
        rows = sums.sum(0)
        weight_gradient = None if weight is None else rows[_NORM_ROWS.value :].T.unsqueeze(1)
        norm_gradients = (None, None) if gamma is None else (rows[0], rows[1])
        bias_gradient = None if bias is None else rows[2]
        return gradient, weight_gradient, None, bias_gradient, *norm_gradients, None, None


@triton.jit
def _load_taps(weight: tl.tensor, channel_count: tl.tensor, kernel_size: tl.constexpr) -> Any:
    taps = ()
    for index in tl.static_range(kernel_size):
        taps += (load_vector(weight + index, channel_count, kernel_size),)
    return taps


@triton.jit
def _load_step_weights(step_weights: tl.tensor, steps: tl.tensor, valid: tl.tensor) -> Any:
    if step_weights is None:
        weights = valid.to(tl.float32)
    else:
        weights = tl.load(step_weights + steps, valid, other=0.0)
    return weights[:, None]


@triton.jit(do_not_specialize=["input_length", "length"])
def _convolve_kernel(
    sequence: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    step_weights: tl.tensor,
    raw: tl.tensor,
    moments: tl.tensor,
    input_length: tl.tensor,
    length: tl.tensor,
    steps_per_program: tl.tensor,
    channel_count: tl.tensor,
    kernel_size: tl.constexpr,
    stride: tl.constexpr,
) -> None:
    if weight is not None:
        taps = _load_taps(weight, channel_count, kernel_size)
    offset = 0.0 if bias is None else load_vector(bias, channel_count)
    total, square_total = create_accumulator(), create_accumulator()
    first, end = get_step_range(length, steps_per_program)
    for start in range(first, end, TILE_STEPS):
        steps = start + tl.arange(0, TILE_STEPS)
        valid = steps < length
        if weight is None:
            values = load_tile(sequence, steps, valid, length, channel_count)
        else:
            values = create_accumulator()
            for index in tl.static_range(kernel_size):
                sources = steps * stride + (index - kernel_size // 2)
                inside = (sources >= 0) & (sources < input_length)
                inputs = load_tile(sequence, sources, inside, input_length, channel_count)
                values += inputs * taps[index]
            store_tile(raw, values, steps, valid, length, channel_count)
            values = values.to(raw.dtype.element_ty).to(tl.float32)
        values += offset
        weighted = values * _load_step_weights(step_weights, steps, valid)
        total += weighted
        square_total += weighted * values
    block = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0)
    moments += 2 * (block + tl.program_id(0))
    tl.store(moments, tl.sum(total))
    tl.store(moments + 1, tl.sum(square_total))


@triton.jit(do_not_specialize=["block_count", "length", "channel_count"])
def _finish_norm_kernel(
    moments: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    statistics: tl.tensor,
    affine: tl.tensor,
    epsilon: tl.tensor,
    block_count: tl.tensor,
    length: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    clip = tl.program_id(0)
    total, square_total = 0.0, 0.0
    for start in range(0, block_count, _REDUCTION_BLOCK):
        blocks = start + tl.arange(0, _REDUCTION_BLOCK)
        pointers = moments + 2 * (clip * block_count + blocks)
        total += tl.sum(tl.load(pointers, blocks < block_count, other=0.0))
        square_total += tl.sum(tl.load(pointers + 1, blocks < block_count, other=0.0))
    element_count = length.to(tl.float32) * channel_count
    mean = total / element_count
    variance = tl.maximum(square_total / element_count - mean * mean, 0.0, tl.PropagateNan.ALL)
    inverse_deviation = tl.rsqrt(variance + epsilon)
    tl.store(statistics + 2 * clip, mean)
    tl.store(statistics + 2 * clip + 1, inverse_deviation)
    for start in range(0, channel_count, _REDUCTION_BLOCK):
        channels = start + tl.arange(0, _REDUCTION_BLOCK)
        mask = channels < channel_count
        offset = -mean if bias is None else tl.load(bias + channels, mask) - mean
        scale = tl.load(gamma + channels, mask) * inverse_deviation
        pointers = affine + 2 * clip * channel_count + channels
        tl.store(pointers, scale, mask)
        tl.store(pointers + channel_count, tl.load(beta + channels, mask) + offset * scale, mask)


@triton.jit
def _load_affine_gradient(
    affine_gradient: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    mean: tl.tensor,
    channels: tl.tensor,
    channel_count: tl.tensor,
) -> Any:
    """Return gamma, `bias - mean`, and the total gradients of the scale and of the shift."""
    mask = channels < channel_count
    offset = -mean if bias is None else tl.load(bias + channels, mask, other=0.0) - mean
    shift_gradient = tl.load(affine_gradient + channel_count + channels, mask, other=0.0)
    scale_gradient = tl.load(affine_gradient + channels, mask, other=0.0) + shift_gradient * offset
    return tl.load(gamma + channels, mask, other=0.0), offset, scale_gradient, shift_gradient


@triton.jit(do_not_specialize=["input_length", "length"])
def _convolve_backward_kernel(
    sequence: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    step_weights: tl.tensor,
    raw: tl.tensor,
    statistics: tl.tensor,
    raw_gradient: tl.tensor,
    affine_gradient: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    affine_stride: tl.tensor,
    input_length: tl.tensor,
    length: tl.tensor,
    steps_per_program: tl.tensor,
    channel_count: tl.tensor,
    kernel_size: tl.constexpr,
    stride: tl.constexpr,
) -> None:
    row_count = _NORM_ROWS + kernel_size
    # The moments add `step_weight * (intercept + slope * raw)` to the gradient of `raw`.
    intercept, slope, direct_bias_gradient = 0.0, 0.0, 0.0
    if gamma is not None:
        mean = tl.load(statistics + 2 * tl.program_id(2))
        inverse_deviation = tl.load(statistics + 2 * tl.program_id(2) + 1)
        affine_gradient += tl.program_id(2) * affine_stride
        scale_total, shift_total = 0.0, 0.0
        for block in range(0, channel_count, _REDUCTION_BLOCK):
            channels = block + tl.arange(0, _REDUCTION_BLOCK)
            terms = _load_affine_gradient(
                affine_gradient, bias, gamma, mean, channels, channel_count
            )
            scale_total += tl.sum(terms[0] * terms[2])
            shift_total += tl.sum(terms[0] * terms[3])
        gain, offset, scale_gradient, shift_gradient = _load_affine_gradient(
            affine_gradient, bias, gamma, mean, get_channels()[None, :], channel_count
        )
        factor = -inverse_deviation / (length.to(tl.float32) * channel_count)
        slope = factor * inverse_deviation * inverse_deviation * scale_total
        intercept = factor * shift_total + slope * offset
        is_first = (tl.program_id(1) == 0).to(tl.float32)  # terms that no sum over time contains
        gamma_gradient = is_first * scale_gradient * inverse_deviation
        store_partial_sum(sums, gamma_gradient, 0, row_count, channel_count)
        store_partial_sum(sums, is_first * shift_gradient, 1, row_count, channel_count)
        direct_bias_gradient = is_first * shift_gradient * gain * inverse_deviation

    bias_gradient, tap_gradients = create_accumulator(), ()
    if weight is not None:
        taps = _load_taps(weight, channel_count, kernel_size)
        for _ in tl.static_range(kernel_size):
            tap_gradients += (create_accumulator(),)
    first, end = get_step_range(input_length, steps_per_program)
    for start in range(first, end, TILE_STEPS):
        steps = start + tl.arange(0, TILE_STEPS)
        valid = steps < input_length
        inputs = load_tile(sequence, steps, valid, input_length, channel_count)
        if weight is None:
            through_moments = (intercept + slope * inputs) * _load_step_weights(
                step_weights, steps, valid
            )
            bias_gradient += through_moments
            total = load_tile(raw_gradient, steps, valid, length, channel_count) + through_moments
        else:
            total, updated = create_accumulator(), ()
            for index in tl.static_range(kernel_size):
                positions = steps + (kernel_size // 2 - index)
                targets = positions // stride
                inside = (positions >= 0) & (positions % stride == 0) & (targets < length)
                term = load_tile(raw_gradient, targets, inside, length, channel_count)
                if gamma is not None:
                    outputs = load_tile(raw, targets, inside, length, channel_count)
                    weights = _load_step_weights(step_weights, targets, inside)
                    through_moments = (intercept + slope * outputs) * weights
                    term += through_moments
                    if index == kernel_size // 2:  # the centre tap meets each output step once
                        bias_gradient += through_moments
                total += term * taps[index]
                updated += (tap_gradients[index] + term * inputs,)
            tap_gradients = updated
        store_tile(gradient, total, steps, valid, input_length, channel_count)
    if bias is not None:
        bias_total = tl.sum(bias_gradient, 0, keep_dims=True) + direct_bias_gradient
        store_partial_sum(sums, bias_total, 2, row_count, channel_count)
    for index in tl.static_range(kernel_size):
        store_partial_sum(sums, tap_gradients[index], _NORM_ROWS + index, row_count, channel_count)
