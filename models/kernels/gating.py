# pyright: reportArgumentType=false, reportCallIssue=false
# pyright: reportGeneralTypeIssues=false
"""The gate of GAANet's selection layer, fused with its three norms and its upsampling."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .normalization import Normalized
from .resampling import BandMatrix, load_ranges
from .tiles import (
    TILE_STEPS,
    create_accumulator,
    get_step_range,
    load_affine,
    load_tile,
    load_vector,
    plan_tiling,
    store_partial_sum,
    store_tile,
)

_GRADIENT_ROWS = tl.constexpr(7)  # three affines of two rows each, then the gain


def apply_gate(
    value: Normalized,
    gate: Normalized,
    shift: Normalized,
    upsample: BandMatrix,
    gain: Tensor | None = None,
) -> Tensor:
    """Compute `(value * upsample(sigmoid(gate)) + upsample(shift)) * gain`.

    Args:
        value: (batch, time, channel).
        gate: (batch, guide time, channel).
        shift: The same shape as `gate`.
        upsample: From the guide's length to that of `value`, with one input step for each output.
        gain: (batch, 1, channel).
    """
    return _Gate.apply(upsample, None if gain is None else gain.contiguous(), *value, *gate, *shift)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, upsample: BandMatrix, gain: Tensor | None, *inputs: Tensor) -> Tensor:
        value, _, gate, *_ = inputs
        tiling, output = plan_tiling(value), torch.empty_like(value)
        sizes = value.shape[1], gate.shape[1], tiling.steps_per_program, value.shape[2]
        _gate_kernel[tiling.grid](*inputs, gain, upsample.ranges, output, *sizes)
        ctx.save_for_backward(*inputs, gain, upsample.transposed_ranges)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = value, affine, gate, _, shift, _, gain, _ = ctx.saved_tensors
        tiling = plan_tiling(gate, min_tiles_per_program=1)
        raw_gradients = [torch.empty_like(raw) for raw in (value, gate, shift)]
        sums = affine.new_empty(len(gate), tiling.time_blocks, _GRADIENT_ROWS.value, gate.shape[2])
        sizes = value.shape[1], gate.shape[1], tiling.steps_per_program, value.shape[2]
        _gate_backward_kernel[tiling.grid](
            *saved, gradients[0].contiguous(), *raw_gradients, sums, *sizes
        )
        *affine_gradients, gain_gradient = sums.sum(1).split(2, dim=1)
        pairs = zip(raw_gradients, affine_gradients, strict=True)
        return None, None if gain is None else gain_gradient, *(g for pair in pairs for g in pair)


@triton.jit
def _load_gain(gain: tl.tensor, channel_count: tl.tensor) -> Any:
    return load_vector(gain + tl.program_id(2) * channel_count, channel_count)


@triton.jit(do_not_specialize=["length", "guide_length"])
def _gate_kernel(
    value: tl.tensor,
    value_affine: tl.tensor,
    gate: tl.tensor,
    gate_affine: tl.tensor,
    shift: tl.tensor,
    shift_affine: tl.tensor,
    gain: tl.tensor,
    ranges: tl.tensor,
    output: tl.tensor,
    length: tl.tensor,
    guide_length: tl.tensor,
    steps_per_program: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    value_scale, value_offset = load_affine(value_affine, channel_count)
    gate_scale, gate_offset = load_affine(gate_affine, channel_count)
    shift_scale, shift_offset = load_affine(shift_affine, channel_count)
    factor = 1.0 if gain is None else _load_gain(gain, channel_count)
    first, end = get_step_range(length, steps_per_program)
    for start in range(first, end, TILE_STEPS):
        steps = start + tl.arange(0, TILE_STEPS)
        valid = steps < length
        values = load_tile(value, steps, valid, length, channel_count)
        sources, _ = load_ranges(ranges, steps, valid)
        gates = load_tile(gate, sources, valid, guide_length, channel_count)
        shifts = load_tile(shift, sources, valid, guide_length, channel_count)
        gated = (values * value_scale + value_offset) * tl.sigmoid(gates * gate_scale + gate_offset)
        result = (gated + shifts * shift_scale + shift_offset) * factor
        store_tile(output, result, steps, valid, length, channel_count)


@triton.jit(do_not_specialize=["length", "guide_length"])
def _gate_backward_kernel(
    value: tl.tensor,
    value_affine: tl.tensor,
    gate: tl.tensor,
    gate_affine: tl.tensor,
    shift: tl.tensor,
    shift_affine: tl.tensor,
    gain: tl.tensor,
    transposed_ranges: tl.tensor,
    output_gradient: tl.tensor,
    value_gradient: tl.tensor,
    gate_gradient: tl.tensor,
    shift_gradient: tl.tensor,
    sums: tl.tensor,
    length: tl.tensor,
    guide_length: tl.tensor,
    steps_per_program: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    """A program covers steps of the guide, and visits the output steps that copy each."""
    value_scale, value_offset = load_affine(value_affine, channel_count)
    gate_scale, gate_offset = load_affine(gate_affine, channel_count)
    shift_scale, shift_offset = load_affine(shift_affine, channel_count)
    factor = 1.0 if gain is None else _load_gain(gain, channel_count)
    totals = ()
    for _ in tl.static_range(_GRADIENT_ROWS):
        totals += (create_accumulator(),)
    first, end = get_step_range(guide_length, steps_per_program)
    for start in range(first, end, TILE_STEPS):
        steps = start + tl.arange(0, TILE_STEPS)
        valid = steps < guide_length
        starts, ends = load_ranges(transposed_ranges, steps, valid)
        gates = load_tile(gate, steps, valid, guide_length, channel_count)
        shifts = load_tile(shift, steps, valid, guide_length, channel_count)
        opening = tl.sigmoid(gates * gate_scale + gate_offset)
        value_factor = opening * factor * value_scale
        gradient_sum, product_sum = create_accumulator(), create_accumulator()
        for offset in range(tl.max(ends - starts)):
            copies = starts + offset
            inside = copies < ends
            gradient = load_tile(output_gradient, copies, inside, length, channel_count)
            gradient_sum += gradient
            product_sum += gradient * load_tile(value, copies, inside, length, channel_count)
            gradient *= value_factor
            store_tile(value_gradient, gradient, copies, inside, length, channel_count)
        gated_sum = (product_sum * value_scale + gradient_sum * value_offset) * opening
        of_gate, of_shift = gated_sum * (1 - opening) * factor, gradient_sum * factor
        store_tile(gate_gradient, of_gate * gate_scale, steps, valid, guide_length, channel_count)
        store_tile(
            shift_gradient, of_shift * shift_scale, steps, valid, guide_length, channel_count
        )
        totals = (
            totals[0] + product_sum * opening * factor,
            totals[1] + of_shift * opening,
            totals[2] + of_gate * gates,
            totals[3] + of_gate,
            totals[4] + of_shift * shifts,
            totals[5] + of_shift,
            totals[6] + gated_sum + gradient_sum * (shifts * shift_scale + shift_offset),
        )
    for row in tl.static_range(_GRADIENT_ROWS):
        store_partial_sum(sums, totals[row], row, _GRADIENT_ROWS, channel_count)
