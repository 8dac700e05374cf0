"""The file system interface, and its implementation for a local directory."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...search_spaces.errors import BadInput
from ...trainables.common.files import write_atomically

S3_SCHEME = "s3://"


class StorageError(BadInput):
    """The storage has failed, so other stages would fail too."""


class DamagedFileError(StorageError):
    def __init__(self, uri: str, hint: str = "restore it from a backup, or delete it") -> None:
        super().__init__(uri, hint)

    def __str__(self) -> str:
        return "{} is truncated or damaged; {}".format(*self.args)


class FileInfo(NamedTuple):
    size: int
    modified: float
    version: str  # changes with the content


class FileSystem(ABC):
    """Files under a root. Names are relative, with forward slashes. Writes are atomic."""

    @abstractmethod
    def get_uri(self, name: str = "") -> str: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None: ...

    @abstractmethod
    def list_files(self, directory: str = "") -> dict[str, FileInfo]:
        """Return the files at any depth below `directory`, by their names relative to the root."""

    @abstractmethod
    def list_directories(self, directory: str) -> set[str]:
        """Return the base names of the immediate subdirectories of `directory`."""

    def invalidate_cache(self, directory: str) -> None:  # noqa: B027
        """Discard cached metadata of `directory`, which another process has changed."""

    def refresh_directory(self, directory: str) -> None:
        """Make another machine's recent writes to `directory` visible to this process."""
        self.invalidate_cache(directory)

    def read_json(self, name: str, default: Any = None, ignore_damage: bool = False) -> Any:
        """Parse the file `name`, or return `default` if it is missing.

        A damaged file raises DamagedFileError, or counts as missing if `ignore_damage` is true.
        """
        if (content := self.read(name)) is None:
            return default
        try:
            return json.loads(content)
        except ValueError:
            if ignore_damage:
                return default
            raise DamagedFileError(self.get_uri(name)) from None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1).encode())


class LocalFileSystem(FileSystem):
    def __init__(self, root: Path) -> None:
        self.root = root

    def get_uri(self, name: str = "") -> str:
        return str(self.root / name)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StorageError(f"cannot read {self.root / name}: {error.strerror}") from None

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    def write(self, name: str, content: bytes) -> None:
        try:
            with write_atomically(self.root / name) as file:
                file.write(content)
        except OSError as error:
            raise StorageError(f"cannot write to {self.root}: {error.strerror}") from None

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.root / name).unlink(missing_ok=True)

    def refresh_directory(self, directory: str) -> None:
        """Open each parent directory. NFS caches a failed lookup until then, or for 30 s."""
        for parent in [*reversed(Path(directory).parents), Path(directory)]:
            with suppress(OSError):
                os.scandir(self.root / parent).close()

    def list_files(self, directory: str = "") -> dict[str, FileInfo]:
        files = {}
        for parent, _, names in os.walk(self.root / directory):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):  # a temporary file that was just renamed
                    stat = path.stat()
                    info = FileInfo(stat.st_size, stat.st_mtime, str(stat.st_mtime_ns))
                    files[path.relative_to(self.root).as_posix()] = info
        return files

    def list_directories(self, directory: str) -> set[str]:
        return set(next(os.walk(self.root / directory), ("", [], []))[1])
