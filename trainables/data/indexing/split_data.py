"""The validated clips of each split, per dataset and merged."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...common.files import group_by, hash_sequence
from ...media.decoding import read_mouth
from ..clips import MAX_CLIP_FRAMES, Clip, MediaFile, PremixedMixture, SerializedList
from ..settings import SPLITS, DataSettings, Split
from .partitioning import shuffle_names
from .splits import EntriesBySplit, SplitEntries
from .validation import ClipValidator

_MOUTH_SAMPLE_SIZE = 64
_BLANK_GRAY_LEVELS = 2


@dataclass(frozen=True)
class ValidatedSplitPart:
    """The validated clips and mixtures that one dataset contributes to one split."""

    source: SplitEntries
    clips: list[Clip]
    premixed: list[PremixedMixture]

    @property
    def root(self) -> Path:
        return self.source.listing.root

    @cached_property
    def all_clips(self) -> list[Clip]:
        """The clips, alone or within mixtures."""
        return [*self.clips, *(clip for mixture in self.premixed for clip in mixture.clips)]

    @cached_property
    def speakers(self) -> set[str]:
        return {clip.speaker for clip in self.all_clips}

    def iter_audio_files(self) -> Iterator[MediaFile]:
        yield from (clip.audio for clip in self.all_clips)
        yield from (mixture.audio for mixture in self.premixed)


PartsBySplit = dict[Split, list[ValidatedSplitPart]]


def validate_splits(
    entries: EntriesBySplit, settings: DataSettings, cache: Path, errors: list[str]
) -> PartsBySplit:
    datasets = group_by(
        (p for split in SPLITS for p in entries[split]), lambda p: str(p.listing.root)
    )
    validators = {
        group[0].listing.root: ClipValidator(
            group[0].listing, [entry for p in group for entry in p.entries], cache, errors
        )
        for group in datasets.values()
    }
    parts: PartsBySplit = {split: [] for split in SPLITS}
    for split in SPLITS:
        for source in entries[split]:
            validator = validators[source.listing.root]
            clips, premixed = (
                validator.validate_clips(source.entries),
                validator.validate_mixtures(source.entries),
            )
            if split == "train":
                # Silent clips are useless for training. In other splits they remain, as unscored
                # clips.
                clips = [clip for clip in clips if not clip.audio.is_blank]
                premixed = [
                    mixture
                    for mixture in premixed
                    if mixture.has_reference
                    and not any(clip.audio.is_blank for clip in mixture.clips)
                ]
            parts[split].append(ValidatedSplitPart(source, clips, premixed))
    # Files with other errors would make a valid dataset look too small, and a dataset that is empty
    # for another reason has been reported already.
    is_complete = all(parts.values()) and all(
        part.all_clips or not part.source.listing.has_official_splits
        for group in parts.values()
        for part in group
    )
    if not errors or (is_complete and any(part.all_clips for part in parts["train"])):
        errors += filter(None, [check_speaker_count(parts, settings)])
    errors += check_feature_widths(parts)
    errors += filter(None, (_find_blank_mouths(s) for group in parts.values() for s in group))
    return parts


def check_speaker_count(parts: PartsBySplit, settings: DataSettings) -> str | None:
    needed = settings.max_talkers
    counts = {
        split: _count_mixable_speakers(split, group, needed) for split, group in parts.items()
    }
    if min(counts.values()) >= needed:
        return None
    is_one_corpus = all(
        len(group) == 1 and None in group[0].source.listing.parts for group in parts.values()
    )
    if not is_one_corpus or settings.validation or settings.test:
        hint = f"Provide {needed} speakers for each split"
    elif settings.split_by == "utterance":
        hint = f"Provide {needed} speakers with at least three clips each"
    elif sum(counts.values()) < 3 * needed:
        hint = f"Provide {3 * needed} speakers, or set data.split_by to utterance"
    else:
        hint = "Lower data.validation_share or data.test_share"
    return (
        f"data.path: too few speakers to mix {needed} talkers; split by {settings.split_by}, "
        + ", ".join(f"{split} has {count}" for split, count in counts.items())
        + f". {hint}{', or allow fewer in data.talkers' if needed > 2 else ''}"
    )


def _count_mixable_speakers(split: Split, parts: list[ValidatedSplitPart], needed: int) -> int:
    """Count the speakers of the single clips, or else of the sources that training may remix."""
    mixed = [part for part in parts if part.clips] or parts
    count = len({(part.root, speaker) for part in mixed for speaker in part.speakers})
    is_premixed = split != "train" and all(part.premixed for part in mixed)
    return max(count, needed) if is_premixed else count


def _find_blank_mouths(part: ValidatedSplitPart) -> str | None:
    """Return an error if all sampled mouth clips of `part` are blank.

    Single blank clips are valid.
    """
    sample = part.all_clips[:: len(part.all_clips) // _MOUTH_SAMPLE_SIZE + 1]
    for clip in sample:
        if clip.mouth.length > MAX_CLIP_FRAMES:
            return None
        try:
            frames = read_mouth(Path(clip.mouth.path))
        except Exception as error:  # each decoder raises its own exception types
            return f"{clip.mouth.path}: cannot be read: {error}"
        if np.ptp(frames) > (0 if clip.mouth.features else _BLANK_GRAY_LEVELS):
            return None
    if not sample:
        return None
    return (
        f"{sample[0].mouth.path}: is black or constant, as are all {len(sample)} sampled mouth "
        f"clips of {part.source.origin}; check how they were cropped and saved"
    )


def check_feature_widths(parts: PartsBySplit) -> list[str]:
    """Return an error for each mouth file whose type or width differs from the majority."""
    mouths = [clip.mouth for group in parts.values() for part in group for clip in part.all_clips]
    widths = Counter(mouth.features for mouth in mouths)
    if len(widths) < 2:
        return []

    def describe_width(width: int | None) -> str:
        return f"{width} features per frame" if width else "pixels"

    common_width = widths.most_common(1)[0][0]
    return [
        f"{mouth.path}: contains {describe_width(mouth.features)}, but most mouth files contain "
        f"{describe_width(common_width)}"
        for mouth in mouths
        if mouth.features != common_width
    ]


@dataclass(frozen=True)
class SplitData:
    """The clips and sounds from which one split's mixtures are made, over all its datasets."""

    clips: SerializedList[Clip]  # mixed on the fly
    premixed: SerializedList[PremixedMixture]  # any prefix is a stratified sample
    sources: SerializedList[Clip]  # the distinct clean clips within `premixed`
    rirs: Sequence[MediaFile]  # empty unless they come from a directory
    noises: Sequence[MediaFile]
    speakers: set[str]
    clip_count: int  # distinct clips, alone or within mixtures
    fingerprint: str
    text_fingerprint: str | None  # None without any text
    origins: list[str]

    def has_mixable_speakers(self, count: int) -> bool:
        speakers: set[str] = set()
        for clip in self.clips:
            speakers.add(clip.speaker)
            if len(speakers) >= count:
                return True
        return False

    def select_fraction(self, fraction: float, seed: int) -> "SplitData":
        """Return `fraction` of the clips and of the mixtures: a subset of any larger fraction."""

        def select_subset[T](items: SerializedList[T]) -> SerializedList[T]:
            order = np.random.default_rng(seed).permutation(len(items))
            return items.select_items(sorted(order[: math.ceil(round(fraction * len(items), 6))]))

        premixed = select_subset(self.premixed)
        names = {(clip.speaker, clip.audio.name) for mixture in premixed for clip in mixture.clips}
        sources = SerializedList(c for c in self.sources if (c.speaker, c.audio.name) in names)
        return replace(self, clips=select_subset(self.clips), premixed=premixed, sources=sources)

    def to_remixed(self) -> "SplitData":
        return replace(
            self,
            clips=self.clips + self.sources,
            premixed=SerializedList(),
            sources=SerializedList(),
        )


def merge_split_parts(
    parts: list[ValidatedSplitPart], rirs: list[MediaFile], noises: list[MediaFile], seed: int
) -> SplitData:
    fingerprints = [_compute_fingerprint(part, rirs, noises) for part in parts]
    parts = _prefix_speaker_names(parts)
    all_clips = [clip for part in parts for clip in part.all_clips]
    texts = [clip.text for clip in all_clips]
    return SplitData(
        clips=SerializedList(clip for part in parts for clip in part.clips),
        premixed=SerializedList(_shuffle_stratified(parts, seed)),
        sources=SerializedList(clip for part in parts for clip in _iter_sources(part)),
        rirs=SerializedList(rirs),
        noises=SerializedList(noises),
        speakers={speaker for part in parts for speaker in part.speakers},
        clip_count=sum(len({clip.audio.name for clip in part.all_clips}) for part in parts),
        fingerprint=fingerprints[0] if len(fingerprints) == 1 else hash_sequence(fingerprints),
        text_fingerprint=hash_sequence(texts) if any(texts) else None,
        origins=[part.source.origin for part in parts],
    )


def _iter_sources(part: ValidatedSplitPart) -> Iterable[Clip]:
    """Yield the longest copy of each source, since a mixture trims its sources to the shorter."""
    clips = (clip for mixture in part.premixed if mixture.has_reference for clip in mixture.clips)
    copies = group_by(clips, lambda clip: clip.audio.name)
    return (max(group, key=lambda clip: clip.audio.length) for group in copies.values())


def _compute_fingerprint(
    part: ValidatedSplitPart, rirs: list[MediaFile], noises: list[MediaFile]
) -> str:
    kinds = [[clip.audio for clip in part.all_clips], [clip.mouth for clip in part.all_clips]]
    kinds += [rirs, noises]
    values: list[object] = [[(file.name, file.digest) for file in files] for files in kinds]
    if part.premixed:
        values.append([(mixture.audio.name, mixture.audio.digest) for mixture in part.premixed])
        values.append([clip.speaker for clip in part.all_clips])
    return hash_sequence(values)


def _prefix_speaker_names(parts: list[ValidatedSplitPart]) -> list[ValidatedSplitPart]:
    """Prefix each speaker's name with its dataset's, if `parts` come from several datasets."""
    labels: dict[Path, str] = {}
    for number, part in enumerate(parts, start=1):
        name = part.source.name
        labels.setdefault(part.root, f"{name} {number}" if name in labels.values() else name)
    if len(labels) == 1:
        return parts

    def prefix_part(part: ValidatedSplitPart) -> ValidatedSplitPart:
        def prefix_clip(clip: Clip) -> Clip:
            return Clip(f"{labels[part.root]}/{clip.speaker}", *clip[1:])

        premixed = [m._replace(clips=tuple(map(prefix_clip, m.clips))) for m in part.premixed]
        return ValidatedSplitPart(part.source, list(map(prefix_clip, part.clips)), premixed)

    return list(map(prefix_part, parts))


def _shuffle_stratified(parts: list[ValidatedSplitPart], seed: int) -> list[PremixedMixture]:
    """Shuffle the mixtures, spreading each dataset's scenes with and without references evenly."""
    positions: list[tuple[float, bool, PremixedMixture]] = []
    for part in parts:
        for stratum in group_by(part.premixed, lambda mixture: str(mixture.has_reference)).values():
            by_name = {mixture.audio.name: mixture for mixture in stratum}
            for position, name in enumerate(shuffle_names(by_name, seed)):
                positions.append(
                    (position / len(by_name), not by_name[name].has_reference, by_name[name])
                )
    return [mixture for *_, mixture in sorted(positions, key=lambda position: position[:2])]
