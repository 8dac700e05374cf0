import math

import pytest
import soundfile
import torch
from scipy.signal import lfilter

from avsweep.trainables.losses.pesq import PesqLoss, apply_iir_filter


@pytest.fixture(scope="module")
def loss():
    return PesqLoss()


def make_voiced_signal(length=8000):
    time = torch.arange(length) / 16000
    harmonics = sum(torch.sin(2 * math.pi * 150 * k * time) / k for k in range(1, 20))
    return harmonics * torch.sin(2 * math.pi * 3 * time).relu()


def test_loss_agrees_with_the_standard(shared, loss):
    clean, noisy = (
        torch.from_numpy(soundfile.read(shared / "data/pesq" / name, dtype="float32")[0])
        for name in ("speech.wav", "speech_bab_0dB.wav")
    )
    # The published wide-band score of this pair, taken back through the mapping of P.862.2.
    raw = (3.8224 - math.log(4 / (1.0832337 - 0.999) - 1)) / 1.3669
    # torch-pesq approximates the standard: it has no time alignment and other filters.
    assert loss(noisy, clean).item() == pytest.approx(4.5 - raw, rel=0.05)
    assert loss(clean, noisy).item() != pytest.approx(4.5 - raw, rel=0.05)


@pytest.mark.parametrize("length", [640, 8000])
def test_silent_and_perfect_rows_are_finite_and_independent(loss, length):
    speech, silence = make_voiced_signal(length), torch.zeros(length)
    noisy = speech + 0.02 * torch.randn(length, generator=torch.Generator().manual_seed(1))
    estimate = torch.stack([noisy, speech, silence, speech, silence]).requires_grad_()
    target = torch.stack([speech, speech, speech, silence, silence])
    with torch.autocast("cpu", torch.bfloat16):
        values = loss(estimate, target)
    values.sum().backward()
    assert values.dtype == torch.float32
    assert values[0].item() == pytest.approx(loss(noisy, speech).item(), rel=1e-3)
    assert values[2] > values[0] > 0.01
    assert values[[1, 3, 4]].tolist() == pytest.approx([0, 0, 0], abs=1e-6)
    assert estimate.grad.isfinite().all()
    assert estimate.grad[0].any()


@pytest.mark.parametrize("name", ["power_filter", "pre_filter"])
@pytest.mark.parametrize("length", [5376, 6144, 16384])
def test_fft_filter_equals_the_recursive_one(loss, name, length):
    numerator, denominator = getattr(loss.disturbance, name)
    signal = torch.randn(2, length, generator=torch.Generator().manual_seed(0))
    expected = lfilter(numerator.double(), denominator.double(), signal.double())
    actual = apply_iir_filter(signal, denominator, numerator, clamp=False)
    assert actual.numpy() == pytest.approx(expected, abs=1e-4)
