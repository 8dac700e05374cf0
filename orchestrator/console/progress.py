"""Reports a running study's progress on standard error and in `status.json`."""

import sys
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from typing import Any, Self

from rich.console import Console, RenderableType
from rich.live import Live

from ...search_spaces.dotted_keys import format_settings
from ...search_spaces.formatting import format_duration, format_metrics
from ...trainables.common.logs import logger, redact_secrets
from ..execution.messages import SchedulerUpdate, StageEvent
from ..planning.study_plan import StudyPlan
from ..search.state import SearchState
from ..storage.filesystem import StorageError
from ..storage.stage_store import ERROR
from ..storage.study_store import Trial
from .notebook import NotebookDisplay
from .status import render_status

_SAVE_INTERVAL_SECONDS = 1.0
_STEP_LINE_INTERVAL_SECONDS = 60


class ProgressReporter:
    """Shows a live display on a terminal or in a notebook, or else logs lines."""

    def __init__(self, plan: StudyPlan) -> None:
        self._plan, self._group_count = plan, 1
        self._wait_reason: str | None = None
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._lock = threading.RLock()
        self._started_at, self._saved_at = time.monotonic(), 0.0
        self._state, self._workers_started = "running", False
        self._active: dict[str, dict[str, Any]] = {}  # by group
        self._scores: dict[str, float] = {}  # the last validation SI-SNRi, by stage id
        self._step_metrics: dict[str, dict[str, float]] = {}  # the last, by stage id
        self._epoch_seconds: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=50))
        self._failures: list[str] = []
        self._progressed_at: float | None = None  # when work was last stored
        self._warnings: set[str] = set()
        self._pending_ids: set[str] = set()
        self._training_count = 0
        self._remaining_epochs: Counter[str] = Counter()
        self.refresh_counts()
        self._step_logged_at = time.monotonic()
        self._display: Live | NotebookDisplay | None = None

    def __enter__(self) -> Self:
        def render() -> RenderableType:
            return render_status(self._build_status())

        if self._console.is_jupyter:
            self._display = NotebookDisplay(render)
        elif self._console.is_terminal:
            self._display = Live(
                console=self._console, transient=True, refresh_per_second=2, get_renderable=render
            )
        if self._display:
            self._display.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._display:
            self._display.stop()

    def refresh_counts(self) -> None:
        store, stages = self._plan.builder.store, self._plan.list_table_stages()
        trainings = [stage for stage in stages if stage.is_training and self._plan.baseline]
        remaining = self._plan.count_remaining_epochs()
        pending = {stage.id for stage in trainings if not store.is_done(stage)}
        with self._lock:
            self._remaining_epochs, self._training_count, self._pending_ids = (
                remaining,
                len(trainings),
                pending,
            )
        self._save_status(force=True)

    def set_final_state(self, state: str, reason: str | None = None) -> None:
        self._state = state
        self._active.clear()
        self._failures += [redact_secrets(reason)] if reason else []
        self._save_status(force=True)  # before counting, which reads a store that may have failed
        self.refresh_counts()

    def on_trial(self, search: SearchState, trial: Trial) -> None:
        label, values = search.get_label(trial), format_settings(trial.params | trial.post_hoc)
        if trial.state == "running":
            action = f"continues after epoch {len(trial.curve)}" if trial.curve else values
            logger.info(f"{label}: {action}")
        elif trial.state == "complete":
            best = " (best so far)" if search.best_trial is trial else ""
            post_hoc = f" at {format_settings(trial.post_hoc)}" if trial.post_hoc else ""
            logger.info(
                f"{label}: {search.objective.labels[0]} {trial.objectives[0]:.2f}{post_hoc}{best}"
            )
        elif trial.state in ("paused", "pruned"):
            suffix = f" after epoch {len(trial.curve)}" if trial.curve else ""
            logger.info(f"{label}: {trial.state}{suffix}")
        if trial.state != "running":
            self.refresh_counts()

    def on_update(self, update: SchedulerUpdate) -> None:
        if update.wait_reason and update.wait_reason != self._wait_reason:
            logger.info(f"{self._plan.builder.study.name}: {update.wait_reason}")
        self._group_count, self._wait_reason = max(1, update.group_capacity), update.wait_reason
        for event in update.events:
            if event.kind == "printed":
                lines = (f"{event.stage.title}: {line}\n" for line in event.text.splitlines())
                print("".join(lines), end="", file=sys.stderr, flush=True)
            elif event.kind == "warned":
                if event.origin not in self._warnings:
                    self._warnings.add(event.origin)
                    logger.warning(f"{event.stage.title}: {event.text}")
            elif event.kind != "logged":
                self._on_event(event)
        self._save_status(force=False)

    def _on_event(self, event: StageEvent) -> None:
        stage = event.stage
        with self._lock:
            self._workers_started = True
            if event.kind == "epoch":
                self._scores[stage.id] = event.metrics["si_snri"]
                self._epoch_seconds[stage.kind].append(event.metrics["seconds"])
                self._remaining_epochs[stage.kind] -= 1
            if event.kind in ("stepped", "measured") and event.metrics:
                self._step_metrics[stage.id] = event.metrics
            if event.kind in ("started", "stepped", "measured", "saved", "epoch"):
                self._active[event.group] = {
                    "title": stage.title,
                    "epoch": event.epoch,
                    "epochs": stage.epochs,
                    "si_snri": self._scores.get(stage.id),
                    "step_metrics": self._step_metrics.get(stage.id),
                    "updated_at": time.time(),
                }
            else:
                self._active.pop(event.group, None)
            if event.kind == "finished":
                self._pending_ids.discard(stage.id)
            if event.kind in ("saved", "epoch", "finished"):
                self._progressed_at = time.time()
        self._log_event(event)

    def _log_event(self, event: StageEvent) -> None:
        stage, summary = event.stage, event.text.partition("\n")[0]
        if event.kind == "failed":
            details = self._plan.builder.store.get_uri(stage, ERROR)
            self._failures.append(f"{stage.title}: {summary}")
            logger.error(f"{stage.title} failed: {summary} (details in {details})")
        elif event.kind == "retried":
            logger.warning(f"{stage.title}: {summary}; resuming from its last checkpoint")
        elif event.kind == "measured" and not self._display:
            if time.monotonic() - self._step_logged_at > _STEP_LINE_INTERVAL_SECONDS:
                self._step_logged_at = time.monotonic()
                logger.info(
                    f"{stage.title}: at {event.epoch:.2f} epochs, {format_metrics(event.metrics)}"
                )
        elif event.kind == "finished" and event.text:
            self._failures.append(f"{stage.title}: diverged, {event.text}")
            logger.warning(f"{stage.title} diverged: {event.text}")
        elif event.kind == "epoch" and not self._display:
            self._step_logged_at = time.monotonic()
            seconds_left = self._estimate_seconds_left() or 0
            logger.info(
                f"{stage.title}: epoch {event.epoch:g}/{stage.epochs}, validation SI-SNRi "
                f"{event.metrics['si_snri']:.2f} dB, about {format_duration(seconds_left)} left"
            )

    def _estimate_seconds_left(self) -> float | None:
        with self._lock:
            means = {kind: sum(s) / len(s) for kind, s in self._epoch_seconds.items()}
            if not means:
                return None
            default_seconds = max(means.values())
            total_seconds = sum(
                n * means.get(kind, default_seconds)
                for kind, n in (+self._remaining_epochs).items()
            )
        return total_seconds / self._group_count

    def _build_status(self) -> dict[str, Any]:
        searches = []
        for search in list(self._plan.searches):
            best = search.best_trial
            searches.append(
                {
                    "name": search.name,
                    "trials": search.max_trial_count,
                    "has_budget": bool(search.settings.budget),
                    "states": Counter(trial.state for trial in search.trials),
                    "best": best
                    and f"{search.objective.labels[0]} {best.objectives[0]:.2f} in trial "
                    f"{best.number} ({format_settings(best.params | best.post_hoc)})",
                }
            )
        with self._lock:
            return {
                "name": self._plan.builder.study.name,
                "state": self._state,
                "seconds": time.monotonic() - self._started_at,
                "seconds_left": self._estimate_seconds_left(),
                "progressed_at": self._progressed_at,
                "waiting": self._wait_reason,
                "workers_started": self._workers_started,
                "searches": searches,
                "trainings": self._training_count,
                "trainings_done": self._training_count - len(self._pending_ids),
                "active": [self._active[group] for group in sorted(self._active)],
                "failures": list(self._failures),
            }

    def _save_status(self, force: bool) -> None:
        with self._lock:
            if force or time.monotonic() - self._saved_at > _SAVE_INTERVAL_SECONDS:
                self._saved_at = time.monotonic()
                with suppress(StorageError):  # a full disk is reported by the next essential write
                    self._plan.builder.study_store.write_local_state("status", self._build_status())
