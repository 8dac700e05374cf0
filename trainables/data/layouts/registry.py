"""Detects a dataset's layout."""

from pathlib import Path

from .avse_challenge import list_challenge
from .base import DatasetListing
from .csv_manifest import list_manifest
from .speaker_directories import list_corpus
from .two_mix import list_two_mix
from .two_mix_json import list_two_mix_lists

# Each returns None for a path of another layout. The default is one directory per speaker.
LAYOUTS = (list_two_mix_lists, list_manifest, list_two_mix, list_challenge)


def list_dataset(path: Path, errors: list[str]) -> DatasetListing:
    """List the dataset at `path`, and append any errors in its layout to `errors`."""
    for layout in LAYOUTS:
        if listing := layout(path, errors):
            return listing
    return list_corpus(path, errors)
