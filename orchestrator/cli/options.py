"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from ..constants import CodeChangePolicy

StudyArgument = Annotated[
    str, typer.Argument(metavar="STUDY", help="A study file, or a built-in name such as demo.")
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override, as in train.epochs=10."),
]
NameArgument = Annotated[str, typer.Argument(help="The study's name.")]
ArmOption = Annotated[str | None, typer.Option(help="ARM or TABLE/ARM. Default: baseline.")]
WorkDirectoryOption = Annotated[Path, typer.Option("--dir", help="The work directory.")]
CodeChangeOption = Annotated[
    CodeChangePolicy | None, typer.Option(help="What to do with trainings whose code has changed.")
]
AddressOption = Annotated[
    str | None,
    typer.Option(
        help="slurm submits a Slurm job, or uses the current allocation. For a Ray cluster, auto "
        "or HOST:PORT connects to it, and http://HOST:8265 submits a job. Default: this machine."
    ),
]
