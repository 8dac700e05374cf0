"""The command line. Commands import their dependencies lazily, to start quickly."""

import gc
import sys
from typing import Annotated

import typer

from ...search_spaces.errors import BadInput
from ...trainables.common.allocator import configure_allocator
from ...trainables.common.logs import logger
from ..constants import EXIT_BAD_INPUT, EXIT_FAILURE, GC_THRESHOLD
from ..errors import Halted
from ..versions import get_avsweep_version
from . import media_commands, model_commands, paper_commands, study_commands

app = typer.Typer(
    help="Search, ablate and report on audio-visual speech separators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("init")(study_commands.create_study_file)
app.command("plan")(study_commands.show_plan)
app.command("debug")(model_commands.debug_model)
app.command("run")(study_commands.start_study)
app.command("status")(study_commands.show_status)
app.command("logs")(model_commands.show_logs)
app.command("stop")(model_commands.stop_trial)
app.command("report")(study_commands.show_report)
app.command("compare")(paper_commands.show_comparison)
app.command("export")(model_commands.export_model)
app.command("export-mixtures")(paper_commands.export_mixtures)
app.command("clean")(study_commands.clean_work_directory)
app.command("ui")(study_commands.start_ui)
app.command("prepare")(media_commands.prepare_videos)
app.command("separate")(media_commands.separate_recording)
app.command("score")(media_commands.score_audio)


def print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"avsweep {get_avsweep_version()}")
        raise typer.Exit


@app.callback()
def accept_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    configure_allocator()
    sys.stdout.reconfigure(errors="replace")  # pyright: ignore[reportAttributeAccessIssue]
    try:
        app()
    except BadInput as error:
        logger.error(f"avsweep: {error}")
        sys.exit(EXIT_BAD_INPUT)
    except Halted as error:
        logger.error(f"avsweep: {error}\nFinished work is stored. Run the same command to resume.")
        sys.exit(EXIT_FAILURE)
