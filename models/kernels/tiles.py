# pyright: reportArgumentType=false, reportAttributeAccessIssue=false
"""Tiling of contiguous (batch, time, channel) tensors.

A program covers `TILE_CHANNELS` channels and a run of steps of one clip, `TILE_STEPS` at a time.
Sums over time are written once for each program and added afterwards, without atomics, so that
results do not depend on the order in which programs run.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

TILE_STEPS = tl.constexpr(16)
TILE_CHANNELS = tl.constexpr(64)

_MAX_TIME_BLOCKS = 64  # bounds the size of the partial sums


class Tiling(NamedTuple):
    channel_blocks: int
    time_blocks: int
    batch_size: int
    steps_per_program: int

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.channel_blocks, self.time_blocks, self.batch_size


def plan_tiling(sequence: Tensor, min_tiles_per_program: int = 2) -> Tiling:
    """Divide `sequence`, (batch, time, channel), among programs."""
    batch_size, length, channel_count = sequence.shape
    tile_count = max(min_tiles_per_program, -(-length // (_MAX_TIME_BLOCKS * TILE_STEPS.value)))
    steps = tile_count * TILE_STEPS.value
    return Tiling(-(-channel_count // TILE_CHANNELS.value), -(-length // steps), batch_size, steps)


@triton.jit
def get_channels() -> Any:
    return tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)


@triton.jit
def get_step_range(length: tl.tensor, steps_per_program: tl.tensor) -> Any:
    start = tl.program_id(1) * steps_per_program
    return start, tl.minimum(start + steps_per_program, length)


@triton.jit
def create_accumulator() -> Any:
    return tl.zeros((TILE_STEPS, TILE_CHANNELS), tl.float32)


@triton.jit
def _locate_tile(
    sequence: tl.tensor,
    steps: tl.tensor,
    valid: tl.tensor,
    length: tl.tensor,
    channel_count: tl.tensor,
) -> Any:
    channels = get_channels()
    clip = sequence + tl.program_id(2).to(tl.int64) * length * channel_count
    pointers = clip + (steps[:, None] * channel_count + channels[None, :])
    return pointers, valid[:, None] & (channels < channel_count)[None, :]


@triton.jit
def load_tile(
    sequence: tl.tensor,
    steps: tl.tensor,
    valid: tl.tensor,
    length: tl.tensor,
    channel_count: tl.tensor,
) -> Any:
    """Load `steps` of the program's clip and channels in fp32, with zeros where not `valid`."""
    pointers, mask = _locate_tile(sequence, steps, valid, length, channel_count)
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    sequence: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    valid: tl.tensor,
    length: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    pointers, mask = _locate_tile(sequence, steps, valid, length, channel_count)
    tl.store(pointers, values.to(sequence.dtype.element_ty), mask)


@triton.jit
def load_vector(vector: tl.tensor, channel_count: tl.tensor, stride: tl.tensor = 1) -> Any:
    """Load the program's channels of a per-channel vector, as (1, channel) in fp32."""
    channels = get_channels()[None, :]
    return tl.load(vector + channels * stride, channels < channel_count, other=0.0).to(tl.float32)


@triton.jit
def load_affine(affine: tl.tensor, channel_count: tl.tensor) -> Any:
    """Load the scale and the shift of the program's clip from `affine`, (batch, 2, channel)."""
    scale = affine + tl.program_id(2) * 2 * channel_count
    return load_vector(scale, channel_count), load_vector(scale + channel_count, channel_count)


@triton.jit
def store_partial_sum(
    sums: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    """Sum `values` over time into `row` of `sums`, (batch, time block, row, channel)."""
    channels = get_channels()
    block = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    offsets = (block * row_count + row) * channel_count + channels
    tl.store(sums + offsets, tl.sum(values, 0), channels < channel_count)
