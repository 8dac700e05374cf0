"""Defaults and exit codes that the command line and the Python API share."""

from enum import StrEnum
from pathlib import Path


class CodeChangePolicy(StrEnum):
    REUSE = "reuse"
    RETRAIN = "retrain"


DEFAULT_WORK_DIRECTORY = Path("avsweep-runs")
SLURM_ADDRESS = "slurm"
EXIT_FAILURE, EXIT_BAD_INPUT = 1, 2  # Typer exits with 130 after an interrupt
GC_THRESHOLD = 50_000  # at the default, garbage collection adds half a second to library imports
