"""Decodes audio to 16 kHz and mouth clips to 25 fps."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile

from ...models.constants import SAMPLE_RATE

# In order of precedence, for files with the same stem.
AUDIO_SUFFIXES = (".wav", ".flac")
MOUTH_SUFFIXES = (".npy", ".npz", ".mp4")

MOUTH_PIXELS = 96

_OVERSHOOT = 0.25  # of the range of pixel values
_RESAMPLED_SECONDS = 10  # at a time, in a stream
_MIN_COHERENT_FRACTION = 0.1  # of the energy that the mean of independent channels would have
_UNKNOWN_SAMPLE_COUNT = 2**62  # libsndfile reports about 2**63


def read_channels(path: Path) -> np.ndarray:
    """Return the audio at `path` as float32 (time, channel) at 16 kHz."""
    with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
        check_sample_count(file)
        audio, rate = file.read(dtype="float32", always_2d=True), file.samplerate
    if not len(audio):
        raise ValueError("contains no samples")
    check_finite(audio)
    return np.concatenate(list(resample_blocks([audio], rate)))


def read_audio(path: Path) -> np.ndarray:
    """Return the audio at `path` as (time,), averaged over channels."""
    return np.concatenate(list(average_channels([read_channels(path)])))


def resample_blocks(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    """Resample a stream of (time, ...) from `rate` to 16 kHz, as if it were one array."""
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    from scipy.signal import resample_poly

    # Whole seconds start on a sample at both rates. One on each side covers the filter.
    pending, context_seconds = [], 0
    for block in blocks:
        pending.append(block)
        if (seconds := sum(map(len, pending)) // rate) >= _RESAMPLED_SECONDS:
            audio = np.concatenate(pending)
            resampled = resample_poly(audio, SAMPLE_RATE, rate)
            yield resampled[context_seconds * SAMPLE_RATE : (seconds - 1) * SAMPLE_RATE]
            pending, context_seconds = [audio[(seconds - 2) * rate :]], 1
    if pending:
        resampled = resample_poly(np.concatenate(pending), SAMPLE_RATE, rate)
        yield resampled[context_seconds * SAMPLE_RATE :]


def average_channels(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Map a stream of (time, channel) to (time,).

    Raises:
        ValueError: At the end of the stream, if the channels cancel each other.
    """
    mean_energy = incoherent_energy = 0.0
    for block in blocks:
        yield (mean := block.mean(axis=1))
        if block.shape[1] > 1:
            mean_energy += np.square(mean, dtype=np.float64).sum()
            incoherent_energy += np.square(block, dtype=np.float64).sum() / block.shape[1] ** 2
    if mean_energy < _MIN_COHERENT_FRACTION * incoherent_energy:
        raise ValueError(
            "its channels have opposite polarity, so their mean is nearly silent; keep one of them"
        )


def read_mouth(path: Path) -> np.ndarray:
    """Return grayscale uint8 (frame, 96, 96) at 25 fps, or float32 features (frame, feature)."""
    if is_array(path.name):
        return _read_array(path)
    if not (frames := list(read_mouth_video(path))):
        raise ValueError("contains no frames")
    return np.stack(frames)


def check_sample_count(file: soundfile.SoundFile) -> None:
    if file.frames >= _UNKNOWN_SAMPLE_COUNT:
        raise ValueError(
            "its header has no sample count, as when FLAC is written to a pipe; re-encode it"
        )


def is_array(name: str) -> bool:
    return name.lower().endswith((".npy", ".npz"))


def check_finite(samples: np.ndarray) -> None:
    if not np.isfinite(samples).all():
        raise ValueError("contains samples that are not finite")


def check_square(width: int, height: int) -> None:
    if width != height:
        raise ValueError(f"mouth frames must be square, got {width}x{height}")


def check_mouth_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 3 or shape[3:] not in ((), (1,), (3,)) or 0 in shape:
        raise ValueError(f"expected the shape (frames, height, width), got {shape}")
    check_square(shape[2], shape[1])


def select_mouth_member(names: list[str]) -> str:
    """Return the name of the array that contains the frames, among the `names` in an `.npz`."""
    if len(names) != 1 and "data" not in names:
        raise ValueError(f"contains the arrays {names}; expected one called 'data'")
    return "data" if "data" in names else names[0]


def read_mouth_video(path: Path, skip: float = 0.0) -> Iterator[np.ndarray]:
    """Yield the (96, 96) frames of a mouth clip, from `skip` seconds after its first."""
    from .video_stream import iter_gray_frames, probe_video

    info = probe_video(path)
    check_square(info.width, info.height)
    frames = iter_gray_frames(path, skip, side=MOUTH_PIXELS, info=info)
    return (frame.pixels for frame in frames)


def load_mouth_array(path: Path) -> np.ndarray:
    """Return the array of an `.npy` or `.npz` file as it is stored."""
    with path.open("rb") as file:
        frames = np.load(file)
        return (
            frames if isinstance(frames, np.ndarray) else frames[select_mouth_member(frames.files)]
        )


def get_pixel_scale(frames: np.ndarray) -> float:
    """Return the value of white, 1 or 255, in frames that are not uint8.

    Resizing overshoots both ends of the range.
    """
    min_value, max_value = float(frames.min()), float(frames.max())
    if not -_OVERSHOOT * max_value <= min_value <= max_value <= (1 + _OVERSHOOT) * 255:
        raise ValueError("its pixels are outside 0 to 255; save them without normalization")
    return 1.0 if max_value <= 1 + _OVERSHOOT else 255.0


def _read_array(path: Path) -> np.ndarray:
    frames = load_mouth_array(path)
    if frames.ndim == 2 and frames.size and path.suffix.lower() == ".npy":
        check_finite(frames)
        return frames.astype(np.float32)
    check_mouth_shape(frames.shape)
    if frames.dtype != np.uint8:
        frames = np.rint(frames * (255.0 / get_pixel_scale(frames))).clip(0, 255).astype(np.uint8)
    if frames.shape[3:] == (1,):
        frames = frames[..., 0]
    if frames.shape[1:] == (MOUTH_PIXELS, MOUTH_PIXELS):
        return np.ascontiguousarray(frames)
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

    layout, reformatter = "gray" if frames.ndim == 3 else "rgb24", VideoReformatter()
    images = (VideoFrame.from_ndarray(frame, layout) for frame in frames)
    size = MOUTH_PIXELS, MOUTH_PIXELS
    return np.stack([reformatter.reformat(image, *size, "gray").to_ndarray() for image in images])
