"""Losses on spectra. Each gives one value per signal."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from ...models.settings import Settings
from ...models.tfgridnet.stft import compress_spectrum, compute_energy, compute_std, compute_stft
from .snr import compute_si_sdr

_BINS = (-2, -1)


class ReconstructionSettings(Settings):
    si_sdr: float = Field(default=1.0, ge=0)
    # SI-SDR ignores gain. Only this term constrains the scale, which fusion relies on.
    spectrum: float = Field(default=1.0, gt=0)
    max_db: float = Field(default=30.0, gt=0)
    power: float = Field(default=0.5, gt=0, le=1)
    fft_size: int = Field(default=512, ge=16, multiple_of=2)
    normalise: bool = True  # so that a loud mixture weighs no more than a quiet one


def compute_loss_scale(mixture: Tensor, settings: ReconstructionSettings) -> Tensor | float:
    """Return the divisor of estimates and targets, (..., batch, speaker, time), before any loss."""
    return compute_std(mixture) if settings.normalise else 1.0


def compute_loss_spectrum(signal: Tensor, settings: ReconstructionSettings) -> Tensor:
    """Return the STFT of `signal`: (..., time) -> (..., frame, bin, 2)."""
    return compute_stft(signal, settings.fft_size, settings.fft_size // 2)


def compute_compressed_distance(estimate: Tensor, target: Tensor, power: float) -> Tensor:
    """Return the mean squared error of compressed bins: (..., frame, bin, 2) -> (...)."""
    error = compress_spectrum(estimate, power) - compress_spectrum(target, power)
    return 2 * error.square().flatten(-3).mean(-1)


def compute_multi_resolution_distance(
    estimate: Tensor, reference: Tensor, fft_sizes: Sequence[int] = (256, 512, 1024)
) -> Tensor:
    """Return the multi-resolution STFT loss of Yamamoto et al. (2020): (..., time) -> (...).

    It is the spectral convergence plus the mean absolute error of log magnitudes, averaged over
    `fft_sizes`. Each has a Hann window of its size, and a hop of a quarter.
    """
    distances = []
    for size in fft_sizes:
        spectra = compute_stft(torch.stack([estimate, reference]), size, size // 4)
        actual, expected = compute_energy(spectra).sqrt()
        convergence = (actual - expected).norm(dim=_BINS) / expected.norm(dim=_BINS)
        distances.append(convergence + (actual.log() - expected.log()).abs().mean(_BINS))
    return torch.stack(distances).mean(0)


def compute_over_suppression(
    estimate: Tensor, target: Tensor, power: float, active_db: float
) -> Tensor:
    """Return the mean squared deficit of compressed magnitude: (..., frame, bin, 2) -> (...).

    Only bins where `target` is within `active_db` of its peak count.
    """
    target_energy = compute_energy(target)
    active = target_energy >= target_energy.amax(_BINS, keepdim=True) * 10 ** (-active_db / 10)
    shortfall = (target_energy.pow(power / 2) - compute_energy(estimate).pow(power / 2)).relu()
    return (shortfall.square() * active).sum(_BINS) / active.sum(_BINS)


def compute_reconstruction_loss(
    estimate: Tensor, target: Tensor, settings: ReconstructionSettings
) -> Tensor:
    """Return the negative SI-SDR plus the compressed-spectrum distance: (..., time) -> (...)."""
    distance = compute_compressed_distance(
        compute_loss_spectrum(estimate, settings),
        compute_loss_spectrum(target, settings),
        settings.power,
    )
    loss = settings.spectrum * distance
    if settings.si_sdr:
        loss = loss - settings.si_sdr * compute_si_sdr(estimate, target, max_db=settings.max_db)
    return loss
