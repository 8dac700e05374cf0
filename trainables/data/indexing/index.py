"""Builds the index of a study's data: lists, validates, splits and fingerprints it."""

import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....search_spaces.errors import BadInput
from ....search_spaces.formatting import format_count
from ...common.allocator import disable_gc
from ...common.files import group_by, hash_sequence
from ...common.logs import logger
from ..settings import (
    DEFAULT_RATIO_DB,
    HELD_OUT,
    SPLITS,
    SYNTHETIC,
    DataSettings,
    Split,
    TestSetData,
)
from .description import describe_mixing
from .leakage import Overlap, find_overlap, remove_validation_overlap
from .rir_noise import SOUND_KINDS, get_sound_directory, index_sounds
from .split_data import SplitData, merge_split_parts, validate_splits
from .splits import assign_splits

# By default, a split simulates one mixture per clip, within these bounds.
MIXTURE_BOUNDS = {"validation": (24, 1000), "test": (48, 3000)}

MAX_ERRORS_PER_KIND = 50

_CAUSE = re.compile(r": ([a-z]+(?: [a-z]+){0,2})")


@dataclass(frozen=True)
class DataIndex:
    """The validated clips of each split. Settings with the same `get_index_key` share one index."""

    splits: dict[Split, SplitData]
    names: list[str]  # of the data sets
    overlap: Overlap
    notes: list[str]  # from the layouts, for the report
    changes: list[str]  # how the splits and the decoding differ from those of avsweep 0.2.0
    has_speaker_names: bool  # training and test come from one dataset that names its speakers
    max_ratio_db: float  # of the published training mixtures

    @property
    def training_clips(self) -> int:
        """The examples per epoch. A published mixture counts as one, with or without remixing."""
        return len(self.splits["train"].clips) + len(self.splits["train"].premixed)

    @property
    def lip_features(self) -> int | None:
        """The width of precomputed features, or None if the mouth files contain pixels."""
        train = self.splits["train"]
        return (train.clips or train.sources)[0].mouth.features

    def count_mixtures(self, settings: DataSettings, split: Split) -> tuple[int, int]:
        """Return the numbers of published and of simulated mixtures in the held-out `split`."""
        split_data, (min_count, max_count) = self.splits[split], MIXTURE_BOUNDS[split]
        premixed = len(split_data.premixed)
        drawn = min(max(len(split_data.clips), min_count), max_count) if split_data.clips else 0
        if requested := settings.test_mixtures if split == "test" else settings.validation_mixtures:
            premixed = min(premixed, math.ceil(requested * premixed / (premixed + drawn)))
            drawn = requested - premixed if drawn else 0
        return premixed, drawn

    def get_ratio_range(self, settings: DataSettings, split: Split) -> tuple[float, float]:
        """Return the range of talker ratios.

        By default, remixing covers the published mixtures' range.
        """
        settings = settings.apply_training_overrides() if split == "train" else settings
        if settings.ratio_db:
            return settings.ratio_db
        if split == "train" and settings.should_remix and self.max_ratio_db > DEFAULT_RATIO_DB[1]:
            return -(limit := float(math.ceil(self.max_ratio_db))), limit
        return DEFAULT_RATIO_DB

    def select_training_data(self, settings: DataSettings) -> SplitData:
        """Return what training samples from, or raise BadInput if it cannot be mixed."""
        fraction, overrides = settings.training.fraction, settings.training.get_scene_overrides()
        settings, split_data = settings.apply_training_overrides(), self.splits["train"]
        if fraction < 1:
            split_data = split_data.select_fraction(fraction, settings.seed)
        if split_data.premixed and settings.should_remix:
            split_data = split_data.to_remixed()
        elif (
            not split_data.clips
            and settings.model_copy(update={"remix": None}).should_remix
            and overrides
        ):
            raise BadInput(
                f"data.training.{min(overrides)} cannot apply to published mixtures with "
                "data.remix=false; remove one of the two"
            )
        if split_data.clips and not split_data.has_mixable_speakers(settings.max_talkers):
            raise BadInput(
                f"data.training: {format_count(len(split_data.clips), 'clip')} at fraction="
                f"{fraction:g} contain too few speakers to mix {settings.max_talkers} talkers"
            )
        return split_data

    def check_has_pixels(self, key: str, degradations: Iterable[str]) -> None:
        """Raise BadInput if the setting `key` requests `degradations` of precomputed features."""
        if self.lip_features and (kinds := ", ".join(degradations)):
            raise BadInput(
                f"{key}: the mouth files contain precomputed features, and video degradation "
                f"requires pixels; disable {kinds}, which the preset may have set"
            )

    def get_split_identity(self, settings: DataSettings, split: Split) -> dict[str, Any]:
        """Return the inputs that determine the examples of `split`, as JSON without paths."""
        split_data = self.splits[split]
        identity: dict[str, Any] = {"files": split_data.fingerprint}
        fields, is_simulated = set(), bool(split_data.clips)
        if split == "train":
            settings = settings.apply_training_overrides()
            if settings.training.fraction < 1:
                identity["fraction"] = [settings.training.fraction, settings.seed]
            self.check_has_pixels("data.damage", (kind for kind, p in settings.damage if p))
            fields |= set() if self.lip_features else {"augment_lips", "damage"}
            identity["segment_frames"] = settings.segment_frames
            if split_data.premixed:
                identity["remix"] = settings.should_remix
                is_simulated |= settings.should_remix
        else:
            fields |= {"seed"}
            identity["mixtures"] = sum(self.count_mixtures(settings, split))
        if is_simulated:
            identity["ratio_db"] = list(self.get_ratio_range(settings, split))
            fields |= {"talkers"} | ({"snr_db"} if settings.noise else set())
            for kind, source in (("rirs", settings.rirs), ("noise", settings.noise)):
                identity[kind] = "files" if get_sound_directory(source) else source
        return identity | settings.model_dump(mode="json", include=fields)

    def describe_data(self, settings: DataSettings) -> dict[str, Any]:
        """Return the report's description of the data."""
        splits = self.splits
        origins = {split: splits[split].origins for split in SPLITS}
        default_origin = [f"{self.names[0]}, split by {settings.split_by}"]
        notes = [*self.notes, *self.overlap.notes]
        for split in HELD_OUT:
            used, published = self.count_mixtures(settings, split)[0], len(splits[split].premixed)
            if used < published:
                notes.append(f"Of {published:,} published {split} mixtures, {used:,} were scored.")
        return {
            "name": " + ".join(self.names),
            "synthetic": SYNTHETIC
            in (*settings.get_sources("path"), *settings.get_sources("test")),
            "split_by": settings.split_by,
            "test_speakers_seen": self.overlap.test_speakers_seen,
            "speakers_identified": self.has_speaker_names,
            "fingerprints": {split: splits[split].fingerprint for split in SPLITS},
            "clips": {split: splits[split].clip_count for split in SPLITS},
            "speakers": {split: len(splits[split].speakers) for split in SPLITS},
            "mixtures": {split: sum(self.count_mixtures(settings, split)) for split in HELD_OUT},
            "mixing": describe_mixing(splits, settings, self.get_ratio_range(settings, "train")),
            "referenced": {s: bool(splits[s].clips or splits[s].sources) for s in SPLITS},
            "transcribed": {split: bool(splits[split].text_fingerprint) for split in SPLITS},
            "origins": {}
            if all(group == default_origin for group in origins.values())
            else origins,
            "notes": notes,
        }


def get_index_key(settings: DataSettings) -> Hashable:
    """Return the settings that the index of `settings` depends on."""
    if isinstance(settings, TestSetData):
        return get_index_key(settings.base), settings.test_set.model_dump_json(exclude_unset=True)
    training = settings.apply_training_overrides()
    return (
        *map(settings.get_sources, ("path", *HELD_OUT)),
        settings.split_by,
        settings.seed,
        settings.validation_share,
        settings.test_share,
        settings.allow_validation_overlap,
        settings.max_talkers,
        *map(get_sound_directory, (settings.rirs, settings.noise, training.rirs, training.noise)),
    )


def build_data_index(settings: DataSettings, cache: Path) -> DataIndex:
    """Build the index, or raise one BadInput that lists every error. Studies may share `cache`."""
    with disable_gc():  # indexing allocates millions of tuples and no cycles
        index = _build_index(settings, cache)
    for note in index.overlap.notes:
        logger.warning(note)
    return index


def _build_index(settings: DataSettings, cache: Path) -> DataIndex:
    errors: list[str] = []
    changes: list[str] = []
    entries = assign_splits(settings, cache, errors, changes)
    parts = validate_splits(entries, settings, cache, errors)
    parts = remove_validation_overlap(parts, settings, errors, changes)
    overlap = find_overlap(parts, settings, errors)
    rirs, noises = (index_sounds(kind, settings, cache, errors) for kind in SOUND_KINDS)
    training = settings.apply_training_overrides()
    for kind, sounds in zip(SOUND_KINDS, (rirs, noises), strict=True):
        if getattr(training, kind) != getattr(settings, kind):
            sounds["train"] = index_sounds(kind, training, cache, errors, "data.training.")["train"]
    if errors:
        raise build_validation_error(errors, cache)
    splits: dict[Split, SplitData] = {}
    for split, group in parts.items():
        is_simulated = split == "train" or any(part.clips for part in group)
        sounds = (rirs[split], noises[split]) if is_simulated else ([], [])
        splits[split] = merge_split_parts(group, *sounds, settings.seed)
    all_parts = [part for group in entries.values() for part in group]
    names = {part.listing.root: part.name for part in all_parts}
    notes = [*dict.fromkeys(note for part in all_parts for note in part.listing.notes), *changes]
    mouths = {
        clip.mouth.path: clip.mouth
        for group in parts.values()
        for s in group
        for clip in s.all_clips
    }
    if blank_count := sum(mouth.is_blank for mouth in mouths.values()):
        notes.append(
            f"{blank_count:,} of {len(mouths):,} faces are black or have no landmarks, "
            "and count as missing video."
        )
    if revised := [path for path, mouth in mouths.items() if mouth.decoder_version]:
        changes.append(f"{len(revised):,} mouth clips now decode differently, as {revised[0]}.")
    listings = [part.listing for part in entries["train"] + entries["test"]]
    has_speaker_names = (
        len({group.root for group in listings}) == 1 and listings[0].has_speaker_names
    )
    max_ratio_db = max(part.listing.max_ratio_db for part in entries["train"])
    return DataIndex(
        splits, list(names.values()), overlap, notes, changes, has_speaker_names, max_ratio_db
    )


def build_validation_error(errors: list[str], cache: Path) -> BadInput:
    """Return one BadInput for `errors`.

    Beyond a limit for each kind, they are written to a file.
    """
    errors = list(dict.fromkeys(errors))
    kinds = group_by(errors, lambda message: "".join(_CAUSE.findall(message)[:1]))
    lines = [message for kind in kinds.values() for message in kind[:MAX_ERRORS_PER_KIND]]
    if omitted_count := len(errors) - len(lines):
        path = cache.absolute() / f"errors-{hash_sequence(errors)[:8]}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([*errors, ""]), "utf-8", "backslashreplace")
        lines.append(f"and {omitted_count:,} more of these kinds; {path} lists all")
    count = "1 error" if len(errors) == 1 else f"{len(errors):,} errors"
    return BadInput("\n  ".join([f"The data has {count}:", *lines]))
