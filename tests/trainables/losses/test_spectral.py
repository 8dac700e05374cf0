import numpy as np
import pytest
import torch
from scipy.signal import ShortTimeFFT, get_window

from avsweep.trainables.losses.spectral import (
    ReconstructionSettings,
    compute_compressed_distance,
    compute_loss_spectrum,
    compute_over_suppression,
    compute_reconstruction_loss,
)


def make_frame(*bins):
    return torch.view_as_real(torch.tensor([[bins]], dtype=torch.complex64))


def test_compressed_distance_matches_manual_calculation():
    # Compressed, the bins are (2, 3j) and (-1, 2j): squared distances of 9 and 1.
    assert compute_compressed_distance(
        make_frame(4, 9j), make_frame(-1, 4j), 0.5
    ).item() == pytest.approx(5)


def test_over_suppression_matches_manual_calculation():
    # Short by 10 - 7; too loud; short by 3 - 2 whatever the phase; 52 dB down, so not counted.
    estimate, target = make_frame(49, 25, -4j, 0), make_frame(100, 16, 9, 0.25)
    assert compute_over_suppression(estimate, target, 0.5, 40).item() == pytest.approx(
        (9 + 0 + 1) / 3
    )


def test_reconstruction_matches_scipy():
    target, noise = np.random.default_rng(0).normal(size=(2, 2048))
    noise -= target * (noise @ target) / (target @ target)
    estimate = 0.5 * (target + noise * np.linalg.norm(target) / np.linalg.norm(noise) / 10)
    spectra = ShortTimeFFT(get_window("hann", 512), 256, 1).stft(np.stack([estimate, target]))
    compressed = np.abs(spectra) ** 0.5 * np.exp(1j * np.angle(spectra))
    distance = np.mean(np.abs(compressed[0] - compressed[1]) ** 2)
    capped_si_sdr = -10 * np.log10(10**-2 + 10**-3)
    settings = ReconstructionSettings(si_sdr=0.5, spectrum=2)
    loss = compute_reconstruction_loss(torch.tensor(estimate), torch.tensor(target), settings)
    assert loss.item() == pytest.approx(2 * distance - 0.5 * capped_si_sdr, rel=1e-4)


@pytest.mark.parametrize("gains", [(0, 1), (1, 0), (0, 0)])
def test_silence_under_autocast_gives_finite_fp32(gains):
    estimate, target = (gain * torch.randn(2, 900, dtype=torch.bfloat16) for gain in gains)
    estimate.requires_grad_()
    settings = ReconstructionSettings(fft_size=400)
    with torch.autocast("cpu", torch.bfloat16):
        spectra = compute_loss_spectrum(estimate, settings), compute_loss_spectrum(target, settings)
        losses = [
            compute_reconstruction_loss(estimate, target, settings),
            compute_over_suppression(*spectra, 0.5, 40),
        ]
    for loss in losses:
        assert loss.dtype == torch.float32
        assert loss.isfinite().all()
        assert torch.autograd.grad(loss.sum(), estimate)[0].isfinite().all()
