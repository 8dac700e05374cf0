"""Validates that the files of each clip and mixture agree, and crops whole-face videos."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ....models.constants import FRAME_RATE, SAMPLE_RATE, SAMPLES_PER_FRAME
from ....search_spaces.errors import validate_utf8
from ...common.files import hash_sequence, write_atomically
from ...common.progress import track_progress
from ...media.decoding import is_array
from ..clips import MAX_CLIP_FRAMES, MAX_CLIP_MINUTES, Clip, MediaFile, PremixedMixture
from ..layouts.base import ClipEntry, DatasetListing, Entry, MixtureEntry, get_clips
from .file_metadata import inspect_files, map_in_threads

LENGTH_TOLERANCE_FRAMES = 2  # encoders and cutters round the two lengths differently
MIN_CLIP_FRAMES = 5
MAX_MIXTURE_SECONDS = 120  # it is separated in one piece

CROP_VERSION = 1  # increment when the same video and landmarks give a different crop
MIN_CROPS_FOR_PROGRESS = 50

Face = tuple[str, str]  # a video and its landmarks


class ClipValidator:
    """Inspects the files of all `entries` together, and appends what is invalid to `errors`."""

    def __init__(
        self, listing: DatasetListing, entries: list[Entry], cache: Path, errors: list[str]
    ) -> None:
        self._allows_shorter_audio, self._errors = listing.allows_shorter_audio, errors
        clips = [clip for entry in entries for clip in get_clips(entry)]
        mixtures = [entry for entry in entries if isinstance(entry, MixtureEntry)]
        for entry in (*mixtures, *clips):
            validate_utf8(entry.audio)
        audios = (entry.audio for entry in (*mixtures, *clips))
        mouths = (clip.video for clip in clips if not clip.landmarks)
        self._audios = inspect_files("audio", listing.root, audios, cache, errors)
        self._mouths = inspect_files("mouths", listing.root, mouths, cache, errors)
        faces = [(clip.video, clip.landmarks) for clip in clips if clip.landmarks]
        self._crops = crop_faces(listing.root, faces, cache, errors) if faces else {}

    def validate_clips(self, entries: Iterable[Entry]) -> list[Clip]:
        results = (self._validate_clip(entry) for entry in entries if isinstance(entry, ClipEntry))
        return list(filter(None, results))

    def validate_mixtures(self, entries: Iterable[Entry]) -> list[PremixedMixture]:
        results = (
            self._validate_mixture(entry) for entry in entries if isinstance(entry, MixtureEntry)
        )
        return list(filter(None, results))

    def _validate_clip(self, entry: ClipEntry) -> Clip | None:
        if entry.audio not in self._audios:
            return None
        if entry.video in self._mouths:
            mouth = MediaFile(entry.name, entry.video, *self._mouths[entry.video])
        elif entry.video in self._crops:
            mouth = MediaFile(entry.name, *self._crops[entry.video])
        else:
            return None
        audio = MediaFile(entry.name, entry.audio, *self._audios[entry.audio])
        clip = Clip(entry.speaker, audio, mouth, entry.text)

        frames = clip.frames
        extra_frames = mouth.length - frames
        if mouth.length > MAX_CLIP_FRAMES:
            self._errors.append(
                f"{entry.video}: is {mouth.length / FRAME_RATE / 60:.1f} minutes long; the "
                f"maximum is {MAX_CLIP_MINUTES}. Split it, as `avsweep prepare` does"
            )
        elif extra_frames < -LENGTH_TOLERANCE_FRAMES or (
            extra_frames > LENGTH_TOLERANCE_FRAMES and not self._allows_shorter_audio
        ):
            self._errors.append(
                f"{entry.video}: is {mouth.length / FRAME_RATE:.2f} s long"
                f"{f' at {FRAME_RATE} frames per second' if is_array(entry.video) else ''}, "
                f"but its audio is {_format_duration(audio)}; cut both from the same segment"
            )
        elif frames < MIN_CLIP_FRAMES:
            self._errors.append(
                f"{audio.path}: is {_format_duration(audio)} long; the minimum is "
                f"{MIN_CLIP_FRAMES / FRAME_RATE} s. Remove it"
            )
        return clip

    def _validate_mixture(self, entry: MixtureEntry) -> PremixedMixture | None:
        first, second = map(self._validate_clip, entry.clips)
        if not (first and second and entry.audio in self._audios):
            return None
        audio = MediaFile(entry.name, entry.audio, *self._audios[entry.audio])
        for source in (first.audio, second.audio):
            if abs(source.length - audio.length) > LENGTH_TOLERANCE_FRAMES * SAMPLES_PER_FRAME:
                self._errors.append(
                    f"{source.path}: is {_format_duration(source)} long, but its mixture is "
                    f"{_format_duration(audio)}"
                )
        if audio.length > MAX_MIXTURE_SECONDS * SAMPLE_RATE:
            self._errors.append(
                f"{audio.path}: is {_format_duration(audio)} long; the maximum for a mixture is "
                f"{MAX_MIXTURE_SECONDS} s. Split it, or use `avsweep separate`"
            )
        return PremixedMixture(audio, (first, second), entry.has_reference)


def _format_duration(audio: MediaFile) -> str:
    return f"{audio.length / SAMPLE_RATE:.2f} s"


def crop_faces(
    root: Path, faces: Iterable[Face], cache: Path, errors: list[str]
) -> dict[str, list[Any]]:
    """Crop the mouths of `faces` into `cache`.

    Return the `MediaFile` fields from `path` on, by video.
    """
    faces = list(faces)
    inputs = inspect_files("faces", root, (path for face in faces for path in face), cache, errors)
    # The digest is that of the inputs, since a crop's rounding can differ between machines.
    digests = {
        face: hash_sequence([CROP_VERSION, *(inputs[path][0] for path in face)])
        for face in faces
        if all(path in inputs for path in face)
    }
    directory = cache.absolute() / "crops"
    crops = {face: directory / f"{digest}.npy" for face, digest in digests.items()}
    missing = [face for face, crop in crops.items() if not _is_valid_array(crop)]
    title = f"Cropping the faces of {root.name}"
    with track_progress(title, len(missing), len(missing) >= MIN_CROPS_FOR_PROGRESS) as advance:
        for message in map_in_threads(lambda face: _write_crop(face, crops[face]), missing):
            errors += filter(None, [message])
            advance(1)

    failed = {face for face in missing if not _is_valid_array(crops[face])}
    available = {face: str(crop) for face, crop in crops.items() if face not in failed}
    crop_metadata = inspect_files("mouths", directory, available.values(), cache, errors)

    def get_fields(face: Face, crop: str) -> list[Any]:
        version = MediaFile("", "", *inputs[face[0]]).decoder_version
        file = MediaFile("", crop, *crop_metadata[crop])._replace(
            digest=digests[face], decoder_version=version
        )
        return list(file[1:])

    return {
        face[0]: get_fields(face, crop) for face, crop in available.items() if crop in crop_metadata
    }


def _is_valid_array(crop: Path) -> bool:
    try:
        np.load(crop, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def _write_crop(face: Face, crop: Path) -> str | None:
    from ...media.mouth_crop import crop_video_with_landmarks

    try:
        mouths = crop_video_with_landmarks(*map(Path, face))
    except ValueError as error:
        return f"{face[0]}: cannot be cropped with {Path(face[1]).name}: {error}"
    with write_atomically(crop, sync=False) as file:
        np.save(file, mouths)
    return None
