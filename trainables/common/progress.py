"""Reports the progress of a long operation on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .logs import logger

LOG_INTERVAL_SECONDS = 30


@contextmanager
def track_progress(title: str, total: int, is_enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds to the number of completed items, out of `total`."""
    if not is_enabled:
        yield lambda count: None
    elif sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
        )
        with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda count: bar.advance(task, count)
    else:
        done, next_log_at = 0, 0.0

        def add_completed(count: int) -> None:
            nonlocal done, next_log_at
            done += count
            if done == total or time.monotonic() >= next_log_at:
                next_log_at = time.monotonic() + LOG_INTERVAL_SECONDS
                logger.info(f"{title}: {done:,} of {total:,}")

        add_completed(0)
        yield add_completed
