"""Partitions entries by hashes of their names, so that a file's content never changes a split."""

from collections.abc import Collection, Iterable, Sequence

from ...common.files import group_by, hash_sequence
from ..clips import MediaFile
from ..layouts.base import Entry, MixtureEntry, get_clips
from ..settings import HELD_OUT, SPLITS, DataSettings, Split

# Enough for the largest scene, and for an interval over speakers.
HELD_OUT_SPEAKERS = 4


def split_clips(
    clips: Sequence[Entry],
    settings: DataSettings,
    held_out: Collection[Split],
    other_speakers: Iterable[str] = (),
) -> dict[Split, list[Entry]]:
    """Split `clips` into training and the `held_out` splits.

    A split by speaker includes `other_speakers`, so that several datasets agree on each name.
    """
    speakers = group_by(clips, _get_speaker)
    if settings.split_by == "speaker":
        speakers = {name: [] for name in other_speakers} | speakers
        return _split_groups(speakers, settings, held_out, min_groups=HELD_OUT_SPEAKERS)
    parts = [
        _split_groups(group_by(speaker_clips, lambda clip: clip.name), settings, held_out)
        for speaker_clips in speakers.values()
    ]
    splits: list[Split] = ["train", *held_out]
    return {split: [clip for part in parts for clip in part[split]] for split in splits}


def split_sounds(
    groups: Iterable[list[MediaFile]], settings: DataSettings
) -> dict[Split, list[MediaFile]]:
    return _split_groups({group[0].name: group for group in groups}, settings, HELD_OUT)


def select_half(entries: Sequence[Entry], settings: DataSettings) -> set[str]:
    """Return the audio paths of half of `entries`, or none if there is only one."""

    def get_group_name(entry: Entry) -> str:
        if isinstance(entry, MixtureEntry):
            return entry.name.rpartition("/")[2]  # the challenge's tracks may share a scene
        return entry.speaker if settings.split_by == "speaker" else entry.name

    groups = group_by(entries, get_group_name)
    half = shuffle_names(groups, settings.seed)[: len(groups) // 2]
    return {entry.audio for name in half for entry in groups[name]}


def shuffle_names(names: Iterable[str], seed: int) -> list[str]:
    """Return `names` in a pseudorandom order that adding a name does not change."""
    return sorted(names, key=lambda name: hash_sequence([seed, name]))


def get_speakers(entries: Iterable[Entry]) -> set[str]:
    return {clip.speaker for entry in entries for clip in get_clips(entry)}


def hold_out_mixtures(
    mixtures: Sequence[Entry], settings: DataSettings
) -> tuple[list[Entry], list[Entry]]:
    """Return the mixtures for training and for validation, which share no speaker.

    Mixtures of one speaker from each side go to neither.
    """
    speaker_count = len(get_speakers(mixtures))
    minimum = min(HELD_OUT_SPEAKERS, speaker_count // 3)
    count = max(minimum, round(settings.validation_share * speaker_count))
    by_name, held_out = {mixture.name: mixture for mixture in mixtures}, set()
    # Select by mixture, so that validation has complete pairs.
    for name in shuffle_names(by_name, settings.seed):
        held_out |= get_speakers([by_name[name]])
        if len(held_out) >= count:
            break
    return (
        [mixture for mixture in mixtures if held_out.isdisjoint(get_speakers([mixture]))],
        [mixture for mixture in mixtures if held_out >= get_speakers([mixture])],
    )


def _get_speaker(entry: Entry) -> str:
    return get_clips(entry)[0].speaker


def _split_groups[T](
    groups: dict[str, list[T]],
    settings: DataSettings,
    held_out: Collection[Split],
    min_groups: int = 1,
) -> dict[Split, list[T]]:
    """Assign whole `groups` to splits. If there are too few for one each, all go to training."""
    order = shuffle_names(groups, settings.seed)
    count = len(order)
    min_count = min(min_groups, count // (1 + len(held_out)))
    test = validation = 0
    if min_count and "test" in held_out:
        others = 1 + min_count * ("validation" in held_out)
        test = min(max(min_count, round(settings.test_share * count)), count - others)
    if min_count and "validation" in held_out:
        validation = min(max(min_count, round(settings.validation_share * count)), count - test - 1)
    # From opposite ends, so that changing one split's share does not change the other split.
    names: dict[Split, list[str]] = {
        "train": order[test : count - validation],
        "validation": order[count - validation :],
        "test": order[:test],
    }
    return {
        split: [item for name in sorted(names[split]) for item in groups[name]]
        for split in SPLITS
        if split == "train" or split in held_out
    }
