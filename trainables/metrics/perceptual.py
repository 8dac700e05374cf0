"""PESQ and STOI, with guards for inputs on which their packages crash or return a placeholder."""

import hashlib
import math
import statistics

import numpy as np

from ...models.constants import SAMPLE_RATE
from .base import Target

PESQ_FLOOR = 1.0
RAW_PESQ_FLOOR = -0.5

# PESQ's C code writes past its table of 50 utterances. With its pause an utterance lasts about
# 0.4 s or more, so a piece this long cannot fill the table.
PESQ_PIECE_SAMPLES = 16 * SAMPLE_RATE

STOI_RATE = 10_000
STOI_PIECE_SAMPLES = 120 * SAMPLE_RATE  # pystoi holds every 30-frame segment in memory

# Every model of a study is scored on the same references.
_has_speech_by_digest: dict[tuple[bytes, str], bool] = {}


class Pesq:
    """Wide-band PESQ. A long clip scores the mean over its equal pieces that contain speech."""

    mode = "wb"

    def __init__(self, target: Target) -> None:
        reference = target.unit_reference
        self._pieces = np.array_split(reference, math.ceil(len(reference) / PESQ_PIECE_SAMPLES))
        self._has_speech = [_contains_speech(piece, self.mode) for piece in self._pieces]
        self.scorable = any(self._has_speech)

    def __call__(self, estimate: np.ndarray) -> float | dict[str, float]:
        return statistics.fmean(self._score_pieces(estimate))

    def _score_pieces(self, estimate: np.ndarray) -> list[float]:
        pieces = zip(
            self._pieces, np.array_split(estimate, len(self._pieces)), self._has_speech, strict=True
        )
        return [
            _compute_pesq(clean, degraded, self.mode) or PESQ_FLOOR
            for clean, degraded, has_speech in pieces
            if has_speech
        ]


class NarrowBandPesq(Pesq):
    """The MOS-LQO of P.862.1, and the raw P.862 score from which it is mapped."""

    mode = "nb"

    def __call__(self, estimate: np.ndarray) -> dict[str, float]:
        scores = self._score_pieces(estimate)
        raw_scores = ((4.6607 - math.log(4 / (score - 0.999) - 1)) / 1.4945 for score in scores)
        return {
            "pesq_nb": statistics.fmean(scores),
            "pesq_nb_raw": statistics.fmean(max(RAW_PESQ_FLOOR, score) for score in raw_scores),
        }


def _contains_speech(reference: np.ndarray, mode: str) -> bool:
    """Score `reference` against itself, so that no estimate decides if a clip counts."""
    key = hashlib.sha256(reference.tobytes()).digest(), mode
    if key not in _has_speech_by_digest:
        _has_speech_by_digest[key] = _compute_pesq(reference, reference, mode) is not None
    return _has_speech_by_digest[key]


def _compute_pesq(reference: np.ndarray, estimate: np.ndarray, mode: str) -> float | None:
    from pesq import PesqError, pesq

    if not (reference.any() and estimate.any()):
        return None
    score = pesq(SAMPLE_RATE, reference, estimate, mode, on_error=PesqError.RETURN_VALUES)
    return score if score > 0 else None  # errors are negative, or NaN


class Stoi:
    """A long clip scores the mean over its equal pieces, weighted by their frames of speech."""

    extended = False

    def __init__(self, target: Target) -> None:
        reference = target.unit_reference
        pieces = np.array_split(reference, math.ceil(len(reference) / STOI_PIECE_SAMPLES))
        self._pieces = list(map(_to_stoi_rate, pieces))
        self._weights = list(map(_count_speech_frames, self._pieces))
        self.scorable = any(self._weights)

    def __call__(self, estimate: np.ndarray) -> float:
        from pystoi import stoi

        pieces = zip(
            self._pieces, np.array_split(estimate, len(self._pieces)), self._weights, strict=True
        )
        # ESTOI dithers with NumPy's global generator, which determines the score of silent
        # segments.
        state = np.random.get_state()
        np.random.seed(0)
        try:
            return sum(
                float(stoi(clean, _to_stoi_rate(degraded), STOI_RATE, self.extended))
                * (weight / sum(self._weights))
                for clean, degraded, weight in pieces
                if weight
            )
        finally:
            np.random.set_state(state)


class Estoi(Stoi):
    extended = True


def _count_speech_frames(reference: np.ndarray) -> int:
    """Count the frames with speech. Return 0 if there are so few that pystoi would return 1e-5."""
    from pystoi.stoi import DYN_RANGE, N_FRAME, N
    from pystoi.utils import remove_silent_frames

    if len(reference) <= N_FRAME or not reference.any():
        return 0
    speech, _ = remove_silent_frames(reference, reference, DYN_RANGE, N_FRAME, N_FRAME // 2)
    frame_count = len(range(0, len(speech) - N_FRAME, N_FRAME // 2))
    return frame_count if frame_count >= N else 0


def _to_stoi_rate(signal: np.ndarray) -> np.ndarray:
    from pystoi.utils import resample_oct

    return resample_oct(signal, STOI_RATE, SAMPLE_RATE)
