"""A CSV file with the columns `audio`, `video` and `speaker`, and optionally `split` and `text`."""

import os
import re
from pathlib import Path

from ...common.files import normalize_unicode
from ..settings import Split
from .base import SPLIT_NAMES, ClipEntry, DatasetListing, Entry
from .parsing import normalize_whitespace, read_table

_REQUIRED = ("audio", "video", "speaker")
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+")  # as Excel rewrites an LRS video id

Row = dict[str, str]


def list_manifest(path: Path, errors: list[str]) -> DatasetListing | None:
    if path.is_dir():
        return None
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        errors.append(
            f'{path}: is neither a directory nor a CSV manifest; save a spreadsheet as "CSV UTF-8"'
        )
        return DatasetListing(path, {})

    error_count = len(errors)
    speakers = _read_rows(path, errors)
    if not speakers and len(errors) == error_count:
        errors.append(f"{path}: lists no clips")
    parts: dict[Split | None, list[Entry]] = {}
    for speaker, rows in speakers.items():
        # Named as in a corpus directory, so that the same clips get the same split and fingerprint.
        directory = os.path.commonpath([row["audio"].rpartition("/")[0] or "/" for row in rows])
        for row in rows:
            relative = row["audio"].removeprefix(directory).lstrip("/")
            name = normalize_unicode(f"{speaker}/{relative.rpartition('.')[0] or relative}")
            text = normalize_whitespace(row.get("text", "")) or None
            entry = ClipEntry(name, speaker, row["audio"], row["video"], text)
            parts.setdefault(SPLIT_NAMES.get(row.get("split", "").lower()), []).append(entry)
    if None in parts and len(parts) > 1:
        blank = parts.pop(None)
        errors += [
            f"{path}: has no split for {entry.audio}, although other rows have one"
            for entry in blank
        ]
    return DatasetListing(
        path, {part: sorted(entries, key=lambda e: e.name) for part, entries in parts.items()}
    )


def _read_rows(path: Path, errors: list[str]) -> dict[str, list[Row]]:
    """Return the valid rows by speaker, with absolute paths."""
    speakers: dict[str, list[Row]] = {}
    spellings: dict[str, str] = {}
    lines: dict[str, int] = {}
    directory = str(path.parent)
    for line, row in read_table(path, _REQUIRED, ("split", "text"), errors):
        message, speaker = (
            _validate_row(row),
            normalize_unicode(normalize_whitespace(row["speaker"])),
        )
        for column in ("audio", "video"):
            raw_path = row[column].replace("\\", "/")
            row[column] = os.path.normpath(
                raw_path if raw_path[:1] == "/" else f"{directory}/{raw_path}"
            )
        if not message and (first := lines.setdefault(row["audio"], line)) != line:
            message = f"repeats the audio of line {first}"
        if not message and (other := spellings.setdefault(speaker.casefold(), speaker)) != speaker:
            message = f"the speaker {speaker!r} is spelled {other!r} above"
        if message:
            errors.append(f"{path}, line {line}: {message}")
        else:
            speakers.setdefault(speaker, []).append(row)
    return speakers


def _validate_row(row: Row) -> str | None:
    if empty := [column for column in _REQUIRED if not row[column]]:
        return f"has no {' and no '.join(empty)}"
    if row.get("split") and row["split"].lower() not in SPLIT_NAMES:
        return f"split must be train, validation or test, got {row['split']!r}"
    if _ROUNDED_NUMBER.fullmatch(row["speaker"]):
        return (
            f"the speaker {row['speaker']} is a number that a spreadsheet has rounded; format the "
            "column as text and enter it again"
        )
    return None
