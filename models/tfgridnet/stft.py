"""Spectra as real tensors, (..., frame, bin, 2), always computed in fp32."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_STD = 1e-8
_POWER_FLOOR = 1e-8


def compute_std(mixture: Tensor) -> Tensor:
    """Return the standard deviation of `mixture`, above a floor: (batch, time) -> (batch, 1, 1)."""
    return mixture.float().std(dim=-1).clamp(min=_MIN_STD)[:, None, None]


def compute_stft(signal: Tensor, fft_size: int, hop: int, padding: str = "constant") -> Tensor:
    """Map (..., time) to (..., frame, bin, 2) with a Hann window, centered on each hop."""
    # Padding to a whole hop keeps the last samples from being covered by one window's tail only.
    margins = fft_size // 2, fft_size // 2 + -signal.shape[-1] % hop
    padded = F.pad(signal.float(), margins, padding)
    window = torch.hann_window(fft_size, device=signal.device)
    return torch.view_as_real(torch.fft.rfft(padded.unfold(-1, fft_size, hop) * window))


def compute_istft(spectrum: Tensor, hop: int, length: int) -> Tensor:
    """Invert `compute_stft`: (..., frame, bin, 2) -> (..., length).

    `torch.istft` reads values to check its window, which stalls a GPU and fails on the meta device.
    """
    frames = torch.fft.irfft(torch.view_as_complex(spectrum.float().contiguous()))
    count, fft_size = frames.shape[-2:]
    window = torch.hann_window(fft_size, device=spectrum.device)

    def overlap_add(windows: Tensor) -> Tensor:
        columns = windows.reshape(-1, count, fft_size).mT
        folded = F.fold(columns, (1, (count - 1) * hop + fft_size), (1, fft_size), stride=(1, hop))
        return folded[:, 0, 0, fft_size // 2 : fft_size // 2 + length]

    signal = overlap_add(frames * window) / overlap_add(window.square().expand(count, -1))
    return signal.reshape(*spectrum.shape[:-3], length)


def compute_energy(spectrum: Tensor) -> Tensor:
    """Return |Z|² plus a floor that keeps the gradient of its roots finite: (..., 2) -> (...)."""
    real, imaginary = spectrum.unbind(-1)
    return real.square() + imaginary.square() + _POWER_FLOOR


def compress_spectrum(spectrum: Tensor, power: float) -> Tensor:
    """Return |Z|^power with the phase of Z: (..., 2) -> (..., 2)."""
    return spectrum * compute_energy(spectrum).pow((power - 1) / 2).unsqueeze(-1)


def to_log_magnitude(spectrum: Tensor) -> Tensor:
    """Return log(1 + |Z|): (..., 2) -> (..., 1)."""
    return compute_energy(spectrum).sqrt().log1p().unsqueeze(-1)
