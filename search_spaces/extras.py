"""The message for a missing optional dependency."""

import shlex
import sys


def format_install_command(extra: str) -> str:
    """Return the command that adds `extra` to this installation, whatever its source was."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"avsweep[{extra}]"])
