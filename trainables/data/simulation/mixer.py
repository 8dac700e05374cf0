"""Renders a scene into audio and lip frames, with a cache of decoded files."""

import math
import operator
import zlib
from collections.abc import Callable
from pathlib import Path

import cachetools
import numpy as np
import torch
from numpy.random import Generator

from ....models.constants import LIP_PIXELS, SAMPLES_PER_FRAME
from ...media.decoding import MOUTH_PIXELS, read_audio, read_mouth
from ..acoustics import apply_rir, read_rir, simulate_noise, simulate_rir
from ..batch import Batch
from ..clips import MediaFile, PremixedMixture
from .scene import VISIBLE_SPEAKERS, Noise, Scene, Talker

DECODE_CACHE_BYTES = 512 * 2**20

Reader = Callable[[Path], np.ndarray]

SPEECH_RMS = 0.05  # of a talker at 0 dB
MAX_PEAK = 0.99

# A segment is eligible if it has this fraction of the energy of its file's loudest segment.
MIN_SPEECH_ENERGY_FRACTION = 0.2
MIN_NOISE_ENERGY_FRACTION = 1e-4


def _decode_file(file: MediaFile, read: Reader) -> np.ndarray:
    try:
        array = read(Path(file.path))
    except Exception as error:  # indexing fully decodes only a sample of a large dataset
        raise ValueError(f"{file.path}: cannot be read: {error}") from error
    if file.checksum and file.checksum != zlib.crc32(Path(file.path).read_bytes()):
        raise ValueError(f"{file.path}: has changed since the study started")
    array.flags.writeable = False
    return array


def create_cached_decoder(capacity_bytes: int) -> Callable[[MediaFile, Reader], np.ndarray]:
    """Return a decoder with an LRU cache. Keys are digests, so a replaced file is never stale."""
    cache = cachetools.LRUCache(capacity_bytes, operator.attrgetter("nbytes"))
    return cachetools.cached(cache, lambda file, read: (file.digest, read))(_decode_file)


decode_cached = create_cached_decoder(DECODE_CACHE_BYTES)


def render_scene(
    scene: Scene, augmentation: Generator | None = None, crop_size: int = LIP_PIXELS
) -> Batch:
    """Render one example.

    `augmentation` samples the lips' crop and flip; None gives a center crop.
    """
    start_frames = [
        _select_start_frame(
            talker.clip.audio, scene.frames, talker.position, MIN_SPEECH_ENERGY_FRACTION
        )
        for talker in (scene.talkers[:1] * VISIBLE_SPEAKERS if scene.premixed else scene.talkers)
    ]
    if features := scene.talkers[0].clip.mouth.features:
        lips = np.empty((VISIBLE_SPEAKERS, scene.frames, features), np.float32)
    else:
        lips = np.empty((VISIBLE_SPEAKERS, scene.frames, crop_size, crop_size), np.uint8)
    for talker, first, output in zip(scene.talkers, start_frames, lips, strict=False):
        _crop_lips(decode_cached(talker.clip.mouth, read_mouth), first, output, augmentation)
    if scene.premixed:
        mixture, reverberant, dry, noise = _load_premixed(scene, scene.premixed, start_frames[0])
    else:
        mixture, reverberant, dry, noise = _mix_sources(scene, start_frames)
    return Batch(
        *map(
            torch.from_numpy,
            (mixture, lips, reverberant[:VISIBLE_SPEAKERS], dry[:VISIBLE_SPEAKERS], noise),
        )
    )


def compute_source_ratio_db(premixed: PremixedMixture) -> float:
    """Return the first source's level over the second's, or NaN if either is unknown or silent."""
    if not premixed.has_reference or any(clip.audio.is_blank for clip in premixed.clips):
        return math.nan
    first, second = (_compute_rms(decode_cached(clip.audio, read_audio)) for clip in premixed.clips)
    return 20 * math.log10(first / second)


def _load_premixed(scene: Scene, premixed: PremixedMixture, first: int) -> tuple[np.ndarray, ...]:
    """Load a published mixture. Its sources are both targets, and the residual counts as noise."""
    signals = np.zeros((1 + VISIBLE_SPEAKERS, scene.frames * SAMPLES_PER_FRAME), np.float32)
    files = [talker.clip.audio for talker in scene.talkers] if premixed.has_reference else []
    for signal, file in zip(signals, [premixed.audio, *files], strict=False):
        segment = decode_cached(file, read_audio)[first * SAMPLES_PER_FRAME :][: len(signal)]
        signal[: len(segment)] = segment
    mixture, sources = signals[0], signals[1:]
    noise = mixture - sources.sum(axis=0) if files else np.zeros_like(mixture)
    return mixture, sources, sources, noise


def _mix_sources(scene: Scene, start_frames: list[int]) -> tuple[np.ndarray, ...]:
    dry = np.zeros((len(scene.talkers), scene.frames * SAMPLES_PER_FRAME), np.float32)
    has_rir = scene.talkers[0].rir is not None
    reverberant = np.zeros_like(dry) if has_rir else dry
    for index, talker in enumerate(scene.talkers):
        _render_source(
            talker, start_frames[index] * SAMPLES_PER_FRAME, dry[index], reverberant[index]
        )

    mixture = reverberant.sum(axis=0)
    noise = np.zeros_like(mixture)
    if scene.noise:
        noise = _render_noise(scene.noise, scene.frames)
        noise *= _compute_gain(noise, _compute_rms(mixture) * 10 ** (-scene.noise.snr_db / 20))
        mixture += noise
    peak = max(mixture.max(), -mixture.min())
    if peak > MAX_PEAK:
        return tuple(x * (MAX_PEAK / peak) for x in (mixture, reverberant, dry, noise))
    return mixture, reverberant, dry, noise


def _render_source(talker: Talker, start: int, dry: np.ndarray, reverberant: np.ndarray) -> None:
    """Fill `dry` and `reverberant`, which are the same array if the talker has no RIR."""
    speech = decode_cached(talker.clip.audio, read_audio)
    segment = speech[start : start + len(dry)]
    dry[: len(segment)] = segment
    level = SPEECH_RMS * 10 ** (talker.level_db / 20)
    if talker.rir is None:
        dry *= _compute_gain(dry, level)
        return
    if isinstance(talker.rir, MediaFile):
        rir = decode_cached(talker.rir, read_rir)
    else:
        rir = simulate_rir(np.random.default_rng(talker.rir))
    segment = apply_rir(speech, rir, start, len(reverberant))
    reverberant[: len(segment)] = segment
    gain = _compute_gain(reverberant, level)
    reverberant *= gain
    dry *= gain


def _render_noise(noise: Noise, frames: int) -> np.ndarray:
    samples = frames * SAMPLES_PER_FRAME
    if not isinstance(noise.sound, MediaFile):
        return simulate_noise(samples, np.random.default_rng(noise.sound))
    start = (
        _select_start_frame(noise.sound, frames, noise.position, MIN_NOISE_ENERGY_FRACTION)
        * SAMPLES_PER_FRAME
    )
    return np.resize(decode_cached(noise.sound, read_audio)[start : start + samples], samples)


def _select_start_frame(audio: MediaFile, frames: int, position: float, min_fraction: float) -> int:
    if audio.length // SAMPLES_PER_FRAME <= frames:
        return 0
    cumulative = decode_cached(audio, _read_cumulative_energy)
    energies = cumulative[frames:] - cumulative[:-frames]
    starts = np.flatnonzero(energies >= min_fraction * energies.max())
    return int(starts[int(position * len(starts))])


def _read_cumulative_energy(path: Path) -> np.ndarray:
    """Return the cumulative energy at each video frame boundary, without DC offset."""
    audio = read_audio(path)
    frames = audio[: len(audio) - len(audio) % SAMPLES_PER_FRAME].reshape(-1, SAMPLES_PER_FRAME)
    return np.pad(frames.var(axis=1).cumsum(dtype=np.float64), (1, 0))


def _crop_lips(mouth: np.ndarray, first: int, lips: np.ndarray, rng: Generator | None) -> None:
    if mouth.ndim == 2:
        lips[:] = mouth.take(first + np.arange(len(lips)), axis=0, mode="clip")
        return
    size = lips.shape[-1]
    margin = MOUTH_PIXELS - size
    top, left = rng.integers(margin + 1, size=2) if rng else (margin // 2, margin // 2)
    window = mouth[first : first + len(lips), top : top + size, left : left + size]
    if rng and rng.random() < 0.5:
        # Flips eight pixels at a time, by reversing the words and their byte order.
        lips[: len(window)].view("<u8")[:] = window.view(">u8")[..., ::-1]
    else:
        lips[: len(window)] = window
    lips[len(window) :] = lips[len(window) - 1]


def _compute_rms(signal: np.ndarray) -> float:
    # Not a BLAS product, whose rounding depends on the thread count.
    return math.sqrt(np.square(signal).sum() / len(signal))


def _compute_gain(signal: np.ndarray, rms: float) -> float:
    current = _compute_rms(signal)
    return rms / current if current else 0.0
