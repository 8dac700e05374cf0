"""Keeps the driver's log and the run index while a study runs."""

import logging
import time
from collections import defaultdict
from typing import Self, override

from ...search_spaces.ablations import BASELINE
from ...trainables.common.logs import logger, redact_secrets
from ..planning.study_plan import StudyPlan
from ..search.state import SearchState
from ..storage.log_files import BoundedText, LogAppender
from ..storage.run_index import IndexedRun, RunIndex
from ..storage.stage_store import Stage
from ..storage.study_store import Trial
from ..tracking.run_specs import get_replicate_key


class StudyLog(logging.Handler):
    """A handler of the `avsweep` logger, for the duration of its context."""

    def __init__(self, plan: StudyPlan) -> None:
        super().__init__()
        self._plan, self._study_store = plan, plan.builder.storage.uncached_study_store
        self._index, self._is_index_stale = RunIndex(), False

    def __enter__(self) -> Self:
        self._index.logs = RunIndex.read(self._study_store).logs
        self._appender = LogAppender(self._study_store.shared_files, self._write_index)
        logger.addHandler(self)
        return self

    def __exit__(self, *error: object) -> None:
        logger.removeHandler(self)
        self._appender.close()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self.append_line(self.format(record))

    def append_line(self, text: str) -> None:
        line = f"[{time.strftime('%F %T')}] {redact_secrets(text)}\n"
        self._appender.append(self._study_store.driver_log_name, BoundedText.parse(line))

    def write_pending(self) -> None:
        self._appender.flush()

    def index_plan(self) -> None:
        plan, arm_names = self._plan, defaultdict(list)
        runs = {
            search.get_key(trial): _index_trial(search, trial)
            for search in plan.searches
            for trial in search.trials
        }
        arm_names[plan.baseline] += filter(None, [BASELINE, plan.builder.study.label])
        for table in plan.tables:
            for row in table.rows:
                arm_names[row.variant].append(f"{table.name}/{row.name}")
        for variant in plan.variants.values():
            for replicate in variant.replicates:
                runs[get_replicate_key(variant, replicate)] = {
                    "arms": [*arm_names[variant], variant.name],
                    "trial": None,
                    "seed": replicate.seed,
                    "stages": [stage.directory for stage in replicate.stages],
                }
        self._index.runs, self._is_index_stale = runs, True

    def index_trial(self, search: SearchState, trial: Trial) -> None:
        self._index.runs[search.get_key(trial)] = _index_trial(search, trial)
        self._is_index_stale = True

    def index_log(self, stage: Stage) -> None:
        write_count = self._index.logs.get(stage.directory, {}).get("write_count", 0)
        self._index.logs[stage.directory] = {"title": stage.title, "write_count": write_count + 1}
        self._is_index_stale = True

    def _write_index(self, _: list[str]) -> None:
        if self._is_index_stale:
            self._is_index_stale = False
            try:
                self._index.write(self._study_store)
            except BaseException:
                self._is_index_stale = True
                raise


def _index_trial(search: SearchState, trial: Trial) -> IndexedRun:
    evaluation = search.get_evaluation_stage(trial)
    return {
        "arms": [search.name],
        "trial": trial.number,
        "seed": search.settings.seed,
        "stages": [stage.directory for stage in (*evaluation.upstream, evaluation)],
    }
