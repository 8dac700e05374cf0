"""A corpus that needs no download: voices with pitch and formants, and mouths that follow them."""

import hashlib
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from filelock import FileLock
from numpy.random import Generator

from ...models.constants import SAMPLE_RATE, SAMPLES_PER_FRAME
from ..media.decoding import MOUTH_PIXELS

SPEAKERS = 24
CLIPS_PER_SPEAKER = 10
FRAMES = 40
PITCH_RANGE_HZ = (90, 330)
MAX_HARMONIC_HZ = 4000

# Each vowel's jaw opening and lip spread, from 0 to 1. They set its first and second formant.
VOWELS = np.array([(1.0, 0.55), (0.65, 0.8), (0.35, 1.0), (0.7, 0.2), (0.35, 0.0)])


class Speaker(NamedTuple):
    pitch_hz: float
    formant_scale: float
    skin: float  # a gray level
    mouth_scale: float


class Articulation(NamedTuple):
    """A value for each video frame, from 0 to 1. Both the voice and the mouth are made from it."""

    loudness: np.ndarray
    jaw: np.ndarray
    spread: np.ndarray


def get_synthetic_corpus(cache: Path) -> Path:
    """Return the corpus directory under `cache`, generating it on first use."""
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    root = cache / f"synthetic-{version}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_suffix(".lock")):
        if not root.exists():
            temporary_root = root.with_suffix(".tmp")
            shutil.rmtree(temporary_root, ignore_errors=True)
            _write_corpus(temporary_root)
            temporary_root.rename(root)
    return root


def _write_corpus(root: Path) -> None:
    rng = np.random.default_rng(0)
    for number, pitch_hz in enumerate(np.geomspace(*PITCH_RANGE_HZ, SPEAKERS)):
        speaker = Speaker(
            pitch_hz=pitch_hz,
            formant_scale=(pitch_hz / 170) ** 0.25 * rng.uniform(0.95, 1.05),
            skin=rng.uniform(135, 175),
            mouth_scale=(170 / pitch_hz) ** 0.3 * rng.uniform(0.97, 1.03),  # deep voices are large
        )
        directory = root / f"voice{number:02}"
        directory.mkdir(parents=True)
        for clip in range(CLIPS_PER_SPEAKER):
            articulation = _sample_articulation(rng)
            soundfile.write(
                directory / f"{clip}.wav",
                _synthesize_voice(speaker, articulation, rng),
                SAMPLE_RATE,
            )
            np.savez_compressed(directory / f"{clip}.npz", data=_draw_mouth(speaker, articulation))


def _sample_articulation(rng: Generator) -> Articulation:
    """Sample syllables of 160 to 280 ms, with pauses between them."""
    loudness = np.zeros(2 * FRAMES)
    centers, vowels = [], []
    frame = rng.integers(0, 6)
    while frame < FRAMES:
        length = rng.integers(4, 8)
        envelope = np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 0.7
        loudness[frame : frame + length] = rng.uniform(0.6, 1) * envelope
        centers.append(frame + (length - 1) / 2)
        vowels.append(VOWELS[rng.integers(len(VOWELS))])
        frame += length + rng.integers(2, 10)
    jaw, spread = (np.interp(np.arange(FRAMES), centers, track) for track in np.transpose(vowels))
    return Articulation(loudness[:FRAMES], jaw, spread)


def _synthesize_voice(speaker: Speaker, articulation: Articulation, rng: Generator) -> np.ndarray:
    """Return (time,): the harmonics of a varying pitch, shaped by three formants."""
    pitch_contour = np.interp(np.arange(FRAMES), np.linspace(0, FRAMES, 5), rng.normal(0, 0.04, 5))
    pitch_hz = speaker.pitch_hz * np.exp(pitch_contour)
    harmonics = np.arange(1, MAX_HARMONIC_HZ // speaker.pitch_hz + 1)[:, None]
    formants = (
        (150 + 650 * articulation.jaw, 110, 1.0),
        (800 + 1500 * articulation.spread, 150, 0.6),
        (2800, 220, 0.25),
    )
    amplitudes = np.zeros((len(harmonics), FRAMES))
    for center_hz, width_hz, height in formants:
        detuning = (harmonics * pitch_hz - center_hz * speaker.formant_scale) / width_hz
        amplitudes += height / (1 + detuning**2)
    amplitudes *= articulation.loudness / np.linalg.norm(amplitudes, axis=0)

    time = (np.arange(FRAMES * SAMPLES_PER_FRAME) + 0.5) / SAMPLES_PER_FRAME - 0.5  # in frames
    frames = np.arange(FRAMES)
    cycles = np.cumsum(np.interp(time, frames, pitch_hz)) / SAMPLE_RATE
    phase = (2 * np.pi * (cycles % 1)).astype(np.float32)
    voice = rng.normal(0, 0.002, len(time))
    for harmonic, amplitude in enumerate(amplitudes, start=1):
        offset = rng.uniform(0, 2 * np.pi)
        voice += np.interp(time, frames, amplitude) * np.sin(harmonic * phase + offset)
    return 0.5 * voice / np.abs(voice).max()


def _draw_mouth(speaker: Speaker, articulation: Articulation) -> np.ndarray:
    """Return (frame, 96, 96): a dark opening between lips, taller with loudness and jaw."""
    opening = articulation.loudness * (0.5 + 0.5 * articulation.jaw)
    half_height, half_width = (
        (speaker.mouth_scale * size).astype(np.float32)[:, None, None]
        for size in (1 + 27 * opening, 18 + 14 * articulation.spread)
    )
    pixels = np.arange(MOUTH_PIXELS, dtype=np.float32) - (MOUTH_PIXELS - 1) / 2

    def draw_ellipse(margin: float) -> np.ndarray:
        rows, columns = pixels[:, None] / (half_height + margin), pixels / (half_width + margin)
        return rows**2 + columns**2 < 1

    frames = np.full((FRAMES, MOUTH_PIXELS, MOUTH_PIXELS), round(speaker.skin), np.uint8)
    frames[draw_ellipse(6)] = round(0.7 * speaker.skin)
    frames[draw_ellipse(0)] = 15
    return frames
