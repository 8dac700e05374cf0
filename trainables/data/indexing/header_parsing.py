"""Reads the length and other metadata of a media file, decoding as little as possible."""

import functools
import io
import math
import os
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from ....models.constants import FRAME_RATE, SAMPLE_RATE
from ...media.decoding import (
    check_finite,
    check_mouth_shape,
    check_sample_count,
    check_square,
    get_pixel_scale,
    is_array,
    load_mouth_array,
    read_audio,
    read_mouth,
    select_mouth_member,
)
from ..acoustics import read_rir

TAIL_SAMPLES = 1024
HEADER_BYTES = 256  # NumPy writes 128

# The groups are the sample rate and the data size. FFmpeg writes a LIST chunk before the data.
_PLAIN_WAV = re.compile(
    rb"RIFF....WAVEfmt \x10\0\0\0\x01\0\x01\0(....)....\x02\0\x10\0(?:LIST.{4,64}?)?data(....)",
    re.DOTALL,
)
# The groups are the compression method (stored or deflate) and the size of the extra field.
_PLAIN_NPZ = re.compile(rb"PK\x03\x04....([\0\x08])\0.{16}\x08\0(..)data\.npy", re.DOTALL)


class MediaInfo(NamedTuple):
    """The fields of a `MediaFile` between `digest` and `checksum`."""

    length: int
    is_blank: bool = False
    features: int | None = None
    tail_checksum: int = 0
    decoder_version: int = 0


def probe_audio(path: str, content: bytes) -> MediaInfo:
    """Decode the tail, which detects truncation, and the whole file only if the tail is silent."""
    samples, rate, tail = _read_plain_wav_tail(content) or _read_audio_tail(path)
    if not len(tail) or (tail == tail[0]).all():
        audio = read_audio(Path(path))
        return MediaInfo(
            len(audio), bool(audio.min() == audio.max()), None, zlib.crc32(audio.tobytes())
        )
    return MediaInfo(-(-samples * SAMPLE_RATE // rate), False, None, zlib.crc32(tail.tobytes()))


def _read_audio_tail(path: str) -> tuple[int, int, np.ndarray]:
    """Return the sample count, the sample rate and the last samples."""
    with soundfile.SoundFile(os.fsencode(path)) as file:  # pyright: ignore[reportArgumentType]
        check_sample_count(file)
        if file.channels > 1:
            read_audio(Path(path))  # rejects channels that cancel
        # Any float sample may be NaN, so those are read in full.
        if file.subtype not in (
            "FLOAT",
            "DOUBLE",
        ):
            file.seek(max(0, file.frames - TAIL_SAMPLES))
        channels = file.read(dtype="float32", always_2d=True)
        check_finite(channels)
        return file.frames, file.samplerate, channels[-TAIL_SAMPLES:].mean(axis=1)


def _read_plain_wav_tail(content: bytes) -> tuple[int, int, np.ndarray] | None:
    """A fast path of `_read_audio_tail` for 16-bit mono WAV. Return None for other formats."""
    header = _PLAIN_WAV.match(content)
    if header is None:
        return None
    rate, size = (int.from_bytes(field, "little") for field in header.groups())
    if not rate or size % 2 or header.end() + size != len(content):
        return None
    tail = np.frombuffer(content, "<i2", offset=len(content) - min(size, 2 * TAIL_SAMPLES))
    return size // 2, rate, tail * np.float32(2**-15)


def probe_rir(path: str, content: bytes) -> MediaInfo:
    return MediaInfo(len(read_rir(Path(path))))


def probe_mouth(path: str, content: bytes) -> MediaInfo:
    if not is_array(path):
        return _probe_video(path)
    if content.startswith(b"PK"):
        shape, dtype, _ = _read_header(_read_plain_npz_header(content) or _read_npz_header(content))
    else:
        shape, dtype, size = _read_header(content[:HEADER_BYTES])
        if len(shape) == 2:
            return MediaInfo(len(read_mouth(Path(path))), features=shape[1])
        if size > len(content):
            raise ValueError("is truncated before its last frame")
    check_mouth_shape(shape)
    if dtype == np.uint8:
        pixels = np.frombuffer(content, np.uint8)[-math.prod(shape) :]
        return MediaInfo(shape[0], is_blank=not pixels.any())  # an archive always has nonzero bytes
    frames = load_mouth_array(Path(path))
    overshoots = get_pixel_scale(frames) == 1 < frames.max()
    return MediaInfo(shape[0], decoder_version=int(overshoots))


def _read_npz_header(content: bytes) -> bytes:
    """Return the first bytes of the array that contains the frames."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        with archive.open(members[select_mouth_member(list(members))]) as member:
            return member.read(HEADER_BYTES)


def _read_plain_npz_header(content: bytes) -> bytes | None:
    """A fast path of `_read_npz_header` for a complete archive whose first member is `data`."""
    header = _PLAIN_NPZ.match(content)
    if header is None or not content.startswith(b"PK\5\6", len(content) - 22):
        return None
    start = header.end() + int.from_bytes(header[2], "little")
    if header[1] == b"\0":  # uncompressed
        return content[start : start + HEADER_BYTES]
    return zlib.decompressobj(-zlib.MAX_WBITS).decompress(
        content[start : start + 4096], HEADER_BYTES
    )


def _read_header(start: bytes) -> tuple[tuple[int, ...], np.dtype, int]:
    """Return an array's shape and dtype, and the size of its `.npy` file."""
    return _parse_header(start[: start.find(b"\n", 10) + 1 or None])


@functools.lru_cache(4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype, int]:
    file, npy = io.BytesIO(header), np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype, len(header) + math.prod(shape) * dtype.itemsize


def _probe_video(path: str) -> MediaInfo:
    from ...media.video_stream import probe_video

    info = probe_video(Path(path))
    check_square(info.width, info.height)
    length = len(read_mouth(Path(path))) if info.frame_count is None else info.frame_count
    return MediaInfo(length, decoder_version=int(any(info.orientation)))


def probe_face(path: str, content: bytes) -> MediaInfo:
    """Probe a whole-face video or a landmark file. Read errors are reported during cropping."""
    from ...media.video_stream import probe_video

    with suppress(ValueError):
        if not path.lower().endswith(".pkl"):
            info = probe_video(Path(path))
            is_plain = info.is_uniform and info.period < 1.01 / FRAME_RATE
            return MediaInfo(0, decoder_version=int(info.orientation.is_mirrored or not is_plain))
    return MediaInfo(0)
