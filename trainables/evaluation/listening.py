"""Prepares signals for listening."""

import io

import numpy as np
import soundfile

from ...models.constants import SAMPLE_RATE


def normalize_peaks(signals: np.ndarray) -> np.ndarray:
    """Scale each signal to one peak, since a scale-invariant loss leaves the level arbitrary."""
    signals = np.nan_to_num(signals, posinf=0, neginf=0)
    return 0.9 * signals / np.abs(signals).max(axis=1, keepdims=True).clip(min=1e-9)


def encode_wav(signal: np.ndarray) -> bytes:
    soundfile.write(content := io.BytesIO(), signal.astype(np.float32), SAMPLE_RATE, format="WAV")
    return content.getvalue()
