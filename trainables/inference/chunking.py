"""Splits a recording into overlapping chunks, and joins their estimates at matched gains."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from ...models.constants import FRAME_RATE, SAMPLES_PER_FRAME
from ...search_spaces.errors import BadInput
from ..data.simulation.mixer import MAX_PEAK
from ..media.audio_stream import StreamBuffer
from .constants import MAX_CHUNK_SECONDS, MIN_CHUNK_SECONDS

OVERLAP_FRAMES = FRAME_RATE
OVERLAP_SAMPLES = OVERLAP_FRAMES * SAMPLES_PER_FRAME
_MIN_FRAMES = 10  # a network's pyramid and FFT need a minimum length

_GAIN_TOLERANCE = 2.0  # gains within this factor count as equal
_EPSILON = 1e-30


class Chunk(NamedTuple):
    mixture: np.ndarray  # (frame * 640,)
    lips: np.ndarray  # (face, frame, ...)
    length: int  # of the mixture without its padding


def split_into_chunks(
    mixture: Iterable[np.ndarray], lips: Sequence[Iterable[np.ndarray]], seconds: float
) -> Iterator[Chunk]:
    """Yield overlapping chunks from streams of blocks.

    The last is 0.5 to 1.5 times `seconds` long.
    """
    if not MIN_CHUNK_SECONDS <= seconds <= MAX_CHUNK_SECONDS:
        raise BadInput(
            f"chunk_seconds must be from {MIN_CHUNK_SECONDS} to {MAX_CHUNK_SECONDS}, got {seconds}"
        )
    size = round(seconds * FRAME_RATE)
    max_samples = (size + size // 2) * SAMPLES_PER_FRAME
    audio_buffer, faces = (
        StreamBuffer(mixture),
        [StreamBuffer(_repeat_last_frame(face)) for face in lips],
    )
    for first in count(0, size - OVERLAP_FRAMES):
        start = first * SAMPLES_PER_FRAME
        lookahead = audio_buffer.read(start, start + max_samples + 1)
        is_last = len(lookahead) <= max_samples
        audio = lookahead if is_last else lookahead[: size * SAMPLES_PER_FRAME]
        frames = max(-(-len(audio) // SAMPLES_PER_FRAME), _MIN_FRAMES)
        padded = np.pad(audio, (0, frames * SAMPLES_PER_FRAME - len(audio)))
        yield Chunk(padded, np.stack([f.read(first, first + frames) for f in faces]), len(audio))
        if is_last:
            return


def overlap_add(estimates: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cross-fade the chunks' `estimates`, each (face, time), into blocks that do not overlap."""
    fade_in = np.sin(np.linspace(0, np.pi / 2, OVERLAP_SAMPLES, dtype=np.float32)) ** 2
    estimates = iter(estimates)
    pending = next(estimates)
    for estimate in estimates:
        yield pending[:, :-OVERLAP_SAMPLES]
        faded = (1 - fade_in) * pending[:, -OVERLAP_SAMPLES:] + fade_in * estimate[
            :, :OVERLAP_SAMPLES
        ]
        pending = np.hstack([faded, estimate[:, OVERLAP_SAMPLES:]])
    yield pending


def _repeat_last_frame(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    block = None
    for block in blocks:
        yield block
    while block is not None:
        yield block[-1:]


class GainEstimator:
    """Finds the gains that give estimates their speaker's level and sign in the mixture.

    A scale-invariant loss leaves both arbitrary, and they can vary between chunks. All chunks are
    measured first, since the loudest one limits the gain.
    """

    def __init__(self) -> None:
        self._chunks: list[np.ndarray] = []

    def add_chunk(self, estimate: np.ndarray, mixture: np.ndarray) -> None:
        """Measure a chunk's `estimate` (face, time) against its `mixture` (time,)."""
        power = np.square(estimate, dtype=float)
        energies = [
            power.sum(1),
            power[:, :OVERLAP_SAMPLES].sum(1),
            power[:, -OVERLAP_SAMPLES:].sum(1),
        ]
        product = (estimate * mixture).sum(1, dtype=float)
        self._chunks.append(np.stack([product, abs(estimate).max(1), *np.add(energies, _EPSILON)]))

    def compute_gains(self) -> np.ndarray:
        """Return the gains, (chunk, face)."""
        product, peak, energy, head, tail = np.stack(self._chunks, axis=1)
        gains = product / energy  # the least-squares fit of the estimate to the mixture
        # During a pause, that would amplify the residual of other talkers to full level. If the
        # overlaps show that the model's scale is stable, the gains are limited.
        jumps = abs(np.log(head[1:].sum(1) / tail[:-1].sum(1))) / 2
        if not jumps.size or np.median(jumps) < np.log(_GAIN_TOLERANCE):
            median_gain = np.quantile(abs(gains), 0.5, weights=energy, method="inverted_cdf")
            gains = gains.clip(-_GAIN_TOLERANCE * median_gain, _GAIN_TOLERANCE * median_gain)
        return (gains / max(1, (abs(gains) * peak).max() / MAX_PEAK)).astype(np.float32)
