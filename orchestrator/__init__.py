"""The command line, planning, storage, execution and tracking. Exports the Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..search_spaces.errors import BadInput
    from .api import run
    from .errors import Halted
    from .inference.loader import load_model
    from .report_tables import load_tables, load_trials

__all__ = ["BadInput", "Halted", "load_model", "load_tables", "load_trials", "run"]

# Imported on first use, so that lightweight commands load neither torch nor pandas.
_MODULES = {
    "BadInput": "..search_spaces.errors",
    "Halted": ".errors",
    "load_model": ".inference.loader",
    "load_tables": ".report_tables",
    "load_trials": ".report_tables",
    "run": ".api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
