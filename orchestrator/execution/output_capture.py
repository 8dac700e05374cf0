"""Captures all that a worker writes to standard output and error, also from native code."""

import logging
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ...trainables.common.logs import redact_secrets
from ..storage.log_files import BoundedText

_SEND_INTERVAL_SECONDS = 0.5
_MAX_BUFFER_BYTES = 2**20


class OutputCapture:
    """Redirects the file descriptors 1 and 2 to a pipe, for the rest of the process's life.

    Attributes:
        original_stderr: A descriptor of the previous standard error.
    """

    def __init__(self, line_prefix: str) -> None:
        self._line_prefix, self._lock = line_prefix, threading.Lock()
        self._buffer, self._text = bytearray(), BoundedText()
        self._send: Callable[[BoundedText], None] | None = None
        self._pipe, write_end = os.pipe()
        os.set_blocking(self._pipe, False)
        self.original_stderr = os.dup(2)
        os.dup2(write_end, 1)
        os.dup2(write_end, 2)
        # Ray Train's handler would also copy each record to a file without a size limit.
        logging.basicConfig(level=logging.INFO, force=True)
        threading.Thread(target=self._read_continuously, daemon=True).start()

    @contextmanager
    def forward_output(self, send: Callable[[BoundedText], None]) -> Iterator[None]:
        """Pass the block's output to `send`, in whole lines and without credentials."""
        self._send = send
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            with self._lock:
                self._read_available()
                if self._buffer and not self._buffer.endswith(b"\n"):
                    self._buffer += b"\n"
                self._send_lines()
                self._send = None

    def _read_continuously(self) -> None:
        sent_at = 0.0
        while True:
            select.select([self._pipe], [], [], _SEND_INTERVAL_SECONDS)
            with self._lock:
                self._read_available()
                if time.monotonic() - sent_at > _SEND_INTERVAL_SECONDS:
                    sent_at = time.monotonic()
                    self._send_lines()

    def _read_available(self) -> None:
        with suppress(BlockingIOError):
            self._buffer += os.read(self._pipe, _MAX_BUFFER_BYTES)
        if len(self._buffer) > _MAX_BUFFER_BYTES:
            self._buffer += b"" if b"\n" in self._buffer else b"\n"
            self._decode_lines()

    def _decode_lines(self) -> None:
        """Move the whole lines out of the buffer. A credential could span the end of any other."""
        end = max(self._buffer.rfind(b"\n"), self._buffer.rfind(b"\r")) + 1
        if end:
            lines = redact_secrets(self._buffer[:end].decode(errors="replace")).splitlines()
            self._text.append("".join(f"{self._line_prefix}{line}\n" for line in lines))
            del self._buffer[:end]

    def _send_lines(self) -> None:
        self._decode_lines()
        if self._text and self._send:
            text, self._text = self._text, BoundedText()
            self._send(text)
