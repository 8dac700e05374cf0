"""Prints a command's result on standard output."""

import sys

from rich.console import Console, RenderableType


def print_result(result: RenderableType) -> None:
    """Print `result`. In a file or a pipe, each sentence stays on one line."""
    Console(soft_wrap=not sys.stdout.isatty()).print(result)
