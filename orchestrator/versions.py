"""The versions of the software that computes a stage."""

import functools
import importlib.metadata
import platform
import shutil
import subprocess
from pathlib import Path

_LIBRARIES = ("torch", "ray", "pesq", "pystoi")


@functools.cache
def get_library_versions() -> dict[str, str]:
    """Return the versions in this process, which may differ from the driver's."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version()} | versions


@functools.cache
def get_avsweep_version() -> str:
    """Return the version, with the commit in a checkout.

    Call it on the driver: workers run a copy.
    """
    version, root = importlib.metadata.version("avsweep"), Path(__file__).parents[1]
    if not ((root / ".git").exists() and shutil.which("git")):
        return version
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    commit = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    return f"{version} ({commit})" if commit else version
