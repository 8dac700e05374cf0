"""The commands that work on studies. Their docstrings are their help texts."""

import json
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ...search_spaces.errors import BadInput
from ...trainables.common.logs import logger
from ...trainables.common.user_code import skip_breakpoints
from ..console.output import print_result
from ..constants import DEFAULT_WORK_DIRECTORY, EXIT_FAILURE, SLURM_ADDRESS
from ..storage.work_directory import WorkDirectory
from .options import (
    AddressOption,
    CodeChangeOption,
    NameArgument,
    OverridesArgument,
    StudyArgument,
    WorkDirectoryOption,
)


def create_study_file(
    path: Annotated[Path, typer.Argument(metavar="[FILE]")] = Path("study.yaml"),
) -> None:
    """Write a commented study file to start from."""
    from ...search_spaces.loader import TEMPLATE_PATH

    try:
        with path.open("xb") as file:
            file.write(TEMPLATE_PATH.read_bytes())
    except OSError as error:
        raise BadInput(f"cannot create {path}: {error.strerror}") from None
    print(f"Wrote {path}. Edit it, then check it with `avsweep plan {path}`.")


def show_plan(
    study: StudyArgument,
    overrides: OverridesArgument = None,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    address: Annotated[
        str | None,
        typer.Option(help="Allocate resources on this cluster: slurm, auto or HOST:PORT."),
    ] = None,
    on_code_change: CodeChangeOption = None,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Time a few steps, and estimate time and disk use.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="List the known stages.")] = False,
) -> None:
    """Validate a study and show which stages would run and which are reused. Starts nothing."""
    from ..stages.study_loader import open_study

    if address and "://" in address:
        raise BadInput("plan does not support Ray Jobs; run it on a node, with --address auto")
    with skip_breakpoints(), redirect_stdout(sys.stderr):  # a module may print when it is imported
        loaded_study = open_study(study, overrides or [])

    from ..cluster.remote import connect_to_cluster
    from ..cluster.resources import Cluster
    from ..cluster.slurm.request import get_requested_cluster
    from ..console.plan import render_plan, serialize_plan
    from ..driver.estimator import estimate_study
    from ..execution.resource_planning import plan_resources
    from ..planning.study_plan import StudyPlan
    from ..stages.builder import StageBuilder

    with skip_breakpoints(), redirect_stdout(sys.stderr):  # a model may print
        plan = StudyPlan(StageBuilder(loaded_study, WorkDirectory(directory), on_code_change))
        if address == SLURM_ADDRESS:
            allocation = plan_resources(plan, get_requested_cluster(loaded_study.resources))
        elif address:
            with connect_to_cluster(address, []) as (cluster, _):
                allocation = plan_resources(plan, cluster)
        else:
            allocation = plan_resources(plan, Cluster.from_local_machine())
        cost_estimate = estimate_study(plan, allocation) if estimate else None
    if as_json:
        print(json.dumps(serialize_plan(plan, cost_estimate), indent=1))
    else:
        print_result(render_plan(plan, allocation, cost_estimate))


def start_study(
    study: StudyArgument,
    overrides: OverridesArgument = None,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    address: AddressOption = None,
    on_code_change: CodeChangeOption = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the workers' output.")] = False,
) -> None:
    """Run, resume or extend a study, then print its tables and write its report."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt_once)
    from .. import api

    try:
        result = api.run(
            study,
            *overrides or [],
            dir=directory,
            address=address,
            on_code_change=on_code_change,
            verbose=verbose,
        )
    except KeyboardInterrupt:
        logger.warning("Interrupted. Run the same command to resume.")
        raise
    print_result(result.tables)
    print(f"Report: {result.report / 'report.html'}")
    if result.shortfall:
        logger.error(result.shortfall)
        raise typer.Exit(EXIT_FAILURE)


def _interrupt_once(*_: object) -> None:
    """Raise KeyboardInterrupt. A repeated SIGTERM, as Slurm sends, must not cut the save short."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


def show_status(
    name: Annotated[str | None, typer.Argument(help="A study's name. Default: all.")] = None,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
) -> None:
    """Show progress, the best trial so far and failures, also while a study runs."""
    from ..console.status import read_status, render_status

    work_directory = WorkDirectory(directory)
    names = work_directory.list_studies(name)
    for study in names:
        print_result(render_status(read_status(work_directory, study)))
    if not names:
        print(f"No study has run in {directory}.")


def show_report(
    name: NameArgument,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    out: Annotated[
        str | None, typer.Option(help="A directory or an s3:// URI. Default: DIR/NAME/report.")
    ] = None,
    tracking: Annotated[
        str | None, typer.Option(help="The MLflow tracking URI. Default: the study's.")
    ] = None,
) -> None:
    """Build a study's report from MLflow.

    The report of an unfinished study is marked as partial.
    """
    from ..driver.reporting import make_report

    work_directory = WorkDirectory(directory)
    destination = out or str(work_directory.get_report_directory(name))
    print_result(make_report(work_directory, name, destination, tracking))
    print(f"Report: {destination.rstrip('/')}/report.html")


def clean_work_directory(
    name: Annotated[str | None, typer.Argument(help="A study's name. Default: all.")] = None,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    superseded: Annotated[
        bool, typer.Option("--superseded", help="Also delete models that no study uses any more.")
    ] = False,
    caches: Annotated[
        bool, typer.Option("--caches", help="Also delete this machine's caches and copies of S3.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would be deleted.")
    ] = False,
) -> None:
    """Free disk space. Deletes the checkpoints of finished trainings; keeps results and models."""
    from ..console.status import read_status
    from ..driver.cleanup import find_cache_files, find_store_garbage

    work_directory = WorkDirectory(directory)
    studies = work_directory.list_studies(name)
    for study in work_directory.list_studies():
        if read_status(work_directory, study)["state"] in ("running", "pending"):
            raise BadInput(f"{study} is running; run clean after it has ended")
    groups = find_store_garbage(work_directory, studies, name is None, superseded)
    groups += [group for group in find_cache_files(work_directory) if group.sizes] if caches else []
    for group in groups:
        if not dry_run:
            group.files.delete(group.sizes)
        print(
            f"{decimal(sum(group.sizes.values()))} of {group.description} in "
            f"{group.files.get_uri()}"
        )
    total = decimal(sum(size for group in groups for size in group.sizes.values()))
    print(f"{'Would free' if dry_run else 'Freed'} {total}.")


def start_ui(
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Serve the MLflow UI for the work directory, on loopback only."""
    from ..tracking.client import MlflowConnection, serve_ui

    work_directory = WorkDirectory(directory)
    serve_ui(MlflowConnection(work_directory, None, is_local=work_directory.mlflow.exists()), port)
