"""The commands that compare with other studies and software. Their docstrings are help texts."""

from pathlib import Path
from typing import Annotated

import typer

from ..console.output import print_result
from ..constants import DEFAULT_WORK_DIRECTORY
from ..storage.work_directory import WorkDirectory
from .options import OverridesArgument, StudyArgument, WorkDirectoryOption


def show_comparison(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME NAME...", help="The first is the baseline.")
    ],
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    out: Annotated[
        str | None, typer.Option(help="A directory or an s3:// URI for CSV, LaTeX and Markdown.")
    ] = None,
    tracking: Annotated[
        str | None, typer.Option(help="The MLflow tracking URI. Default: each study's.")
    ] = None,
) -> None:
    """Show one table of the baselines of finished studies, with paired statistics."""
    from ..driver.comparison import compare_studies

    print_result(compare_studies(WorkDirectory(directory), names, out, tracking))
    if out:
        print(f"Tables: {out}")


def export_mixtures(
    study: StudyArgument,
    out: Annotated[Path, typer.Option(help="The output directory.")],
    overrides: OverridesArgument = None,
    test_set: Annotated[
        str | None, typer.Option(help="An entry of evaluate.test_sets. Default: the first.")
    ] = None,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
) -> None:
    """Write a test set's mixtures, references and mouths, for a separator outside avsweep."""
    from ..stages.study_loader import open_study

    loaded_study = open_study(study, overrides or [])
    from ..driver.mixture_export import export_test_set

    clip_count = export_test_set(loaded_study, WorkDirectory(directory), test_set, out)
    print(f"Wrote {clip_count:,} clips to {out}. Name each estimate as its file in mixtures/.")
