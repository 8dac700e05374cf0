"""The `run` function of the Python API."""

from os import PathLike
from pathlib import Path

from ..search_spaces.errors import BadInput
from ..search_spaces.loader import find_study, read_document
from .cluster.slurm.commands import get_current_job_id
from .constants import DEFAULT_WORK_DIRECTORY, SLURM_ADDRESS, CodeChangePolicy
from .driver.job_submission import is_jobs_address, submit_study
from .driver.result import StudyResult
from .driver.slurm_submission import submit_to_slurm
from .stages.study_loader import get_recipe_file_keys, open_study
from .storage.work_directory import WorkDirectory


def run(
    study: str | PathLike[str],
    *overrides: str,
    dir: str | PathLike[str] = DEFAULT_WORK_DIRECTORY,
    address: str | None = None,
    on_code_change: str | None = None,
    verbose: bool = False,
) -> StudyResult:
    """Run, resume or extend a study, as `avsweep run` does.

    Args:
        study: The path of a study file, or the name of a built-in study.
        overrides: `KEY=VALUE` strings that override the file's settings.
        dir: The work directory.
        address: A Ray cluster, a Ray Jobs server or "slurm". None starts a private Ray instance.
        on_code_change: "reuse" or "retrain", for trainings whose code has changed.
        verbose: Whether to show the workers' output.

    Returns:
        The study's name, its report directory, and whether it is complete.

    Raises:
        BadInput: The study is invalid. Nothing has been trained.
        Halted: The run cannot continue. Finished stages are stored.
    """
    if on_code_change not in (None, *CodeChangePolicy):
        raise BadInput(f"on_code_change must be 'reuse' or 'retrain', got {on_code_change!r}")
    loaded_study, work_directory = open_study(str(study), overrides), WorkDirectory(Path(dir))
    submits_to_slurm = address == SLURM_ADDRESS and not get_current_job_id()
    if address and (submits_to_slurm or is_jobs_address(address)):
        document = read_document(
            find_study(str(study)), overrides, get_recipe_file_keys(loaded_study)
        )
        if submits_to_slurm:
            return submit_to_slurm(loaded_study, document, work_directory, on_code_change, verbose)
        return submit_study(
            loaded_study, document, work_directory, on_code_change, address, verbose
        )

    from .driver.study_runner import run_study

    return run_study(loaded_study, work_directory, on_code_change, address, verbose)
