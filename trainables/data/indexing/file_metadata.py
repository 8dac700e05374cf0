"""Hashes and inspects files, with a cache for those that have not changed."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any, Literal

from ...common.files import hash_sequence, write_atomically
from ...common.progress import track_progress
from ...media.decoding import read_audio, read_mouth
from ..clips import MAX_CLIP_FRAMES
from .header_parsing import MediaInfo, probe_audio, probe_face, probe_mouth, probe_rir

Records = dict[str, list[Any]]

METADATA_VERSION = 4  # increment when a probe changes what it accepts or returns

DECODE_SAMPLE_SIZE = 256  # evenly spaced new files are fully decoded, to detect a systematic error
FILES_PER_BATCH = 64
MIN_FILES_FOR_PROGRESS = 1000

MediaKind = Literal["audio", "mouths", "rooms", "faces"]

# The header probe of each kind, and its decoder if the probe does not read everything.
_READERS: dict[
    MediaKind, tuple[Callable[[str, bytes], MediaInfo], Callable[[Path], object] | None]
] = {
    "audio": (probe_audio, read_audio),
    "mouths": (probe_mouth, read_mouth),
    "rooms": (probe_rir, None),
    "faces": (probe_face, None),  # decoded during cropping
}


class FileMetadataCache:
    """Caches file metadata as a JSON line per batch, so an interruption loses little."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.records: Records = {}
        written_count = 0
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):  # a line truncated by a kill
                batch = json.loads(line)
                written_count += len(batch)
                self.records |= batch
        if written_count > 2 * len(self.records):
            with write_atomically(path, sync=False) as file:
                file.write(json.dumps(self.records).encode())

    def add_records(self, batch: Records) -> None:
        self.records |= batch
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps(batch)}".encode())


def inspect_files(
    kind: MediaKind, root: Path, paths: Iterable[str], cache: Path, errors: list[str]
) -> Records:
    """Return the `MediaFile` fields from `digest` on, by path.

    Unusable files are added to `errors`.
    """
    metadata_cache = FileMetadataCache(
        cache / "files" / f"{kind}-{hash_sequence([METADATA_VERSION, str(root)])}.jsonl"
    )
    records: Records = {}
    stale: dict[str, list[int]] = {}
    for path in dict.fromkeys(paths):
        try:
            stat = os.stat(path)  # noqa: PTH116 (a Path for each is 3 times slower)
        except (OSError, ValueError) as error:
            is_missing = isinstance(error, FileNotFoundError)
            errors.append(f"{path}: {'is missing' if is_missing else _format_read_error(error)}")
            continue
        signature = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        if (record := metadata_cache.records.get(path)) and record[: len(signature)] == signature:
            records[path] = record[len(signature) :]
        else:
            stale[path] = signature

    stale_paths = list(stale)
    sample = set(stale_paths[:: len(stale_paths) // (DECODE_SAMPLE_SIZE + 1) + 1])
    batches = list(batched(stale_paths, FILES_PER_BATCH))

    def inspect_batch(batch: Sequence[str]) -> dict[str, list[Any] | str]:
        return {path: _inspect_file(kind, path, path in sample) for path in batch}

    title = f"Reading the {kind} of {root.name}"
    with track_progress(
        title, len(stale_paths), len(stale_paths) >= MIN_FILES_FOR_PROGRESS
    ) as advance:
        for outcomes in map_in_threads(inspect_batch, batches):
            usable = {path: info for path, info in outcomes.items() if isinstance(info, list)}
            metadata_cache.add_records({path: stale[path] + info for path, info in usable.items()})
            records |= usable
            errors += [
                f"{path}: {reason}" for path, reason in outcomes.items() if path not in usable
            ]
            advance(len(outcomes))
    return records


def map_in_threads[T, U](function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """Map `function` over `items` in threads. Reading, hashing and decoding release the GIL."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        yield from pool.map(function, items)


def _inspect_file(kind: MediaKind, path: str, should_decode: bool) -> list[Any] | str:
    probe, decode = _READERS[kind]
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = file.read()
        info = probe(path, content)
        # An overlong clip is rejected later, without decoding.
        is_too_long = kind == "mouths" and info.length > MAX_CLIP_FRAMES
        if should_decode and decode and not is_too_long:
            decode(Path(path))
        digest = hashlib.sha256(content).hexdigest()
        digest = hash_sequence([digest, info.decoder_version]) if info.decoder_version else digest
        return [digest, *info, zlib.crc32(content)]
    except Exception as error:  # each decoder raises its own exception types
        return _format_read_error(error)


def _format_read_error(error: Exception) -> str:
    cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
    return f"cannot be read: {cause}"
