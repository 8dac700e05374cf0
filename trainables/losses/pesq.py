"""A differentiable PESQ loss."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...models.constants import SAMPLE_RATE

_MIN_SAMPLES = 21 * 256  # PESQ pools over 20 frames of 512 samples, 256 apart
_SILENT_PEAK = 1e-6
_IMPULSE_RESPONSE_SAMPLES = 2048  # by then, the responses of torch-pesq's filters are below 1e-20


class PesqLoss(nn.Module):
    """torch-pesq's estimate of the PESQ degradation: (..., time) -> (...).

    The package divides by each signal's level, so silence is a special case. A silent target has
    zero loss. A silent estimate has the loss of white noise, so that it is never an optimum.
    """

    def __init__(self) -> None:
        super().__init__()
        import torch_pesq.loss  # slow to import, and needed only when this loss has a weight

        torch_pesq.loss.lfilter = apply_iir_filter  # pyright: ignore[reportPrivateImportUsage]
        self.disturbance = torch_pesq.PesqLoss(1.0, sample_rate=SAMPLE_RATE)

    def forward(self, estimate: Tensor, target: Tensor) -> Tensor:
        estimates, targets = _to_padded_rows(estimate), _to_padded_rows(target)
        if estimates.requires_grad:
            # The root of a zero disturbance has no finite gradient.
            estimates.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
        is_silent_estimate, is_silent_target = _is_silent(estimates), _is_silent(targets)
        noise = _get_noise(targets.shape[-1], targets.device)
        with torch.autocast(targets.device.type, enabled=False):
            loss = self.disturbance(
                torch.where(is_silent_target, noise, targets),
                torch.where(is_silent_estimate, noise, estimates),
            )
        return loss.float().masked_fill(is_silent_target[:, 0], 0).view(target.shape[:-1])


def apply_iir_filter(signal: Tensor, denominator: Tensor, numerator: Tensor, clamp: bool) -> Tensor:
    """Compute torchaudio's `lfilter` of (..., time) by FFT, for a filter that decays quickly.

    On a GPU, `lfilter` runs one thread for each signal, through all of its samples.
    """
    length = signal.shape[-1]
    fft_size = 2 ** math.ceil(math.log2(length + _IMPULSE_RESPONSE_SAMPLES))
    zeros, poles = (torch.fft.rfft(c.double(), fft_size) for c in (numerator, denominator))
    spectrum = torch.fft.rfft(signal, fft_size) * (zeros / poles).to(torch.complex64)
    filtered = torch.fft.irfft(spectrum, fft_size)[..., :length]
    return filtered.clamp(-1, 1) if clamp else filtered


@functools.lru_cache(maxsize=8)  # a copy to a GPU synchronizes with it
def _get_noise(length: int, device: torch.device) -> Tensor:
    return torch.randn(length, generator=torch.Generator().manual_seed(0)).to(device)


def _to_padded_rows(signal: Tensor) -> Tensor:
    length = signal.shape[-1]
    return F.pad(signal.float().reshape(-1, length), (0, max(0, _MIN_SAMPLES - length)))


def _is_silent(rows: Tensor) -> Tensor:
    return rows.abs().amax(-1, keepdim=True) < _SILENT_PEAK
