"""The multi-scale halves of an iteration. Sequences are (batch, time, channel)."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from ..compilation import Fusible
from .layers import Conv, ConvNorm, PReLU
from .ops.lazy_affine import LazyAffine, make_lazy_affine
from .ops.reductions import broadcast_over_time, materialize_tensor
from .ops.resampling import (
    LazyUpsample,
    UpsamplePlan,
    get_copy_weights,
    get_pool_matrix,
    get_upsample_matrix,
    pool_average,
    resample_nearest,
)
from .settings import GAANetSettings


class ActivatedStep(nn.Sequential):
    """A pyramid step by the paper's equations, with the interface of a `ConvNorm`."""

    def __init__(self, step: ConvNorm) -> None:
        super().__init__(step, PReLU())

    def forward(self, input: Tensor) -> Tensor:
        step, activation = self
        return step(input, activation)

    @property
    def conv(self) -> nn.Module:
        return self[0].get_submodule("conv")

    def finish_lazily(self, unbiased: Tensor) -> LazyAffine:
        step, activation = self
        return make_lazy_affine(
            materialize_tensor(
                activation(cast(ConvNorm, step).finish_lazily(unbiased).compute_values())
            )
        )


class Pyramid(Fusible):
    """The bottom-up pass.

    It returns the levels, finest first, and their sum at the coarsest rate.
    """

    def __init__(
        self,
        settings: GAANetSettings,
        inputs: int,
        channels: int,
        *,
        kernel: int,
        stride: int,
        activation: Callable[[], nn.Module],
    ) -> None:
        super().__init__()
        self.project = ConvNorm(inputs, channels, bias=True)
        self.activation = activation()
        self.steps = nn.ModuleList()
        for level in range(settings.levels):
            step = ConvNorm(channels, kernel=kernel, stride=stride if level else 1, bias=True)
            self.steps.append(ActivatedStep(step) if settings.variant == "paper" else step)

    def forward(self, sequence: Tensor) -> tuple[list[Tensor], Tensor]:
        sequence = self.project(sequence, self.activation)
        levels = []
        for step in self.steps:
            sequence = step(sequence)
            levels.append(sequence)
        pooled = (self._pool_level(level, sequence.shape[1]) for level in levels[:-1])
        return levels, sum(pooled, sequence)

    def _pool_level(self, level: Tensor, length: int) -> Tensor:
        if not self.fused or level.shape[1] == length:
            return pool_average(level, length)
        from ..kernels.resampling import resample_sequence

        return resample_sequence(level, get_pool_matrix(level.shape[1], length, level.device))


class SelectionGate(Fusible):
    """Gates and shifts a sequence by a guide of any length."""

    def __init__(self, channels: int, kernel: int = 1) -> None:
        super().__init__()
        self.value = ConvNorm(channels, kernel=kernel)
        self.gate = ConvNorm(channels, kernel=kernel)
        self.shift = ConvNorm(channels, kernel=kernel)

    def forward(self, sequence: Tensor, guide: Tensor) -> Tensor:
        if self.fused:
            return self.run_fused(sequence, guide)
        length = sequence.shape[1]
        gate, shift = self.gate(guide).sigmoid(), self.shift(guide)
        return torch.addcmul(
            resample_nearest(shift, length), self.value(sequence), resample_nearest(gate, length)
        )

    def run_fused(
        self,
        sequence: Tensor,
        guide: Tensor,
        gain: Tensor | None = None,
        upsample_first: bool = False,
    ) -> Tensor:
        """Compute `forward` with Triton, or `apply_pointwise` if `upsample_first` is set."""
        from ..kernels.gating import apply_gate

        lengths = guide.shape[1], sequence.shape[1], guide.device
        weights = get_copy_weights(*lengths) if upsample_first else None
        gate, shift = self.gate.run_fused(guide, weights), self.shift.run_fused(guide, weights)
        value = self.value.run_fused(sequence)
        return apply_gate(value, gate, shift, get_upsample_matrix(*lengths), gain)

    def apply_lazy_norm(self, sequence: Tensor, guide: LazyUpsample) -> Tensor:
        """Compute `forward`, with the sequence's norm applied at the guide's rate."""
        value = self.value.finish_lazily(self.value.conv(sequence))
        return _apply_gate(value, self.gate(guide.short), self.shift(guide.short), guide.plan)

    def apply_pointwise(
        self, level: LazyAffine, guide: LazyUpsample, gain: Tensor | None
    ) -> Tensor:
        """Compute `self(level, upsampled guide) * gain` in one pass, for a kernel of 1.

        Upsampling the guide only changes the weight of each of its steps in its norms.
        """
        value, weighted_guide = (
            self.value.apply_lazily(level),
            make_lazy_affine(guide.short, guide.plan.compute_weights()),
        )
        gate, shift = (
            self.gate.apply_lazily(weighted_guide),
            self.shift.apply_lazily(weighted_guide),
        )
        if gain is not None:
            value, shift = value.scale_by(gain), shift.scale_by(gain)
        return _apply_gate(value, gate.compute_values(), shift.compute_values(), guide.plan)


def _apply_gate(value: LazyAffine, gate: Tensor, shift: Tensor, plan: UpsamplePlan) -> Tensor:
    """Compute `value * σ(gate) + shift`, where `gate` and `shift` are upsampled by `plan`."""
    gate = gate.float().sigmoid()
    scale, shift = (
        gate * broadcast_over_time(value.scale, gate),
        shift + gate * broadcast_over_time(value.compute_shift(), gate),
    )
    return torch.addcmul(plan.apply_to(shift), value.raw, plan.apply_to(scale)).to(value.raw.dtype)


class Merge(nn.Module):
    """The top-down pass, which merges all levels into the finest one."""

    def __init__(self, levels: int, channels: int, outputs: int) -> None:
        super().__init__()
        self.steps = nn.ModuleList(SelectionGate(channels, kernel=5) for _ in range(levels - 1))
        self.project = Conv(channels, outputs)

    def forward(self, levels: list[Tensor]) -> Tensor:
        merged = levels[-1]
        for step, level in zip(reversed(self.steps), reversed(levels[:-1]), strict=True):
            merged = step(level, merged)
        return self.project(merged)
