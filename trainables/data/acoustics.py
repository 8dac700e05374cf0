"""Room impulse responses (RIRs) and simulated noise.

An RIR's direct path has no delay and unit gain, so the dry speech is an aligned target and the
audio stays in sync with the lips.
"""

from pathlib import Path

import numpy as np
from numpy.random import Generator

from ...models.constants import SAMPLE_RATE
from ..media.decoding import read_channels

DIRECT_TAP = 40  # the direct path spans this many taps, 2.5 ms, either side of its arrival
MAX_RIR_SAMPLES = 2 * SAMPLE_RATE
OVERSAMPLING = 8


def read_rir(path: Path) -> np.ndarray:
    # The mean of a microphone array's channels would have several direct paths.
    channels = read_channels(path)
    return align_rir(channels[:, channels.any(axis=0).argmax()])


def align_rir(rir: np.ndarray) -> np.ndarray:
    """Shift the direct path to `DIRECT_TAP`, within an eighth of a sample, and scale it to one."""
    from scipy.signal import resample_poly

    if not rir.any():
        raise ValueError("is silent")
    # Coincident reflections can exceed the direct path, so use the first strong arrival.
    onset = int(np.argmax(np.abs(rir) >= 0.4 * np.abs(rir).max()))
    margin = 2 * DIRECT_TAP
    padded = np.pad(rir, margin)[onset : onset + margin + MAX_RIR_SAMPLES]
    delay, gain = _fit_direct_pulse(padded[DIRECT_TAP : margin + DIRECT_TAP])
    return resample_poly(padded, OVERSAMPLING, 1)[delay::OVERSAMPLING] / gain


def _fit_direct_pulse(direct: np.ndarray) -> tuple[int, float]:
    """Return the delay in oversampled taps and the gain of the pulse that best matches `direct`.

    The fit is weighted by a speech spectrum. A measured direct path includes the loudspeaker's
    ringing, so its largest tap can be out of phase with most of the speech band.
    """
    size = 16 * len(direct)
    hertz = np.fft.rfftfreq(size, 1 / SAMPLE_RATE)
    speech_power = (hertz > 80) / (1 + (hertz / 500) ** 3)
    spectra = (np.fft.rfft(direct, size) * speech_power, speech_power)
    filtered, unit = np.fft.irfft(spectra, size * OVERSAMPLING)
    delay = int(np.abs(filtered[: len(direct) * OVERSAMPLING]).argmax())
    return delay, float(filtered[delay] / unit[0])


def simulate_rir(rng: Generator) -> np.ndarray:
    """Return a direct pulse and dense reflections, whose high frequencies decay first."""
    decay_seconds = rng.uniform(0.2, 0.7)  # RT60
    direct_over_reflected_db = rng.uniform(0, 12)
    gap = round(rng.uniform(0.003, 0.012) * SAMPLE_RATE)

    seconds = np.arange(gap, round(decay_seconds * SAMPLE_RATE)) / SAMPLE_RATE
    density = np.clip((seconds / 0.05) ** 2, 0.03, 1)
    arrivals = rng.standard_normal(len(seconds)) * (rng.random(len(seconds)) < density)
    arrivals /= np.sqrt(density)
    low = np.convolve(arrivals, (0.25, 0.5, 0.25), mode="same")
    fading = 1e-3 ** (seconds / decay_seconds)
    reflected = low * fading + (arrivals - low) * fading**1.5
    reflected *= 10 ** (-direct_over_reflected_db / 20) / np.sqrt(np.square(reflected).sum())

    rir = np.concatenate([np.zeros(DIRECT_TAP + gap), reflected], dtype=np.float32)
    rir[DIRECT_TAP] = 1
    return rir


def apply_rir(speech: np.ndarray, rir: np.ndarray, start: int, samples: int) -> np.ndarray:
    """Return `speech[start : start + samples]` with its reverberation by `rir`."""
    from scipy.fft import irfft, next_fast_len, rfft

    earliest = max(0, start - len(rir))
    segment = speech[earliest : start + samples + DIRECT_TAP]
    # Shorter than the full convolution, which wraps around only into samples before `start`.
    size = next_fast_len(len(rir) + samples + DIRECT_TAP, real=True)
    spectra = [np.asarray(rfft(signal, size)) for signal in (segment, rir)]
    filtered = np.asarray(irfft(spectra[0] * spectra[1], size))
    return filtered[start - earliest + DIRECT_TAP : len(segment) + len(rir) - 1][:samples]


def simulate_noise(samples: int, rng: Generator) -> np.ndarray:
    """Return noise between white and brown with resonances and a varying envelope, at any level."""
    octaves = np.log2(np.maximum(np.fft.rfftfreq(samples, 1 / SAMPLE_RATE), 100) / 100)
    slope_db = rng.uniform(-6, 0) * octaves
    resonances_db = np.interp(octaves, np.linspace(0, octaves[-1], 12), rng.normal(0, 4, 12))
    spectrum = np.fft.rfft(rng.standard_normal(samples)) * 10 ** ((slope_db + resonances_db) / 20)

    knot_count = 2 + 3 * samples // SAMPLE_RATE
    levels = 10 ** (rng.normal(0, rng.uniform(0, 5), knot_count) / 20)
    envelope = np.interp(np.arange(samples), np.linspace(0, samples, knot_count), levels)
    return (np.fft.irfft(spectrum, samples) * envelope).astype(np.float32)
