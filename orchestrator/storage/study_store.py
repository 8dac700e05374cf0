"""The state of a study that is not a stage's output: trials, fingerprints, status and lock."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...search_spaces.errors import BadInput
from .filesystem import FileSystem, LocalFileSystem, StorageError


@dataclass
class Trial:
    """One trial of a search. The field names are stored in `searches/ID/N.json`."""

    number: int
    params: dict[str, Any]
    state: str = "running"  # or paused; then complete, pruned, diverged or failed
    objectives: list[float] = field(default_factory=list)  # when complete
    # The post-hoc configuration of `objectives`.
    post_hoc: dict[str, Any] = field(default_factory=dict)
    curve: list[float] = field(default_factory=list)  # the pruning score of each epoch
    error: str | None = None
    prunable: bool = True  # False once it has been complete
    pause_epoch: int | None = None  # at which it pauses next; None if it runs to completion
    epoch_count: int | None = None  # of all its trainings, once it is complete or diverged
    # In a Pareto search, the objectives by epoch, where all their metrics were computed.
    epoch_objectives: dict[str, list[float]] = field(default_factory=dict)
    sampler_state: dict[str, Any] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        """Whether the state is final.

        The next run retries a running or failed trial, and may promote a paused one.
        """
        return self.state in ("complete", "pruned", "diverged")


def get_shared_prefix(study: str) -> str:
    """Return the S3 prefix of the shared state of `study`, which outlives the driver's machine."""
    return f"_studies/{study}"


class StudyStore:
    """Shared state is stored in `s3` if given. The lock and local state are in `directory`."""

    def __init__(self, directory: Path, s3: FileSystem | None = None) -> None:
        self.directory = directory
        self.shared_files = s3 or LocalFileSystem(directory)
        self._prefix = f"{get_shared_prefix(directory.name)}/" if s3 else ""
        self.driver_log_name = f"{self._prefix}driver.log"  # in `shared_files`

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        # The timeout keeps a concurrent `is_running` from blocking a start.
        lock = FileLock(self.directory / "lock", timeout=0.5)
        try:
            lock.acquire()
        except Timeout:
            raise BadInput(f"the study in {self.directory} is already running") from None
        except OSError as error:
            raise StorageError(f"cannot write to {self.directory}: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()

    def is_running(self) -> bool:
        """Return whether the lock is held. It writes nothing, so the directory may be read-only."""
        try:
            with (self.directory / "lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def list_search_ids(self) -> list[str]:
        return sorted(self.shared_files.list_directories(f"{self._prefix}searches"))

    def read_trials(self, search_id: str) -> list[Trial]:
        trials: list[Trial] = []
        while stored := self.read_shared_state(f"searches/{search_id}/{len(trials)}"):
            trials.append(Trial(**stored))
        return trials

    def write_trial(self, search_id: str, trial: Trial) -> None:
        self.write_shared_state(f"searches/{search_id}/{trial.number}", asdict(trial))

    def request_stop(self, trial_key: str) -> None:
        self.write_shared_state(f"searches/{trial_key}-stop", True)

    def is_stop_requested(self, trial_key: str) -> bool:
        return self.read_shared_state(f"searches/{trial_key}-stop", False, ignore_damage=True)

    def read_shared_state(self, name: str, default: Any = None, ignore_damage: bool = False) -> Any:
        return self.shared_files.read_json(f"{self._prefix}{name}.json", default, ignore_damage)

    def write_shared_state(self, name: str, value: Any) -> None:
        self.shared_files.write_json(f"{self._prefix}{name}.json", value)

    def read_local_state(self, name: str, ignore_damage: bool = False) -> dict[str, Any]:
        return LocalFileSystem(self.directory).read_json(f"{name}.json", {}, ignore_damage)

    def write_local_state(self, name: str, value: dict[str, Any]) -> None:
        LocalFileSystem(self.directory).write_json(f"{name}.json", value)
