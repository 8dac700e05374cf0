# pyright: reportArgumentType=false
"""Resampling of (batch, time, channel) by a banded matrix: pooling, upsampling, their gradients."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import (
    TILE_STEPS,
    create_accumulator,
    get_step_range,
    load_tile,
    plan_tiling,
    store_tile,
)


class BandMatrix(NamedTuple):
    """Output step t is `weights[t]` times the sum of the input steps in `ranges[t]`."""

    ranges: Tensor  # (output step, 2): the start and end of the input steps that each sums
    transposed_ranges: Tensor  # (input step, 2): the start and end of the output steps that sum it
    weights: Tensor | None = None  # (output step,), fp32; None is 1


def resample_sequence(sequence: Tensor, matrix: BandMatrix) -> Tensor:
    return _Resampling.apply(sequence, matrix)


class _Resampling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sequence: Tensor, matrix: BandMatrix) -> Tensor:
        ctx.matrix = matrix
        return _sum_ranges(sequence, matrix.ranges, None, matrix.weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        matrix = ctx.matrix
        return _sum_ranges(gradients[0], matrix.transposed_ranges, matrix.weights, None), None


def _sum_ranges(
    sequence: Tensor, ranges: Tensor, input_weights: Tensor | None, output_weights: Tensor | None
) -> Tensor:
    batch_size, input_length, channel_count = sequence.shape
    output = sequence.new_empty(batch_size, len(ranges), channel_count)
    tiling = plan_tiling(output, min_tiles_per_program=1)
    _sum_ranges_kernel[tiling.grid](
        *(sequence.contiguous(), ranges, input_weights, output_weights, output),
        *(input_length, len(ranges), tiling.steps_per_program, channel_count),
    )
    return output


@triton.jit
def load_ranges(ranges: tl.tensor, steps: tl.tensor, valid: tl.tensor) -> Any:
    """Load the start and the end of each step's range. It is empty where not `valid`."""
    starts = tl.load(ranges + 2 * steps, valid, other=0).to(tl.int32)
    return starts, tl.load(ranges + 2 * steps + 1, valid, other=0).to(tl.int32)


@triton.jit(do_not_specialize=["input_length", "length"])
def _sum_ranges_kernel(
    sequence: tl.tensor,
    ranges: tl.tensor,
    input_weights: tl.tensor,
    output_weights: tl.tensor,
    output: tl.tensor,
    input_length: tl.tensor,
    length: tl.tensor,
    steps_per_program: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    first, end = get_step_range(length, steps_per_program)
    for start in range(first, end, TILE_STEPS):
        steps = start + tl.arange(0, TILE_STEPS)
        valid = steps < length
        starts, ends = load_ranges(ranges, steps, valid)
        total = create_accumulator()
        for offset in range(tl.max(ends - starts)):
            sources = starts + offset
            values = load_tile(sequence, sources, sources < ends, input_length, channel_count)
            if input_weights is not None:
                values *= tl.load(input_weights + sources, sources < ends, other=0.0)[:, None]
            total += values
        if output_weights is not None:
            total *= tl.load(output_weights + steps, valid, other=0.0)[:, None]
        store_tile(output, total, steps, valid, length, channel_count)
