"""Removes a study's truncated stage files, so that they are computed again."""

import io
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

from ...trainables.common.logs import logger
from .filesystem import DamagedFileError, LocalFileSystem
from .stage_store import CHECKPOINT, HISTORY, IDENTITY, MARKER, VERSIONS, WEIGHTS

_PARQUET_MAGIC = b"PAR1"


def repair_stages(store: LocalFileSystem, stage_directories: Iterable[str]) -> None:
    """Delete or rebuild the truncated files in `stage_directories`.

    Raises DamagedFileError for a truncated history that has no checkpoint to restore it from.
    """
    for stage_directory in stage_directories:
        directory = store.root / stage_directory
        paths = sorted(directory.glob("[!.]*"))  # sorted, so a checkpoint precedes its history
        for path in filter(_is_truncated, paths):
            if path.name == HISTORY:
                store.write_json(f"{stage_directory}/{HISTORY}", _read_history(directory))
            else:
                path.unlink()
                if path.name not in (CHECKPOINT, WEIGHTS, IDENTITY, VERSIONS):
                    (directory / MARKER).unlink(missing_ok=True)
            logger.warning(f"{path} was damaged, and is recomputed if needed.")


def is_intact_archive(content: bytes) -> bool:
    """Check the CRC of each member of a file that `torch.save` wrote."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return False


def _is_truncated(path: Path) -> bool:
    """Check the end of `path`, where JSON, Parquet and ZIP files have a terminator or an index."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".parquet":
            return not path.read_bytes()[len(_PARQUET_MAGIC) :].endswith(_PARQUET_MAGIC)
        elif path.suffix in (".pt", ".npz"):
            with path.open("rb") as file:
                return not zipfile.is_zipfile(file)
    except FileNotFoundError:  # another study has just deleted it
        return False
    except ValueError:
        return True
    return False


def _read_history(directory: Path) -> list[dict[str, float]]:
    import torch

    if not (directory / CHECKPOINT).exists():
        raise DamagedFileError(str(directory / HISTORY), "delete its directory to train it again")
    return torch.load(directory / CHECKPOINT, map_location="cpu", weights_only=True)["history"]
