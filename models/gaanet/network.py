"""GAANet (Zhang, Xu, Tang, Liu and Guo). With `gga` and `amf` off it is IIANet's network."""

import torch
from torch import Tensor, nn

from ..compilation import Checkpointable, Compilable
from .filterbank import FILTERBANKS
from .fusion import Fusion
from .layers import Conv, GlobalNorm, PReLU
from .settings import GAANetSettings
from .streams import AudioStream, VideoStream


class GAANet(Checkpointable, Compilable):
    """Extracts the speaker whose lips it is given.

    Its norms and tokens span the clip, so padding a clip changes its output.
    """

    def __init__(self, settings: GAANetSettings, lip_features: int) -> None:
        super().__init__()
        self.settings = settings
        self.filterbank = FILTERBANKS[settings.filterbank](settings.window)
        bases, bottleneck = self.filterbank.bases, settings.bottleneck_channels
        self.audio_in = nn.Sequential(GlobalNorm(bases), Conv(bases, bottleneck))
        self.video_in = Conv(lip_features, settings.video_channels, kernel=3)
        self.audio = AudioStream(settings)
        self.video = VideoStream(settings)
        self.fusion = Fusion(settings)
        to_mask = Conv(bottleneck, bases)
        if settings.filterbank == "stft":
            # A mask near one returns the mixture, so training starts from 0 dB of improvement.
            to_mask.weight = nn.Parameter(0.1 * to_mask.weight)
            to_mask.bias = nn.Parameter(torch.ones(bases))
        self.mask = nn.Sequential(PReLU(), to_mask, nn.ReLU())

    def forward(self, mixture: Tensor, lips: Tensor) -> Tensor:
        """Map `mixture` (batch, time) and lip features (batch, frame, feature) to (batch, time)."""
        encoded = self.filterbank.encode(mixture)
        first_audio = self.audio_in(self.filterbank.to_features(encoded))
        audio, _ = self._run_with_video(first_audio, lips)
        for _ in range(self.settings.n2):
            audio = self.run_block(
                self.run_audio_iteration, self.audio.prepare_next_iteration(audio, first_audio)
            )
        return self.filterbank.decode(self.mask(audio) * encoded, mixture.shape[1])

    def embed(self, mixture: Tensor, lips: Tensor) -> Tensor | None:
        """Return the last audio-visual iteration's audio token, or None without `gga`."""
        if not self.settings.gga:
            return None
        features = self.filterbank.to_features(self.filterbank.encode(mixture))
        _, token = self._run_with_video(self.audio_in(features), lips)
        return None if token is None else token.squeeze(1)

    def get_activations_per_sample(self) -> float:
        settings = self.settings
        return (settings.n1 + settings.n2) * settings.audio_channels / self.filterbank.hop

    def set_compiled(self, compiled: bool) -> None:
        self.audio.compiled = compiled

    def is_compiled(self) -> bool:
        return self.audio.compiled

    def run_audio_visual_iteration(
        self, audio: Tensor, video: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Return the new audio features, the unmerged video levels, and the audio token."""
        audio_levels, audio_summary = self.audio.run_bottom_up(audio)
        video_levels, video_summary = self.video.pyramid(video)
        audio_guide, video_guide = self.fusion(audio_summary, video_summary)
        video_levels = self.video.run_top_down(video_levels, video_guide)
        update = self.audio.run_top_down(
            audio_levels, audio_guide, self.video.compute_cues(video_levels)
        )
        return audio + update, video_levels, audio_guide.token

    def run_audio_iteration(self, audio: Tensor) -> Tensor:
        levels, summary = self.audio.run_bottom_up(audio)
        return audio + self.audio.run_top_down(
            levels, self.fusion.compute_audio_guide(summary), cues=None
        )

    def _run_with_video(self, first_audio: Tensor, lips: Tensor) -> tuple[Tensor, Tensor | None]:
        video = first_video = self.video_in(lips)
        audio, video_levels, token = self.run_block(
            self.run_audio_visual_iteration, first_audio, video
        )
        for _ in range(self.settings.n1 - 1):
            audio = self.audio.prepare_next_iteration(audio, first_audio)
            video = self.video.reenter(video + self.video.merge(video_levels) + first_video)
            audio, video_levels, token = self.run_block(
                self.run_audio_visual_iteration, audio, video
            )
        return audio, token
