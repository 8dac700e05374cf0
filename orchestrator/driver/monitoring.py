"""The `logs` and `stop` commands, which reach a study through its stored state alone."""

import time
from collections.abc import Iterator

from cachetools import TTLCache, cached

from ...search_spaces.errors import BadInput
from ..console.status import read_status
from ..storage.filesystem import S3_SCHEME, FileSystem
from ..storage.lease import read_published_status
from ..storage.log_files import read_log
from ..storage.run_index import RunIndex
from ..storage.stage_store import LOG
from ..storage.study_store import StudyStore, Trial
from ..storage.uris import open_file_system
from ..storage.work_directory import WorkDirectory, open_study_storage

_POLL_SECONDS = 1.0
_STATE_POLL_SECONDS = 3.0
# The driver writes its last lines just after its status.
_FINAL_POLL_COUNT = 2


class StudyMonitor:
    """The study `name` of `work_directory`, or with `storage` the one under that S3 URI."""

    def __init__(self, work_directory: WorkDirectory, name: str, storage: str | None) -> None:
        self._work_directory, self._name, self._storage = work_directory, name, storage
        if storage is None:
            work_directory.list_studies(name)  # raises for an unknown name
            self._files, self._study_store = open_study_storage(work_directory, name)
            return
        if not storage.startswith(S3_SCHEME):
            raise BadInput(f"--storage must be an s3:// URI, got {storage}; use --dir otherwise")
        self._files = open_file_system(storage)
        self._study_store = StudyStore(work_directory.get_study_directory(name), self._files)
        if read_published_status(self._files, name) is None:
            raise BadInput(f"no study called {name!r} has run in {storage}")

    def is_running(self) -> bool:
        if self._storage:
            status = read_published_status(self._files, self._name) or {}
            return status.get("running", False)
        state = read_status(self._work_directory, self._name)["state"]
        return state in ("running", "submitted", "pending")

    def describe_job(self) -> str | None:
        """Return the state of the study's Slurm job, such as why it is pending."""
        return None if self._storage else read_status(self._work_directory, self._name).get("job")

    def iter_logs(
        self, trial: int | None, arm: str | None, seed: int | None, follow: bool
    ) -> Iterator[tuple[str, str]]:
        """Yield the title and the unread text of each log, with `follow` until the study ends.

        Without a selection, the logs are the driver's and those of all stages.
        """
        is_selective = (trial, arm, seed) != (None, None, None)
        offsets: dict[str, int] = {}
        write_counts: dict[str, int] = {}
        remaining_polls = _FINAL_POLL_COUNT if follow and self.is_running() else 1

        # Each check may query Slurm's controller.
        is_running = cached(TTLCache(1, _STATE_POLL_SECONDS))(self.is_running)

        def read_unread(files: FileSystem, name: str) -> str:
            log = read_log(files, name)
            text, offsets[name] = log.read_from(offsets.get(name, 0)), len(log)
            return text

        while remaining_polls:
            is_following = follow and is_running()
            remaining_polls -= not is_following
            index = RunIndex.read(self._study_store)
            if is_selective:
                try:
                    keys = index.select_runs(trial, arm, seed)
                except BadInput:
                    # A trial may still start, and a pending job has indexed no run yet.
                    is_trial_only = (arm, seed) == (None, None)
                    if not (is_following and (is_trial_only or not index.runs)):
                        raise
                    keys = []
                runs = (index.runs[key] for key in keys)
                directories = dict.fromkeys(stage for run in runs for stage in run["stages"])
            else:
                study_store = self._study_store
                yield "driver", read_unread(study_store.shared_files, study_store.driver_log_name)
                stages = (stage for run in index.runs.values() for stage in run["stages"])
                directories = dict.fromkeys([*stages, *index.logs])
            for directory in directories:
                # A stage that another study computed has a log, but no entry.
                entry = index.logs.get(directory, {"title": directory, "write_count": 0})
                if write_counts.get(directory) != entry["write_count"]:
                    write_counts[directory] = entry["write_count"]
                    yield entry["title"], read_unread(self._files, f"{directory}/{LOG}")
            time.sleep(_POLL_SECONDS if remaining_polls else 0)

    def request_stop(self, trial: int, arm: str | None) -> None:
        """Ask the driver to prune `trial`, of the study's search or of the retuned `arm`."""
        key, *others = RunIndex.read(self._study_store).select_runs(trial, arm, None)
        if others:
            raise BadInput(f"{arm!r} is in several tables; name it as TABLE/ARM")
        stored = Trial(**self._study_store.read_shared_state(f"searches/{key}"))
        if stored.is_finished or not stored.prunable:
            state = stored.state if stored.is_finished else "trained"
            raise BadInput(f"trial {trial} is already {state}")
        self._study_store.request_stop(key)
