"""Derives the index of an entry of `evaluate.test_sets` from the study's index."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ....search_spaces.errors import BadInput
from ...common.allocator import disable_gc
from ...common.files import hash_sequence
from ..clips import SerializedList
from ..settings import DataSettings, TestSetData
from .description import describe_scenes
from .index import DataIndex, build_validation_error
from .leakage import Overlap, find_overlap, list_validation_leaks, remove_validation_overlap
from .rir_noise import SOUND_KINDS, index_sounds
from .split_data import SplitData, merge_split_parts, validate_splits
from .splits import assign_splits, list_source, select_held_out_entries


def build_test_set_index(index: DataIndex, settings: TestSetData, cache: Path) -> DataIndex:
    """Return `index`, which is that of `settings.base`, with the test set as its test split.

    Training and validation stay as they are, so any overlap with them raises BadInput.
    """
    split_data, overlap, errors = index.splits["test"], index.overlap, []
    if settings.test_set.path:
        with disable_gc():
            split_data, overlap = _index_dataset(settings.test_set.path, settings.base, cache)
    if split_data.premixed and settings.test_set.get_scene_overrides():
        origins = [f"{origin}, mixed anew from its sources" for origin in split_data.origins]
        split_data = replace(split_data.to_remixed(), origins=origins)
    if split_data.clips or not split_data.premixed:
        if not split_data.has_mixable_speakers(settings.max_talkers):
            raise BadInput(
                f"{' and '.join(split_data.origins)}: too few speakers with clean clips to mix "
                f"{settings.max_talkers} talkers"
            )
        rirs, noises = (index_sounds(k, settings, cache, errors, "")["test"] for k in SOUND_KINDS)
        sounds = [[(file.name, file.digest) for file in files] for files in (rirs, noises)]
        fingerprint = split_data.fingerprint
        fingerprint = hash_sequence([fingerprint, *sounds]) if any(sounds) else fingerprint
        split_data = replace(
            split_data,
            rirs=SerializedList(rirs),
            noises=SerializedList(noises),
            fingerprint=fingerprint,
        )
    if errors:
        raise build_validation_error(errors, cache)
    return replace(index, splits={**index.splits, "test": split_data}, overlap=overlap)


def describe_test_set(index: DataIndex, settings: DataSettings) -> dict[str, Any]:
    """Return the report's description of the test split of `index`."""
    split_data = index.splits["test"]
    published_count, simulated_count = index.count_mixtures(settings, "test")
    scenes = describe_scenes(settings, index.get_ratio_range(settings, "test"))
    return {
        "origins": split_data.origins,
        "mixtures": published_count + simulated_count,
        "speakers": len(split_data.speakers),
        "mixing": scenes if simulated_count else "",
        "speakers_seen": index.overlap.test_speakers_seen,
    }


def _index_dataset(source: str, base: DataSettings, cache: Path) -> tuple[SplitData, Overlap]:
    errors: list[str] = []
    entries, listing = (
        assign_splits(base, cache, errors, []),
        list_source("path", source, cache, errors),
    )
    if errors or not listing.parts:
        raise build_validation_error(errors or [f"path: {source} contains no clips"], cache)
    # A dataset of the study's own test split contributes the same entries here.
    own_entries = [part for part in entries["test"] if part.listing.root == listing.root]
    parts = remove_validation_overlap(
        validate_splits(entries, base, cache, errors), base, errors, []
    )
    if own_entries:
        parts["test"] = [part for part in parts["test"] if part.root == listing.root]
    else:
        entries["test"] = [select_held_out_entries(source, listing, "test")]
        parts["test"] = validate_splits(entries, base, cache, errors)["test"]
    overlap = find_overlap(parts, base, errors)
    if not base.allow_validation_overlap:
        errors += list_validation_leaks(parts)
    if errors:
        raise build_validation_error(errors, cache)
    return merge_split_parts(parts["test"], [], [], base.seed), overlap
