# pyright: reportArgumentType=false
"""A scale and a shift for each clip and channel of (batch, time, channel), and a PReLU, fused."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import (
    TILE_STEPS,
    create_accumulator,
    get_step_range,
    load_affine,
    load_tile,
    plan_tiling,
    store_partial_sum,
    store_tile,
)

_GRADIENT_ROWS = tl.constexpr(3)  # scale, shift, slope


def apply_affine(raw: Tensor, affine: Tensor, slope: Tensor | None = None) -> Tensor:
    """Compute `raw * affine[:, :1] + affine[:, 1:]`, then a PReLU if `slope`, (1,), is given."""
    return _Affine.apply(raw.contiguous(), affine.contiguous(), slope)


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Tensor, affine: Tensor, slope: Tensor | None) -> Tensor:
        tiling, output = plan_tiling(raw), torch.empty_like(raw)
        sizes = raw.shape[1], tiling.steps_per_program, raw.shape[2]
        _affine_kernel[tiling.grid](raw, affine, slope, output, *sizes)
        ctx.save_for_backward(raw, affine, slope)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        raw, affine, slope = ctx.saved_tensors
        tiling, raw_gradient = plan_tiling(raw), torch.empty_like(raw)
        sums = affine.new_empty(len(raw), tiling.time_blocks, _GRADIENT_ROWS.value, raw.shape[2])
        sizes = raw.shape[1], tiling.steps_per_program, raw.shape[2]
        _affine_backward_kernel[tiling.grid](
            raw, affine, slope, gradients[0].contiguous(), raw_gradient, sums, *sizes
        )
        rows = sums.sum(1)
        return raw_gradient, rows[:, :2], None if slope is None else rows[:, 2].sum().view(1)


@triton.jit(do_not_specialize=["length"])
def _affine_kernel(
    raw: tl.tensor,
    affine: tl.tensor,
    slope: tl.tensor,
    output: tl.tensor,
    length: tl.tensor,
    steps_per_program: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    scale, shift = load_affine(affine, channel_count)
    negative_slope = 1.0 if slope is None else tl.load(slope)
    first, end = get_step_range(length, steps_per_program)
    for start in range(first, end, TILE_STEPS):
        steps = start + tl.arange(0, TILE_STEPS)
        values = load_tile(raw, steps, steps < length, length, channel_count) * scale + shift
        if slope is not None:
            values = tl.where(values > 0, values, values * negative_slope)
        store_tile(output, values, steps, steps < length, length, channel_count)


@triton.jit(do_not_specialize=["length"])
def _affine_backward_kernel(
    raw: tl.tensor,
    affine: tl.tensor,
    slope: tl.tensor,
    output_gradient: tl.tensor,
    raw_gradient: tl.tensor,
    sums: tl.tensor,
    length: tl.tensor,
    steps_per_program: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    scale, shift = load_affine(affine, channel_count)
    negative_slope = 1.0 if slope is None else tl.load(slope)
    scale_gradient, shift_gradient = create_accumulator(), create_accumulator()
    slope_gradient = create_accumulator()
    first, end = get_step_range(length, steps_per_program)
    for start in range(first, end, TILE_STEPS):
        steps = start + tl.arange(0, TILE_STEPS)
        inputs = load_tile(raw, steps, steps < length, length, channel_count)
        gradient = load_tile(output_gradient, steps, steps < length, length, channel_count)
        if slope is not None:
            values = inputs * scale + shift
            slope_gradient += gradient * tl.minimum(values, 0.0)
            gradient = tl.where(values > 0, gradient, gradient * negative_slope)
        scale_gradient += gradient * inputs
        shift_gradient += gradient
        store_tile(raw_gradient, gradient * scale, steps, steps < length, length, channel_count)
    store_partial_sum(sums, scale_gradient, 0, _GRADIENT_ROWS, channel_count)
    store_partial_sum(sums, shift_gradient, 1, _GRADIENT_ROWS, channel_count)
    if slope is not None:
        store_partial_sum(sums, slope_gradient, 2, _GRADIENT_ROWS, channel_count)
