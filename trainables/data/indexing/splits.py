"""Assigns the entries of each dataset to training, validation and test, by their names."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..layouts.base import ClipEntry, DatasetListing, Entry, MixtureEntry, get_clips
from ..layouts.registry import list_dataset
from ..settings import HELD_OUT, SPLITS, SYNTHETIC, DataSettings, Split
from ..synthetic import get_synthetic_corpus
from .partitioning import get_speakers, hold_out_mixtures, select_half, split_clips

# A dataset that is given for a split contributes the first of these splits that it has.
_PREFERENCES: dict[Split, tuple[Split | None, ...]] = {
    "validation": ("validation", None, "test", "train"),
    "test": ("test", None, "validation", "train"),
}


@dataclass(frozen=True)
class SplitEntries:
    """The entries that one dataset contributes to one split."""

    listing: DatasetListing
    name: str
    origin: str  # a description for the report
    entries: list[Entry]
    is_in_data_path: bool


EntriesBySplit = dict[Split, list[SplitEntries]]


def assign_splits(
    settings: DataSettings, cache: Path, errors: list[str], changes: list[str]
) -> EntriesBySplit:
    """Return the entries of each split.

    `changes` gets each difference from avsweep 0.2.0's splits.
    """
    keys = {
        source: key
        for key in ("test", "validation", "path")
        for source in settings.get_sources(key)
    }
    listings = {
        source: list_source(f"data.{key}", source, cache, errors) for source, key in keys.items()
    }
    path_listings = {source: listings[source] for source in settings.get_sources("path")}
    # Training clips are held out only for a split that no dataset provides.
    provided = {split_name for listing in path_listings.values() for split_name in listing.parts}
    by_split: EntriesBySplit = {split: [] for split in SPLITS}
    joint_speakers = find_joint_speakers(path_listings.values(), settings, changes)
    for source, listing in path_listings.items():
        served_splits: list[Split] = [
            s for s in HELD_OUT if source in (settings.get_sources(s) or [source])
        ]
        missing_splits: list[Split] = [s for s in served_splits if provided.isdisjoint({s, None})]
        name = _get_dataset_name(source, listing)
        dataset_splits = _split_dataset(
            listing, name, served_splits, missing_splits, settings, joint_speakers
        )
        for split, (origin, entries) in dataset_splits.items():
            if entries or not joint_speakers:
                by_split[split].append(SplitEntries(listing, name, origin, entries, True))
        if None in listing.parts and not _contains_single_clips(listing.parts[None]):
            errors.append(
                f"data.path: {source} contains premixed mixtures and no training split; use it as "
                "data.validation or data.test"
            )
    for split in HELD_OUT:
        for source in settings.get_sources(split):
            listing = listings[source]
            if listing.parts and not any(p.listing is listing for p in by_split[split]):
                by_split[split].append(select_held_out_entries(source, listing, split))
    by_split["validation"] = [
        replace(group, entries=[entry for entry in group.entries if _has_reference(entry)])
        for group in by_split["validation"]
    ]
    if not errors:  # otherwise a split may be empty only because its entries were rejected
        errors += filter(None, (check_split_not_empty(split, by_split[split]) for split in SPLITS))
    by_split = drop_held_out_speakers(_divide_shared_entries(by_split, settings), settings, changes)
    return replace_leaking_validation(by_split, settings, errors, changes)


def select_held_out_entries(source: str, listing: DatasetListing, split: Split) -> SplitEntries:
    """Return what a dataset that is given for the held-out `split` alone contributes to it."""
    split_name: Split | None = min(listing.parts, key=_PREFERENCES[split].index)
    name = _get_dataset_name(source, listing)
    origin = _describe_origin(listing, name, split_name)
    return SplitEntries(listing, name, origin, listing.parts[split_name], False)


def list_source(key: str, source: str, cache: Path, errors: list[str]) -> DatasetListing:
    path = (
        get_synthetic_corpus(cache.absolute()) if source == SYNTHETIC else Path(source).absolute()
    )
    if path.exists():
        return list_dataset(path, errors)
    errors.append(f"{key}: {source} is missing")
    return DatasetListing(path, {})


def _get_dataset_name(source: str, listing: DatasetListing) -> str:
    return source if source == SYNTHETIC else listing.root.name


def _describe_origin(listing: DatasetListing, name: str, split_name: Split | None) -> str:
    if split_name is None:
        return f"all of {name}"
    return f"the {'published ' if listing.has_official_splits else ''}{split_name} split of {name}"


def _contains_single_clips(entries: list[Entry]) -> bool:
    return all(isinstance(entry, ClipEntry) for entry in entries[:1])


def _has_reference(entry: Entry) -> bool:
    return not isinstance(entry, MixtureEntry) or entry.has_reference


def _split_dataset(
    listing: DatasetListing,
    name: str,
    served_splits: list[Split],
    missing_splits: list[Split],
    settings: DataSettings,
    joint_speakers: Iterable[str],
) -> dict[Split, tuple[str, list[Entry]]]:
    """Return the origin and the entries of each split that a dataset of `data.path` contributes."""
    parts = listing.parts
    result: dict[Split, tuple[str, list[Entry]]] = {
        split: (_describe_origin(listing, name, split), parts[split])
        for split in SPLITS
        if split in parts and split in ("train", *served_splits)
    }
    source_split, held_out = (None, served_splits) if None in parts else ("train", missing_splits)
    if source_split in parts and _contains_single_clips(parts[source_split]):
        origin = _describe_origin(listing, name, source_split)
        if held_out:
            origin = f"{origin if source_split else name}, split by {settings.split_by}"
        for split, entries in split_clips(
            parts[source_split], settings, held_out, joint_speakers
        ).items():
            result[split] = origin, entries
    return result


def check_split_not_empty(split: Split, by_split: list[SplitEntries]) -> str | None:
    if split == "train" and not by_split:
        return (
            "data.path: has no training split; set it to training data, and use this dataset as "
            "data.validation or data.test"
        )
    if not by_split:
        return f"data.path: has no {split} split; set it to the whole dataset, or set data.{split}"
    if all(p.listing.has_official_splits and not p.entries for p in by_split):
        return (
            f"data.{split}: {by_split[0].origin} has no scene with clean sources (s1.wav, "
            "s2.wav), which validation needs; use it as data.test"
        )
    return None


def _divide_shared_entries(by_split: EntriesBySplit, settings: DataSettings) -> EntriesBySplit:
    """Divide the entries that were given for both validation and test equally between them."""
    validation = {entry.audio for p in by_split["validation"] for entry in p.entries}
    shared = [entry for p in by_split["test"] for entry in p.entries if entry.audio in validation]
    test_paths = select_half(shared, settings)
    if not test_paths:
        return by_split
    removed = {
        "train": set(),
        "validation": test_paths,
        "test": {entry.audio for entry in shared} - test_paths,
    }

    def remove_entries(group: SplitEntries, split: Split) -> SplitEntries:
        entries = [entry for entry in group.entries if entry.audio not in removed[split]]
        if len(entries) == len(group.entries):
            return group
        origin = f"{group.origin}, divided between validation and test"
        return replace(group, entries=entries, origin=origin)

    return {split: [remove_entries(p, split) for p in by_split[split]] for split in SPLITS}


def find_joint_speakers(
    listings: Iterable[DatasetListing], settings: DataSettings, changes: list[str]
) -> set[str]:
    """Return all speakers of the unsplit datasets if two of them share a name, else none.

    This and the next two functions append a sentence to `changes` if they alter the splits.
    """
    if settings.split_by != "speaker":
        return set()
    counts = Counter(name for group in listings for name in get_speakers(group.parts.get(None, [])))
    if not (shared_count := sum(count > 1 for count in counts.values())):
        return set()
    changes.append(
        f"The sets of data.path share {shared_count:,} speaker names, so they were split together."
    )
    return set(counts)


def drop_held_out_speakers(
    parts: EntriesBySplit, settings: DataSettings, changes: list[str]
) -> EntriesBySplit:
    """Drop the entries of a speaker whom another set of `data.path` holds out for a later split."""
    joined_roots = {p.listing.root for group in parts.values() for p in group if p.is_in_data_path}
    if settings.split_by != "speaker" or len(joined_roots) < 2:
        return parts
    separated: EntriesBySplit = {split: [] for split in SPLITS}
    later_parts: list[SplitEntries] = []
    dropped_count = 0
    for split in reversed(SPLITS):
        for part in parts[split]:
            others = (
                p
                for p in later_parts
                if part.is_in_data_path and p.listing.root != part.listing.root
            )
            held_out = get_speakers(entry for other in others for entry in other.entries)
            entries = [e for e in part.entries if held_out.isdisjoint(get_speakers([e]))]
            dropped_count += len(part.entries) - len(entries)
            if entries or not part.entries:
                separated[split].append(replace(part, entries=entries))
        later_parts += [part for part in separated[split] if part.is_in_data_path]
    if dropped_count:
        changes.append(
            f"{dropped_count:,} clips or mixtures were left out, since another set of data.path "
            "holds out a speaker of the same name."
        )
    return separated


def replace_leaking_validation(
    parts: EntriesBySplit, settings: DataSettings, errors: list[str], changes: list[str]
) -> EntriesBySplit:
    """Replace a published validation split that has test clips by held-out speakers."""
    if settings.allow_validation_overlap:
        return parts
    train, validation = list(parts["train"]), []
    for part in parts["validation"]:
        root = part.listing.root
        test_clips = {
            name for p in parts["test"] if p.listing.root == root for name in _get_names(p.entries)
        }
        shared_count = len(test_clips & _get_names(part.entries))
        index = next((i for i, p in enumerate(train) if p.listing.root == root), None)
        if not (part.listing.has_official_splits and shared_count) or index is None:
            validation.append(part)
            continue
        remaining, held_out = hold_out_mixtures(train[index].entries, settings)
        held_out = [entry for entry in held_out if test_clips.isdisjoint(_get_names([entry]))]
        cause = (
            f"The published validation split of {part.name} contains {shared_count:,} test clips"
        )
        if not (remaining and held_out):
            errors.append(
                f"data.path: {cause}, and training has too few speakers to hold some out; set "
                "data.validation to another dataset"
            )
        changes.append(
            f"{cause}, so validation was held out of the training speakers instead, which "
            f"leaves {len(remaining):,} of {len(train[index].entries):,} training mixtures."
        )
        origin = train[index].origin
        validation.append(replace(part, entries=held_out, origin=f"held out of {origin}"))
        origin = f"{origin}, without the validation speakers"
        train[index] = replace(train[index], entries=remaining, origin=origin)
    return {"train": train, "validation": validation, "test": parts["test"]}


def _get_names(entries: Iterable[Entry]) -> set[str]:
    return {clip.name for entry in entries for clip in get_clips(entry)}
