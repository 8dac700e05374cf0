"""Finds speakers and clips that two splits share, which are rejected or noted in the report."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path

import numpy as np

from ...media.decoding import read_audio
from ..clips import MediaFile
from ..settings import DataSettings
from .split_data import PartsBySplit, ValidatedSplitPart, check_speaker_count

MAX_LISTED_NAMES = 10


@dataclass
class Overlap:
    test_speakers_seen: bool = False
    notes: list[str] = field(default_factory=list)


def find_overlap(parts: PartsBySplit, settings: DataSettings, errors: list[str]) -> Overlap:
    overlap = Overlap()
    for train, test in product(parts["train"], parts["test"]):
        speakers = sorted(train.speakers & test.speakers)
        if train.root == test.root and test.source.listing.has_official_splits:
            clips = {c.mouth.name for c in train.all_clips} & {c.mouth.name for c in test.all_clips}
            clips |= {file.name for _, file in _find_identical_audio(train, test)}
            if speakers or clips:
                overlap.test_speakers_seen = True
                overlap.notes.append(
                    f"The published split of {test.source.name} has {len(speakers):,} of its test "
                    f"speakers and {len(clips):,} of its test clips in training too."
                )
            continue
        errors += [
            f"{test_file.path}: is a test clip with the same audio as the training clip "
            f"{train_file.path}; remove one"
            for train_file, test_file in chain(
                _find_identical_audio(train, test), _find_shared_sources(train, test)
            )
        ]
        if not speakers:
            continue
        names = ", ".join(speakers[:MAX_LISTED_NAMES]) + (
            ", ..." if speakers[MAX_LISTED_NAMES:] else ""
        )
        if settings.split_by == "utterance":
            overlap.test_speakers_seen = True
        else:
            errors.append(
                f"{test.root}: has test speakers who are also training speakers in {train.root}: "
                f"{names}. Remove them from one, rename them if they are different people, "
                "or set data.split_by to utterance to test on speakers seen in training"
            )

    others = ((parts["test"], "test", "test"), (parts["train"], "training", "validation"))
    for group, split, biased in others:
        pairs = product(group, parts["validation"])
        if shared := {file.name for pair in pairs for file in _find_shared_files(*pair)}:
            overlap.notes.append(
                f"Validation shares {len(shared):,} of its recordings with {split}, "
                f"so {biased} scores may be too good."
            )
    return overlap


def list_validation_leaks(parts: PartsBySplit) -> list[str]:
    """Return an error for each test recording that validation has too."""
    return [
        f"{file.path}: is a test clip that is also in validation; remove it"
        for pair in product(parts["validation"], parts["test"])
        for file in _find_shared_files(*pair)
    ]


def remove_validation_overlap(
    parts: PartsBySplit, settings: DataSettings, errors: list[str], changes: list[str]
) -> PartsBySplit:
    """Drop the validation clips that are also in test or training.

    A published dataset keeps those that it shares with its own training split.
    """
    if settings.allow_validation_overlap:
        return parts
    validation, dropped_count = [], 0
    for part in parts["validation"]:
        is_published = part.source.listing.has_official_splits
        others = [s for s in parts["train"] if not (is_published and s.root == part.root)]
        pairs = product([*others, *parts["test"]], [part])
        shared = {file.path for pair in pairs for file in _find_shared_files(*pair)}
        clips = [clip for clip in part.clips if clip.audio.path not in shared]
        premixed = [
            mixture
            for mixture in part.premixed
            if shared.isdisjoint([mixture.audio.path, *(clip.audio.path for clip in mixture.clips)])
        ]
        dropped_count += len(part.clips) + len(part.premixed) - len(clips) - len(premixed)
        validation.append(ValidatedSplitPart(part.source, clips, premixed))
        if shared and (
            shortage := check_speaker_count({**parts, "validation": validation[-1:]}, settings)
        ):
            errors.append(
                f"{min(shared)}: is a validation clip that is also in test or training. Without "
                f"all {len(shared):,} such clips, {shortage.removeprefix('data.path: ')}"
            )
    if dropped_count:
        changes.append(
            f"{dropped_count:,} clips or mixtures were left out of validation, since test or "
            "training contains the same audio."
        )
    return {**parts, "validation": validation}


def _find_shared_files(
    first: ValidatedSplitPart, second: ValidatedSplitPart
) -> Iterator[MediaFile]:
    """Yield the audio files of `second` that `first` has, by content or published name."""
    yield from (file for _, file in _find_identical_audio(first, second))
    if first.root == second.root and first.source.listing.has_official_splits:
        names = {clip.audio.name for clip in first.all_clips}
        yield from (clip.audio for clip in second.all_clips if clip.audio.name in names)
    else:
        yield from (file for _, file in _find_shared_sources(first, second))


def _find_identical_audio(
    first: ValidatedSplitPart, second: ValidatedSplitPart
) -> Iterator[tuple[MediaFile, MediaFile]]:
    """Yield pairs of files with equal samples, regardless of name, container and tags."""
    candidates: dict[tuple[int, int], dict[str, MediaFile]] = {}
    for file in second.iter_audio_files():
        if not file.is_blank:
            candidates.setdefault((file.length, file.tail_checksum), {})[file.digest] = file
    for file in first.iter_audio_files():
        if matches := candidates.get((file.length, file.tail_checksum)):
            duplicate = matches.get(file.digest) or _find_equal_samples(file, matches)
            if duplicate:
                yield file, duplicate


def _find_shared_sources(
    first: ValidatedSplitPart, second: ValidatedSplitPart
) -> Iterator[tuple[MediaFile, MediaFile]]:
    """Yield pairs with one mouth file and correlated audio, such as a rescaled source."""
    if not (first.premixed or second.premixed):
        return
    first_audio, second_audio = _index_by_mouth(first), _index_by_mouth(second)
    for digest in sorted(first_audio.keys() & second_audio.keys()):
        a, b = (read_audio(Path(side[digest].path)) for side in (first_audio, second_audio))
        a, b = a[: len(b)], b[: len(a)]
        if abs(a @ b) > 0.99 * np.linalg.norm(a) * np.linalg.norm(b):
            yield first_audio[digest], second_audio[digest]


def _index_by_mouth(part: ValidatedSplitPart) -> dict[str, MediaFile]:
    return {clip.mouth.digest: clip.audio for clip in part.all_clips}


def _find_equal_samples(file: MediaFile, others: dict[str, MediaFile]) -> MediaFile | None:
    # Many recordings with the same tail share a jingle or a fade; comparing all would be slow.
    if len(others) > 3:
        return None
    audio = read_audio(Path(file.path))
    return next(
        (o for o in others.values() if np.array_equal(audio, read_audio(Path(o.path)))), None
    )
