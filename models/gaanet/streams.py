"""The audio and video streams of GAANet. Sequences are (batch, time, channel)."""

from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..compilation import Fusible, mark_compilable
from .fusion import Guide
from .layers import Conv, ConvNorm, PReLU
from .ops.lazy_affine import LazyAffine
from .ops.resampling import LazyUpsample, PoolPlan, get_upsample_matrix, plan_pool, upsample_lazily
from .pyramid import ActivatedStep, Merge, Pyramid, SelectionGate
from .settings import GAANetSettings


class AudioStream(Fusible):
    """The audio weights, which all iterations share.

    This is nearly all of the network's memory traffic. With Triton, the layers fuse their own
    passes. Otherwise norms are applied lazily, and each level runs the same compilable methods.
    """

    compiled = False

    def __init__(self, settings: GAANetSettings) -> None:
        super().__init__()
        outer, channels = settings.bottleneck_channels, settings.audio_channels
        if settings.n1 + settings.n2 > 1:
            self.reenter = nn.Sequential(Conv(outer), PReLU())
        self.pyramid = Pyramid(settings, outer, channels, kernel=5, stride=2, activation=PReLU)
        self.selects = nn.ModuleList(SelectionGate(channels) for _ in range(settings.levels))
        projects_token = settings.gga and settings.variant == "paper"
        self.token_gate = Conv(channels, channels) if projects_token else nn.Identity()
        self.merge = Merge(settings.levels, channels, outer)

    @mark_compilable
    def prepare_next_iteration(self, audio: Tensor, first_audio: Tensor) -> Tensor:
        """Return the input of the next iteration, from `audio` and the first iteration's input."""
        if self.fused:
            from ..kernels.affine import apply_affine

            conv, activation = cast(tuple[Conv, PReLU], self.reenter)
            affine = torch.stack([conv.weight.flatten(), cast(Tensor, conv.bias)])
            return apply_affine(
                audio + first_audio, affine.expand(len(audio), -1, -1), activation.weight
            )
        return self.reenter(audio + first_audio)

    def run_bottom_up(self, sequence: Tensor) -> tuple[list[Any], Tensor]:
        """Return the pyramid's levels, finest first, and their sum at the coarsest rate."""
        if self.fused:
            return self.pyramid(sequence)
        steps: list[Any] = list(self.pyramid.steps)
        coarsest = -(-sequence.shape[1] // 2 ** (len(steps) - 1))
        unbiased = self._project_input(
            self.pyramid.project.conv(sequence, with_bias=False), steps[0].conv
        )
        levels, pooled = [], []
        for step, next_step in pairwise(steps):
            pool = plan_pool(unbiased.shape[1], coarsest, sequence.device)
            level, coarse, unbiased = self._downsample_level(unbiased, step, pool, next_step.conv)
            levels.append(level)
            pooled.append(coarse)
        level, coarse = self._compute_top_level(unbiased, steps[-1])
        pooled.append(coarse)
        return [*levels, level], sum(pooled[1:], pooled[0])

    def run_top_down(self, levels: list[Any], guide: Guide, cues: list[Tensor] | None) -> Tensor:
        """Return the update of the audio features. `cues` has one sequence for each level."""
        gain = None if guide.token is None else 1 + self.token_gate(guide.token).float().sigmoid()
        if self.fused:
            return self._run_top_down_fused(levels, guide.sequence, gain, cues)
        merged = None
        for index, level in reversed(list(enumerate(levels))):
            length = level.raw.shape[1]
            cue = (
                None if cues is None else upsample_lazily(1 + cues[index].float().sigmoid(), length)
            )
            select = cast(SelectionGate, self.selects[index])
            guidance = select, level, upsample_lazily(guide.sequence, length), gain, cue
            if merged is None:
                merged = _apply_guidance(*guidance)
            else:
                coarser = upsample_lazily(merged, length, doubles=True)
                merged = self._upsample_level(self.merge.steps[index], coarser, *guidance)
        return self.merge.project(merged)

    def _run_top_down_fused(
        self, levels: list[Tensor], guide: Tensor, gain: Tensor | None, cues: list[Tensor] | None
    ) -> Tensor:
        from ..kernels.resampling import resample_sequence

        guided = []
        for index, level in enumerate(levels):
            select = cast(SelectionGate, self.selects[index])
            output = select.run_fused(level, guide, gain, upsample_first=True)
            if cues is not None:
                matrix = get_upsample_matrix(cues[index].shape[1], level.shape[1], level.device)
                output = output * resample_sequence(1 + cues[index].sigmoid(), matrix)
            guided.append(output)
        return self.merge(guided)

    # These two end with the next level's convolution. Otherwise the backward pass would need their
    # outputs, and recompute them.

    @mark_compilable
    def _project_input(self, unbiased: Tensor, next_conv: Conv) -> Tensor:
        sequence = self.pyramid.activation(
            self.pyramid.project.finish_lazily(unbiased).compute_values()
        )
        return next_conv(sequence, with_bias=False)

    @mark_compilable
    def _downsample_level(
        self, unbiased: Tensor, step: ConvNorm | ActivatedStep, pool: PoolPlan, next_conv: Conv
    ) -> tuple[LazyAffine, Tensor, Tensor]:
        level = step.finish_lazily(unbiased)
        next_input = next_conv(level.compute_values(), with_bias=False)
        return level, level.apply_to(pool.apply_to(level.raw)), next_input

    @mark_compilable
    def _compute_top_level(
        self, unbiased: Tensor, step: ConvNorm | ActivatedStep
    ) -> tuple[LazyAffine, Tensor]:
        level = step.finish_lazily(unbiased)
        return level, level.compute_values()

    @mark_compilable
    def _upsample_level(self, step: SelectionGate, coarser: LazyUpsample, *guidance: Any) -> Tensor:
        return step.apply_lazy_norm(_apply_guidance(*guidance), coarser)


def _apply_guidance(
    select: SelectionGate,
    level: LazyAffine,
    guide: LazyUpsample,
    gain: Tensor | None,
    cue: LazyUpsample | None,
) -> Tensor:
    guided = select.apply_pointwise(level, guide, gain)
    return guided if cue is None else (guided * cue.plan.apply_to(cue.short)).to(guided.dtype)


class VideoStream(nn.Module):
    """The video weights, which all iterations share."""

    def __init__(self, settings: GAANetSettings) -> None:
        super().__init__()
        channels, levels = settings.video_channels, settings.levels
        self.released = settings.variant == "released"
        kernel, stride = 3 if self.released else 5, 1 if settings.amf else 2
        self.pyramid = Pyramid(
            settings, channels, channels, kernel=kernel, stride=stride, activation=nn.GELU
        )
        self.selects = nn.ModuleList(SelectionGate(channels) for _ in range(levels))
        if settings.gga and not self.released:
            self.token_gate = Conv(channels, channels)
        self.to_cues = nn.ModuleList(
            ConvNorm(channels, settings.audio_channels, kernel=3) for _ in range(levels)
        )
        if settings.n1 > 1:  # only a later audio-visual iteration reads the merged video
            self.merge = Merge(levels, channels, channels)
            self.reenter = nn.Sequential(Conv(channels), nn.ReLU())

    def run_top_down(self, levels: list[Tensor], guide: Guide) -> list[Tensor]:
        pairs = list(zip(self.selects, levels, strict=True))
        if guide.token is None:
            return [select(level, guide.sequence) for select, level in pairs]
        if self.released:
            return [select(select(level, guide.sequence), guide.token) for select, level in pairs]
        gain = 1 + self.token_gate(guide.token).sigmoid()
        return [select(level, guide.sequence) * gain for select, level in pairs]

    def compute_cues(self, levels: list[Tensor]) -> list[Tensor]:
        return [to_cue(level) for to_cue, level in zip(self.to_cues, levels, strict=True)]
