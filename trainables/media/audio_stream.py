"""Streams the audio of an audio or video file as mono at 16 kHz."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from ...models.constants import FRAME_RATE, SAMPLE_RATE
from .decoding import average_channels, check_finite, resample_blocks
from .video_stream import open_container

# Timestamps are rounded. A jump of half a video frame is a real gap or overlap.
_JITTER_SECONDS = 0.5 / FRAME_RATE


def read_audio_start(path: Path) -> float:
    """Return the timestamp of the first sample, on the clock that the file's video also uses."""
    with open_container(path) as container:
        for frame in _decode_audio(container):
            return frame.time or 0.0
    raise ValueError("contains no audio")


def iter_audio_blocks(path: Path, start: float) -> Iterator[np.ndarray]:
    """Yield mono float32 blocks at 16 kHz from the timestamp `start`.

    Gaps are filled with silence.
    """
    with open_container(path) as container:
        # A broadcast can change its rate or channels midway.
        formats = groupby(
            _decode_audio(container), lambda frame: (frame.sample_rate, frame.layout.name)
        )
        for (rate, _), frames in formats:
            resampled = resample_blocks(_align_to_timestamps(frames, start, rate), rate)
            for block in average_channels(resampled):
                start += len(block) / SAMPLE_RATE
                yield block


def _align_to_timestamps(
    frames: Iterator[av.AudioFrame], start: float, rate: int
) -> Iterator[np.ndarray]:
    """Yield (time, channel) at `rate`, from the time `start` on."""
    converter, sample_count, jitter = av.AudioResampler("flt"), 0, 0.0
    for frame in chain.from_iterable(map(converter.resample, frames)):
        block = frame.to_ndarray().reshape(frame.samples, -1)
        check_finite(block)
        delay = 0 if frame.time is None else round((frame.time - start) * rate) - sample_count
        if abs(delay) > jitter:
            for gap in range(delay, 0, -rate):
                yield np.zeros((min(gap, rate), block.shape[1]), np.float32)
            sample_count, block = sample_count + max(delay, 0), block[max(-delay, 0) :]
        yield block
        sample_count, jitter = sample_count + len(block), _JITTER_SECONDS * rate * bool(len(block))


def _decode_audio(container: InputContainer) -> Iterator[av.AudioFrame]:
    if not container.streams.audio:
        raise ValueError("contains no audio")
    return container.decode(container.streams.audio[0])


class StreamBuffer:
    """Reads segments from a stream of blocks, and discards the data before each segment."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._blocks = iter(blocks)
        self._buffered: list[np.ndarray] = []
        self.end = 0  # how far the stream has been read

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return `[start:stop]`, which is shorter at the stream's end.

        `start` must not decrease.
        """
        while self.end < stop and (block := next(self._blocks, None)) is not None:
            self._buffered = self._buffered if self.end > start else []
            self._buffered.append(block)
            self.end += len(block)
        buffered = np.concatenate(self._buffered) if self._buffered else np.zeros(0, np.float32)
        self._buffered = [buffered[start - (self.end - len(buffered)) :]]
        return self._buffered[0][: stop - start]
