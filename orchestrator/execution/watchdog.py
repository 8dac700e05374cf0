"""Exits a worker whose stage makes no progress, and reports its stack."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 30


class Watchdog:
    """Calls `on_stall` with a summary line and the watched thread's stack, then exits the process.

    Args:
        timeout_seconds: The maximum time between two calls of `reset` within `watch_thread`.
        on_stall: The callback, which runs in another thread.
        stack_descriptor: Receives the stacks if native code blocks that thread too.
    """

    def __init__(
        self, timeout_seconds: float, on_stall: Callable[[str], None], stack_descriptor: int
    ) -> None:
        self._stack_descriptor = stack_descriptor
        self._timeout_seconds, self._on_stall = timeout_seconds, on_stall
        self._reset_at, self._thread_id = 0.0, None
        threading.Thread(target=self._poll_until_timeout, daemon=True).start()

    def reset(self) -> None:
        self._reset_at = time.monotonic()

    @contextmanager
    def watch_thread(self) -> Iterator[None]:
        self.reset()
        self._thread_id = threading.get_ident()
        try:
            yield
        finally:
            self._thread_id = None

    def _poll_until_timeout(self) -> None:
        while (thread_id := self._thread_id) is None or not self._is_overdue():
            # If native code hangs while it holds the GIL, this thread stops too. The timer of
            # faulthandler needs no GIL, and writes the stacks to the worker's log in Ray.
            timeout = self._timeout_seconds + _GRACE_SECONDS
            faulthandler.dump_traceback_later(timeout, exit=True, file=self._stack_descriptor)
            time.sleep(_POLL_SECONDS)
        stack = traceback.extract_stack(sys._current_frames()[thread_id])
        try:
            self._on_stall(
                f"no progress for {self._timeout_seconds / 60:g} minutes (resources.stall_minutes) "
                f"at {stack[-1].filename}:{stack[-1].lineno}\n\n{''.join(stack.format())}"
            )
        finally:
            os._exit(1)

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._reset_at > self._timeout_seconds
