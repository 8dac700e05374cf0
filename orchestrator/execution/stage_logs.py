"""Writes each stage's log: its workers' output, its epochs and its failures."""

import time
from collections.abc import Callable

from ...search_spaces.formatting import format_metrics
from ..storage.filesystem import FileSystem
from ..storage.log_files import BoundedText, LogAppender
from ..storage.stage_store import LOG, Stage
from .messages import StageEvent


class StageLogWriter:
    """The scheduler's writer of stage logs. `on_written` is called from another thread."""

    def __init__(self, files: FileSystem, on_written: Callable[[Stage], None]) -> None:
        self._stages: dict[str, Stage] = {}  # by the name of the log
        self._on_written = on_written
        self._appender = LogAppender(files, self._report_written)

    def append_output(self, stage: Stage, text: BoundedText) -> None:
        self._stages[name := f"{stage.directory}/{LOG}"] = stage
        self._appender.append(name, text)

    def append_event(self, event: StageEvent) -> None:
        if event.kind == "epoch":
            metrics = {name: value for name, value in event.metrics.items() if name != "epoch"}
            line = f"epoch {event.epoch:g}/{event.stage.epochs}: {format_metrics(metrics)}"
        elif event.kind in ("failed", "retried"):
            line = f"{event.kind}: {event.text.rstrip()}"
        elif event.kind == "finished" and event.text:
            line = f"diverged: {event.text}"
        else:
            return
        self.append_output(event.stage, BoundedText.parse(f"[{time.strftime('%F %T')}] {line}\n"))

    def close(self) -> None:
        self._appender.close()

    def _report_written(self, names: list[str]) -> None:
        for name in names:
            self._on_written(self._stages[name])
