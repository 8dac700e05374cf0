"""Exports a test set as files, and finds the estimates that other software made from them."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from ...models.constants import SAMPLE_RATE
from ...search_spaces.errors import BadInput
from ...search_spaces.formatting import escape_formula
from ..common.files import hash_sequence, index_by_stem, list_files, write_atomically
from ..common.progress import track_progress
from ..data.clips import MediaFile
from ..data.datasets import EvaluationDataset
from ..data.indexing.file_metadata import inspect_files
from ..data.indexing.index import DataIndex, build_validation_error
from ..data.settings import DataSettings
from ..data.simulation.mixer import render_scene
from ..data.simulation.scene import VISIBLE_SPEAKERS
from ..media.decoding import AUDIO_SUFFIXES, MOUTH_PIXELS

MANIFEST = "manifest.csv"
_MANIFEST_HEADER = ["name", "mixture", "target", "speaker", "samples", "has_reference"]


class ExportedTestSet:
    """The file names of a test set: one for each mixture and target speaker.

    A name ends in a digest of the test set, so estimates of other clips never match. The digest
    omits the mixture count, since a longer test set extends a shorter one.
    """

    def __init__(self, index: DataIndex, settings: DataSettings) -> None:
        self._mixtures = EvaluationDataset(index, settings, "test")
        identity = index.get_split_identity(settings, "test") | {"mixtures": None}
        self._digest = hash_sequence(sorted(identity.items()))[:6]
        self._published_count = index.count_mixtures(settings, "test")[0]

    def get_name(self, number: int, target: int) -> str:
        # Simulated mixtures follow the published ones, whose count may change too.
        is_published = number < self._published_count
        scene = f"p{number:06d}" if is_published else f"{number - self._published_count:06d}"
        return f"{scene}_{target}_{self._digest}"

    def write_files(self, directory: Path, reference: str) -> int:
        """Write the mixtures, `reference` signals, mouths and manifest. Return the clip count."""
        own_names = {self.get_name(*clip) for clip in self._iter_clips()}
        if others := [p for p in directory.glob("mixtures/*") if p.stem not in own_names]:
            raise BadInput(f"{others[0]} is not of this test set; export to an empty directory")
        rows = []
        with track_progress("Writing mixtures", len(self._mixtures), True) as advance:
            for number in range(len(self._mixtures)):
                example = render_scene(self._mixtures.get_scene(number), crop_size=MOUTH_PIXELS)
                scene = self._mixtures.describe_scene(number)
                for target in range(VISIBLE_SPEAKERS):
                    name = self.get_name(number, target)
                    _write_wav(directory / "mixtures" / f"{name}.wav", example.mixture.numpy())
                    if scene["referenced"]:
                        signal = getattr(example, reference)[target].numpy()
                        _write_wav(directory / "references" / f"{name}.wav", signal)
                    with write_atomically(directory / "mouths" / f"{name}.npy", sync=False) as file:
                        np.save(file, example.lips[target].numpy())
                    speaker, length = scene["speakers"][target], len(example.mixture)
                    rows.append([name, number, target, speaker, length, scene["referenced"]])
                advance(1)
        csv.writer(text := io.StringIO()).writerows(
            [_MANIFEST_HEADER, *([escape_formula(cell) for cell in row] for row in rows)]
        )
        with write_atomically(directory / MANIFEST) as file:
            file.write(text.getvalue().encode())
        return len(rows)

    def find_estimates(self, directory: Path, cache: Path) -> dict[tuple[int, int], MediaFile]:
        """Return the file of each (mixture index, target), or raise BadInput with every error."""
        if not directory.is_dir():
            raise BadInput(f"{directory} is not a directory")
        errors: list[str] = []
        present = index_by_stem(list_files(directory, errors), AUDIO_SUFFIXES)
        names = {clip: self.get_name(*clip) for clip in self._iter_clips()}
        if present.keys().isdisjoint(names.values()):
            raise BadInput(
                f"{directory} contains none of the {len(names):,} estimates, such as "
                f"{self.get_name(0, 0)}.wav; name them as `avsweep export-mixtures` names the "
                "mixtures of this test set"
            )
        paths = {c: f"{directory}/{present.get(name, f'{name}.wav')}" for c, name in names.items()}
        records = inspect_files("audio", directory, paths.values(), cache, errors)
        files = {c: MediaFile(names[c], p, *records[p]) for c, p in paths.items() if p in records}
        for (number, _), file in files.items():
            if file.length != (expected := self._mixtures.get_length(number)):
                errors.append(
                    f"{file.path}: has the wrong length, {file.length:,} samples at 16 kHz; "
                    f"expected its mixture's {expected:,}"
                )
        if errors:
            raise build_validation_error(errors, cache)
        return files

    def _iter_clips(self) -> Iterator[tuple[int, int]]:
        for number in range(len(self._mixtures)):
            yield from ((number, target) for target in range(VISIBLE_SPEAKERS))


def hash_estimates(files: dict[tuple[int, int], MediaFile]) -> str:
    return hash_sequence(file.digest for file in files.values())


def _write_wav(path: Path, signal: np.ndarray) -> None:
    soundfile.write(content := io.BytesIO(), signal, SAMPLE_RATE, "FLOAT", format="WAV")
    with write_atomically(path, sync=False) as file:
        file.write(content.getvalue())
