"""The commands for developing a model. Their docstrings are their help texts."""

import sys
import traceback
from bdb import BdbQuit
from pathlib import Path
from typing import Annotated

import typer

from ...search_spaces.errors import BadInput
from ...trainables.common.logs import logger
from ...trainables.common.user_code import format_user_traceback, is_user_frame
from ..constants import DEFAULT_WORK_DIRECTORY, EXIT_FAILURE
from ..storage.work_directory import WorkDirectory
from .options import (
    ArmOption,
    NameArgument,
    OverridesArgument,
    StudyArgument,
    WorkDirectoryOption,
)

_DEFAULT_STEPS, _DEFAULT_OVERFIT_STEPS = 5, 100
_FRAME_COUNT = 5  # of a traceback without users' code
_TRACE = Path("avsweep-trace.json")

StorageOption = Annotated[
    str | None, typer.Option(help="The study's s3:// URI, on a machine without its work directory.")
]


def debug_model(
    study: StudyArgument,
    overrides: OverridesArgument = None,
    arm: ArmOption = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=10**6, help="Default: 5, or with --overfit 100.")
    ] = None,
    overfit: Annotated[bool, typer.Option("--overfit", help="Repeat one batch.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help=f"Print the slowest operators, and write {_TRACE}.")
    ] = False,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
) -> None:
    """Train a few steps and validate in this process, where breakpoints work. Stores nothing."""
    from ..stages.study_loader import open_study

    if profile and steps == 1:
        raise BadInput("--profile needs --steps of at least 2, since it skips the first")
    loaded_study = open_study(study, overrides or [])
    from ...trainables.training.inspection import ModelFaultError
    from ...trainables.training.trainer import TrainingDivergedError
    from ..driver.debugging import DebugOptions, debug_study

    step_count = steps or (_DEFAULT_OVERFIT_STEPS if overfit else _DEFAULT_STEPS)
    options = DebugOptions(arm, step_count, overfit, _TRACE if profile else None)
    try:
        return debug_study(loaded_study, WorkDirectory(directory), options)
    except BadInput:
        raise
    except BdbQuit:
        pass
    except (ModelFaultError, TrainingDivergedError) as error:
        logger.error(error)
    except Exception as error:
        if any(is_user_frame(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            logger.error(format_user_traceback(error))
        else:
            logger.error("".join(traceback.format_exception(error, limit=-_FRAME_COUNT)).rstrip())
    raise typer.Exit(EXIT_FAILURE)


def show_logs(
    name: NameArgument,
    trial: Annotated[int | None, typer.Option(help="Only this trial.")] = None,
    arm: Annotated[str | None, typer.Option(help="Only this ARM or TABLE/ARM.")] = None,
    seed: Annotated[int | None, typer.Option(help="Only this seed of the tables.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the study ends.")
    ] = False,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    storage: StorageOption = None,
) -> None:
    """Print the output of a study's driver and workers."""
    from ..driver.monitoring import StudyMonitor

    monitor, heading = StudyMonitor(WorkDirectory(directory), name, storage), None
    if job := monitor.describe_job():
        logger.info(job)
    for title, text in monitor.iter_logs(trial, arm, seed, follow):
        if text:
            print(f"==> {title} <==\n" * (title != heading) + text, end="", flush=True)
            heading = title
    if heading is None:
        logger.info("Nothing has been logged.")


def stop_trial(
    name: NameArgument,
    trial: Annotated[int, typer.Option(help="The trial's number.")],
    arm: Annotated[str | None, typer.Option(help="The retuned arm whose trial it is.")] = None,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
    storage: StorageOption = None,
) -> None:
    """End a trial as pruned. The study continues."""
    from ..driver.monitoring import StudyMonitor

    monitor = StudyMonitor(WorkDirectory(directory), name, storage)
    monitor.request_stop(trial, arm)
    moment = "after its current step" if monitor.is_running() else "when the study next runs"
    print(f"Trial {trial} is pruned {moment}.")


def export_model(
    name: NameArgument,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the model here.")] = None,
    register: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Add it to this model in MLflow's registry.")
    ] = None,
    arm: ArmOption = None,
    seed: Annotated[int | None, typer.Option(help="Default: the best on validation.")] = None,
    directory: WorkDirectoryOption = DEFAULT_WORK_DIRECTORY,
) -> None:
    """Write a study's model as one file, or register it in MLflow."""
    if not (out or register):
        raise BadInput("expected --out FILE, --register MODEL, or both")
    from ..driver.model_export import ModelExporter

    sys.path.append(str(Path.cwd()))  # for a user-defined recipe
    exporter = ModelExporter(WorkDirectory(directory), name, arm, seed)
    logger.info(f"Model: {exporter.model}")
    if out:
        exporter.model.save(out)
        code = [*exporter.user_modules, *filter(None, [exporter.checkout])]
        print(f"Wrote {out}." + f" It needs your code: {', '.join(map(str, code))}." * bool(code))
    if register:
        print(f"Registered {exporter.register(register)}")
