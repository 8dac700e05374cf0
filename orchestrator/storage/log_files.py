"""Log files of a bounded size, which keep their start and their end."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from .filesystem import FileSystem, StorageError

HEAD_CHARACTERS, TAIL_CHARACTERS = 100_000, 400_000
_OMISSION = re.compile(r"\n\[(\d+) characters omitted\]\n")
_FLUSH_INTERVAL_SECONDS = 2.0


@dataclass
class BoundedText:
    """A stream's first `HEAD_CHARACTERS` and its last `TAIL_CHARACTERS`."""

    head: str = ""
    omitted_count: int = 0
    tail: str = ""

    @classmethod
    def parse(cls, text: str) -> BoundedText:
        """Invert `str`. Any other text is bounded."""
        if omission := _OMISSION.match(text, HEAD_CHARACTERS):
            return cls(text[:HEAD_CHARACTERS], int(omission[1]), text[omission.end() :])
        (bounded := cls()).append(text)
        return bounded

    def __str__(self) -> str:
        return self.read_from(0)

    def __len__(self) -> int:
        """Return the length of the whole stream."""
        return len(self.head) + self.omitted_count + len(self.tail)

    def read_from(self, offset: int) -> str:
        """Return the stream from `offset`, with a line in place of any omitted part."""
        tail_offset = len(self.head) + self.omitted_count
        skipped_count = min(self.omitted_count, tail_offset - offset)
        omission = f"\n[{skipped_count} characters omitted]\n" if skipped_count > 0 else ""
        return self.head[offset:] + omission + self.tail[max(0, offset - tail_offset) :]

    def append(self, text: str) -> None:
        free_count = HEAD_CHARACTERS - len(self.head)
        self.head += text[:free_count]
        tail = self.tail + text[free_count:]
        self.omitted_count += max(0, len(tail) - TAIL_CHARACTERS)
        self.tail = tail[-TAIL_CHARACTERS:]

    def extend(self, other: BoundedText) -> None:
        self.append(other.head)
        if other.omitted_count:
            self.omitted_count, self.tail = (
                self.omitted_count + len(self.tail) + other.omitted_count,
                "",
            )
        self.append(other.tail)


def read_log(files: FileSystem, name: str) -> BoundedText:
    return BoundedText.parse((files.read(name) or b"").decode(errors="replace"))


class LogAppender:
    """Appends to log files from a thread. Text that the storage rejects is written later.

    Args:
        files: A file system that does not retry.
        on_flush: Called after each flush with the names of the files that it wrote.
    """

    def __init__(self, files: FileSystem, on_flush: Callable[[list[str]], None]) -> None:
        self._files, self._on_flush = files, on_flush
        self._pending: dict[str, BoundedText] = {}
        self._pending_lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._closing = threading.Event()
        threading.Thread(target=self._flush_periodically, daemon=True).start()

    def append(self, name: str, text: BoundedText) -> None:
        with self._pending_lock:
            self._pending.setdefault(name, BoundedText()).extend(text)

    def flush(self) -> None:
        with self._flush_lock:
            written: list[str] = []
            with suppress(StorageError):
                for name in list(self._pending):
                    self._write_pending(name)
                    written.append(name)
            with suppress(StorageError):
                self._on_flush(written)

    def close(self) -> None:
        self._closing.set()
        self.flush()

    def _write_pending(self, name: str) -> None:
        log = read_log(self._files, name)
        with self._pending_lock:
            log.extend(text := self._pending.pop(name))
        try:
            self._files.write(name, str(log).encode(errors="backslashreplace"))
        except StorageError:
            with self._pending_lock:
                text.extend(self._pending.get(name, BoundedText()))
                self._pending[name] = text
            raise

    def _flush_periodically(self) -> None:
        while not self._closing.wait(_FLUSH_INTERVAL_SECONDS):
            self.flush()
