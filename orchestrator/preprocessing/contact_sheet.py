"""Draws a contact sheet, for checking that the crops show mouths."""

import math
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import BinaryIO

import numpy as np
from matplotlib.figure import Figure

from ...reports.figures.style import use_paper_style
from ...trainables.media.decoding import MOUTH_PIXELS, read_mouth
from .corpus_writer import MOUTHS_SUFFIX

MAX_CLIPS = 120
_FRAMES, _COLUMNS = 6, 3
_DPI, _CAPTION_PIXELS, _MARGIN_PIXELS, _MAX_CAPTION_LENGTH = 100, 24, 12, 70


def draw_contact_sheet(root: Path, names: list[str], file: BinaryIO) -> None:
    """Write a PNG with evenly spaced frames of each clip.

    Clips are selected round-robin by speaker.
    """
    speakers = groupby(sorted(names), lambda name: name.partition("/")[0])
    interleaved = chain.from_iterable(
        zip_longest(*(list(speaker_names) for _, speaker_names in speakers))
    )
    selected = sorted(islice(filter(None, interleaved), MAX_CLIPS))
    columns = min(_COLUMNS, math.ceil(len(selected) / 8))
    rows = math.ceil(len(selected) / columns)
    cell_width, cell_height = (
        _FRAMES * MOUTH_PIXELS + _MARGIN_PIXELS,
        MOUTH_PIXELS + _CAPTION_PIXELS,
    )
    width, height = columns * cell_width + _MARGIN_PIXELS, rows * cell_height + _MARGIN_PIXELS
    with use_paper_style():
        figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
        image = np.full((height, width), 255, np.uint8)
        for index, name in enumerate(selected):
            column, row = divmod(index, rows)
            left, top = column * cell_width + _MARGIN_PIXELS, row * cell_height + _CAPTION_PIXELS
            mouths = read_mouth(root / f"{name}{MOUTHS_SUFFIX}")
            strip = np.hstack(list(mouths[np.linspace(0, len(mouths) - 1, _FRAMES, dtype=int)]))
            image[top : top + MOUTH_PIXELS, left : left + strip.shape[1]] = strip
            caption = name.encode(errors="replace").decode()[:_MAX_CAPTION_LENGTH]
            figure.text(left / width, 1 - (top - 5) / height, caption)
        figure.figimage(image, cmap="gray", vmin=0, vmax=255)
        figure.savefig(file, format="png")
