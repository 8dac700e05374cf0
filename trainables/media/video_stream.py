"""Decodes a video as a stream of grayscale frames at 25 fps."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.error import FFmpegError
from av.sidedata.sidedata import Type
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from ...models.constants import FRAME_RATE

# The stream's parameters are in its header; by default FFmpeg decodes frames to confirm them.
_HEADER_ONLY = {"probesize": "32", "analyzeduration": "1"}


class GrayFrame(NamedTuple):
    source_index: int  # of the frame in the file, at the file's own rate
    pixels: np.ndarray  # (height, width), uint8


@contextmanager
def open_container(path: Path, options: dict[str, str] | None = None) -> Iterator[InputContainer]:
    """Open `path` with PyAV. An FFmpeg error in the block is raised as a ValueError."""
    try:
        with av.open(path, options=options) as container:
            yield container
    except FFmpegError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None


def has_video(container: InputContainer) -> bool:
    """Return whether `container` has a video stream other than cover art."""
    streams = container.streams.video
    return bool(streams) and Disposition.attached_pic not in streams[0].disposition


def read_first_frame(path: Path) -> av.VideoFrame:
    with open_container(path) as container:
        return next(_iter_timed_frames(container))[1]


def read_video_start(path: Path) -> float:
    """Return the timestamp of the first frame, on the clock that the file's audio also uses."""
    return read_first_frame(path).time or 0.0


def read_duration(path: Path, kind: Literal["audio", "video"]) -> float:
    """Return a stream's duration from its packets, since a header's can be wrong or missing."""
    with open_container(path) as container:
        stream = getattr(container.streams, kind)[0]
        first, last, total = math.inf, -math.inf, 0
        for packet in container.demux(stream):
            if not packet.is_discard:  # as are the packets before a cut made without re-encoding
                total += packet.duration or 0
                if packet.pts is not None:
                    first = min(first, packet.pts)
                    last = max(last, packet.pts + (packet.duration or 0))
        return float((last - first if last > first else total) * stream.time_base)


class Orientation(NamedTuple):
    """The transform that a video's display matrix applies to its stored frames."""

    transposed: bool = False
    flips_rows: bool = False  # after the transposition
    flips_columns: bool = False

    @property
    def is_mirrored(self) -> bool:
        return sum(self) % 2 == 1

    def apply_to(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.T if self.transposed else pixels
        # dlib misses faces in an array that is not contiguous.
        return np.ascontiguousarray(
            pixels[:: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]
        )


class VideoInfo(NamedTuple):
    width: int
    height: int
    orientation: Orientation
    period: float  # the median time between frames, in seconds
    is_uniform: bool  # no interval differs from `period` by more than a quarter
    frame_count: int | None  # at 25 fps; None if only decoding can determine it


def probe_video(path: Path) -> VideoInfo:
    """Read the packets' timestamps, and decode only the first frame."""
    with open_container(path, _HEADER_ONLY if path.suffix.lower() == ".mp4" else None) as container:
        if not has_video(container):
            raise ValueError("contains no video")
        stream, first, timestamps = container.streams.video[0], None, []
        stream.codec_context.thread_count = 1
        for packet in container.demux(stream):
            first = first or next(iter(packet.decode()), None)
            if packet.size and not packet.is_discard:
                timestamps.append(packet.pts)
        if first is None:
            raise ValueError("contains no frames")
        header = first.width, first.height, _get_orientation(first)
        if not timestamps or None in timestamps:
            return VideoInfo(*header, 1 / float(stream.guessed_rate or FRAME_RATE), True, None)
        times = np.sort(timestamps) * float(stream.time_base or 0)
    starts = times - times[0]
    period = float(np.median(np.diff(starts))) if len(starts) > 1 else 1 / FRAME_RATE
    is_uniform = bool((abs(np.diff(starts) - period) <= period / 4).all())
    return VideoInfo(*header, period, is_uniform, round((starts[-1] + period) * FRAME_RATE))


def iter_gray_frames(
    path: Path,
    skip: float = 0.0,
    *,
    square_pixels: bool = True,
    side: int | None = None,
    info: VideoInfo | None = None,
) -> Iterator[GrayFrame]:
    """Yield the upright frame nearest to each multiple of 40 ms.

    Frames are selected by timestamp, since a frame rate can vary and frames can be missing.

    Args:
        path: The video file.
        skip: The seconds to skip after the first frame.
        square_pixels: Whether to scale frames by their sample aspect ratio.
        side: If given, frames are scaled to a square of this size.
        info: The result of `probe_video`, if the caller has it.
    """
    info = info or probe_video(path)
    with open_container(path) as container:
        frames = _iter_timed_frames(container)
        origin, first = next(frames)
        aspect = container.streams.video[0].sample_aspect_ratio if square_pixels else None
        size = (side, side) if side else (round(first.width * (aspect or 1)), first.height)
        reformatter, tick = VideoReformatter(), 0
        timed = pairwise(chain([(origin, first)], frames, [(math.inf, first)]))
        for source_index, ((time, frame), (next_time, _)) in enumerate(timed):
            end = math.inf
            if next_time == math.inf:
                end = round((time - origin - skip + info.period) * FRAME_RATE)
            while tick < end and tick / FRAME_RATE + skip + info.period / 2 < next_time - origin:
                pixels = reformatter.reformat(frame, *size, "gray").to_ndarray()
                yield GrayFrame(source_index, info.orientation.apply_to(pixels))
                tick += 1


def _get_orientation(frame: av.VideoFrame) -> Orientation:
    """Parse the display matrix, which maps a pixel (x, y) to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get(Type.DISPLAYMATRIX)) is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(True, b < 0, c < 0) if abs(b) > abs(a) else Orientation(False, d < 0, a < 0)


def _iter_timed_frames(container: InputContainer) -> Iterator[tuple[float, av.VideoFrame]]:
    if not has_video(container):
        raise ValueError("contains no video")
    stream = container.streams.video[0]
    stream.codec_context.thread_count = 1  # videos are decoded in parallel
    period, time = 1 / float(stream.guessed_rate or FRAME_RATE), None
    for frame in container.decode(stream):
        unstamped = 0.0 if time is None else time + period
        time = unstamped if frame.time is None else frame.time
        yield time, frame
    if time is None:
        raise ValueError("contains no frames")
