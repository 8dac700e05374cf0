"""Loads a study's tables as DataFrames from its most recent report."""

from os import PathLike
from pathlib import Path

import pandas as pd

from ..reports.renderers.csv_tables import read_csv
from ..search_spaces.errors import BadInput
from .constants import DEFAULT_WORK_DIRECTORY
from .storage.report_files import list_report_files
from .storage.work_directory import WorkDirectory


def load_tables(
    name: str, dir: str | PathLike[str] = DEFAULT_WORK_DIRECTORY
) -> dict[str, pd.DataFrame]:
    """Return the tables of a study's last report, by file stem, with their CSV columns.

    Args:
        name: The study's name.
        dir: The work directory.

    Raises:
        BadInput: The study does not exist, or has no report.
    """
    files = [path for path in _list_files(name, dir) if path.match("tables/*.csv")]
    return {path.stem: read_csv(path) for path in files}


def load_trials(name: str, dir: str | PathLike[str] = DEFAULT_WORK_DIRECTORY) -> pd.DataFrame:
    """Return the trials of a study's search, with the columns of trials.csv.

    Args:
        name: The study's name.
        dir: The work directory.

    Raises:
        BadInput: The study does not exist, or has no report or no search.
    """
    for path in _list_files(name, dir):
        if path.match("report/trials.csv"):
            return read_csv(path)
    raise BadInput(f"{name} has no search")


def _list_files(name: str, dir: str | PathLike[str]) -> list[Path]:
    work_directory = WorkDirectory(Path(dir))
    if not (files := list_report_files(work_directory.get_report_directory(name))):
        work_directory.list_studies(name)  # raises for an unknown name
        raise BadInput(f"{name} has no report yet; `avsweep report {name}` builds one")
    return list(files.values())
