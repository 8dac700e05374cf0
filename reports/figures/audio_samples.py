"""Audio samples and spectrograms of the same test clips for every arm."""

import io
from dataclasses import dataclass

import numpy as np
import soundfile
from matplotlib.image import imsave
from numpy.lib.stride_tricks import sliding_window_view

from ...models.constants import SAMPLE_RATE
from ...search_spaces.formatting import format_count
from ..document import EncodedAudio, Gallery, RenderedFigure, Section
from ..formatting import format_fixed
from ..results import Arm
from .style import FULL_WIDTH, create_figure, render_figure, set_row_labels, truncate_label

MAX_CLIP_SECONDS = 6
MAX_TOTAL_SECONDS = 300  # limits the HTML report to about 12 MB of audio
MAX_ARMS = 40
WINDOW, FRAMES = 256, 240
RANGE_DB = 70
COLOR_MAP = "magma"


@dataclass(frozen=True)
class Signal:
    caption: str
    samples: np.ndarray  # (time), scaled to a common peak
    levels: np.ndarray  # (frequency, frame), from 0 to 1, the highest frequency first


def build_audio_section(arms: list[Arm]) -> Section | None:
    arms = [arm for arm in arms if arm.audio_samples]
    if not arms:
        return None
    clips = arms[0].audio_samples
    lengths = [len(clip.mixture) / SAMPLE_RATE for clip in clips]
    seconds_per_arm = sum(min(length, MAX_CLIP_SECONDS) for length in lengths)
    max_arms = min(MAX_ARMS, int(MAX_TOTAL_SECONDS / seconds_per_arm) - 2)
    rows: list[tuple[str, list[Signal | None]]] = [
        ("mixture", [_prepare_signal(clip.mixture) for clip in clips]),
        ("reference", [_prepare_signal(clip.reference) for clip in clips]),
    ]
    for arm in arms[:max_arms]:
        estimates = {
            (c.mixture_number, c.target): _prepare_signal(
                c.estimate, f"SI-SNRi {format_fixed(c.si_snri, 1)} dB"
            )
            for c in arm.audio_samples
        }
        rows.append((arm.name, [estimates.get((c.mixture_number, c.target)) for c in clips]))
    notes = [
        "The median, best and worst test clips by the baseline's SI-SNRi, the same for every arm."
        f" Each is scaled to one peak level. Spectrograms span 0 to {SAMPLE_RATE // 2000} kHz and"
        f" {RANGE_DB} dB."
    ]
    if max(lengths) > MAX_CLIP_SECONDS:
        notes.append(f"Clips are cut to {MAX_CLIP_SECONDS} s; their scores are for the whole.")
    if len(arms) > max_arms:
        notes.append(
            f"To keep the page small, it leaves out {format_count(len(arms) - max_arms, 'arm')}."
        )
    gallery = Gallery(
        [
            f"{c.rank.capitalize()}: mixture {c.mixture_number}, {truncate_label(c.speaker)}"
            for c in clips
        ],
        [
            (name, [signal and _encode_signal(signal) for signal in signals])
            for name, signals in rows
        ],
    )
    figure = _plot_spectrograms([clip.rank for clip in clips], rows)
    return Section("Listening", notes=notes, figures=[figure], gallery=gallery)


def _prepare_signal(audio: np.ndarray, caption: str = "") -> Signal:
    samples = audio[: MAX_CLIP_SECONDS * SAMPLE_RATE].astype(float)
    samples = np.nan_to_num(samples, posinf=0, neginf=0)
    # The output level of a model trained on SI-SNR is arbitrary, and may clip.
    samples *= 0.8 / (np.abs(samples).max() or 1)
    starts = np.linspace(0, len(samples) - 1, FRAMES).astype(int)
    frames = sliding_window_view(np.pad(samples, WINDOW // 2), WINDOW)[starts]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(WINDOW)))
    decibels = 20 * np.log10(magnitudes / (magnitudes.max() or 1) + 1e-9)
    return Signal(caption, samples, (1 + decibels.T[::-1] / RANGE_DB).clip(0, 1))


def _encode_signal(signal: Signal) -> EncodedAudio:
    flac, jpeg = io.BytesIO(), io.BytesIO()
    soundfile.write(flac, signal.samples, SAMPLE_RATE, format="FLAC")
    imsave(jpeg, signal.levels, 0, 1, COLOR_MAP, format="jpeg", pil_kwargs={"quality": 85})
    return EncodedAudio(signal.caption, flac.getvalue(), jpeg.getvalue())


def _plot_spectrograms(
    ranks: list[str], rows: list[tuple[str, list[Signal | None]]]
) -> RenderedFigure:
    # One tiled image: a panel for each signal would take seconds to lay out.
    blank = np.full((WINDOW // 2 + 1, FRAMES), np.nan)
    tiles = [
        [np.pad(s.levels if s else blank, 4, constant_values=np.nan) for s in signals]
        for _, signals in rows
    ]
    figure, (axes,) = create_figure(width=FULL_WIDTH, height=0.3 + 0.85 * len(rows))
    extent = (-0.5, len(ranks) - 0.5, len(rows) - 0.5, -0.5)
    axes.imshow(
        np.block(tiles),
        COLOR_MAP,
        vmin=0,
        vmax=1,
        extent=extent,
        aspect="auto",
        interpolation="none",
    )
    set_row_labels(axes, [name for name, _ in rows])
    axes.set_xticks(range(len(ranks)), ranks)
    axes.tick_params(axis="x", length=0, labeltop=True, labelbottom=False)
    axes.spines["bottom"].set_visible(False)
    return render_figure(figure, "spectrograms", "Spectrograms", "", include_svg=False)
