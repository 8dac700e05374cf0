"""Encodes a waveform into the coefficients that GAANet masks, and decodes them."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .ops.convolution import apply_dense_conv


class Filterbank(nn.Module, ABC):
    """Transforms windows with a hop of a quarter window into `window / 2 + 1` coefficients each."""

    lead: int  # zeros before the first sample

    def __init__(self, window: int) -> None:
        super().__init__()
        self.window, self.hop, self.bases = window, window // 4, window // 2 + 1

    @abstractmethod
    def encode(self, waveform: Tensor) -> Tensor:
        """Map (batch, time) to (batch, step, basis)."""

    @abstractmethod
    def decode(self, coefficients: Tensor, samples: int) -> Tensor:
        """Map (batch, step, basis) to (batch, `samples`), in fp32."""

    def to_features(self, coefficients: Tensor) -> Tensor:
        """Return the network's input for `coefficients`."""
        return coefficients

    def _split_windows(self, waveform: Tensor, tail: int) -> Tensor:
        return F.pad(waveform, (self.lead, tail)).unfold(1, self.window, self.hop)

    def _apply_overlap_add(self, windows: Tensor, samples: int) -> Tensor:
        quarters = windows.float().split(self.hop, dim=2)
        delayed = [F.pad(part, (0, 0, delay, 3 - delay)) for delay, part in enumerate(quarters)]
        return sum(delayed[1:], delayed[0]).flatten(1).narrow(1, self.lead, samples)


class LearnedFilterbank(Filterbank):
    def __init__(self, window: int) -> None:
        super().__init__(window)
        self.lead = window - self.hop + window // 2
        self.analysis = nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.bases, 1, window)))
        self.synthesis = nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.bases, 1, window)))

    def encode(self, waveform: Tensor) -> Tensor:
        padding = self.window - (self.hop + waveform.shape[1]) % self.window
        return apply_dense_conv(
            self._split_windows(waveform, padding + self.lead), self.analysis.mT
        )

    def decode(self, coefficients: Tensor, samples: int) -> Tensor:
        return self._apply_overlap_add(
            apply_dense_conv(coefficients, self.synthesis.permute(2, 0, 1)), samples
        )


class FourierFilterbank(Filterbank):
    """An STFT, for trainings too short to learn filters. The network reads its magnitudes.

    Its steps span exactly the clip. The video is upsampled to them, so with windows as long as a
    video frame, more padding would misalign the two by an amount that depends on the clip length.
    """

    COMPRESSION = 0.3

    def __init__(self, window: int) -> None:
        super().__init__(window)
        self.lead = (window - self.hop) // 2

    def encode(self, waveform: Tensor) -> Tensor:
        tail = self.window - self.hop - self.lead + -waveform.shape[1] % self.hop
        window_function = torch.hann_window(self.window, device=waveform.device)
        return torch.fft.rfft(self._split_windows(waveform, tail) * window_function)

    def decode(self, coefficients: Tensor, samples: int) -> Tensor:
        window_function = torch.hann_window(self.window, device=coefficients.device)
        coverage = self._apply_overlap_add(
            window_function.square().expand(1, coefficients.shape[1], -1), samples
        )
        return (
            self._apply_overlap_add(torch.fft.irfft(coefficients) * window_function, samples)
            / coverage
        )

    def to_features(self, coefficients: Tensor) -> Tensor:
        return coefficients.abs() ** self.COMPRESSION


FILTERBANKS = {"learned": LearnedFilterbank, "stft": FourierFilterbank}
