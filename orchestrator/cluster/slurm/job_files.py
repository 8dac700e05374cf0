"""The files through which a login node and a submitted job communicate."""

import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from ...storage.filesystem import LocalFileSystem
from ...storage.hashing import hash_json
from .commands import JobState, get_current_job_id, query_job

_SUBMISSION, _PROGRESS = "submission.json", "progress.json"


@dataclass(frozen=True)
class Submission:
    """The field names are stored in `submission.json`."""

    job_id: str
    settings_hash: str


@dataclass
class JobProgress:
    """The field names are stored in `progress.json`."""

    stalled_count: int = 0  # consecutive requeues without progress
    exit_code: int | None = None  # set once the job will not run again
    tables: str = ""
    shortfall: str | None = None


class SlurmJobFiles:
    """The `slurm` directory of a study, which describes its latest job."""

    def __init__(self, study_directory: Path) -> None:
        self.directory = study_directory / "slurm"
        self.code_directory = self.directory / "code"
        self.study_file = self.code_directory / "study.yaml"
        self._files = LocalFileSystem(self.directory)
        # `squeue --name` splits at commas. The hash tells work directories apart.
        name = re.sub(r"[^\w.-]", "_", study_directory.name)[:40]
        self.job_name = f"avsweep-{name}-{hash_json(str(study_directory))[:8]}"

    def get_log_path(self, job_id: str) -> Path:
        return self.directory / f"{job_id}.log"

    def refresh_cache(self) -> None:
        """Make the files that another node has written visible on a network file system."""
        self._files.refresh_directory("")

    def read_submission(self) -> Submission | None:
        self.refresh_cache()
        stored = self._files.read_json(_SUBMISSION, ignore_damage=True)
        return Submission(**stored) if stored else None

    def write_submission(self, submission: Submission) -> None:
        self._files.write_json(_SUBMISSION, asdict(submission))

    def read_progress(self) -> JobProgress:
        return JobProgress(**self._files.read_json(_PROGRESS, {}, ignore_damage=True))

    def write_progress(self, progress: JobProgress) -> None:
        self._files.write_json(_PROGRESS, asdict(progress))

    def forget_job(self) -> None:
        """Delete the state of the latest job. Its log is kept."""
        self._files.delete([_SUBMISSION, _PROGRESS])

    def is_current_job(self) -> bool:
        """Return whether this process belongs to the submitted job."""
        submission = self.read_submission()
        return submission is not None and submission.job_id == get_current_job_id()

    def query_active_job(self) -> JobState | None:
        """Return the state of the submitted job, unless it will not run the study again."""
        submission = self.read_submission()
        if submission is None or self.read_progress().exit_code is not None:
            return None
        if shutil.which("squeue") is None:  # a copy of the work directory on another machine
            return None
        job = query_job(self.job_name, submission.job_id)
        return None if job is None or job.has_ended else job
