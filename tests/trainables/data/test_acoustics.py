import numpy as np
import pytest
import soundfile
from scipy import signal

from avsweep.trainables.data.acoustics import (
    DIRECT_TAP,
    align_rir,
    apply_rir,
    read_rir,
    simulate_noise,
    simulate_rir,
)
from avsweep.trainables.media.decoding import read_audio

SOURCE = signal.lfilter(
    *signal.butter(2, (150, 1000), "bandpass", fs=16000), np.random.default_rng(0).normal(size=8000)
)


def compute_relative_error(rir, expected=SOURCE):
    reverberant = apply_rir(SOURCE, rir, 0, len(SOURCE))
    return np.linalg.norm(reverberant - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("delay", [100, 100.3, 100.5])
def test_single_pulse_rir_is_identity_at_fractional_delay(delay):
    taps = np.arange(201) - delay
    assert (
        compute_relative_error(align_rir(-0.2 * np.sinc(taps) * np.exp(-((taps / 20) ** 2)))) < 0.03
    )


def test_first_arrival_is_the_direct_path_though_a_reflection_is_stronger():
    rir = np.zeros(500)
    rir[[0, 200]] = 0.5, 0.8
    assert (
        compute_relative_error(align_rir(rir), SOURCE + 1.6 * np.pad(SOURCE, (200, 0))[:-200])
        < 0.01
    )


def test_ringing_direct_path_is_aligned_in_speech_band():
    rir = np.zeros(100)
    rir[50:53] = -0.8, 1.0, -0.8  # it inverts everything below 2 kHz
    by_highest_tap = rir[51 - DIRECT_TAP :]
    assert compute_relative_error(align_rir(rir)) < 0.5 < 1 < compute_relative_error(by_highest_tap)


def test_any_rate_and_channel_count_gives_mono_rir(tmp_path):
    channels = np.zeros((4800, 3))
    channels[[1000, 1600], 1] = 0.5, 0.25
    channels[1030, 2] = 0.9
    soundfile.write(tmp_path / "room.wav", channels, 48000, "PCM_24")
    expected = SOURCE + 0.5 * np.pad(SOURCE, (200, 0))[:-200]
    assert compute_relative_error(read_rir(tmp_path / "room.wav"), expected) < 0.03


@pytest.mark.parametrize("number", [2, 3, 4])
def test_real_speech_in_a_room_is_in_phase_with_its_dry_target(shared, number):
    speech = read_audio(shared / "data/pesq/speech.wav")
    rir = read_rir(shared / f"data/rirs/speechbrain_rir{number}.wav")
    reverberant = apply_rir(speech, rir, 0, len(speech))
    assert 0.5 < reverberant @ speech / (speech @ speech) < 2


def test_simulated_rooms_have_the_stated_decay_and_balance():
    for seed in range(20):
        rir = simulate_rir(np.random.default_rng(seed))
        assert rir[: DIRECT_TAP + 1].tolist() == [0] * DIRECT_TAP + [1]
        remaining = np.cumsum(np.square(rir[:DIRECT_TAP:-1], dtype=float))[::-1]
        assert 0 <= -10 * np.log10(remaining[0]) <= 12
        falls = [np.argmax(remaining < remaining[0] * 10 ** (-db / 10)) for db in (15, 35)]
        assert 0.15 < 3 * (falls[1] - falls[0]) / 16000 < 0.75


def test_simulated_noises_differ_in_color():
    tilts = []
    for seed in range(20):
        _, power = signal.welch(simulate_noise(8000, np.random.default_rng(seed)))
        tilts.append(10 * np.log10(power[2:8].mean() / power[64:].mean()))
    assert min(tilts) < 8
    assert max(tilts) > 20


@pytest.mark.parametrize("taps", [41, 300, 2000])
@pytest.mark.parametrize(("start", "samples"), [(0, 1000), (0, 3000), (100, 360), (900, 500)])
def test_segment_matches_full_convolution(taps, start, samples):
    rng = np.random.default_rng(0)
    speech, rir = rng.normal(size=1000), rng.normal(size=taps)
    expected = np.convolve(speech, rir)[start + DIRECT_TAP :][:samples]
    np.testing.assert_allclose(apply_rir(speech, rir, start, samples), expected, atol=1e-9)
