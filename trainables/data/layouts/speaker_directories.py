"""The layout `<speaker>/.../<utterance>.wav`, with a mouth clip of the same name beside it."""

from collections.abc import Collection
from pathlib import Path

from ...common.files import group_by, index_by_stem, list_files, normalize_unicode
from ...media.decoding import AUDIO_SUFFIXES, MOUTH_SUFFIXES
from .base import ClipEntry, DatasetListing, Entry
from .parsing import normalize_whitespace, read_table


def list_corpus(root: Path, errors: list[str]) -> DatasetListing:
    relatives = list_files(root, errors)
    audios, mouths = (
        index_by_stem(relatives, AUDIO_SUFFIXES),
        index_by_stem(relatives, MOUTH_SUFFIXES),
    )
    if not any("/" in name for name in audios):
        errors.append(
            f"{root}: contains no <speaker>/<utterance>.wav or .flac, and no 2Mix or challenge "
            "tree; expected a directory with a subdirectory for each speaker, or a CSV manifest"
        )
        return DatasetListing(root, {})

    texts: dict[str, str] = {}
    for relative in relatives:
        if relative.lower() == "transcripts.csv":
            texts = _match_transcripts(_read_transcripts(root / relative, errors), audios)
    entries: list[Entry] = []
    prefix = str(root)
    for name in sorted(mouths | audios):
        speaker, nested, _ = name.partition("/")
        audio, mouth = audios.get(name), mouths.get(name)
        if not nested:
            errors.append(f"{prefix}/{audio or mouth}: is outside the speaker directories; move it")
        elif not mouth:
            errors.append(
                f"{prefix}/{audio}: has no mouth file (.mp4, .npz, .npy) of the same name"
            )
        elif not audio:
            errors.append(f"{prefix}/{mouth}: has no audio file (.wav, .flac) of the same name")
        else:
            text = texts.get(name) or None
            entries.append(ClipEntry(name, speaker, f"{prefix}/{audio}", f"{prefix}/{mouth}", text))
    return DatasetListing(root, {None: entries})


def _read_transcripts(path: Path, errors: list[str]) -> dict[str, str]:
    """Return the transcripts in `path` by `<speaker>/<utterance>`."""
    texts: dict[str, str] = {}
    for line, row in read_table(path, ("speaker", "utterance", "text"), (), errors):
        name = normalize_unicode(f"{row['speaker']}/{row['utterance']}").replace("\\", "/")
        if name.lower().endswith(AUDIO_SUFFIXES + MOUTH_SUFFIXES):
            name = name.rpartition(".")[0]
        text = normalize_whitespace(row["text"])
        if texts.setdefault(name, text) != text:
            errors.append(f"{path}, line {line}: has a second, different text for {name}")
    return texts


def _match_transcripts(texts: dict[str, str], names: Collection[str]) -> dict[str, str]:
    """Match `texts` to `names`.

    Directories and leading zeros may be omitted if that is unambiguous.
    """

    def get_short_name(name: str) -> str:
        return f"{name.partition('/')[0].lstrip('0')}/{name.rpartition('/')[2].lstrip('0')}"

    unmatched = group_by((name for name in texts if name not in names), get_short_name)
    clips = group_by(names, get_short_name) if unmatched else {}
    return {
        clips[key][0]: texts[rows[0]]
        for key, rows in unmatched.items()
        if len(rows) == len(clips.get(key, ())) == 1 and rows[0].count("/") == 1
    } | texts
