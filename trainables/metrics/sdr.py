"""SI-SDR, SI-SNR and SDR, in dB."""

import numpy as np

from .base import Target

FLOOR_DB = -50.0
CEILING_DB = 100.0
FILTER_TAPS = 512


def _to_decibels(signal_energy: float, error_energy: float) -> float:
    # Keeps a perfect and an orthogonal estimate finite.
    epsilon = 1e-15 * (signal_energy + error_energy)
    return min(
        10 * float(np.log10(max(signal_energy, epsilon) / max(error_energy, epsilon))), CEILING_DB
    )


class SiSdr:
    """The SDR against a scaled reference."""

    scorable = True

    def __init__(self, target: Target) -> None:
        reference = self._prepare_signal(target.unit_reference)
        self._direction = reference / np.sqrt(np.square(reference).sum())

    def __call__(self, estimate: np.ndarray) -> float:
        estimate = self._prepare_signal(estimate)
        gain = (estimate * self._direction).sum()
        return _to_decibels(gain**2, np.square(estimate - gain * self._direction).sum())

    def _prepare_signal(self, signal: np.ndarray) -> np.ndarray:
        return signal


class SiSnr(SiSdr):
    """SI-SDR with both means removed."""

    def _prepare_signal(self, signal: np.ndarray) -> np.ndarray:
        return signal - signal.mean()


class Sdr:
    """BSS-eval: the reference may pass through a filter of 512 taps."""

    def __init__(self, target: Target) -> None:
        from scipy import fft, linalg

        reference = target.unit_reference
        self.scorable = len(reference) > FILTER_TAPS
        self._size = fft.next_fast_len(len(reference) + FILTER_TAPS, real=True)
        self._conjugate = np.fft.rfft(reference, self._size).conj()
        autocorrelation = self._compute_correlation(reference)
        # A reference with empty bands, such as telephone speech, makes the system singular.
        autocorrelation[0] *= 1 + 1e-11
        self._factor = linalg.cholesky(linalg.toeplitz(autocorrelation), lower=True)

    def __call__(self, estimate: np.ndarray) -> float:
        from scipy.linalg import solve_triangular

        # The estimate's coordinates in an orthonormal basis of the delayed references.
        coordinates = solve_triangular(
            self._factor, self._compute_correlation(estimate), lower=True
        )
        signal_energy = np.square(coordinates).sum()
        return _to_decibels(signal_energy, np.square(estimate).sum() - signal_energy)

    def _compute_correlation(self, signal: np.ndarray) -> np.ndarray:
        spectrum = np.fft.rfft(signal, self._size) * self._conjugate
        return np.fft.irfft(spectrum, self._size)[:FILTER_TAPS]
