"""Separates a recording, or all scenes of a challenge directory, into WAV files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from ...models.constants import SAMPLE_RATE
from ...search_spaces.errors import BadInput
from ...trainables.common.files import list_files, remove_with_temporary_files, write_atomically
from ...trainables.common.logs import logger
from ...trainables.common.progress import track_progress
from ...trainables.data.layouts.avse_challenge import SCENE_MIXTURE, SCENE_TALKERS
from ...trainables.inference.input_streams import Recording, find_landmark_file
from ..storage.hashing import hash_json
from .model import TrainedModel

# The WAV comment of each output starts with this. Only such files may be overwritten.
_COMMENT_PREFIX = "avsweep separate "


class SeparationRequest(NamedTuple):
    mixture: Path
    faces: Sequence[Path]
    outputs: Sequence[Path]  # one for each face

    @classmethod
    def from_paths(cls, out: Path, mixture: Path, faces: Sequence[Path]) -> SeparationRequest:
        names = [face.stem for face in faces]
        if len({name.casefold() for name in names}) < len(names):
            names = [f"{name}-{number}" for number, name in enumerate(names, start=1)]
        return cls(mixture, faces, [out / f"{name}.wav" for name in names])

    def check_outputs(self) -> None:
        inputs = {path.resolve() for path in (self.mixture, *self.faces)}
        for output in self.outputs:
            if output.resolve() in inputs or (
                output.exists() and not _read_comment(output).startswith(_COMMENT_PREFIX)
            ):
                raise BadInput(
                    f"{output} would be overwritten; choose another directory with --out"
                )


class SeparationWriter:
    def __init__(self, model: TrainedModel, chunk_seconds: float) -> None:
        self._model, self._chunk_seconds = model, chunk_seconds
        self.missing_face_count = 0

    def is_done(self, request: SeparationRequest) -> bool:
        """Return whether the outputs were written by this model from the current inputs."""
        return all(
            _read_comment(output) == self._build_comment(request) for output in request.outputs
        )

    def write(self, request: SeparationRequest, show_progress: bool) -> None:
        recording = Recording(request.mixture, request.faces, self._model.validate_lips)
        self._model.prepare_for_duration(recording.seconds, len(request.faces))
        directory, seconds = request.outputs[0].parent, int(recording.seconds)
        try:
            with ExitStack() as stack:
                advance = stack.enter_context(
                    track_progress("Separating seconds", seconds, show_progress)
                )
                files = [self._create_wav(stack, item, request) for item in request.outputs]
                audio, lips = (
                    _track_audio_progress(recording.iter_audio(), advance),
                    recording.get_lip_streams(),
                )
                for blocks in self._model.separate_stream(
                    audio, lips, self._chunk_seconds, directory
                ):
                    for file, item in zip(files, blocks, strict=True):
                        file.write(item)
        except (OSError, soundfile.SoundFileError) as error:
            raise BadInput(f"cannot write to {directory}: {error}") from None
        for face in recording.get_missing_faces():
            self.missing_face_count += 1
            logger.warning(f"{face}: has no landmarks, and counts as missing video")

    def _create_wav(
        self, stack: ExitStack, path: Path, request: SeparationRequest
    ) -> soundfile.SoundFile:
        descriptor = stack.enter_context(write_atomically(path)).fileno()
        file = soundfile.SoundFile(
            descriptor, "w", SAMPLE_RATE, 1, "PCM_16", format="WAV", closefd=False
        )
        stack.enter_context(file).comment = self._build_comment(request)
        return file

    def _build_comment(self, request: SeparationRequest) -> str:
        paths = [request.mixture, *request.faces, *map(find_landmark_file, request.faces)]
        inputs = [path.stat() for path in paths if path and path.exists()]
        signatures = [(stat.st_size, stat.st_mtime_ns) for stat in inputs]
        return _COMMENT_PREFIX + hash_json([self._model.digest, self._chunk_seconds, signatures])


def _track_audio_progress(
    audio: Iterator[np.ndarray], advance: Callable[[int], None]
) -> Iterator[np.ndarray]:
    samples = 0
    for block in audio:
        seconds, samples = divmod(samples + len(block), SAMPLE_RATE)
        if seconds:
            advance(seconds)
        yield block


def _read_comment(path: Path) -> str:
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as audio:
            return audio.comment
    except OSError, soundfile.SoundFileError:
        return ""


def find_scenes(root: Path, out: Path) -> list[SeparationRequest]:
    """Return a request for each scene below `root`, or raise BadInput for missing files."""
    errors: list[str] = []
    scenes: dict[Path, dict[str, Path]] = {}
    for path in map(Path, list_files(root, errors)):
        scenes.setdefault(path.parent, {})[path.name.lower()] = root / path
    requests, required = [], [SCENE_MIXTURE, *(f"{speaker}.mp4" for speaker in SCENE_TALKERS)]
    for scene, files in scenes.items():
        missing = [name for name in required if name not in files]
        if not missing:
            mixture, *faces = (files[name] for name in required)
            requests.append(
                SeparationRequest(mixture, faces, [out / scene / f"{s}.wav" for s in SCENE_TALKERS])
            )
        elif missing != required:
            errors.append(f"{root / scene}: lacks {', '.join(missing)}")
        if (out / scene / SCENE_MIXTURE).exists():  # the outputs would be mistaken for references
            raise BadInput(f"{out} is the challenge's input directory; choose another with --out")
    if errors or not requests:
        raise BadInput("\n".join(errors) or f"{root} has no scene with {', '.join(required)}")
    return requests


def write_submission(writer: SeparationWriter, requests: list[SeparationRequest]) -> int:
    """Separate the unfinished `requests`, continuing after a failure. Return the failure count."""
    pending, failure_count = [request for request in requests if not writer.is_done(request)], 0
    with track_progress("Separating scenes", len(pending), is_enabled=bool(pending)) as advance:
        for request in pending:
            for output in request.outputs:  # otherwise a failure would leave another model's output
                remove_with_temporary_files(output)
            try:
                writer.write(request, show_progress=False)
            except BadInput as error:
                logger.error(error)
                failure_count += 1
            advance(1)
    return failure_count
